//! Evaluates the local waiters against a new listing, and converts the decisions into requests.

use super::Coordinator;
use crate::decision::{Decision, Evaluator};
use crate::identities::ContenderId;
use crate::listing::QueueListing;
use crate::local::Phase;
use crate::names::NodeName;
use crate::parking::{Parking, YieldTarget};
use crate::protocol::Failure;
use crate::requests::ListingReason;
use crate::view::View;
use crate::writes;

impl Coordinator {
    pub(super) fn on_listing(&mut self, children: &[String], failure: Option<Failure>) {
        if children.len() > 1 {
            self.parent.retain();
        }
        self.contenders.reconcile(children);
        self.apply_effects();
        let mut has_pending_delete = false;
        let is_contending = |name: &&str| {
            let is_released = self.contenders.is_released(name);
            has_pending_delete |= is_released && self.is_leaving(name);
            !is_released
        };
        let listing = QueueListing::new(children.iter().map(String::as_str).filter(is_contending));
        if let Some(failure) = failure.or_else(|| listing.find_failure(self.config.layout.scheme())) {
            self.parking = Parking::default();
            self.view = View::default();
            self.contenders.fail_waiters(&failure);
            return;
        }
        self.view = View::new(&listing, |name| self.contenders.identities().owner(name));
        let mut evaluator = Evaluator::new(&listing, has_pending_delete, &mut self.parking, &self.config);
        let mut waiter_ids = self.contenders.get_ids_in_phase(Phase::Queued);
        waiter_ids.extend(self.contenders.get_ids_in_phase(Phase::Parked));
        let holder_ticket = listing.claims().first().map(|holder| holder.ticket);
        for id in waiter_ids {
            let decision = evaluator.evaluate(&self.contenders[id], &self.view, &self.parking);
            let is_early_claim = matches!(decision, Decision::ClaimEarly);
            self.apply_decision(decision, id);
            self.contenders.update_early_claim(id, is_early_claim, holder_ticket);
        }
    }

    fn apply_decision(&mut self, decision: Decision, id: ContenderId) {
        let Self { config, contenders, requests, parking, grants, .. } = self;
        let is_queued = contenders[id].phase == Phase::Queued;
        if is_queued && decision.requires_parked_node() {
            writes::send_park(id, contenders, requests, config);
        }
        match decision {
            Decision::Wait => {}
            Decision::Fail(failure) => contenders.fail(id, failure),
            Decision::Yield { target, holder } => {
                if !is_queued && target.is_parked() {
                    parking.record_parked_target(id, (target.ticket, target.text.into()));
                }
                for node in [target].iter().chain(&holder) {
                    self.add_yield_target(node);
                }
            }
            Decision::YieldAndList { target } => {
                requests.request_listing(ListingReason::NewNode);
                self.add_yield_target(&target);
            }
            Decision::ClaimEarly if !is_queued => parking.set_next_writer(id),
            Decision::ClaimEarly => {}
            Decision::ParkAgain => requests.request_listing(ListingReason::NewNode),
            Decision::Unpark => writes::send_unpark(id, contenders, requests, config),
            Decision::Grant(proof) if grants.is_lease_live => grants.grant(proof, contenders),
            Decision::Grant(_) => requests.request_listing(ListingReason::GrantDeferred),
        }
        self.apply_effects();
    }

    /// Arranges a new listing for when `node` is deleted or modified.
    fn add_yield_target(&mut self, node: &NodeName) {
        let yield_target = match self.contenders.identities().owner(node.text) {
            Some(owner) => YieldTarget::Local(owner),
            None => YieldTarget::Remote(node.text.into()),
        };
        self.parking.add_yield_target(yield_target);
    }

    /// Watches the remote yield targets of the last listing. These requests come last, because Nagle's algorithm delays
    /// all but the first request of a burst, and no handover waits for them.
    pub(super) fn watch_yield_targets(&mut self) {
        for name in self.parking.take_unwatched_targets() {
            self.watches.watch(&name, &mut self.requests);
        }
    }

    /// Sends the unpark of an early claim. Behind a local holder that is likely to release soon, it is sent with that
    /// holder's delete, which Nagle's algorithm would otherwise delay.
    pub(super) fn unpark_next_writer(&mut self) {
        if self.grants.recent_holder(&self.contenders).is_none()
            && let Some(id) = self.parking.take_next_writer()
            && self.contenders.get(id).is_some_and(|local| local.phase == Phase::Parked)
        {
            writes::send_unpark(id, &mut self.contenders, &mut self.requests, &self.config);
        }
    }
}
