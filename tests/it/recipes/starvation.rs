//! Optimistic writes that compete with a session that writes continuously.

use zk_recipes::Framework;

use crate::support::*;

async fn add_forever(zk: &Framework) {
    let counter = zk.atomic_i64("/counter").unwrap();
    loop {
        counter.add(1).await.unwrap();
    }
}

/// Runs `test` with a session that is 2 ms farther from the server than one that keeps adding to `/counter`.
async fn run_beside_busy_writer(test: impl AsyncFnOnce(&Framework)) -> TestContext {
    let context = TestContext::new().await;
    let (distant, proxy) = context.connect_via_proxy().await;
    proxy.delay(millis(1));
    context.zk.atomic_i64("/counter").unwrap().add(1).await.unwrap();
    tokio::select! {
        () = add_forever(&context.zk) => unreachable!(),
        () = soon(test(&distant)) => context,
    }
}

#[tokio::test]
async fn high_latency_session_completes_adds_and_leaves_no_nodes() {
    let context = run_beside_busy_writer(async |zk| {
        let counter = zk.atomic_i64("/counter").unwrap();
        let mut previous_sum = 0;
        for _ in 0..30 {
            let sum = counter.add(1).await.unwrap();
            assert!(sum > previous_sum);
            previous_sum = sum;
        }
    })
    .await;
    context.wait_for_child_count("/counter", 0).await;
}

#[tokio::test]
async fn high_latency_session_completes_updates() {
    const DELTA: i64 = 1 << 32;
    let context = run_beside_busy_writer(async |zk| {
        for _ in 0..30 {
            let add = |old: Option<&[u8]>| Ok((i64::from_be_bytes(old.unwrap().try_into()?) + DELTA).to_be_bytes());
            zk.update("/counter", add).await.unwrap();
        }
    })
    .await;
    assert_eq!(context.zk.atomic_i64("/counter").unwrap().get().await.unwrap() / DELTA, 30);
}

#[tokio::test]
async fn compare_and_set_with_a_wrong_expectation_returns_while_others_add() {
    run_beside_busy_writer(async |zk| {
        for _ in 0..30 {
            assert!(!zk.atomic_i64("/counter").unwrap().compare_and_set(-1, 0).await.unwrap());
        }
    })
    .await;
}

#[tokio::test]
async fn stalled_waiter_is_evicted() {
    let context = TestContext::new().await;
    let stalled = context.zk.create("/counter/zk-recipes-receipts-waiters/waiter-").ephemeral().sequential();
    let stalled = stalled.with_parents().await.unwrap();
    assert_eq!(context.zk.tree_cache("/counter").await.unwrap().get().len(), 1);
    assert_eq!(soon(context.zk.atomic_i64("/counter").unwrap().add(1)).await.unwrap(), 1);
    assert_eq!(context.zk.exists(stalled.path).await.unwrap(), None);
}
