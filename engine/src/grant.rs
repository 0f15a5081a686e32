//! The only module that grants claims.
//!
//! A claim may be granted if it existed at a time when nothing blocked it, and the session's lease is live. The first
//! condition has two proofs, which are the only ways to construct a [`Proof`].

use zk_recipes_policies::Mode;

use crate::config::QueueConfig;
use crate::contenders::Contenders;
use crate::identities::ContenderId;
use crate::local::LocalContender;
use crate::view::View;
use crate::watches::Watches;

pub(crate) struct Proof {
    id: ContenderId,
    token: u64,
}

impl Proof {
    /// `view` must come from the listing that was just received, and in which the claim has no yield target. A listing
    /// is an atomic snapshot of the claim and its blockers.
    pub fn from_listing(local: &LocalContender, view: &View, config: &QueueConfig) -> Option<Self> {
        Self::new_if_unblocked(local, view, config)
    }

    /// Requires that the watch on the claim has not fired, although the deletion events of all its blockers have
    /// arrived. Events are ordered, so the claim outlived its blockers.
    pub fn from_own_watch(
        local: &LocalContender,
        view: &View,
        watches: &Watches,
        config: &QueueConfig,
    ) -> Option<Self> {
        let is_proven = watches.is_set(&local.node().name) && !needs_listing(local, view, config);
        Self::new_if_unblocked(local, view, config).filter(|_| is_proven)
    }

    fn new_if_unblocked(local: &LocalContender, view: &View, config: &QueueConfig) -> Option<Self> {
        let is_unblocked = view.contains(&local.node().name) && !is_blocked(local, view, config);
        is_unblocked.then_some(Self { id: local.id, token: local.node().token? })
    }
}

pub(crate) fn is_blocked(local: &LocalContender, view: &View, config: &QueueConfig) -> bool {
    // For a semaphore, this counts the earlier leases and Curator counts all. Both are safe, since the newest holder
    // has counted every other.
    let capacity = config.permits().map_or(1, |permits| permits.saturating_sub(view.other_child_count()));
    view.blockers(local.id, local.sequence(), local.options.mode).take(capacity).count() == capacity
}

/// Returns true for non-waiting acquires, semaphores and modes that may yield: only a listing can decide them.
pub(crate) fn is_decided_by_listing(local: &LocalContender, config: &QueueConfig) -> bool {
    !local.options.waits || config.permits().is_some() || config.may_yield(local.options.mode)
}

pub(crate) fn needs_listing(local: &LocalContender, view: &View, config: &QueueConfig) -> bool {
    is_decided_by_listing(local, config) || (local.options.mode == Mode::Write && view.may_miss_read_node())
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Grants {
    pub is_lease_live: bool,
    /// The contender that was granted since the last tick, which is likely to release soon.
    recent_holder: Option<ContenderId>,
}

impl Grants {
    pub fn grant(&mut self, Proof { id, token }: Proof, contenders: &mut Contenders) {
        assert!(self.is_lease_live, "a grant requires a live lease");
        contenders.mark_holding(id, token);
        self.recent_holder = Some(id);
    }

    pub fn recent_holder<'a>(&self, contenders: &'a Contenders) -> Option<&'a LocalContender> {
        contenders.get(self.recent_holder?).filter(|holder| holder.phase.is_holding())
    }

    pub fn on_tick(&mut self) {
        self.recent_holder = None;
    }
}
