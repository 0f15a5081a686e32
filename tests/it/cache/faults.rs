//! Caches under faults: a cache is either up to date or marked stale.

use futures::StreamExt;
use futures::future::{join_all, try_join_all};
use zk_recipes::ConnectionState::{Closed, Connected, Reconnected, Suspended};
use zk_recipes::{Acl, AuthId, EventKind, Framework, NodeState, Permission, Tree};

use crate::cache::node_cache::wait_for_data;
use crate::support::*;

fn allow_anyone(permission: Permission) -> [Acl; 1] {
    [Acl::new(permission, AuthId::anyone())]
}

fn get_text<'a>(tree: &'a Tree, path: &str) -> Option<&'a str> {
    str::from_utf8(tree.get(path)?.data()?).ok()
}

#[tokio::test(flavor = "multi_thread")]
async fn tree_load_with_large_nodes_does_not_exhaust_server_heap() {
    let context = TestContext::with_cluster(Cluster::builder().stock().start().await.unwrap()).await;
    crate::ops::builders::create_tree(&context.zk, "/t", 1, 500).await;
    let large = vec![7; 900_000];
    for number in 0..300 {
        context.zk.create(format!("/t/0/large-{number}")).data(&large).await.unwrap();
    }
    for delay in [0, 5] {
        let proxy = context.cluster.proxy().unwrap();
        proxy.delay(millis(delay));
        let zk = Framework::builder(proxy.connect_string()).connect().await.unwrap();
        assert_eq!(zk.tree_cache("/t").await.unwrap().get().len(), 802);
        assert_eq!(zk.state(), Connected);
    }
}

#[tokio::test]
async fn one_large_node_does_not_increase_batch_count() {
    let context = TestContext::new().await;
    crate::ops::builders::create_tree(&context.zk, "/t", 4, 1_000).await;
    for delay in [0, 10] {
        let mut batch_counts = Vec::new();
        for size in [0, 900_000] {
            context.zk.set("/t/0/0", vec![7; size]).await.unwrap();
            let (zk, proxy) = context.connect_via_proxy().await;
            proxy.delay(millis(delay));
            assert_eq!(zk.tree_cache("/t").await.unwrap().get().len(), 4_005);
            batch_counts.push(take_requests(&proxy).iter().filter(|request| request.op == Op::MultiRead).count());
        }
        let max_batch_count = if delay == 0 { 140 } else { 25 };
        assert!(batch_counts.iter().all(|count| *count < max_batch_count), "{batch_counts:?} at {delay} ms");
    }
}

#[tokio::test]
async fn caches_and_watchers_detect_recreated_ensemble_with_equal_zxids() {
    let mut cluster = Cluster::single().await.unwrap();
    let empty_backup = cluster.back_up().unwrap();
    let proxy = cluster.proxy().unwrap();
    let create_nodes = async |cluster: &Cluster, value: &str| {
        let zk = Framework::builder(cluster.connect_string()).connect().await.unwrap();
        let candidate = format!("/leader/_c_{value}-latch-0000000000");
        let nodes = zk.transaction().create("/t", "").create("/t/node", value).create("/leader", "");
        nodes.create(candidate, value).await.unwrap();
        zk.get("/t/node").await.unwrap().stat.mzxid
    };
    let zxid = create_nodes(&cluster, "old").await;
    let zk = Framework::builder(proxy.connect_string()).connect().await.unwrap();
    let node = zk.node_cache("/t/node").await.unwrap();
    let tree = zk.tree_cache("/t").await.unwrap();
    let members = zk.group("/t").unwrap().members().await.unwrap();
    let leader = zk.election("/leader").unwrap().follow().await.unwrap();
    let watchers = [zk.get("/t/node").watch().await.unwrap().1, zk.children("/leader").watch().await.unwrap().1];

    proxy.cut();
    cluster.restore(&empty_backup).await.unwrap();
    assert_eq!(create_nodes(&cluster, "new").await, zxid);
    proxy.heal();
    wait_for_data(&node, Some("new")).await;
    soon(tree.wait_for(|tree| get_text(tree, "/t/node") == Some("new"))).await.unwrap();
    assert_eq!(members.watch().wait_for(|all| all[0].data() == b"new").await.unwrap().len(), 1);
    soon(leader.wait_for(|leader| leader.id() == Some("new"))).await.unwrap();
    for watcher in watchers {
        assert_eq!(soon(watcher).await.unwrap().kind, EventKind::Deleted);
    }
}

