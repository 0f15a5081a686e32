//! A stream of every change to a node or a subtree.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::Stream;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use crate::client::{AddWatchMode, EventType, PathEvent, PersistentEvents};
use crate::error::{Error, Result};
use crate::ops::{RECEIPT_CONTAINER, awaitable, debug_by_path};
use crate::path::ZkPath;
use crate::session::{Call, Connection, RequestKind, ResolvedPath};

const DEFAULT_CAPACITY: usize = 65_536;
const MAX_CAPACITY: usize = 1 << 28;

/// An item of a [`PersistentWatch`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WatchEvent {
    /// The node was created.
    Created(ZkPath),
    /// The node's data was set.
    DataChanged(ZkPath),
    /// A child of the node was created or deleted. A recursive watch reports the child's own event instead.
    ChildrenChanged(ZkPath),
    /// The node was deleted.
    Deleted(ZkPath),
    /// Events may have been missed here. The watch is active again, so read the state that you need and continue.
    Gap,
}

/// A [`Stream`] of every change to a node or a subtree, in the order of the commits. It reads no data. It ends when the
/// handle is closed, and dropping it removes the watch.
///
/// A read through the handle is never older than an event that the stream has returned. Newer servers send no event for
/// a node that the handle may not read, and no server reports a change of ACL. Neither causes a gap.
///
/// # Disconnects and expiry
/// The watch is set again after an outage of any length. Servers do not replay events, so the stream then has a
/// [`Gap`](WatchEvent::Gap). So it does if the consumer lags by more than the
/// [capacity](PersistentWatchBuilder::capacity).
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let server = zk_recipes_testkit::Cluster::single().await?;
/// # let zk = zk_recipes::Framework::builder(server.connect_string()).connect().await?;
/// use futures::StreamExt;
/// use zk_recipes::WatchEvent;
///
/// let mut events = zk.persistent_watch("/jobs").recursive().await?;
/// let job = zk.create("/jobs").await?.path;
/// zk.delete(&job).await?;
/// assert_eq!(events.next().await, Some(WatchEvent::Created(job.clone())));
/// assert_eq!(events.next().await, Some(WatchEvent::Deleted(job)));
/// # Ok(()) }
/// ```
#[must_use = "dropping it removes the watch"]
#[doc(alias = "PersistentWatcher", alias = "addWatch")]
pub struct PersistentWatch {
    path: ZkPath,
    events: mpsc::Receiver<WatchEvent>,
    _task: AbortOnDropHandle<()>,
}

/// Starts a [`PersistentWatch`], and returns it once the server has set the watch. See
/// [`Framework::persistent_watch`](crate::Framework::persistent_watch).
#[must_use = "a builder does nothing until it is awaited"]
pub struct PersistentWatchBuilder {
    target: Result<ResolvedPath>,
    mode: AddWatchMode,
    capacity: usize,
}

/// The sending side of a bounded queue, whose last slot is reserved for a gap.
struct EventBuffer {
    sender: mpsc::Sender<WatchEvent>,
    ends_with_gap: bool,
}

awaitable!(PersistentWatchBuilder => PersistentWatch);
debug_by_path!(PersistentWatchBuilder, target);

impl PersistentWatchBuilder {
    pub(crate) fn new(target: Result<ResolvedPath>) -> Self {
        Self { target, mode: AddWatchMode::Persistent, capacity: DEFAULT_CAPACITY }
    }

    /// Also watches all descendants of the node.
    pub fn recursive(self) -> Self {
        Self { mode: AddWatchMode::PersistentRecursive, ..self }
    }

    /// Buffers at most `capacity` events for a slow consumer, and replaces further ones with a gap. The default is
    /// 65,536. Only buffered events take memory.
    pub fn capacity(self, capacity: usize) -> Self {
        Self { capacity, ..self }
    }

