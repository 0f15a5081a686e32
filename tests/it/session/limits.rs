//! Limits on ephemeral nodes, quotas and transaction sizes.

use futures::future::join_all;
use zk_recipes::{Error, Fairness, Framework, Mode, client};

use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn ephemeral_nodes_are_limited_so_that_session_can_be_closed() {
    let mut cluster = Cluster::builder().members(3).start().await.unwrap();
    let zk = Framework::builder(cluster.connect_string()).connect().await.unwrap();
    // Long paths reach the limit with few nodes.
    let path = format!("/{}", "x".repeat(900));
    let lock = zk.rw_lock(&path, Fairness::StrictFifo).unwrap();
    let holder = lock.write().await.unwrap();
    let mut waiters: Vec<_> = (0..2_400).map(|_| Waiter::start(&lock, Mode::Write)).collect();
    let get_child_count = async || zk.exists(&path).await.unwrap().unwrap().num_children as usize;
    eventually(async || get_child_count().await == 1 + waiters.iter().filter(|waiter| waiter.is_waiting()).count())
        .await;
    assert!((1_500..1_650).contains(&get_child_count().await));
    for rejected in waiters.extract_if(.., |waiter| !waiter.is_waiting()) {
        assert_matches!(rejected.wait_for_result().await, Err(Error::TooManyEphemerals { .. }));
    }
    let node = format!("{path}/{}", "y".repeat(200));
    assert_matches!(zk.create(&node).ephemeral().await, Err(Error::TooManyEphemerals { .. }));

    // Capacity is restored, also when another session deletes the nodes.
    drop((holder, waiters.split_off(1_490)));
    eventually(async || zk.create(&node).ephemeral().await.is_ok()).await;
    let other = Framework::builder(cluster.connect_string()).connect().await.unwrap();
    let large = format!("/{}", "z".repeat(20_000));
    for _ in 0..20 {
        eventually(async || zk.create(&large).ephemeral().await.is_ok()).await;
        other.delete(&large).await.unwrap();
    }

    let fill = join_all((0..200).map(|number| zk.create(format!("{node}{number}")).ephemeral().into_future()));
    assert!(fill.await.iter().any(Result::is_err));
    zk.close().await.unwrap();
    for member in 0..3 {
        cluster.restart(member).await.unwrap();
    }
    assert_eq!(cluster.ephemeral_count().await.unwrap(), 0);
}

#[tokio::test]
async fn hard_quota_returns_quota_exceeded() {
    let context = TestContext::with_cluster(
        Cluster::builder().jvm_option("-Dzookeeper.enforceQuota=true").start().await.unwrap(),
    )
    .await;
    context.zk.create("/lock").await.unwrap();
    let limits = "count=-1,bytes=-1=;byteHardLimit=-1;countHardLimit=2";
    context.zk.create("/zookeeper/quota/lock/zookeeper_limits").data(limits).with_parents().await.unwrap();
    context.zk.create("/zookeeper/quota/lock/zookeeper_stats").data("count=0,bytes=0").await.unwrap();
    let _holder = context.zk.mutex("/lock").unwrap().lock().await.unwrap();
    assert_matches!(
        soon(context.connect().await.mutex("/lock").unwrap().lock()).await,
        Err(Error::Refused { source: client::Error::QuotaExceeded, .. })
    );
}

#[tokio::test]
async fn transaction_is_limited_by_its_size_in_server_log() {
    let mut cluster = Cluster::single().await.unwrap();
    let builder = Framework::builder(cluster.connect_string()).digest_auth("u".repeat(33), "secret");
    let zk = builder.connect().await.unwrap();
    let create_nodes = async |node_count: usize| {
        (0..node_count).fold(zk.transaction(), |transaction, index| transaction.create(format!("/{index}"), "")).await
    };
    // The request is below the packet limit, but the server expands each `auth` ACL in its log.
    let mut node_count = 20_000;
    assert_matches!(create_nodes(node_count).await, Err(Error::TooLarge { .. }));
    while let Err(error) = create_nodes(node_count).await {
        assert_matches!(error, Error::TooLarge { .. });
        node_count -= 250;
    }
    cluster.kill(0);
    cluster.restart(0).await.unwrap();
    assert_eq!(zk.children("/").await.unwrap().len(), node_count + 1);
}