#[tokio::test]
async fn caches_detect_changes_without_watch_events() {
    let context = TestContext::new().await;
    let zk = &context.zk;
    let unreadable_acl = allow_anyone(Permission::ADMIN | Permission::WRITE);
    for name in ["written", "restricted", "deleted"] {
        zk.create(format!("/t/{name}")).data("old").with_parents().await.unwrap();
    }
    let caches = ["written", "restricted", "deleted", "created"].map(|name| zk.node_cache(format!("/t/{name}")));
    let caches = try_join_all(caches).await.unwrap();
    let tree = zk.tree_cache("/t").await.unwrap();
    let (_, watcher) = zk.get("/t/written").watch().await.unwrap();

    for name in ["written", "restricted", "deleted"] {
        zk.set_acl(format!("/t/{name}"), unreadable_acl.clone()).await.unwrap();
    }
    zk.set("/t/written", "new").await.unwrap();
    zk.delete("/t/deleted").await.unwrap();
    zk.create("/t/created").data("new").acl(unreadable_acl).await.unwrap();
    for name in ["written", "created"] {
        zk.set_acl(format!("/t/{name}"), allow_anyone(Permission::ALL)).await.unwrap();
    }

    let expected = [
        (NodeState::Present, Some("new")),
        (NodeState::Unreadable, None),
        (NodeState::Absent, None),
        (NodeState::Present, Some("new")),
    ];
    for (cache, (state, text)) in caches.iter().zip(expected) {
        let node = cache.wait_for(|node| node.state() == state && node.data() == text.map(str::as_bytes));
        let path = soon(node).await.unwrap().path().clone();
        let get_state = |tree: &Tree| tree.get(&path).map_or(NodeState::Absent, |node| node.state());
        soon(tree.wait_for(|tree| get_state(tree) == state && get_text(tree, path.as_str()) == text)).await.unwrap();
    }
    assert_eq!(soon(watcher).await.unwrap().kind, EventKind::DataChanged);
}

#[tokio::test]
async fn background_checks_share_one_rate_limit_per_handle() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    crate::ops::builders::create_tree(&context.zk, "/t", 1, 40).await;
    let _nodes = try_join_all((0..40).map(|number| zk.node_cache(format!("/t/0/{number}")))).await.unwrap();
    let _tree = zk.tree_cache("/t").await.unwrap();
    // The lower bound also includes the delay before the first check.
    let mut checked = Vec::new();
    let started = std::time::Instant::now();
    proxy.take_requests();
    eventually(async || {
        checked.extend(take_requests(&proxy).into_iter().map(|request| (request.op, request.path)));
        checked.len() >= 82
    })
    .await;
    assert!(started.elapsed() > millis(9_000 + 81 * 40));
    assert!(checked.iter().all(|(op, _)| *op == Op::Exists));
    assert_eq!(checked.iter().filter(|(_, path)| path == "/t/0/7").count(), 2);
}

#[tokio::test]
async fn cache_is_stale_after_runtime_shutdown() {
    let context = TestContext::new().await;
    let builder = context.builder();
    let runtime_thread = std::thread::spawn(|| {
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            let zk = builder.connect().await.unwrap();
            let members = zk.group("/a").unwrap().members().await.unwrap();
            let leader = zk.election("/a").unwrap().follow().await.unwrap();
            (zk.node_cache("/a").await.unwrap(), zk.tree_cache("/a").await.unwrap(), members, leader)
        })
    });
    let (node, tree, members, leader) = runtime_thread.join().unwrap();
    assert!(node.get().is_stale() && tree.get().is_stale() && members.is_stale() && leader.get().is_stale());
    assert!(node.decode(|_| Ok::<_, String>(())).is_stale());
    assert_eq!(soon(tree.stream().count()).await, 1);
}

/// Connects a handle whose main session uses the first returned proxy, and whose watch session (for tree caches) uses
/// the second.
async fn connect_with_split_sessions(servers: [std::net::SocketAddr; 2], timeout: u64) -> (Framework, Proxy, Proxy) {
    let [main_proxy, watch_proxy] = servers.map(|server| Proxy::new([server]).unwrap());
    watch_proxy.cut();
    let builder = Framework::builder(format!("{},{}", main_proxy.connect_string(), watch_proxy.connect_string()));
    let zk = builder.session_timeout(millis(timeout)).connect().await.unwrap();
    main_proxy.refuse_connections();
    watch_proxy.heal();
    (zk, main_proxy, watch_proxy)
}

