//! Retry budgets.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use futures::future::join_all;
use zk_recipes::{Attempts, ConnectionState, Error, Framework, RetryNTimes, RetryPolicy};

use crate::support::*;

/// Returns a policy that allows three retries, and the count of calls to it.
fn new_counting_policy() -> (impl RetryPolicy, Arc<AtomicU32>) {
    let call_count = Arc::new(AtomicU32::new(0));
    let counter = call_count.clone();
    let policy = move |attempts: Attempts| {
        counter.fetch_add(1, Ordering::SeqCst);
        (attempts.retries < 3).then_some(millis(200))
    };
    (policy, call_count)
}

#[tokio::test]
async fn each_call_has_one_retry_budget_and_failed_call_is_never_applied() {
    let context = TestContext::new().await;
    let (policy, call_count) = new_counting_policy();
    let (zk, proxy) = context.connect_via_proxy_with(|builder| builder.retry_policy(policy)).await;
    disconnect(&zk, &proxy).await;
    let assert_budget_exhausted = |outcome: Result<(), Error>| {
        assert_matches!(outcome, Err(Error::ConnectionLoss { .. }));
        assert_eq!(call_count.swap(0, Ordering::SeqCst), 4);
    };
    assert_budget_exhausted(zk.create("/a/b/c-").sequential().protected().with_parents().await.map(drop));
    assert_budget_exhausted(zk.create("/a").await.map(drop));
    assert_budget_exhausted(zk.mutex("/lock").unwrap().lock().await.map(drop));
    assert_budget_exhausted(zk.node_cache("/a").await.map(drop));
    assert_budget_exhausted(zk.tree_cache("/a").await.map(drop));
    assert_budget_exhausted(zk.delete("/a").with_children().await);
    proxy.heal();
    wait_for_state(&zk, ConnectionState::Reconnected).await;
    assert_eq!(zk.children("/").await.unwrap(), ["zookeeper"]);
}

#[tokio::test]
async fn retry_budget_spans_all_requests_of_a_call() {
    let context = TestContext::new().await;
    let (policy, call_count) = new_counting_policy();
    let (zk, proxy) = context.connect_via_proxy_with(|builder| builder.retry_policy(policy)).await;
    // Each request for the node itself reaches the server, and each request for its parents is lost.
    let _traps: Vec<_> = (0..20).map(|_| proxy.trap(Fault::DropRequest, |request| request.path == "/a")).collect();
    assert_matches!(zk.create("/a/b/c").with_parents().await, Err(Error::ConnectionLoss { .. }));
    assert_eq!(call_count.load(Ordering::SeqCst), 4);
}

#[tokio::test]
async fn retry_policy_applies_to_first_connect() {
    let mut context = TestContext::new().await;
    context.cluster.stop(0).await.unwrap();
    let (policy, call_count) = new_counting_policy();
    let error = context.builder().retry_policy(policy).connect().await.unwrap_err();
    assert_eq!(error.to_string(), format!("cannot connect to ZooKeeper at {}", context.cluster.connect_string()));
    assert_eq!(call_count.load(Ordering::SeqCst), 4);
    let (zk, restarted) = tokio::join!(context.builder().connect(), context.cluster.restart(0));
    restarted.unwrap();
    assert_eq!(zk.unwrap().state(), ConnectionState::Connected);
}

#[tokio::test]
async fn short_lived_connections_count_as_one_outage() {
    let context = TestContext::new().await;
    let (policy, call_count) = new_counting_policy();
    let (zk, proxy) = context.connect_via_proxy_with(|builder| builder.retry_policy(policy)).await;
    let _holder = context.zk.mutex("/lock").unwrap().lock().await.unwrap();
    let _traps: Vec<_> = (0..1_000).map(|_| proxy.trap(Fault::DropRequest, match_op(Op::Children))).collect();
    assert_matches!(soon(zk.mutex("/lock").unwrap().lock()).await, Err(Error::ConnectionLoss { .. }));
    assert_eq!(call_count.load(Ordering::SeqCst), 4);
}

#[tokio::test]
async fn repeated_disconnect_at_one_operation_returns_unsupported() {
    let context = TestContext::new().await;
    for resumes_sessions in [true, false] {
        let (zk, proxy) =
            context.connect_via_proxy_with(|builder| builder.retry_policy(RetryNTimes::new(8, millis(1_000)))).await;
        if !resumes_sessions {
            proxy.resume_no_sessions();
        }
        let _traps: Vec<_> = (0..1_000).map(|_| proxy.trap(Fault::DropRequest, match_op(Op::Create))).collect();
        let started = std::time::Instant::now();
        let error = soon(zk.mutex("/lock").unwrap().lock()).await.unwrap_err();
        assert_matches!(&error, Error::Unsupported { operation: "create2" | "createContainer", .. });
        // The delay between attempts grows to 500 ms. An attempt uses up to three connections: the client's own,
        // this library's, and one that closes the session that the server did not resume.
        let max_attempts = 8 + 2 * started.elapsed().as_secs();
        assert!(proxy.connection_count() <= 3 * max_attempts, "{}", proxy.connection_count());
        assert_eq!(zk.exists("/lock").await.unwrap(), None);
    }
}

#[tokio::test]
async fn views_use_their_own_retry_policy_also_where_they_share_state() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let fail_fast = zk.with_retry_policy(RetryNTimes::new(1, millis(1))).namespace("/").unwrap();
    assert_eq!(fail_fast.session_id(), zk.session_id());
    let guard = fail_fast.mutex("/held").unwrap().lock().await.unwrap();
    let use_recipes = async |zk: &Framework| {
        let get_cached_lock = |path| zk.mutex(path).unwrap().with_caching(millis(100));
        let locks = [get_cached_lock("/first"), get_cached_lock("/second"), zk.mutex("/plain").unwrap()];
        let counter = zk.atomic_i64("/counter").unwrap();
        let acquires = join_all(locks.iter().map(async |lock| lock.lock().await.map(drop)));
        let (mut results, sum, stat) = tokio::join!(acquires, counter.add(1), zk.exists("/"));
        results.extend([sum.map(drop), stat.map(drop)]);
        results
    };
    // Each view is the first to create one of the cached locks.
    let _first = zk.mutex("/first").unwrap().with_caching(millis(100));
    let _second = fail_fast.mutex("/second").unwrap().with_caching(millis(100));

    disconnect(&zk, &proxy).await;
    drop(guard);
    let fail_and_heal = async {
        for result in use_recipes(&fail_fast).await {
            assert_matches!(result, Err(Error::ConnectionLoss { .. }));
        }
        proxy.heal();
    };
    let (results, ()) = soon(async { tokio::join!(use_recipes(&zk), fail_and_heal) }).await;
    assert!(results.iter().all(Result::is_ok), "{results:?}");
    assert_eq!(zk.atomic_i64("/counter").unwrap().get().await.unwrap(), 1);
    context.wait_for_child_count("/held", 0).await;
}
