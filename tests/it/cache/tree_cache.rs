//! The cache of a subtree.

use std::collections::BTreeMap;

use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use zk_recipes::{Acl, AuthId, Framework, NodeState, Permission, Snapshot, Tree, TreeEvent, ZkPath};

use crate::support::*;

async fn take_events(events: &mut BoxStream<'static, TreeEvent>, count: usize) -> Vec<String> {
    let get_text = |node: Snapshot| String::from_utf8_lossy(node.data().unwrap_or_default()).into_owned();
    let describe = |event| match event {
        TreeEvent::Added(path, node) => format!("+{path}={}", get_text(node)),
        TreeEvent::Changed(path, node) => format!("~{path}={}", get_text(node)),
        TreeEvent::Removed(path, node) => format!("-{path}={}", get_text(node)),
        other => format!("{other:?}"),
    };
    soon(events.take(count).map(describe).collect()).await
}

#[tokio::test]
async fn tree_cache_reports_exact_difference_after_disconnect_or_expiry() {
    let context = TestContext::new().await;
    let writer = context.zk.namespace("app").unwrap();
    for expire in [false, true] {
        let (zk, proxy) = context.connect_via_proxy_with(|builder| builder.namespace("app")).await;
        let start = writer.transaction().create("/t", "").create("/t/gone", "").create("/t/gone/too", "1");
        start.create("/t/kept", "").create("/t/set", "1").create("/tail", "").await.unwrap();
        let mut events = zk.tree_cache("/t").await.unwrap().events();
        assert_eq!(
            take_events(&mut events, 6).await,
            ["+/t=", "+/t/gone=", "+/t/gone/too=1", "+/t/kept=", "+/t/set=1", "Loaded"]
        );
        proxy.cut();
        assert_eq!(take_events(&mut events, 1).await, ["Stale"]);
        if expire {
            proxy.expire_sessions().await.unwrap();
        }
        let change = writer.transaction().delete("/t/gone/too", None).delete("/t/gone", None);
        change.create("/t/kept/new", "2").set("/t/set", "2", None).await.unwrap();
        proxy.heal();
        assert_eq!(
            take_events(&mut events, 5).await,
            ["-/t/gone/too=1", "-/t/gone=", "+/t/kept/new=2", "~/t/set=2", "Loaded"]
        );
        writer.transaction().set("/tail", "x", None).set("/t/kept/new", "3", None).await.unwrap();
        assert_eq!(take_events(&mut events, 1).await, ["~/t/kept/new=3"]);
        writer.delete("/").with_children().await.unwrap();
    }
}

