//! Servers whose settings differ from the defaults.

use zk_recipes::{Error, Framework};

use crate::support::*;

#[tokio::test]
async fn write_of_expired_local_session_has_unknown_outcome() {
    let settings = Cluster::builder().members(3).partitionable().setting("localSessionsEnabled", true);
    let context = TestContext::with_cluster(settings.setting("syncLimit", 300).start().await.unwrap()).await;
    context.zk.create("/node").data("initial").await.unwrap();
    let leader_index = context.cluster.leader().await.unwrap();
    let follower_index = (leader_index + 1) % 3;
    let follower = Proxy::new([context.cluster.address(follower_index)]).unwrap();
    let leader = Proxy::new([context.cluster.address(leader_index)]).unwrap();
    leader.cut();
    let builder = Framework::builder(format!("{},{}", follower.connect_string(), leader.connect_string()));
    let zk = builder.session_timeout(SHORT_SESSION_TIMEOUT).follow_ensemble(false).connect().await.unwrap();

    // The write waits between the follower and the leader, while the session ends.
    context.cluster.isolate(follower_index);
    follower.refuse_connections();
    leader.heal();
    assert_matches!(soon(zk.set("/node", "late")).await, Err(Error::OutcomeUnknown { .. }));
    assert_eq!(zk.get("/node").await.unwrap().data, b"initial");
    context.cluster.heal();
    eventually(async || zk.get("/node").await.unwrap().data == b"late").await;
}

#[tokio::test]
async fn read_batch_over_response_limit_is_split() {
    let context = TestContext::new().await;
    let data = vec![7; 64 << 10];
    for index in 0..32 {
        context.zk.create(format!("/tree/{index}")).data(&data).with_parents().await.unwrap();
    }
    // With the second limit, the server rejects even a batch of one node.
    for max_response_bytes in [1 << 20, 1_000] {
        let (zk, proxy) = context.connect_via_proxy().await;
        proxy.limit_multi_read(max_response_bytes);
        let tree = soon(zk.tree_cache("/tree")).await.unwrap().get();
        assert_eq!(tree.children("/tree").filter(|(_, node)| node.data() == Some(&data[..])).count(), 32);
    }
}

#[tokio::test]
async fn tree_cache_error_names_watch_manager_without_persistent_watches() {
    let option = "-Dzookeeper.watchManagerName=org.apache.zookeeper.server.watch.WatchManagerOptimized";
    let context = TestContext::with_cluster(Cluster::builder().jvm_option(option).start().await.unwrap()).await;
    let message = soon(context.zk.tree_cache("/tree")).await.unwrap_err().to_string();
    assert!(message.contains("WatchManagerOptimized"), "{message}");
    context.zk.mutex("/lock").unwrap().lock().await.unwrap().release().await.unwrap();
}

#[tokio::test]
async fn connect_error_names_read_only_mode() {
    let mut cluster = Cluster::builder().members(3).jvm_option("-Dreadonlymode.enabled=true").start().await.unwrap();
    cluster.kill(1);
    cluster.kill(2);
    eventually(async || cluster.metric("zk_ephemerals_count").await.is_err()).await;
    eventually(async || cluster.metric("zk_ephemerals_count").await.is_ok()).await;
    let cause = get_connect_failure(Framework::builder(cluster.address(0).to_string())).await;
    assert!(cause.contains("readonlymode.enabled"), "{cause}");
}
