//! A queue's depth and age, for callers and as metrics.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio_util::task::AbortOnDropHandle;

use super::context::QueueContext;
use super::index::Index;
use super::reads::get_put_time;
use crate::time::Instant;
use crate::{Result, ZkPath, telemetry};

const REPORT_INTERVAL: Duration = Duration::from_secs(5);

/// The numbers of a queue's items, by state. See [`WorkQueue::stats`](crate::WorkQueue::stats).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueStats {
    /// The items that are due and unlocked.
    pub ready_count: usize,
    /// The items that wait for their due time, or for the end of a backoff.
    pub delayed_count: usize,
    /// The items that a consumer has locked.
    pub taken_count: usize,
    /// The ready and delayed items that have had an attempt.
    pub retrying_count: usize,
    /// For how long the ready item that was put first has been due. `None` if no item is ready.
    pub oldest_ready_age: Option<Duration>,
}

/// Counts the items of `index` now. The future adds the age, which needs a request.
pub(super) fn compute_stats(queue: &QueueContext, index: &Index) -> impl Future<Output = Result<QueueStats>> + use<> {
    let ready_count = index.iter_ready().len();
    let delayed_count = index.iter_delayed().len();
    let taken_count = index.len() - ready_count - delayed_count;
    let retrying_count = index.count_retried();
    let oldest = index.iter_ready().min_by_key(|(item, _)| item.sequence);
    let oldest = oldest.map(|(item, due_time)| (queue.zk.exists(queue.get_item_path(&item.name)), due_time));
    async move {
        let mut oldest_ready_age = None;
        if let Some((read_stat, due_time)) = oldest {
            // If the item is already gone, it was ready until now.
            let put_time = read_stat.await?.as_ref().and_then(get_put_time);
            let ready_time = put_time.max(due_time).unwrap_or_else(SystemTime::now);
            oldest_ready_age = Some(ready_time.elapsed().unwrap_or_default());
        }
        Ok(QueueStats { ready_count, delayed_count, taken_count, retrying_count, oldest_ready_age })
    }
}

/// Reports a queue's gauges, and resets them when it is dropped. Only the dispatcher has one, so their sum over all
/// processes is the queue's value.
pub(super) struct StatsReporter {
    path: ZkPath,
    next_time: Instant,
    task: Option<AbortOnDropHandle<()>>,
}

impl StatsReporter {
    pub fn new(path: &ZkPath) -> Self {
        Self { path: path.clone(), next_time: Instant::now(), task: None }
    }

    pub fn get_next_time(&self) -> Option<Instant> {
        telemetry::IS_ENABLED.then_some(self.next_time)
    }

    pub fn report_if_due(&mut self, queue: &Arc<QueueContext>, index: &Index) {
        if self.get_next_time().is_none_or(|time| time > Instant::now()) {
            return;
        }
        self.next_time = Instant::now() + REPORT_INTERVAL;
        let stats = compute_stats(queue, index);
        let path = self.path.clone();
        self.task = Some(queue.items.session().spawn_owned(async move {
            if let Ok(stats) = stats.await {
                set_gauges(&path, &stats);
            }
        }));
    }
}

impl Drop for StatsReporter {
    fn drop(&mut self) {
        self.task = None;
        set_gauges(&self.path, &QueueStats::default());
    }
}

fn set_gauges(path: &ZkPath, stats: &QueueStats) {
    let counts = [("ready", stats.ready_count), ("delayed", stats.delayed_count), ("taken", stats.taken_count)];
    for (state, count) in counts {
        telemetry::QUEUE_ITEMS.set_for_queue(path.as_str(), &[("state", state)], count as f64);
    }
    telemetry::QUEUE_AGE.set_for_queue(path.as_str(), &[], stats.oldest_ready_age.unwrap_or_default().as_secs_f64());
}