#[tokio::test]
async fn depth_one_cache_tracks_children_and_closes_its_session_on_drop() {
    let context = TestContext::new().await;
    let cache = context.zk.tree_cache("/jobs").max_depth(1).await.unwrap();
    assert!(cache.get().is_empty());
    let names = cache.map(|tree| tree.children("/jobs").map(|(path, _)| path.name().to_owned()).collect::<Vec<_>>());
    context.zk.create("/jobs/a/too-deep").with_parents().await.unwrap();
    context.zk.create("/jobs/b").await.unwrap();
    soon(names.wait_for(|names| *names == ["a", "b"])).await.unwrap();
    assert_eq!(cache.get().len(), 3);

    context.zk.set_acl("/jobs/b", [Acl::new(Permission::ADMIN, AuthId::anyone())]).await.unwrap();
    let root_cache = context.zk.tree_cache("/").await.unwrap();
    assert!(root_cache.get().get("/jobs/a/too-deep").is_some());
    assert_eq!(root_cache.get().get("/jobs/b").unwrap().state(), NodeState::Unreadable);
    context.zk.create("/late").await.unwrap();
    soon(root_cache.wait_for(|tree| tree.get("/late").is_some())).await.unwrap();
    assert_eq!(context.cluster.metric("zk_global_sessions").await.unwrap(), [2]);
    drop((cache, names, root_cache));
    context.wait_for_watch_count(0).await;
    eventually(async || context.cluster.metric("zk_global_sessions").await.unwrap() == [1]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn tree_cache_runs_on_runtime_of_handle() {
    let context = TestContext::new().await;
    let zk = context.zk.clone();
    let start = move || tokio::runtime::Runtime::new().unwrap().block_on(zk.tree_cache("/t").into_future());
    let cache = tokio::task::spawn_blocking(start).await.unwrap().unwrap();
    context.zk.create("/t").await.unwrap();
    soon(cache.wait_for(|tree| tree.len() == 1)).await.unwrap();
}

#[tokio::test]
async fn slow_consumer_receives_net_change() {
    let context = TestContext::new().await;
    context.zk.create("/t").await.unwrap();
    let cache = context.zk.tree_cache("/t").await.unwrap();
    let mut events = cache.events();
    assert_eq!(take_events(&mut events, 2).await, ["+/t=", "Loaded"]);
    crate::ops::builders::create_tree(&context.zk, "/t/passing", 10, 200).await;
    soon(cache.wait_for(|tree| tree.len() == 2_012)).await.unwrap();
    context.zk.delete("/t/passing").with_children().await.unwrap();
    context.zk.create("/t/lasting").await.unwrap();
    soon(cache.wait_for(|tree| tree.len() == 2 && tree.get("/t/lasting").is_some())).await.unwrap();
    assert_eq!(take_events(&mut events, 1).await, ["+/t/lasting="]);
    assert_eq!(events.next().now_or_never(), None);
}

#[tokio::test]
async fn large_tree_loads_in_few_requests_and_matches_curator_cache() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    crate::ops::builders::create_tree(&context.zk, "/t", 20, 250).await;
    let tree = zk.tree_cache("/t").await.unwrap().get();
    assert!(take_requests(&proxy).iter().filter(|request| request.op == Op::MultiRead).count() < 200);
    let mut entries: Vec<_> =
        tree.iter().map(|(path, node)| format!("{path}={}", String::from_utf8_lossy(node.data().unwrap()))).collect();
    entries.sort();
    let mut curator = crate::interop::locks::start_curator(&context);
    soon(curator.run_command("cache /t")).await;
    eventually(async || curator.run_command("tree").await == entries.join(" ")).await;
    assert_eq!(entries.len(), 5_021);
}

#[derive(Clone, Debug)]
enum Action {
    Write(String),
    Delete(String),
    Replace(String),
    Cut,
    Heal,
    Expire,
    LoseReply,
    Consume,
}

fn arbitrary_history() -> impl Strategy<Value = Vec<Action>> {
    let path = || "(/[ab]!?){0,3}";
    let faults = prop::sample::select(vec![Action::Cut, Action::Heal, Action::Expire, Action::LoseReply]);
    let action = prop_oneof![
        8 => path().prop_map(Action::Write),
        3 => path().prop_map(Action::Delete),
        2 => path().prop_map(Action::Replace),
        2 => faults,
        2 => Just(Action::Consume),
    ];
    prop::collection::vec(action, 0..60)
}

/// The zxid of each node's last change.
type Revisions = BTreeMap<ZkPath, i64>;

async fn read_server_revisions(zk: &Framework, root: &ZkPath, max_depth: usize) -> Revisions {
    let mut revisions = Revisions::new();
    let mut pending = vec![(root.clone(), 0)];
    while let Some((path, depth)) = pending.pop() {
        let Some(stat) = zk.exists(&path).await.unwrap() else { continue };
        let names = if depth < max_depth { zk.children(&path).await.unwrap() } else { Vec::new() };
        pending.extend(names.iter().map(|name| (path.join(name).unwrap(), depth + 1)));
        revisions.insert(path, stat.mzxid);
    }
    revisions
}

fn apply_events(events: &mut BoxStream<'static, TreeEvent>, replica: &mut Revisions) {
    let get_revision = |node: Snapshot| node.stat().unwrap().mzxid;
    while let Some(Some(event)) = events.next().now_or_never() {
        match event {
            TreeEvent::Added(path, node) => assert_eq!(replica.insert(path, get_revision(node)), None),
            TreeEvent::Changed(path, node) => {
                assert!(replica.insert(path, get_revision(node.clone())).unwrap() < get_revision(node))
            }
            TreeEvent::Removed(path, node) => assert_eq!(replica.remove(&path), Some(get_revision(node))),
            _ => {}
        }
    }
}

#[tokio::test]
async fn tree_cache_and_events_match_server_after_any_history() {
    let context = TestContext::new().await;
    let mut runner = TestRunner::deterministic();
    for case in 0..100 {
        let (zk, proxy) = context.connect_via_proxy().await;
        let root = ZkPath::new(format!("/case-{case}")).unwrap();
        let max_depth = 1 + case % 4;
        let cache = zk.tree_cache(&root).max_depth(max_depth).await.unwrap();
        let mut events = cache.events();
        let mut replica = Revisions::new();
        let write =
            async |path: &str| drop(context.zk.create(root.join(path).unwrap()).with_parents().or_set().await.unwrap());
        let delete =
            async |path: &str| context.zk.delete(root.join(path).unwrap()).with_children().if_exists().await.unwrap();
        for action in arbitrary_history().new_tree(&mut runner).unwrap().current() {
            match action {
                Action::Write(path) => write(&path).await,
                Action::Delete(path) => delete(&path).await,
                Action::Replace(path) => {
                    delete(&path).await;
                    write(&format!("{path}/a")).await;
                }
                Action::Cut => proxy.cut(),
                Action::Heal => proxy.heal(),
                Action::Expire => proxy.expire_sessions().await.unwrap(),
                Action::LoseReply => drop(proxy.trap(Fault::DropReply, match_op(Op::MultiRead))),
                Action::Consume => apply_events(&mut events, &mut replica),
            }
        }
        proxy.heal();
        let expected = read_server_revisions(&context.zk, &root, max_depth).await;
        let revisions =
            |tree: &Tree| tree.iter().map(|(path, node)| (path.clone(), node.stat().unwrap().mzxid)).collect();
        soon(cache.wait_for(|tree| !tree.is_stale() && expected.eq(&revisions(tree)))).await.unwrap();
        eventually(async || {
            apply_events(&mut events, &mut replica);
            replica == expected
        })
        .await;
    }
}
