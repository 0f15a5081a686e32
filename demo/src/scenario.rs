//! Readers increment a counter continuously, and a few writers reset it.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::future::try_join_all;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};
use zk_recipes::{BoxError, Fairness, Framework, Mode, RwLock};

pub const READER_COUNT: u32 = 100;
pub const SESSION_COUNT: usize = 5;
pub const READ_DURATION: Duration = Duration::from_millis(50);
pub const WRITE_DURATION: Duration = Duration::from_millis(150);
pub const RUN_DURATION: Duration = Duration::from_millis(3_500);
/// Two bursts of three, in milliseconds from the start.
pub const WRITER_ARRIVAL_MILLIS: [u64; 6] = [500, 515, 530, 2_000, 2_015, 2_030];

/// One wait for the lock, and the hold after it. Times are relative to the start of the scenario.
pub struct Acquisition {
    pub mode: Mode,
    pub requested_at: Duration,
    /// `None` if the scenario ended before the grant.
    pub held: Option<std::ops::Range<Duration>>,
}

#[derive(Default)]
struct SharedState {
    reader_count: u32,
    writer_count: u32,
    counter: u64,
    acquisitions: Vec<Acquisition>,
}

#[derive(Clone)]
struct Client {
    lock: RwLock,
    state: Arc<Mutex<SharedState>>,
    start: Instant,
}

impl Client {
    /// Acquires and holds the lock in `mode`. Returns false if the scenario ended before the grant.
    async fn run_cycle(&self, mode: Mode) -> Result<bool, BoxError> {
        let requested_at = self.start.elapsed();
        let acquire = async { if mode == Mode::Read { self.lock.read().await } else { self.lock.write().await } };
        let Some(guard) = timeout_at(self.start + RUN_DURATION, acquire).await.ok().transpose()? else {
            self.lock_state().acquisitions.push(Acquisition { mode, requested_at, held: None });
            return Ok(false);
        };
        let granted_at = self.start.elapsed();
        self.add_holder(mode)?;
        guard.run(sleep(if mode == Mode::Read { READ_DURATION } else { WRITE_DURATION })).await?;
        let mut state = self.lock_state();
        match mode {
            Mode::Read => {
                state.reader_count -= 1;
                state.counter += 1;
            }
            Mode::Write => {
                state.writer_count -= 1;
                state.counter = 0;
            }
        }
        state.acquisitions.push(Acquisition { mode, requested_at, held: Some(granted_at..self.start.elapsed()) });
        Ok(true)
    }

    fn add_holder(&self, mode: Mode) -> Result<(), BoxError> {
        let mut state = self.lock_state();
        match mode {
            Mode::Read => state.reader_count += 1,
            Mode::Write => state.writer_count += 1,
        }
        if state.writer_count > 0 && state.reader_count + state.writer_count > 1 {
            return Err(format!(
                "{} readers and {} writers hold the lock concurrently",
                state.reader_count, state.writer_count
            )
            .into());
        }
        Ok(())
    }

    fn lock_state(&self) -> std::sync::MutexGuard<'_, SharedState> {
        self.state.lock().expect("a client task panicked")
    }
}

pub async fn run(servers: &str, policy: Fairness, is_cached: bool) -> Result<Vec<Acquisition>, BoxError> {
    let sessions = try_join_all((0..SESSION_COUNT).map(|_| Framework::builder(servers).connect())).await?;
    let create_lock = |zk: &Framework| {
        let lock = zk.rw_lock(format!("/demo/{policy}"), policy);
        lock.map(|lock| if is_cached { lock.with_caching(RUN_DURATION) } else { lock })
    };
    let locks = sessions.iter().map(create_lock).collect::<Result<Vec<_>, _>>()?;
    let state = Arc::<Mutex<SharedState>>::default();
    let start = Instant::now();
    let mut clients = locks.into_iter().map(|lock| Client { lock, state: state.clone(), start }).cycle();

    let mut tasks = tokio::task::JoinSet::<Result<(), BoxError>>::new();
    for (index, reader) in (0..READER_COUNT).zip(&mut clients) {
        tasks.spawn(async move {
            sleep(READ_DURATION * index / READER_COUNT).await;
            while start.elapsed() < RUN_DURATION && reader.run_cycle(Mode::Read).await? {}
            Ok(())
        });
    }
    for (arrival, writer) in WRITER_ARRIVAL_MILLIS.into_iter().zip(clients) {
        tasks.spawn(async move {
            sleep_until(start + Duration::from_millis(arrival)).await;
            writer.run_cycle(Mode::Write).await?;
            Ok(())
        });
    }
    for result in tasks.join_all().await {
        result?;
    }
    futures::future::join_all(sessions.iter().map(Framework::close)).await;
    Ok(std::mem::take(&mut state.lock().expect("a client task panicked").acquisitions))
}
