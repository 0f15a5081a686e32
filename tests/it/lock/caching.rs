//! Cached locks, which retain their node between acquires.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures::FutureExt;
use futures::future::join_all;
use tokio::task::JoinSet;
use zk_recipes::{Error, Fairness, Framework, GuardState, Mode, RetryNTimes, RwLock};

use crate::interop::locks::start_curator;
use crate::support::*;

fn new_cached_lock(zk: &Framework, path: &str, policy: Fairness) -> RwLock {
    zk.rw_lock(path, policy).unwrap().with_caching(Duration::MAX)
}

/// Spawns tasks that acquire `lock` in a loop until they are dropped. Also returns their grant count.
fn spawn_acquire_loops(lock: &RwLock, mode: Mode) -> (JoinSet<()>, Arc<AtomicUsize>) {
    let mut tasks = JoinSet::new();
    let grant_count = Arc::<AtomicUsize>::default();
    for _ in 0..4 {
        let lock = lock.clone();
        let grant_count = grant_count.clone();
        tasks.spawn(async move {
            while let Ok(_guard) = acquire(&lock, mode).await {
                grant_count.fetch_add(1, Ordering::SeqCst);
                tokio::task::yield_now().await;
            }
        });
    }
    (tasks, grant_count)
}

#[tokio::test]
async fn cached_lock_sends_only_heartbeats_after_first_grant() {
    let context = TestContext::new().await;
    for_each_policy(async |policy, path| {
        let (zk, proxy) = context.connect_with_short_session().await;
        let lock = new_cached_lock(&zk, path, policy);
        let token = lock.write().await.unwrap().token();
        // Wait for the cached lock's watches on its node and on the lock path.
        let mut requests = Vec::new();
        eventually(async || {
            requests.extend(take_requests(&proxy));
            requests.last().is_some_and(|request| request.op == Op::GetData)
        })
        .await;
        wait_for_heartbeats(&proxy, 1).await;
        for mode in [Mode::Read, Mode::Write].repeat(500) {
            // Another lock object with the same settings shares the cached node.
            let guard = acquire(&new_cached_lock(&zk, path, policy), mode).await.unwrap();
            assert_eq!((guard.token(), guard.mode()), (token, mode));
            guard.release().await.unwrap();
            drop(try_acquire(&lock, mode).await.unwrap().unwrap());
        }
        assert!(
            take_requests(&proxy).iter().all(|request| request.op == Op::Exists),
            "only background checks are expected"
        );
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn cached_and_uncached_locks_exclude_each_other_with_monotonic_tokens() {
    let context = TestContext::new().await;
    for_each_policy(async |policy, path| {
        let first = new_cached_lock(&context.connect().await, path, policy);
        let second = new_cached_lock(&context.connect().await, path, policy);
        let locks = [first, second.with_turn(Duration::ZERO), context.zk.rw_lock(path, policy).unwrap()];
        let critical_section = Arc::new(tokio::sync::RwLock::new(0));
        let spawn_contender = |number: usize| {
            let lock = locks[number % 3].clone();
            let critical_section = critical_section.clone();
            tokio::spawn(async move {
                for round in 0..60 {
                    let mode = if (number + round).is_multiple_of(4) { Mode::Write } else { Mode::Read };
                    let mut guard = acquire(&lock, mode).await.unwrap();
                    if mode == Mode::Write {
                        let mut last_token = critical_section.try_write().unwrap();
                        let previous_token = std::mem::replace(&mut *last_token, guard.token().into());
                        assert!(previous_token <= *last_token);
                        tokio::task::yield_now().await;
                    }
                    if mode == Mode::Read || round % 3 == 0 {
                        guard.downgrade().await.unwrap();
                        let _inside = critical_section.try_read().unwrap();
                        tokio::task::yield_now().await;
                    }
                }
            })
        };
        for result in soon(join_all((0..12).map(spawn_contender))).await {
            result.unwrap();
        }
        drop(locks);
        context.wait_for_child_count(path, 0).await;
    })
    .await;
}

#[tokio::test]
async fn busy_cached_lock_uses_few_nodes_and_yields_to_other_sessions() {
    let context = TestContext::new().await;
    let mut peer = start_curator(&context);
    let lock = new_cached_lock(&context.connect().await, "/lock", Fairness::default());
    for (our_mode, peer_mode) in [(Mode::Read, Mode::Write), (Mode::Write, Mode::Read), (Mode::Write, Mode::Write)] {
        let (mut tasks, grant_count) = spawn_acquire_loops(&lock, our_mode);
        eventually(async || grant_count.load(Ordering::SeqCst) > 100).await;
        assert_eq!(soon(peer.run_command(&format!("{peer_mode} /lock 30000"))).await, "granted");
        let previous_count = grant_count.load(Ordering::SeqCst);
        context.wait_for_child_count("/lock", 2).await;
        assert_eq!(grant_count.load(Ordering::SeqCst), previous_count);
        soon(peer.run_command("release")).await;
        eventually(async || grant_count.load(Ordering::SeqCst) > previous_count).await;
        tasks.shutdown().await;
    }
    let uncached = context.zk.rw_lock("/lock", Fairness::default()).unwrap();
    eventually(async || uncached.try_write().await.unwrap().is_some()).await;
}

#[tokio::test]
async fn zero_time_slice_stops_local_grants_once_contended() {
    let context = TestContext::new().await;
    let lock = new_cached_lock(&context.connect().await, "/lock", Fairness::default()).with_turn(Duration::ZERO);
    let reader = lock.read().await.unwrap();
    let writer = Waiter::start(&context.zk.rw_lock("/lock", Fairness::default()).unwrap(), Mode::Write);
    soon(reader.contended()).await;
    let late_reader = Waiter::start(&lock, Mode::Read);
    context.wait_for_child_count("/lock", 3).await;
    assert!(late_reader.is_waiting());

    // The writer is cancelled, so `late_reader` need not wait for `reader` to release.
    drop(writer);
    assert!(late_reader.wait_for_grant().await.token() > reader.token());
}

#[tokio::test]
async fn readers_of_cached_write_lock_admit_remote_readers() {
    let context = TestContext::new().await;
    let lock = new_cached_lock(&context.connect().await, "/lock", Fairness::default());
    let other = context.zk.rw_lock("/lock", Fairness::default()).unwrap();
    drop(lock.write().await.unwrap());
    let reader = lock.read().await.unwrap();
    drop(soon(other.read()).await.unwrap());
    assert!(other.try_write().await.unwrap().is_none());
    drop(reader);

    let mut writer = soon(lock.write()).await.unwrap();
    let local = Waiter::start(&lock, Mode::Read);
    soon(writer.contended()).await;
    writer.downgrade().await.unwrap();
    let _readers = (local.wait_for_grant().await, other.try_read().await.unwrap().unwrap());
    assert!(lock.try_write().await.unwrap().is_none());
}

#[tokio::test]
async fn cached_node_is_deleted_on_idle_timeout_drop_and_close() {
    let context = TestContext::new().await;
    let zk = context.connect().await;
    let short_idle_mutex = zk.mutex("/idle").unwrap().with_caching(millis(20));
    drop(short_idle_mutex.lock().await.unwrap());
    context.wait_for_child_count("/idle", 0).await;

    let lock = new_cached_lock(&zk, "/dropped", Fairness::default());
    let guard = lock.try_write().await.unwrap().unwrap();
    let clone = lock.clone();
    let token = guard.token();
    let released = guard.lost();
    drop((guard, lock));
    soon(released).await;
    let guard = clone.write().await.unwrap();
    drop(clone);
    assert_eq!((guard.token(), guard.state()), (token, GuardState::Held));
    guard.release().await.unwrap();
    assert_eq!(context.get_children("/dropped").await.len(), 0);

    let lock = new_cached_lock(&zk, "/closed", Fairness::default());
    drop(lock.read().await.unwrap());
    zk.close().await.unwrap();
    assert_eq!(context.get_children("/closed").await.len(), 0);
    assert_matches!(lock.read().await, Err(Error::Closed));
    context.wait_for_watch_count(0).await;
}

#[tokio::test]
async fn cancelled_waiters_leave_no_nodes_and_errors_reach_all_waiters() {
    let context = TestContext::new().await;
    let lock = new_cached_lock(&context.connect().await, "/lock", Fairness::default());
    let holder = context.zk.rw_lock("/lock", Fairness::default()).unwrap().write().await.unwrap();
    for outcome in join_all((0..20).map(|timeout_millis| lock.write_timeout(millis(timeout_millis)))).await {
        assert_matches!(outcome, Err(Error::Timeout { .. }));
    }
    assert!(lock.read().now_or_never().is_none());
    context.wait_for_child_count("/lock", 1).await;
    let mutex = context.zk.mutex("/lock").unwrap().with_caching(Duration::MAX);
    for outcome in soon(join_all([mutex.lock(), mutex.lock()])).await {
        assert_matches!(outcome, Err(Error::IncompatibleContender { .. }));
    }
    drop(holder);
    drop(soon(lock.write()).await.unwrap());
}

#[tokio::test]
async fn cached_lock_grants_nothing_while_disconnected_and_fences_lost_guards() {
    let context = TestContext::new().await;
    let (zk, proxy) = context
        .connect_via_proxy_with(|builder| {
            builder.session_timeout(SHORT_SESSION_TIMEOUT).retry_policy(RetryNTimes::new(3, millis(100)))
        })
        .await;
    let lock = new_cached_lock(&zk, "/lock", Fairness::default());
    let reader = lock.read().await.unwrap();
    disconnect(&zk, &proxy).await;
    assert_matches!(soon(lock.read()).await, Err(Error::ConnectionLoss { .. }));
    let writer = soon(context.zk.rw_lock("/lock", Fairness::default()).unwrap().write()).await.unwrap();
    assert_eq!(reader.state(), GuardState::Lost);
    proxy.heal();
    eventually(async || zk.state().is_connected()).await;
    assert_matches!(reader.transaction().create("/stale", "").await, Err(Error::Lost { .. }));

    drop(writer);
    let guard = soon(lock.write()).await.unwrap();
    guard.transaction().create("/fresh", "").await.unwrap();
    context.zk.delete(guard.node()).await.unwrap();
    soon(guard.lost()).await;
    assert!(soon(lock.write()).await.unwrap().token() > guard.token());
}
