//! The commands and the state that a caller shares with its driver.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use tokio::sync::Notify;
use zk_recipes_engine::{AcquireOptions, CallerId, Failure, Layout, Name, QueueConfig};

use crate::path::ZkPath;
use crate::session::{ConnectionId, Lease, LossCause, ResolvedPath, SessionName, Term};
use crate::telemetry;

/// Identifies the driver's queue for one lock path, layout and policy. Ids start at 1, and are never reused.
pub(super) type QueueId = u64;

pub(super) enum Command {
    Acquire(AcquireCommand),
    Leave(Arc<SharedAcquireState>),
    Downgrade(Arc<SharedAcquireState>),
    /// A request of another queue has deleted this node.
    Replaced(Arc<SharedAcquireState>, Name),
}

pub(super) struct AcquireCommand {
    pub lock_path: Arc<ResolvedPath>,
    pub config: QueueConfig,
    pub options: AcquireOptions,
    pub shared_state: Arc<SharedAcquireState>,
}

#[derive(Clone)]
pub(super) struct Grant {
    pub path: ZkPath,
    pub session_id: Option<i64>,
    pub node: Name,
    pub layout: Layout,
    pub token: u64,
    pub lease: Arc<Lease>,
    pub term: Term,
    /// True if this queue has recently waited for another session.
    pub is_contended: bool,
}

/// The state of one acquire, from its request to its release. The driver and the caller both advance it.
#[derive(Default)]
pub(super) struct AcquireState {
    grant: Option<Grant>,
    /// The latest connection on which the granted node was validated.
    validated_on: ConnectionId,
    failure: Option<Failure>,
    is_downgrade_requested: bool,
    is_downgraded: bool,
    loss: Option<LossCause>,
    /// A loss to log after the mutex is unlocked, because a thread that prints a guard holds the output lock while it
    /// reads this state.
    unreported_loss: Option<Box<(Grant, LossCause)>>,
    is_released: bool,
    /// Whether the caller is about to have its node replaced. The node's deletion is then not a loss.
    is_being_replaced: bool,
    release_outcome: Option<Result<(), Failure>>,
}

impl AcquireState {
    pub fn grant(&self) -> Option<&Grant> {
        self.grant.as_ref()
    }

    pub fn validated_on(&self) -> ConnectionId {
        self.validated_on
    }

    pub fn failure(&self) -> Option<&Failure> {
        self.failure.as_ref()
    }

    pub fn loss(&self) -> Option<LossCause> {
        self.loss
    }

    pub fn is_downgrade_requested(&self) -> bool {
        self.is_downgrade_requested
    }

    pub fn is_downgraded(&self) -> bool {
        self.is_downgraded
    }

    pub fn is_released(&self) -> bool {
        self.is_released
    }

    pub fn is_being_replaced(&self) -> bool {
        self.is_being_replaced
    }

    /// Returns `None` while the acquire is waiting.
    pub fn get_acquire_outcome(&self) -> Option<Result<Grant, Failure>> {
        self.grant.clone().map(Ok).or_else(|| self.failure.clone().map(Err))
    }

    /// Returns `None` until the release has completed or failed.
    pub fn get_release_outcome(&self) -> Option<Result<(), Failure>> {
        self.release_outcome.clone().or_else(|| self.failure.clone().map(Err))
    }

    pub fn record_grant(&mut self, grant: Grant, connection_id: ConnectionId) {
        self.grant = Some(grant);
        self.validated_on = connection_id;
    }

    /// Records that the granted node was validated on the connection `connection_id`.
    pub fn record_validation(&mut self, connection_id: ConnectionId) {
        self.validated_on = connection_id;
    }

    pub fn begin_downgrade(&mut self) {
        self.is_downgrade_requested = true;
    }

    pub fn complete_downgrade(&mut self) {
        self.is_downgraded = true;
    }

    pub fn begin_replacement(&mut self) {
        self.is_being_replaced = true;
    }

    /// Returns false if the release has already begun.
    pub fn begin_release(&mut self) -> bool {
        self.check_lease_expiry();
        !std::mem::replace(&mut self.is_released, true)
    }

    pub fn complete_release(&mut self, outcome: Result<(), Failure>) {
        self.release_outcome = Some(outcome);
    }

    /// Records the loss of the claim. The first cause is kept, and an expired lease takes precedence over `cause`.
    pub fn record_loss(&mut self, cause: LossCause) {
        let cause = self.grant.as_ref().and_then(|grant| grant.lease.get_loss_cause(grant.term)).unwrap_or(cause);
        let should_report =
            self.loss.is_none() && !self.is_released && !self.is_being_replaced && cause != LossCause::Closed;
        self.loss.get_or_insert(cause);
        if should_report && self.unreported_loss.is_none() {
            self.unreported_loss = self.grant.clone().map(|grant| Box::new((grant, cause)));
        }
    }

    /// Records a loss if the lease has expired. No other event reports that to a holder.
    pub fn check_lease_expiry(&mut self) {
        if let Some(cause) = self.grant.as_ref().and_then(|grant| grant.lease.get_loss_cause(grant.term)) {
            self.record_loss(cause);
        }
    }

    pub fn record_failure(&mut self, failure: Failure) {
        self.failure = Some(failure);
        self.record_loss(LossCause::Failed);
    }
}

pub(super) struct SharedAcquireState {
    pub caller: CallerId,
    /// Only the driver accesses it.
    queue_id: AtomicU64,
    pub state: Mutex<AcquireState>,
    changed: Notify,
}

impl SharedAcquireState {
    pub fn new(caller: CallerId) -> Self {
        Self { caller, queue_id: AtomicU64::new(0), state: Mutex::default(), changed: Notify::new() }
    }

    pub fn queue_id(&self) -> QueueId {
        self.queue_id.load(Ordering::Relaxed)
    }

    pub fn set_queue_id(&self, id: QueueId) {
        self.queue_id.store(id, Ordering::Relaxed);
    }

    /// Applies `update`, wakes the waiters, and logs a loss that `update` has recorded.
    pub fn update<T>(&self, update: impl FnOnce(&mut AcquireState) -> T) -> T {
        let (outcome, unreported_loss) = {
            let state = &mut *self.state.lock();
            let outcome = update(state);
            (outcome, state.unreported_loss.take())
        };
        self.changed.notify_waiters();
        if let Some((Grant { path, session_id, token, .. }, cause)) = unreported_loss.as_deref() {
            let session = SessionName(*session_id);
            tracing::warn!(%session, %path, token, cause = cause.to_string(), "lock lost");
            telemetry::LOSSES.increment(&[("cause", cause.label())]);
        }
        outcome
    }

    /// Waits until `get_outcome` returns `Some`, and returns that value.
    pub async fn wait_until<T>(&self, get_outcome: impl Fn(&AcquireState) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(outcome) = get_outcome(&self.state.lock()) {
                return outcome;
            }
            changed.await;
        }
    }
}
