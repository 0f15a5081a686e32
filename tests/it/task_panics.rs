//! Panics in the library's background tasks. The tests inject them through a caller's waker, which those tasks invoke.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Wake, Waker};

use zk_recipes::{ConnectionState, Error, Fairness, GuardState, Mode};

use crate::support::*;

#[derive(Default)]
struct PanickingWaker(AtomicBool);

impl Wake for PanickingWaker {
    fn wake(self: Arc<Self>) {
        assert!(self.0.swap(true, Ordering::SeqCst), "this panic is part of the test");
    }
}

/// Makes the next task that wakes `future` panic.
fn inject_panic_on_wake(future: std::pin::Pin<&mut impl Future>) {
    assert!(future.poll(&mut Context::from_waker(&Waker::from(Arc::<PanickingWaker>::default()))).is_pending());
}

#[tokio::test]
async fn lock_task_panic_fails_callers_and_deletes_nodes() {
    let context = TestContext::new().await;
    let lock = context.zk.rw_lock("/lock", Fairness::StrictFifo).unwrap();
    let holder = lock.write().await.unwrap();
    let waiter = context.enqueue("/lock", &lock, Mode::Write).await;
    let other_holder = context.zk.mutex("/other").unwrap().lock().await.unwrap();
    let mut attempt = pin!(lock.try_write());
    inject_panic_on_wake(attempt.as_mut());

    assert_matches!(waiter.wait_for_result().await, Err(Error::Panicked));
    assert_eq!(holder.state(), GuardState::Lost);
    soon(other_holder.release()).await.unwrap();
    // The holder's node remains, because it may still be in its critical section.
    context.wait_for_child_count("/lock", 1).await;
    assert!(lock.try_write().await.unwrap().is_none());
    drop(holder);
    soon(lock.write()).await.unwrap().release().await.unwrap();
}

#[tokio::test]
async fn persistent_node_task_panic_deletes_node_and_frees_path() {
    let context = TestContext::new().await;
    let node = context.zk.persistent_node("/node", "1").await.unwrap();
    let mut update = pin!(node.set_data("2"));
    inject_panic_on_wake(update.as_mut());
    eventually(async || context.zk.exists("/node").await.unwrap().is_none()).await;
    assert_matches!(soon(node.set_data("3")).await, Err(Error::Panicked));
    soon(context.zk.persistent_node("/node", "4")).await.unwrap().close().await.unwrap();
}

#[tokio::test]
async fn session_task_panic_closes_handle_and_session() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let guard = zk.mutex("/lock").unwrap().lock().await.unwrap();
    let mut states = zk.states();
    let mut change = pin!(futures::StreamExt::count(&mut states));
    inject_panic_on_wake(change.as_mut());
    proxy.cut();
    proxy.heal();
    wait_for_state(&zk, ConnectionState::Closed).await;
    assert_eq!(guard.state(), GuardState::Lost);
    assert_matches!(zk.exists("/").await, Err(Error::Panicked));
    context.wait_for_child_count("/lock", 0).await;
}
