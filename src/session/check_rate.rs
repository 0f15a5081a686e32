//! The rate limit that all background checks of one handle share.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::OwnedMutexGuard;

use crate::time::{BootInstant, sleep};

/// The minimum interval between two checks of one node.
pub(crate) const CHECK_INTERVAL: Duration = Duration::from_secs(10);
/// The part of the handle's schedule that one check takes: 25 checks per second.
const SLOT_DURATION: Duration = Duration::from_millis(40);
/// The number of checks after which a [`LowPriorityPermit`] must be released.
pub(crate) const MAX_CHECKS_PER_PERMIT: usize = 1_000;

/// Assigns time slots to checks. Locks reserve slots directly. All other checks share one [`LowPriorityPermit`], so
/// they occupy at most one slot ahead of a lock's check, however many are due.
#[derive(Clone, Default)]
pub(crate) struct CheckRateLimiter {
    next_slot: Arc<parking_lot::Mutex<BootInstant>>,
    low_priority: Arc<tokio::sync::Mutex<()>>,
}

/// The exclusive right to reserve slots for low-priority checks.
pub(crate) struct LowPriorityPermit {
    limiter: CheckRateLimiter,
    _guard: OwnedMutexGuard<()>,
}

impl CheckRateLimiter {
    /// Reserves `slot_count` consecutive slots, and waits until the first begins.
    pub(super) async fn wait_for_slots(&self, slot_count: usize) {
        let start = {
            let mut next_slot = self.next_slot.lock();
            let start = BootInstant::now().max(*next_slot);
            *next_slot = start + SLOT_DURATION * slot_count as u32;
            start
        };
        sleep(start.remaining()).await;
    }

    /// Waits for the permit, in FIFO order.
    pub async fn acquire_low_priority(&self) -> LowPriorityPermit {
        let guard = self.low_priority.clone().lock_owned().await;
        LowPriorityPermit { limiter: self.clone(), _guard: guard }
    }
}

impl LowPriorityPermit {
    pub async fn wait_for_slot(&mut self) {
        self.limiter.wait_for_slots(1).await;
    }
}
