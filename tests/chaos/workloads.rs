//! The workers' counter, work queue and double barrier workloads, and the check of their invariants.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use tokio::time::{sleep, timeout};
use zk_recipes::{Error, Framework, Task};

use crate::history::{WorkloadEvent, now_nanos};

const COUNTER_PATH: &str = "/sum";
const QUEUE_PATH: &str = "/jobs";
const ROUND_DURATION: Duration = Duration::from_millis(400);
const BARRIER_MEMBERS: usize = 3;

pub async fn run(zk: Framework, report: fn(WorkloadEvent)) {
    tokio::join!(
        run_adder(&zk, report),
        run_adder(&zk, report),
        run_producer(&zk, report),
        run_consumer(&zk, report),
        run_barrier_rounds(&zk, report)
    );
}

pub async fn sleep_randomly() {
    sleep(Duration::from_millis(fastrand::u64(..100))).await;
}

/// Awaits `write`. Returns `None` if its outcome is unknown, which is allowed only if the session has ended.
pub async fn await_write<T>(zk: &Framework, write: impl IntoFuture<Output = Result<T, Error>>) -> Option<T> {
    let session = zk.session_id();
    match write.await {
        Err(Error::OutcomeUnknown { .. }) if session.is_none() || zk.session_id() != session => None,
        outcome => Some(outcome.unwrap()),
    }
}

async fn run_adder(zk: &Framework, report: fn(WorkloadEvent)) {
    let counter = zk.atomic_i64(COUNTER_PATH).unwrap();
    loop {
        report(WorkloadEvent::Adding);
        if let Some(sum) = await_write(zk, counter.add(1)).await {
            report(WorkloadEvent::Added(sum));
        }
        sleep_randomly().await;
    }
}

async fn run_producer(zk: &Framework, report: fn(WorkloadEvent)) {
    let queue = zk.work_queue(QUEUE_PATH).unwrap();
    loop {
        let job = fastrand::u64(..);
        if await_write(zk, queue.put(job.to_be_bytes())).await.is_some() {
            report(WorkloadEvent::Put { job });
        }
        sleep_randomly().await;
        sleep_randomly().await;
    }
}

fn parse_task(task: &Task, requested_at: u64) -> (u64, WorkloadEvent) {
    let job = u64::from_be_bytes(task.data().try_into().unwrap());
    let item = task.path().name()["queue-".len()..].parse().unwrap();
    (job, WorkloadEvent::Taken { job, item, requested_at })
}

/// Some takes are cancelled, and some tasks dropped.
async fn run_consumer(zk: &Framework, report: fn(WorkloadEvent)) {
    let queue = zk.work_queue(QUEUE_PATH).unwrap().with_backoff(Duration::from_millis(10), Duration::from_secs(1));
    loop {
        let take_timeout =
            if fastrand::u8(..5) == 0 { Duration::from_millis(fastrand::u64(..10)) } else { Duration::MAX };
        let requested_at = now_nanos();
        let Ok(task) = timeout(take_timeout, queue.take()).await.map(Result::unwrap) else { continue };
        if fastrand::u8(..5) > 0 {
            let (job, event) = parse_task(&task, requested_at);
            report(event);
            let ack = async {
                match task.ack().await {
                    Err(Error::Lost { .. }) => Ok(false),
                    result => result.map(|()| true),
                }
            };
            if await_write(zk, ack).await == Some(true) {
                report(WorkloadEvent::Acked { job, at: now_nanos() });
            }
        }
    }
}

async fn run_barrier_rounds(zk: &Framework, report: fn(WorkloadEvent)) {
    loop {
        let round = now_nanos() / ROUND_DURATION.as_nanos() as u64;
        let elapsed_nanos = now_nanos() % ROUND_DURATION.as_nanos() as u64;
        let run_round = async {
            report(WorkloadEvent::Entering { round, at: now_nanos() });
            let barrier_guard = zk.double_barrier(format!("/rounds/{round}"), BARRIER_MEMBERS)?.enter().await?;
            report(WorkloadEvent::Entered { round, at: now_nanos() });
            barrier_guard.leave().await?;
            std::future::pending::<Result<(), Error>>().await
        };
        let outcome = timeout(ROUND_DURATION - Duration::from_nanos(elapsed_nanos), run_round).await;
        assert!(outcome.is_err(), "{outcome:?}");
    }
}

