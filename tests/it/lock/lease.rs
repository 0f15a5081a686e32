//! Leases: a holder is notified of its loss before a successor is granted, and keeps its lock through a short outage.

use futures::future::join_all;
use zk_recipes::{ConnectionState, Error, Fairness, Framework, Guard, GuardState, Mode};

use crate::peers::Peer;
use crate::support::*;
use crate::testkit::{build_test_command, read_after_marker};

/// Asserts that `holder` becomes `Doubtful`, then `Lost`, and is notified, all before `waiter` is granted.
async fn assert_lost_before_grant(holder: Guard, waiter: Waiter) -> Guard {
    eventually(async || holder.state() != GuardState::Held).await;
    assert_eq!(holder.state(), GuardState::Doubtful);
    soon(holder.lost()).await;
    assert!(waiter.is_waiting());
    let successor = waiter.wait_for_grant().await;
    assert_eq!(holder.state(), GuardState::Lost);
    assert!(successor.token() > holder.token());
    assert_matches!(holder.transaction().create("/stale", "").await, Err(Error::Lost { .. }));
    assert_matches!(holder.release().await, Err(Error::Lost { .. }));
    successor
}

#[tokio::test]
async fn partitioned_holder_is_notified_before_successor_is_granted() {
    let context = TestContext::new().await;
    for_each_policy(async |policy, path| {
        let partitions = [None, Some(Direction::Both), Some(Direction::Requests), Some(Direction::Replies)];
        join_all(partitions.into_iter().enumerate().map(async |(index, partition)| {
            let path = &format!("{path}/{index}");
            let (zk, proxy) = context.connect_with_short_session().await;
            let holder = zk.rw_lock(path, policy).unwrap().write().await.unwrap();
            let waiter = context.enqueue(path, &context.zk.rw_lock(path, policy).unwrap(), Mode::Write).await;
            match partition {
                Some(direction) => proxy.stall(direction),
                None => proxy.cut(),
            }
            drop(assert_lost_before_grant(holder, waiter).await);
        }))
        .await;
    })
    .await;
}

#[tokio::test]
async fn holder_that_only_receives_events_is_notified_before_successor_is_granted() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_with_short_session().await;
    let watchers = join_all((0..200).map(|index| zk.exists(format!("/noise-{index}")).watch())).await;
    let holder = zk.rw_lock("/lock", Fairness::default()).unwrap().write().await.unwrap();
    let waiter =
        context.enqueue("/lock", &context.zk.rw_lock("/lock", Fairness::default()).unwrap(), Mode::Write).await;
    proxy.stall(Direction::Requests);
    let generate_events = async {
        let mut interval = tokio::time::interval(millis(100));
        for index in 0..watchers.len() {
            interval.tick().await;
            context.zk.create(format!("/noise-{index}")).await.unwrap();
        }
    };
    tokio::select! {
        successor = assert_lost_before_grant(holder, waiter) => drop(successor),
        () = generate_events => panic!("the holder was never replaced"),
    }
}

async fn check_holder_on_isolated_member(is_leader: bool) {
    let cluster = Cluster::ensemble().await.unwrap();
    let isolated = (cluster.leader().await.unwrap() + usize::from(!is_leader)) % 3;
    let builder_for = |member: usize| Framework::builder(cluster.address(member % 3).to_string());
    let zk = builder_for(isolated).session_timeout(SHORT_SESSION_TIMEOUT).connect().await.unwrap();
    let context = TestContext { zk: builder_for(isolated + 1).connect().await.unwrap(), cluster };
    let mut pairs = Vec::new();
    for policy in Fairness::ALL {
        let path = &format!("/{policy}");
        let holder = zk.rw_lock(path, *policy).unwrap().write().await.unwrap();
        context.wait_for_child_count(path, 1).await;
        pairs.push((holder, context.enqueue(path, &context.zk.rw_lock(path, *policy).unwrap(), Mode::Write).await));
    }
    context.cluster.isolate(isolated);
    join_all(pairs.into_iter().map(|(holder, waiter)| assert_lost_before_grant(holder, waiter))).await;
}

#[tokio::test]
async fn holder_on_isolated_follower_is_notified_before_successor_is_granted() {
    check_holder_on_isolated_member(false).await;
}

#[tokio::test]
async fn holder_on_isolated_leader_is_notified_before_successor_is_granted() {
    check_holder_on_isolated_member(true).await;
}

