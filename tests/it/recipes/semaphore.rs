//! The semaphore.

use std::sync::atomic::{AtomicUsize, Ordering};

use futures::future::join_all;
use zk_recipes::{Error, Semaphore};

use crate::interop::locks::start_curator;
use crate::support::*;

fn spawn_acquire(semaphore: &Semaphore) -> Waiter {
    let semaphore = semaphore.clone();
    Waiter(tokio::spawn(async move { semaphore.acquire().await }))
}

#[tokio::test]
async fn holder_count_reaches_but_never_exceeds_permit_count() {
    let context = TestContext::new().await;
    let semaphores = [context.connect().await, context.connect().await].map(|zk| zk.semaphore("/s", 3).unwrap());
    let holder_count = AtomicUsize::new(0);
    let max_holder_count = AtomicUsize::new(0);
    let run_contender = async |number: usize| {
        for _ in 0..20 {
            let permit = semaphores[number % 2].acquire().await.unwrap();
            max_holder_count.fetch_max(holder_count.fetch_add(1, Ordering::SeqCst) + 1, Ordering::SeqCst);
            eventually(async || max_holder_count.load(Ordering::SeqCst) >= 3).await;
            permit.transaction().await.unwrap();
            holder_count.fetch_sub(1, Ordering::SeqCst);
        }
    };
    soon(join_all((0..10).map(run_contender))).await;
    assert_eq!(max_holder_count.into_inner(), 3);
    eventually(async || context.cluster.ephemeral_count().await.unwrap() == 0).await;
    context.wait_for_watch_count(0).await;
    assert_matches!(context.zk.semaphore("/s", 0), Err(Error::InvalidArgument(_)));
}

#[tokio::test]
async fn concurrent_try_acquires_take_every_permit() {
    let context = TestContext::new().await;
    let semaphore = context.zk.semaphore("/s", 5).unwrap();
    let results = join_all((0..8).map(|_| semaphore.try_acquire())).await;
    assert_eq!(results.iter().flatten().flatten().count(), 5);
}

#[tokio::test]
async fn timed_out_waiters_leave_no_nodes_and_expired_waiter_requeues() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let semaphore = zk.semaphore("/s", 1).unwrap();
    let permit = context.zk.semaphore("/s", 1).unwrap().acquire().await.unwrap();
    for timeout_millis in 0..20 {
        assert_matches!(
            semaphore.acquire_timeout(millis(timeout_millis)).await,
            Err(Error::Timeout { path }) if path == "/s"
        );
    }
    eventually(async || context.cluster.ephemeral_count().await.unwrap() == 1).await;

    let waiters = [spawn_acquire(&semaphore), spawn_acquire(&semaphore)];
    context.wait_for_child_count("/s/leases", 2).await;
    proxy.expire_sessions().await.unwrap();
    context.wait_for_child_count("/s/locks", 2).await;
    drop(permit);
    join_all(waiters.map(async |waiter| drop(waiter.wait_for_grant().await))).await;

    let permit = semaphore.acquire().await.unwrap();
    proxy.expire_sessions().await.unwrap();
    soon(permit.lost()).await;
}

#[tokio::test]
async fn semaphore_interoperates_with_curator() {
    let context = TestContext::new().await;
    let mut peer = start_curator(&context);
    let semaphore = context.zk.semaphore("/s", 2).unwrap();
    let permit = semaphore.acquire().await.unwrap();
    assert_eq!(soon(peer.run_command("permit /s 30000 2")).await, "granted");
    assert_eq!(soon(peer.run_command("permit /s 200 2")).await, "timeout");
    assert!(semaphore.try_acquire().await.unwrap().is_none());
    context.wait_for_child_count("/s/leases", 2).await;

    peer.send_command("permit /s 30000 2");
    context.wait_for_child_count("/s/leases", 3).await;
    let waiter = spawn_acquire(&semaphore);
    drop(permit);
    assert_eq!(soon(peer.read_response()).await, "granted");
    context.wait_for_child_count("/s/leases", 3).await;
    assert!(waiter.is_waiting());
    soon(peer.run_command("release")).await;
    drop(waiter.wait_for_grant().await);
}

#[tokio::test]
async fn waiter_takes_permit_and_releases_mutex_in_one_write_despite_lost_response() {
    let context = TestContext::new().await;
    for fault in [None, Some(Fault::DropReply), Some(Fault::DropRequest)] {
        let (zk, proxy) = context.connect_via_proxy().await;
        let _first = context.zk.semaphore("/s", 2).unwrap().acquire().await.unwrap();
        let mutex_guard = context.zk.mutex("/s/locks").unwrap().lock().await.unwrap();
        let waiter = spawn_acquire(&zk.semaphore("/s", 2).unwrap());
        // Wait for the waiter's watches on its predecessor and on its own node.
        let mut watch_count = 0;
        eventually(async || {
            watch_count += take_requests(&proxy).iter().filter(|request| request.op == Op::GetData).count();
            watch_count == 2
        })
        .await;
        // This response arrives after those of the watch requests.
        zk.exists("/s").await.unwrap();
        let trap = fault.map(|fault| proxy.trap(fault, match_op(Op::Multi)));
        drop(mutex_guard);
        let permit = waiter.wait_for_grant().await;
        context.wait_for_child_count("/s/locks", 0).await;
        assert_eq!((permit.loss(), context.get_children("/s/leases").await.len()), (None, 2));
        match trap {
            Some(trap) => soon(trap.sprung()).await,
            None => {
                assert_eq!(
                    take_requests(&proxy)
                        .iter()
                        .filter(|request| [Op::Create, Op::Multi].contains(&request.op))
                        .count(),
                    1
                )
            }
        }
        permit.release().await.unwrap();
    }
}

#[tokio::test]
async fn acquire_many_does_not_deadlock() {
    let context = TestContext::new().await;
    let semaphores = [context.connect().await, context.connect().await].map(|zk| zk.semaphore("/s", 3).unwrap());
    let holder_count = AtomicUsize::new(0);
    let run_contender = async |number: usize| {
        for count in [2, 3, 1, 2] {
            let permits = semaphores[number % 2].acquire_many(count).await.unwrap();
            assert!(holder_count.fetch_add(permits.len(), Ordering::SeqCst) + count <= 3);
            permits[count - 1].transaction().await.unwrap();
            holder_count.fetch_sub(count, Ordering::SeqCst);
        }
    };
    soon(join_all((0..6).map(run_contender))).await;
    let _two = semaphores[0].acquire_many(2).await.unwrap();
    assert!(semaphores[1].try_acquire_many(2).await.unwrap().is_none());
    assert_matches!(semaphores[1].acquire_many_timeout(2, millis(50)).await, Err(Error::Timeout { .. }));
    assert_matches!(semaphores[1].acquire_many(4).await, Err(Error::InvalidArgument(_)));
    eventually(async || context.cluster.ephemeral_count().await.unwrap() == 2).await;
}
