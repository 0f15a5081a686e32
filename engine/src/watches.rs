//! Tracks the watched nodes. Watches are never removed from the server: each fires when its node is deleted, or is
//! dropped with the coordinator.

use std::collections::BTreeSet;
use std::mem;

use rustc_hash::FxHashMap;

use crate::contenders::Contenders;
use crate::identities::ContenderId;
use crate::local::{LocalContender, Phase};
use crate::names::Name;
use crate::protocol::Request;
use crate::requests::{PendingRequest, Requests};

#[derive(Clone, Copy, Debug, PartialEq)]
enum WatchState {
    Requested,
    Set,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Watches {
    nodes: FxHashMap<Name, WatchState>,
    /// Local contenders that need a watch on their own node, to detect an external deletion.
    unwatched: BTreeSet<ContenderId>,
    /// The first contender that was created since the last tick.
    first_recent: ContenderId,
    /// Only a semaphore, and a next writer that may yield, watch the lock path's children.
    pub has_children_watch: bool,
    /// True if the next listing must set that watch for the next writer.
    pub is_children_watch_due: bool,
}

impl Watches {
    pub fn watch(&mut self, name: &Name, requests: &mut Requests) {
        if !self.is_requested_or_set(name) {
            self.nodes.insert(name.clone(), WatchState::Requested);
            requests.send(Request::Watch(name.clone()), PendingRequest::Watch(name.clone()));
        }
    }

    pub fn confirm(&mut self, name: Name) {
        self.nodes.insert(name, WatchState::Set);
    }

    /// Removes the watch on `name`, after it has fired or its request has failed.
    pub fn remove(&mut self, name: &Name) {
        self.nodes.remove(name);
    }

    pub fn is_requested_or_set(&self, name: &Name) -> bool {
        self.nodes.contains_key(name)
    }

    /// Returns true if the server has set the watch on `name`, and it has not fired since.
    pub fn is_set(&self, name: &Name) -> bool {
        self.nodes.get(name) == Some(&WatchState::Set)
    }

    pub fn schedule_own_watch(&mut self, id: ContenderId) {
        self.unwatched.insert(id);
    }

    /// Handles a new node of `local`. A claim without a token is watched immediately, because the response contains the
    /// token.
    pub fn on_node_assigned(&mut self, local: &LocalContender, requests: &mut Requests) {
        self.schedule_own_watch(local.id);
        if local.phase == Phase::Queued && local.node().token.is_none() {
            self.send_own_watch(local, requests);
        }
    }

    /// Sends the scheduled watch on `local`'s node. During a write none is needed: the write's response schedules it
    /// again.
    pub fn send_own_watch(&mut self, local: &LocalContender, requests: &mut Requests) {
        let was_scheduled = self.unwatched.remove(&local.id);
        let is_due = was_scheduled && !local.phase.is_writing() && !local.phase.is_departed();
        if is_due && let Some(name) = local.name() {
            self.watch(name, requests);
        }
    }

    pub fn forget(&mut self, id: ContenderId) {
        self.unwatched.remove(&id);
    }

    pub fn has_unwatched(&self) -> bool {
        !self.unwatched.is_empty()
    }

    /// Watches the nodes that have been unwatched for a full tick. A short hold ends earlier, which saves the request.
    pub fn on_tick(&mut self, contenders: &Contenders, requests: &mut Requests) {
        let first_recent = mem::replace(&mut self.first_recent, contenders.identities().peek_next_id());
        for id in self.unwatched.range(..first_recent).copied().collect::<Vec<_>>() {
            match contenders.get(id) {
                Some(local) => self.send_own_watch(local, requests),
                None => self.forget(id),
            }
        }
    }

    pub fn shrink_to_fit(&mut self) {
        if self.unwatched.is_empty() {
            self.unwatched = BTreeSet::new();
        }
    }

    pub fn on_disconnected(&mut self) {
        self.nodes.clear();
        self.has_children_watch = false;
    }
}
