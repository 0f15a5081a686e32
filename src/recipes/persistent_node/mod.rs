//! An ephemeral node that restores itself.

mod ephemeral;
mod reconciler;
mod ttl;

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::future::{BoxFuture, FutureExt};
use tokio::sync::watch;

use self::ephemeral::MergeFn;
use self::reconciler::{DesiredState, NodeKind, NodeStatus, Reconcilers};
use super::sequence::ensure_sequence_capacity;
use crate::client::{RequestError, Stat, request_size};
use crate::error::{Error, Result};
use crate::framework::Framework;
use crate::ops::{NewNode, StepResult};
use crate::path::ZkPath;
use crate::session::ResolvedPath;
use crate::time::with_timeout;

const TTL_RANGE: std::ops::RangeInclusive<Duration> = Duration::from_millis(100)..=Duration::from_hours(30 * 365 * 24);

/// An ephemeral node that is restored, with its latest data, whenever it is deleted or modified. Dropping it deletes
/// the node, unless the node has a [TTL](PersistentNodeBuilder::ttl). Missing parents are created as containers.
///
/// # Disconnects and expiry
/// A disconnect does not affect the node. After a session expiry, it is recreated in the new session. If the servers
/// still have the handle's previous session, that session's node is replaced in one transaction. If any other session
/// owns the node, it is not modified, and is recreated once it has been deleted.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let server = zk_recipes_testkit::Cluster::single().await?;
/// # let zk = zk_recipes::Framework::builder(server.connect_string()).connect().await?;
/// let node = zk.persistent_node("/workers/host-1", "starting").await?;
/// node.set_data("ready").await?;
/// assert_eq!(zk.get("/workers/host-1").await?.data, b"ready");
/// node.close().await?;
/// # Ok(()) }
/// ```
#[must_use = "dropping it deletes the node"]
#[doc(alias = "PersistentEphemeralNode")]
pub struct PersistentNode {
    target: ResolvedPath,
    desired: watch::Sender<DesiredState>,
    status: watch::Receiver<NodeStatus>,
}

/// Starts a [`PersistentNode`] when it is awaited. See [`Framework::persistent_node`].
#[must_use = "a builder does nothing until it is awaited"]
pub struct PersistentNodeBuilder {
    settings: Settings,
    start: Option<BoxFuture<'static, Result<PersistentNode>>>,
}

#[derive(Clone)]
struct Settings {
    zk: Framework,
    path: String,
    data: Vec<u8>,
    is_sequential: bool,
    ttl: Option<Duration>,
    merge: Option<MergeFn>,
}

impl PersistentNodeBuilder {
    pub(super) fn new(zk: Framework, path: &str, data: &[u8]) -> Self {
        let settings =
            Settings { zk, path: path.into(), data: data.into(), is_sequential: false, ttl: None, merge: None };
        Self { settings, start: None }
    }

    /// Makes the server append an increasing ten-digit number to the name. The node keeps that name when it is
    /// recreated, so missing parents are created as persistent nodes, whose sequence numbers do not restart.
    pub fn sequential(mut self) -> Self {
        self.settings.is_sequential = true;
        self
    }

    /// Makes the node expire once no process has maintained it for `ttl`, within the server's next two sweeps. It is
    /// then not ephemeral: it survives session expiry, a drop, and a restart of this program, which takes it over.
    ///
    /// [`close`](PersistentNode::close) deletes the node, unless another process maintains it too. Data that another
    /// client writes is not reverted. The node has one child, `touch`. The server must run with
    /// `zookeeper.extendedTypesEnabled`.
    ///
    /// An existing node with different or empty data and no `touch` child is either a predecessor's container or an
    /// unrelated persistent node. The builder waits for the server to sweep it, for 75 seconds or eight session
    /// timeouts, whichever is shorter.
    #[doc(alias = "PersistentTtlNode")]
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.settings.ttl = Some(ttl);
        self
    }

    /// Stores the result of `merge(data, external)` instead of the node's data, to keep part of what others write.
    ///
    /// `external` is the data that another client has written since the last call, if any. `merge` runs on the
    /// session's runtime, whenever there is new data of either kind. It cannot be combined with [`ttl`](Self::ttl).
    pub fn merge_external_writes(
        mut self,
        merge: impl Fn(&[u8], Option<&[u8]>) -> Vec<u8> + Send + Sync + 'static,
    ) -> Self {
        self.settings.merge = Some(Arc::new(merge));
        self
    }
}

impl Future for PersistentNodeBuilder {
    type Output = Result<PersistentNode>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { settings, start } = &mut *self;
        start.get_or_insert_with(|| settings.clone().start().boxed()).poll_unpin(cx)
    }
}

impl fmt::Debug for PersistentNodeBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PersistentNodeBuilder").field("path", &self.settings.path).finish_non_exhaustive()
    }
}

impl Settings {
    async fn start(self) -> Result<PersistentNode> {
        let invalid = |reason: &str| Err(Error::invalid(format!("invalid persistent node {}: {reason}", self.path)));
        match (self.is_sequential, self.ttl) {
            (true, Some(_)) => invalid("`sequential` cannot be combined with `ttl`, which needs a stable name"),
            (_, Some(ttl)) if !TTL_RANGE.contains(&ttl) => {
                invalid(&format!("`ttl` must be between 100 ms and 30 years, got {ttl:?}"))
            }
            (_, Some(_)) if self.merge.is_some() => invalid("`merge_external_writes` cannot be combined with `ttl`"),
            (false, ttl) => {
                let kind = ttl.map_or_else(|| NodeKind::Ephemeral(self.merge.clone()), NodeKind::Ttl);
                PersistentNode::start(self.zk.scope.target(&self.path)?, &self.data, kind).await
            }
            // Runs in a task, so that a node whose caller is cancelled still gets a reconciler, which deletes it.
            (true, None) => {
                self.zk.runtime().clone().spawn(self.start_sequential()).await.map_err(|_| Error::Closed)?
            }
        }
    }

