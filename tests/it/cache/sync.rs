//! `Watch::sync`, and the conversion to a tokio receiver.

use futures::future::try_join_all;
use zk_recipes::{Error, Framework, RetryNTimes, Snapshot, Watch};

use crate::support::*;

fn get_text(node: Snapshot) -> String {
    String::from_utf8_lossy(node.data().unwrap_or_default()).into()
}

#[tokio::test]
async fn every_kind_of_watch_reflects_earlier_writes_of_other_sessions() {
    let context = TestContext::with_cluster(Cluster::ensemble().await.unwrap()).await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let watches = [
        zk.node_cache("/tree/node").await.unwrap().map(get_text),
        zk.multi_node_cache(["/other", "/tree/node"]).await.unwrap().map(|nodes| get_text(nodes[1].clone())),
        zk.tree_cache("/tree").await.unwrap().node("/tree/node").map(get_text),
    ];
    let combined = Watch::combine_all(&watches);
    let receiver = combined.to_tokio_watch();
    let leader = zk.election("/leader").unwrap().follow().await.unwrap();
    proxy.delay(millis(2));
    for round in 0..15 {
        let text = round.to_string();
        context.zk.create("/tree/node").data(&text).with_parents().or_set().await.unwrap();
        let watch = &watches[round % watches.len()];
        watch.sync().await.unwrap();
        assert_eq!(watch.get(), text);
        combined.sync().await.unwrap();
        assert_eq!(*receiver.borrow(), [text.as_str(); 3]);
    }
    let _leadership = context.zk.election("/leader").unwrap().campaign("a").await.unwrap();
    leader.sync().await.unwrap();
    assert_eq!(leader.get().id(), Some("a"));
}

#[tokio::test]
async fn sync_of_many_caches_sends_one_empty_write_and_one_read_each() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    context.zk.create("/node").await.unwrap();
    let caches = try_join_all((0..50).map(|_| zk.node_cache("/node"))).await.unwrap();
    proxy.take_requests();
    Watch::combine_all(&caches).sync().await.unwrap();
    let requests = proxy.take_requests();
    let count_requests = |op| requests.iter().filter(|request| request.op == op).count();
    assert_eq!((count_requests(Op::Multi), count_requests(Op::GetData)), (1, 50));
}

#[tokio::test]
async fn sync_waits_through_an_outage_as_far_as_the_retry_policy_permits() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let fail_fast = zk.with_retry_policy(RetryNTimes::new(1, millis(1)));
    let start_watch = async |zk: &Framework| {
        let tree = zk.tree_cache("/node").await.unwrap();
        zk.node_cache("/node").await.unwrap().combine(&tree).map(|(node, tree)| (get_text(node), tree.len()))
    };
    let watch = start_watch(&zk).await;
    let fail_fast_watch = start_watch(&fail_fast).await;
    disconnect(&zk, &proxy).await;
    context.zk.create("/node").data("new").await.unwrap();
    let fail_and_heal = async {
        assert_matches!(soon(fail_fast_watch.sync()).await, Err(Error::ConnectionLoss { .. }));
        proxy.heal();
    };
    tokio::join!(soon(watch.sync()), fail_and_heal).0.unwrap();
    assert_eq!(watch.get(), ("new".into(), 1));
    soon(fail_fast_watch.wait_for(|value| *value == ("new".into(), 1))).await.unwrap();

    zk.close().await.unwrap();
    assert_matches!(soon(watch.sync()).await, Err(Error::Closed));
    assert_matches!(Watch::channel(1).1.sync().await, Ok(()));
}

#[tokio::test]
async fn tokio_receiver_keeps_the_cache_until_it_is_dropped_and_closes_with_the_handle() {
    let context = TestContext::new().await;
    let zk = context.connect().await;
    let start_receiver = async || zk.node_cache("/node").await.unwrap().map(get_text).to_tokio_watch();
    let mut receiver = start_receiver().await;
    assert!(!receiver.has_changed().unwrap());
    context.zk.create("/node").data("new").await.unwrap();
    soon(receiver.wait_for(|text| text == "new")).await.unwrap();
    drop(receiver);
    context.wait_for_watch_count(0).await;

    let mut receiver = start_receiver().await;
    zk.close().await.unwrap();
    assert!(soon(receiver.wait_for(|_| false)).await.is_err());
    assert_eq!(*receiver.borrow(), "new");
}
