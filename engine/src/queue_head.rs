//! Processes the first queued local claim between listings. Whatever blocks it also blocks the others, directly or
//! transitively.

use std::mem;

use zk_recipes_policies::Mode;

use crate::config::QueueConfig;
use crate::contenders::Contenders;
use crate::grant::{Grants, Proof, is_blocked, is_decided_by_listing, needs_listing};
use crate::local::{LocalContender, Phase};
use crate::names::Name;
use crate::protocol::Request;
use crate::requests::{PendingRequest, Requests};
use crate::view::View;
use crate::watches::Watches;

/// Probing the blockers individually is cheaper than a listing if the queue length exceeds their count by this factor.
const PROBE_RATIO: usize = 8;
/// Bounds the work per handover in a long queue.
const MAX_WATCHED_SUCCESSORS: usize = 32;

pub(crate) struct QueueHead<'a> {
    pub view: &'a View,
    pub config: &'a QueueConfig,
    pub contenders: &'a Contenders,
    pub grants: &'a Grants,
}

enum NextStep {
    Wait,
    List,
    /// Check which of these blockers have been deleted.
    Probe(Vec<Name>),
    Grant(Proof),
}

impl QueueHead<'_> {
    /// Returns a proof if the first claim can be granted. Otherwise sends the required watches and read.
    pub fn process(&self, watches: &mut Watches, requests: &mut Requests) -> Option<Proof> {
        let first = self.contenders.first_queued();
        let next_step = match first {
            Some(first) => self.select_next_step(first, watches, requests),
            None => NextStep::Wait,
        };
        if self.grants.is_lease_live
            && let NextStep::Grant(proof) = next_step
        {
            return Some(proof);
        }
        // Without a live lease, a listing could grant nothing and would be repeated indefinitely.
        let is_read_useful = self.grants.is_lease_live || self.contenders.has_unconfirmed() || requests.is_creating();
        if requests.is_reading() || requests.is_paused || !is_read_useful {
            return None;
        }
        if requests.is_listing_due() || matches!(next_step, NextStep::List) {
            let is_semaphore_waiting = self.config.permits().is_some() && first.is_some();
            let is_watch_due = mem::take(&mut watches.is_children_watch_due) || is_semaphore_waiting;
            let watch = is_watch_due && !watches.has_children_watch;
            watches.has_children_watch |= watch;
            requests.send(Request::List { watch }, PendingRequest::Read);
            self.watch_local_successors(watches, requests);
        } else if let NextStep::Probe(names) = next_step {
            requests.send(Request::Probe(names), PendingRequest::Read);
        }
        None
    }

    /// Returns true if the first claim is a writer that may yield, and only the holder blocks it. It watches for new
    /// contenders, so that it parks for a preferred one before the holder releases.
    pub fn needs_children_watch(&self, watches: &Watches) -> bool {
        let is_next_writer = |first: &LocalContender| {
            let blockers = self.view.blockers(first.id, first.sequence(), first.options.mode);
            first.options.mode == Mode::Write && blockers.take(2).count() == 1
        };
        self.config.may_yield(Mode::Write)
            && !watches.has_children_watch
            && !watches.is_children_watch_due
            && self.contenders.first_queued().is_some_and(is_next_writer)
    }

    fn select_next_step(&self, first: &LocalContender, watches: &mut Watches, requests: &mut Requests) -> NextStep {
        let Self { view, config, .. } = *self;
        let is_listed = view.contains(&first.node().name);
        if config.permits().is_some() {
            return if is_listed && watches.has_children_watch { NextStep::Wait } else { NextStep::List };
        }
        // Sends nothing while a local holder is about to release: Nagle's algorithm would delay its delete.
        let recent_holder = self.grants.recent_holder(self.contenders);
        if recent_holder.is_some_and(|holder| holder.options.mode.conflicts_with(first.options.mode)) {
            return NextStep::Wait;
        }
        let next_step = if !is_listed {
            return NextStep::List;
        } else if is_blocked(first, view, config) {
            self.watch_blockers(first, watches, requests)
        } else if first.node().token.is_some() && needs_listing(first, view, config) {
            return NextStep::List;
        } else {
            Proof::from_own_watch(first, view, watches, config).map_or(NextStep::Wait, NextStep::Grant)
        };
        // With a watch on its own node, the claim can be granted without a listing once its blockers are deleted.
        if !is_decided_by_listing(first, config) {
            watches.send_own_watch(first, requests);
            self.watch_local_successors(watches, requests);
        }
        next_step
    }

    /// Watches the local claims that directly follow the first. Each can then be granted as soon as its predecessor is
    /// released, without a request.
    fn watch_local_successors(&self, watches: &mut Watches, requests: &mut Requests) {
        let queued = || self.contenders.iter_phase(Phase::Queued);
        let is_adjacent = |(previous, next): &(&LocalContender, &LocalContender)| {
            previous.sequence().checked_add(1) == Some(next.sequence()) && !is_decided_by_listing(next, self.config)
        };
        for (_, successor) in queued().zip(queued().skip(1)).take_while(is_adjacent).take(MAX_WATCHED_SUCCESSORS) {
            watches.send_own_watch(successor, requests);
        }
    }

    /// Watches the two nearest blockers. The deletion of the farther one leaves time to refresh the view before the
    /// nearer one is deleted.
    fn watch_blockers(&self, first: &LocalContender, watches: &mut Watches, requests: &mut Requests) -> NextStep {
        let blockers = || self.view.blockers(first.id, first.sequence(), first.options.mode);
        let remote_blockers =
            |count| blockers().take(count).filter(|claim| claim.owner.is_none()).map(|claim| &claim.name);
        let is_refresh_pending = requests.is_listing_due() || requests.is_reading();
        if is_refresh_pending || remote_blockers(2).all(|name| watches.is_requested_or_set(name)) {
            NextStep::Wait
        } else if !self.view.has_observed_deletion() || blockers().nth(2).is_none() {
            for name in remote_blockers(2) {
                watches.watch(name, requests);
            }
            NextStep::Wait
        } else if blockers().nth(self.view.len() / PROBE_RATIO).is_some() {
            NextStep::List
        } else {
            NextStep::Probe(remote_blockers(usize::MAX).cloned().collect())
        }
    }
}
