//! The task behind a [`PersistentNode`](crate::PersistentNode).

use std::collections::hash_map::{Entry, HashMap};
use std::mem;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::ephemeral::{EphemeralNode, MergeFn, delete_if_owned};
use super::ttl::TtlNode;
use crate::error::{Error, Result};
use crate::path::ZkPath;
use crate::session::{RequestKind, ResolvedPath};
use crate::time::{sleep, with_timeout};

/// By default, servers sweep empty containers once a minute.
const CONTAINER_SWEEP_TIMEOUT: Duration = Duration::from_secs(75);
const RETRY_DELAY: Duration = Duration::from_millis(500);

/// The state that the owner of a node requests.
#[derive(Clone)]
pub(crate) struct DesiredState {
    /// The number of times that `data` has been replaced.
    pub revision: u64,
    pub data: Arc<[u8]>,
    /// Whether the owner has called `close`, which deletes a node with a TTL too.
    pub is_closed: bool,
}

#[derive(Clone)]
pub(crate) enum NodeKind {
    Ephemeral(Option<MergeFn>),
    Ttl(Duration),
}

enum Reconciler {
    Ephemeral(EphemeralNode),
    Ttl(TtlNode),
}

#[derive(Clone, Debug)]
pub(crate) enum NodeStatus {
    Starting,
    /// This handle owns the node, and has written this revision of the data.
    Applied(u64),
    /// Another client owns the node. Contains the timeout of the wait for its deletion.
    Occupied(Duration),
    /// The write of this revision failed.
    Failed(u64, Error),
    Removed(Result<()>),
}

/// The reconcilers of a session, by path. Two reconcilers of one node would revert each other's writes indefinitely.
#[derive(Default)]
pub(crate) struct Reconcilers(Mutex<HashMap<ZkPath, ReconcilerHandle>>);

struct ReconcilerHandle {
    desired: watch::Receiver<DesiredState>,
    status: watch::Receiver<NodeStatus>,
}

impl Reconcilers {
    /// Spawns a task that maintains the node until the returned sender is dropped.
    pub(crate) async fn start(
        self: &Arc<Self>,
        target: &ResolvedPath,
        data: &[u8],
        kind: NodeKind,
    ) -> Result<(watch::Sender<DesiredState>, watch::Receiver<NodeStatus>)> {
        let (desired, desired_receiver) =
            watch::channel(DesiredState { revision: 0, data: data.into(), is_closed: false });
        let (status_sender, status) = watch::channel(NodeStatus::Starting);
        self.register_path(target, ReconcilerHandle { desired: desired_receiver.clone(), status: status.clone() })
            .await?;
        let reconcilers = self.clone();
        let task_target = target.clone();
        target.session().spawn(async move {
            let transferable_nodes = task_target.session().transferable_nodes();
            let reconciler = match kind {
                NodeKind::Ttl(ttl) => Reconciler::Ttl(TtlNode::new(ttl)),
                NodeKind::Ephemeral(merge) => {
                    transferable_nodes.insert(task_target.absolute.clone());
                    Reconciler::Ephemeral(EphemeralNode::new(merge))
                }
            };
            let run = AssertUnwindSafe(run_reconciler(&task_target, &reconciler, desired_receiver, &status_sender));
            if run.catch_unwind().await.is_err() {
                let delete_node = |connection| delete_if_owned(connection, &task_target, false);
                let _ = task_target.background_call().execute(RequestKind::Repeatable, delete_node).await;
                status_sender.send_replace(NodeStatus::Failed(u64::MAX, Error::Panicked));
            }
            transferable_nodes.remove(&task_target.absolute);
            reconcilers.0.lock().remove(&task_target.absolute);
        });
        Ok((desired, status))
    }

    /// Registers `handle` for the path of `target`. First waits for a previous reconciler that is shutting down.
    async fn register_path(&self, target: &ResolvedPath, handle: ReconcilerHandle) -> Result<()> {
        loop {
            let mut predecessor_status = match self.0.lock().entry(target.absolute.clone()) {
                Entry::Vacant(entry) if !target.path.is_root() => {
                    entry.insert(handle);
                    return Ok(());
                }
                Entry::Occupied(entry) if entry.get().desired.has_changed().is_err() => entry.get().status.clone(),
                _ => return Err(Error::NodeExists { path: target.path.clone() }),
            };
            target.session().connection()?;
            let wait_for_predecessor = async { while predecessor_status.changed().await.is_ok() {} };
            target.run_unless_unreachable(wait_for_predecessor).await?;
        }
    }
}

