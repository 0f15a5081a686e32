//! The dispatcher's unanswered requests, and the reservations of its offers.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use tokio::sync::oneshot;

use super::offer::{OFFER_TIMEOUT, Offer};
use crate::Result;
use crate::recipes::work_queue::index::{ItemName, ReservationId};
use crate::time::Instant;

/// A request of the consumer in the dispatcher's own handle.
pub(super) struct LocalRequest {
    pub item_count: usize,
    pub response: oneshot::Sender<Result<Offer>>,
}

pub(super) enum Request {
    Local(LocalRequest),
    Remote { node_name: Arc<str>, item_count: usize },
}

/// A request keeps its id when it is answered, as that of its reservation.
#[derive(Default)]
pub(super) struct RequestTable {
    last_id: ReservationId,
    unanswered: BTreeMap<ReservationId, Request>,
    /// The consumer sends one request at a time, so a new one replaces this.
    local_id: Option<ReservationId>,
    remote_ids: HashMap<Arc<str>, ReservationId>,
    reserved_names: HashMap<ReservationId, Vec<ItemName>>,
    /// The deadline and the node of each remote offer. Requests are answered in order, so the first is the earliest.
    deadlines: BTreeMap<ReservationId, (Instant, Arc<str>)>,
}

impl RequestTable {
    pub fn add_local(&mut self, request: LocalRequest) {
        self.take_local();
        self.local_id = Some(self.add(Request::Local(request)));
    }

    pub fn take_local(&mut self) -> Option<LocalRequest> {
        match self.unanswered.remove(&self.local_id?)? {
            Request::Local(request) => Some(request),
            Request::Remote { .. } => None,
        }
    }

    /// Does nothing if the request is known.
    pub fn add_remote(&mut self, node_name: &str, item_count: usize) {
        if !self.remote_ids.contains_key(node_name) {
            let node_name: Arc<str> = node_name.into();
            let id = self.add(Request::Remote { node_name: node_name.clone(), item_count });
            self.remote_ids.insert(node_name, id);
        }
    }

    fn add(&mut self, request: Request) -> ReservationId {
        self.last_id += 1;
        self.unanswered.insert(self.last_id, request);
        self.last_id
    }

    /// Removes the request `node_name`, and returns its id.
    pub fn remove_remote(&mut self, node_name: &str) -> Option<ReservationId> {
        let id = self.remote_ids.remove(node_name)?;
        self.unanswered.remove(&id);
        self.deadlines.remove(&id);
        Some(id)
    }

    pub fn list_remote_names(&self) -> Vec<Arc<str>> {
        self.remote_ids.keys().cloned().collect()
    }

    pub fn has_unanswered_remote(&self) -> bool {
        self.remote_ids.len() > self.deadlines.len()
    }

    /// Removes the oldest unanswered request.
    pub fn pop_unanswered(&mut self) -> Option<(ReservationId, Request)> {
        let (id, request) = self.unanswered.pop_first()?;
        if let Request::Remote { node_name, .. } = &request {
            self.deadlines.insert(id, (Instant::now() + OFFER_TIMEOUT, node_name.clone()));
        }
        Some((id, request))
    }

    pub fn record_reservation(&mut self, id: ReservationId, item_names: Vec<ItemName>) {
        self.reserved_names.insert(id, item_names);
    }

    pub fn take_reservation(&mut self, id: ReservationId) -> Vec<ItemName> {
        self.reserved_names.remove(&id).unwrap_or_default()
    }

    /// Returns the earliest deadline of a remote offer, and the name of its request.
    pub fn get_next_deadline(&self) -> Option<(Instant, Arc<str>)> {
        self.deadlines.values().next().cloned()
    }
}
