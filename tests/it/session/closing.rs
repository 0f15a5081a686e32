//! Closing a session.

use std::sync::mpsc;

use zk_recipes::ConnectionState::Closed;
use zk_recipes::{Error, Framework, GuardState, RetryForever};

use crate::support::*;

#[tokio::test]
async fn close_without_server_fails_pending_calls_and_stops_tasks() {
    let context = TestContext::new().await;
    let task_count = count_live_tasks();
    for is_stalled in [false, true] {
        let (zk, proxy) =
            context.connect_via_proxy_with(|builder| builder.retry_policy(RetryForever::new(millis(10)))).await;
        let mutex = zk.mutex(format!("/lock-{is_stalled}")).unwrap();
        let cache = zk.node_cache("/a").await.unwrap();
        let guard = mutex.lock().await.unwrap();
        let tree = zk.tree_cache("/a").await.unwrap();
        let (_, watcher) = zk.exists("/a").watch().await.unwrap();
        if is_stalled {
            proxy.stall(Direction::Both)
        } else {
            disconnect(&zk, &proxy).await
        }
        let pending = async {
            tokio::join!(
                zk.get("/a"),
                mutex.lock(),
                zk.node_cache("/b"),
                cache.wait_for(|_| false),
                watcher,
                zk.tree_cache("/b"),
                zk.close()
            )
        };
        let (read, lock, load, change, event, load_tree, closed) = soon(pending).await;
        assert_matches!(closed, Err(Error::NotClosed));
        for outcome in
            [read.map(drop), lock.map(drop), load.map(drop), change.map(drop), event.map(drop), load_tree.map(drop)]
        {
            assert_matches!(outcome, Err(Error::Closed));
        }
        assert_eq!(guard.state(), GuardState::Lost);
        assert!(cache.get().is_stale() && tree.get().is_stale());
        assert_matches!(zk.create("/a").await, Err(Error::Closed));
        eventually(async || count_live_tasks() == task_count).await;
    }
}

#[tokio::test]
async fn close_and_drop_delete_ephemeral_nodes() {
    let context = TestContext::new().await;
    let zk = context.connect().await;
    let _guard = zk.mutex("/lock").unwrap().lock().await.unwrap();
    let _tree = zk.tree_cache("/lock").await.unwrap();
    zk.namespace("view").unwrap().close().await.unwrap();
    assert_eq!(context.cluster.ephemeral_count().await.unwrap(), 0);
    assert_eq!(context.cluster.metric("zk_global_sessions").await.unwrap(), [1]);

    context
        .builder()
        .session_timeout(millis(600_000))
        .connect()
        .await
        .unwrap()
        .create("/node")
        .ephemeral()
        .await
        .unwrap();
    eventually(async || context.cluster.ephemeral_count().await.unwrap() == 0).await;
}

#[tokio::test]
async fn handle_is_closed_after_runtime_shutdown() {
    let context = TestContext::new().await;
    let builder = context.builder();
    let runtime_thread = std::thread::spawn(|| {
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            let zk = builder.connect().await.unwrap();
            (zk.mutex("/lock").unwrap().lock().await.unwrap(), zk.exists("/a").watch().await.unwrap().1, zk)
        })
    });
    let (guard, watcher, zk) = runtime_thread.join().unwrap();
    assert_eq!((guard.state(), zk.state()), (GuardState::Lost, Closed));
    assert_matches!(soon(watcher).await, Err(Error::Closed));
    assert_matches!(soon(zk.mutex("/lock").unwrap().lock()).await, Err(Error::Closed));
}

#[tokio::test]
async fn close_succeeds_on_slow_connection_with_several_hosts() {
    let context = TestContext::new().await;
    let proxy = Proxy::new([context.cluster.address(0); 3]).unwrap();
    proxy.delay(millis(350));
    let zk = Framework::builder(proxy.connect_string()).connect().await.unwrap();
    let _guard = zk.mutex("/lock").unwrap().lock().await.unwrap();
    let connection_count = proxy.connection_count();
    zk.close().await.unwrap();
    assert_eq!((context.cluster.ephemeral_count().await.unwrap(), proxy.connection_count()), (0, connection_count));
    // The connection attempts that lost the race have leaked no sessions either.
    assert_eq!(context.cluster.metric("zk_global_sessions").await.unwrap(), [1]);
}

#[tokio::test]
async fn close_succeeds_at_server_connection_limit() {
    let context =
        TestContext::with_cluster(Cluster::builder().setting("maxClientCnxns", 2).start().await.unwrap()).await;
    let zk = context.connect().await;
    let _guard = zk.mutex("/lock").unwrap().lock().await.unwrap();
    zk.close().await.unwrap();
    assert_eq!(context.get_children("/lock").await, [""; 0]);
}

#[tokio::test]
async fn close_reconnects_when_close_request_is_lost() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let _guard = zk.mutex("/lock").unwrap().lock().await.unwrap();
    let trap = proxy.trap(Fault::DropRequest, match_op(Op::Other(-11)));
    zk.close().await.unwrap();
    soon(trap.sprung()).await;
    assert_eq!(context.cluster.ephemeral_count().await.unwrap(), 0);
}

#[tokio::test]
async fn close_succeeds_from_another_runtime_while_owner_is_blocked() {
    let context = TestContext::new().await;
    let builder = context.builder();
    let (handle_sender, handle_receiver) = tokio::sync::oneshot::channel();
    let (stop_sender, stop_receiver) = mpsc::channel::<()>();
    let owner = std::thread::spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let held = runtime.block_on(async {
            let zk = builder.connect().await.unwrap();
            (zk.mutex("/lock").unwrap().lock().await.unwrap(), zk.tree_cache("/lock").await.unwrap(), zk)
        });
        handle_sender.send(held).unwrap();
        stop_receiver.recv().unwrap_err();
    });
    let (_guard, _tree, zk) = handle_receiver.await.unwrap();
    soon(zk.close()).await.unwrap();
    assert_eq!(context.cluster.metric("zk_global_sessions").await.unwrap(), [1]);
    drop(stop_sender);
    owner.join().unwrap();
}
