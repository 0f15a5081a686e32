//! `Claim`: a granted entry in a lock queue.

use std::sync::Arc;

use super::acquire_state::{AcquireState, Grant};
use super::failures::convert_failure;
use super::registry::CallerHandle;
use crate::error::{Error, Result};
use crate::lock::GuardState;
use crate::session::{LeaseStatus, LossCause, ResolvedPath};
use crate::telemetry::Stopwatch;

/// A granted queue entry, which is released on drop. The guards of a cached lock share one.
pub(crate) struct Claim {
    pub(super) lock_path: Arc<ResolvedPath>,
    pub(super) entry: CallerHandle,
    pub(super) grant: Grant,
    /// The `lock_hold` span, which is closed with the claim.
    pub(super) span: tracing::Span,
    pub(super) _stopwatch: Option<Stopwatch>,
}

impl Claim {
    /// Returns the path of the granted node.
    pub(super) fn get_node_path(&self) -> ResolvedPath {
        self.lock_path.child(&self.grant.node)
    }

    pub(super) fn state(&self) -> GuardState {
        let state = self.entry.shared_state.state.lock();
        if state.loss().is_some() || state.is_released() {
            return GuardState::Lost;
        }
        match self.grant.lease.get_status(self.grant.term, state.validated_on()) {
            LeaseStatus::Confirmed => GuardState::Held,
            LeaseStatus::Unconfirmed => GuardState::Doubtful,
            LeaseStatus::Expired => GuardState::Lost,
        }
    }

    pub(super) fn loss(&self) -> Option<LossCause> {
        self.entry.shared_state.state.lock().loss().or_else(|| self.grant.lease.get_loss_cause(self.grant.term))
    }

    /// Unlike [`loss`](Self::loss), this ignores a lease that has expired after the release.
    pub(super) fn is_lost_while_held(&self) -> bool {
        let state = self.entry.shared_state.state.lock();
        state.loss().is_some() || (!state.is_released() && self.grant.lease.get_loss_cause(self.grant.term).is_some())
    }

    /// Resolves when the claim is lost or released.
    pub(super) fn wait_until_ended(&self) -> impl Future<Output = ()> + Send + 'static + use<> {
        let shared_state = self.entry.shared_state.clone();
        let Grant { lease, term, .. } = self.grant.clone();
        async move {
            let has_ended = |state: &AcquireState| state.loss().is_some() || state.is_released();
            tokio::select! {
                () = shared_state.wait_until(move |state| has_ended(state).then_some(())) => {}
                () = lease.wait_until_expired(term) => {}
            }
        }
    }

    /// Waits for the outcome of a requested downgrade.
    pub(super) async fn wait_until_downgraded(&self) -> Result<()> {
        let shared_state = &self.entry.shared_state;
        let done = async {
            tokio::select! {
                () = shared_state.wait_until(|state| state.is_downgraded().then_some(())) => {}
                () = self.wait_until_ended() => {}
            }
        };
        self.lock_path.run_unless_unreachable(done).await?;
        let failure = shared_state.state.lock().failure().cloned();
        match failure {
            Some(failure) => Err(convert_failure(&self.lock_path.path, failure)),
            None => self.check_not_lost(),
        }
    }

    pub(super) async fn release(&self) -> Result<()> {
        self.entry.leave();
        let release_outcome = self.entry.shared_state.wait_until(|state| state.get_release_outcome());
        let outcome = self.lock_path.run_unless_unreachable(release_outcome).await?;
        outcome.map_err(|failure| convert_failure(&self.lock_path.path, failure))
    }

    /// Returns [`Error::Lost`] if the claim is lost.
    pub(super) fn check_not_lost(&self) -> Result<()> {
        (self.state() != GuardState::Lost).ok_or_else(|| Error::Lost { path: self.lock_path.path.clone() })
    }
}
