//! Tracks whether any holder or waiter depends on the lease.

use std::sync::Arc;

/// While the lease is required, heartbeats are writes, and reads in flight are limited.
#[derive(Default)]
pub(in crate::session) struct LeaseDemand(Arc<()>);

/// Requires the lease until it is dropped.
pub(crate) struct LeaseRequirement {
    _reference: Arc<()>,
}

impl LeaseDemand {
    pub fn require_lease(&self) -> LeaseRequirement {
        LeaseRequirement { _reference: self.0.clone() }
    }

    pub fn is_required(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}
