//! Selects a waiter's yield target, both for nodes in ZooKeeper and for the local callers of a cached lock.

use zk_recipes_policies::Contender;

use crate::config::{PolicyPanicked, QueueConfig};

/// Returns the key of the first candidate that `waiter` yields to, or `None` if it yields to none.
///
/// `earlier_same_mode` has the earlier candidates of `waiter`'s mode, nearest first. They are checked before
/// `remaining`, so that waiters form a chain and wake one at a time. Neither iterator may contain `waiter`.
///
/// # Errors
/// If the policy panics. The waiter's acquire must then fail, because a grant could violate the policy's order.
pub(crate) fn find_yield_target<K>(
    config: &QueueConfig,
    waiter: &Contender,
    earlier_same_mode: impl Iterator<Item = (K, Contender)>,
    remaining: impl Iterator<Item = (K, Contender)>,
) -> Result<Option<K>, PolicyPanicked> {
    if !config.may_yield(waiter.mode()) {
        return Ok(None);
    }
    // Avoids a scan of all earlier candidates if none of them can have the waiter's mode.
    let earlier_same_mode = config.may_be_preferred(waiter.mode()).then_some(earlier_same_mode);
    for (key, candidate) in earlier_same_mode.into_iter().flatten().chain(remaining) {
        if config.yields_to(waiter, &candidate)? {
            return Ok(Some(key));
        }
    }
    Ok(None)
}
