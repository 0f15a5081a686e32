//! A work queue with at-least-once delivery.

mod consumer;
mod context;
mod delivery;
mod dispatch;
mod failure_policy;
mod index;
mod inspection;
mod item;
mod item_lock;
mod locker;
mod put;
mod reads;
mod record;
mod runner;
mod settlement;
mod stats;
mod task;
mod transaction;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;

use self::consumer::Consumer;
use self::context::QueueContext;
use self::failure_policy::FailurePolicy;
pub use self::inspection::{ItemState, QueuedItem};
pub use self::put::Put;
use self::put::PutBatcher;
pub use self::stats::QueueStats;
pub use self::task::Task;
pub use self::transaction::TaskTransaction;
use crate::time::with_timeout;
use crate::{Error, Framework, Result, ZkPath, escape_key};

/// The longest item names take 42 bytes in a listing, and Java clients fail on a listing over 1 MB: 24,900 items.
const DEFAULT_CAPACITY: usize = 20_000;

/// A queue that delivers each message to one consumer at a time, until a consumer acknowledges it.
///
/// It can share its items with Curator's `DistributedQueue`, `DistributedPriorityQueue` and `DistributedDelayQueue`.
/// Configure their consumers with the same [lock path](Self::with_lock_path), or both sides may receive one message.
///
/// A service consumes it with [`run`](Self::run). A message that fails [backs off](Self::with_backoff), blocks no
/// other, and is never discarded. So does an item that is unreadable or not in Curator's format, which is logged. Keep
/// the queue object between takes: the first take of a new one may have to list the queue.
///
/// # Order
/// Messages are ordered by priority, then by due time, and then by arrival. A delayed message that becomes due follows
/// the undelayed ones that are already queued, and precedes later ones. A retried message keeps its position.
///
/// A take receives the first of the ready messages that were put before it started, except those that are on offer to
/// concurrent takes. An offer that is not accepted ends after at most 2 s, and an unlocked message is ready again after
/// 150 ms.
///
/// # Disconnects and expiry
/// A put is applied [exactly once](crate::Transaction::exactly_once). A take that starts during an outage fails when
/// the retry policy is exhausted, and one that is already waiting continues through any outage. A [`Task`] is lost
/// before its message can be delivered again. A paused process can still act after that, so make the processing
/// idempotent, or write its result with the task's [transaction](Task::transaction).
///
/// # Cancel safety
/// A cancelled put is applied at most once. A cancelled take loses no message. It counts no attempt,
/// unless the session ends within the next few round trips.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let server = zk_recipes_testkit::Cluster::single().await?;
/// # let zk = zk_recipes::Framework::builder(server.connect_string()).connect().await?;
/// let jobs = zk.work_queue("/jobs")?;
/// jobs.put("tidy up").await?;
/// jobs.put("restart").priority(-1).await?;
///
/// let task = jobs.take().await?;
/// assert_eq!(task.data(), b"restart");
/// task.ack().await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[doc(alias = "DistributedQueue", alias = "DistributedPriorityQueue", alias = "DistributedDelayQueue")]
#[doc(alias = "QueueBuilder", alias = "SimpleDistributedQueue", alias = "DistributedIdQueue", alias = "QueueSharder")]
pub struct WorkQueue {
    queue: Arc<QueueContext>,
    capacity: usize,
    put_batcher: Arc<PutBatcher>,
    consumer: Arc<Consumer>,
    policy: Arc<FailurePolicy>,
}

impl WorkQueue {
    pub(super) fn new(zk: &Framework, path: ZkPath) -> Result<Self> {
        if path.is_root() {
            let message = "the `path` of a work queue must not be the root, because its lock path is a sibling node";
            return Err(Error::InvalidArgument(message.into()));
        }
        let put_batcher = zk.shared_state(&path, PutBatcher::new());
        let queue = Arc::new(QueueContext::new(zk, path, None)?);
        Ok(Self {
            consumer: get_consumer(&queue),
            queue,
            capacity: DEFAULT_CAPACITY,
            put_batcher,
            policy: Arc::default(),
        })
    }

    /// Returns the queue's path.
    pub fn path(&self) -> &ZkPath {
        self.queue.path()
    }

    /// Sets the parent of the item locks, which is Curator's `lockPath`. The default is the queue's path with `-locks`
    /// appended. All consumers must use the same `lock_path`. Give each queue its own, since a lock has only its item's
    /// name.
    #[doc(alias = "lockPath")]
    pub fn with_lock_path(self, lock_path: impl AsRef<str>) -> Result<Self> {
        let path = self.path();
        let lock_path = ZkPath::new(lock_path)?;
        if lock_path == *path {
            return Err(Error::InvalidArgument(format!("`lock_path` must differ from the queue's path {path}")));
        }
        let queue = Arc::new(QueueContext::new(&self.queue.zk, path.clone(), Some(lock_path))?);
        Ok(Self { consumer: get_consumer(&queue), queue, ..self })
    }

