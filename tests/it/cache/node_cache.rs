//! The cache of one node.

use futures::StreamExt;
use futures::future::try_join_all;
use zk_recipes::{Acl, AuthId, Listener, NodeCache, NodeState, Permission, Snapshot, async_trait};

use crate::support::*;

const REMOVE_WATCHES: i32 = 18;

#[track_caller]
pub fn wait_for_data(cache: &NodeCache, data: Option<&str>) -> impl Future<Output = Snapshot> {
    let has_data = move |node: &Snapshot| !node.is_stale() && node.data() == data.map(str::as_bytes);
    soon(async move { cache.wait_for(has_data).await.unwrap() })
}

#[tokio::test]
async fn node_cache_tracks_deletion_of_node_and_parent() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy_with(|builder| builder.namespace("app")).await;
    let cache = zk.node_cache("/parent/node").await.unwrap();
    assert_eq!((cache.get().state(), cache.get().stat()), (NodeState::Absent, None));
    for round in ["1", "2", "3"] {
        context.zk.create("/app/parent/node").data(round).with_container_parents().await.unwrap();
        wait_for_data(&cache, Some(round)).await;
        context.zk.set("/app/parent/node", "").await.unwrap();
        assert_eq!(wait_for_data(&cache, Some("")).await.stat().unwrap().version, 1);
        assert_eq!(cache.get().data().unwrap().as_ptr(), cache.get().data().unwrap().as_ptr());
        context.zk.delete("/app/parent/node").await.unwrap();
        wait_for_data(&cache, None).await;
        context.wait_for_child_count("/", 1).await;
    }
    assert!(
        take_requests(&proxy)
            .iter()
            .all(|request| matches!(request.op, Op::GetData | Op::Exists | Op::Other(REMOVE_WATCHES)))
    );
}

#[tokio::test]
async fn node_cache_is_stale_only_during_outage() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    context.zk.create("/node").data("before").await.unwrap();
    let cache = zk.node_cache("/node").await.unwrap();
    for expire in [false, true] {
        let before = cache.get();
        proxy.cut();
        assert_eq!(soon(cache.wait_for(Snapshot::is_stale)).await.unwrap().data(), before.data());
        if expire {
            proxy.expire_sessions().await.unwrap();
        }
        context.zk.set("/node", "during").await.unwrap();
        proxy.heal();
        wait_for_data(&cache, Some("during")).await;
        context.zk.set("/node", "after").await.unwrap();
        wait_for_data(&cache, Some("after")).await;
    }
}

#[tokio::test]
async fn node_cache_never_regresses_on_lagging_server() {
    let cluster = Cluster::builder().members(3).partitionable().setting("syncLimit", 600).start().await.unwrap();
    let leader = cluster.leader().await.unwrap();
    let lagging = (leader + 1) % 3;
    let context = TestContext::with_cluster(cluster).await;
    context.zk.create("/node").data("old").await.unwrap();
    let [leader_proxy, lagging_proxy] =
        [leader, lagging].map(|member| Proxy::new([context.cluster.address(member)]).unwrap());
    lagging_proxy.cut();
    let servers = format!("{},{}", leader_proxy.connect_string(), lagging_proxy.connect_string());
    let zk = zk_recipes::Framework::builder(servers).connection_timeout(millis(300)).connect().await.unwrap();
    context.cluster.isolate(lagging);
    zk.set("/node", "new").await.unwrap();
    let cache = zk.node_cache("/node").await.unwrap();

    let connection_count = lagging_proxy.connection_count();
    lagging_proxy.heal();
    leader_proxy.cut();
    eventually(async || lagging_proxy.connection_count() >= connection_count + 2).await;
    assert_eq!((cache.get().data(), cache.get().is_stale()), (Some(&b"new"[..]), true));
    context.cluster.heal();
    assert_eq!(soon(cache.wait_for(|node| !node.is_stale())).await.unwrap().data(), Some(&b"new"[..]));
}

#[tokio::test]
async fn unreadable_node_is_not_reported_as_absent() {
    let context = TestContext::new().await;
    let allow_anyone = |permission| [Acl::new(permission, AuthId::anyone())];
    context.zk.create("/node").data("secret").acl(allow_anyone(Permission::ADMIN)).await.unwrap();
    let cache = context.zk.node_cache("/node").await.unwrap();
    assert_eq!(cache.get().state(), NodeState::Unreadable);
    context.zk.set_acl("/node", allow_anyone(Permission::ALL)).await.unwrap();
    wait_for_data(&cache, Some("secret")).await;
}

struct BlockedListener;

#[async_trait]
impl Listener<Snapshot> for BlockedListener {
    async fn on_change(&mut self, _: Snapshot) {
        std::future::pending().await
    }
}

#[tokio::test]
async fn slow_consumer_receives_latest_value() {
    let context = TestContext::new().await;
    context.zk.create("/node").data("0").await.unwrap();
    let cache = context.zk.node_cache("/node").await.unwrap();
    let mut slow_stream = cache.stream();
    let (sender, mut receiver) = tokio::sync::mpsc::unbounded_channel();
    let _blocked_listener = cache.add_listener(BlockedListener);
    let _listener = cache.listen(move |node| {
        sender.send(node.stat().unwrap().version).unwrap();
        async {}
    });
    for value in 1..=200 {
        context.zk.set("/node", value.to_string()).await.unwrap();
    }
    let mut last_version = -1;
    while last_version < 200 {
        let version = soon(receiver.recv()).await.unwrap();
        assert!(last_version < version);
        last_version = version;
    }
    assert_eq!(slow_stream.next().await.unwrap().data(), Some(&b"0"[..]));
    assert_eq!(slow_stream.next().await.unwrap().data(), Some(&b"200"[..]));
}

#[tokio::test]
async fn dropped_caches_leak_nothing_and_idle_cache_sends_only_checks() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_with_short_session().await;
    crate::ops::builders::create_tree(&context.zk, "/nodes", 1, 5_000).await;
    let _idle = zk.node_cache("/nodes/missing").await.unwrap();
    let task_count = count_live_tasks() + 1;
    let caches = try_join_all((0..10_000).map(|index| zk.node_cache(format!("/nodes/0/{index}")))).await.unwrap();
    context.wait_for_watch_count(10_001).await;
    let last_stream = caches[0].map(|node| node.state()).stream();
    drop(caches);
    context.wait_for_watch_count(2).await;
    assert_eq!(count_live_tasks(), task_count);
    drop(last_stream);
    context.wait_for_watch_count(1).await;

    // Another session's heartbeats measure the time.
    let (clock, clock_proxy) = context.connect_with_short_session().await;
    let _guard = clock.mutex("/clock").unwrap().lock().await.unwrap();
    proxy.take_requests();
    wait_for_heartbeats(&clock_proxy, 5).await;
    assert!(proxy.take_requests().iter().all(|request| request.op == Op::Exists && request.path == "/nodes/missing"));
}
