//! `own_thread`, for programs that block their runtime or have none.

use futures::executor::block_on;
use zk_recipes::{Error, GuardState, MultiLock};

use crate::support::*;

#[tokio::test]
async fn blocking_caller_runtime_for_several_timeouts_loses_no_lock() {
    let context = TestContext::new().await;
    let (zk, proxy) =
        context.connect_via_proxy_with(|builder| builder.session_timeout(SHORT_SESSION_TIMEOUT).own_thread()).await;
    let guard = zk.mutex("/lock").unwrap().lock().await.unwrap();
    // Blocks this runtime for more heartbeats than fit in a session timeout.
    let count_heartbeats = || tokio::runtime::Runtime::new().unwrap().block_on(wait_for_heartbeats(&proxy, 15));
    std::thread::scope(|scope| scope.spawn(count_heartbeats).join().unwrap());
    assert_eq!(guard.state(), GuardState::Held);

    // Without `close`, the thread runs until it has closed the session.
    let runtime = zk.runtime().clone();
    zk.create("/ephemeral").ephemeral().await.unwrap();
    drop((guard, zk));
    eventually(async || runtime.spawn(async {}).await.is_err()).await;
    assert_eq!(context.cluster.ephemeral_count().await.unwrap(), 0);
}

#[tokio::test]
async fn calls_retries_and_timeouts_need_no_caller_runtime() {
    let context = TestContext::new().await;
    let proxy = context.cluster.proxy().unwrap();
    let builder = zk_recipes::Framework::builder(proxy.connect_string()).own_thread();
    let traps = [Op::GetData, Op::Multi].map(|op| proxy.trap(Fault::DropReply, match_op(op)));
    let work = async {
        let zk = builder.connect().await?;
        assert_eq!(zk.update("/node", |_| Ok("data")).await?, "data");
        let lock = zk.mutex("/lock")?.with_caching(millis(100));
        let cache = zk.tree_cache("/").await?;
        let guard = lock.lock().await?;
        assert_matches!(lock.lock_timeout(millis(10)).await, Err(Error::Timeout { .. }));
        assert_matches!(MultiLock::new().mutex(&lock).lock_timeout(millis(10)).await, Err(Error::Timeout { .. }));
        let (_, change) = zk.get("/node").watch().await?;
        let _member = zk.group("/group")?.join("a", "").await?;
        guard.run(zk.set("/node", "")).await??;
        change.await?;
        zk.work_queue("/jobs")?.put("job").await?;
        zk.work_queue("/jobs")?.take().await?.ack().await?;
        zk.double_barrier("/round", 1)?.enter().await?.leave().await?;
        zk.shards("/shards", 1)?.join("a").await?.next().await.unwrap().release().await?;
        zk.atomic_i64("/count")?.add(1).await?;
        cache.wait_for(|tree| tree.get("/count").is_some()).await?;
        zk.delete("/jobs").with_children().await?;
        zk.close().await
    };
    let (sender, outcome) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || sender.send(block_on(work)));
    soon(outcome).await.unwrap().unwrap();
    soon(futures::future::join_all(traps.map(|trap| trap.sprung()))).await;
}
