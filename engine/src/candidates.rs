//! Applies the policy to one listing: selects yield targets, and finds cycles among parked contenders.

use rustc_hash::FxHashSet;
use zk_recipes_policies::{Contender, Mode};

use crate::config::{PolicyPanicked, QueueConfig};
use crate::listing::QueueListing;
use crate::names::NodeName;
use crate::yield_order::find_yield_target;

/// The contenders of one listing that a waiter might yield to.
pub(crate) struct YieldCandidates<'a> {
    config: QueueConfig,
    by_ticket: Vec<NodeName<'a>>,
    /// The tickets of local waiters that have failed since the listing was received.
    departed: FxHashSet<i32>,
    /// Parked contenders whose chain of parked yield targets is known to end.
    acyclic: FxHashSet<Contender>,
}

impl<'a> YieldCandidates<'a> {
    /// Excludes contenders under a different yielding policy, because two relations together could form a cycle.
    pub fn new(listing: &QueueListing<'a>, config: &QueueConfig) -> Self {
        let is_candidate = |node: &NodeName| {
            let is_compatible = !may_yield(node) || has_same_policy(node, config);
            config.ever_yields() && config.may_be_preferred(node.mode) && is_compatible
        };
        let mut by_ticket: Vec<_> = listing.nodes.iter().copied().filter(is_candidate).collect();
        by_ticket.sort_by_key(|node| node.ticket);
        Self { config: config.clone(), by_ticket, departed: FxHashSet::default(), acyclic: FxHashSet::default() }
    }

    pub fn remove(&mut self, contender: &Contender) {
        self.departed.insert(contender.ticket());
        self.acyclic.clear();
    }

    /// Returns the candidate whose node is `name`. `ticket` must be that node's. May return `None` if several
    /// nodes have that ticket, as after readers have resumed from one shared claim.
    pub fn get(&self, ticket: i32, name: &str) -> Option<NodeName<'a>> {
        let index = self.by_ticket.binary_search_by_key(&ticket, |node| node.ticket).ok()?;
        Some(self.by_ticket[index]).filter(|node| node.text == name && !self.departed.contains(&ticket))
    }

    pub fn get_last_parked(&self) -> Option<NodeName<'a>> {
        self.by_ticket.iter().copied().rfind(NodeName::is_parked)
    }

    /// Returns the node that `waiter` must wait for among those that satisfy `is_eligible`, or `None` if it yields to
    /// none of them.
    ///
    /// A later arrival never takes precedence over a parked target. So every process can compute which parked node
    /// another waiter watches, as [`find_cycle`](Self::find_cycle) requires.
    pub fn find_target(
        &self,
        waiter: &Contender,
        is_eligible: impl Fn(&NodeName) -> bool,
    ) -> Result<Option<NodeName<'a>>, PolicyPanicked> {
        let is_other = |node: &&NodeName| {
            node.ticket != waiter.ticket() && !self.departed.contains(&node.ticket) && is_eligible(node)
        };
        let to_candidate = |node: &NodeName<'a>| (*node, node.contender());
        let earlier_count = self.by_ticket.partition_point(|node| node.ticket < waiter.ticket());
        let earlier_same_mode = self.by_ticket[..earlier_count].iter().rev().filter(|node| node.mode == waiter.mode());
        // Latest first, because the latest claim is likely to leave last.
        let other_mode_claims =
            self.by_ticket.iter().rev().filter(|node| node.mode != waiter.mode() && !node.is_parked());
        let rest = self
            .by_ticket
            .iter()
            .filter(|node| if node.mode == waiter.mode() { node.ticket > waiter.ticket() } else { node.is_parked() });
        find_yield_target(
            &self.config,
            waiter,
            earlier_same_mode.filter(is_other).map(to_candidate),
            other_mode_claims.chain(rest).filter(is_other).map(to_candidate),
        )
    }

    /// Returns true if any candidate yields to `contender`.
    pub fn has_yielding_waiter(&self, contender: &Contender) -> Result<bool, PolicyPanicked> {
        for node in self.by_ticket.iter().rev().filter(|node| node.ticket != contender.ticket()) {
            if self.config.yields_to(&node.contender(), contender)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Follows the parked yield targets from `waiter` through `target`. If they lead back to `waiter`, returns that
    /// cycle, starting with `waiter`.
    ///
    /// A waiter calls this whenever it selects a parked target, and again once its session's parks and deletes are
    /// applied. So the member of a deadlocked cycle that calls it last has a listing with all members parked.
    pub fn find_cycle(
        &mut self,
        waiter: Contender,
        target: Contender,
    ) -> Result<Option<Vec<Contender>>, PolicyPanicked> {
        let mut chain = vec![waiter];
        let mut visited = FxHashSet::default();
        let mut next = Some(target);
        while let Some(current) = next.filter(|contender| !self.acyclic.contains(contender)) {
            if current == waiter {
                return Ok(Some(chain));
            }
            // This cycle does not include `waiter`. One of its own members fails.
            if !visited.insert(current) {
                return Ok(None);
            }
            chain.push(current);
            next = self.find_target(&current, |node| node.is_parked())?.map(|node| node.contender());
        }
        self.acyclic.extend(visited);
        Ok(None)
    }
}

/// Returns true if the claim `held` would yield to a conflicting contender that waits among `children`. Also returns
/// true if the policy panics, which the next acquire then reports.
pub fn is_outranked<'a>(children: impl IntoIterator<Item = &'a str>, held: &str, config: &QueueConfig) -> bool {
    let listing = QueueListing::new(children);
    let claim = listing.claims().iter().find(|claim| claim.text == held);
    claim.is_some_and(|claim| is_claim_outranked(claim, &listing, config))
}

/// Like [`is_outranked`], but returns false while the claim behind `held` is about to park. A release at that time
/// would briefly make that claim the first.
pub fn has_preferred_successor<'a>(
    children: impl IntoIterator<Item = &'a str>,
    held: &str,
    config: &QueueConfig,
) -> bool {
    let listing = QueueListing::new(children);
    let mut claims = listing.claims().iter().skip_while(|claim| claim.text != held);
    let is_held_outranked = claims.next().is_some_and(|claim| is_claim_outranked(claim, &listing, config));
    let will_park = |claim: &NodeName| {
        has_same_policy(claim, config) && claim.mode == Mode::Write && is_claim_outranked(claim, &listing, config)
    };
    is_held_outranked && !claims.next().is_some_and(will_park)
}

fn is_claim_outranked(claim: &NodeName, listing: &QueueListing, config: &QueueConfig) -> bool {
    // A try-acquire under this policy never waits, so it would not succeed `claim`.
    let is_try_acquire = |node: &NodeName| !may_yield(node) && has_same_policy(node, config);
    let is_conflicting_waiter = |node: &NodeName| {
        let is_behind = node.is_parked() || node.sequence() > claim.sequence();
        is_behind && node.mode.conflicts_with(claim.mode) && !is_try_acquire(node)
    };
    let target = YieldCandidates::new(listing, config).find_target(&claim.contender(), is_conflicting_waiter);
    !matches!(target, Ok(None))
}

fn has_same_policy(node: &NodeName, config: &QueueConfig) -> bool {
    node.metadata.is_some_and(|metadata| *metadata.policy == **config.policy_name())
}

fn may_yield(node: &NodeName) -> bool {
    node.metadata.is_some_and(|metadata| metadata.yields)
}
