//! A work queue whose handlers fail, hang and kill their process, and the check that each message ends once.

use std::collections::HashMap;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use zk_recipes::{BoxError, CancellationToken, Framework, NewNode, Task, WorkQueue};
use zk_recipes_testkit::eventually;

use crate::history::{WorkloadEvent, now_nanos};
use crate::workloads::{await_write, sleep_randomly};

/// How long after [`request_crash`] a handler may kill the process.
pub const CRASH_WINDOW: Duration = Duration::from_millis(500);
const DEAD_LETTER_PATH: &str = "/handled/dead";
const RESULTS_PATH: &str = "/handled/results";
const MAX_ATTEMPTS: u32 = 3;

static CRASH_DEADLINE: AtomicU64 = AtomicU64::new(0);

fn open_queue(zk: &Framework) -> WorkQueue {
    let queue =
        zk.work_queue("/handled/queue").unwrap().with_dead_letter_queue(DEAD_LETTER_PATH, MAX_ATTEMPTS).unwrap();
    queue
        .with_backoff(Duration::from_millis(20), Duration::from_secs(1))
        .with_processing_timeout(Duration::from_secs(1))
}

pub async fn run(zk: Framework, report: fn(WorkloadEvent)) {
    let zk = &zk;
    let queue = open_queue(zk);
    zk.create(RESULTS_PATH).with_parents().if_absent().await.unwrap();
    let produce = async {
        loop {
            let job = fastrand::u64(..);
            if await_write(zk, queue.put(job.to_string())).await.is_some() {
                report(WorkloadEvent::PutForHandler { job });
            }
            sleep_randomly().await;
            sleep_randomly().await;
        }
    };
    tokio::select! {
        () = produce => {}
        outcome = queue.run(3, CancellationToken::new(), |task, _| handle_unreliably(task)) => panic!("{outcome:?}"),
    }
}

/// Makes the next handler within `CRASH_WINDOW` kill this process.
pub fn request_crash() {
    CRASH_DEADLINE.store(now_nanos() + CRASH_WINDOW.as_nanos() as u64, Ordering::Relaxed);
}

async fn handle_unreliably(task: Task) -> Result<(), BoxError> {
    if now_nanos() < CRASH_DEADLINE.load(Ordering::Relaxed) {
        crash_and_restart();
    }
    let fails_always = task.data().ends_with(b"0");
    match fastrand::u8(..20) {
        _ if fails_always => Err("this message always fails".into()),
        0..3 => Err("this attempt fails".into()),
        3 => std::future::pending().await,
        _ => record_result(task).await,
    }
}

/// Each commit leaves a node of its own, so that a second one would be detected.
async fn record_result(task: Task) -> Result<(), BoxError> {
    let node = NewNode::new(format!("{RESULTS_PATH}/{}-", str::from_utf8(task.data())?)).sequential();
    task.transaction().create_node(node).await?;
    Ok(())
}

/// Replaces this process, which closes its sockets and runs no destructor, as a crash under a supervisor does.
fn crash_and_restart() {
    // Locked, so that no other thread has written part of an event.
    let mut stdout = std::io::stdout().lock();
    stdout.flush().unwrap();
    let error = Command::new(std::env::current_exe().unwrap()).args(std::env::args_os().skip(1)).exec();
    panic!("{error}");
}

/// Drains the queue, and returns a summary or the first violation.
pub async fn drain_and_check(zk: &Framework, events: &[WorkloadEvent]) -> Result<String, String> {
    let queue = open_queue(zk);
    let shutdown = CancellationToken::new();
    let stop_when_empty = async {
        eventually(async || queue.count().await.unwrap() == 0).await;
        shutdown.cancel();
    };
    tokio::join!(queue.run(64, shutdown.clone(), |task, _| record_result(task)), stop_when_empty).0.unwrap();
    let results = zk.children(RESULTS_PATH).await.unwrap();
    let acked_jobs: Vec<_> = results.iter().map(|name| name.split('-').next().unwrap().parse().unwrap()).collect();
    let dead_letters = zk.work_queue(DEAD_LETTER_PATH).unwrap().peek(usize::MAX).await.unwrap();
    let dead_jobs: Vec<_> =
        dead_letters.iter().map(|item| str::from_utf8(&item.data).unwrap().parse().unwrap()).collect();
    let nodes = zk.children("/handled/queue-locks").await.unwrap();
    if let Some(name) = nodes.iter().find(|name| name.contains("queue-")) {
        return Err(format!("the empty queue still has the node {name}"));
    }
    check_outcomes(events, &acked_jobs, &dead_jobs)
}

fn check_outcomes(events: &[WorkloadEvent], acked_jobs: &[u64], dead_jobs: &[u64]) -> Result<String, String> {
    let mut outcome_counts = HashMap::new();
    for event in events {
        if let WorkloadEvent::PutForHandler { job } = event {
            outcome_counts.insert(job, 0);
        }
    }
    for job in acked_jobs.iter().chain(dead_jobs) {
        *outcome_counts.entry(job).or_default() += 1;
    }
    match outcome_counts.iter().find(|(_, count)| **count != 1) {
        Some((job, count)) => Err(format!("job {job} was acknowledged or dead-lettered {count} times")),
        None => Ok(format!("{} handled jobs acknowledged, {} dead-lettered", acked_jobs.len(), dead_jobs.len())),
    }
}

#[test]
fn check_outcomes_detects_lost_and_repeated_jobs() {
    let events = [WorkloadEvent::PutForHandler { job: 1 }];
    assert!(check_outcomes(&events, &[1], &[2]).is_ok());
    assert!(check_outcomes(&events, &[], &[]).unwrap_err().contains("0 times"));
    assert!(check_outcomes(&events, &[1], &[1]).unwrap_err().contains("2 times"));
}
