//! A one-shot watch whose removal is queued like any other request.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, ready};

use futures::future::{BoxFuture, FutureExt};
use zookeeper_client as zk;

use super::send_queue::{ConnectionContext, Job, Priority, SendQueue};
use super::watched_node::WatchedNode;
use super::window::{OVERHEAD, Size};

/// Removals have no visible reply, so the window cannot count them. After this many, one request is charged for all.
const REMOVALS_PER_FENCE: usize = 256;

/// A watch that the server has set. It can be awaited only through
/// `Connection::register_watch`, which adds the background check.
pub(crate) struct OneshotWatch {
    pub(crate) event: PendingEvent,
    pub(crate) node: WatchedNode,
}

/// The event of a watch. Panics if polled after its connection's task is dropped: see [`Liveness`](super::Liveness).
pub(crate) struct PendingEvent {
    /// `None` once it has fired.
    event: Option<BoxFuture<'static, zk::WatchedEvent>>,
    send_queue: Arc<SendQueue>,
}

impl OneshotWatch {
    pub(super) fn new(watcher: zk::OneshotWatcher, node: WatchedNode, send_queue: Arc<SendQueue>) -> Self {
        Self { event: PendingEvent { event: Some(watcher.changed().boxed()), send_queue }, node }
    }
}

impl Future for PendingEvent {
    type Output = zk::EventType;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<zk::EventType> {
        let event = ready!(self.event.as_mut().map_or(Poll::Pending, |event| event.poll_unpin(cx)));
        self.event = None;
        Poll::Ready(event.event_type)
    }
}

impl Drop for PendingEvent {
    fn drop(&mut self) {
        let Some(event) = self.event.take() else { return };
        let dropped = self.send_queue.context.dropped_watches.fetch_add(1, Ordering::Relaxed) + 1;
        let is_fence = dropped.is_multiple_of(REMOVALS_PER_FENCE);
        let start = move |client: &Arc<zk::Client>, _: &Arc<ConnectionContext>| {
            drop(event);
            let client = client.clone();
            is_fence.then(|| async move { client.check_stat("/").await.ok().map(|_| OVERHEAD) }.boxed())
        };
        let size = Size::with_small_reply(if is_fence { REMOVALS_PER_FENCE * OVERHEAD } else { 0 });
        self.send_queue.push(Priority::Calls, Job { size, operation: None, start: Box::new(start) });
    }
}
