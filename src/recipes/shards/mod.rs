//! Distributes shards across the live members of a group.

mod context;
mod health;
mod holder;
mod join;
mod log;
mod member;
mod member_info;
mod operations;
mod plan;
mod plan_writer;
mod planner;
mod shard;
mod stream;

use std::future::poll_fn;
use std::time::Duration;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use self::context::ShardContext;
pub use self::operations::{ShardMember, ShardStatus, ShardsStatus};
pub use self::shard::Shard;
use self::shard::ShardJob;
pub use self::stream::ShardStream;
use super::supervision::{retry_through_outages, supervise_jobs};
use crate::time::with_timeout;
use crate::{BoxError, Error, Framework, Result, ZkPath};

const DEFAULT_HANDOVER_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a shutdown waits for the deletion of the member's node, which otherwise continues in the background.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(5);

/// Distributes numbered shards across the live members by weight, with the minimum number of moves when a member joins
/// or leaves. A service joins with [`run`](Self::run).
///
/// Each shard is a mutex, so it never has two owners. The next owner queues for it, while the current one finishes its
/// work. Other shards are not interrupted.
///
/// # Unhealthy members
/// A member gets no shards for 30 s, doubling up to 10 minutes, if the handlers of half of its shards have failed three
/// times in a row, if two of its handovers have timed out, or if the lock of one of its shards was broken. That does
/// not apply while no healthy member exists.
///
/// # Disconnects, expiry and crashes
/// A shard can be lost like any [`Guard`](crate::Guard). A crashed member's shards are reassigned when its session
/// ends. A member whose session expires rejoins automatically.
///
/// # Cancel safety
/// Dropping `join` leaves no node. Dropping `next` loses no shard.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let server = zk_recipes_testkit::Cluster::single().await?;
/// # let zk = zk_recipes::Framework::builder(server.connect_string()).connect().await?;
/// # let shutdown = zk_recipes::CancellationToken::new();
/// # shutdown.cancel();
/// # async fn index_batch(_: usize) -> std::io::Result<()> { Ok(()) }
/// let shards = zk.shards("/indexer", 64)?;
/// let run = shards.run("worker-1", shutdown, async |shard, cancelled| {
///     while !cancelled.is_cancelled() {
///         index_batch(shard.index()).await?;
///     }
///     Ok(())
/// });
/// run.await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[doc(alias = "SetPartitioner")]
pub struct Shards {
    context: ShardContext,
    shard_count: usize,
    weight: u32,
    rebalance_delay: Duration,
    handover_timeout: Option<Duration>,
}

impl Shards {
    pub(super) fn new(zk: &Framework, path: ZkPath, shard_count: usize) -> Result<Self> {
        let context = ShardContext { zk: zk.clone(), path };
        context.check_shard_count(shard_count)?;
        Ok(Self { context, shard_count, weight: 1, rebalance_delay: Duration::ZERO, handover_timeout: None })
    }

    /// Makes this member's number of shards proportional to `weight`, which must be at least 1, the default.
    #[must_use]
    pub fn with_weight(self, weight: u32) -> Self {
        Self { weight, ..self }
    }

    /// Reserves the shards of a member that has left for `delay`, so that it gets them back if it returns with the same
    /// id. Meanwhile they have no owner, and the other members keep theirs. The longest delay of the live members
    /// applies. The default is zero.
    #[must_use]
    pub fn with_rebalance_delay(self, delay: Duration) -> Self {
        Self { rebalance_delay: delay, ..self }
    }

    /// Limits how long this member may keep a shard that is no longer assigned to it. The shard's guard is then lost,
    /// and its lock is released. The default is 30 s for [`run`](Self::run), and no limit for [`join`](Self::join).
    ///
    /// The next owner starts at once, and a handler that blocks its thread cannot be interrupted. So guard its writes.
    #[must_use]
    pub fn with_handover_timeout(self, timeout: Duration) -> Self {
        Self { handover_timeout: Some(timeout), ..self }
    }

    /// Joins the group as `id`, which must be unique among the members. The caller must release each shard once it is
    /// [contended](Shard::contended).
    ///
    /// # Errors
    /// As [`Group::join`](crate::Group::join). [`Error::NoAuth`] if the handle may not write the plan or create locks.
    /// [`Error::InvalidArgument`] if:
    /// - the stored number of shards differs from this object's, and was not [resized](Self::resize) from that;
    /// - one session could not hold all shards, because their paths are too long;
    /// - the weight is 0;
    /// - there is a weight or a rebalance delay, and a member is of a release that has neither.
    pub async fn join(&self, id: impl AsRef<str>) -> Result<ShardStream> {
        self.start_member(id.as_ref(), CancellationToken::new()).await
    }

    /// Joins the group as `id` until `shutdown` is cancelled, and calls `handler` for each shard that it acquires. Each
    /// call runs in a task of its own, on the caller's runtime. It continues through any outage.
    ///
    /// | Event | Effect |
    /// |---|---|
    /// | the handler returns `Ok` | the shard is released, and acquired again if it is still assigned |
    /// | the handler returns an error, or panics | the same, after a backoff of 100 ms that doubles up to 30 s. It is logged |
    /// | the shard is reassigned or removed; shutdown | the handler's token is cancelled. The shard is released once the handler has returned, or lost at the [handover timeout](Self::with_handover_timeout) |
    /// | the shard is [lost](crate::Guard::lost) | the handler's token is cancelled, and its future is dropped |
    ///
    /// A shard is held until the handler returns, even if that drops its argument.
    ///
    /// # Errors
    /// A permanent error, such as those of [`join`](Self::join) or [`Error::Closed`], once the running handlers have
    /// finished. [`Error::InvalidArgument`] outside a tokio runtime.
    pub async fn run<Work>(
        &self,
        id: impl AsRef<str>,
        shutdown: CancellationToken,
        handler: impl FnMut(Shard, CancellationToken) -> Work,
    ) -> Result<()>
    where
        Work: Future<Output = Result<(), BoxError>> + Send + 'static,
    {
        let shards = self.clone().with_handover_timeout(self.handover_timeout.unwrap_or(DEFAULT_HANDOVER_TIMEOUT));
        let id = id.as_ref().to_owned();
        let stop = shutdown.child_token();
        let join = retry_through_outages(|| shards.start_member(&id, stop.clone()));
        let Some(stream) = stop.run_until_cancelled(join).await else { return Ok(()) };
        let stream = Mutex::new(stream?);
        let take_jobs = |_| async {
            let shard = poll_fn(|cx| stream.lock().poll_result(cx)).await;
            match shard {
                None if stop.is_cancelled() => Ok(Vec::new()),
                shard => Ok(vec![ShardJob::new(shard.unwrap_or(Err(Error::Closed))?)]),
            }
        };
        let outcome = supervise_jobs(usize::MAX, &stop, take_jobs, handler).await;
        with_timeout(LEAVE_TIMEOUT, stream.into_inner().leave()).await;
        outcome
    }
}
