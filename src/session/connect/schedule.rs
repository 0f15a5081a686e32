//! The order and timing of connection attempts, as a state machine without I/O or a clock.
//!
//! A round queries the provider, resolves each name, and tries each address once: first the provided addresses, then
//! the discovered ones. The next attempt starts when one fails or is slow. The next round does not wait for slow
//! attempts either.

use std::collections::{HashMap, HashSet};
use std::mem;
use std::time::Duration;

use super::directory::{Directory, Endpoint};
use crate::time::{BootInstant, double_delay};

const MIN_DELAY: Duration = Duration::from_millis(10);
const MAX_DELAY: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq)]
pub(in crate::session) enum DialMode {
    /// Tries each server once.
    OneRound,
    /// Never gives up.
    UntilConnected,
}

/// The I/O that [`Schedule::advance`] requests.
#[derive(Debug, PartialEq)]
pub(super) enum DialAction {
    StartAttempt(Endpoint),
    /// `queries_provider` is false if the previous round's query is still pending.
    StartRound {
        queries_provider: bool,
    },
    LookUpDiscovered,
    EndRound,
    /// All endpoints were tried, in [`DialMode::OneRound`].
    GiveUpIfIdle,
    Wait,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    #[default]
    BeforeRound,
    Provided,
    Discovered,
}

pub(super) struct Schedule {
    mode: DialMode,
    session_timeout: Duration,
    /// The duration of the latest handshake.
    handshake_time: Duration,
    is_querying_provider: bool,
    pending_lookups: HashSet<Endpoint>,
    attempts: HashMap<Endpoint, Attempt>,
    round: Round,
    /// The delay after this round.
    round_delay: Duration,
    next_step: BootInstant,
}

struct Attempt {
    started: BootInstant,
    /// Whether the handshake has succeeded.
    is_opened: bool,
}

#[derive(Default)]
struct Round {
    phase: Phase,
    /// After this time, the round does not wait for pending lookups.
    lookup_deadline: BootInstant,
    started_lookups: HashSet<Endpoint>,
    resolved: HashSet<Endpoint>,
    untried: Vec<Endpoint>,
}

impl Schedule {
    pub fn new(mode: DialMode, session_timeout: Duration, handshake_time: Duration, now: BootInstant) -> Self {
        Self {
            mode,
            session_timeout,
            handshake_time,
            is_querying_provider: false,
            pending_lookups: HashSet::new(),
            attempts: HashMap::new(),
            round: Round::default(),
            round_delay: MIN_DELAY,
            next_step: now,
        }
    }

    /// When to call [`advance`](Self::advance).
    pub fn next_step(&self) -> BootInstant {
        self.next_step
    }

    /// Starts an attempt, or advances the round to its next phase.
    pub fn advance(&mut self, directory: &Directory, now: BootInstant) -> DialAction {
        let has_pending_query = self.is_querying_provider || !self.pending_lookups.is_empty();
        let is_searching = has_pending_query && now < self.round.lookup_deadline;
        if let Some(endpoint) = self.select_endpoint(directory, is_searching) {
            self.start_attempt(endpoint.clone(), now);
            return DialAction::StartAttempt(endpoint);
        }
        match self.round.phase {
            Phase::BeforeRound => {
                let lookup_deadline = now + self.get_attempt_delay();
                self.round = Round { phase: Phase::Provided, lookup_deadline, ..Round::default() };
                DialAction::StartRound { queries_provider: !mem::replace(&mut self.is_querying_provider, true) }
            }
            _ if is_searching => {
                self.next_step = self.round.lookup_deadline;
                DialAction::Wait
            }
            Phase::Provided => {
                self.round.phase = Phase::Discovered;
                DialAction::LookUpDiscovered
            }
            Phase::Discovered if self.mode == DialMode::OneRound => {
                self.next_step = now + self.get_attempt_delay();
                DialAction::GiveUpIfIdle
            }
            Phase::Discovered => {
                self.end_round(now);
                DialAction::EndRound
            }
        }
    }

    /// Returns true if `name` must be resolved, which is once per round and not while a lookup of it is pending.
    pub fn start_lookup(&mut self, name: &Endpoint) -> bool {
        self.round.started_lookups.insert(name.clone()) && self.pending_lookups.insert(name.clone())
    }

