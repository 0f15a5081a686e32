//! Routes inputs to the engine's components.

mod evaluation;

use std::sync::Arc;
use std::time::Duration;

use crate::config::QueueConfig;
use crate::contenders::{Contenders, Effect};
use crate::grant::Grants;
use crate::identities::ContenderId;
use crate::local::{OwnedNode, Phase};
use crate::names::Name;
use crate::parent::{CreateMethod, Parent, ParentOptions};
use crate::parking::{Parking, YieldTarget};
use crate::protocol::{AcquireOptions, Action, CallerId, Failure, Rejection, Response, WatchEvent};
use crate::queue_head::QueueHead;
use crate::requests::{ListingReason, PendingRequest, Requests};
use crate::view::View;
use crate::watches::Watches;
use crate::writes;

const TICK_INTERVAL: Duration = Duration::from_millis(25);
/// The delay before retrying a request that the server rejected.
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// Runs the claim-and-park protocol for all of one session's contenders on one lock path.
///
/// The driver passes in all pending inputs, calls [`advance`](Self::advance), and executes the
/// [actions](Self::next_action). Responses must be in request order. Before `advance`, the driver also passes in every
/// watch event that the server sent before the latest response or event. An event may be delayed until the response
/// that set its watch.
#[derive(Clone, Debug)]
pub struct Coordinator {
    config: QueueConfig,
    is_connected: bool,
    contenders: Contenders,
    requests: Requests,
    watches: Watches,
    parking: Parking,
    parent: Parent,
    grants: Grants,
    view: View,
}

/// Inputs and outputs.
impl Coordinator {
    /// Creates a disconnected coordinator. `random` makes its node names unique, and must come from a good random
    /// source.
    pub fn new(config: QueueConfig, random: u128, mut parent_options: ParentOptions) -> Self {
        // The transaction would replace a semaphore's listing, which also checks nodes outside its lock path.
        parent_options.can_create_atomically &= config.permits().is_none();
        Self {
            config,
            is_connected: false,
            contenders: Contenders::new(random),
            requests: Requests::default(),
            watches: Watches::default(),
            parking: Parking::default(),
            parent: Parent::new(parent_options),
            grants: Grants::default(),
            view: View::default(),
        }
    }

    /// Clears [`ParentOptions::can_create_atomically`].
    pub fn forbid_atomic_create(&mut self) {
        self.parent.forbid_atomic_create();
    }

    /// Starts an acquire. `caller` is notified with `Granted` or `Failed`.
    pub fn acquire(&mut self, caller: CallerId, options: AcquireOptions) {
        self.contenders.enter(caller, options, self.config.readers_join_late);
        self.apply_effects();
    }

    /// Cancels an acquire or releases a hold. `caller` is notified with `Left`, unless it already received `Failed`.
    pub fn leave(&mut self, caller: CallerId) {
        self.contenders.leave(caller);
        self.apply_effects();
    }

    /// Downgrades a write hold to a read hold. `caller` is notified with `Downgraded`, `Lost` or `Failed`.
    pub fn downgrade(&mut self, caller: CallerId) {
        self.contenders.downgrade(caller);
    }

    /// Handles a new connection, whose reads must reflect every earlier request that was applied. Rarely, an earlier
    /// request is applied later.
    pub fn on_connected(&mut self) {
        self.is_connected = true;
        for local in self.contenders.iter().filter(|local| local.node.is_some() || local.phase.is_writing()) {
            self.requests.request_listing(ListingReason::Reconnected);
            self.watches.schedule_own_watch(local.id);
        }
    }

    /// Handles a disconnect. No response or event of the previous connection may follow.
    pub fn on_disconnected(&mut self) {
        self.contenders.on_disconnected();
        self.requests.on_disconnected();
        self.watches.on_disconnected();
        self.is_connected = false;
        self.parking = Parking::default();
        self.view = View::default();
    }

    /// Handles an expired or abandoned session. Holders lose the lock, and waiters queue again.
    pub fn on_session_ended(&mut self) {
        self.on_disconnected();
        self.contenders.on_session_ended();
        self.apply_effects();
    }

    /// Sets whether the session's lease is live. Nothing is granted while `is_live` is false.
    pub fn set_lease_live(&mut self, is_live: bool) {
        self.grants.is_lease_live = is_live;
    }