/// Drains the queue, and returns a summary or the first violation.
pub async fn drain_and_check(zk: &Framework, mut events: Vec<WorkloadEvent>) -> Result<String, String> {
    let queue = zk.work_queue(QUEUE_PATH).unwrap();
    while queue.count().await.unwrap() > 0 {
        let requested_at = now_nanos();
        let task = zk_recipes_testkit::soon(queue.take()).await.unwrap();
        events.push(parse_task(&task, requested_at).1);
        task.ack().await.unwrap();
    }
    check_events(&events, zk.atomic_i64(COUNTER_PATH).unwrap().get().await.unwrap())
}

fn check_events(events: &[WorkloadEvent], final_sum: i64) -> Result<String, String> {
    let mut attempt_count = 0;
    let mut sums = HashSet::new();
    let mut items = HashMap::new();
    let mut acks = HashMap::new();
    let mut arrivals = BTreeMap::<_, Vec<_>>::new();
    let mut entry_count = 0;
    for event in events {
        match *event {
            WorkloadEvent::Adding => attempt_count += 1,
            WorkloadEvent::Added(sum) => {
                let is_unique = sums.insert(sum);
                if sum > final_sum || !is_unique {
                    return Err(format!("the add that returned {sum} was lost"));
                }
            }
            WorkloadEvent::Taken { job, item, .. } => {
                let first_item = *items.entry(job).or_insert(item);
                if first_item != item {
                    return Err(format!("job {job} was put twice: items {first_item} and {item}"));
                }
            }
            WorkloadEvent::Acked { job, at } => {
                acks.entry(job).or_insert(at);
            }
            WorkloadEvent::Entering { round, at } => arrivals.entry(round).or_default().push(at),
            _ => {}
        }
    }
    for event in events {
        match *event {
            WorkloadEvent::Put { job } if !items.contains_key(&job) => return Err(format!("job {job} was lost")),
            WorkloadEvent::Taken { job, requested_at, .. } if acks.get(&job).is_some_and(|at| *at < requested_at) => {
                return Err(format!("job {job} came again after its ack"));
            }
            WorkloadEvent::Entered { round, at } => {
                entry_count += 1;
                if arrivals[&round].iter().filter(|arrival| **arrival < at).count() < BARRIER_MEMBERS {
                    return Err(format!("round {round} began early"));
                }
            }
            _ => {}
        }
    }
    if final_sum > attempt_count {
        return Err(format!("an add was doubled: {attempt_count} attempts, counter value {final_sum}"));
    }
    let adds = sums.len();
    let jobs = items.len();
    Ok(format!("{adds} of {attempt_count} adds confirmed, sum {final_sum}; {jobs} jobs; {entry_count} barrier entries"))
}

#[test]
fn check_events_detects_each_kind_of_violation() {
    let taken = |item, requested_at| WorkloadEvent::Taken { job: 1, item, requested_at };
    for (events, final_sum, expected_message) in [
        (
            vec![WorkloadEvent::Adding, WorkloadEvent::Adding, WorkloadEvent::Added(1), WorkloadEvent::Added(1)],
            1,
            "was lost",
        ),
        (vec![WorkloadEvent::Adding, WorkloadEvent::Added(2)], 2, "doubled"),
        (vec![WorkloadEvent::Put { job: 1 }], 0, "was lost"),
        (vec![taken(1, 0), taken(2, 0)], 0, "put twice"),
        (vec![taken(1, 0), WorkloadEvent::Acked { job: 1, at: 1 }, taken(1, 2)], 0, "came again"),
        (vec![WorkloadEvent::Entering { round: 1, at: 1 }, WorkloadEvent::Entered { round: 1, at: 2 }], 0, "early"),
    ] {
        assert!(
            check_events(&events, final_sum).is_err_and(|violation| violation.contains(expected_message)),
            "{expected_message}"
        );
    }
}
