//! Many consumers: order, cost, and the loss of the dispatcher.

use std::cell::RefCell;
use std::time::{Duration, SystemTime};

use futures::future::{join_all, try_join_all};
use proptest::prelude::*;
use proptest::test_runner::TestRunner;
use zk_recipes::{Acl, AuthId, Framework, Permission, WorkQueue};

use super::{put_numbers, take_and_ack};
use crate::support::*;

/// A message's priority and, if it is delayed, how many seconds ago it became due.
type Options = (i32, Option<u64>);

/// Consumes `queues` concurrently, `batch_size` at a time, until `item_count` messages are acknowledged. Returns them
/// in the order of their delivery.
async fn drain_queues(queues: &[WorkQueue], batch_size: usize, item_count: usize) -> Vec<usize> {
    let delivered = RefCell::new(Vec::new());
    let acked_count = tokio::sync::watch::Sender::new(0);
    let consume = async |queue: &WorkQueue| {
        loop {
            let tasks = queue.take_many(batch_size).await.unwrap();
            let count = tasks.len();
            let numbers = tasks.iter().map(|task| str::from_utf8(task.data()).unwrap().parse::<usize>().unwrap());
            delivered.borrow_mut().extend(numbers);
            queue.ack_all(tasks).await.unwrap();
            acked_count.send_modify(|total| *total += count);
        }
    };
    let mut progress = acked_count.subscribe();
    let wait_until_drained = async {
        while *progress.borrow_and_update() < item_count {
            soon(progress.changed()).await.unwrap();
        }
    };
    tokio::select! {
        _ = join_all(queues.iter().map(consume)) => unreachable!(),
        () = wait_until_drained => delivered.take(),
    }
}

fn open_queues<'a>(sessions: impl IntoIterator<Item = &'a Framework>, path: &str) -> Vec<WorkQueue> {
    sessions.into_iter().map(|zk| zk.work_queue(path).unwrap()).collect()
}

async fn check_order(sessions: &[Framework], messages: &[Options], batch_size: usize) {
    let path = format!("/{}", fastrand::u64(..));
    let queues = open_queues(sessions, path.as_str());
    let now = SystemTime::now();
    let puts = messages.iter().enumerate().map(|(number, (priority, age))| {
        let put = queues[0].put(number.to_string()).priority(*priority);
        age.iter().fold(put, |put, age| put.not_before(now - Duration::from_secs(*age))).into_future()
    });
    // Unconstrained, so that the puts are queued in order.
    tokio::task::unconstrained(join_all(puts)).await.into_iter().for_each(Result::unwrap);
    let delivered = drain_queues(&queues, batch_size, messages.len()).await;

    let get_key = |number: usize| (messages[number].0, messages[number].1.map(std::cmp::Reverse), number);
    let max_concurrent_count = (sessions.len() - 1) * batch_size;
    assert_eq!(delivered.len(), messages.len());
    for (index, number) in delivered.iter().enumerate() {
        let passed_count = delivered[index..].iter().filter(|later| get_key(**later) < get_key(*number)).count();
        assert!(passed_count <= max_concurrent_count, "message {number} passed {passed_count}: {delivered:?}");
    }
}

#[test]
fn message_passes_only_those_on_offer_to_concurrent_takes() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let context = runtime.block_on(TestContext::new());
    let sessions = runtime.block_on(join_all((0..12).map(|_| context.connect())));
    let messages = prop::collection::vec((-1..2, prop::option::weighted(0.3, 1..5u64)), 1..120);
    let config = ProptestConfig { cases: 10, max_shrink_iters: 16, failure_persistence: None, ..Default::default() };
    let cases = (1..=sessions.len(), messages, 1..4usize);
    let outcome = TestRunner::new(config).run(&cases, |(session_count, messages, batch_size)| {
        runtime.block_on(check_order(&sessions[..session_count], &messages, batch_size));
        Ok(())
    });
    assert_eq!(outcome.map_err(|error| error.to_string()), Ok(()));
}

#[tokio::test]
async fn forty_sessions_drain_a_queue_beside_delayed_items_with_few_requests_and_no_duplicates() {
    const ITEM_COUNT: usize = 2_000;
    let context = TestContext::new().await;
    let producer = context.zk.work_queue("/jobs").unwrap();
    let next_year = SystemTime::now() + Duration::from_hours(24 * 365);
    try_join_all((0..2_000).map(|_| producer.put("").not_before(next_year).into_future())).await.unwrap();
    put_numbers(&producer, 0..ITEM_COUNT).await;
    let proxy = context.cluster.proxy().unwrap();
    let sessions = try_join_all((0..40).map(|_| Framework::builder(proxy.connect_string()).connect())).await.unwrap();

    let mut delivered = drain_queues(&open_queues(&sessions, "/jobs"), 25, ITEM_COUNT).await;
    delivered.sort_unstable();
    assert!(delivered.into_iter().eq(0..ITEM_COUNT));
    let requests = take_requests(&proxy);
    let listing_count = requests.iter().filter(|request| request.op == Op::Children && request.path == "/jobs").count();
    let write_count = requests.iter().filter(|request| request.op == Op::Multi).count();
    assert!(listing_count < 10 && write_count < ITEM_COUNT / 2, "{listing_count} listings, {write_count} writes");
}

