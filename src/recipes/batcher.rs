//! Combines the pending jobs of one handle into one write.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::time::Instant;
use crate::{Error, Framework, Result, ZkPath, client};

/// The maximum total weight of a batch. A heavier job forms a batch of its own.
pub(super) const MAX_BATCH_WEIGHT: usize = 256 << 10;

struct PendingJob<Job, Output> {
    job: Job,
    weight: usize,
    enqueued_at: Instant,
    sender: oneshot::Sender<Result<Output>>,
}

pub(super) struct Batcher<Job, Output>(Mutex<State<Job, Output>>);

struct State<Job, Output> {
    /// Keyed by an increasing id, so that a cancelled job can be removed from the middle.
    pending: BTreeMap<u64, PendingJob<Job, Output>>,
    next_id: u64,
    has_writer: bool,
}

/// Removes the job on drop, unless it is already in a batch.
struct PendingJobGuard<'a, Job, Output> {
    batcher: &'a Batcher<Job, Output>,
    id: u64,
}

/// The state of the writer task. If it is dropped early, as on runtime shutdown, the pending jobs fail.
struct Writer<Job, Output>(Option<Arc<Batcher<Job, Output>>>);

impl<Job: Send + 'static, Output: Send + 'static> Batcher<Job, Output> {
    pub fn new() -> Self {
        Self(Mutex::new(State { pending: BTreeMap::new(), next_id: 0, has_writer: false }))
    }

    /// Enqueues `job` and returns its result. Jobs are written in order, one batch at a time.
    ///
    /// `write` returns one result per job. It runs in a task, so cancelling one caller does not affect the others. A
    /// cancelled job is omitted unless it is already in flight.
    pub async fn submit<Results: Future<Output = Vec<Result<Output>>> + Send>(
        self: &Arc<Self>,
        zk: &Framework,
        path: &ZkPath,
        (job, weight): (Job, usize),
        write: impl Fn(Vec<Job>) -> Results + Send + 'static,
    ) -> Result<Output> {
        let (sender, receiver) = oneshot::channel();
        let (_guard, has_writer) = {
            let mut state = self.0.lock();
            let id = state.next_id;
            state.next_id += 1;
            state.pending.insert(id, PendingJob { job, weight, enqueued_at: Instant::now(), sender });
            let has_writer = std::mem::replace(&mut state.has_writer, true);
            (PendingJobGuard { batcher: self, id }, has_writer)
        };
        if !has_writer {
            let mut writer = Writer(Some(self.clone()));
            zk.runtime().spawn(async move {
                while let Some((jobs, mut senders)) = writer.next_batch() {
                    let started_at = Instant::now();
                    let write_batch = write(jobs);
                    let results = tokio::select! {
                        biased;
                        results = write_batch => results,
                        () = wait_until_all_closed(&mut senders) => Vec::new(),
                    };
                    if let Some(Err(error @ Error::ConnectionLoss { .. })) = results.first() {
                        writer.fail_jobs_enqueued_by(started_at, error);
                    }
                    for (sender, result) in senders.into_iter().zip(results) {
                        let _ = sender.send(result);
                    }
                    // Lets callers that submit in a loop join the next batch.
                    tokio::task::yield_now().await;
                }
            });
        }
        // The sender is dropped if the runtime shuts down while the job's batch is being written.
        receiver.await.map_err(|_| Error::OutcomeUnknown { path: path.clone(), source: client::Error::ClientClosed })?
    }
}

async fn wait_until_all_closed<T>(senders: &mut [oneshot::Sender<T>]) {
    for sender in senders {
        sender.closed().await;
    }
}

type Batch<Job, Output> = (Vec<Job>, Vec<oneshot::Sender<Result<Output>>>);

impl<Job, Output> Writer<Job, Output> {
    /// Fails the jobs enqueued at or before `time`. They have waited as long as the retry policy allows, and were never
    /// sent.
    fn fail_jobs_enqueued_by(&self, time: Instant, error: &Error) {
        let Some(mut state) = self.0.as_ref().map(|batcher| batcher.0.lock()) else { return };
        while let Some(next) = state.pop_front_if(|next| next.enqueued_at <= time) {
            let _ = next.sender.send(Err(error.clone()));
        }
    }

    /// Dequeues the next batch. If no job is pending, deregisters this writer and returns `None`.
    fn next_batch(&mut self) -> Option<Batch<Job, Output>> {
        let batcher = self.0.take()?;
        let mut jobs = Vec::new();
        let mut senders = Vec::new();
        let mut total_weight = 0;
        let mut state = batcher.0.lock();
        while let Some(next) =
            state.pop_front_if(|next| jobs.is_empty() || total_weight + next.weight <= MAX_BATCH_WEIGHT)
        {
            total_weight += next.weight;
            jobs.push(next.job);
            senders.push(next.sender);
        }
        if jobs.is_empty() {
            state.has_writer = false;
            return None;
        }
        self.0 = Some(batcher.clone());
        Some((jobs, senders))
    }
}

impl<Job, Output> State<Job, Output> {
    fn pop_front_if(
        &mut self,
        predicate: impl FnOnce(&PendingJob<Job, Output>) -> bool,
    ) -> Option<PendingJob<Job, Output>> {
        let first = self.pending.first_entry()?;
        if predicate(first.get()) { Some(first.remove()) } else { None }
    }
}

impl<Job, Output> Drop for PendingJobGuard<'_, Job, Output> {
    fn drop(&mut self) {
        self.batcher.0.lock().pending.remove(&self.id);
    }
}

impl<Job, Output> Drop for Writer<Job, Output> {
    fn drop(&mut self) {
        let Some(batcher) = &self.0 else { return };
        let mut state = batcher.0.lock();
        state.has_writer = false;
        for unsent in std::mem::take(&mut state.pending).into_values() {
            let _ = unsent.sender.send(Err(Error::Closed));
        }
    }
}
