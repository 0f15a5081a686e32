//! A rate-limited background scan of a cached tree, which detects changes that the server has not reported.

use std::collections::HashMap;
use std::ops::Bound;
use std::sync::Arc;

use futures::future::BoxFuture;

use super::{Nodes, iter_children};
use crate::cache::snapshot::Snapshot;
use crate::client::{RequestResult, Stat, WatchType};
use crate::path::ZkPath;
use crate::session::{CHECK_INTERVAL, Connection, LowPriorityPermit, MAX_CHECKS_PER_PERMIT, ResolvedPath};
use crate::time::sleep;

pub(in crate::cache) struct TreeChecker {
    connection: Arc<Connection>,
    root: ResolvedPath,
    pending: BoxFuture<'static, StatResponse>,
    checks_under_permit: usize,
    /// The ACL version at which each node was last read, for nodes whose snapshot has an older one.
    acl_versions: HashMap<ZkPath, i32>,
    /// The `pzxid` at which each node was last reported to have children that are not cached, such as filtered ones.
    child_revisions: HashMap<ZkPath, i64>,
}

type StatResponse = (LowPriorityPermit, ZkPath, RequestResult<Option<Stat>>);

pub(in crate::cache) struct CheckResult {
    pub path: ZkPath,
    /// True if the node must be read again.
    pub has_changed: bool,
    /// The number of its children on the server, if they must be listed again.
    pub child_count: Option<usize>,
}

impl TreeChecker {
    pub fn new(connection: Arc<Connection>, root: ResolvedPath) -> Self {
        let pending = build_check(&connection, &root, None, None);
        Self {
            connection,
            root,
            pending,
            checks_under_permit: 0,
            acl_versions: HashMap::new(),
            child_revisions: HashMap::new(),
        }
    }

    /// Checks the next node. Cancel safe.
    pub async fn check_next_node(&mut self, nodes: &Nodes) -> RequestResult<CheckResult> {
        let (permit, path, outcome) = (&mut self.pending).await;
        let next = nodes.range::<_, str>((Bound::Excluded(path.as_str()), Bound::Unbounded)).next();
        if next.is_none() {
            self.acl_versions.retain(|path, _| nodes.contains_key(path));
            self.child_revisions.retain(|path, _| nodes.contains_key(path));
        }
        self.checks_under_permit =
            if next.is_some() { (self.checks_under_permit + 1) % MAX_CHECKS_PER_PERMIT } else { 0 };
        let permit = (self.checks_under_permit > 0).then_some(permit);
        self.pending = build_check(&self.connection, &self.root, next.map(|(path, _)| path.clone()), permit);

        let (has_changed, stat) = match (nodes.get(&path).map(Snapshot::stat), outcome) {
            (_, Err(error)) if !error.is_rejection() && !self.connection.is_live() => return Err(error),
            (None, Ok(None)) => (false, None),
            (Some(Some(cached)), Ok(Some(stat))) if WatchType::Node.is_unchanged(cached, &stat) => {
                let has_new_acl = stat.aversion != cached.aversion
                    && self.acl_versions.insert(path.clone(), stat.aversion) != Some(stat.aversion);
                (has_new_acl, Some(stat))
            }
            (_, Ok(Some(stat))) => (true, Some(stat)),
            _ => (true, None),
        };
        let child_count = stat.and_then(|stat| self.check_child_count(&path, &stat, nodes));
        Ok(CheckResult { path, has_changed, child_count })
    }

    /// Returns the child count in `stat` if it differs from that in `nodes`, once per revision of the children.
    fn check_child_count(&mut self, path: &ZkPath, stat: &Stat, nodes: &Nodes) -> Option<usize> {
        let child_count = stat.num_children.unsigned_abs() as usize;
        if child_count == iter_children(nodes, path.as_str()).count() {
            return None;
        }
        let previous_revision = self.child_revisions.insert(path.clone(), stat.pzxid);
        (previous_revision != Some(stat.pzxid)).then_some(child_count)
    }
}

/// Returns a future that reads the stat of `path`. If `path` is `None`, it sleeps for [`CHECK_INTERVAL`] and restarts
/// the scan at `root`.
fn build_check(
    connection: &Arc<Connection>,
    root: &ResolvedPath,
    path: Option<ZkPath>,
    permit: Option<LowPriorityPermit>,
) -> BoxFuture<'static, StatResponse> {
    let connection = connection.clone();
    let is_new_scan = path.is_none();
    let path = path.unwrap_or_else(|| root.path.clone());
    let absolute = path.with_base(&root.scope.root);
    Box::pin(async move {
        if is_new_scan {
            sleep(CHECK_INTERVAL).await;
        }
        let mut permit = match permit {
            Some(permit) => permit,
            None => connection.check_limiter.acquire_low_priority().await,
        };
        permit.wait_for_slot().await;
        let outcome = connection.lock_requests.check_stat(absolute.as_str()).await;
        (permit, path, outcome)
    })
}