    /// Sets the delay after a message's first failed attempt. It doubles with each further one, plus up to a quarter at
    /// random, and is at most `max_delay`. The defaults are 500 ms and 10 minutes.
    #[must_use]
    pub fn with_backoff(mut self, min_delay: Duration, max_delay: Duration) -> Self {
        let policy = Arc::make_mut(&mut self.policy);
        policy.min_backoff = min_delay;
        policy.max_backoff = max_delay;
        self
    }

    /// Moves a message to the work queue at `path` once `max_attempts` attempts have failed. The move is atomic, keeps
    /// the priority, and ignores that queue's capacity. Without this, a message is retried indefinitely.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] if `max_attempts` is 0, or `path` is the root or one of this queue's own paths.
    pub fn with_dead_letter_queue(mut self, path: impl AsRef<str>, max_attempts: u32) -> Result<Self> {
        let path = ZkPath::new(path)?;
        if max_attempts == 0 {
            return Err(Error::invalid("`max_attempts` must be at least 1, got 0"));
        }
        if path.is_root() || path == *self.path() || path == self.queue.locks.path {
            let message = format!("the dead-letter queue of {} needs a path of its own, got {path}", self.path());
            return Err(Error::InvalidArgument(message));
        }
        Arc::make_mut(&mut self.policy).dead_letters = Some((path, max_attempts));
        Ok(self)
    }

    /// Makes a task [lost](Task::lost) once it has been held for `timeout`, which is a failed attempt. By default a
    /// task can be held for as long as its session lasts.
    #[must_use]
    pub fn with_processing_timeout(mut self, timeout: Duration) -> Self {
        Arc::make_mut(&mut self.policy).processing_timeout = Some(timeout);
        self
    }

    /// Sets the item count at which puts fail with [`Error::QueueFull`]. Each other handle that puts concurrently may
    /// exceed `capacity` by 256. The default of 20,000 keeps the queue small enough for Java clients to list.
    #[must_use]
    #[doc(alias = "maxItems")]
    pub fn with_capacity(self, capacity: usize) -> Self {
        Self { capacity, ..self }
    }

    /// Returns a builder that enqueues a message with `data` when it is awaited.
    pub fn put(&self, data: impl AsRef<[u8]>) -> Put {
        Put::new(self.queue.clone(), self.put_batcher.clone(), self.capacity, data.as_ref())
    }

    /// Waits for a message that is due and unlocked, and locks it. Concurrent takes on one handle share requests.
    pub async fn take(&self) -> Result<Task> {
        // The result is never empty.
        self.take_many(1).await?.pop().ok_or(Error::Closed)
    }

    /// As [`take`](Self::take), but locks up to `max_count` messages, and at most 256. It does not wait for more than
    /// the first.
    ///
    /// # Errors
    /// Also [`Error::InvalidArgument`] if `max_count` is 0.
    pub async fn take_many(&self, max_count: usize) -> Result<Vec<Task>> {
        if max_count == 0 {
            return Err(Error::invalid("`max_count` must be at least 1, got 0"));
        }
        self.queue.items.call().connection().await?;
        self.consumer.take_tasks(max_count, &self.policy).await
    }

    /// [Acknowledges](Task::ack) `tasks` in as few requests as possible. One that fails does not affect the others.
    ///
    /// # Errors
    /// That of the first task that fails.
    pub async fn ack_all(&self, tasks: impl IntoIterator<Item = Task>) -> Result<()> {
        let acks: Vec<_> = tasks.into_iter().map(Task::ack).collect();
        // Unconstrained, so that all are queued before the first batch is sent.
        tokio::task::unconstrained(join_all(acks)).await.into_iter().collect()
    }

    /// As [`take`](Self::take), but returns `None` instead of waiting if no message is due and unlocked.
    ///
    /// Each call lists the queue. To drain a long queue, use [`take_timeout`](Self::take_timeout).
    pub async fn try_take(&self) -> Result<Option<Task>> {
        self.consumer.try_take_task(&self.policy).await
    }

    /// As [`take`](Self::take), but fails with [`Error::Timeout`] after `timeout`. If `timeout` is zero, it tries once.
    pub async fn take_timeout(&self, timeout: Duration) -> Result<Task> {
        let task = match timeout {
            Duration::ZERO => self.try_take().await?,
            _ => with_timeout(timeout, self.take()).await.transpose()?,
        };
        task.ok_or_else(|| Error::Timeout { path: self.path().clone() })
    }

    /// Returns the number of items, including those that are locked or not yet due. Above 256, the other children of
    /// the queue's node are counted too.
    pub async fn count(&self) -> Result<usize> {
        self.queue.count().await
    }
}

/// Returns the consumer that the handle's queue objects with the paths of `queue` share.
fn get_consumer(queue: &Arc<QueueContext>) -> Arc<Consumer> {
    let key = queue.path().child(&escape_key(queue.locks.path.as_str()));
    queue.zk.shared_state(&key, Consumer::new(queue.clone()))
}

impl fmt::Debug for WorkQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("WorkQueue").field(self.path()).finish()
    }
}
