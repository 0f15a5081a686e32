//! Cancellation, lost responses, outages and deletions, under every policy.

use std::time::Instant;

use zk_recipes::{ConnectionState, Error, Fairness, GuardState, Mode, RetryForever, RetryNTimes};

use crate::support::*;

/// Matches the `nth` request, counting from 0.
fn match_nth_request(mut nth: usize) -> impl FnMut(&Request) -> bool + Send {
    move |request| {
        if is_heartbeat(request) {
            return false;
        }
        let is_match = nth == 0;
        nth = nth.wrapping_sub(1);
        is_match
    }
}

#[tokio::test]
async fn acquire_cancelled_at_any_request_leaves_no_node() {
    let context = TestContext::new().await;
    for_each_policy(async |policy, path| {
        let holder = context.zk.rw_lock(path, policy).unwrap();
        let _guard = holder.write().await.unwrap();
        for fault in [Fault::StallRequest, Fault::StallReply, Fault::DropRequest, Fault::DropReply] {
            // A waiter's first four requests: its create, its listing, and its parking and watches.
            for (nth, mode) in (0..4).flat_map(|nth| [(nth, Mode::Read), (nth, Mode::Write)]) {
                let (zk, proxy) = context.connect_via_proxy().await;
                let lock = zk.rw_lock(path, policy).unwrap();
                let trap = proxy.trap(fault, match_nth_request(nth));
                tokio::select! {
                    outcome = acquire(&lock, mode) => panic!("{outcome:?}"),
                    () = soon(trap.sprung()) => proxy.heal(),
                }
                // This response arrives after the create has been applied.
                zk.exists("/").await.unwrap();
                context.wait_for_child_count(path, 1).await;
                assert_ne!(zk.state(), ConnectionState::Lost);
            }
        }
    })
    .await;
}

#[tokio::test]
async fn lost_request_or_response_creates_one_node_in_namespace() {
    let context = TestContext::new().await;
    for_each_policy(async |policy, path| {
        let absolute_path = &format!("/app{path}");
        let holder = context.zk.rw_lock(absolute_path, policy).unwrap();
        for fault in [Fault::DropRequest, Fault::DropReply] {
            for (nth, mode) in (0..8).flat_map(|nth| [(nth, Mode::Read), (nth, Mode::Write)]) {
                let (zk, proxy) = context.connect_via_proxy_with(|builder| builder.namespace("app")).await;
                let first = soon(holder.write()).await.unwrap();
                let _trap = proxy.trap(fault, match_nth_request(nth));
                let waiter = context.enqueue(absolute_path, &zk.rw_lock(path, policy).unwrap(), mode).await;
                let earlier_token = first.token();
                first.release().await.unwrap();
                let guard = waiter.wait_for_grant().await;
                assert!(guard.token() > earlier_token);
                assert_eq!(context.get_children(absolute_path).await.len(), 1);
                guard.release().await.unwrap();
                assert_eq!(context.get_children(absolute_path).await, [""; 0]);
            }
        }
    })
    .await;
    assert_eq!(context.zk.exists("/app/app").await.unwrap(), None);
}

#[tokio::test]
async fn release_during_outage_completes_in_background() {
    let context = TestContext::new().await;
    for_each_policy(async |policy, path| {
        let (zk, proxy) =
            context.connect_via_proxy_with(|builder| builder.retry_policy(RetryNTimes::new(2, millis(10)))).await;
        let lock = zk.rw_lock(path, policy).unwrap();
        let other = context.zk.rw_lock(path, policy).unwrap();
        for is_awaited in [true, false] {
            let guard = lock.write().await.unwrap();
            let waiter = context.enqueue(path, &other, Mode::Write).await;
            disconnect(&zk, &proxy).await;
            if is_awaited {
                assert_matches!(guard.release().await, Err(Error::ConnectionLoss { .. }));
            } else {
                drop(guard);
            }
            assert_matches!(zk.exists("/").await, Err(Error::ConnectionLoss { .. }));
            assert!(waiter.is_waiting());
            proxy.heal();
            waiter.wait_for_grant().await.release().await.unwrap();
            wait_for_state(&zk, ConnectionState::Reconnected).await;
        }
    })
    .await;
}

