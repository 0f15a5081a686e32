//! The lease on which guards depend: the period in which the servers cannot have expired the session.

mod demand;
#[cfg(test)]
mod model;
mod rule;

use std::fmt;
use std::time::Duration;

use tokio::sync::watch;

pub(super) use self::demand::LeaseDemand;
pub(crate) use self::demand::LeaseRequirement;
use self::rule::LeaseRule;
use crate::client::LeaseTracker;
use crate::time::{BootInstant, with_timeout};

/// The state of a lease, relative to the term and the connection of a grant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LeaseStatus {
    /// The term is live, and the connection that last showed the granted node is up.
    Confirmed,
    /// The term is live, but that connection has ended.
    Unconfirmed,
    Expired,
}

/// Why a [`Guard`](crate::Guard) was lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LossCause {
    /// No server confirmed the session in time: the connection was down, or the process or its runtime was paused.
    LeaseLapsed,
    /// The servers ended or replaced the session before the lease expired.
    SessionEnded,
    /// The guard's node was deleted externally.
    NodeDeleted,
    /// The handle was closed.
    Closed,
    /// The server rejected the guard's downgrade, or a task of this crate panicked.
    Failed,
    /// A shard was not released within its [handover timeout](crate::Shards::with_handover_timeout).
    HandoverTimeout,
}

impl LossCause {
    /// The causes that metrics count. `Closed` is requested by the user, and does not count as a loss.
    pub(crate) const REPORTED: [Self; 5] =
        [Self::LeaseLapsed, Self::SessionEnded, Self::NodeDeleted, Self::Failed, Self::HandoverTimeout];

    pub(crate) fn label(self) -> &'static str {
        match self {
            Self::LeaseLapsed => "lease_lapsed",
            Self::SessionEnded => "session_ended",
            Self::NodeDeleted => "node_deleted",
            Self::Closed => "closed",
            Self::Failed => "failed",
            Self::HandoverTimeout => "handover_timeout",
        }
    }
}

impl fmt::Display for LossCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::LeaseLapsed => "no server confirmed the session in time",
            Self::SessionEnded => "the session ended",
            Self::NodeDeleted => "its node was deleted",
            Self::Closed => "the handle was closed",
            Self::Failed => "a request or a task failed",
            Self::HandoverTimeout => "its handover timeout expired",
        })
    }
}

/// Identifies a period in which a lease was continuously valid.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Term(u64);

/// Identifies a connection within its session.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct ConnectionId(u64);

#[derive(Debug, Default)]
struct State {
    rule: LeaseRule,
    term: Term,
    connection: ConnectionId,
    is_connected: bool,
    has_ended: bool,
    /// The term that was live when the session ended, and the cause.
    interrupted_term: Option<(Term, LossCause)>,
}

impl State {
    /// Reads the clock under the state's lock, so that no caller sees a term as live after it was seen expired.
    fn live_term(&self) -> Option<Term> {
        (!self.has_ended && BootInstant::now() < self.rule.end()).then_some(self.term)
    }
}

/// The lease of one session.
#[derive(Debug, Default)]
pub(crate) struct Lease(watch::Sender<State>);

impl Lease {
    /// Starts a connection whose handshake was sent at `sent`.
    pub(super) fn record_handshake(&self, sent: BootInstant, timeout: Duration) -> ConnectionId {
        self.0.send_modify(|state| {
            state.rule.record_handshake(sent, timeout);
            state.connection.0 += 1;
            state.is_connected = true;
        });
        self.0.borrow().connection
    }

    /// Records that a write, sent at `sent`, was committed.
    pub(super) fn record_write(&self, sent: BootInstant) {
        self.0.send_if_modified(|state| {
            let had_lapsed = state.live_term().is_none();
            state.term.0 += u64::from(had_lapsed);
            state.rule.record_write(sent);
            had_lapsed
        });
    }