    pub fn on_provided(&mut self, now: BootInstant) {
        self.is_querying_provider = false;
        self.advance_if_idle(now);
    }

    /// `addresses` is empty if the lookup of `name` has failed.
    pub fn on_resolved(&mut self, name: &Endpoint, addresses: Vec<Endpoint>, now: BootInstant) {
        self.pending_lookups.remove(name);
        for endpoint in addresses {
            // Skips a duplicate address, unless the earlier entry was discovered and this one is provided.
            let covers = |other: &Endpoint| {
                other.get_dial_host() == endpoint.get_dial_host() && other.is_discovered <= endpoint.is_discovered
            };
            if !self.round.resolved.iter().chain(self.attempts.keys()).any(covers) {
                self.round.resolved.insert(endpoint.clone());
                self.round.untried.push(endpoint);
            }
        }
        self.advance_if_idle(now);
    }

    /// Records a successful handshake, and delays the next attempt so that this one can commit its write.
    pub fn on_opened(&mut self, endpoint: &Endpoint, handshake_time: Duration, now: BootInstant) {
        self.handshake_time = handshake_time;
        self.next_step = self.next_step.max(now + self.get_attempt_delay());
        if let Some(attempt) = self.attempts.get_mut(endpoint) {
            attempt.is_opened = true;
        }
    }

    /// Ends a successful attempt, and returns when it started.
    pub fn on_confirmed(&mut self, endpoint: &Endpoint) -> Option<BootInstant> {
        self.attempts.remove(endpoint).map(|attempt| attempt.started)
    }

    pub fn on_failed(&mut self, endpoint: &Endpoint, now: BootInstant) {
        self.attempts.remove(endpoint);
        if self.round.phase != Phase::BeforeRound && !self.attempts.values().any(|other| other.is_opened) {
            self.next_step = now;
        } else if self.attempts.is_empty() {
            self.next_step = self.next_step.min(now + self.round_delay);
        }
    }

    pub fn has_attempt_after(&self, time: BootInstant) -> bool {
        self.attempts.values().any(|attempt| attempt.started > time)
    }

    /// Repeats an attempt that took from `started` until `now`, and starts no other for twice that time.
    pub fn restart_attempt(&mut self, endpoint: Endpoint, started: BootInstant, now: BootInstant) {
        self.start_attempt(endpoint, now);
        self.next_step = now + 2 * (now - started);
    }

    /// Forgets all pending I/O, and returns the endpoints of the attempts.
    pub fn abandon_all(&mut self) -> Vec<Endpoint> {
        self.is_querying_provider = false;
        self.pending_lookups.clear();
        mem::take(&mut self.attempts).into_keys().collect()
    }

    fn start_attempt(&mut self, endpoint: Endpoint, now: BootInstant) {
        self.attempts.insert(endpoint, Attempt { started: now, is_opened: false });
        self.next_step = now + self.get_attempt_delay();
    }

    fn end_round(&mut self, now: BootInstant) {
        self.round.phase = Phase::BeforeRound;
        self.next_step = now + self.round_delay.mul_f64(0.5 + fastrand::f64() / 2.0);
        // Short relative to the lease, so that little of the lease is wasted once a server is reachable.
        self.round_delay = double_delay(self.round_delay, MIN_DELAY, MAX_DELAY.min(self.session_timeout / 20));
    }

    /// Selects an untried endpoint at random, to spread clients over the servers. The last used server comes last.
    fn select_endpoint(&mut self, directory: &Directory, is_searching: bool) -> Option<Endpoint> {
        let was_used = |endpoint: &Endpoint| directory.was_used_last(endpoint);
        let untried = self.round.untried.iter().enumerate();
        let candidates = untried.filter(|(_, endpoint)| !(is_searching && was_used(endpoint)));
        let (index, _) =
            candidates.min_by_key(|(_, endpoint)| (endpoint.is_discovered, was_used(endpoint), fastrand::u32(..)))?;
        Some(self.round.untried.swap_remove(index))
    }

    /// Returns the delay between attempts. A healthy server must be able to respond within it, because a later
    /// handshake takes the session from an earlier one.
    fn get_attempt_delay(&self) -> Duration {
        (self.session_timeout / 20).clamp(MIN_DELAY, MAX_DELAY).max(2 * self.handshake_time)
    }

