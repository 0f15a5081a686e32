//! Persistent watches.

use futures::StreamExt;
use futures::future::try_join_all;
use zk_recipes::WatchEvent::{ChildrenChanged, Created, DataChanged, Deleted, Gap};
use zk_recipes::{Error, PersistentWatch, WatchEvent, ZkPath};

use crate::support::*;

fn parse_path(text: &str) -> ZkPath {
    ZkPath::new(text).unwrap()
}

async fn take_events(watch: &mut PersistentWatch, count: usize) -> Vec<WatchEvent> {
    soon(watch.take(count).collect()).await
}

#[tokio::test]
async fn recursive_watch_reports_every_transient_node_in_order() {
    let context = TestContext::new().await;
    let zk = context.zk.namespace("app").unwrap();
    let mut watch = zk.persistent_watch("/").recursive().await.unwrap();
    zk.create("/").if_absent().await.unwrap();
    let mut expected = vec![Created(ZkPath::root())];
    let mut transaction = zk.transaction();
    for index in 0..100 {
        let path = parse_path(&format!("/{index}"));
        transaction = transaction.create(&path, "").set(&path, "1", None).delete(&path, None);
        expected.extend([Created(path.clone()), DataChanged(path.clone()), Deleted(path)]);
    }
    transaction.await.unwrap();
    zk.create("/zk-recipes-receipts/receipt").with_parents().await.unwrap();
    expected.push(Created(zk.create("/last").await.unwrap().path));
    assert_eq!(take_events(&mut watch, expected.len()).await, expected);
    drop(watch);
    context.wait_for_watch_count(0).await;
}

#[tokio::test]
async fn watches_of_all_modes_on_one_path_do_not_interfere() {
    let context = TestContext::new().await;
    let zk = &context.zk;
    let mut recursive = zk.persistent_watch("/a").recursive().await.unwrap();
    let mut single = zk.persistent_watch("/a").await.unwrap();
    let node = zk.node_cache("/a").await.unwrap();
    drop(zk.tree_cache("/a").await.unwrap());
    drop(zk.persistent_watch("/a").await.unwrap());
    zk.create("/a/b/c").with_parents().await.unwrap();
    zk.set("/a", "1").await.unwrap();

    let [a, b, c] = ["/a", "/a/b", "/a/b/c"].map(parse_path);
    assert_eq!(
        take_events(&mut single, 3).await,
        [Created(a.clone()), ChildrenChanged(a.clone()), DataChanged(a.clone())]
    );
    assert_eq!(take_events(&mut recursive, 4).await, [Created(a.clone()), Created(b), Created(c), DataChanged(a)]);
    soon(node.wait_for(|node| node.data() == Some(b"1"))).await.unwrap();
    zk.close().await.unwrap();
    assert_eq!((soon(single.next()).await, soon(recursive.next()).await), (None, None));
}

#[tokio::test]
async fn reconnect_and_expiry_each_cause_a_gap_after_which_no_event_is_missed() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    context.zk.create("/a").await.unwrap();
    let mut watches = [zk.persistent_watch("/a").await.unwrap(), zk.persistent_watch("/a").recursive().await.unwrap()];
    for expires in [false, true] {
        if expires {
            proxy.expire_sessions().await.unwrap();
        } else {
            disconnect(&zk, &proxy).await;
            context.zk.set("/a", "missed").await.unwrap();
            proxy.heal();
        }
        for watch in &mut watches {
            assert_eq!(take_events(watch, 1).await, [Gap]);
        }
        context.zk.set("/a", "reported").await.unwrap();
        for watch in &mut watches {
            assert_eq!(take_events(watch, 1).await, [DataChanged(parse_path("/a"))]);
        }
    }
}

#[tokio::test]
async fn slow_consumer_gets_the_buffered_events_and_one_gap() {
    let context = TestContext::new().await;
    let zk = &context.zk;
    assert_matches!(zk.persistent_watch("/").capacity(0).await, Err(Error::InvalidArgument(_)));
    let mut slow = zk.persistent_watch("/").recursive().capacity(3).await.unwrap();
    let mut fast = zk.persistent_watch("/").recursive().await.unwrap();
    try_join_all((0..20).map(|index| zk.create(format!("/{index}")).into_future())).await.unwrap();
    let mut expected = take_events(&mut fast, 20).await;
    // On this single-threaded runtime, the other watch's task has run before a response arrives.
    zk.exists("/").await.unwrap();
    expected.splice(3.., [Gap]);
    assert_eq!(take_events(&mut slow, 4).await, expected);
    zk.delete("/0").await.unwrap();
    assert_eq!(take_events(&mut slow, 1).await, [Deleted(parse_path("/0"))]);
}