    /// Records the response to a heartbeat that was sent at `sent`.
    pub(super) fn record_heartbeat(&self, sent: BootInstant) {
        self.0.send_if_modified(|state| {
            state.rule.record_heartbeat(sent, BootInstant::now());
            false
        });
    }

    pub(super) fn get_next_heartbeat(&self) -> BootInstant {
        self.0.borrow().rule.get_next_heartbeat()
    }

    /// Returns when the lease expires, or `None` if it has.
    pub(super) fn get_expiry_time(&self) -> Option<BootInstant> {
        let state = self.0.borrow();
        state.live_term().map(|_| state.rule.end())
    }

    pub(super) fn record_disconnect(&self) {
        self.0.send_modify(|state| state.is_connected = false);
    }

    pub(super) fn end(&self, cause: LossCause) {
        self.0.send_modify(|state| {
            state.interrupted_term = state.live_term().map(|term| (term, cause));
            state.has_ended = true;
        });
    }

    /// Returns why `term` ended, or `None` if it is live.
    pub fn get_loss_cause(&self, term: Term) -> Option<LossCause> {
        let state = self.0.borrow();
        match state.interrupted_term {
            Some((last, cause)) if last == term => Some(cause),
            _ => (state.live_term() != Some(term)).then_some(LossCause::LeaseLapsed),
        }
    }

    pub fn live_term(&self) -> Option<Term> {
        self.0.borrow().live_term()
    }

    pub async fn wait_until_live(&self) {
        let _ = self.0.subscribe().wait_for(|state| state.live_term().is_some()).await;
    }

    /// Returns the status of a guard that was granted in `term`, and whose node was last seen on connection `seen_on`.
    pub fn get_status(&self, term: Term, seen_on: ConnectionId) -> LeaseStatus {
        let state = self.0.borrow();
        if state.live_term() != Some(term) {
            LeaseStatus::Expired
        } else if state.is_connected && state.connection == seen_on {
            LeaseStatus::Confirmed
        } else {
            LeaseStatus::Unconfirmed
        }
    }

    pub async fn wait_until_expired(&self, term: Term) {
        let mut changes = self.0.subscribe();
        loop {
            let delay = {
                let state = changes.borrow_and_update();
                if state.live_term() != Some(term) {
                    return;
                }
                // Timers stop while the machine is suspended, so the clock is checked often.
                state.rule.end().remaining().min(state.rule.timeout() / 8)
            };
            with_timeout(delay, changes.changed()).await;
        }
    }
}

impl LeaseTracker for Lease {
    fn record_commit(&self, sent: BootInstant) {
        self.record_write(sent);
    }

    fn get_expiry(&self) -> Option<BootInstant> {
        self.get_expiry_time()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(600);

    fn connect(lease: &Lease) -> ConnectionId {
        let connection = lease.record_handshake(BootInstant::now(), TIMEOUT);
        lease.record_write(BootInstant::now());
        connection
    }

    #[test]
    fn unobserved_expiry_ends_the_term() {
        let lease = Lease::default();
        let first = connect(&lease);
        let term = lease.live_term().unwrap();
        assert_eq!(lease.get_status(term, first), LeaseStatus::Confirmed);

        lease.0.send_modify(|state| state.rule = LeaseRule::default());
        let second = connect(&lease);
        assert_eq!(lease.get_status(term, second), LeaseStatus::Expired);
        assert_eq!(lease.get_status(lease.live_term().unwrap(), second), LeaseStatus::Confirmed);
    }

    #[test]
    fn node_validated_on_earlier_connection_is_unconfirmed() {
        let lease = Lease::default();
        let first = connect(&lease);
        let term = lease.live_term().unwrap();
        lease.record_disconnect();
        assert_eq!(lease.get_status(term, first), LeaseStatus::Unconfirmed);
        let second = connect(&lease);
        assert_eq!(
            [first, second].map(|seen_on| lease.get_status(term, seen_on)),
            [LeaseStatus::Unconfirmed, LeaseStatus::Confirmed]
        );
    }
}
