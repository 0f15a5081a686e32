//! Enqueues items in batches.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::future::BoxFuture;
use parking_lot::Mutex;

use super::context::QueueContext;
use super::item::{Item, encode_item};
use crate::recipes::batcher::{Batcher, MAX_BATCH_WEIGHT};
use crate::recipes::sequence::ensure_sequence_capacity;
use crate::time::{Instant, double_delay, sleep};
use crate::{Error, NewNode, Result};

/// The number of puts, and the age, after which a cached item count must be refreshed.
const MAX_PUTS_PER_COUNT: usize = 256;
const MAX_COUNT_AGE: Duration = Duration::from_secs(1);
/// The intervals at which a put checks a full queue. A watch would transfer the whole listing for each change.
const MIN_CAPACITY_DELAY: Duration = Duration::from_millis(10);
const MAX_CAPACITY_DELAY: Duration = Duration::from_millis(500);

/// A builder that adds a message to a [`WorkQueue`](crate::WorkQueue). Concurrent puts on one handle are batched into
/// one write, in order.
#[must_use = "a builder does nothing until it is awaited"]
pub struct Put {
    queue: Arc<QueueContext>,
    put_batcher: Arc<PutBatcher>,
    capacity: usize,
    data: Vec<u8>,
    priority: Option<i32>,
    not_before: Option<SystemTime>,
    waits_for_capacity: bool,
}

/// The state that a handle's puts to one queue share.
pub(super) struct PutBatcher {
    /// Each job is an item and the capacity that its caller has set.
    batcher: Arc<Batcher<(NewNode, usize), ()>>,
    cached_count: Mutex<Option<CachedCount>>,
}

#[derive(Clone, Copy)]
struct CachedCount {
    /// The number of items that were counted, plus `put_count`.
    item_count: usize,
    /// The number of items that this handle has put since `counted_at`.
    put_count: usize,
    counted_at: Instant,
}

impl Put {
    pub(super) fn new(queue: Arc<QueueContext>, put_batcher: Arc<PutBatcher>, capacity: usize, message: &[u8]) -> Self {
        Self {
            queue,
            put_batcher,
            capacity,
            data: encode_item(message),
            priority: None,
            not_before: None,
            waits_for_capacity: false,
        }
    }

    /// Sets the priority, 0 by default. **Lower** values are taken first, as in Curator's `DistributedPriorityQueue`.
    pub fn priority(self, priority: i32) -> Self {
        Self { priority: Some(priority), ..self }
    }

    /// Delays delivery until `time`, measured by each consumer's own clock.
    pub fn not_before(self, time: SystemTime) -> Self {
        Self { not_before: Some(time), ..self }
    }

    /// If the queue is full, waits until it has free capacity instead of failing with [`Error::QueueFull`]. Waiting
    /// puts are not ordered. It has no effect in a transaction.
    pub fn wait_for_capacity(self) -> Self {
        Self { waits_for_capacity: true, ..self }
    }

    pub(super) fn queue(&self) -> &QueueContext {
        &self.queue
    }

    /// Returns the node to create, and leaves this put without data.
    pub(super) fn take_item(&mut self) -> Result<NewNode> {
        let Self { queue, priority, not_before, .. } = self;
        let Some(prefix) = Item::format_prefix(*priority, *not_before) else {
            let message =
                format!("`not_before` of an item of {} must be before the year 2527, got {not_before:?}", queue.path());
            return Err(Error::InvalidArgument(message));
        };
        Ok(NewNode::new(queue.get_item_path(&prefix)).data(std::mem::take(&mut self.data)).sequential())
    }

    async fn run(mut self) -> Result<()> {
        let weight = (self.queue.path().as_str().len() + self.data.len()).max(MAX_BATCH_WEIGHT / MAX_PUTS_PER_COUNT);
        let item = self.take_item()?;
        let Self { queue, put_batcher, capacity, waits_for_capacity, .. } = self;
        let mut delay = Duration::ZERO;
        loop {
            let writer = put_batcher.clone();
            let written_queue = queue.clone();
            let write = move |batch| writer.clone().write_batch(written_queue.clone(), batch);
            match put_batcher.batcher.submit(&queue.zk, queue.path(), ((item.clone(), capacity), weight), write).await {
                Err(Error::QueueFull { .. }) if waits_for_capacity && capacity > 0 => {}
                outcome => return outcome,
            }
            delay = double_delay(delay, MIN_CAPACITY_DELAY, MAX_CAPACITY_DELAY);
            sleep(delay).await;
        }
    }
}

