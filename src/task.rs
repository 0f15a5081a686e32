//! Tasks whose ownership differs from that of `tokio::spawn`.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use futures::future::{BoxFuture, FutureExt, OptionFuture, WeakShared};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::task::AbortHandle;

use crate::{Error, Result};

/// Drops the future, then aborts its task. An abort alone is not enough: on another thread, the task could still queue
/// a request after the drop.
struct CancelOnDrop<T> {
    work: Arc<Mutex<Option<BoxFuture<'static, T>>>>,
    task: AbortHandle,
}

/// Runs `work` on `runtime`, even while the returned future is not polled. Dropping that future cancels `work`
/// immediately.
pub(crate) async fn drive<T: Send + 'static>(
    runtime: &Handle,
    work: impl Future<Output = T> + Send + 'static,
) -> Result<T> {
    let work = Arc::new(Mutex::new(Some(work.boxed())));
    let task_work = work.clone();
    let task =
        runtime.spawn(poll_fn(move |cx| task_work.lock().as_mut().map_or(Poll::Pending, |work| work.poll_unpin(cx))));
    let _cancel_on_drop = CancelOnDrop { work, task: task.abort_handle() };
    task.await.map_err(|error| if error.is_panic() { Error::Panicked } else { Error::Closed })
}

impl<T> Drop for CancelOnDrop<T> {
    fn drop(&mut self) {
        let work = self.work.lock().take();
        drop(work);
        self.task.abort();
    }
}

/// A task that its waiters also poll, so that closing does not depend on the session's runtime.
///
/// The runtime owns the future, and drops it on shutdown.
#[derive(Clone)]
pub(crate) struct SharedTask(Option<WeakShared<BoxFuture<'static, ()>>>);

impl SharedTask {
    pub fn spawn(runtime: &Handle, work: impl Future<Output = ()> + Send + 'static) -> Self {
        let work = work.boxed().shared();
        let task = Self(work.downgrade());
        runtime.spawn(work);
        task
    }

    pub fn is_running(&self) -> bool {
        self.0.as_ref().and_then(WeakShared::upgrade).is_some()
    }

    pub async fn wait_until_finished(&self) {
        OptionFuture::from(self.0.as_ref().and_then(WeakShared::upgrade)).await;
    }
}

/// Runs `work` until `cancelled` resolves or `is_cancelled` returns true. Returns `None` in those cases.
///
/// `is_cancelled` is checked before each poll: after a process pause, `work` can be woken before the timer in
/// `cancelled`.
pub(crate) async fn run_until_cancelled<T>(
    work: impl Future<Output = T>,
    is_cancelled: impl Fn() -> bool,
    cancelled: impl Future<Output = ()>,
) -> Option<T> {
    let mut work = pin!(work);
    let mut cancelled = pin!(cancelled);
    poll_fn(|cx| {
        if is_cancelled() || cancelled.as_mut().poll(cx).is_ready() {
            return Poll::Ready(None);
        }
        work.as_mut().poll(cx).map(Some)
    })
    .await
}