    /// Handles the response to the oldest request in flight.
    pub fn on_response(&mut self, response: Result<Response, Rejection>) {
        match self.requests.on_response() {
            PendingRequest::Create(id, method) => self.on_create_response(id, method, response),
            PendingRequest::CreateParked(id) if response == Err(Rejection::Aborted) => {
                self.contenders.on_enqueue_response(id, Err(Rejection::Aborted));
            }
            PendingRequest::CreateParked(id) => {
                if response.is_err() {
                    self.parking.set_prediction_failed(true);
                }
                // Any error is treated as `NoNode`, so that the contender queues again with a claim. A persistent error
                // is reported then.
                self.contenders.on_enqueue_response(id, parse_created_node(response).map_err(|_| Rejection::NoNode));
            }
            PendingRequest::Park(id, name) => {
                let node = parse_created_node(response.map(|_| Response::Created(name, None)));
                self.contenders.on_enqueue_response(id, node);
                // Cycles are found among parked nodes only, so a local waiter on this one must be evaluated again.
                self.on_yield_target_changed(&YieldTarget::Local(id));
            }
            PendingRequest::Unpark(id) => self.contenders.on_enqueue_response(id, parse_created_node(response)),
            PendingRequest::Downgrade(id, read_node) => {
                self.contenders.on_downgrade_response(id, response.map(|_| read_node))
            }
            PendingRequest::Delete(ids) => self.on_delete_response(&ids, response.err()),
            PendingRequest::DeleteLast(id) => self.on_delete_last_response(id, response.err()),
            PendingRequest::Read => self.on_read_response(response),
            PendingRequest::Watch(name) => self.on_watch_response(name, response),
            PendingRequest::RecreateParent => {
                self.parent.is_sequence_exhausted = false;
                if response.is_err_and(|error| error != Rejection::NoNode) {
                    self.contenders.fail_waiters(&Failure::SequenceExhausted);
                }
            }
        }
        self.apply_effects();
    }

    /// Handles a watch event.
    pub fn on_watch_event(&mut self, event: WatchEvent) {
        match event {
            WatchEvent::Children => self.watches.has_children_watch = false,
            WatchEvent::Deleted(name) => {
                self.watches.remove(&name);
                self.on_node_deleted(name);
            }
            WatchEvent::Modified(name) => {
                self.watches.remove(&name);
                match self.contenders.identities().owner(&name) {
                    Some(id) => self.watches.schedule_own_watch(id),
                    // The node's owner has downgraded, or has replaced the node.
                    None if self.parking.remove_yield_target(&YieldTarget::Remote(name)) => {
                        self.requests.request_listing(ListingReason::YieldTargetChanged)
                    }
                    None if self.contenders.first_queued().is_some() => {
                        self.requests.request_listing(ListingReason::BlockerChanged)
                    }
                    None => {}
                }
            }
        }
        self.apply_effects();
    }

    /// Returns the delay until [`on_tick`](Self::on_tick) is due, measured from the first call that returns it. `None`
    /// cancels the tick.
    pub fn get_tick_delay(&self) -> Option<Duration> {
        if !self.is_connected {
            return None;
        }
        if self.requests.is_paused {
            return Some(RETRY_DELAY);
        }
        let is_due = self.watches.has_unwatched()
            || self.grants.recent_holder(&self.contenders).is_some()
            || self.get_queue_head().needs_children_watch(&self.watches);
        is_due.then_some(TICK_INTERVAL)
    }

    /// Handles the expiry of the [tick delay](Self::get_tick_delay).
    pub fn on_tick(&mut self) {
        if self.is_connected {
            self.requests.is_paused = false;
            self.grants.on_tick();
            self.watches.on_tick(&self.contenders, &mut self.requests);
            if self.get_queue_head().needs_children_watch(&self.watches) {
                self.watches.is_children_watch_due = true;
                self.requests.request_listing(ListingReason::NextWriterWaiting);
            }
        }
    }

    /// Processes all inputs so far, and queues the resulting actions.
    pub fn advance(&mut self) {
        self.contenders.remove_departed();
        self.apply_effects();
        if self.is_connected {
            let Self { contenders, requests, parking, parent, config, .. } = self;
            writes::send_due_writes(contenders, requests, parking, parent, config);
            self.unpark_next_writer();
            self.process_queue_head();
            self.watch_yield_targets();
        }
        debug_assert!(self.is_write_count_consistent());
    }