impl Reconciler {
    /// Returns the time after which the node must be written again.
    fn get_refresh_interval(&self) -> Duration {
        match self {
            Self::Ephemeral(_) => Duration::MAX,
            Self::Ttl(node) => node.ttl / 3,
        }
    }

    /// Returns how long to wait for the removal of a crashed predecessor's node.
    fn get_takeover_timeout(&self, session_timeout: Duration) -> Duration {
        match self {
            Self::Ephemeral(_) => session_timeout * 2,
            Self::Ttl(_) => CONTAINER_SWEEP_TIMEOUT.min(session_timeout * 8),
        }
    }
}

async fn run_reconciler(
    target: &ResolvedPath,
    reconciler: &Reconciler,
    mut desired_receiver: watch::Receiver<DesiredState>,
    status_sender: &watch::Sender<NodeStatus>,
) {
    let mut applied_revision = None;
    // Pending for as long as this session is known to own the node.
    let mut ownership_watch = None;
    while desired_receiver.has_changed().is_ok() {
        let DesiredState { revision, data, .. } = desired_receiver.borrow_and_update().clone();
        let mut call = target.background_call();
        let attempt = call.execute(RequestKind::Repeatable, |connection| match reconciler {
            Reconciler::Ttl(node) => {
                let must_write = applied_revision != Some(revision);
                let was_owned = applied_revision.is_some();
                node.touch(connection, target, &data, must_write, was_owned).left_future()
            }
            Reconciler::Ephemeral(node) => node.reconcile(connection, target, &data).right_future(),
        });
        ownership_watch = None;
        let result = tokio::select! {
            result = attempt => result,
            _ = desired_receiver.changed() => continue,
        };
        let (mut next_trigger, is_owned) = match result {
            Err(Error::Closed | Error::AuthFailed) => return,
            Err(error) => {
                if !matches!(*status_sender.borrow(), NodeStatus::Failed(..)) {
                    tracing::warn!(path = %target.path, %error, "failed to restore a node; retrying");
                }
                status_sender.send_replace(NodeStatus::Failed(revision, error));
                (sleep(RETRY_DELAY).boxed(), false)
            }
            Ok((node_watch, is_owned)) => {
                if !is_owned && !matches!(*status_sender.borrow(), NodeStatus::Occupied(_)) {
                    tracing::info!(path = %target.path, "another session has this node; waiting for its deletion");
                }
                let takeover_timeout = reconciler.get_takeover_timeout(node_watch.session_timeout());
                let status =
                    if is_owned { NodeStatus::Applied(revision) } else { NodeStatus::Occupied(takeover_timeout) };
                // Changes to another session's node must not restart the takeover timeout.
                status_sender.send_if_modified(|current| {
                    let previous = mem::replace(current, status);
                    is_owned || !matches!(previous, NodeStatus::Occupied(_))
                });
                applied_revision = is_owned.then_some(revision);
                let trigger = with_timeout(reconciler.get_refresh_interval(), node_watch.wait_until_triggered());
                (trigger.map(drop).boxed(), is_owned)
            }
        };
        tokio::select! {
            biased;
            () = &mut next_trigger => {}
            _ = desired_receiver.changed() => ownership_watch = is_owned.then_some(next_trigger),
        }
    }
    if matches!(reconciler, Reconciler::Ttl(_)) && !desired_receiver.borrow().is_closed {
        return;
    }
    let mut call = target.background_call();
    let removal = call.execute(RequestKind::Repeatable, |connection| {
        if ownership_watch.as_mut().is_some_and(|watch| watch.now_or_never().is_some()) {
            ownership_watch = None;
        }
        match reconciler {
            Reconciler::Ttl(node) => node.remove(connection, target).left_future(),
            Reconciler::Ephemeral(_) => delete_if_owned(connection, target, ownership_watch.is_some()).right_future(),
        }
    });
    status_sender.send_replace(NodeStatus::Removed(removal.await));
}
