//! One-shot watches that survive disconnects and session expiry.

use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::future::BoxFuture;

use crate::client::{EventType, RequestResult, Stat, WatchType, is_same_node};
use crate::error::Result;
use crate::path::ZkPath;
use crate::session::{Connection, RegisteredWatch, RequestKind, ResolvedPath, WakeReason};

/// The type of change to a watched node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EventKind {
    /// The node was created.
    Created,
    /// The node's data was set.
    DataChanged,
    /// A child was added or removed.
    ChildrenChanged,
    /// The node was deleted.
    Deleted,
}

/// The change that a [`Watcher`] waited for.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "WatchedEvent")]
pub struct NodeEvent {
    /// The type of change.
    pub kind: EventKind,
    /// The path of the watched node.
    pub path: ZkPath,
}

/// A future for the first change after a read. Dropping it removes the watch.
///
/// It survives disconnects and session expiry, and reports a change that it detects after reconnecting. A node that was
/// both created and deleted during the outage is not detected. It fails if the handle is closed or the node becomes
/// unreadable.
#[must_use = "a watcher does nothing until it is awaited"]
#[doc(alias = "CuratorWatcher")]
pub struct Watcher(BoxFuture<'static, Result<NodeEvent>>);

/// The state of an existing node, as returned by a read.
#[derive(Clone, Copy)]
pub(super) struct ObservedState {
    pub stat: Stat,
    /// A hash of the children's names, if they were read. The stat has no timestamp for child changes, by which a
    /// restored ensemble could be detected.
    children_hash: u64,
}

impl ObservedState {
    pub fn new(stat: Stat, children: &[String]) -> Self {
        let hash = |name| BuildHasherDefault::<DefaultHasher>::new().hash_one(name);
        Self { stat, children_hash: children.iter().map(hash).fold(0, u64::wrapping_add) }
    }
}

/// Reads the node at `path` and registers a watch of `watch_type`. The state is `None` if the node is absent.
pub(super) async fn read_and_watch(
    watch_type: WatchType,
    connection: Arc<Connection>,
    path: &ZkPath,
) -> RequestResult<(Option<ObservedState>, RegisteredWatch)> {
    if watch_type == WatchType::Children {
        let (listing, registered_watch) = connection.watch_children(path.as_str()).await?;
        return Ok((listing.map(|(names, stat)| ObservedState::new(stat, &names)), registered_watch));
    }
    let (stat, watcher) = connection.requests.check_and_watch_stat(path.as_str()).await?;
    Ok((stat.map(|stat| ObservedState::new(stat, &[])), connection.register_watch(watcher)))
}

/// Returns the change from `before` to `after`, if any.
fn detect_change(
    watch_type: WatchType,
    before: Option<ObservedState>,
    after: Option<ObservedState>,
) -> Option<EventKind> {
    match (before, after) {
        (None, after) => after.map(|_| EventKind::Created),
        (Some(before), Some(after)) if is_same_node(&before.stat, &after.stat) => {
            let kind = if watch_type == WatchType::Node { EventKind::DataChanged } else { EventKind::ChildrenChanged };
            let has_changed =
                !watch_type.is_unchanged(&before.stat, &after.stat) || before.children_hash != after.children_hash;
            has_changed.then_some(kind)
        }
        _ => Some(EventKind::Deleted),
    }
}

impl Watcher {
    pub(super) fn new(
        target: ResolvedPath,
        watch_type: WatchType,
        before: Option<ObservedState>,
        mut registered_watch: RegisteredWatch,
    ) -> Self {
        Self(Box::pin(async move {
            let kind = loop {
                match registered_watch.wait_until_triggered().await {
                    WakeReason::Event(EventType::NodeCreated) => break EventKind::Created,
                    WakeReason::Event(EventType::NodeDeleted) => break EventKind::Deleted,
                    WakeReason::Event(EventType::NodeChildrenChanged) => break EventKind::ChildrenChanged,
                    WakeReason::Event(_) => break EventKind::DataChanged,
                    WakeReason::Recheck | WakeReason::Disconnected => {}
                }
                let mut call = target.background_call();
                let (after, next_watch) = call
                    .execute(RequestKind::Repeatable, |connection| {
                        read_and_watch(watch_type, connection, &target.absolute)
                    })
                    .await?;
                match detect_change(watch_type, before, after) {
                    Some(kind) => break kind,
                    None => registered_watch = next_watch,
                }
            };
            Ok(NodeEvent { kind, path: target.path })
        }))
    }
}

impl Future for Watcher {
    type Output = Result<NodeEvent>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.as_mut().poll(cx)
    }
}

impl fmt::Debug for Watcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Watcher").finish_non_exhaustive()
    }
}