    /// Returns the next action for the driver to execute.
    pub fn next_action(&mut self) -> Option<Action> {
        self.requests.next_action()
    }

    /// If the only local contender holds the lock and no tick is due, frees the memory that only waiters need.
    pub fn shrink_to_fit(&mut self) {
        let has_only_holder = self.contenders.len() == 1 && self.contenders.iter_phase(Phase::Holding).next().is_some();
        if has_only_holder && self.get_tick_delay().is_none() {
            self.view = View::default();
            self.contenders.shrink_to_fit();
            self.requests.shrink_to_fit();
            self.watches.shrink_to_fit();
        }
    }

    /// Returns true if there are no callers and no nodes. The coordinator and its watches can then be dropped.
    pub fn is_idle(&self) -> bool {
        self.contenders.len() == 0 && !self.requests.has_actions()
    }

    /// Returns true if earlier listings have left state that could save the next contender a request.
    pub fn has_predictions(&self) -> bool {
        self.config.ever_yields() && self.parking.has_predictions()
    }

    /// Returns true if this coordinator created the node `name` in the current session.
    pub fn owns(&self, name: &str) -> bool {
        self.contenders.identities().owner(name).is_some()
    }

    /// Returns the data that the node `name` was created with, if a local contender owns it.
    pub fn get_node_data(&self, name: &str) -> Option<Arc<[u8]>> {
        let id = self.contenders.identities().owner(name)?;
        Some(self.contenders.get(id)?.options.data.clone())
    }

    /// Returns true if `name` is a node of this coordinator that has no callers left.
    pub fn is_leaving(&self, name: &str) -> bool {
        let owner = self.contenders.identities().owner(name);
        owner.is_some_and(|id| self.contenders.get(id).is_none_or(|local| local.phase.is_departed()))
    }

    /// Returns the protection prefix of `caller`'s nodes. It changes if the caller has to queue again.
    pub fn get_identity(&self, caller: CallerId) -> Option<&str> {
        self.contenders.get_by_caller(caller).map(|local| &*local.identity)
    }
}

/// Response and event handlers.
impl Coordinator {
    fn apply_effects(&mut self) {
        while let Some(effect) = self.contenders.next_effect() {
            match effect {
                Effect::Notify(caller, notification) => self.requests.notify(caller, notification),
                Effect::NodeAssigned(id) => self.watches.on_node_assigned(&self.contenders[id], &mut self.requests),
                Effect::NodeReleased(name) => self.forget_node(&name),
                Effect::Withdrawn(id) => {
                    self.watches.forget(id);
                    self.on_yield_target_changed(&YieldTarget::Local(id));
                }
                Effect::Downgraded(id, name) => {
                    self.view.downgrade(&name);
                    self.on_yield_target_changed(&YieldTarget::Local(id));
                }
                Effect::SequenceExhausted => self.parent.is_sequence_exhausted = true,
            }
        }
    }

    fn on_create_response(&mut self, id: ContenderId, method: CreateMethod, response: Result<Response, Rejection>) {
        let node = parse_created_node(response);
        if let Err(error) = &node {
            self.parent.on_create_error(method, error);
        }
        match (method, node) {
            (CreateMethod::Atomic { .. }, Ok(node)) => {
                let children = [node.name.to_string()];
                self.parent.on_created(id);
                self.contenders.on_enqueue_response(id, Ok(node));
                self.on_listing(&children, None);
            }
            // The contender tries again. A plain create reports a persistent error.
            (CreateMethod::Atomic { .. }, Err(_)) => self.contenders.on_enqueue_response(id, Err(Rejection::Aborted)),
            (_, node) => self.contenders.on_enqueue_response(id, node),
        }
    }

    /// The lock path may have caused `error`, so the nodes are then deleted without it.
    fn on_delete_last_response(&mut self, id: ContenderId, error: Option<Rejection>) {
        if error != Some(Rejection::Aborted) {
            self.parent.retain();
        }
        self.contenders.on_delete_response(id, error.and(Some(&Rejection::Aborted)));
    }

