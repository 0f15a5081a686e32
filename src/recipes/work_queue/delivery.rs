//! One delivery of a message: the state behind a [`Task`](super::Task), and the background task that detects its loss
//! and unlocks it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::FutureExt;
use futures::future::OptionFuture;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::failure_policy::FailurePolicy;
use super::item::Contents;
use super::item_lock::{ItemLock, LockedItem};
use super::settlement::{Action, DeadLetter, SettlementBatcher, settle_item};
use crate::client::is_same_node;
use crate::session::RequestKind;
use crate::task::run_until_cancelled;
use crate::time::{Instant, RuntimeTimer};
use crate::{Error, Result, Stat, ZkPath, telemetry};

/// A lock is watched once it has been held for this long. A short task ends earlier, which saves the request.
const WATCH_DELAY: Duration = Duration::from_millis(100);

pub(super) struct Delivery {
    pub lock: Arc<ItemLock>,
    /// `None` if the item has no message, or cannot be decoded.
    pub message: Option<Arc<[u8]>>,
    remaining_data: Option<Arc<[u8]>>,
    policy: Arc<FailurePolicy>,
    batcher: Arc<SettlementBatcher>,
    deadline: Option<Instant>,
    /// The action to take if the delivery ends before a caller has received it.
    undelivered_action: Action,
    /// `None` once a caller has received the delivery.
    undelivered_token: Mutex<Option<TaskTrackerToken>>,
    is_settled: AtomicBool,
    /// Held during a settlement, whose deletion of the lock is no loss.
    settlement_mutex: tokio::sync::Mutex<()>,
    /// Cancelled when the delivery is settled, lost or dropped.
    pub ended: CancellationToken,
}

impl Delivery {
    /// Starts the delivery of `item`. Also returns true if it is meant for a caller. Otherwise it must be ended at
    /// once, which acknowledges an empty item, retries a malformed one, and moves an exhausted one.
    pub fn start(item: LockedItem, policy: Arc<FailurePolicy>, batcher: Arc<SettlementBatcher>) -> (Arc<Self>, bool) {
        let LockedItem { lock, contents, lease_requirement } = item;
        let attempt_count = lock.record.attempt_count;
        let (message, remaining_data, undelivered_action) = match contents {
            Ok(Contents::Messages(message, remaining_data)) => {
                (Some(message.into()), remaining_data.map(Arc::from), Action::Release)
            }
            Ok(Contents::Empty) => (None, None, Action::Remove { remaining_data: None, dead_letter: None }),
            Err(reason) => {
                tracing::warn!(item = %lock.path, reason, "skipping an item of a work queue");
                (None, None, Action::Retry { delay: policy.compute_backoff(attempt_count) })
            }
        };
        let mut delivery = Self {
            undelivered_token: Mutex::new(Some(lock.queue.undelivered_attempts.token())),
            lock: Arc::new(lock),
            message,
            remaining_data,
            deadline: policy.processing_timeout.and_then(|timeout| Instant::now().checked_add(timeout)),
            policy,
            batcher,
            undelivered_action,
            is_settled: AtomicBool::new(false),
            settlement_mutex: tokio::sync::Mutex::new(()),
            ended: CancellationToken::new(),
        };
        // The last permitted attempt ended without a result, as when its process crashed.
        let dead_letter_action = delivery.build_dead_letter_action(attempt_count - 1);
        let is_for_caller = delivery.message.is_some() && dead_letter_action.is_none();
        if let Some(action) = dead_letter_action {
            delivery.undelivered_action = action;
        }
        let delivery = Arc::new(delivery);
        let monitored = delivery.clone();
        let end_guard = delivery.ended.clone().drop_guard();
        delivery.lock.queue.zk.runtime().spawn(async move {
            monitored.wait_until_ended().await;
            drop((end_guard, lease_requirement));
            if !monitored.is_settled() {
                Box::pin(monitored.unlock()).await;
            }
        });
        (delivery, is_for_caller)
    }

    pub fn mark_received(&self) {
        self.undelivered_token.lock().take();
    }

    pub fn is_settled(&self) -> bool {
        self.is_settled.load(Ordering::SeqCst)
    }

    /// Reads the clock, because the background task may not have run since a process pause.
    pub fn is_lost(&self) -> bool {
        let has_ended = self.ended.is_cancelled()
            || self.lock.lease.get_loss_cause(self.lock.term).is_some()
            || self.deadline.is_some_and(|deadline| deadline <= Instant::now());
        has_ended && !self.is_settled()
    }

