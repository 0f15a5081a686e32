//! Cycles of a lock, an election or a semaphore.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use async_io::Timer;
use futures::{StreamExt, stream};
use tokio::task::JoinSet;
use zk_recipes::{Election, Fairness, Framework, Guard, Mutex, RwLock, Semaphore};

use super::recorder::Recorder;
use crate::job::{Job, Outcome};

const PERMITS: usize = 3;
const TENANT_COUNT: usize = 4;
const WRITER_WEIGHT: usize = 1 << 20;
const RARE_WRITER_DELAY: Duration = Duration::from_millis(100);
const RANDOM_KEY_COUNT: usize = 10_000;
const SAMPLES_PER_BATCH: usize = 64;

enum Recipe {
    Read(RwLock),
    Write(RwLock),
    /// Each call is a read with this probability, in percent.
    RandomMode(RwLock, u8),
    Mutex(Mutex),
    Election(Election),
    Semaphore(Semaphore),
}

impl Recipe {
    /// `number` is the task's.
    fn new(zk: &Framework, job: &Job, number: usize, is_reader: bool) -> Self {
        let policy: Fairness = job.variant.split('+').next().unwrap().parse().unwrap();
        let mut lock = zk.rw_lock(&job.path, policy).unwrap();
        let mut mutex = zk.mutex(&job.path).unwrap().with_policy(policy);
        let mut semaphore = zk.semaphore(&job.path, PERMITS).unwrap().with_policy(policy);
        if job.variant.ends_with("+cached") {
            lock = lock.with_caching(Duration::from_secs(5));
        }
        if job.variant.ends_with("+tenants") {
            let tenant = (number % TENANT_COUNT).to_string();
            lock = lock.with_tenant(&tenant);
            mutex = mutex.with_tenant(&tenant);
            semaphore = semaphore.with_tenant(&tenant);
        }
        match job.workload.as_str() {
            "mutex" => Self::Mutex(mutex),
            "election" => Self::Election(zk.election(&job.path).unwrap().with_policy(policy)),
            "semaphore" => Self::Semaphore(semaphore),
            "random-modes" => Self::RandomMode(lock, job.read_percent),
            _ if is_reader => Self::Read(lock),
            _ => Self::Write(lock),
        }
    }

    /// Returns the guard, its weight, and the exclusive upper bound on the total weight of the other holders.
    async fn acquire(&self) -> (Guard, usize, usize) {
        match self {
            Self::Read(lock) => (lock.read().await.unwrap(), 1, WRITER_WEIGHT),
            Self::RandomMode(lock, read_percent) if fastrand::u8(..100) < *read_percent => {
                (lock.read().await.unwrap(), 1, WRITER_WEIGHT)
            }
            Self::Write(lock) | Self::RandomMode(lock, _) => (lock.write().await.unwrap(), WRITER_WEIGHT, 1),
            Self::Mutex(mutex) => (mutex.lock().await.unwrap(), WRITER_WEIGHT, 1),
            Self::Election(election) => (election.campaign("").await.unwrap().into(), WRITER_WEIGHT, 1),
            Self::Semaphore(semaphore) => (semaphore.acquire().await.unwrap(), 1, PERMITS),
        }
    }
}

pub async fn run_contended(job: &Job, mut sessions: &[Framework]) -> Outcome {
    let recorder = Arc::new(Recorder::new(job));
    let holder_weight = Arc::<AtomicUsize>::default();
    let mut tasks = JoinSet::new();
    let lock = sessions[0].rw_lock(&job.path, Fairness::default()).unwrap();
    // Blocks the tasks until all of them are queued, in order.
    let blocking_guard = if job.workload == "queue" { Some(lock.write().await.unwrap()) } else { None };
    if job.workload == "rare-writer" {
        let lock = sessions.split_off_last().unwrap().rw_lock(&job.path, Fairness::default()).unwrap();
        tasks.spawn(run_cycles(
            Recipe::Write(lock),
            job.clone(),
            Some(RARE_WRITER_DELAY),
            recorder.clone(),
            holder_weight.clone(),
        ));
    }
    let task_count = sessions.len() * job.tasks;
    for (number, zk) in sessions.iter().cycle().take(task_count).enumerate() {
        let is_reader = 100 * number >= usize::from(100 - job.read_percent) * task_count;
        let recipe = Recipe::new(zk, job, number, is_reader);
        tasks.spawn(run_cycles(recipe, job.clone(), None, recorder.clone(), holder_weight.clone()));
        while blocking_guard.is_some()
            && zk.exists(&job.path).await.unwrap().unwrap().num_children as usize <= tasks.len()
        {}
    }
    drop(blocking_guard);
    recorder.start();
    tasks.join_all().await;
    recorder.compute_outcome()
}

