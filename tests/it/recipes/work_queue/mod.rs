//! The work queue.

mod consumers;
mod failures;
mod guards;
mod runner;

use std::time::{Duration, SystemTime};

use futures::future::join_all;
use zk_recipes::{Error, ItemState, WorkQueue};

use crate::interop::locks::start_curator;
use crate::support::*;

async fn take_and_ack(queue: &WorkQueue) -> String {
    let task = soon(queue.take()).await.unwrap();
    let text = String::from_utf8(task.data().into()).unwrap();
    task.ack().await.unwrap();
    text
}

async fn put_numbers(queue: &WorkQueue, numbers: impl IntoIterator<Item = usize>) {
    let puts = numbers.into_iter().map(|number| queue.put(number.to_string()).into_future());
    soon(futures::future::try_join_all(puts)).await.unwrap();
}

/// Returns the names of the locks and the attempt records under `/jobs-locks`.
async fn list_item_nodes(context: &TestContext) -> Vec<String> {
    let mut names = context.get_children("/jobs-locks").await;
    names.retain(|name| name.contains("queue-"));
    names
}

#[tokio::test]
async fn due_items_are_ordered_by_due_time_and_ids_are_no_due_times() {
    let context = TestContext::new().await;
    let queue = context.zk.work_queue("/jobs").unwrap();
    let past = SystemTime::now() - Duration::from_secs(10);
    for seconds in [3, 1, 2] {
        queue.put(seconds.to_string()).not_before(past + Duration::from_secs(seconds)).await.unwrap();
    }
    for expected in ["1", "2", "3"] {
        assert_eq!(take_and_ack(&queue).await, expected);
    }
    let item = [0, 1, 0, 1, 1, 0, 0, 0, 2, b'i', b'd', 2];
    context.zk.create("/jobs/queue-|90270108001|").data(item).sequential().await.unwrap();
    assert_eq!(take_and_ack(&queue).await, "id");
}

#[tokio::test]
async fn stats_peek_and_remove_cover_every_state() {
    let context = TestContext::new().await;
    let queue = context.zk.work_queue("/jobs").unwrap();
    assert_eq!((queue.stats().await.unwrap(), queue.peek(9).await.unwrap()), Default::default());
    put_numbers(&queue, 0..4).await;
    let taken = queue.take().await.unwrap();
    queue.take().await.unwrap().retry_after(Duration::from_hours(1)).await.unwrap();

    let stats = queue.stats().await.unwrap();
    assert_eq!((stats.ready_count, stats.delayed_count, stats.taken_count, stats.retrying_count), (2, 1, 1, 1));
    assert!(stats.oldest_ready_age.is_some());
    let items = queue.peek(9).await.unwrap();
    let summaries: Vec<_> = items.iter().map(|item| (item.data[0], item.state, item.attempt_count)).collect();
    let [ready, delayed] = [ItemState::Ready, ItemState::Delayed];
    assert_eq!(summaries, [(b'2', ready, 0), (b'3', ready, 0), (b'1', delayed, 1), (b'0', ItemState::Taken, 1)]);
    assert_eq!(items[3].consumer, Some(zk_recipes::host_and_pid()));

    assert_matches!(queue.remove("/other/queue-0000000000").await, Err(Error::InvalidArgument(_)));
    for item in &items {
        assert!(queue.remove(&item.path).await.unwrap());
        assert!(!queue.remove(item.path.name()).await.unwrap());
    }
    taken.ack().await.unwrap();
    assert_eq!(list_item_nodes(&context).await, [""; 0]);
    drop(queue);
    context.wait_for_child_count("/jobs-locks", 0).await;
}

#[tokio::test]
async fn waiting_puts_proceed_as_items_are_consumed() {
    let context = TestContext::new().await;
    let queue = context.zk.work_queue("/jobs").unwrap().with_capacity(2);
    let puts = join_all((0..6).map(|_| queue.put("job").wait_for_capacity().into_future()));
    let consume = async {
        for _ in 0..6 {
            let task = queue.take().await.unwrap();
            assert!(queue.count().await.unwrap() <= 2);
            task.ack().await.unwrap();
        }
    };
    assert!(soon(async { tokio::join!(puts, consume) }).await.0.iter().all(Result::is_ok));
}

#[tokio::test]
async fn lost_response_to_a_batch_of_puts_causes_no_listing() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let queue = zk.work_queue("/jobs").unwrap();
    queue.put("first").await.unwrap();
    let trap = proxy.trap(Fault::DropReply, match_op(Op::Multi));
    let puts = (0..100).map(|priority| queue.put("job").priority(priority).into_future());
    assert!(soon(join_all(puts)).await.iter().all(Result::is_ok));
    soon(trap.sprung()).await;
    assert!(take_requests(&proxy).iter().all(|request| request.op != Op::Children));
    assert_eq!(queue.count().await.unwrap(), 101);
}