#[tokio::test]
async fn lock_survives_disconnect_and_leader_election_within_lease() {
    let mut context = TestContext::with_cluster(Cluster::ensemble().await.unwrap()).await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let mut queues = Vec::new();
    for policy in Fairness::ALL {
        let path = format!("/{policy}");
        let lock = zk.rw_lock(format!("/{policy}"), *policy).unwrap();
        let holder = lock.write().await.unwrap();
        context.wait_for_child_count(&path, 1).await;
        let second = context.enqueue(&path, &lock, Mode::Write).await;
        queues.push((
            holder,
            second,
            context.enqueue(&path, &context.zk.rw_lock(&path, *policy).unwrap(), Mode::Write).await,
        ));
    }
    disconnect(&zk, &proxy).await;
    eventually(async || queues.iter().all(|(holder, ..)| holder.state() == GuardState::Doubtful)).await;
    proxy.heal();
    wait_for_state(&zk, ConnectionState::Reconnected).await;
    let leader = context.cluster.leader().await.unwrap();
    context.cluster.kill(leader);
    zk.create("/after-the-election").or_set().await.unwrap();
    for (holder, second, third) in queues {
        eventually(async || holder.state() == GuardState::Held).await;
        holder.release().await.unwrap();
        let second = second.wait_for_grant().await;
        assert!(third.is_waiting());
        drop(second);
        drop(third.wait_for_grant().await);
    }
}

#[tokio::test]
async fn held_lock_sends_only_heartbeats() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_with_short_session().await;
    let guard = zk.mutex("/lock").unwrap().lock().await.unwrap();
    wait_for_heartbeats(&proxy, 3).await;
    assert_eq!(wait_for_heartbeats(&proxy, 10).await, []);
    guard.release().await.unwrap();
}

#[tokio::test]
async fn guard_with_lapsed_lease_stays_lost_and_retains_node_until_dropped() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_with_short_session().await;
    let mutex = zk.mutex("/lock").unwrap();
    let guard = mutex.lock().await.unwrap();
    // The server still receives the client's requests, so the session survives.
    proxy.stall(Direction::Replies);
    soon(guard.lost()).await;
    proxy.heal();
    wait_for_state(&zk, ConnectionState::Reconnected).await;
    assert_eq!(guard.state(), GuardState::Lost);
    assert!(mutex.try_lock().await.unwrap().is_none());
    drop(guard);
    assert_eq!(soon(mutex.lock()).await.unwrap().state(), GuardState::Held);
}

#[tokio::test]
async fn guard_is_lost_at_first_check_after_process_suspension() {
    if let Ok(servers) = std::env::var("FROZEN_HOLDER") {
        let zk = Framework::builder(servers).session_timeout(SHORT_SESSION_TIMEOUT).connect().await.unwrap();
        let guard = zk.mutex("/lock").unwrap().lock().await.unwrap();
        println!("state before: {:?}", guard.state());
        // No task runs between SIGCONT and the check, because this runtime has one thread.
        nix::sys::signal::raise(nix::sys::signal::SIGSTOP).unwrap();
        std::io::stdin().read_line(&mut String::new()).unwrap();
        return println!("state after: {:?}", guard.state());
    }
    let context = TestContext::new().await;
    let test = "lock::lease::guard_is_lost_at_first_check_after_process_suspension";
    let mut holder = Peer::spawn(&mut build_test_command(test, "FROZEN_HOLDER", &context.cluster.connect_string()));
    assert_eq!(read_after_marker(&mut holder, "state before: ").await, "Held");
    let _successor = soon(context.zk.mutex("/lock").unwrap().lock()).await.unwrap();
    holder.send_command("go on");
    holder.process.thaw().unwrap();
    assert_eq!(read_after_marker(&mut holder, "state after: ").await, "Lost");
}

#[tokio::test]
async fn node_of_abandoned_session_is_never_granted() {
    let mut context = TestContext::new().await;
    let zk = context.builder().session_timeout(SHORT_SESSION_TIMEOUT).connect().await.unwrap();
    let mut queues = Vec::new();
    for policy in Fairness::ALL {
        let path = format!("/{policy}");
        let holder = context.zk.rw_lock(&path, *policy).unwrap().write().await.unwrap();
        let expiring_waiter = context.enqueue(&path, &zk.rw_lock(&path, *policy).unwrap(), Mode::Write).await;
        let healthy_waiter = context.enqueue(&path, &context.zk.rw_lock(&path, *policy).unwrap(), Mode::Write).await;
        queues.push((holder, expiring_waiter, healthy_waiter));
    }
    context.cluster.stop(0).await.unwrap();
    wait_for_state(&zk, ConnectionState::Lost).await;
    context.cluster.restart(0).await.unwrap();
    join_all(queues.into_iter().map(async |(holder, expiring_waiter, healthy_waiter)| {
        drop(holder);
        let healthy_waiter = healthy_waiter.wait_for_grant().await;
        assert!(expiring_waiter.is_waiting());
        drop(healthy_waiter);
        expiring_waiter.wait_for_grant().await.transaction().await.unwrap();
    }))
    .await;
}
