//! The requests of several locks in one batch.

use std::collections::BTreeSet;

use futures::future::{join_all, try_join_all};
use zk_recipes::{Acl, AuthId, Error, Fairness, Framework, Guard, GuardState, Permission};

use crate::support::*;

const KEY_COUNT: usize = 200;

async fn create_lock_paths(zk: &Framework) {
    try_join_all((0..KEY_COUNT).map(|key| zk.create(format!("/keys/{key}")).with_parents().into_future()))
        .await
        .unwrap();
}

/// The test's runtime has one thread, so the driver receives all these calls at once.
async fn lock_keys(zk: &Framework) -> Vec<Result<Guard, Error>> {
    let locks = zk.keyed_mutex("/keys").unwrap();
    soon(join_all((0..KEY_COUNT).map(|key| locks.lock(key.to_string())))).await
}

async fn lock_all_keys(zk: &Framework) -> Vec<Guard> {
    lock_keys(zk).await.into_iter().map(Result::unwrap).collect()
}

#[tokio::test]
async fn concurrent_locks_share_requests_and_have_their_nodes_tokens() {
    let context = TestContext::new().await;
    create_lock_paths(&context.zk).await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let guards = lock_all_keys(&zk).await;
    for guard in &guards {
        let stat = context.zk.exists(guard.node()).await.unwrap().unwrap();
        assert_eq!(u64::from(guard.token()), stat.czxid as u64);
    }
    try_join_all(guards.into_iter().map(Guard::release)).await.unwrap();
    // The watches on the holders' own nodes cannot be batched.
    let request_count = take_requests(&proxy).iter().filter(|request| request.op != Op::GetData).count();
    assert!(request_count < KEY_COUNT / 4, "{request_count}");
    assert_eq!(context.cluster.ephemeral_count().await.unwrap(), 0);
    context.wait_for_watch_count(0).await;
}

#[tokio::test]
async fn claims_on_one_path_have_distinct_tokens() {
    let context = TestContext::new().await;
    context.zk.create("/lock").await.unwrap();
    let acquire =
        async |policy: &Fairness| context.zk.rw_lock("/lock", *policy).unwrap().write().await.unwrap().token();
    for repeat_count in [1, 4] {
        let policies = Fairness::ALL.repeat(repeat_count);
        let tokens = BTreeSet::from_iter(soon(join_all(policies.iter().map(acquire))).await);
        assert_eq!(tokens.len(), policies.len());
    }
}

#[tokio::test]
async fn failure_of_one_lock_does_not_fail_the_others_in_its_batch() {
    let context = TestContext::new().await;
    create_lock_paths(&context.zk).await;
    for key in [3, 150] {
        context.zk.delete(format!("/keys/{key}")).await.unwrap();
    }
    context.zk.set_acl("/keys/7", [Acl::new(Permission::READ, AuthId::anyone())]).await.unwrap();
    let unreadable = Acl::new(Permission::CREATE | Permission::DELETE, AuthId::anyone());
    context.zk.set_acl("/keys/8", [unreadable]).await.unwrap();
    context.zk.create("/keys/9/unknown-").sequential().ephemeral().await.unwrap();

    let mut results = lock_keys(&context.zk).await;
    assert_matches!(
        &results.drain(7..10).collect::<Vec<_>>()[..],
        [Err(Error::NoAuth { .. }), Err(Error::NoAuth { .. }), Err(Error::IncompatibleContender { .. })]
    );
    let guards: Vec<_> = results.into_iter().map(Result::unwrap).collect();
    context.zk.delete(guards[20].node()).await.unwrap();
    let mut outcomes = soon(join_all(guards.into_iter().map(Guard::release))).await;
    assert_matches!(outcomes.remove(20), Err(Error::Lost { .. }));
    assert!(outcomes.iter().all(Result::is_ok));
    eventually(async || context.cluster.ephemeral_count().await.unwrap() == 1).await;
}

#[tokio::test]
async fn lost_batches_leave_one_node_per_holder_and_none_after_the_release() {
    let context = TestContext::new().await;
    create_lock_paths(&context.zk).await;
    for fault in [Fault::DropRequest, Fault::DropReply] {
        let (zk, proxy) = context.connect_via_proxy().await;
        let trap = proxy.trap(fault, match_op(Op::Multi));
        let guards = lock_all_keys(&zk).await;
        soon(trap.sprung()).await;
        assert_eq!(context.cluster.ephemeral_count().await.unwrap(), KEY_COUNT as u64);

        let trap = proxy.trap(fault, match_op(Op::Multi));
        soon(try_join_all(guards.into_iter().map(Guard::release))).await.unwrap();
        soon(trap.sprung()).await;
        assert_eq!(context.cluster.ephemeral_count().await.unwrap(), 0);
    }
}

#[tokio::test]
async fn locks_are_listed_individually_if_the_server_rejects_a_batched_read() {
    let context = TestContext::new().await;
    create_lock_paths(&context.zk).await;
    let (zk, proxy) = context.connect_via_proxy().await;
    proxy.limit_multi_read(200);
    assert!(lock_all_keys(&zk).await.iter().all(|guard| guard.state() == GuardState::Held));
}

#[tokio::test]
async fn holder_is_validated_before_waiters_after_a_reconnect() {
    let context = TestContext::new().await;
    let _blockers = lock_all_keys(&context.zk).await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let start_waiter = |key| {
        let mutex = zk.mutex(format!("/keys/{key}")).unwrap();
        Waiter(tokio::spawn(async move { mutex.lock().await }))
    };
    let _waiters: Vec<_> = (0..KEY_COUNT).map(start_waiter).collect();
    eventually(async || context.cluster.ephemeral_count().await.unwrap() == 2 * KEY_COUNT as u64).await;
    let holder = zk.mutex("/held").unwrap().lock().await.unwrap();
    disconnect(&zk, &proxy).await;
    proxy.take_requests();
    proxy.heal();
    eventually(async || holder.state() == GuardState::Held).await;
    let requests = take_requests(&proxy);
    let first_lock_request =
        requests.iter().find(|request| request.path.starts_with("/keys") || request.path == "/held");
    assert_eq!(first_lock_request.unwrap().path, "/held");
}