    async fn run(self) -> Result<PersistentWatch> {
        let Self { target, mode, capacity } = self;
        let mut target = target?;
        if !(1..=MAX_CAPACITY).contains(&capacity) {
            return Err(Error::invalid(format!("`capacity` must be in 1..={MAX_CAPACITY}, got {capacity}")));
        }
        let main_session = target.scope.session.clone();
        target.scope.session = main_session.get_watch_session(mode).await?;
        let server_events = set_watch(target.call(), &target, mode).await?;
        let (sender, events) = mpsc::channel(capacity + 1);
        let buffer = EventBuffer { sender, ends_with_gap: false };
        let path = target.path.clone();
        let task = main_session.clone().spawn_owned(async move {
            // The watch session closes with the main session.
            let _main_session = main_session;
            let _ = forward_events(server_events, buffer, &target, mode).await;
        });
        Ok(PersistentWatch { path, events, _task: task })
    }
}

async fn set_watch(mut call: Call<'_>, target: &ResolvedPath, mode: AddWatchMode) -> Result<PersistentEvents> {
    let register = |connection: Arc<Connection>| async move {
        // Without the sync, a lagging server would report writes that preceded the watch.
        connection.requests.sync("/").await?;
        connection.watch_persistently(&target.absolute, mode).await
    };
    let server_events = call.execute(RequestKind::Repeatable, register).await?;
    // A read that follows must show every change that the watch will not report.
    target.session().raise_read_barrier();
    Ok(server_events)
}

/// Runs until the handle is closed.
async fn forward_events(
    mut server_events: PersistentEvents,
    mut buffer: EventBuffer,
    target: &ResolvedPath,
    mode: AddWatchMode,
) -> Result<()> {
    loop {
        while let Ok(server_event) = server_events.next().await {
            if let Some(event) = convert_event(server_event, target) {
                target.session().raise_read_barrier();
                buffer.push_event(event);
            }
        }
        server_events = loop {
            match set_watch(target.background_call(), target, mode).await {
                Ok(server_events) => break server_events,
                Err(error) if target.session().connection().is_err() => return Err(error),
                Err(error) => tracing::warn!(path = %target.path, %error, "cannot set a persistent watch; retrying"),
            }
            target.background_call().wait_for_retry().await?;
        };
        buffer.push_gap();
    }
}

/// Returns `None` for the library's temporary nodes below `target`.
fn convert_event((absolute, event_type): PathEvent, target: &ResolvedPath) -> Option<WatchEvent> {
    let relative_path = absolute.strip_prefix(target.absolute.prefix())?;
    if relative_path.split('/').any(|name| name.starts_with(RECEIPT_CONTAINER)) {
        return None;
    }
    let path = ZkPath::from_absolute(&absolute, &target.scope.root)?;
    match event_type {
        EventType::NodeCreated => Some(WatchEvent::Created(path)),
        EventType::NodeDataChanged => Some(WatchEvent::DataChanged(path)),
        EventType::NodeChildrenChanged => Some(WatchEvent::ChildrenChanged(path)),
        EventType::NodeDeleted => Some(WatchEvent::Deleted(path)),
        EventType::Session => None,
    }
}

impl EventBuffer {
    fn push_event(&mut self, event: WatchEvent) {
        if self.sender.capacity() > 1 {
            self.ends_with_gap = false;
            let _ = self.sender.try_send(event);
        } else {
            self.push_gap();
        }
    }

    /// A gap that is still buffered covers every event that is missed before the consumer receives it.
    fn push_gap(&mut self) {
        let is_empty = self.sender.capacity() == self.sender.max_capacity();
        if is_empty || !self.ends_with_gap {
            self.ends_with_gap = true;
            let _ = self.sender.try_send(WatchEvent::Gap);
        }
    }
}

impl Stream for PersistentWatch {
    type Item = WatchEvent;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<WatchEvent>> {
        self.events.poll_recv(cx)
    }
}

impl fmt::Debug for PersistentWatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PersistentWatch").field(&self.path).finish()
    }
}
