//! Tracks the ephemeral nodes that a session has created and not deleted.
//!
//! This keeps the total size of their paths within what a server can delete when the session ends. It also identifies
//! orphaned nodes: a node that the server lists and this set lacks was restored from a backup.

use std::collections::HashSet;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::client::{RequestError, RequestResult};

const LENGTH_PREFIX: usize = 4;
const SEQUENCE_DIGITS: usize = 10;

pub(crate) struct Ephemerals {
    limit: usize,
    /// Returns true for a path that only this crate creates, and so no user of the raw client.
    is_library_node: fn(&str) -> bool,
    state: Mutex<State>,
    reconcile_due: Notify,
}

#[derive(Default)]
struct State {
    paths: HashSet<String>,
    /// The size of `paths` and of the unconfirmed creates in the transaction that closes the session.
    bytes: usize,
    /// The total size of all reservations.
    reserved_bytes: usize,
    /// The paths, without any sequence number, of creates whose replies were lost.
    unconfirmed: HashSet<String>,
    /// The value of `bytes` after the last reconciliation.
    reconciled_bytes: usize,
    /// The number of current users of the raw client, whose nodes are not tracked.
    borrower_count: usize,
    ended_borrow_count: u64,
    has_been_lent: bool,
    is_used: bool,
}

/// Capacity for nodes whose create is in flight. If it is dropped without `settle`, the nodes may exist.
pub(super) struct Reservation {
    ephemerals: Arc<Ephemerals>,
    prefixes: Vec<String>,
    bytes: usize,
}

/// Marks the raw client as in use by user code until it is dropped.
pub(crate) struct RawClientGuard(Arc<Ephemerals>);

fn get_encoded_size(path: &str) -> usize {
    LENGTH_PREFIX + path.len()
}

impl Ephemerals {
    /// Returns the maximum total size of the paths.
    ///
    /// A session ends with one transaction that lists all its nodes. A server accepts it at any size, but can neither
    /// send it to a follower nor read it back from its log if it exceeds twice `packet_limit`.
    pub fn get_limit(packet_limit: usize) -> usize {
        packet_limit.saturating_add(packet_limit / 2)
    }

    pub fn new(packet_limit: usize, is_library_node: fn(&str) -> bool) -> Self {
        let limit = Self::get_limit(packet_limit);
        Self { limit, is_library_node, state: Mutex::default(), reconcile_due: Notify::new() }
    }

    /// Reserves capacity for the nodes `prefixes` of one request. Never fails if `deletes` contains at least as many of
    /// the session's nodes.
    pub(super) fn reserve<'a>(
        self: &Arc<Self>,
        prefixes: Vec<String>,
        deletes: impl Iterator<Item = &'a str>,
    ) -> RequestResult<Reservation> {
        let bytes = prefixes.iter().map(|prefix| get_encoded_size(prefix) + SEQUENCE_DIGITS).sum::<usize>();
        let mut state = self.state.lock();
        if state.bytes + state.reserved_bytes + bytes > self.limit {
            let is_owned = |path: &&str| state.paths.contains(*path) || prefixes.iter().any(|prefix| prefix == path);
            if deletes.filter(is_owned).count() < prefixes.len() {
                self.reconcile_due.notify_one();
                return Err(RequestError::TooManyEphemerals);
            }
        }
        state.reserved_bytes += bytes;
        state.is_used = true;
        Ok(Reservation { ephemerals: self.clone(), prefixes, bytes })
    }

    pub(super) fn record_created(&self, path: String) {
        let mut state = self.state.lock();
        let path_bytes = get_encoded_size(&path);
        if state.paths.insert(path) {
            state.bytes += path_bytes;
        }
        // Other clients may have deleted some nodes, which must not count against the limit.
        if state.bytes > state.reconciled_bytes + self.limit / 4 {
            state.reconciled_bytes = state.bytes;
            self.reconcile_due.notify_one();
        }
    }

    pub(super) fn record_deleted(&self, path: &str) {
        let mut state = self.state.lock();
        if state.paths.remove(path) {
            state.bytes -= get_encoded_size(path);
        }
    }

    /// Replaces the tracked paths with the server's list `listed`, except for the orphaned nodes, which no request
    /// accounts for. Returns those.
    ///
    /// `ended_borrow_count` is the count when the list was requested: it may lack the nodes of a borrow that ended
    /// later.
    pub(super) fn reconcile(&self, listed: Vec<String>, ended_borrow_count: u64) -> Vec<String> {
        let mut state = self.state.lock();
        state.bytes = listed.iter().map(|path| get_encoded_size(path)).sum();
        state.reconciled_bytes = state.bytes;
        let (known, orphans): (Vec<_>, _) =
            listed.into_iter().partition(|path| state.accounts_for(path, self.is_library_node));
        state.paths = known.into_iter().collect();
        state.unconfirmed.clear();
        state.has_been_lent = state.borrower_count > 0 || state.ended_borrow_count != ended_borrow_count;
        orphans
    }

    pub(super) fn ended_borrow_count(&self) -> u64 {
        self.state.lock().ended_borrow_count
    }

    /// Returns true if the session may ever have had an ephemeral node.
    pub fn is_used(&self) -> bool {
        self.state.lock().is_used
    }

    /// Returns true if the session is known to have no ephemeral node.
    pub fn is_empty(&self) -> bool {
        let state = self.state.lock();
        state.bytes + state.reserved_bytes == 0 && state.unconfirmed.is_empty() && !state.has_been_lent
    }

    /// Signals that the server's list may differ from the tracked paths.
    pub fn request_reconcile(&self) {
        self.reconcile_due.notify_one();
    }

    pub async fn wait_until_reconcile_due(&self) {
        self.reconcile_due.notified().await;
    }

    pub fn lend(self: &Arc<Self>) -> RawClientGuard {
        let mut state = self.state.lock();
        state.borrower_count += 1;
        state.has_been_lent = true;
        state.is_used = true;
        RawClientGuard(self.clone())
    }
}

