//! Locks one shard for as long as it is assigned to a member, and hands it over afterwards.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::FutureExt;
use futures::channel::mpsc;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::context::ShardContext;
use super::health::Health;
use super::shard::{HoldState, Shard};
use crate::lock::{Recipe, WeakGuard};
use crate::recipes::supervision::{Backoff, CallOutcome, MIN_BACKOFF, is_transient};
use crate::time::{Instant, sleep};
use crate::{Error, Guard, LossCause, Result};

pub(super) const RETRY_DELAY: Duration = Duration::from_secs(1);

/// A shard, until the stream takes it or the offer is withdrawn.
pub(super) type Offer = Weak<Mutex<Option<Shard>>>;

/// The state that the tasks of one member share.
pub(super) struct MemberState {
    pub context: ShardContext,
    pub id: String,
    pub handover_timeout: Option<Duration>,
    /// The assigned shards. Empty while the plan is stale, because they may have been reassigned.
    pub share: watch::Sender<BTreeSet<usize>>,
    pub is_plan_stale: watch::Sender<bool>,
    pub held: watch::Sender<BTreeSet<usize>>,
    pub health: Health,
    /// Also carries the permanent errors that are logged.
    pub offers: mpsc::UnboundedSender<Result<Offer>>,
    /// The kind of error that was logged last.
    pub last_error_kind: Mutex<Option<std::mem::Discriminant<Error>>>,
}

impl MemberState {
    /// Locks and offers the shard `index` repeatedly, until `unassigned` is cancelled and the shard is released.
    pub async fn run_shard(self: Arc<Self>, index: usize, unassigned: CancellationToken) {
        let mut backoff = Backoff::default();
        while let Some(result) = unassigned.run_until_cancelled(self.lock_shard(index)).await {
            let start_time = Instant::now();
            let (outcome, min_delay) = match result {
                Ok(guard) => (self.hold_shard(index, guard, &unassigned).await, Duration::ZERO),
                Err(error) if is_transient(&error) => (CallOutcome::Lost, RETRY_DELAY),
                Err(error) => {
                    self.report_error(error);
                    (CallOutcome::Failed, RETRY_DELAY)
                }
            };
            if unassigned.is_cancelled() {
                break;
            }
            let delay = backoff.record_call(outcome, start_time.elapsed()).max(min_delay);
            let share_size = self.share.borrow().len();
            if outcome != CallOutcome::Lost && share_size > 0 {
                self.health.record_failure_count(index, backoff.failure_count, share_size);
            }
            unassigned.run_until_cancelled(sleep(delay)).await;
        }
        self.health.record_failure_count(index, 0, 0);
    }

    /// Waits in the lock's queue only while the plan is current.
    async fn lock_shard(&self, index: usize) -> Result<Guard> {
        let mutex = self.context.zk.mutex(self.context.get_lock_path(index))?.with_holder_data(&self.id);
        let mutex = crate::Mutex(mutex.0.with_queue(|queue| queue.recipe = Recipe::Shard));
        loop {
            self.wait_for_staleness(false).await;
            tokio::select! {
                result = mutex.lock() => return result,
                () = self.wait_for_staleness(true) => {}
            }
        }
    }

    async fn wait_for_staleness(&self, is_stale: bool) {
        let _ = self.is_plan_stale.subscribe().wait_for(|current| *current == is_stale).await;
    }

    /// Offers the shard, and waits until it is released or lost.
    async fn hold_shard(&self, index: usize, guard: Guard, unassigned: &CancellationToken) -> CallOutcome {
        let start_time = Instant::now();
        let hold = Arc::new(HoldState::new(unassigned.child_token()));
        let weak_guard = guard.create_weak_handle();
        let guard_ended = guard.lost();
        let ended = async {
            guard_ended.await;
            hold.handover.cancel();
            if hold.is_supervised() {
                hold.outcome.wait().await;
            }
        };
        let offer = Arc::new(Mutex::new(Some(Shard::new(index, guard, hold.clone()))));
        self.held.send_modify(|held| _ = held.insert(index));
        let _ = self.offers.unbounded_send(Ok(Arc::downgrade(&offer)));
        let enforce_handover = async {
            hold.handover.run_until_cancelled(self.wait_for_waiter_while_stale(&weak_guard)).await;
            hold.handover.cancel();
            drop(offer);
            sleep(self.handover_timeout.unwrap_or(Duration::MAX)).await;
            weak_guard.force_release(LossCause::HandoverTimeout);
            hold.expiry.cancel();
            self.health.record_handover_timeout();
        };
        tokio::select! {
            biased;
            () = ended => {}
            () = enforce_handover.then(|()| std::future::pending()) => {}
        }
        self.held.send_if_modified(|held| held.remove(&index));
        let loss = weak_guard.get_loss_cause();
        if loss == Some(LossCause::NodeDeleted) {
            self.health.mark_unhealthy("the lock of one of its shards was broken");
        }
        match hold.outcome.get() {
            Some(outcome) => *outcome,
            None if loss.is_some() => CallOutcome::Lost,
            // The user of a stream reports an error only by dropping the shard.
            None if start_time.elapsed() < MIN_BACKOFF => CallOutcome::Failed,
            None => CallOutcome::Succeeded,
        }
    }

    /// While the plan is stale, only a waiter shows that a shard has been reassigned.
    async fn wait_for_waiter_while_stale(&self, guard: &WeakGuard) {
        loop {
            self.wait_for_staleness(true).await;
            tokio::select! {
                () = guard.wait_for_waiter() => return,
                () = self.wait_for_staleness(false) => {}
            }
        }
    }

    /// Logs the permanent `error` and passes it to the stream, unless the previous one was of the same kind.
    pub fn report_error(&self, error: Error) {
        let kind = std::mem::discriminant(&error);
        if !matches!(error, Error::Closed) && self.last_error_kind.lock().replace(kind) != Some(kind) {
            tracing::warn!(plan = %self.context.get_plan_path(), %error, "cannot write the plan or lock a shard");
            let _ = self.offers.unbounded_send(Err(error));
        }
    }
}
