//! `WeakGuard`: a handle that can end a guard, but does not keep it held.

use std::sync::{Arc, Weak};

use super::acquire_state::SharedAcquireState;
use super::claim::Claim;
use super::contention::ContentionWatcher;
use crate::session::LossCause;

pub(crate) struct WeakGuard {
    claim: Weak<Claim>,
    shared_state: Arc<SharedAcquireState>,
}

impl WeakGuard {
    pub(super) fn new(claim: &Arc<Claim>) -> Self {
        Self { claim: Arc::downgrade(claim), shared_state: claim.entry.shared_state.clone() }
    }

    /// Makes the guard lost with `cause`, and only then deletes its node.
    pub fn force_release(&self, cause: LossCause) {
        if let Some(claim) = self.claim.upgrade() {
            self.shared_state.update(|state| state.record_loss(cause));
            claim.entry.leave();
        }
    }

    /// Returns why the guard was lost, also after it has been dropped.
    pub fn get_loss_cause(&self) -> Option<LossCause> {
        let recorded_cause = self.shared_state.state.lock().loss();
        recorded_cause.or_else(|| self.claim.upgrade()?.loss())
    }

    /// Resolves when another contender waits for the guard, or if that has been dropped.
    pub async fn wait_for_waiter(&self) {
        if let Some(watcher) = self.claim.upgrade().map(|claim| ContentionWatcher::new(&claim)) {
            watcher.wait_for_waiter().await;
        }
    }
}