#[tokio::test]
async fn failed_try_acquire_disconnected_before_cleanup_leaves_no_node() {
    let context = TestContext::new().await;
    for_each_policy(async |policy, path| {
        let (zk, proxy) = context.connect_via_proxy().await;
        let other = context.zk.rw_lock(path, policy).unwrap();
        let guard = other.write().await.unwrap();
        let delete = proxy.trap(Fault::StallRequest, match_op(Op::Multi));
        assert!(zk.rw_lock(path, policy).unwrap().try_write().await.unwrap().is_none());
        soon(delete.sprung()).await;
        disconnect(&zk, &proxy).await;
        assert_eq!(context.get_children(path).await.len(), 2);
        proxy.heal();
        drop(guard);
        context.wait_for_child_count(path, 0).await;
        assert!(other.try_write().await.unwrap().is_some());
    })
    .await;
}

#[tokio::test]
async fn timeout_includes_retries_and_leaves_no_node() {
    let mut context = TestContext::new().await;
    let zk = context.builder().retry_policy(RetryForever::new(millis(100))).connect().await.unwrap();
    context.cluster.stop(0).await.unwrap();
    for_each_policy(async |policy, path| {
        let started = Instant::now();
        assert_matches!(
            soon(zk.rw_lock(path, policy).unwrap().write_timeout(millis(2_000))).await,
            Err(Error::Timeout { .. })
        );
        assert!(started.elapsed() >= millis(2_000));
    })
    .await;
    context.cluster.restart(0).await.unwrap();
    assert_eq!(zk.children("/").await.unwrap(), ["zookeeper"]);
}

#[tokio::test]
async fn node_deletion_requeues_waiter_and_notifies_holder() {
    let context = TestContext::new().await;
    for_each_policy(async |policy, path| {
        let writer = context.connect().await.rw_lock(path, policy).unwrap().write().await.unwrap();
        let reader = context.enqueue(path, &context.connect().await.rw_lock(path, policy).unwrap(), Mode::Read).await;
        let mut deleted = String::new();
        eventually(async || {
            deleted = context.get_contender_path(path, 1).await;
            context.zk.delete(&deleted).await.is_ok()
        })
        .await;
        context.wait_for_child_count(path, 2).await;
        assert!(reader.is_waiting());

        context.zk.delete(context.get_contender_path(path, 0).await).await.unwrap();
        assert_matches!(soon(writer.run(std::future::pending::<()>())).await, Err(Error::Lost { .. }));
        assert_eq!(writer.state(), GuardState::Lost);
        let reader = reader.wait_for_grant().await;
        assert_ne!(context.get_contender_path(path, 0).await, deleted);
        reader.transaction().await.unwrap();
        assert_matches!(writer.release().await, Err(Error::Lost { .. }));
    })
    .await;
}

#[tokio::test]
async fn session_expiry_requeues_waiter_and_notifies_holder() {
    let context = TestContext::new().await;
    for_each_policy(async |policy, path| {
        let (zk, proxy) = context.connect_via_proxy().await;
        let lock = zk.rw_lock(path, policy).unwrap();
        let holder = lock.write().await.unwrap();
        let remote = context.enqueue(path, &context.zk.rw_lock(path, policy).unwrap(), Mode::Write).await;
        let local = context.enqueue(path, &lock, Mode::Write).await;
        proxy.expire_sessions().await.unwrap();
        soon(holder.lost()).await;
        let remote = remote.wait_for_grant().await;
        context.wait_for_child_count(path, 2).await;
        assert!(local.is_waiting());
        drop(remote);
        assert!(local.wait_for_grant().await.token() > holder.token());
    })
    .await;
}

