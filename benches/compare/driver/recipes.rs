//! Counters, queues, barriers, discovery and the other recipes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::try_join_all;
use tokio::task::JoinSet;
use zk_recipes::{CancellationToken, Framework, MultiLock, Result, ServiceInstance, Task};

use super::recorder::Recorder;
use crate::job::{Job, Outcome};

const DATA: [u8; 16] = [0; 16];
/// A slower drain is measured only for this long, as in Curator's driver.
const MAX_DRAIN_DURATION: Duration = Duration::from_secs(3);
const BATCH_SIZE: usize = 256;
const ROUND_COUNT: usize = 100;

/// Each task repeats one cycle of the recipe.
pub async fn run_cycles(job: &Job, sessions: &[Framework]) -> Outcome {
    let recorder = Arc::new(Recorder::new(job));
    let mut tasks = JoinSet::new();
    recorder.start();
    for zk in sessions.iter().cycle().take(job.sessions * job.tasks) {
        tasks.spawn(run_task(zk.clone(), job.clone(), recorder.clone()));
    }
    for result in tasks.join_all().await {
        result.unwrap();
    }
    recorder.compute_outcome()
}

async fn run_task(zk: Framework, Job { workload, path, .. }: Job, recorder: Arc<Recorder>) -> Result<()> {
    let inner = format!("{path}/inner");
    let counter = zk.atomic_i64(&inner)?;
    let queue = zk.work_queue(&inner)?.with_capacity(usize::MAX);
    let barrier = zk.barrier(&inner)?;
    let discovery = zk.discovery(&path)?;
    let semaphore = zk.semaphore(&path, 3)?;
    let [a, b, c] = ["a", "b", "c"].map(|name| zk.mutex(format!("{path}/{name}")));
    let multi_lock = MultiLock::new().mutex(&a?).mutex(&b?).mutex(&c?);
    while let Some(start) = recorder.start_cycle() {
        match workload.as_str() {
            "add" => {
                counter.add(1).await?;
            }
            "put" => queue.put(DATA).await?,
            "multi-lock" => multi_lock.lock().await?.release().await?,
            "permits" => {
                let permits = semaphore.acquire_many(3).await?;
                try_join_all(permits.into_iter().map(|permit| permit.release())).await?;
            }
            "barrier" => {
                barrier.set().await?;
                barrier.remove().await?;
                barrier.wait().await?;
            }
            "revoke" => {
                let guard = zk.mutex(&inner)?.lock().await?;
                zk.revoke(&inner, &zk.participants(&inner).await?[0]).await?;
                guard.revoked().await;
                guard.release().await?;
            }
            _ => {
                let registration = discovery.register(ServiceInstance::new("web", "host", 1)).await?;
                assert_eq!(discovery.instances("web").await?.len(), 1);
                registration.close().await?;
            }
        }
        recorder.record(start, true);
    }
    Ok(())
}

fn compute_outcome(cycles: usize, elapsed: Duration) -> Outcome {
    let cycles = cycles as f64;
    Outcome { per_second: cycles / elapsed.as_secs_f64(), p50_micros: 0.0, p99_micros: 0.0, cycles }
}

/// One consumer per session empties a full queue: with `take_many`, with `run`, or one message at a time.
pub async fn drain_queue(job: &Job, sessions: &[Framework]) -> Result<Outcome> {
    let path = format!("{}/items", job.path);
    let item_count = job.tasks;
    let queue = sessions[0].work_queue(&path)?;
    try_join_all((0..item_count).map(|_| queue.put(DATA).into_future())).await?;
    let start = Instant::now();
    let (ack_sender, mut ack_receiver) = tokio::sync::mpsc::unbounded_channel();
    let mut consumers = JoinSet::new();
    for zk in sessions {
        let queue = zk.work_queue(&path)?;
        let ack_sender = ack_sender.clone();
        let variant = job.variant.clone();
        consumers.spawn(async move {
            if variant == "run" {
                let handle_task = |task: Task, _| {
                    let ack_sender = ack_sender.clone();
                    async move { Ok(ack_sender.send(task.ack().await.map(|()| 1))?) }
                };
                return queue.run(BATCH_SIZE, CancellationToken::new(), handle_task).await.unwrap();
            }
            loop {
                let tasks = queue.take_many(if variant == "take" { 1 } else { BATCH_SIZE }).await.unwrap();
                let task_count = tasks.len();
                if ack_sender.send(queue.ack_all(tasks).await.map(|()| task_count)).is_err() {
                    break;
                }
            }
        });
    }
    let mut acked_count = 0;
    while acked_count < item_count && start.elapsed() < MAX_DRAIN_DURATION {
        acked_count += ack_receiver.recv().await.unwrap()?;
    }
    let outcome = compute_outcome(acked_count, start.elapsed());
    consumers.shutdown().await;
    Ok(outcome)
}

/// Each round uses a new path, because Curator's members can hang if a path is reused immediately.
pub async fn run_double_barrier(job: &Job, sessions: &[Framework]) -> Result<Outcome> {
    let start = Instant::now();
    let mut members = JoinSet::new();
    for zk in sessions {
        let zk = zk.clone();
        let job = job.clone();
        members.spawn(async move {
            for round in 0..ROUND_COUNT {
                zk.double_barrier(format!("{}/{round}", job.path), job.sessions)?.enter().await?.leave().await?;
            }
            Ok(())
        });
    }
    members.join_all().await.into_iter().collect::<Result<()>>()?;
    Ok(compute_outcome(ROUND_COUNT, start.elapsed()))
}

/// The members join one by one, and each takes its share from the others. Counts the shard assignments.
pub async fn rebalance_shards(job: &Job, sessions: &[Framework]) -> Result<Outcome> {
    const SHARD_COUNT: usize = 256;
    let start = Instant::now();
    let mut assignment_count = 0;
    let mut owners = JoinSet::new();
    let mut streams = Vec::new();
    for (number, zk) in (1..).zip(sessions) {
        let mut assigned_shards = zk.shards(&job.path, SHARD_COUNT)?.join(number.to_string()).await?;
        for _ in 0..SHARD_COUNT / number {
            let shard = assigned_shards.next().await.unwrap();
            owners.spawn(async move { shard.contended().await });
            assignment_count += 1;
        }
        streams.push(assigned_shards);
    }
    Ok(compute_outcome(assignment_count, start.elapsed()))
}
