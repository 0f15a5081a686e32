//! A model of one lock path on a ZooKeeper server.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use crate::names::NodeName;
use crate::{Name, PROTECTION_LEN, QueueEntry, Rejection, Request, Response, WatchEvent, parse_queue};

/// A server-side session id. A client has a new one after each expiry.
pub(super) type SessionId = usize;

#[derive(Clone, Copy, Debug)]
pub(super) struct StoredNode {
    pub owner: SessionId,
    zxid: u64,
    modified: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Watched {
    Child(Name),
    Children,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Server {
    pub nodes: BTreeMap<Name, StoredNode>,
    /// The next sequence number. `None` while the lock path does not exist.
    pub counter: Option<i32>,
    /// The session that created the lock path with its first claim.
    parent_creator: Option<SessionId>,
    /// True if a session has deleted a lock path that it had not created.
    pub has_deleted_foreign_parent: bool,
    pub zxid: u64,
    /// The zxid of each contender's first node.
    arrivals: BTreeMap<String, u64>,
    watches: BTreeSet<(Watched, SessionId)>,
    pub fired: Vec<(SessionId, WatchEvent)>,
}

pub(super) fn identity(name: &str) -> &str {
    &name[..PROTECTION_LEN]
}

impl Server {
    pub fn serve(&mut self, owner: SessionId, request: &Request) -> Result<Response, Rejection> {
        let is_read = matches!(request, Request::List { .. } | Request::Probe(_) | Request::Watch(_));
        self.zxid += u64::from(!is_read);
        match request {
            Request::Create { prefix, create_parent, .. } => {
                if *create_parent && self.counter.is_none() {
                    self.reset_parent(Some(0));
                }
                return self.create_sequential(owner, prefix);
            }
            Request::CreateFirst { .. } if self.counter.is_some() => {
                return Err(Rejection::Other("node exists".into()));
            }
            Request::CreateFirst { prefix, .. } => {
                self.reset_parent(Some(0));
                self.parent_creator = Some(owner);
                return self.create_sequential(owner, prefix);
            }
            // Without a zxid, as on ZooKeeper 3.8.0.
            Request::Replace { prefix, .. } => {
                return self.create_numbered(owner, prefix).map(|name| Response::Created(name, None));
            }
            Request::CreateBehind { yield_target, prefix, .. } => {
                self.get_node(yield_target)?;
                return self.create_numbered(owner, prefix).map(|name| Response::Created(name, None));
            }
            Request::Unpark { parked, prefix, .. } => {
                self.modify(parked)?;
                self.delete(parked);
                return self.create_sequential(owner, prefix);
            }
            Request::Park { claim, parked, .. } => {
                self.get_node(claim)?;
                self.delete(claim);
                self.create(owner, parked.clone());
            }
            Request::Downgrade { claim, read_node, .. } => {
                self.modify(claim)?;
                self.create(owner, read_node.clone());
            }
            Request::Delete(names) => {
                for name in names {
                    self.get_node(name)?;
                }
                for name in names {
                    self.delete(name);
                }
            }
            Request::DeleteLast(names) => {
                for name in names {
                    self.get_node(name)?;
                }
                (self.nodes.len() == names.len()).ok_or(Rejection::NotEmpty)?;
                self.has_deleted_foreign_parent |= self.parent_creator != Some(owner);
                for name in names {
                    self.delete(name);
                }
                self.reset_parent(None);
            }
            Request::List { watch } => {
                self.counter.ok_or(Rejection::NoNode)?;
                if *watch {
                    self.watches.insert((Watched::Children, owner));
                }
                return Ok(Response::Children(self.nodes.keys().map(ToString::to_string).collect()));
            }
            Request::Probe(names) => {
                return Ok(Response::Missing(
                    names.iter().filter(|name| self.get_node(name).is_err()).cloned().collect(),
                ));
            }
            Request::Watch(name) => {
                let StoredNode { zxid, modified, .. } = self.get_node(name)?;
                self.watches.insert((Watched::Child(name.clone()), owner));
                return Ok(Response::WatchSet { zxid, is_modified: modified });
            }
            Request::RecreateParent if self.nodes.is_empty() => self.reset_parent(Some(0)),
            Request::RecreateParent => return Err(Rejection::NotEmpty),
        }
        Ok(Response::Done)
    }

    /// Serves `requests` as one transaction. If one fails, the others are aborted.
    pub fn serve_atomically(&mut self, owner: SessionId, requests: &[Request]) -> Vec<Result<Response, Rejection>> {
        let before = self.clone();
        let mut responses = Vec::new();
        for (index, request) in requests.iter().enumerate() {
            self.zxid = before.zxid;
            let response = self.serve(owner, request);
            if response.is_err() {
                *self = before;
                responses = vec![Err(Rejection::Aborted); requests.len()];
                responses[index] = response;
                break;
            }
            responses.push(response);
        }
        responses
    }

    fn get_node(&self, name: &str) -> Result<StoredNode, Rejection> {
        self.nodes.get(name).copied().ok_or(Rejection::NoNode)
    }

    fn create_sequential(&mut self, owner: SessionId, prefix: &str) -> Result<Response, Rejection> {
        Ok(Response::Created(self.create_numbered(owner, prefix)?, Some(self.zxid)))
    }

    fn create_numbered(&mut self, owner: SessionId, prefix: &str) -> Result<Name, Rejection> {
        let name: Name = format!("{prefix}{:010}", self.counter.ok_or(Rejection::NoNode)?).into();
        self.create(owner, name.clone());
        Ok(name)
    }

    /// Creates `name`. Every create consumes a sequence number, and the counter saturates at its maximum.
    pub fn create(&mut self, owner: SessionId, name: Name) {
        self.counter = self.counter.map(|counter| counter.saturating_add(1));
        self.arrivals.entry(identity(&name).to_owned()).or_insert(self.zxid);
        self.nodes.insert(name, StoredNode { owner, zxid: self.zxid, modified: false });
        self.fire_children_watches();
    }

    fn modify(&mut self, name: &Name) -> Result<(), Rejection> {
        self.nodes.get_mut(name).ok_or(Rejection::NoNode)?.modified = true;
        self.fire(&Watched::Child(name.clone()), &WatchEvent::Modified(name.clone()));
        Ok(())
    }

    pub fn delete(&mut self, name: &Name) {
        self.nodes.remove(name);
        self.fire(&Watched::Child(name.clone()), &WatchEvent::Deleted(name.clone()));
        self.fire_children_watches();
    }

    fn fire_children_watches(&mut self) {
        self.fire(&Watched::Children, &WatchEvent::Children);
    }

    fn fire(&mut self, target: &Watched, event: &WatchEvent) {
        for (_, owner) in self.watches.extract_if(.., |(watched, _)| watched == target) {
            self.fired.push((owner, event.clone()));
        }
    }

    pub fn unwatch(&mut self, owner: SessionId) {
        self.watches.retain(|(_, watcher)| *watcher != owner);
    }

    pub fn end_session(&mut self, owner: SessionId) {
        self.unwatch(owner);
        let names: Vec<_> =
            self.nodes.iter().filter(|(_, node)| node.owner == owner).map(|(name, _)| name.clone()).collect();
        for name in &names {
            self.delete(name);
        }
    }

    pub fn delete_empty_parent(&mut self) {
        if self.nodes.is_empty() {
            self.zxid += 1;
            self.reset_parent(None);
        }
    }

    fn reset_parent(&mut self, counter: Option<i32>) {
        self.counter = counter;
        self.parent_creator = None;
        self.fire_children_watches();
    }

    pub fn skip_tickets(&mut self, count: u16) {
        self.counter = self.counter.map(|counter| counter.saturating_add(count.into()));
    }

    pub fn watch_count(&self) -> usize {
        self.watches.len()
    }

    pub fn get_arrival_zxid(&self, name: &str) -> u64 {
        self.arrivals[identity(name)]
    }

    /// Returns the ticket of the contender with this protection prefix, if it has a node.
    pub fn get_ticket(&self, identity: &str) -> Option<i32> {
        Some(NodeName::parse(self.find_node_of(identity)?)?.ticket)
    }

    pub fn find_node_of(&self, identity: &str) -> Option<&Name> {
        let mut names = self.nodes.range::<str, _>((Bound::Included(identity), Bound::Unbounded));
        names.next().map(|(name, _)| name).filter(|name| name.starts_with(identity))
    }

    pub fn get_queue_entries(&self) -> Vec<QueueEntry> {
        parse_queue(self.nodes.keys().map(|name| &**name))
    }
}