#[tokio::test]
async fn read_is_never_older_than_tree_cache() {
    let cluster = Cluster::builder().members(3).partitionable().setting("syncLimit", 600).start().await.unwrap();
    let leader = cluster.leader().await.unwrap();
    let lagging = (leader + 1) % 3;
    let (zk, main_proxy, _watch_proxy) =
        connect_with_split_sessions([lagging, leader].map(|member| cluster.address(member)), 30_000).await;
    let writer = Framework::builder(cluster.address(leader).to_string()).connect().await.unwrap();
    let tree = zk.tree_cache("/x").await.unwrap();
    zk.exists("/").await.unwrap();
    cluster.isolate(lagging);
    writer.create("/x").data("new").await.unwrap();
    soon(tree.wait_for(|tree| tree.len() == 1)).await.unwrap();

    let (read, ()) = tokio::join!(zk.get("/x"), async {
        eventually(async || main_proxy.take_requests().iter().any(|request| request.path == "/x")).await;
        cluster.heal();
    });
    assert_eq!(read.unwrap().data, b"new");
}

#[tokio::test]
async fn connection_state_combines_main_and_watch_sessions() {
    let context = TestContext::new().await;
    let (zk, _main_proxy, watch_proxy) = connect_with_split_sessions([context.cluster.address(0); 2], 3_000).await;
    let mut states = zk.states();
    let tree = zk.tree_cache("/t").await.unwrap();
    assert_eq!(states.next().await, Some(Connected));

    // Events still arrive.
    watch_proxy.stall(Direction::Requests);
    soon(tree.wait_for(Tree::is_stale)).await.unwrap();
    assert_eq!(soon(states.next()).await, Some(Suspended));
    zk.create("/t").await.unwrap();
    watch_proxy.heal();
    assert_eq!(soon(states.next()).await, Some(Reconnected));
    soon(tree.wait_for(|tree| tree.len() == 1 && !tree.is_stale())).await.unwrap();

    watch_proxy.cut();
    assert_eq!(soon(states.next()).await, Some(Suspended));
    drop(tree);
    assert_eq!(soon(states.next()).await, Some(Reconnected));
    zk.close().await.unwrap();
    assert_eq!(states.collect::<Vec<_>>().await, [Closed]);
}

#[cfg(feature = "sasl-digest-md5")]
#[tokio::test]
async fn handle_closes_when_watch_session_authentication_fails() {
    let start_with_password = async |password: &str| {
        let jaas = tempfile::NamedTempFile::new().unwrap();
        let module = "org.apache.zookeeper.server.auth.DigestLoginModule";
        std::fs::write(&jaas, format!("Server {{ {module} required user_app=\"{password}\"; }};")).unwrap();
        let cluster = Cluster::builder()
            .setting("authProvider.sasl", "org.apache.zookeeper.server.auth.SASLAuthenticationProvider")
            .jvm_option("-Dzookeeper.fips-mode=false")
            .jvm_option(format!("-Djava.security.auth.login.config={}", jaas.path().display()));
        cluster.start().await.unwrap()
    };
    let accepting_cluster = start_with_password("secret").await;
    let rejecting_cluster = start_with_password("changed").await;
    let [main_proxy, watch_proxy] = [&accepting_cluster, &rejecting_cluster].map(|cluster| cluster.proxy().unwrap());
    watch_proxy.cut();
    let builder = Framework::builder(format!("{},{}", main_proxy.connect_string(), watch_proxy.connect_string()));
    let zk = builder.sasl(zk_recipes::client::SaslOptions::digest_md5("app", "secret")).connect().await.unwrap();
    let node = zk.node_cache("/t").await.unwrap();
    main_proxy.refuse_connections();
    watch_proxy.heal();
    assert_matches!(soon(zk.tree_cache("/t")).await, Err(zk_recipes::Error::AuthFailed));
    assert_eq!(zk.state(), Closed);
    soon(node.staleness().wait_for(|is_stale| *is_stale)).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn close_during_tree_cache_start_leaks_no_session() {
    let context = TestContext::new().await;
    for _ in 0..30 {
        join_all((0..10).map(async |_| {
            let zk = context.builder().session_timeout(millis(600_000)).connect().await.unwrap();
            let close = async {
                async_io::Timer::after(std::time::Duration::from_micros(fastrand::u64(..5_000))).await;
                zk.close().await.unwrap();
            };
            let _ = tokio::join!(zk.tree_cache("/t"), close);
        }))
        .await;
    }
    eventually(async || context.cluster.metric("zk_global_sessions").await.unwrap() == [1]).await;
}

#[tokio::test]
async fn node_cache_on_absent_node_lists_no_children() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    zk.node_cache("/zookeeper/absent").await.unwrap();
    assert!(take_requests(&proxy).iter().all(|request| request.op != Op::Children));
}
