//! ReceiptPool, which determine the outcome of a transaction whose response was lost.
//!
//! The transaction's first step sets an ephemeral node of this session, at an expected version. After a lost response,
//! the client sets that node to `void` at the same version. At most one of the two writes can commit, and the node's
//! data identifies which. This also fences off a first attempt that is only delayed.

mod location;
mod pool;

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use tokio::sync::OwnedSemaphorePermit;

use self::location::{create_receipt, list_bases, list_containers};
use self::pool::{ReceiptNode, ReceiptPool};
use crate::client::{BadVersion, NoAuth, NoChildrenForEphemerals, NoNode, Server, WriteOp};
use crate::error::{Error, Result};
use crate::path::ZkPath;
use crate::session::CallError::{Failed, Fatal};
use crate::session::{Call, RequestKind, ResolvedPath};
use crate::time::sleep;

/// The name prefix of this crate's temporary containers, which need not be copied or exported. They hold the receipts
/// of [exactly-once](crate::Transaction::exactly_once) transactions, and the waiters of a contended
/// [`update`](crate::Framework::update).
pub const RECEIPT_CONTAINER: &str = "zk-recipes-receipts";
/// The data of a receipt whose transaction was aborted.
const ABORTED_DATA: &[u8] = b"void";
/// An idle receipt is deleted after one to two of these intervals.
const SWEEP_INTERVAL: Duration = Duration::from_millis(500);

/// Exclusive use of a receipt node. Dropping it returns the node to the pool, or deletes it.
pub(super) struct Receipt<'a> {
    target: &'a ResolvedPath,
    node: ReceiptNode,
    /// True if the server's node is known to have `node.version`. If false, dropping the receipt deletes the node.
    is_version_known: bool,
    _permit: OwnedSemaphorePermit,
}

pub(super) enum Resolution {
    /// The transaction has committed, with this zxid.
    Committed(i64),
    /// The transaction has not committed, and never will.
    Aborted,
    Unknown,
}

impl<'a> Receipt<'a> {
    /// Returns an upper bound on the bytes that the receipt's step adds to a request.
    pub fn get_max_size(deepest_base: &ResolvedPath) -> usize {
        deepest_base.absolute.as_str().len() + RECEIPT_CONTAINER.len() + 100
    }

    /// Takes an idle receipt, or creates one at or above `deepest_base`. Returns `None` if the ACLs permit none.
    pub async fn acquire(
        call: &mut Call<'_>,
        target: &'a ResolvedPath,
        deepest_base: &ResolvedPath,
    ) -> Result<Option<Self>> {
        let pool = target.session().get_extension::<ReceiptPool>();
        let permit = target.run_unless_unreachable(pool.permits.clone().acquire_owned()).await?;
        let _permit = permit.map_err(|_| Error::Closed)?;
        let session_id = call.connection().await?.session_id;
        let (idle, last_container) = {
            let mut state = pool.state.lock();
            // ReceiptPool of earlier sessions are discarded.
            let idle = std::iter::from_fn(|| state.idle.pop()).find(|node| node.session_id == session_id);
            state.unused_count = state.unused_count.min(state.idle.len());
            (idle, state.last_container.clone())
        };
        if let Some(node) = idle {
            return Ok(Some(Self { target, node, is_version_known: true, _permit }));
        }
        let node = ReceiptNode { absolute: ZkPath::root(), version: 0, session_id };
        let mut receipt = Self { target, node, is_version_known: false, _permit };
        let name = uuid::Uuid::new_v4().simple().to_string();
        if let Some(container) = last_container
            && receipt.create_in_container(call, container, &name).await?
        {
            return Ok(Some(receipt));
        }
        let mut has_new_denial = false;
        for base in list_bases(&target.scope, &deepest_base.absolute) {
            if pool.denied_bases.contains(&base) {
                continue;
            }
            for container in list_containers(&base, &name) {
                if receipt.create_in_container(call, container, &name).await? {
                    return Ok(Some(receipt));
                }
            }
            pool.denied_bases.insert(base);
            has_new_denial = true;
        }
        if has_new_denial {
            tracing::debug!(
                path = %target.path,
                "no permission to create a receipt: a lost response cannot be resolved"
            );
        }
        Ok(None)
    }

