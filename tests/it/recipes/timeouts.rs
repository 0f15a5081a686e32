//! The `try_` and `_timeout` forms, and the lists of participants.

use std::time::Duration;

use zk_recipes::Error;

use crate::support::*;

#[tokio::test]
async fn try_campaign_leads_only_without_other_candidates() {
    let context = TestContext::new().await;
    let election = context.zk.election("/election").unwrap();
    let leadership = election.try_campaign("a").await.unwrap().unwrap();
    let other = context.connect().await.election("/election").unwrap();
    assert!(other.try_campaign("b").await.unwrap().is_none());
    context.wait_for_child_count("/election", 1).await;
    let participants = other.participants().await.unwrap();
    assert_matches!(&participants[..], [leader] if leader.holds && leader.node == leadership.node().name());
}

#[tokio::test]
async fn semaphore_participants_distinguish_holders_from_the_waiter() {
    let context = TestContext::new().await;
    let semaphore = context.zk.semaphore("/permits", 2).unwrap();
    let _permits = semaphore.acquire_many(2).await.unwrap();
    let other = context.connect().await.semaphore("/permits", 2).unwrap();
    let _waiter = Waiter(tokio::spawn(async move { other.acquire().await }));
    context.wait_for_child_count("/permits/leases", 3).await;
    let participants = semaphore.participants().await.unwrap();
    assert_eq!(Vec::from_iter(participants.iter().map(|lease| lease.holds)), [true, true, false]);
}

#[tokio::test]
async fn barrier_wait_times_out_only_while_the_barrier_is_set() {
    let context = TestContext::new().await;
    let barrier = context.zk.barrier("/barrier").unwrap();
    barrier.set().await.unwrap();
    for timeout in [Duration::ZERO, millis(50)] {
        assert_matches!(barrier.wait_timeout(timeout).await, Err(Error::Timeout { .. }));
    }
    barrier.remove().await.unwrap();
    for timeout in [Duration::ZERO, Duration::MAX] {
        soon(barrier.wait_timeout(timeout)).await.unwrap();
    }
}

#[tokio::test]
async fn double_barrier_timeouts_remove_the_member() {
    let context = TestContext::new().await;
    let barrier = context.zk.double_barrier("/round", 2).unwrap();
    assert_matches!(barrier.enter_timeout(millis(200)).await, Err(Error::Timeout { .. }));
    context.wait_for_child_count("/round", 0).await;

    let enter = || barrier.enter_timeout(Duration::MAX);
    let (first, second) = soon(futures::future::try_join(enter(), enter())).await.unwrap();
    assert_matches!(first.leave_timeout(millis(200)).await, Err(Error::Timeout { .. }));
    soon(second.leave_timeout(Duration::MAX)).await.unwrap();
    context.wait_for_child_count("/round", 0).await;
}

#[tokio::test]
async fn try_take_and_take_timeout_return_only_unlocked_items() {
    let context = TestContext::new().await;
    let queue = context.zk.work_queue("/jobs").unwrap();
    assert!(queue.try_take().await.unwrap().is_none());
    queue.put("job").await.unwrap();
    let task = queue.try_take().await.unwrap().unwrap();
    assert_eq!(task.data(), b"job");
    for timeout in [Duration::ZERO, millis(50)] {
        assert_matches!(queue.take_timeout(timeout).await, Err(Error::Timeout { .. }));
    }
    drop(task);
    soon(queue.take_timeout(Duration::MAX)).await.unwrap().ack().await.unwrap();
    assert_eq!(queue.count().await.unwrap(), 0);
}
