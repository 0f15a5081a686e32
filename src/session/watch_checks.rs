//! The background check behind every one-shot watch.
//!
//! A server consumes a watch without sending its event if the client may not read the node, and never reports a change
//! of ACL. The connection therefore reads the stat of each watched node periodically.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::join_all;
use parking_lot::Mutex;

use super::check_rate::{CHECK_INTERVAL, CheckRateLimiter, MAX_CHECKS_PER_PERMIT};
use crate::client::{RequestResult, Requests, WatchedNode};
use crate::time::{BootInstant, sleep};

/// The delay before an unreadable node is read again. No check is due sooner after its registration.
const UNREADABLE_INTERVAL: Duration = Duration::from_secs(1);
/// The number of slots that locks get for each slot of a cache, while both have checks due.
const LOCK_CHECKS_PER_BATCH: usize = 4;

/// The pending checks of one connection.
#[derive(Default)]
pub(super) struct WatchChecks {
    locks: Arc<CheckQueue>,
    others: Arc<CheckQueue>,
}

#[derive(Default)]
struct CheckQueue(Mutex<QueueState>);

#[derive(Default)]
struct QueueState {
    next_id: u64,
    checks: BTreeMap<u64, Check>,
}

struct Check {
    due: BootInstant,
    /// `None` for an unreadable node, which has no watch. Its owner is notified without a request.
    node: Option<WatchedNode>,
    /// Dropping it notifies the [`CheckHandle`].
    _notifier: oneshot::Sender<()>,
}

/// Resolves when the owner must read its node again. Dropping it cancels the check.
pub(super) struct CheckHandle {
    queue: Arc<CheckQueue>,
    id: u64,
    notification: oneshot::Receiver<()>,
}

impl WatchChecks {
    pub fn register(&self, node: WatchedNode) -> CheckHandle {
        let queue = if node.is_lock { &self.locks } else { &self.others };
        queue.insert(Some(node), CHECK_INTERVAL)
    }

    pub fn register_unreadable(&self) -> CheckHandle {
        self.others.insert(None, UNREADABLE_INTERVAL)
    }

    /// Runs the checks as they become due.
    pub async fn run(&self, requests: &Requests, limiter: &CheckRateLimiter) -> RequestResult<Infallible> {
        tokio::select! {
            never = self.check_locks(requests, limiter) => Ok(never),
            never = self.check_others(requests, limiter) => Ok(never),
        }
    }

    async fn check_locks(&self, requests: &Requests, limiter: &CheckRateLimiter) -> Infallible {
        loop {
            let mut due_ids = self.locks.wait_until_due().await.into_iter();
            loop {
                let pending_ids = due_ids.by_ref().filter(|id| self.locks.contains(*id));
                let batch: Vec<_> = pending_ids.take(LOCK_CHECKS_PER_BATCH).collect();
                if batch.is_empty() {
                    break;
                }
                limiter.wait_for_slots(batch.len()).await;
                join_all(batch.into_iter().map(|id| self.locks.run_check(id, requests))).await;
            }
        }
    }

    async fn check_others(&self, requests: &Requests, limiter: &CheckRateLimiter) -> Infallible {
        loop {
            let due_ids = self.others.wait_until_due().await;
            for batch in due_ids.chunks(MAX_CHECKS_PER_PERMIT) {
                let mut permit = limiter.acquire_low_priority().await;
                for &id in batch.iter().filter(|id| self.others.contains(**id)) {
                    permit.wait_for_slot().await;
                    self.others.run_check(id, requests).await;
                }
            }
        }
    }
}

impl CheckQueue {
    fn insert(self: &Arc<Self>, node: Option<WatchedNode>, delay: Duration) -> CheckHandle {
        let (notifier, notification) = oneshot::channel();
        let mut state = self.0.lock();
        let id = state.next_id;
        state.next_id += 1;
        state.checks.insert(id, Check { due: BootInstant::now() + delay, node, _notifier: notifier });
        CheckHandle { queue: self.clone(), id, notification }
    }

    fn contains(&self, id: u64) -> bool {
        self.0.lock().checks.contains_key(&id)
    }

    fn remove(&self, id: u64) {
        let check = self.0.lock().checks.remove(&id);
        // Dropping the check wakes its owner, so the mutex must be unlocked first.
        drop(check);
    }

    /// Returns the ids of all due checks. It polls, so that registering a watch wakes no task and sets no timer.
    async fn wait_until_due(&self) -> Vec<u64> {
        loop {
            let now = BootInstant::now();
            let mut next_poll = now + UNREADABLE_INTERVAL;
            let mut due_ids = Vec::new();
            for (id, check) in &self.0.lock().checks {
                next_poll = next_poll.min(check.due);
                if check.due <= now {
                    due_ids.push(*id);
                }
            }
            if !due_ids.is_empty() {
                return due_ids;
            }
            sleep(next_poll - now).await;
        }
    }

    /// Schedules the next check if the node is unchanged, and otherwise notifies the owner.
    async fn run_check(&self, id: u64, requests: &Requests) {
        let node = self.0.lock().checks.get(&id).and_then(|check| check.node.clone());
        let is_unchanged = match node {
            Some(node) => requests.check_stat(&node.path).await.is_ok_and(|stat| node.is_unchanged(stat)),
            None => false,
        };
        if !is_unchanged {
            self.remove(id);
        } else if let Some(check) = self.0.lock().checks.get_mut(&id) {
            check.due = BootInstant::now() + CHECK_INTERVAL;
        }
    }
}

impl Future for CheckHandle {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        self.notification.poll_unpin(cx).map(drop)
    }
}

impl Drop for CheckHandle {
    fn drop(&mut self) {
        self.notification.close();
        self.queue.remove(self.id);
    }
}