    fn on_delete_response(&mut self, ids: &[ContenderId], error: Option<Rejection>) {
        for id in ids {
            self.contenders.on_delete_response(*id, error.as_ref());
        }
        if let Some(error) = error.filter(|error| *error != Rejection::Aborted) {
            self.requests.request_listing(ListingReason::UnconfirmedWrite);
            self.requests.is_paused |= error != Rejection::NoNode;
        }
    }

    fn on_read_response(&mut self, response: Result<Response, Rejection>) {
        self.watches.has_children_watch &= response.is_ok();
        match response {
            Ok(Response::Children(children)) => self.on_listing(&children, None),
            Ok(Response::Incompatible { children, node, scheme }) => {
                self.on_listing(&children, Some(Failure::Incompatible(node, scheme)));
            }
            Err(Rejection::NoNode) => self.on_listing(&[], None),
            Ok(Response::Missing(names)) => {
                for name in names {
                    self.on_node_deleted(name);
                }
                self.view.clear_observed_deletion();
            }
            other => {
                self.contenders.on_listing_error(other.err().unwrap_or(Rejection::UnexpectedResponse));
                if self.contenders.has_unconfirmed() {
                    self.requests.request_listing(ListingReason::UnconfirmedWrite);
                    self.requests.is_paused = true;
                }
            }
        }
    }

    fn on_watch_response(&mut self, name: Name, response: Result<Response, Rejection>) {
        let owner = self.contenders.identities().owner(&name);
        match response {
            Ok(Response::WatchSet { zxid, is_modified }) => {
                if let Some(id) = owner
                    && self.contenders.record_token(id, &name, zxid)
                {
                    self.requests.request_listing(ListingReason::GrantDeferred);
                } else if owner.is_none() && is_modified && self.view.is_writer(&name) {
                    // The blocker downgraded between the listing and the watch.
                    self.requests.request_listing(ListingReason::BlockerChanged);
                }
                self.watches.confirm(name);
            }
            Err(Rejection::NoNode) => self.on_watch_event(WatchEvent::Deleted(name)),
            other => {
                self.watches.remove(&name);
                self.contenders.fail_waiters(&Failure::Server(other.err().unwrap_or(Rejection::UnexpectedResponse)));
                if let Some(holder) = owner.filter(|_| !self.contenders.is_released(&name)) {
                    self.watches.schedule_own_watch(holder);
                    self.requests.is_paused = true;
                }
            }
        }
    }

    fn on_node_deleted(&mut self, name: Name) {
        match self.contenders.identities().owner(&name) {
            Some(id) => self.contenders.on_node_deleted(id, &name),
            None => {
                self.forget_node(&name);
                self.on_yield_target_changed(&YieldTarget::Remote(name));
            }
        }
    }

    fn forget_node(&mut self, name: &Name) {
        self.view.remove(name);
        self.parking.forget(name);
    }

    fn on_yield_target_changed(&mut self, yield_target: &YieldTarget) {
        if self.parking.remove_yield_target(yield_target) {
            self.requests.request_listing(ListingReason::YieldTargetChanged);
        }
    }

    fn get_queue_head(&self) -> QueueHead<'_> {
        QueueHead { view: &self.view, config: &self.config, contenders: &self.contenders, grants: &self.grants }
    }

    /// Grants queued claims in order until one is blocked, and then sends the requests that this one needs.
    fn process_queue_head(&mut self) {
        loop {
            let Self { config, contenders, requests, watches, grants, view, .. } = self;
            let queue_head = QueueHead { view, config, contenders, grants };
            let Some(proof) = queue_head.process(watches, requests) else { return };
            grants.grant(proof, contenders);
            view.clear_observed_deletion();
            self.apply_effects();
        }
    }

    /// The number of contenders in a writing phase, excluding unconfirmed ones, must equal the number with a write in
    /// flight.
    fn is_write_count_consistent(&self) -> bool {
        self.contenders.count_writes_in_flight() == self.requests.count_written_contenders()
    }
}

fn parse_created_node(response: Result<Response, Rejection>) -> Result<OwnedNode, Rejection> {
    match response? {
        Response::Created(name, token) => OwnedNode::parse(name, token).ok_or(Rejection::UnexpectedResponse),
        _ => Err(Rejection::UnexpectedResponse),
    }
}
