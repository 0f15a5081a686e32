//! Servers that restart with older data, or with sessions that the client has abandoned.

use zk_recipes::{ConnectionState, GuardState};

use crate::support::*;

#[tokio::test]
async fn guard_is_lost_if_its_node_is_not_in_restored_backup() {
    let mut context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let backup = context.cluster.back_up().unwrap();
    let guard = zk.mutex("/lock").unwrap().lock().await.unwrap();
    disconnect(&zk, &proxy).await;
    context.cluster.restore(&backup).await.unwrap();
    let _successor = soon(context.zk.mutex("/lock").unwrap().lock()).await.unwrap();

    let listing = proxy.trap(Fault::StallReply, match_op(Op::Children));
    proxy.heal();
    soon(listing.sprung()).await;
    assert_eq!((zk.state(), guard.state()), (ConnectionState::Reconnected, GuardState::Doubtful));
    proxy.heal();
    eventually(async || guard.state() != GuardState::Doubtful).await;
    assert_eq!(guard.state(), GuardState::Lost);
}

#[tokio::test]
async fn deleted_ephemerals_restored_from_backup_are_deleted_again() {
    let mut context = TestContext::new().await;
    let zk = context.connect().await;
    let released = zk.mutex("/released").unwrap();
    let kept = zk.mutex("/kept").unwrap().lock().await.unwrap();
    let guard = released.lock().await.unwrap();
    let node = zk.persistent_node("/nodes/closed", "").await.unwrap();
    for name in ["deleted", "kept"] {
        zk.create(format!("/nodes/{name}")).ephemeral().await.unwrap();
    }
    let backup = context.cluster.back_up().unwrap();
    guard.release().await.unwrap();
    node.close().await.unwrap();
    zk.delete("/nodes/deleted").await.unwrap();

    let session_id = zk.session_id();
    context.cluster.restore(&backup).await.unwrap();
    assert_eq!(zk.children("/nodes").await.unwrap(), ["kept"]);
    assert!(context.zk.mutex("/released").unwrap().try_lock().await.unwrap().is_some());
    eventually(async || kept.state() == GuardState::Held).await;
    assert_eq!(zk.session_id(), session_id);
}

#[tokio::test]
async fn raw_client_ephemerals_survive_reconnect() {
    use zk_recipes::client::{Acls, CreateMode};

    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let ephemeral = CreateMode::Ephemeral.with_acls(Acls::anyone_all());
    zk.with_client(async |client| client.create("/theirs", &[], &ephemeral).await.unwrap()).await.unwrap();
    for _ in 0..2 {
        disconnect(&zk, &proxy).await;
        proxy.heal();
        assert!(zk.exists("/theirs").await.unwrap().is_some());
    }
}

#[tokio::test]
async fn abandoned_session_does_not_block_lock() {
    let mut context = TestContext::new().await;
    let zk = context.builder().session_timeout(SHORT_SESSION_TIMEOUT).connect().await.unwrap();
    let mutex = zk.mutex("/lock").unwrap();
    let _lost = mutex.lock().await.unwrap();
    context.cluster.stop(0).await.unwrap();
    wait_for_state(&zk, ConnectionState::Lost).await;
    context.cluster.restart(0).await.unwrap();
    assert!(mutex.try_lock().await.unwrap().is_some());
}

#[tokio::test]
async fn get_ephemerals_is_retried_after_repeated_connection_losses() {
    const GET_EPHEMERALS: Op = Op::Other(103);
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    zk.create("/ephemeral").ephemeral().await.unwrap();
    let traps = [(); 3].map(|()| proxy.trap(Fault::DropRequest, match_op(GET_EPHEMERALS)));
    proxy.cut();
    proxy.heal();
    for trap in traps {
        soon(trap.sprung()).await;
    }
    assert!(zk.exists("/ephemeral").await.unwrap().is_some());
}
