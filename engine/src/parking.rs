//! The state that parked contenders keep between listings. Sends no requests.

use std::mem;

use rustc_hash::{FxHashMap, FxHashSet};
use zk_recipes_policies::{Contender, Mode};

use crate::config::QueueConfig;
use crate::identities::ContenderId;
use crate::listing::QueueListing;
use crate::names::{Name, NodeName};
use crate::protocol::AcquireOptions;
use crate::schemes::Layout;

/// The number of listings after one with a reader during which no writer claims early. An early claim must park again
/// before a reader behind it is granted, which would delay the readers of a mixed workload.
const EARLY_CLAIM_COOLDOWN_LISTINGS: u32 = 128;

/// The contender that a parked contender waits for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum YieldTarget {
    /// Needs no watch.
    Local(ContenderId),
    Remote(Name),
}

/// The ticket and the name of the parked node that each local waiter yields to.
pub(crate) type ParkedTargets = FxHashMap<ContenderId, (i32, Name)>;

#[derive(Clone, Debug, Default)]
pub(crate) struct Parking {
    /// The contenders whose departure requires a new listing.
    yield_targets: FxHashSet<YieldTarget>,
    /// The remote yield targets of the last listing, until their watches are requested.
    unwatched_targets: Vec<Name>,
    parked_targets: ParkedTargets,
    /// The parked contender that may claim early, according to the last listing.
    next_writer: Option<ContenderId>,
    /// The number of listings until early claims are allowed again.
    listings_until_early_claim: u32,
    /// The latest parked candidate in the last listing, which is likely to remain for some time.
    last_parked: Option<(Name, Contender)>,
    /// True if a create behind `last_parked` failed. The next creates make claims, which bounds the retries.
    has_prediction_failed: bool,
}

impl Parking {
    /// Clears the yield targets, because each listing evaluates every waiter again. Returns the previous parked
    /// targets.
    pub fn reset(&mut self, listing: &QueueListing, last_parked: Option<NodeName>) -> ParkedTargets {
        self.yield_targets.clear();
        self.unwatched_targets.clear();
        self.next_writer = None;
        self.last_parked = last_parked.map(|node| (node.text.into(), node.contender()));
        let has_reader = listing.nodes.iter().any(|node| node.mode == Mode::Read);
        self.listings_until_early_claim =
            if has_reader { EARLY_CLAIM_COOLDOWN_LISTINGS } else { self.listings_until_early_claim.saturating_sub(1) };
        mem::take(&mut self.parked_targets)
    }

    pub fn add_yield_target(&mut self, yield_target: YieldTarget) {
        if let YieldTarget::Remote(name) = &yield_target {
            self.unwatched_targets.push(name.clone());
        }
        self.yield_targets.insert(yield_target);
    }

    /// Omits the targets whose departure has been observed since the listing.
    pub fn take_unwatched_targets(&mut self) -> Vec<Name> {
        let mut names = mem::take(&mut self.unwatched_targets);
        names.retain(|name| self.yield_targets.contains(&YieldTarget::Remote(name.clone())));
        names
    }

    /// Returns true if a parked contender was waiting for `yield_target`.
    pub fn remove_yield_target(&mut self, yield_target: &YieldTarget) -> bool {
        self.yield_targets.remove(yield_target)
    }

    /// Records that `waiter` yields to the parked node `target`, so that the next listing need not search for a target.
    pub fn record_parked_target(&mut self, waiter: ContenderId, target: (i32, Name)) {
        self.parked_targets.insert(waiter, target);
    }

    /// Returns true if no recent listing had a reader, and no local contender is about to claim early.
    pub fn allows_early_claim(&self) -> bool {
        self.listings_until_early_claim == 0 && self.next_writer.is_none()
    }

    pub fn has_predictions(&self) -> bool {
        self.last_parked.is_some() || self.listings_until_early_claim > 0
    }

    pub fn set_next_writer(&mut self, id: ContenderId) {
        self.next_writer = Some(id);
    }

    pub fn take_next_writer(&mut self) -> Option<ContenderId> {
        self.next_writer.take()
    }

    pub fn forget(&mut self, name: &Name) {
        self.last_parked.take_if(|(parked, _)| parked == name);
    }

    /// Returns a node that a new contender with `options` would yield to. If that node still exists, the contender can
    /// be created parked, which saves a write. A wrong prediction is safe, because a listing evaluates the contender
    /// afterwards.
    pub fn predict_yield_target(&self, options: &AcquireOptions, config: &QueueConfig) -> Option<Name> {
        // Such a node ends in a sequence number. In an election, earlier releases would take it for a foreign claim.
        let can_create_parked = options.waits && options.resumes.is_none() && config.layout != Layout::Latch;
        let (name, yield_target) =
            self.last_parked.as_ref().filter(|_| can_create_parked && !self.has_prediction_failed)?;
        let new_contender = Contender::new(options.mode, yield_target.ticket().saturating_add(1), options.priority);
        config.yields_to(&new_contender, yield_target).unwrap_or(false).then(|| name.clone())
    }

    pub fn set_prediction_failed(&mut self, has_prediction_failed: bool) {
        self.has_prediction_failed = has_prediction_failed;
    }
}