#[tokio::test]
async fn waiter_has_new_retry_budget_for_each_outage() {
    let context = TestContext::new().await;
    for_each_policy(async |policy, path| {
        let one_retry = RetryNTimes::new(1, millis(2_000));
        let (zk, proxy) = context
            .connect_via_proxy_with(|builder| builder.session_timeout(millis(5_000)).retry_policy(one_retry))
            .await;
        let _holder = context.zk.rw_lock(path, policy).unwrap().write().await.unwrap();
        let waiter = context.enqueue(path, &zk.rw_lock(path, policy).unwrap(), Mode::Write).await;
        for _ in 0..3 {
            disconnect(&zk, &proxy).await;
            proxy.heal();
            wait_for_state(&zk, ConnectionState::Reconnected).await;
            // An outage is over once a connection has lasted for a second.
            proxy.take_requests();
            wait_for_heartbeats(&proxy, 4).await;
        }
        assert!(waiter.is_waiting());
        proxy.cut();
        assert_matches!(waiter.wait_for_result().await, Err(Error::ConnectionLoss { .. }));
        proxy.heal();
        context.wait_for_child_count(path, 1).await;
    })
    .await;
}

#[tokio::test]
async fn release_during_watch_registration_wakes_waiter() {
    let context = TestContext::new().await;
    for_each_policy(async |policy, path| {
        let (zk, proxy) = context.connect_via_proxy().await;
        let lock = zk.rw_lock(path, policy).unwrap();
        let holder = context.zk.rw_lock(path, policy).unwrap();
        for round in 0..1_000 {
            let guard = soon(holder.write()).await.unwrap();
            let node = context.get_contender_path(path, 0).await;
            let fault = if round % 2 == 0 { Fault::StallRequest } else { Fault::StallReply };
            let watch = proxy.trap(fault, move |request| request.op == Op::GetData && request.path == node);
            let waiter = Waiter::start(&lock, if round % 4 < 2 { Mode::Read } else { Mode::Write });
            soon(watch.sprung()).await;
            guard.release().await.unwrap();
            proxy.heal();
            waiter.wait_for_grant().await.release().await.unwrap();
        }
        eventually(async || context.get_children(path).await.is_empty()).await;
        // Check before this session closes, which would hide a leaked watch.
        context.wait_for_watch_count(0).await;
    })
    .await;
}

#[tokio::test]
async fn mass_cancellation_respects_small_packet_limit() {
    let context =
        TestContext::with_cluster(Cluster::builder().jvm_option("-Djute.maxbuffer=4096").start().await.unwrap()).await;
    let zk = context.builder().packet_limit(4096).connect().await.unwrap();
    let lock = zk.rw_lock("/locks/report", Fairness::default()).unwrap();
    let _holder = lock.write().await.unwrap();
    let waiters: Vec<_> = (0..55).map(|_| Waiter::start(&lock, Mode::Write)).collect();
    context.wait_for_child_count("/locks/report", 56).await;
    drop(waiters);
    context.wait_for_child_count("/locks/report", 1).await;
    assert_eq!(zk.state(), ConnectionState::Connected);
}

#[tokio::test]
async fn release_reports_undetected_node_deletion() {
    let context = TestContext::new().await;
    for_each_policy(async |policy, path| {
        for downgrades in [false, true] {
            let (zk, proxy) = context.connect_via_proxy().await;
            let mut guard = zk.rw_lock(path, policy).unwrap().write().await.unwrap();
            if downgrades {
                guard.downgrade().await.unwrap();
            }
            proxy.stall(Direction::Replies);
            context.zk.delete(context.get_contender_path(path, 0).await).await.unwrap();
            let (outcome, ()) = tokio::join!(guard.release(), async { proxy.heal() });
            assert_matches!(outcome, Err(Error::Lost { .. }));
            context.wait_for_child_count(path, 0).await;
        }
    })
    .await;
}
