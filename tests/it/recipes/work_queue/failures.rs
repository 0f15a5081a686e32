//! Attempts, backoff and dead letters.

use std::time::{Duration, SystemTime};

use zk_recipes::{Acl, AuthId, Error, ItemState, Permission};

use super::{list_item_nodes, put_numbers, take_and_ack};
use crate::support::*;

const HOUR: Duration = Duration::from_hours(1);

#[tokio::test]
async fn failed_unreadable_and_malformed_items_back_off_and_block_no_other() {
    let context = TestContext::new().await;
    let queue = context.zk.work_queue("/jobs").unwrap().with_backoff(HOUR, 2 * HOUR);
    put_numbers(&queue, 0..3).await;
    context.zk.create("/jobs/queue-").data("malformed").sequential().await.unwrap();
    let admin_only = [Acl::new(Permission::ADMIN, AuthId::anyone())];
    context.zk.create("/jobs/queue-").acl(admin_only).sequential().await.unwrap();
    let failed_at = SystemTime::now();
    drop(soon(queue.take_many(3)).await.unwrap());
    for number in 3..20 {
        put_numbers(&queue, [number]).await;
        assert_eq!(take_and_ack(&queue).await, number.to_string());
    }
    eventually(async || queue.stats().await.unwrap().delayed_count == 5).await;
    for item in queue.peek(9).await.unwrap() {
        assert_eq!((item.state, item.attempt_count), (ItemState::Delayed, 1));
        assert!(item.not_before >= Some(failed_at + HOUR));
    }
}

#[tokio::test]
async fn attempts_count_from_one_and_the_last_failure_moves_the_message_even_if_both_queues_are_full() {
    let context = TestContext::new().await;
    let queue = context.zk.work_queue("/jobs").unwrap().with_capacity(1).with_backoff(millis(1), millis(1));
    assert_matches!(queue.clone().with_dead_letter_queue("/jobs", 3), Err(Error::InvalidArgument(_)));
    assert_matches!(queue.clone().with_dead_letter_queue("/dead", 0), Err(Error::InvalidArgument(_)));
    let queue = queue.with_dead_letter_queue("/other/dead", 3).unwrap();
    let dead_letters = context.zk.work_queue("/other/dead").unwrap().with_capacity(0);
    queue.put("job").priority(7).await.unwrap();

    let first = soon(queue.take()).await.unwrap();
    let path = first.path().clone();
    assert_eq!(first.attempt_count(), 1);
    let retry_time = SystemTime::now() + millis(400);
    first.retry_after(millis(400)).await.unwrap();
    for attempt_count in [2, 3] {
        let task = soon(queue.take()).await.unwrap();
        assert_eq!((task.attempt_count(), task.path()), (attempt_count, &path));
        assert!(SystemTime::now() >= retry_time);
    }
    let dead = soon(dead_letters.take()).await.unwrap();
    assert_eq!((dead.data(), dead.priority(), dead.attempt_count()), (&b"job"[..], Some(7), 1));
    assert_eq!((queue.count().await.unwrap(), list_item_nodes(&context).await.len()), (0, 0));
}

#[tokio::test]
async fn attempts_that_end_their_session_count_toward_the_dead_letter_queue() {
    let context = TestContext::new().await;
    let open_queue =
        |zk: &zk_recipes::Framework| zk.work_queue("/jobs").unwrap().with_dead_letter_queue("/dead", 2).unwrap();
    let queue = open_queue(&context.zk);
    queue.put("fatal").await.unwrap();
    for attempt_count in [1, 2] {
        let zk = context.connect().await;
        let task = soon(open_queue(&zk).take()).await.unwrap();
        assert_eq!(task.attempt_count(), attempt_count);
        zk.close().await.unwrap();
        soon(task.lost()).await;
    }
    queue.put("next").await.unwrap();
    assert_eq!(take_and_ack(&queue).await, "next");
    assert_eq!(take_and_ack(&context.zk.work_queue("/dead").unwrap()).await, "fatal");
}

#[tokio::test]
async fn message_stays_queued_if_the_dead_letter_queue_denies_it() {
    let context = TestContext::new().await;
    context.zk.create("/dead").acl([Acl::new(Permission::READ, AuthId::anyone())]).await.unwrap();
    let queue = context.zk.work_queue("/jobs").unwrap().with_backoff(HOUR, HOUR);
    let queue = queue.with_dead_letter_queue("/dead", 1).unwrap();
    queue.put("job").await.unwrap();
    assert_matches!(queue.take().await.unwrap().retry_after(HOUR).await, Err(Error::NoAuth { .. }));
    eventually(async || queue.stats().await.unwrap().delayed_count == 1).await;
}

#[tokio::test]
async fn deleting_the_record_ends_the_backoff() {
    let context = TestContext::new().await;
    let queue = context.zk.work_queue("/jobs").unwrap();
    queue.put("job").await.unwrap();
    queue.take().await.unwrap().retry_after(Duration::from_hours(1)).await.unwrap();
    assert_matches!(queue.take_timeout(millis(500)).await, Err(zk_recipes::Error::Timeout { .. }));
    context.zk.delete("/jobs-locks/attempts-queue-0000000000").await.unwrap();
    assert_eq!(soon(queue.take()).await.unwrap().attempt_count(), 1);
}