#[tokio::test]
async fn messages_are_ordered_by_priority_then_arrival_and_respect_delay() {
    let context = TestContext::new().await;
    let queue = context.zk.work_queue("/app/jobs").unwrap();
    let due = SystemTime::now() + millis(300);
    queue.put("never").not_before(due + Duration::from_hours(1)).priority(-9).await.unwrap();
    context.zk.create("/app/jobs/queue-0").data("not Curator's format").await.unwrap();
    queue.put("last").priority(1).await.unwrap();
    queue.put("second").await.unwrap();
    queue.put("").priority(0).await.unwrap();
    queue.put("first").priority(i32::MIN).await.unwrap();
    for expected in ["first", "second", "", "last"] {
        assert_eq!(take_and_ack(&queue).await, expected);
    }
    queue.put("later").not_before(due).await.unwrap();
    assert_eq!((take_and_ack(&queue).await.as_str(), SystemTime::now() >= due), ("later", true));
    assert_eq!(queue.count().await.unwrap(), 2);
    assert_matches!(queue.put("").not_before(due + Duration::from_secs(1 << 40)).await, Err(Error::InvalidArgument(_)));
}

#[tokio::test]
async fn task_is_redelivered_after_drop_or_session_expiry() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let queue = zk.work_queue("/jobs").unwrap().with_backoff(millis(1), millis(1));
    let other_queue = context.zk.work_queue("/jobs").unwrap().with_backoff(millis(1), millis(1));
    queue.put("job").await.unwrap();
    let mut completed_take_count = 0;
    for step in 0..20 {
        let outcome = tokio::time::timeout(Duration::from_micros(200 * step), queue.take()).await;
        completed_take_count += u32::from(outcome.is_ok());
    }
    let first = soon(queue.take()).await.unwrap();
    let waiter = tokio::spawn(async move { other_queue.take().await });
    proxy.expire_sessions().await.unwrap();
    let second = soon(waiter).await.unwrap().unwrap();
    assert_eq!(first.path(), second.path());
    assert_matches!(soon(first.ack()).await, Err(Error::Lost { .. }));
    assert_eq!(list_item_nodes(&context).await.len(), 2, "the successor's lock and record must remain");
    assert_eq!(second.attempt_count(), completed_take_count + 2, "a cancelled take is no attempt");
    drop(second);
    assert_eq!(take_and_ack(&queue).await, "job");
    drop(queue);
    context.wait_for_child_count("/jobs-locks", 0).await;
}

#[tokio::test]
async fn lost_response_neither_duplicates_nor_loses_message() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let queue = zk.work_queue("/jobs").unwrap();
    queue.put("creates the parent").await.unwrap();
    take_and_ack(&queue).await;
    for fault in [Fault::DropReply, Fault::DropRequest] {
        let mut traps = vec![proxy.trap(fault, match_op(Op::Multi))];
        queue.put("job").await.unwrap();
        traps.push(proxy.trap(fault, match_op(Op::Multi)));
        let task = soon(queue.take()).await.unwrap();
        traps.push(proxy.trap(fault, match_op(Op::Multi)));
        drop(task);
        let task = soon(queue.take()).await.unwrap();
        traps.push(proxy.trap(fault, match_op(Op::Multi)));
        task.ack().await.unwrap();
        soon(join_all(traps.into_iter().map(|trap| trap.sprung()))).await;
        assert_eq!((queue.count().await.unwrap(), list_item_nodes(&context).await.len()), (0, 0));
    }
}

#[tokio::test]
async fn full_queue_rejects_puts_until_items_are_consumed() {
    let context = TestContext::new().await;
    let queue = context.zk.work_queue("/jobs").unwrap().with_capacity(150);
    let outcomes = soon(join_all((0..200).map(|index| queue.put(index.to_string()).into_future()))).await;
    assert_eq!(outcomes.iter().filter(|outcome| matches!(outcome, Err(Error::QueueFull { .. }))).count(), 50);
    assert_eq!(queue.count().await.unwrap(), 150);
    assert_eq!([take_and_ack(&queue).await, take_and_ack(&queue).await], ["0", "1"]);
    let (small, huge) = tokio::join!(queue.put("job").into_future(), queue.put(vec![0; 1 << 20]).into_future());
    assert_matches!((small, huge), (Ok(()), Err(Error::TooLarge { .. })));
}

