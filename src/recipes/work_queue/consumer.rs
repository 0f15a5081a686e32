//! Serves all takes of one handle on one queue, so that concurrent takes share requests.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};

use super::context::QueueContext;
use super::delivery::Delivery;
use super::dispatch::OfferSource;
use super::failure_policy::FailurePolicy;
use super::item_lock::LockedItem;
use super::locker::ItemLocker;
use super::reads::load_index;
use super::settlement::SettlementBatcher;
use super::task::Task;
use crate::time::with_timeout;
use crate::{Error, Result, telemetry};

const RELEASE_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Consumer {
    queue: Arc<QueueContext>,
    batcher: Arc<SettlementBatcher>,
    /// The first take starts the task, which ends when this is dropped.
    takes: OnceLock<mpsc::UnboundedSender<PendingTake>>,
}

struct PendingTake {
    max_count: usize,
    policy: Arc<FailurePolicy>,
    response: oneshot::Sender<Result<Vec<Task>>>,
}

/// The takes that wait, oldest first.
struct TakeQueue {
    arrivals: mpsc::UnboundedReceiver<PendingTake>,
    waiting: VecDeque<PendingTake>,
}

impl Consumer {
    pub fn new(queue: Arc<QueueContext>) -> Self {
        Self { queue, batcher: Arc::new(SettlementBatcher::new()), takes: OnceLock::new() }
    }

    /// Waits for 1 to `max_count` tasks, through any outage. Cancel safe.
    pub async fn take_tasks(&self, max_count: usize, policy: &Arc<FailurePolicy>) -> Result<Vec<Task>> {
        let takes = self.takes.get_or_init(|| {
            let (sender, arrivals) = mpsc::unbounded_channel();
            let takes = TakeQueue { arrivals, waiting: VecDeque::new() };
            self.queue.zk.runtime().spawn(serve_takes(self.queue.clone(), self.batcher.clone(), takes));
            sender
        });
        let (response, receiver) = oneshot::channel();
        takes.send(PendingTake { max_count, policy: policy.clone(), response }).map_err(|_| Error::Closed)?;
        let tasks = receiver.await.map_err(|_| Error::Closed)??;
        Ok(tasks.into_iter().map(Task::into_received).collect())
    }

    /// Waits until the attempts of cancelled takes are uncounted, which needs the session, for at most a timeout.
    pub async fn wait_for_releases(&self) {
        with_timeout(RELEASE_TIMEOUT, self.queue.undelivered_attempts.wait()).await;
    }

    /// Lists the queue, and takes its first ready item without the dispatcher. Cancel safe.
    pub async fn try_take_task(&self, policy: &Arc<FailurePolicy>) -> Result<Option<Task>> {
        let mut index = load_index(&self.queue).await?;
        let mut locker = ItemLocker::new(self.queue.clone());
        let policy = policy.clone();
        let batcher = self.batcher.clone();
        let take = self.queue.zk.runtime().spawn(async move {
            while index.has_ready() {
                let mut items = locker.lock_items(index.reserve(0, 1, usize::MAX), None).await?.into_iter();
                if let Some(task) = start_tasks(&mut items, 1, &policy, &batcher).pop() {
                    return Ok(Some(task));
                }
            }
            Ok::<_, Error>(None)
        });
        let task = self.queue.items.run_unless_unreachable(take).await?.map_err(|_| Error::Closed)??;
        Ok(task.map(Task::into_received))
    }
}

async fn serve_takes(queue: Arc<QueueContext>, batcher: Arc<SettlementBatcher>, mut takes: TakeQueue) {
    // Registered at zero, so that an alert on an increase sees the first event.
    for counter in [telemetry::QUEUE_RETRIES, telemetry::QUEUE_DEAD_LETTERS] {
        counter.add_for_queue(queue.path().as_str(), 0);
    }
    let mut offers = OfferSource::new(queue.clone());
    let mut locker = ItemLocker::new(queue.clone());
    let max_batch_size = queue.get_max_batch_size();
    while takes.wait_until_not_empty().await {
        let offer = tokio::select! {
            biased;
            offer = offers.request_offer(takes.count_demand(max_batch_size)) => offer,
            () = takes.wait_until_empty() => continue,
        };
        let _token = queue.undelivered_attempts.token();
        let lock_offered_items = async {
            let mut offer = offer?;
            let mut candidates = std::mem::take(&mut offer.candidates);
            candidates.truncate(takes.count_demand(max_batch_size));
            locker.lock_items(candidates, Some(&mut offer)).await
        };
        match lock_offered_items.await {
            Ok(items) => takes.distribute_items(items, &batcher),
            Err(error) => takes.fail_all(&error),
        }
    }
}

/// Returns tasks for up to `max_count` of the next `items`. Items that are not meant for a caller are settled instead.
fn start_tasks(
    items: &mut impl Iterator<Item = LockedItem>,
    max_count: usize,
    policy: &Arc<FailurePolicy>,
    batcher: &Arc<SettlementBatcher>,
) -> Vec<Task> {
    let start_task = |item| {
        let (delivery, is_for_caller) = Delivery::start(item, policy.clone(), batcher.clone());
        // Dropping the task ends its delivery.
        let task = Task::new(delivery);
        is_for_caller.then_some(task)
    };
    items.filter_map(start_task).take(max_count).collect()
}

impl TakeQueue {
    /// Returns false once the consumer is dropped.
    async fn wait_until_not_empty(&mut self) -> bool {
        while self.count_demand(1) == 0 {
            let Some(take) = self.arrivals.recv().await else { return false };
            self.waiting.push_back(take);
        }
        true
    }

    /// Resolves once every take is cancelled. Cancel safe.
    async fn wait_until_empty(&mut self) {
        while self.count_demand(1) > 0
            && let Some(first) = self.waiting.front_mut()
        {
            tokio::select! {
                () = first.response.closed() => {}
                Some(take) = self.arrivals.recv() => self.push(take),
            }
        }
    }

    /// Returns the number of tasks that the takes would accept, up to `limit`.
    fn count_demand(&mut self, limit: usize) -> usize {
        while let Ok(take) = self.arrivals.try_recv() {
            self.push(take);
        }
        while self.waiting.pop_front_if(|take| take.response.is_closed()).is_some() {}
        let live_takes = self.waiting.iter().filter(|take| !take.response.is_closed());
        live_takes.take(limit).fold(0, |total: usize, take| total.saturating_add(take.max_count)).min(limit)
    }

    fn push(&mut self, take: PendingTake) {
        if self.waiting.len() == self.waiting.capacity() {
            self.waiting.retain(|take| !take.response.is_closed());
        }
        self.waiting.push_back(take);
    }

    /// Passes `items` to the oldest takes, and releases those that none accepts.
    fn distribute_items(&mut self, items: Vec<LockedItem>, batcher: &Arc<SettlementBatcher>) {
        let mut items = items.into_iter();
        while items.len() > 0
            && self.count_demand(1) > 0
            && let Some(take) = self.waiting.pop_front()
        {
            let tasks = start_tasks(&mut items, take.max_count, &take.policy, batcher);
            if tasks.is_empty() {
                self.waiting.push_front(take);
            } else {
                let _ = take.response.send(Ok(tasks));
            }
        }
        drop(start_tasks(&mut items, usize::MAX, &Arc::default(), batcher));
    }

    fn fail_all(&mut self, error: &Error) {
        for take in self.waiting.drain(..) {
            let _ = take.response.send(Err(error.clone()));
        }
    }
}