#[tokio::test]
async fn item_is_read_once_and_costs_a_constant_number_of_writes_among_forty_idle_sessions() {
    const ITEM_COUNT: usize = 20;
    let context = TestContext::new().await;
    let producer = context.zk.work_queue("/jobs").unwrap();
    let proxy = context.cluster.proxy().unwrap();
    let sessions = try_join_all((0..40).map(|_| Framework::builder(proxy.connect_string()).connect())).await.unwrap();
    let queues = open_queues(&sessions, "/jobs");
    let produce = async {
        // The dispatcher's node, and the request of each other session.
        context.wait_for_child_count("/jobs-locks", 40).await;
        take_requests(&proxy);
        for number in 0..ITEM_COUNT {
            put_numbers(&producer, [number]).await;
            eventually(async || producer.count().await.unwrap() == 0).await;
        }
    };
    tokio::join!(drain_queues(&queues, 1, ITEM_COUNT), produce);
    let requests = take_requests(&proxy);
    let is_item_read = |request: &&Request| request.op == Op::MultiRead && request.path.starts_with("/jobs/queue-");
    assert_eq!(requests.iter().filter(is_item_read).count(), ITEM_COUNT);
    assert!(requests.iter().filter(|request| request.op == Op::Multi).count() <= 4 * ITEM_COUNT);
}

#[tokio::test]
async fn consumers_continue_when_the_dispatcher_exits_or_is_partitioned_within_its_session() {
    let context = TestContext::new().await;
    let queue = context.zk.work_queue("/jobs").unwrap();
    let long_session = |builder: zk_recipes::FrameworkBuilder| builder.session_timeout(Duration::from_mins(5));
    let (first_zk, proxy) = context.connect_via_proxy_with(long_session).await;
    let second_zk = context.connect().await;
    let [first, second] = [&first_zk, &second_zk].map(|zk| zk.work_queue("/jobs").unwrap());
    put_numbers(&queue, 0..4).await;
    assert_eq!([take_and_ack(&first).await, take_and_ack(&second).await], ["0", "1"]);
    proxy.stall(Direction::Both);
    assert_eq!(take_and_ack(&second).await, "2");

    let get_dispatcher = async || context.zk.exists("/jobs-locks/dispatcher").await.unwrap().unwrap().ephemeral_owner;
    assert_eq!(Some(get_dispatcher().await), second_zk.session_id());
    proxy.heal();
    assert_eq!(take_and_ack(&first).await, "3");
    drop((first, second));
    put_numbers(&queue, [4]).await;
    assert_eq!(take_and_ack(&queue).await, "4");
}

#[tokio::test]
async fn consumers_work_on_a_server_without_persistent_watches() {
    let manager = "-Dzookeeper.watchManagerName=org.apache.zookeeper.server.watch.WatchManagerOptimized";
    let context = TestContext::with_cluster(Cluster::builder().jvm_option(manager).start().await.unwrap()).await;
    let other_zk = context.connect().await;
    let queues = open_queues([&context.zk, &other_zk], "/jobs");
    for (number, queue) in queues.iter().cycle().take(4).enumerate() {
        let (message, ()) = tokio::join!(take_and_ack(queue), put_numbers(&queues[0], [number]));
        assert_eq!(message, number.to_string());
    }
}

#[tokio::test]
async fn dispatcher_without_a_watch_connection_uses_the_main_one() {
    let context =
        TestContext::with_cluster(Cluster::builder().setting("maxClientCnxns", 2).start().await.unwrap()).await;
    let other_zk = context.connect().await;
    let queues = open_queues([&context.zk, &other_zk], "/jobs");
    put_numbers(&queues[0], 0..2).await;
    assert_eq!([take_and_ack(&queues[0]).await, take_and_ack(&queues[1]).await], ["0", "1"]);
}

#[tokio::test]
async fn short_takes_replace_a_stalled_dispatcher() {
    let context = TestContext::new().await;
    let queue = context.zk.work_queue("/jobs").unwrap();
    queue.put("job").await.unwrap();
    context.zk.create("/jobs-locks/dispatcher").with_parents().await.unwrap();
    let take_once = async || {
        let outcome = queue.take_timeout(millis(300)).await;
        // The cancelled request is deleted, so the next take starts a new one.
        let has_request =
            async || context.get_children("/jobs-locks").await.iter().any(|name| name.contains("request"));
        eventually(async || !has_request().await).await;
        outcome.is_ok()
    };
    eventually(take_once).await;
}

#[tokio::test]
async fn consumers_with_different_identities_and_minimal_rights_share_a_message_and_its_attempts() {
    let context = TestContext::new().await;
    let permission = Permission::CREATE | Permission::READ | Permission::DELETE;
    for path in ["/jobs", "/jobs-locks"] {
        context.zk.create(path).acl([Acl::new(permission, AuthId::anyone())]).await.unwrap();
    }
    let connect = |user| Framework::builder(context.cluster.connect_string()).digest_auth(user, "password").connect();
    let sessions = try_join_all(["first", "second"].map(connect)).await.unwrap();
    let queues = open_queues(&sessions, "/jobs");
    put_numbers(&context.zk.work_queue("/jobs").unwrap(), [0]).await;
    for (attempt_count, queue) in (1..=4).zip(queues.iter().cycle()) {
        let task = soon(queue.take()).await.unwrap();
        assert_eq!(task.attempt_count(), attempt_count);
        task.retry_after(Duration::ZERO).await.unwrap();
    }
    assert_eq!(take_and_ack(&queues[1]).await, "0");
    drop(queues);
    context.wait_for_child_count("/jobs-locks", 0).await;
}