/// Ensures that the queues of `puts` exist and have free capacity, in a transaction that removes an item of `source`.
pub(super) async fn check_capacity(puts: &[Put], source: &QueueContext) -> Result<()> {
    let mut puts_by_queue = BTreeMap::<_, (usize, &Put)>::new();
    for put in puts {
        let (put_count, _) = puts_by_queue.entry(&put.queue.items.absolute).or_insert((0, put));
        *put_count += 1;
    }
    for (absolute, (put_count, Put { queue, capacity, .. })) in puts_by_queue {
        let added_count = put_count - usize::from(*absolute == source.items.absolute);
        let free_count = capacity.checked_sub(added_count);
        let item_count = prepare_puts(queue, free_count.unwrap_or(0)).await?;
        if added_count > 0 && free_count.is_none_or(|free_count| item_count > free_count) {
            return Err(Error::QueueFull { path: queue.path().clone(), capacity: *capacity });
        }
    }
    Ok(())
}

impl PutBatcher {
    pub fn new() -> Self {
        Self { batcher: Arc::new(Batcher::new()), cached_count: Mutex::default() }
    }

    async fn write_batch(self: Arc<Self>, queue: Arc<QueueContext>, batch: Vec<(NewNode, usize)>) -> Vec<Result<()>> {
        let is_valid = |CachedCount { item_count, put_count, counted_at }: &CachedCount| {
            let has_capacity = batch.iter().all(|(_, capacity)| item_count + batch.len() <= *capacity);
            has_capacity && put_count + batch.len() <= MAX_PUTS_PER_COUNT && counted_at.elapsed() < MAX_COUNT_AGE
        };
        let cached_count = self.cached_count.lock().filter(is_valid);
        let min_capacity = batch.iter().map(|(_, capacity)| *capacity).min().unwrap_or(0);
        let mut count = match cached_count {
            Some(count) => count,
            None => match prepare_puts(&queue, min_capacity.saturating_sub(batch.len())).await {
                Ok(item_count) => CachedCount { item_count, put_count: 0, counted_at: Instant::now() },
                Err(error) => return vec![Err(error); batch.len()],
            },
        };
        let mut admitted = Vec::new();
        let mut results = Vec::new();
        for (item, capacity) in batch {
            if count.item_count + admitted.len() < capacity {
                admitted.push(item);
                results.push(Ok(()));
            } else {
                results.push(Err(Error::QueueFull { path: queue.path().clone(), capacity }));
            }
        }
        count.item_count += admitted.len();
        count.put_count += admitted.len();
        *self.cached_count.lock() = Some(count);
        if admitted.is_empty() {
            return results;
        }
        let create_results = create_items_with_split(&queue, &admitted).await;
        for (result, create_result) in results.iter_mut().filter(|result| result.is_ok()).zip(create_results) {
            *result = create_result;
        }
        results
    }
}

/// Returns the number of items, after ensuring that the queue exists and has sequence numbers left. Up to
/// `tolerated_count`, other children may be counted too.
async fn prepare_puts(queue: &QueueContext, tolerated_count: usize) -> Result<usize> {
    let stat = match queue.zk.exists(queue.path()).await {
        Ok(Some(stat)) => stat,
        Ok(None) => return queue.create_parent(queue.path()).await.map(|()| 0),
        // A producer needs no READ permission. Without it, the capacity is not enforced.
        Err(Error::NoAuth { .. }) => return Ok(0),
        Err(error) => return Err(error),
    };
    ensure_sequence_capacity(&queue.zk, queue.path(), &stat).await?;
    let child_count = stat.num_children as usize;
    if child_count <= tolerated_count {
        return Ok(child_count);
    }
    queue.count_items(child_count).await
}

/// Creates `items`, and bisects a batch that exceeds the handle's packet limit. Returns one result per item.
fn create_items_with_split<'a>(queue: &'a QueueContext, items: &'a [NewNode]) -> BoxFuture<'a, Vec<Result<()>>> {
    Box::pin(async move {
        let result = create_items(queue, items).await;
        match (result, items.split_at(items.len() / 2)) {
            (Err(Error::TooLarge { .. }), (first @ [_, ..], second)) => {
                [create_items_with_split(queue, first).await, create_items_with_split(queue, second).await].concat()
            }
            (result, _) => vec![result; items.len()],
        }
    })
}

async fn create_items(queue: &QueueContext, items: &[NewNode]) -> Result<()> {
    loop {
        let mut transaction = queue.zk.transaction();
        for item in items {
            transaction = transaction.create_node(item.clone());
        }
        match transaction.exactly_once().without_recovered_results().await {
            Err(Error::Transaction { cause, .. }) => match *cause {
                Error::NoNode { .. } => queue.create_parent(queue.path()).await?,
                error => return Err(error),
            },
            result => return result.map(drop),
        };
    }
}

impl IntoFuture for Put {
    type Output = Result<()>;
    type IntoFuture = BoxFuture<'static, Result<()>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.run())
    }
}

impl fmt::Debug for Put {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Put").field("queue", self.queue.path()).finish_non_exhaustive()
    }
}