#[tokio::test]
async fn work_queue_shares_items_and_locks_with_curator() {
    let context = TestContext::new().await;
    let mut peer = start_curator(&context);
    let queue = context.zk.work_queue("/jobs").unwrap().with_lock_path("/taken").unwrap();
    for command in
        ["put /jobs plain", "put /jobs a,b", "put-priority /jobs urgent -3", "put-delayed /jobs never 4000000000000"]
    {
        assert_eq!(soon(peer.run_command(command)).await, "put");
    }
    for expected in ["urgent", "plain", "a", "b"] {
        assert_eq!(take_and_ack(&queue).await, expected);
    }
    assert_eq!(queue.count().await.unwrap(), 1);

    let queue = context.zk.work_queue("/shared").unwrap().with_lock_path("/taken").unwrap();
    queue.put("ours").await.unwrap();
    let task = queue.take().await.unwrap();
    queue.put("theirs").await.unwrap();
    assert_eq!(soon(peer.run_command("consume /shared /taken")).await, "theirs");
    task.ack().await.unwrap();
}

#[tokio::test]
async fn curator_consumes_a_dropped_task_whose_record_is_then_deleted() {
    let context = TestContext::new().await;
    let mut peer = start_curator(&context);
    let queue = context.zk.work_queue("/jobs").unwrap();
    queue.put("dropped").await.unwrap();
    let task = queue.take().await.unwrap();
    queue.put("first").await.unwrap();
    assert_eq!(soon(peer.run_command("consume /jobs /jobs-locks")).await, "first");
    eventually(async || queue.count().await.unwrap() == 1).await;
    drop(task);
    assert_eq!(soon(peer.run_command("consume-next")).await, "dropped");
    eventually(async || list_item_nodes(&context).await.is_empty()).await;
}

#[tokio::test]
async fn unpolled_calls_do_not_block_other_calls() {
    let context = TestContext::new().await;
    let queue = context.zk.work_queue("/jobs").unwrap();
    let counter = context.zk.atomic_i64("/count").unwrap();
    let mut idle_take = Box::pin(queue.take());
    assert!(futures::poll!(&mut idle_take).is_pending());
    let mut idle_puts: Vec<_> = (0..300).map(|_| queue.put("job").into_future()).collect();
    let mut idle_writes: Vec<_> =
        (0..300).map(|_| context.zk.transaction().check("/", None).exactly_once().into_future()).collect();
    for (put, write) in idle_puts.iter_mut().zip(&mut idle_writes) {
        assert!(futures::poll!(put).is_pending() && futures::poll!(write).is_pending());
    }
    soon(queue.put("job")).await.unwrap();
    assert_eq!((take_and_ack(&queue).await.as_str(), soon(counter.add(1)).await.unwrap()), ("job", 1));
}

#[tokio::test]
async fn concurrent_puts_respect_packet_limit_and_retry_policy() {
    let context = TestContext::new().await;
    let call_count = std::sync::Arc::new(std::sync::atomic::AtomicUsize::new(0));
    let counter = call_count.clone();
    let never_retry = move |_: zk_recipes::Attempts| {
        counter.fetch_add(1, std::sync::atomic::Ordering::SeqCst);
        None
    };
    let (zk, proxy) =
        context.connect_via_proxy_with(|builder| builder.packet_limit(10_000).retry_policy(never_retry)).await;
    let queue = zk.work_queue("/jobs").unwrap();
    let put_many = || join_all((0..1_000).map(|_| queue.put([0; 1_000]).into_future()));
    assert!(soon(put_many()).await.iter().all(Result::is_ok));
    disconnect(&zk, &proxy).await;
    // Unconstrained, so that all puts are queued before the first batch is sent.
    let outcomes = soon(tokio::task::unconstrained(put_many())).await;
    assert!(outcomes.iter().all(|outcome| matches!(outcome, Err(Error::ConnectionLoss { .. }))));
    assert_eq!(call_count.load(std::sync::atomic::Ordering::SeqCst), 1);
}

#[tokio::test]
async fn later_puts_do_not_starve_a_due_message_of_try_take() {
    let context = TestContext::new().await;
    let queue = context.zk.work_queue("/jobs").unwrap();
    queue.put("earlier").await.unwrap();
    queue.put("due").not_before(SystemTime::now() - Duration::from_secs(5)).await.unwrap();
    queue.put("later").await.unwrap();
    for expected in ["earlier", "due", "later"] {
        let task = queue.try_take().await.unwrap().unwrap();
        assert_eq!(task.data(), expected.as_bytes());
        task.ack().await.unwrap();
    }
}
