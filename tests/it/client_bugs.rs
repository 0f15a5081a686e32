//! Workarounds for bugs in `zookeeper-client`. docs/client-bugs.md lists them.

use std::fs::File;

use futures::future::try_join_all;
use nix::sys::resource::Resource::RLIMIT_NOFILE;
use nix::sys::resource::{getrlimit, setrlimit};
use zk_recipes::{ConnectionState, Error, Framework, GuardState, Snapshot};

use crate::cache::node_cache::wait_for_data;
use crate::peers::Peer;
use crate::support::*;
use crate::testkit::{build_test_command, read_after_marker};

#[tokio::test]
async fn ten_thousand_caches_and_a_lock_survive_a_one_second_outage() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let root = "/a-rather-long-path-so-that-the-watches-take-many-batches";
    crate::ops::builders::create_tree(&context.zk, root, 10, 1_000).await;
    let paths: Vec<_> = (0..10_000).map(|index| format!("{root}/{}/{}", index / 1_000, index % 1_000)).collect();
    let caches = try_join_all(paths.iter().map(|path| zk.node_cache(path))).await.unwrap();
    let guard = zk.mutex("/lock").unwrap().lock().await.unwrap();

    proxy.cut();
    let (stale, ()) = tokio::join!(
        try_join_all(caches.iter().map(|cache| cache.wait_for(Snapshot::is_stale))),
        // The duration of the outage, not a wait for a result.
        tokio::time::sleep(millis(1_000)),
    );
    stale.unwrap();
    proxy.heal();
    // One timeout per cache: on a loaded machine, a debug build needs more than one timeout for all of them.
    for cache in &caches {
        wait_for_data(cache, Some("leaf")).await;
    }
    try_join_all(paths.iter().map(|path| context.zk.set(path, "new").into_future())).await.unwrap();
    for cache in &caches {
        wait_for_data(cache, Some("new")).await;
    }
    assert_eq!(guard.state(), GuardState::Held);
    guard.release().await.unwrap();
}

#[tokio::test]
async fn watchers_on_one_path_are_independent() {
    let context = TestContext::new().await;
    let zk = context.connect().await;
    zk.create("/node/child").with_parents().await.unwrap();
    let tree = zk.tree_cache("/node").await.unwrap();
    let cache = zk.node_cache("/node").await.unwrap();
    for round in ["1", "2", "3"] {
        let (_, children) = zk.children("/node").watch().await.unwrap();
        drop((zk.get("/node").watch().await.unwrap(), zk.children("/node").watch().await.unwrap()));
        drop((zk.node_cache("/node").await.unwrap(), zk.tree_cache("/node").max_depth(0).await.unwrap()));
        drop(zk.tree_cache("/node/child").await.unwrap());
        let grandchild = format!("/node/child/{round}");
        context
            .zk
            .transaction()
            .set("/node", round, None)
            .create(format!("/node/{round}"), "")
            .create(&grandchild, "")
            .await
            .unwrap();
        wait_for_data(&cache, Some(round)).await;
        soon(children).await.unwrap();
        soon(tree.wait_for(|tree| tree.get(&grandchild).is_some())).await.unwrap();
    }
}

#[tokio::test]
async fn connection_lost_right_after_handshake_is_not_reported_as_connected() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let guard = zk.mutex("/lock").unwrap().lock().await.unwrap();
    disconnect(&zk, &proxy).await;
    let first_request = proxy.trap(Fault::StallRequest, is_heartbeat);
    proxy.heal();
    soon(first_request.sprung()).await;
    let connection_count = proxy.connection_count();
    proxy.cut();
    eventually(async || proxy.connection_count() > connection_count).await;
    assert_eq!((zk.state(), guard.state()), (ConnectionState::Suspended, GuardState::Doubtful));
}

#[tokio::test]
async fn immediate_connect_failures_neither_spin_nor_hide_session_expiry() {
    if let Ok(servers) = std::env::var("OUT_OF_DESCRIPTORS") {
        let zk = Framework::builder(servers).session_timeout(millis(1_000)).connect().await.unwrap();
        let (soft, hard) = getrlimit(RLIMIT_NOFILE).unwrap();
        setrlimit(RLIMIT_NOFILE, 0, hard).unwrap();
        assert!(File::open("/dev/null").is_err());
        println!("step: exhausted");
        // A spinning task would block this runtime's only thread.
        wait_for_state(&zk, ConnectionState::Lost).await;
        setrlimit(RLIMIT_NOFILE, soft, hard).unwrap();
        wait_for_state(&zk, ConnectionState::Reconnected).await;
        // After a process suspension, the client's own deadline has passed before its first attempt.
        setrlimit(RLIMIT_NOFILE, 0, hard).unwrap();
        std::thread::sleep(millis(1_500));
        wait_for_state(&zk, ConnectionState::Lost).await;
        return println!("step: healed");
    }
    let context = TestContext::new().await;
    let proxy = context.cluster.proxy().unwrap();
    let test = "client_bugs::immediate_connect_failures_neither_spin_nor_hide_session_expiry";
    let mut client = Peer::spawn(&mut build_test_command(test, "OUT_OF_DESCRIPTORS", &proxy.connect_string()));
    assert_eq!(read_after_marker(&mut client, "step: ").await, "exhausted");
    proxy.cut();
    proxy.heal();
    assert_eq!(read_after_marker(&mut client, "step: ").await, "healed");
}

#[tokio::test]
async fn raw_client_watcher_returns_error_instead_of_panicking() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let outcome = zk.with_client(async |client| {
        let (_, watcher) = client.check_and_watch_stat("/node").await.unwrap();
        proxy.cut();
        watcher.changed().await
    });
    assert_matches!(soon(outcome).await, Err(Error::OutcomeUnknown { .. }));
}
