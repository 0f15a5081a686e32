//! The client's background task, which is intercepted when it is spawned and polled by this crate.
//!
//! The client's own reconnect loses persistent watches, fails with too many watches, can busy-loop, and sends requests
//! that were cancelled long ago. It is therefore never allowed to reconnect: its task is dropped as soon as the
//! connection breaks, and a new client resumes the session.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures::future::{BoxFuture, Fuse, FutureExt};
use futures::task::AtomicWaker;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tracing::{Dispatch, Level};
use zookeeper_client as zk;

use crate::time::BootInstant;

type Task = Mutex<Fuse<BoxFuture<'static, ()>>>;

/// Dropping it closes the socket, and fails all requests that have no reply.
pub(crate) struct ClientTask {
    task: Arc<Task>,
    liveness: Arc<Liveness>,
    counting_waker: Arc<CountingWaker>,
    waker: Waker,
    last_polled: Mutex<BootInstant>,
    max_poll_gap: Duration,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum CaptureError {
    #[error(transparent)]
    Client(#[from] zk::Error),
    #[error("zookeeper-client spawned {0} tasks for one connection, but zk-recipes requires exactly one")]
    TaskCount(usize),
}

/// Tracks whether a connection is still in use.
pub(crate) struct Liveness {
    task: Weak<Task>,
    state: zk::StateWatcher,
    /// Cancelled when the connection is taken out of use.
    retired: CancellationToken,
}

/// The task's waker. It counts wake-ups and forwards them to the task's owner.
#[derive(Default)]
struct CountingWaker {
    owner: AtomicWaker,
    /// Set while the owner is about to poll the task anyway.
    is_muted: AtomicBool,
    wake_count: AtomicU32,
}

impl Wake for CountingWaker {
    fn wake(self: Arc<Self>) {
        if !self.is_muted.load(SeqCst) {
            self.wake_count.fetch_add(1, SeqCst);
            self.owner.wake();
        }
    }
}

impl ClientTask {
    /// Runs `connect`, and captures the task that it spawns.
    pub async fn capture(
        connect: impl Future<Output = Result<zk::Client, zk::Error>>,
    ) -> Result<(zk::Client, Self), CaptureError> {
        let (client, task) = capture_spawned_task(connect).await?;
        let task = Arc::new(Mutex::new(task.fuse()));
        let liveness = Arc::new(Liveness {
            task: Arc::downgrade(&task),
            state: client.state_watcher(),
            retired: CancellationToken::new(),
        });
        let counting_waker = Arc::<CountingWaker>::default();
        let last_polled = Mutex::new(BootInstant::now());
        let max_poll_gap = client.session_timeout() / 10 * 7;
        let waker = counting_waker.clone().into();
        Ok((client, Self { task, liveness, counting_waker, waker, last_polled, max_poll_gap }))
    }

    pub fn liveness(&self) -> &Arc<Liveness> {
        &self.liveness
    }

    /// Returns the number of times that the socket or the client's timer has woken the task. Wraps on overflow.
    pub fn wake_count(&self) -> u32 {
        self.counting_waker.wake_count.load(SeqCst)
    }

    /// Runs `queue`, which may pass requests to the client, and then polls the client's task. Returns `Ready` with the
    /// reason once the connection has ended.
    pub fn enqueue_and_poll(&self, cx: &Context<'_>, queue: impl FnOnce()) -> Poll<zk::Error> {
        // After a long process pause, the client's deadline may have passed. If connecting then fails immediately, the
        // client busy-loops within one poll for as long as the failure lasts.
        let now = BootInstant::now();
        let previous_poll = std::mem::replace(&mut *self.last_polled.lock(), now);
        if now - previous_poll > self.max_poll_gap {
            return Poll::Ready(zk::Error::Timeout);
        }
        self.counting_waker.owner.register(cx.waker());
        self.counting_waker.is_muted.store(true, SeqCst);
        queue();
        self.counting_waker.is_muted.store(false, SeqCst);
        let state = || self.liveness.state.peek_state();
        let is_connected = || state() == zk::SessionState::SyncConnected;
        let poll =
            || suppress_client_logs(|| Pin::new(&mut *self.task.lock()).poll(&mut Context::from_waker(&self.waker)));
        // A new TCP connection takes at least two polls, so stopping here prevents the client's own reconnect.
        if is_connected() && poll().is_pending() && is_connected() {
            return Poll::Pending;
        }
        Poll::Ready(match state() {
            zk::SessionState::Expired => zk::Error::SessionExpired,
            zk::SessionState::AuthFailed => zk::Error::AuthFailed,
            zk::SessionState::Closed => zk::Error::ClientClosed,
            _ => zk::Error::ConnectionLoss,
        })
    }

    /// Polls the client's task until its connection ends, and returns the reason.
    pub async fn run(&self) -> zk::Error {
        poll_fn(|cx| self.enqueue_and_poll(cx, || {})).await
    }

    /// Returns true if the session has ended. The client requests the close once all its clones are dropped.
    pub async fn close_session(self) -> bool {
        matches!(self.run().await, zk::Error::ClientClosed | zk::Error::SessionExpired)
    }
}

impl Drop for ClientTask {
    fn drop(&mut self) {
        self.liveness.retire();
    }
}

/// Runs `poll` with logging disabled, unless the client's debug level is enabled. The client logs a warning per attempt
/// and server, whereas this crate logs one per outage.
fn suppress_client_logs<T>(poll: impl FnOnce() -> T) -> T {
    const CLIENT: &str = "zookeeper_client";
    if tracing::enabled!(target: CLIENT, Level::WARN) && !tracing::enabled!(target: CLIENT, Level::DEBUG) {
        tracing::dispatcher::with_default(&Dispatch::none(), poll)
    } else {
        poll()
    }
}

async fn capture_spawned_task<T>(
    work: impl Future<Output = Result<T, zk::Error>>,
) -> Result<(T, BoxFuture<'static, ()>), CaptureError> {
    #[derive(Default)]
    struct TaskCollector(Mutex<Vec<BoxFuture<'static, ()>>>);

    impl spawns_core::Spawn for TaskCollector {
        fn spawn(&self, task: spawns_core::Task) {
            self.0.lock().push(Box::into_pin(task.future));
        }
    }

    let (collector, mut work) = (TaskCollector::default(), pin!(work));
    let outcome = poll_fn(|cx| {
        let _scope = spawns_core::enter(&collector);
        suppress_client_logs(|| work.as_mut().poll(cx))
    })
    .await?;
    match <[_; 1]>::try_from(collector.0.into_inner()) {
        Ok([task]) => Ok((outcome, task)),
        Err(tasks) => Err(CaptureError::TaskCount(tasks.len())),
    }
}

impl Liveness {
    pub fn is_live(&self) -> bool {
        !self.retired.is_cancelled() && self.state.peek_state() == zk::SessionState::SyncConnected
    }

    pub(super) fn retire(&self) {
        self.retired.cancel();
    }

    /// Runs `future`, which waits on the client's watchers and would panic if polled after the task is dropped. Returns
    /// `None` once the connection has ended.
    pub async fn while_live<T>(&self, future: impl Future<Output = T>) -> Option<T> {
        let (mut future, mut retired) = (pin!(future), pin!(self.retired.cancelled()));
        poll_fn(|cx| match self.task.upgrade().filter(|_| !self.retired.is_cancelled()) {
            Some(_task_guard) => match future.as_mut().poll(cx) {
                Poll::Ready(outcome) => Poll::Ready(Some(outcome)),
                Poll::Pending => retired.as_mut().poll(cx).map(|()| None),
            },
            None => Poll::Ready(None),
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn capture_fails_unless_exactly_one_task_is_spawned() {
        for count in 0..3 {
            let outcome = capture_spawned_task(async {
                for _ in 0..count {
                    drop(spawns_core::spawn(async {}));
                }
                Ok(())
            });
            match outcome.await {
                Ok(_) => assert_eq!(count, 1),
                Err(error) => assert!(count != 1 && error.to_string().contains(&format!("spawned {count} tasks"))),
            }
        }
    }
}
