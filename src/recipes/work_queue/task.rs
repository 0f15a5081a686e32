//! `Task`: the guard of one message.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::DropGuard;

use super::delivery::Delivery;
use super::transaction::TaskTransaction;
use crate::{Result, ZkPath};

/// A message from a [`WorkQueue`](super::WorkQueue), which no other consumer receives until this task ends or is
/// [lost](Self::lost). Dropping it without an [acknowledgement](Self::ack) is a failed attempt: the message backs off,
/// and is then delivered again.
#[must_use = "dropping a task retries its message"]
pub struct Task {
    delivery: Arc<Delivery>,
    /// Ends the delivery when the last handle is dropped.
    end_guard: Arc<DropGuard>,
}

impl Task {
    pub(super) fn new(delivery: Arc<Delivery>) -> Self {
        Self { end_guard: Arc::new(delivery.ended.clone().drop_guard()), delivery }
    }

    /// Returns another handle to the same delivery.
    pub(super) fn share(&self) -> Self {
        Self { delivery: self.delivery.clone(), end_guard: self.end_guard.clone() }
    }

    /// Records that a caller has the task, so that dropping it counts as a failure.
    pub(super) fn into_received(self) -> Self {
        self.delivery.mark_received();
        self
    }

    /// Returns the message.
    pub fn data(&self) -> &[u8] {
        self.delivery.message.as_deref().unwrap_or_default()
    }

    /// Returns the item's path. It is the same on every delivery of the message, which helps to detect a duplicate.
    pub fn path(&self) -> &ZkPath {
        &self.delivery.lock.path
    }

    /// Returns the [priority](super::Put::priority) that the message was put with, if any.
    pub fn priority(&self) -> Option<i32> {
        self.delivery.lock.item.priority
    }

    /// Returns the number of this attempt, from 1. It is stored when the message is taken, so an attempt that killed
    /// its process counts too. Attempts of Curator's consumers do not.
    pub fn attempt_count(&self) -> u32 {
        self.delivery.lock.record.attempt_count
    }

    /// Returns true if the task is [lost](Self::lost).
    pub fn is_lost(&self) -> bool {
        self.delivery.is_lost()
    }

    /// Resolves when the task is lost, or has ended in another way. A lost task can change nothing in ZooKeeper, and
    /// counts as a failed attempt.
    ///
    /// A task is lost when its [processing timeout](super::WorkQueue::with_processing_timeout) or the session's lease
    /// expires, which is before another consumer can take the message. If an operator deletes its lock, the two race.
    pub fn lost(&self) -> impl Future<Output = ()> + Send + 'static + use<> {
        self.delivery.ended.clone().cancelled_owned()
    }

    /// Runs `work`, and drops it if the task is lost. It does not acknowledge the message.
    ///
    /// # Errors
    /// [`Error::Lost`](crate::Error::Lost) if the task was lost before `work` completed.
    pub async fn run<T>(&self, work: impl IntoFuture<Output = T>) -> Result<T> {
        self.delivery.run(work.into_future()).await
    }

    /// Acknowledges the message, which deletes it permanently. Concurrent calls on one handle share requests. Does
    /// nothing after the task's [transaction](Self::transaction) has committed.
    ///
    /// # Errors
    /// [`Error::Lost`](crate::Error::Lost) if the task is lost. The message is then delivered again, or already has
    /// been. The same applies after any other error, except [`OutcomeUnknown`](crate::Error::OutcomeUnknown), which
    /// means that the session ended while the request was in flight.
    pub async fn ack(self) -> Result<()> {
        if self.delivery.is_settled() {
            return Ok(());
        }
        self.delivery.apply_action(self.delivery.build_ack_action()).await
    }

    /// Ends this attempt as failed, and delivers the message again after `delay` instead of the backoff. After the last
    /// permitted attempt, moves it to the [dead-letter queue](super::WorkQueue::with_dead_letter_queue) instead.
    ///
    /// # Errors
    /// As [`ack`](Self::ack).
    #[doc(alias = "ErrorMode")]
    pub async fn retry_after(self, delay: Duration) -> Result<()> {
        self.delivery.apply_action(self.delivery.build_failure_action(Some(delay))).await
    }

    /// Ends this attempt as failed, unless it is settled. Unlike a drop, it waits for the write.
    pub(super) async fn fail(self) -> Result<()> {
        if self.delivery.is_settled() {
            return Ok(());
        }
        self.delivery.apply_action(self.delivery.build_failure_action(None)).await
    }

    /// Starts a transaction that also acknowledges the message.
    pub fn transaction(&self) -> TaskTransaction<'_> {
        TaskTransaction::new(&self.delivery)
    }
}

impl fmt::Debug for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Task").field("path", self.path()).field("attempt_count", &self.attempt_count()).finish()
    }
}
