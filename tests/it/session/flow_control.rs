//! Bursts of calls, and slow connections.

use futures::StreamExt;
use futures::future::{join_all, try_join_all};
use futures::stream::FuturesUnordered;
use nix::sys::resource::{UsageWho, getrusage};
use zk_recipes::{ConnectionState, Error, GuardState, RetryNTimes};

use crate::support::*;
use crate::testkit::build_test_command;

/// Returns the number of calls in a burst. The `FLOOD` environment variable can raise it above what a debug build can
/// start within a session timeout.
fn get_burst_size() -> usize {
    std::env::var("FLOOD").map_or(60_000, |size| size.parse().unwrap())
}

#[tokio::test(flavor = "multi_thread")]
async fn burst_of_calls_preserves_order_and_loses_no_lock() {
    let context = TestContext::with_cluster(Cluster::builder().stock().start().await.unwrap()).await;
    let zk = context.builder().session_timeout(millis(4_000)).connect().await.unwrap();
    let guard = zk.mutex("/lock").unwrap().lock().await.unwrap();
    zk.create("/node").await.unwrap();
    let set = async |number: usize| (number, zk.set("/node", "small").await.unwrap().version);
    let mut sets: FuturesUnordered<_> = (1..=get_burst_size()).map(set).collect();
    while let Some((number, version)) = sets.next().await {
        assert_eq!(version as usize, number);
    }
    assert_eq!((guard.state(), zk.state()), (GuardState::Held, ConnectionState::Connected));
}

#[tokio::test(flavor = "multi_thread")]
async fn large_nodes_transfer_over_slow_connection_in_both_directions() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy_with(|builder| builder.session_timeout(millis(6_000))).await;
    let guard = zk.mutex("/lock").unwrap().lock().await.unwrap();
    let data = vec![7; 900_000];
    // The transfer in each direction takes longer than the lease.
    proxy.throttle(Direction::Both, 5_000_000);
    let paths: Vec<_> = (0..25).map(|number| format!("/large-{number}")).collect();
    try_join_all(paths.iter().map(|path| zk.create(path).data(&data).into_future())).await.unwrap();
    let nodes = try_join_all(paths.iter().map(|path| zk.get(path).into_future())).await.unwrap();
    assert!(nodes.iter().all(|node| node.data == data));
    assert_eq!((guard.state(), zk.state()), (GuardState::Held, ConnectionState::Connected));
}

#[tokio::test]
async fn transfer_may_take_half_the_session_timeout() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy_with(|builder| builder.session_timeout(millis(6_000))).await;
    proxy.throttle(Direction::Both, 100_000);
    zk.create("/large").data(vec![7; 280_000]).await.unwrap();
    assert_eq!(zk.get("/large").await.unwrap().data.len(), 280_000);
    assert_eq!(zk.state(), ConnectionState::Connected);
}

#[tokio::test]
async fn lock_requests_bypass_backlog() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    zk.create("/node").await.unwrap();
    proxy.throttle(Direction::Requests, 1_000_000);
    let backlog = join_all((0..400).map(|_| zk.set("/node", [0; 100_000]).into_future()));
    tokio::select! {
        biased;
        _ = backlog => panic!("the backlog completed before the lock was granted"),
        guard = async { zk.mutex("/lock").unwrap().lock().await } => guard.unwrap().release().await.unwrap(),
    }
    // The remaining writes were dropped before they were sent.
    assert!(zk.get("/node").await.unwrap().stat.version < 200);
}

#[tokio::test]
async fn only_sent_calls_have_unknown_outcome() {
    let context = TestContext::new().await;
    let (zk, proxy) =
        context.connect_via_proxy_with(|builder| builder.retry_policy(RetryNTimes::new(0, millis(1)))).await;
    let stalled = proxy.trap(Fault::StallReply, match_op(Op::Create));
    let creates = join_all((0..200).map(|number| zk.create(format!("/{number}")).data([0; 10_000]).into_future()));
    let (outcomes, ()) = tokio::join!(creates, async {
        stalled.sprung().await;
        proxy.cut();
    });
    let sent_count = outcomes.iter().take_while(|outcome| matches!(outcome, Err(Error::OutcomeUnknown { .. }))).count();
    assert!((1..100).contains(&sent_count), "{sent_count}");
    for (number, outcome) in outcomes.iter().enumerate().skip(sent_count) {
        assert_matches!(outcome, Err(Error::ConnectionLoss { .. }));
        assert_eq!(context.zk.exists(format!("/{number}")).await.unwrap(), None);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn burst_of_large_responses_after_small_ones_loses_no_lock() {
    let context = TestContext::with_cluster(Cluster::builder().stock().start().await.unwrap()).await;
    context.zk.create("/small").await.unwrap();
    context.zk.create("/large").data(vec![7; 900_000]).await.unwrap();
    // Each burst takes longer than its lease.
    let links = [(10_000, 5_000_000, 64), (30_000, 12_500_000, 256)];
    join_all(links.map(async |(timeout_millis, bytes_per_second, read_count)| {
        let (zk, proxy) =
            context.connect_via_proxy_with(|builder| builder.session_timeout(millis(timeout_millis))).await;
        proxy.throttle(Direction::Replies, bytes_per_second);
        let guard = zk.mutex(format!("/lock-{timeout_millis}")).unwrap().lock().await.unwrap();
        let get_length = async |path| zk.get(path).await.unwrap().data.len();
        join_all(["/small"; 100].map(get_length)).await;
        let lengths = join_all((0..read_count).map(|_| get_length("/large"))).await;
        assert_eq!(lengths, vec![900_000; read_count]);
        assert_eq!((guard.state(), zk.state()), (GuardState::Held, ConnectionState::Connected));
    }))
    .await;
}

/// Measures the peak memory of the process, and therefore reruns itself in a child process.
#[tokio::test]
async fn cancelled_call_frees_its_data_while_connection_is_stalled() {
    if std::env::var_os("IS_OWN_PROCESS").is_none() {
        let name = "session::flow_control::cancelled_call_frees_its_data_while_connection_is_stalled";
        let output =
            tokio::process::Command::from(build_test_command(name, "IS_OWN_PROCESS", "1")).output().await.unwrap();
        assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
        return;
    }
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy_with(|builder| builder.session_timeout(millis(300_000))).await;
    zk.create("/node").await.unwrap();
    proxy.stall(Direction::Both);
    let get_peak_kilobytes = || getrusage(UsageWho::RUSAGE_SELF).unwrap().max_rss();
    let peak_before = get_peak_kilobytes();
    let data = vec![7; 200_000];
    for _ in 0..100 {
        let outcomes = join_all((0..10).map(|_| tokio::time::timeout(millis(5), zk.set("/node", &data)))).await;
        assert!(outcomes.iter().all(Result::is_err));
    }
    let growth_kilobytes = get_peak_kilobytes() - peak_before;
    assert!(growth_kilobytes < 30_000, "{growth_kilobytes} KB of 200,000");
}