    async fn start_sequential(self) -> Result<PersistentNode> {
        let zk = &self.zk;
        let node = NewNode::new(&self.path).data(&self.data).ephemeral().sequential();
        let parent = ZkPath::new(format!("{}0", self.path))?.parent().unwrap_or_else(ZkPath::root);
        // Without READ permission, the counter cannot be checked.
        if let Some(stat) = zk.exists(&parent).await.or_else(ignore_no_auth)? {
            ensure_sequence_capacity(zk, &parent, &stat).await?;
        }
        loop {
            let session_id = zk.session_id();
            match zk.transaction().create_node(node.clone()).exactly_once().await.as_deref() {
                Ok([StepResult::Created(path)]) => {
                    let kind = NodeKind::Ephemeral(self.merge.clone());
                    return PersistentNode::start(zk.scope.target(path)?, &self.data, kind).await;
                }
                // The node's name is unknown after a lost response. A retry would create a duplicate next to an orphan.
                Ok(_) => return Err(RequestError::CONNECTION_LOSS.into_outcome_unknown(&parent)),
                // If the node was created, it is deleted with the session that has ended.
                Err(Error::OutcomeUnknown { .. }) if session_id.is_none() || zk.session_id() != session_id => {}
                Err(Error::Transaction { cause, .. }) => match &**cause {
                    Error::NoNode { path } => {
                        zk.create(path).with_parents().if_absent().await?;
                    }
                    error => return Err(error.clone()),
                },
                Err(error) => return Err(error.clone()),
            }
        }
    }
}

impl PersistentNode {
    async fn start(target: ResolvedPath, data: &[u8], kind: NodeKind) -> Result<Self> {
        check_size(&target, data)?;
        let (desired, status) = target.session().get_extension::<Reconcilers>().start(&target, data, kind).await?;
        let node = Self { target, desired, status };
        node.wait_for_revision(0).await?;
        Ok(node)
    }

    /// Returns the node's path.
    pub fn path(&self) -> &ZkPath {
        &self.target.path
    }

    /// Replaces the node's data, and waits until the write is committed.
    ///
    /// # Cancel safety
    /// From the first poll, `data` is the desired data. If the call is cancelled or exhausts the retry policy, `data`
    /// is written later.
    pub async fn set_data(&self, data: impl AsRef<[u8]>) -> Result<()> {
        check_size(&self.target, data.as_ref())?;
        let mut revision = 0;
        self.desired.send_modify(|desired| {
            desired.revision += 1;
            desired.data = data.as_ref().into();
            revision = desired.revision;
        });
        self.wait_for_revision(revision).await
    }

    /// Deletes the node, and waits for the deletion. If the retry policy is exhausted, the node is deleted later.
    pub async fn close(self) -> Result<()> {
        let Self { target, desired, mut status } = self;
        // The drop notifies the task.
        desired.send_if_modified(|desired| {
            desired.is_closed = true;
            false
        });
        drop(desired);
        let removal = async {
            match status.wait_for(|status| matches!(status, NodeStatus::Removed(_))).await.as_deref() {
                Ok(NodeStatus::Removed(result)) => result.clone(),
                _ => target.session().connection().and(Err(Error::Panicked)),
            }
        };
        target.run_unless_unreachable(removal).await?
    }

    /// Waits until the reconciler has applied `revision` or a later one.
    async fn wait_for_revision(&self, revision: u64) -> Result<()> {
        let mut status = self.status.clone();
        let wait_until_applied = async {
            loop {
                let timeout = match &*status.borrow_and_update() {
                    NodeStatus::Applied(applied_revision) if *applied_revision >= revision => return Ok(()),
                    NodeStatus::Failed(failed_revision, error) if *failed_revision >= revision => {
                        return Err(error.clone());
                    }
                    NodeStatus::Occupied(timeout) => *timeout,
                    _ => Duration::MAX,
                };
                let connection = self.target.session().connection().unwrap_or_default();
                let change = with_timeout(timeout, status.changed()).await;
                match (change, connection) {
                    (Some(Ok(())), _) => {}
                    (Some(Err(_)), _) => return Err(Error::Closed),
                    // The occupant's session may not have expired during an outage, so the timeout counts only if one
                    // connection has lasted throughout.
                    (None, Some(connection)) if connection.requests.sync("/").await.is_ok() => {
                        return Err(Error::NodeExists { path: self.path().clone() });
                    }
                    (None, _) => {}
                }
            }
        };
        self.target.run_unless_unreachable(wait_until_applied).await?
    }
}

impl fmt::Debug for PersistentNode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PersistentNode").field(self.path()).finish()
    }
}

fn check_size(target: &ResolvedPath, data: &[u8]) -> Result<()> {
    target.check_size(
        request_size::HEADER_SIZE
            + request_size::get_set_data_size(&target.absolute, data)
            + request_size::get_acl_size(&target.get_acl()),
    )
}

fn ignore_no_auth(error: Error) -> Result<Option<Stat>> {
    if matches!(error, Error::NoAuth { .. }) { Ok(None) } else { Err(error) }
}
