//! Tree caches without data or with a filter, and their views of one node.

use futures::StreamExt;
use zk_recipes::{Acl, AuthId, NodeState, Permission, TreeCache, TreeEvent};

use crate::support::*;

fn list_paths(cache: &TreeCache) -> Vec<String> {
    cache.get().iter().map(|(path, _)| path.to_string()).collect()
}

#[tokio::test]
async fn cache_without_data_reports_changes_and_reads_no_data() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    context.zk.create("/tree/a/b").data("old").with_parents().await.unwrap();
    let cache = zk.tree_cache("/tree").without_data().await.unwrap();
    assert_eq!(list_paths(&cache), ["/tree", "/tree/a", "/tree/a/b"]);
    let mut changes = cache.events().skip(4);

    take_requests(&proxy);
    context.zk.set("/tree/a/b", "newer").await.unwrap();
    let Some(TreeEvent::Changed(_, node)) = soon(changes.next()).await else { panic!("expected `Changed`") };
    assert_eq!((node.state(), node.data(), node.stat().unwrap().data_length), (NodeState::Present, None, 5));
    assert!(take_requests(&proxy).iter().all(|request| request.op == Op::Exists));
    let decoded = cache.node("/tree/a/b").decode(|data| String::from_utf8(data.to_vec()));
    assert!(decoded.get().unwrap_err().to_string().contains("without_data"));
}

#[tokio::test]
async fn filter_excludes_subtrees_from_the_load_and_from_updates() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    for path in ["/tree/kept/a", "/tree/kept/locks/1", "/tree/locks/kept"] {
        context.zk.create(path).with_parents().await.unwrap();
    }
    let cache = zk.tree_cache("/tree").filter(|path| path.name() != "locks").await.unwrap();
    assert_eq!(list_paths(&cache), ["/tree", "/tree/kept", "/tree/kept/a"]);

    take_requests(&proxy);
    context.zk.create("/tree/locks/other").await.unwrap();
    context.zk.set("/tree/locks", "data").await.unwrap();
    cache.sync().await.unwrap();
    assert!(take_requests(&proxy).iter().all(|request| request.op != Op::MultiRead));
    context.zk.create("/tree/new/locks").with_parents().await.unwrap();
    cache.sync().await.unwrap();
    assert_eq!(list_paths(&cache), ["/tree", "/tree/kept", "/tree/kept/a", "/tree/new"]);
}

#[tokio::test]
async fn node_view_follows_the_tree_and_never_reports_an_unknown_node_as_absent() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let create_only = [Acl::new(Permission::CREATE, AuthId::anyone())];
    context.zk.create("/tree/secret").with_parents().acl(create_only).await.unwrap();
    let cache = zk.tree_cache("/tree").max_depth(2).filter(|path| path.name() != "filtered").await.unwrap();
    for path in ["/outside", "/treetop", "/tree/a/b/c", "/tree/filtered/a", "/tree/secret/a", "no-slash"] {
        assert_eq!(cache.node(path).get().state(), NodeState::Unreadable, "{path}");
    }

    let watch_count = context.cluster.watch_count().await.unwrap();
    let node = cache.node("/tree/a/b");
    drop(cache);
    let mut values = node.stream();
    assert_eq!(values.next().await.unwrap().state(), NodeState::Absent);
    context.zk.create("/tree/other").await.unwrap();
    context.zk.create("/tree/a/b").data("1").with_parents().await.unwrap();
    assert_eq!(soon(values.next()).await.unwrap().data(), Some(&b"1"[..]));
    assert_eq!(context.cluster.watch_count().await.unwrap(), watch_count);
    proxy.cut();
    assert!(soon(values.next()).await.unwrap().is_stale());
}