    /// Returns false if the handle cannot create the node `name` in `container`.
    async fn create_in_container(&mut self, call: &mut Call<'_>, container: ZkPath, name: &str) -> Result<bool> {
        let scope = &self.target.scope;
        self.node.absolute = container.child(name);
        let node = &self.node.absolute;
        let response = call
            .request(RequestKind::Repeatable, |connection| create_receipt(connection, scope, &container, node))
            .await;
        match response {
            Ok(session_id) => {
                self.node.session_id = session_id;
                self.is_version_known = true;
                scope.session.get_extension::<ReceiptPool>().state.lock().last_container = Some(container);
                Ok(true)
            }
            Err(Failed(Server(NoAuth | NoNode | NoChildrenForEphemerals))) => {
                self.node.absolute = ZkPath::root();
                Ok(false)
            }
            Err(Failed(error)) => Err(error.into_error(&container)),
            Err(Fatal(error)) => Err(error),
        }
    }

    /// Returns a function that builds the transaction's first step. The receipt is reused only if
    /// [`record_outcome`](Self::record_outcome) is called afterwards.
    pub fn begin_attempt(&mut self) -> impl Fn() -> WriteOp + use<> {
        self.is_version_known = false;
        let ReceiptNode { absolute, version, .. } = self.node.clone();
        move || WriteOp::Set(absolute.to_string(), Arc::default(), Some(version))
    }

    /// Records the outcome of an attempt. `has_committed` is true if a write incremented the node's version.
    pub fn record_outcome(&mut self, has_committed: bool) {
        self.node.version += i32::from(has_committed);
        self.is_version_known = self.node.version < i32::MAX;
    }

    /// Aborts the transaction unless it has committed, and returns the outcome. Waits through any outage that the
    /// session survives.
    pub async fn resolve_outcome(&mut self) -> Resolution {
        let path = self.node.absolute.as_str();
        let version = self.node.version;
        let mut call = self.target.background_call();
        let read = call.request(RequestKind::Repeatable, |connection| async move {
            match connection.requests.set_data(path, ABORTED_DATA.into(), Some(version)).await {
                Ok(stat) => Ok((ABORTED_DATA.to_vec(), stat)),
                Err(Server(BadVersion)) => connection.requests.get_data(path).await,
                Err(error) => Err(error),
            }
        });
        let (data, stat) = tokio::select! {
            biased;
            outcome = read => match outcome {
                Ok((data, stat)) if stat.version == version + 1 => (data, stat),
                _ => return Resolution::Unknown,
            },
            () = self.target.session().wait_for_session_end(self.node.session_id) => return Resolution::Unknown,
        };
        self.record_outcome(true);
        if data == ABORTED_DATA { Resolution::Aborted } else { Resolution::Committed(stat.mzxid) }
    }
}

impl Drop for Receipt<'_> {
    fn drop(&mut self) {
        let session = self.target.session();
        let node = self.node.clone();
        // The root path marks a receipt that was never created.
        if node.absolute.is_root() {
            return;
        }
        if !self.is_version_known {
            let target = self.target.detached();
            session.spawn(async move { delete_receipt(&target, &node).await });
            return;
        }
        let pool = session.get_extension::<ReceiptPool>();
        let mut state = pool.state.lock();
        state.idle.push(node);
        if !state.has_sweeper {
            state.has_sweeper = true;
            session.spawn(sweep_idle_receipts(self.target.detached()));
        }
    }
}

/// Periodically deletes the receipts that were not used since the previous sweep. Returns when none is idle.
async fn sweep_idle_receipts(target: ResolvedPath) {
    loop {
        sleep(SWEEP_INTERVAL).await;
        let unused: Vec<_> = {
            let pool = target.session().get_extension::<ReceiptPool>();
            let state = &mut *pool.state.lock();
            let unused: Vec<_> = state.idle.drain(..state.unused_count).collect();
            state.unused_count = state.idle.len();
            state.has_sweeper = state.unused_count + unused.len() > 0;
            if !state.has_sweeper {
                return;
            }
            unused
        };
        join_all(unused.iter().map(|node| delete_receipt(&target, node))).await;
    }
}

async fn delete_receipt(target: &ResolvedPath, node: &ReceiptNode) {
    let mut call = target.background_call();
    let _ = call
        .request(RequestKind::Repeatable, |connection| connection.requests.delete(node.absolute.as_str(), None))
        .await;
}
