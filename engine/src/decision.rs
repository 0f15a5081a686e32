//! Decides the next step of each local waiter from a new listing.
//!
//! # Early claims
//! A writer that yields only to the writer that holds the lock need not be parked, because the holder blocks it anyway.
//! It keeps or regains its claim, which removes a transaction from the handover. This must not change the order: had
//! the writer stayed parked, later claims would be ahead of it. So it parks again if a later claim does not yield to
//! it.

use zk_recipes_policies::Mode;

use crate::candidates::YieldCandidates;
use crate::config::{PolicyPanicked, QueueConfig};
use crate::grant::{Proof, is_blocked};
use crate::listing::QueueListing;
use crate::local::{LocalContender, Phase};
use crate::names::NodeName;
use crate::parking::{ParkedTargets, Parking};
use crate::protocol::Failure;
use crate::view::View;

pub(crate) enum Decision<'a> {
    /// The waiter stays queued.
    Wait,
    Grant(Proof),
    /// The waiter parks, or stays parked, until `target` is deleted.
    Yield {
        target: NodeName<'a>,
        /// The claim ahead of `target`, after whose deletion the waiter may be able to claim early.
        holder: Option<NodeName<'a>>,
    },
    /// As `Yield`, but a write of this session is still to be applied that could close a cycle. The waiter must be
    /// evaluated again with a later listing.
    YieldAndList {
        target: NodeName<'a>,
    },
    /// The waiter yields only to the holder, and keeps or regains its claim.
    ClaimEarly,
    /// The waiter has no yield target, but needs a new claim: an unconfirmed park could delete this one, or it is an
    /// early claim that later claims must bypass.
    ParkAgain,
    Unpark,
    Fail(Failure),
}

impl Decision<'_> {
    pub fn requires_parked_node(&self) -> bool {
        matches!(self, Self::Yield { .. } | Self::YieldAndList { .. } | Self::ParkAgain)
    }
}

/// Evaluates waiters against one listing.
pub(crate) struct Evaluator<'a> {
    config: QueueConfig,
    /// In queue order.
    claims: &'a [NodeName<'a>],
    candidates: YieldCandidates<'a>,
    previous_targets: ParkedTargets,
    /// True if a local node is ignored here that other sessions may still see.
    has_pending_delete: bool,
}

impl<'a> Evaluator<'a> {
    /// Also resets `parking` for this listing.
    pub fn new(
        listing: &'a QueueListing<'a>,
        has_pending_delete: bool,
        parking: &mut Parking,
        config: &QueueConfig,
    ) -> Self {
        let candidates = YieldCandidates::new(listing, config);
        let previous_targets = parking.reset(listing, candidates.get_last_parked());
        Self { config: config.clone(), claims: listing.claims(), candidates, previous_targets, has_pending_delete }
    }

    /// `view` must come from the same listing. A waiter that fails is no yield target for those evaluated later.
    pub fn evaluate(&mut self, waiter: &LocalContender, view: &View, parking: &Parking) -> Decision<'a> {
        let decision = self.decide(waiter, view, parking).unwrap_or(Decision::Fail(Failure::PolicyPanicked));
        if matches!(decision, Decision::Fail(_)) {
            self.candidates.remove(&waiter.contender());
            self.has_pending_delete = true;
        }
        decision
    }

    fn decide(
        &mut self,
        waiter: &LocalContender,
        view: &View,
        parking: &Parking,
    ) -> Result<Decision<'a>, PolicyPanicked> {
        let previous_target = self.previous_targets.get(&waiter.id);
        if let Some(target) = previous_target.and_then(|(ticket, name)| self.candidates.get(*ticket, name)) {
            return Ok(Decision::Yield { target, holder: None });
        }
        let target = self.candidates.find_target(&waiter.contender(), |_| true)?;
        if !waiter.options.waits && (target.is_some() || is_blocked(waiter, view, &self.config)) {
            return Ok(Decision::Fail(Failure::Busy));
        }
        Ok(match target {
            Some(target) => self.decide_with_target(waiter, target, parking)?,
            None if waiter.phase == Phase::Parked => Decision::Unpark,
            None if waiter.has_unconfirmed_park => Decision::ParkAgain,
            None if waiter.is_early_claim && !self.do_later_claims_yield(waiter)? => Decision::ParkAgain,
            None => Proof::from_listing(waiter, view, &self.config).map_or(Decision::Wait, Decision::Grant),
        })
    }

    fn decide_with_target(
        &mut self,
        waiter: &LocalContender,
        target: NodeName<'a>,
        parking: &Parking,
    ) -> Result<Decision<'a>, PolicyPanicked> {
        if target.is_parked() {
            let contender = waiter.contender();
            if waiter.phase == Phase::Parked
                && let Some(cycle) = self.candidates.find_cycle(contender, target.contender())?
            {
                return Ok(Decision::Fail(Failure::PolicyCycle(cycle)));
            }
            let has_pending_write = waiter.phase == Phase::Queued || self.has_pending_delete;
            if has_pending_write && self.candidates.has_yielding_waiter(&contender)? {
                return Ok(Decision::YieldAndList { target });
            }
        }
        let may_claim_early = parking.allows_early_claim() && waiter.options.mode == Mode::Write;
        Ok(match *self.claims {
            [holder, ..] if may_claim_early && holder == target && self.is_next_writer(waiter, &holder)? => {
                Decision::ClaimEarly
            }
            [holder, second, ..] if may_claim_early && second == target && *holder.text != *waiter.node().name => {
                Decision::Yield { target, holder: Some(holder) }
            }
            _ => Decision::Yield { target, holder: None },
        })
    }

    /// Returns true if `waiter` yields only to the first claim, `holder`, and all other claims yield to `waiter`.
    ///
    /// `holder` must have no yield target. Otherwise it may be about to park, and the members of a cycle would claim
    /// early behind each other forever.
    fn is_next_writer(&self, waiter: &LocalContender, holder: &NodeName) -> Result<bool, PolicyPanicked> {
        Ok(waiter.early_parked_behind != Some(holder.ticket)
            && self.candidates.find_target(&waiter.contender(), |node| node != holder)?.is_none()
            && self.candidates.find_target(&holder.contender(), |_| true)?.is_none()
            && self.do_all_yield(&self.claims[1..], waiter)?)
    }

    fn do_later_claims_yield(&self, waiter: &LocalContender) -> Result<bool, PolicyPanicked> {
        let later_index = self.claims.partition_point(|claim| claim.sequence() <= waiter.node().sequence);
        self.do_all_yield(&self.claims[later_index..], waiter)
    }

    /// Returns true if each of `claims` yields to `waiter`, or is its own.
    fn do_all_yield(&self, claims: &[NodeName], waiter: &LocalContender) -> Result<bool, PolicyPanicked> {
        for claim in claims.iter().filter(|claim| *claim.text != *waiter.node().name) {
            if !self.config.yields_to(&claim.contender(), &waiter.contender())? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
