//! `Drain`: takes all ready items from a stream without waiting.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};

use futures::{Stream, StreamExt};

#[derive(Default)]
struct WakeFlag(AtomicBool);

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::SeqCst);
    }
}

/// Unlike `now_or_never`, polls again if the stream returns `Pending` and wakes itself, as it does when it yields with
/// items remaining. A grant must not miss an event that has already arrived.
pub(super) struct Drain {
    wake_flag: Arc<WakeFlag>,
    waker: Waker,
}

impl Drain {
    pub fn new() -> Self {
        let wake_flag = Arc::<WakeFlag>::default();
        Self { waker: wake_flag.clone().into(), wake_flag }
    }

    pub fn next_ready<S: Stream + Unpin>(&self, stream: &mut S) -> Option<S::Item> {
        loop {
            self.wake_flag.0.store(false, Ordering::SeqCst);
            match stream.poll_next_unpin(&mut Context::from_waker(&self.waker)) {
                Poll::Ready(item) => return item,
                Poll::Pending if !self.wake_flag.0.load(Ordering::SeqCst) => return None,
                Poll::Pending => {}
            }
        }
    }
}
