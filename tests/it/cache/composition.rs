//! Watches derived from node caches.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures::{FutureExt, StreamExt};
use zk_recipes::{DecodeError, Snapshot, Watch};

use crate::cache::node_cache::wait_for_data;
use crate::support::*;

#[tokio::test]
async fn decode_reports_invalid_data_and_continues() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let cache = zk.node_cache("/number").await.unwrap();
    let decode_count = Arc::new(AtomicUsize::new(0));
    let counter = decode_count.clone();
    let number = cache.decode(move |data| {
        counter.fetch_add(1, Ordering::SeqCst);
        String::from_utf8_lossy(data).parse::<u32>()
    });
    let mut values = number.stream();
    assert_eq!(values.next().await, Some(Ok(None)));
    context.zk.create("/number").data("seven").await.unwrap();
    assert_matches!(soon(values.next()).await, Some(Err(DecodeError::Invalid(_))));
    context.zk.set("/number", "7").await.unwrap();
    assert_eq!(soon(values.next()).await, Some(Ok(Some(7))));

    proxy.cut();
    soon(cache.wait_for(Snapshot::is_stale)).await.unwrap();
    assert_eq!((number.get(), number.get(), decode_count.load(Ordering::SeqCst)), (Ok(Some(7)), Ok(Some(7)), 2));
}

#[cfg(feature = "json")]
#[tokio::test]
async fn json_accepts_byte_order_mark_and_crlf() {
    let context = TestContext::new().await;
    for (index, text) in ["[1,2]", "\u{feff}[\r\n\t1,\r\n\t2\r\n]\r\n"].into_iter().enumerate() {
        let node = context.zk.create(format!("/{index}")).data(text).await.unwrap();
        assert_eq!(context.zk.node_cache(node.path).await.unwrap().json::<Vec<u8>>().get(), Ok(Some(vec![1, 2])));
    }
}

#[tokio::test]
async fn derived_watches_compose_and_stay_consistent() {
    let context = TestContext::new().await;
    let a = context.zk.node_cache("/a").await.unwrap();
    let b = context.zk.node_cache("/b").await.unwrap();
    let get_length = |node: Snapshot| node.data().map_or(0, <[u8]>::len);
    let sum = a.map(get_length).combine(&b.map(get_length)).map(|(a, b)| a + b).distinct();
    let all = Watch::combine_all([&a.map(get_length), &b.map(get_length), &sum]);
    let mut sums = sum.stream();
    assert_eq!((sums.next().await, all.get()), (Some(0), vec![0, 0, 0]));

    context.zk.create("/a").data("xx").await.unwrap();
    wait_for_data(&a, Some("xx")).await;
    assert_eq!((all.get(), sums.next().await), (vec![2, 0, 2], Some(2)));
    context.zk.set("/a", "yy").await.unwrap();
    wait_for_data(&a, Some("yy")).await;
    assert_eq!(sums.next().now_or_never(), None);

    drop((a, b, sum));
    context.zk.create("/b").data("z").await.unwrap();
    assert_eq!(soon(sums.next()).await, Some(3));
    assert_eq!(Watch::<u8>::combine_all([]).stream().collect::<Vec<_>>().await, [[0u8; 0]]);
    context.zk.close().await.unwrap();
    assert_eq!((soon(sums.next()).await, all.get()), (None, vec![2, 1, 3]));
}

#[tokio::test]
async fn or_falls_back_to_second_node() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let effective = zk.node_cache("/host").await.unwrap().or(&context.zk.node_cache("/default").await.unwrap());
    context.zk.create("/default").data("default").await.unwrap();
    wait_for_data(&effective, Some("default")).await;
    context.zk.create("/host").data("host").await.unwrap();
    wait_for_data(&effective, Some("host")).await;
    context.zk.delete("/host").await.unwrap();
    wait_for_data(&effective, Some("default")).await;
    // The preferred node may have appeared meanwhile.
    proxy.cut();
    soon(effective.wait_for(Snapshot::is_stale)).await.unwrap();
}