    fn advance_if_idle(&mut self, now: BootInstant) {
        if self.attempts.is_empty() && (self.round.phase != Phase::BeforeRound || !self.round.untried.is_empty()) {
            self.next_step = now;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::servers::Host;
    use super::*;

    const SESSION_TIMEOUT: Duration = Duration::from_secs(4);
    const ATTEMPT_DELAY: Duration = Duration::from_millis(200);

    fn build_endpoint(port: u16) -> Endpoint {
        Endpoint { host: Host::parse(&format!("127.0.0.1:{port}")).unwrap(), address: None, is_discovered: false }
    }

    /// Starts a round in which the provider lists `server_count` servers, from port 1 on.
    fn start_round(schedule: &mut Schedule, server_count: u16) {
        let now = schedule.next_step();
        assert_eq!(schedule.advance(&Directory::default(), now), DialAction::StartRound { queries_provider: true });
        schedule.on_provided(now);
        for endpoint in (1..=server_count).map(build_endpoint) {
            assert!(schedule.start_lookup(&endpoint));
            schedule.on_resolved(&endpoint, vec![endpoint.clone()], now);
        }
    }

    fn build_schedule(mode: DialMode) -> Schedule {
        Schedule::new(mode, SESSION_TIMEOUT, Duration::ZERO, BootInstant::default())
    }

    fn take_attempt(schedule: &mut Schedule, directory: &Directory) -> Endpoint {
        match schedule.advance(directory, schedule.next_step()) {
            DialAction::StartAttempt(endpoint) => endpoint,
            other => panic!("expected an attempt, got {other:?}"),
        }
    }

    #[test]
    fn silent_servers_are_tried_at_intervals_and_the_last_used_comes_last() {
        let mut directory = Directory::default();
        directory.record_connected(build_endpoint(2));
        let mut schedule = build_schedule(DialMode::UntilConnected);
        start_round(&mut schedule, 3);
        let endpoints = [(); 3].map(|()| take_attempt(&mut schedule, &directory));
        assert_eq!(endpoints[2], build_endpoint(2));
        assert_eq!(schedule.next_step(), BootInstant::default() + 3 * ATTEMPT_DELAY);
    }

    #[test]
    fn failure_starts_the_next_attempt_at_once_unless_a_handshake_has_succeeded() {
        let directory = Directory::default();
        let mut schedule = build_schedule(DialMode::UntilConnected);
        start_round(&mut schedule, 4);
        let failed = take_attempt(&mut schedule, &directory);
        schedule.on_failed(&failed, BootInstant::default());
        assert_eq!(schedule.next_step(), BootInstant::default());

        let slow = take_attempt(&mut schedule, &directory);
        let failed = take_attempt(&mut schedule, &directory);
        let now = BootInstant::default() + Duration::from_millis(300);
        schedule.on_opened(&slow, Duration::from_millis(300), now);
        schedule.on_failed(&failed, now);
        assert_eq!(schedule.next_step(), now + Duration::from_millis(600));
    }

    #[test]
    fn delay_between_rounds_grows_to_a_twentieth_of_the_session_timeout() {
        let directory = Directory::default();
        let mut schedule = build_schedule(DialMode::UntilConnected);
        for max_delay in [10, 20, 40, 80, 160, 200, 200].map(Duration::from_millis) {
            let now = schedule.next_step();
            start_round(&mut schedule, 1);
            let endpoint = take_attempt(&mut schedule, &directory);
            schedule.on_failed(&endpoint, now);
            assert_eq!(schedule.advance(&directory, now), DialAction::LookUpDiscovered);
            assert_eq!(schedule.advance(&directory, now), DialAction::EndRound);
            assert!((max_delay / 2..=max_delay).contains(&(schedule.next_step() - now)));
        }
    }

    #[test]
    fn silent_provider_delays_a_single_round_only_until_the_lookup_deadline() {
        let directory = Directory::default();
        let mut schedule = build_schedule(DialMode::OneRound);
        let actions = [(); 4].map(|()| schedule.advance(&directory, schedule.next_step()));
        let start = DialAction::StartRound { queries_provider: true };
        assert_eq!(actions, [start, DialAction::Wait, DialAction::LookUpDiscovered, DialAction::GiveUpIfIdle]);
        assert_eq!(schedule.next_step(), BootInstant::default() + 2 * ATTEMPT_DELAY);
    }
}
