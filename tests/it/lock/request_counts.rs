//! Request counts of lock operations. They replace the benchmark in CI.

use futures::future::try_join_all;
use zk_recipes::{Fairness, FairnessPolicy, Mode};

use crate::support::*;

/// Takes and counts the recorded requests, excluding watches on the client's own node, which depend on timing.
fn take_request_count(proxy: &Proxy) -> usize {
    take_requests(proxy).iter().filter(|request| request.op != Op::GetData).count()
}

#[tokio::test]
async fn uncontended_cycle_takes_three_requests() {
    let context = TestContext::new().await;
    for_each_policy(async |policy, path| {
        let (zk, proxy) = context.connect_via_proxy().await;
        context.zk.create(path).await.unwrap();
        let lock = zk.rw_lock(path, policy).unwrap();
        for _ in 0..100 {
            lock.write().await.unwrap().release().await.unwrap();
        }
        assert_eq!(take_request_count(&proxy), 300);
    })
    .await;
    context.wait_for_watch_count(0).await;
}

#[tokio::test]
async fn lock_on_new_path_takes_two_requests_and_one_more_if_path_exists() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    context.zk.create("/keys").await.unwrap();
    let mut last_token = zk.mutex("/keys/first").unwrap().lock().await.unwrap().token();
    context.wait_for_child_count("/keys", 0).await;
    take_request_count(&proxy);
    for key in 0..100 {
        let guard = zk.mutex(format!("/keys/{key}")).unwrap().lock().await.unwrap();
        assert!(last_token < guard.token());
        last_token = guard.token();
        guard.release().await.unwrap();
    }
    assert_eq!(take_request_count(&proxy), 200);

    let _holder = context.zk.mutex("/keys/taken").unwrap().lock().await.unwrap();
    assert!(zk.mutex("/keys/taken").unwrap().try_lock().await.unwrap().is_none());
    context.wait_for_child_count("/keys/taken", 1).await;
    assert_eq!(take_request_count(&proxy), 4);
}

#[tokio::test]
async fn writer_is_created_parked_after_observing_parked_writer() {
    let context = TestContext::new().await;
    let lock = context.zk.rw_lock("/lock", Fairness::PhaseFair).unwrap();
    let holder = lock.write().await.unwrap();
    // After a reader, the next writer does not keep its claim.
    assert!(lock.try_read().await.unwrap().is_none());
    context.wait_for_child_count("/lock", 1).await;
    let second = context.enqueue("/lock", &lock, Mode::Write).await;
    eventually(async || lock.participants().await.unwrap()[1].parked).await;
    // The listing of this attempt includes the parked writer.
    assert!(lock.try_read().await.unwrap().is_none());
    context.wait_for_child_count("/lock", 2).await;

    let third = context.enqueue("/lock", &lock, Mode::Write).await;
    assert!(context.get_contender_path("/lock", 2).await.ends_with("parked-w0000000005"));
    drop(holder);
    let second = second.wait_for_grant().await;
    assert!(third.is_waiting());
    drop(second);
    drop(third.wait_for_grant().await);
}

#[tokio::test]
async fn local_readers_share_one_node() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    context.zk.create("/lock").await.unwrap();
    let lock = zk.rw_lock("/lock", Fairness::default()).unwrap();
    let mut guards = try_join_all((0..1_000).map(|_| lock.read())).await.unwrap();
    assert_eq!(take_request_count(&proxy), 2);
    let last = guards.pop().unwrap();
    try_join_all(guards.into_iter().map(|guard| guard.release())).await.unwrap();
    assert_eq!(context.get_children("/lock").await.len(), 1);
    last.release().await.unwrap();
    assert_eq!(context.get_children("/lock").await.len(), 0);
}

#[tokio::test]
async fn waiters_do_not_poll_and_release_wakes_at_most_three() {
    let context = TestContext::new().await;
    for_each_policy(async |policy, path| {
        let holder = context.zk.rw_lock(path, policy).unwrap().write().await.unwrap();
        let mut queue = Vec::new();
        for _ in 0..6 {
            let (zk, proxy) = context.connect_with_short_session().await;
            queue.push((context.enqueue(path, &zk.rw_lock(path, policy).unwrap(), Mode::Write).await, proxy));
        }
        futures::future::join_all(queue.iter().map(|(_, proxy)| wait_for_heartbeats(proxy, 3))).await;
        holder.release().await.unwrap();
        let (first, _proxy) = queue.remove(0);
        let _first = first.wait_for_grant().await;
        // The next writer's early claim replaces its parked node, which wakes the writer behind it.
        let woken_count = if policy.may_yield(Mode::Write) { 2 } else { 1 };
        for (index, (_, proxy)) in queue.iter().enumerate().skip(woken_count) {
            assert_eq!(wait_for_heartbeats(proxy, 2).await, [], "{policy}: waiter {index}");
        }
    })
    .await;
}

#[tokio::test]
async fn long_queue_is_not_listed_for_each_grant() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let locks =
        [zk, context.connect().await, context.connect().await, context.connect().await, context.connect().await];
    let locks = locks.map(|zk| zk.rw_lock("/lock", Fairness::default()).unwrap());
    let holder = locks[1].write().await.unwrap();
    let mut waiters = Vec::new();
    for lock in locks.iter().cycle().take(300) {
        waiters.push(context.enqueue("/lock", lock, Mode::Write).await);
    }
    drop(holder);
    for waiter in waiters.drain(..250) {
        drop(waiter.wait_for_grant().await);
    }
    let listing_count = take_requests(&proxy).iter().filter(|request| request.op == Op::Children).count();
    assert!(listing_count <= 3, "{listing_count} listings for 50 grants");
}
