//! A task as a guard: its loss, and its transaction.

use std::time::Duration;

use zk_recipes::{Error, StepResult};

use super::{list_item_nodes, put_numbers, take_and_ack};
use crate::support::*;

#[tokio::test]
async fn task_is_lost_before_its_successor_starts_after_a_timeout_or_a_partition() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_with_short_session().await;
    let successor_queue = context.zk.work_queue("/jobs").unwrap();
    for is_partition in [false, true] {
        let timeout = if is_partition { Duration::MAX } else { millis(300) };
        let queue = zk.work_queue("/jobs").unwrap().with_processing_timeout(timeout);
        queue.put("job").await.unwrap();
        let task = soon(queue.take()).await.unwrap();
        if is_partition {
            proxy.stall(Direction::Both);
        }
        let take_over = async {
            let successor = successor_queue.take().await.unwrap();
            assert!(task.is_lost());
            successor
        };
        let (outcome, successor) =
            soon(async { tokio::join!(task.run(std::future::pending::<()>()), take_over) }).await;
        assert_matches!(outcome, Err(Error::Lost { .. }));
        assert_matches!(task.transaction().create("/stale", "").await, Err(Error::Lost { .. }));
        assert_matches!(task.ack().await, Err(Error::Lost { .. }));
        assert_eq!(successor.attempt_count(), 2);
        successor.ack().await.unwrap();
    }
}

/// The stale consumer receives no responses, so only the server's conditions can stop it.
#[tokio::test]
async fn stale_task_cannot_touch_any_kind_of_successor() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let queue = zk.work_queue("/jobs").unwrap();
    let successor_queue = context.zk.work_queue("/jobs").unwrap();
    for successor_kind in ["ours", "ours, after the lock path was deleted", "Curator's"] {
        queue.put("job").await.unwrap();
        let stale = soon(queue.take()).await.unwrap();
        let item_path = stale.path().clone();
        let lock_path = format!("/jobs-locks/{}", item_path.name());
        // Creates a receipt, so that the acknowledgement is the next write.
        zk.transaction().check("/", None).exactly_once().await.unwrap();
        let trap = proxy.trap(Fault::StallRequest, match_op(Op::Multi));
        let ack = tokio::spawn(stale.ack());
        soon(trap.sprung()).await;

        let deleted_path = if successor_kind.contains("path") { "/jobs-locks" } else { &lock_path };
        context.zk.delete(deleted_path).with_children().await.unwrap();
        let mut successor = None;
        if successor_kind == "Curator's" {
            context.zk.create(&lock_path).ephemeral().await.unwrap();
        } else {
            successor = successor_queue.try_take().await.unwrap();
        }
        let lock = context.zk.exists(&lock_path).await.unwrap().unwrap();
        proxy.heal();
        assert_matches!(soon(ack).await.unwrap(), Err(Error::Lost { .. }));
        assert_eq!(zk.exists(&lock_path).await.unwrap(), Some(lock), "{successor_kind}");
        assert_eq!(queue.count().await.unwrap(), 1);
        if let Some(successor) = successor {
            successor.ack().await.unwrap();
        }
    }
}

#[tokio::test]
async fn unlocked_task_is_lost_and_its_drop_leaves_the_successor() {
    let context = TestContext::new().await;
    let queue = context.zk.work_queue("/jobs").unwrap();
    put_numbers(&queue, 0..2).await;
    let mut tasks = queue.take_many(9).await.unwrap();
    assert!(queue.unlock(tasks[0].path()).await.unwrap());
    let successor = soon(queue.take()).await.unwrap();
    soon(tasks[0].lost()).await;
    assert!(!tasks[1].is_lost());
    tasks.push(successor);
    assert_matches!(queue.ack_all(tasks).await, Err(Error::Lost { .. }));
    assert_eq!((queue.count().await.unwrap(), list_item_nodes(&context).await.len()), (0, 0));
}

#[tokio::test]
async fn transaction_commits_writes_and_puts_with_the_ack_exactly_once() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let queue = zk.work_queue("/jobs").unwrap().with_capacity(1);
    let next_queue = zk.namespace("other").unwrap().work_queue("/next").unwrap().with_capacity(2);
    context.zk.create("/result").await.unwrap();
    for (version, fault) in [(0, Fault::DropReply), (1, Fault::DropRequest)] {
        queue.put("job").await.unwrap();
        let task = soon(queue.take()).await.unwrap();
        assert_matches!(task.transaction().set("/result", "", 9).await, Err(Error::Transaction { step: 0, .. }));
        let trap = proxy.trap(fault, match_op(Op::Multi));
        let results = task.transaction().set("/result", "", None).put(&next_queue, "next").await.unwrap();
        assert_matches!(
            &results[..],
            [StepResult::Applied, StepResult::Applied] | [StepResult::Set(_), StepResult::Created(_)]
        );
        soon(trap.sprung()).await;
        assert_eq!(context.zk.get("/result").await.unwrap().stat.version, version + 1);
        assert_matches!(task.transaction().set("/result", "", None).await, Err(Error::Lost { .. }));
        task.ack().await.unwrap();
    }
    assert_eq!((queue.count().await.unwrap(), next_queue.count().await.unwrap()), (0, 2));

    queue.put("job").await.unwrap();
    let task = soon(queue.take()).await.unwrap();
    assert_matches!(task.transaction().put(&next_queue, "").await, Err(Error::QueueFull { .. }));
    let foreign_queue = context.zk.work_queue("/foreign").unwrap();
    assert_matches!(task.transaction().put(&foreign_queue, "").await, Err(Error::InvalidArgument(_)));
    task.transaction().put(&queue, "follow-up").await.unwrap();
    assert_eq!(take_and_ack(&queue).await, "follow-up");
}

#[tokio::test]
async fn transaction_of_an_unlocked_task_is_lost_even_if_its_own_step_fails() {
    let context = TestContext::new().await;
    let queue = context.zk.work_queue("/jobs").unwrap();
    queue.put("job").await.unwrap();
    let stale = queue.take().await.unwrap();
    queue.unlock(stale.path()).await.unwrap();
    assert_matches!(stale.transaction().create("/jobs", "").await, Err(Error::Lost { .. }));
}

#[tokio::test]
async fn task_and_attempts_of_a_deleted_queue_do_not_affect_a_new_item_with_the_same_name() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let queue = zk.work_queue("/jobs").unwrap().with_dead_letter_queue("/dead", 2).unwrap();
    put_numbers(&queue, 0..2).await;
    let stale = queue.try_take().await.unwrap().unwrap();
    queue.try_take().await.unwrap().unwrap().retry_after(Duration::ZERO).await.unwrap();
    let wait_for_item_watch = async || {
        let is_watch = |request: &Request| request.op == Op::Exists && request.path == "/jobs/queue-0000000000";
        eventually(async || take_requests(&proxy).iter().any(is_watch)).await;
        zk.sync("/").await.unwrap();
    };
    wait_for_item_watch().await;
    context.zk.delete("/jobs").with_children().await.unwrap();
    put_numbers(&context.zk.work_queue("/jobs").unwrap(), 2..4).await;
    wait_for_item_watch().await;
    stale.ack().await.unwrap();

    let mut deliveries = Vec::new();
    for _ in 0..2 {
        let task = soon(queue.take()).await.unwrap();
        deliveries.push((task.data()[0], task.attempt_count()));
        task.ack().await.unwrap();
    }
    deliveries.sort_unstable();
    assert_eq!(deliveries, [(b'2', 1), (b'3', 1)]);
}
