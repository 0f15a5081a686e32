//! `Shard`: the guard of one shard.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::sync::SetOnce;
use tokio_util::sync::CancellationToken;

use crate::recipes::supervision::{CallOutcome, HandlerResult, Job, run_guarded};
use crate::{Guard, Result};

/// A shard and the [`Guard`] of its lock. If it is dropped or lost while it is still assigned to this member, the
/// member acquires it again. Dropping it within 100 ms counts as a failure, and delays that by a backoff.
#[must_use = "dropping a shard releases it at once"]
pub struct Shard {
    index: usize,
    guard: Guard,
    hold: Arc<HoldState>,
}

/// The state that a shard shares with the task that has locked it.
pub(super) struct HoldState {
    /// Cancelled when the shard should be released.
    pub handover: CancellationToken,
    /// Cancelled when the handover timeout expires.
    pub expiry: CancellationToken,
    /// True under `run`, which always sets `outcome`.
    is_supervised: AtomicBool,
    pub outcome: SetOnce<CallOutcome>,
}

impl HoldState {
    pub fn new(handover: CancellationToken) -> Self {
        Self {
            handover,
            expiry: CancellationToken::new(),
            is_supervised: AtomicBool::new(false),
            outcome: SetOnce::new(),
        }
    }

    pub fn is_supervised(&self) -> bool {
        self.is_supervised.load(Ordering::SeqCst)
    }
}

impl Shard {
    pub(super) fn new(index: usize, guard: Guard, hold: Arc<HoldState>) -> Self {
        Self { index, guard, hold }
    }

    /// Returns the shard's zero-based index.
    pub fn index(&self) -> usize {
        self.index
    }

    /// As [`Guard::contended`]. Also resolves when the shard is no longer assigned to this member, even if it has no
    /// next owner, as after a [`resize`](super::Shards::resize).
    pub fn contended(&self) -> impl Future<Output = ()> + Send + 'static + use<> {
        let handover = self.hold.handover.clone();
        let contended = self.guard.contended();
        async move {
            handover.run_until_cancelled(contended).await;
        }
    }

    /// Releases the shard's lock, as [`Guard::release`] does.
    pub async fn release(self) -> Result<()> {
        if !self.hold.is_supervised() {
            let _ = self.hold.outcome.set(CallOutcome::Succeeded);
        }
        self.guard.release().await
    }
}

/// A shard under [`Shards::run`](super::Shards::run).
pub(super) struct ShardJob(Shard);

impl ShardJob {
    pub fn new(shard: Shard) -> Self {
        shard.hold.is_supervised.store(true, Ordering::SeqCst);
        Self(shard)
    }
}

impl Drop for ShardJob {
    fn drop(&mut self) {
        let _ = self.0.hold.outcome.set(CallOutcome::Lost);
    }
}

impl Job for ShardJob {
    type Argument = Shard;

    fn create_argument(&self) -> Shard {
        let Shard { index, guard, hold } = &self.0;
        Shard::new(*index, guard.share(), hold.clone())
    }

    async fn run(self, token: CancellationToken, work: impl Future<Output = HandlerResult> + Send) -> Result<()> {
        let Shard { guard, hold, .. } = &self.0;
        // A handler that has released its guard can no longer lose it, but is still bounded by the timeout.
        let call = run_guarded(guard, &token, hold.handover.cancelled(), work);
        let outcome = hold.expiry.run_until_cancelled(call).await.unwrap_or(CallOutcome::Lost);
        let _ = hold.outcome.set(outcome);
        guard.release_all_handles().await;
        Ok(())
    }
}

impl Deref for Shard {
    type Target = Guard;

    fn deref(&self) -> &Guard {
        &self.guard
    }
}

impl fmt::Debug for Shard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Shard").field("index", &self.index).field("guard", &self.guard).finish()
    }
}