    /// Runs `work`, unless the delivery is lost first.
    pub async fn run<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        let lost = async {
            self.ended.cancelled().await;
            // `work` may continue after it has settled the delivery.
            if self.is_settled() {
                std::future::pending().await
            }
        };
        let outcome = run_until_cancelled(work, || self.is_lost(), lost).await;
        outcome.filter(|_| !self.is_lost()).ok_or_else(|| self.lock.build_lost_error())
    }

    pub fn build_ack_action(&self) -> Action {
        Action::Remove { remaining_data: self.remaining_data.clone(), dead_letter: None }
    }

    /// Returns the action after this attempt has failed. `delay` replaces the backoff.
    pub fn build_failure_action(&self, delay: Option<Duration>) -> Action {
        let attempt_count = self.lock.record.attempt_count;
        let build_retry =
            || Action::Retry { delay: delay.unwrap_or_else(|| self.policy.compute_backoff(attempt_count)) };
        self.build_dead_letter_action(attempt_count).unwrap_or_else(build_retry)
    }

    fn build_dead_letter_action(&self, failed_attempt_count: u32) -> Option<Action> {
        let queue_path = self.policy.get_dead_letter_queue(failed_attempt_count)?.clone();
        let dead_letter = Some(DeadLetter { queue_path, message: self.message.clone()? });
        Some(Action::Remove { remaining_data: self.remaining_data.clone(), dead_letter })
    }

    /// Applies `action`, unless the delivery is lost or settled.
    pub async fn apply_action(&self, action: Action) -> Result<()> {
        self.run_settlement(self.submit_action(action)).await
    }

    /// Runs `commit`, which deletes the lock if it succeeds, unless the delivery is lost or settled.
    pub async fn run_settlement<T>(&self, commit: impl Future<Output = Result<T>>) -> Result<T> {
        let _mutex_guard = self.settlement_mutex.lock().await;
        if self.is_lost() || self.is_settled() {
            return Err(self.lock.build_lost_error());
        }
        let outcome = commit.await;
        self.is_settled.store(outcome.is_ok(), Ordering::SeqCst);
        if matches!(outcome, Ok(_) | Err(Error::Lost { .. })) {
            self.ended.cancel();
        }
        outcome
    }

    async fn submit_action(&self, action: Action) -> Result<()> {
        let dead_letter_path = match &action {
            Action::Remove { dead_letter: Some(dead_letter), .. } => Some(dead_letter.queue_path.clone()),
            _ => None,
        };
        let is_retry = matches!(action, Action::Retry { .. });
        settle_item(&self.batcher, &self.lock, action).await?;
        let queue_path = self.lock.queue.path().as_str();
        if let Some(destination) = dead_letter_path {
            tracing::warn!(item = %self.lock.path, %destination, "moved a message to the dead-letter queue");
            telemetry::QUEUE_DEAD_LETTERS.add_for_queue(queue_path, 1);
        } else if is_retry {
            telemetry::QUEUE_RETRIES.add_for_queue(queue_path, 1);
        }
        Ok(())
    }

    async fn wait_until_ended(&self) {
        let timeout = self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let cause = tokio::select! {
            biased;
            () = self.ended.cancelled() => return,
            () = self.lock.lease.wait_until_expired(self.lock.term) => "the session's lease has ended",
            Some(()) = OptionFuture::from(timeout.map(RuntimeTimer::after)) => "its processing timeout has expired",
            Ok(()) = self.wait_until_unlocked() => "its lock was deleted",
        };
        let is_closed = self.lock.queue.locks.session().connection().is_err();
        if !self.is_settled() && !is_closed {
            tracing::warn!(item = %self.lock.path, cause, "task lost");
        }
    }

    async fn wait_until_unlocked(&self) -> Result<()> {
        RuntimeTimer::after(WATCH_DELAY).await;
        drop(self.settlement_mutex.lock().await);
        let detect_item_deletion = async {
            // An item that was created after the lock has reused the name of a deleted one.
            self.watch_while(&self.lock.path, |stat| stat.czxid < self.lock.stat.czxid).await?;
            self.lock.is_item_deleted.store(true, Ordering::SeqCst);
            Ok::<_, Error>(())
        };
        let lock_path = self.lock.get_lock_path();
        let detect_unlock = self.watch_while(&lock_path, |stat| is_same_node(stat, &self.lock.stat));
        tokio::select! {
            outcome = detect_unlock => outcome?,
            () = detect_item_deletion.then(|_| std::future::pending()) => {}
        }
        drop(self.settlement_mutex.lock().await);
        Ok(())
    }

    /// Resolves once the node at `path` is missing, or `is_expected` returns false for its stat.
    async fn watch_while(&self, path: &ZkPath, is_expected: impl Fn(&Stat) -> bool) -> Result<()> {
        loop {
            let (stat, watcher) = Box::pin(self.lock.queue.background.exists(path).watch()).await?;
            if !stat.as_ref().is_some_and(&is_expected) {
                return Ok(());
            }
            watcher.await?;
        }
    }

    /// Unlocks the item as a failed attempt, or as undelivered. Returns once this session no longer has the lock.
    async fn unlock(&self) {
        let zk = &self.lock.queue.background;
        let lock_path = self.lock.get_lock_path();
        let is_received = self.undelivered_token.lock().is_none();
        let mut action = if is_received { self.build_failure_action(None) } else { self.undelivered_action.clone() };
        while zk.exists(&lock_path).await.is_ok_and(|stat| self.lock.is_own(stat)) {
            let error = match self.submit_action(action.clone()).await {
                Ok(()) => return,
                Err(Error::ConnectionLoss { .. } | Error::OutcomeUnknown { .. }) => continue,
                Err(error) => error,
            };
            if !matches!(error, Error::Lost { .. } | Error::Closed) {
                tracing::error!(item = %self.lock.path, %error, "cannot retry or move a message, so it stays queued");
                if let Action::Remove { .. } = action {
                    action = Action::Retry { delay: self.policy.compute_backoff(self.lock.record.attempt_count) };
                    continue;
                }
            }
            // A lock that remained would block its item until the session ends.
            let _ = self.delete_lock().await;
            return;
        }
    }

    /// Deletes the lock if it is still this delivery's. The check and the deletion use one connection, so a session
    /// that has expired between them cannot delete a successor's lock.
    async fn delete_lock(&self) -> Result<()> {
        let node = self.lock.queue.locks.child(&self.lock.item.name);
        let path = node.absolute.as_str();
        let mut call = node.background_call();
        let deletion = call.execute(RequestKind::Repeatable, |connection| async move {
            match connection.requests.check_stat(path).await? {
                Some(stat) if self.lock.is_own(Some(stat)) => {
                    connection.requests.delete(path, Some(stat.version)).await
                }
                _ => Ok(()),
            }
        });
        deletion.await
    }
}