async fn run_cycles(
    recipe: Recipe,
    job: Job,
    delay: Option<Duration>,
    recorder: Arc<Recorder>,
    holder_weight: Arc<AtomicUsize>,
) {
    let other_mode = if matches!(recipe, Recipe::Read(_)) { "write" } else { "read" };
    let is_timed = job.timed_mode != other_mode;
    let releases_by_drop = job.variant.ends_with("+drop");
    let mut samples = Vec::new();
    while let Some(start) = recorder.start_cycle() {
        let (guard, weight, limit) = recipe.acquire().await;
        let other_weight = holder_weight.fetch_add(weight, Ordering::SeqCst);
        assert!(other_weight < limit, "mutual exclusion violated: holder weight {other_weight}, limit {limit}");
        samples.push((start, Instant::now()));
        if job.hold_micros > 0 {
            sleep_precisely(Duration::from_micros(job.hold_micros)).await;
        }
        holder_weight.fetch_sub(weight, Ordering::SeqCst);
        if releases_by_drop {
            drop(guard);
        } else {
            guard.release().await.unwrap();
        }
        if samples.len() == SAMPLES_PER_BATCH {
            recorder.record_batch(samples.drain(..), is_timed);
        }
        if let Some(delay) = delay {
            Timer::after(delay).await;
        }
    }
    recorder.record_batch(samples, is_timed);
}

/// Spins below a millisecond, where no timer is precise enough. Above that, avoids tokio's timer, which rounds up.
async fn sleep_precisely(duration: Duration) {
    let deadline = Instant::now() + duration;
    if duration >= Duration::from_millis(1) {
        Timer::at(deadline).await;
    }
    while Instant::now() < deadline {}
}

/// Each task locks its own key, a new key in each cycle, or a random key.
pub async fn run_keyed(job: &Job, sessions: &[Framework]) -> Outcome {
    let recorder = Arc::new(Recorder::new(job));
    let mut tasks = JoinSet::new();
    recorder.start();
    for (task, zk) in sessions.iter().cycle().take(sessions.len() * job.tasks).enumerate() {
        let workload = job.workload.clone();
        let locks = zk.keyed_mutex(format!("{}/0", job.path)).unwrap();
        let recorder = recorder.clone();
        tasks.spawn(async move {
            for (number, start) in std::iter::from_fn(|| recorder.start_cycle()).enumerate() {
                let key = match workload.as_str() {
                    "own-keys" => task.to_string(),
                    "new-keys" => format!("{task}-{number}"),
                    _ => fastrand::usize(..RANDOM_KEY_COUNT).to_string(),
                };
                let guard = locks.lock(key).await.unwrap();
                recorder.record(start, true);
                guard.release().await.unwrap();
            }
        });
    }
    tasks.join_all().await;
    recorder.compute_outcome()
}

pub async fn hold_locks(job: &Job, zk: &Framework) -> Outcome {
    let start = Instant::now();
    let lock = async |key: usize| zk.mutex(format!("{}/{}/{}", job.path, key / 1_000, key % 1_000))?.lock().await;
    let guards: Vec<_> = stream::iter(0..job.node_count).then(lock).map(Result::unwrap).collect().await;
    let cycles = guards.len() as f64;
    let seconds = start.elapsed().as_secs_f64();
    // Waits until the last guard has set the watch on its node.
    Timer::after(Duration::from_millis(100)).await;
    Outcome { per_second: cycles / seconds, p50_micros: 0.0, p99_micros: 0.0, cycles }
}
