//! `MultiLock` and revocation.

use futures::FutureExt;
use futures::future::join_all;
use zk_recipes::{Error, Fairness, GuardState, MultiLock, PhaseFair};

use crate::interop::locks::start_curator;
use crate::support::*;

#[tokio::test]
async fn multi_locks_with_opposite_orders_and_namespaces_do_not_deadlock() {
    let context = TestContext::new().await;
    let zk = context.connect().await;
    let critical_section = tokio::sync::Mutex::new(());
    let inner = zk.namespace("z").unwrap();
    let other = context.zk.rw_lock("/b", PhaseFair).unwrap();
    let forward = MultiLock::new().mutex(&inner.mutex("/a").unwrap()).read(&zk.rw_lock("/b", PhaseFair).unwrap());
    let backward = MultiLock::new().write(&other).mutex(&context.zk.mutex("/z/a").unwrap());
    let run_cycles = async |multi_lock: &MultiLock| {
        for _ in 0..20 {
            let guard = multi_lock.lock().await.unwrap();
            let _inside = critical_section.try_lock().unwrap();
            guard.transaction().await.unwrap();
        }
    };
    soon(join_all([&forward, &backward].repeat(2).into_iter().map(run_cycles))).await;

    let holder = soon(zk.mutex("/z/a").unwrap().lock()).await.unwrap();
    assert!(backward.try_lock().await.unwrap().is_none());
    assert_matches!(backward.lock_timeout(millis(50)).await, Err(Error::Timeout { .. }));
    context.wait_for_child_count("/b", 0).await;
    drop(holder);
    for invalid in [MultiLock::new(), backward.read(&other)] {
        assert_matches!(invalid.lock_timeout(millis(0)).await, Err(Error::InvalidArgument(_)));
    }
}

#[tokio::test]
async fn multi_lock_restarts_after_partial_loss_and_is_fenced_by_every_lock() {
    let context = TestContext::new().await;
    let mut peer = start_curator(&context);
    let zk = context.connect().await;
    let both = MultiLock::new().mutex(&zk.mutex("/b").unwrap()).mutex(&zk.mutex("/a").unwrap());
    assert_eq!(soon(peer.run_command("mutex /b 30000")).await, "granted");
    let waiter = tokio::spawn(async move { both.lock().await });
    context.wait_for_child_count("/b", 2).await;
    context.zk.delete(context.get_contender_path("/a", 0).await).await.unwrap();
    context.wait_for_child_count("/a", 1).await;
    soon(peer.run_command("release")).await;
    let guard = soon(waiter).await.unwrap().unwrap();
    assert_eq!(soon(peer.run_command("multi-lock /a,/b 100")).await, "timeout");

    guard.transaction().create("/first", "").await.unwrap();
    context.zk.delete(guard.guards()[1].node()).await.unwrap();
    assert_matches!(guard.transaction().create("/second", "").await, Err(Error::Lost { path }) if path == "/a");
    assert_matches!(soon(guard.run(std::future::pending::<()>())).await, Err(Error::Lost { path }) if path == "/a");
    assert_eq!(guard.state(), GuardState::Lost);
    assert_matches!(guard.release().await, Err(Error::Lost { .. }));
    assert_eq!(soon(peer.run_command("multi-lock /a,/b 30000")).await, "granted");
}

#[tokio::test]
async fn revocation_is_cooperative_and_interoperates_with_curator() {
    let context = TestContext::new().await;
    let mut peer = start_curator(&context);
    let (zk, proxy) = context.connect_via_proxy().await;
    let guard = zk.mutex("/lock").unwrap().lock().await.unwrap();
    let revoked = tokio::spawn(guard.revoked());
    disconnect(&zk, &proxy).await;
    assert!(!revoked.is_finished());
    soon(peer.run_command(&format!("revoke {}", guard.node()))).await;
    proxy.heal();
    soon(revoked).await.unwrap();
    assert_eq!(soon(peer.run_command("mutex /lock 100")).await, "timeout");
    guard.release().await.unwrap();

    peer.send_command("until-revoked /lock");
    assert_eq!(soon(peer.read_response()).await, "granted");
    let holder = zk.participants("/lock").await.unwrap().remove(0);
    zk.revoke("/lock", &holder).await.unwrap();
    assert_eq!(soon(peer.read_response()).await, "revoked");
    zk.revoke("/lock", &holder).await.unwrap();
}

#[tokio::test]
async fn revoked_cached_node_is_not_reused() {
    let context = TestContext::new().await;
    let lock = context.zk.rw_lock("/lock", Fairness::default()).unwrap().with_caching(std::time::Duration::MAX);
    let mut first = lock.write().await.unwrap();
    context.zk.revoke("/lock", &lock.participants().await.unwrap()[0]).await.unwrap();
    // The downgrade overwrites the revocation request in the node's data.
    first.downgrade().await.unwrap();
    soon(first.revoked()).await;
    let second = lock.read().await.unwrap();
    assert!(second.token() > first.token() && second.revoked().now_or_never().is_none());
}

#[tokio::test]
async fn timeout_names_blocking_lock_relative_to_namespace() {
    let context = TestContext::new().await;
    let _holder = context.zk.mutex("/app/b").unwrap().lock().await.unwrap();
    let zk = context.builder().namespace("app").connect().await.unwrap();
    let both = MultiLock::new().mutex(&zk.mutex("/a").unwrap()).mutex(&zk.mutex("/b").unwrap());
    assert_matches!(both.lock_timeout(millis(3_000)).await, Err(Error::Timeout { path }) if path.as_str() == "/b");
}