impl State {
    fn accounts_for(&self, path: &str, is_library_node: fn(&str) -> bool) -> bool {
        // A sequence number that has overflowed can have a sign.
        let prefixes =
            [0, SEQUENCE_DIGITS, SEQUENCE_DIGITS + 1].map(|suffix_len| path.get(..path.len().checked_sub(suffix_len)?));
        self.paths.contains(path)
            || prefixes.into_iter().flatten().any(|prefix| self.unconfirmed.contains(prefix))
            || (self.has_been_lent && !is_library_node(path))
    }
}

impl Reservation {
    /// Releases the reservation after a response, which shows whether the nodes exist.
    pub fn settle(mut self) {
        self.prefixes.clear();
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut state = self.ephemerals.state.lock();
        state.reserved_bytes -= self.bytes;
        if !self.prefixes.is_empty() {
            state.bytes += self.bytes;
            state.unconfirmed.extend(self.prefixes.drain(..));
        }
    }
}

impl Drop for RawClientGuard {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.borrower_count -= 1;
        state.ended_borrow_count += 1;
        self.0.request_reconcile();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reserve(ephemerals: &Arc<Ephemerals>, prefix: &str, deletes: &[&str]) -> RequestResult<Reservation> {
        ephemerals.reserve(vec![prefix.into()], deletes.iter().copied())
    }

    #[test]
    fn reserve_at_limit_allows_only_replacements() {
        let ephemerals = Arc::new(Ephemerals::new(27, |_| false));
        ephemerals.record_created("/a-0000000001".into());
        let in_flight = reserve(&ephemerals, "/b-", &[]).unwrap();
        assert!(reserve(&ephemerals, "/c-", &[]).is_err() && reserve(&ephemerals, "/c-", &["/theirs"]).is_err());
        reserve(&ephemerals, "/c-", &["/a-0000000001"]).unwrap().settle();
        in_flight.settle();
        assert!(reserve(&ephemerals, "/c-", &[]).is_ok());
    }

    #[test]
    fn reconcile_returns_only_orphaned_nodes() {
        let ephemerals = Arc::new(Ephemerals::new(1_000, |_| false));
        ephemerals.record_created("/kept".into());
        ephemerals.record_created("/back".into());
        ephemerals.record_deleted("/back");
        // Dropping an unsettled reservation simulates a lost reply.
        drop(reserve(&ephemerals, "/lost", &[]));
        drop(reserve(&ephemerals, "/lost-", &[]));
        let listed = ["/kept", "/back", "/lost", "/lost-0000000007", "/lost--2147483648"].map(String::from);
        assert_eq!(ephemerals.reconcile(listed.into(), 0), ["/back"]);
    }
}
