//! Tests the lease rule against a model of a client, its follower and the leader. Times are in milliseconds.

use std::collections::BTreeMap;
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::{Config, TestError, TestRunner};

use super::rule::LeaseRule;
use crate::time::BootInstant;

const TICK: u64 = 2_000;

#[derive(Clone, Copy, Debug)]
enum Step {
    Run(u64),
    /// A stopped process or a blocked runtime: the client neither sends nor reads.
    Freeze(u64),
    /// The worst-case freeze: it ends this long before the session would expire.
    FreezeUntilExpiry(u64),
    /// Without locks, heartbeats are syncs.
    SetIdle(bool),
    Write,
    SetDelay(Link, u64),
    /// Drops all messages between the follower and the leader.
    CutFollower,
    CutFollowerAfterResponse,
    /// Another leader takes over. The old leader still responds to all requests except writes.
    Depose,
    /// Reconnects to a follower that is connected to the leader.
    Reconnect,
}

#[derive(Clone, Copy, Debug)]
enum Link {
    ClientToFollower,
    FollowerToLeader,
    LeaderToFollower,
    FollowerToClient,
}

#[derive(Clone, Copy, PartialEq)]
enum RequestKind {
    Handshake,
    Write,
    WriteHeartbeat,
    SyncHeartbeat,
}

#[derive(Clone, Copy)]
enum Message {
    /// A request, and the time at which the client sent it.
    Request(RequestKind, u64),
    Ping,
    Pong {
        has_client_activity: bool,
    },
}

#[derive(Default)]
struct Model {
    now: u64,
    timeout: u64,
    /// Ordered by arrival time, and then by send order.
    in_transit: BTreeMap<(u64, usize), (Link, Message)>,
    sent: usize,
    delays: [u64; 4],
    last_arrivals: [u64; 4],

    expires_at: u64,
    ping_gap: u64,
    next_ping: u64,
    is_deposed: bool,

    has_client_activity: bool,
    is_cut: bool,
    is_cut_after_response: bool,

    rule: LeaseRule,
    /// Two thirds of the timeout after the last committed write was sent.
    naive_end: u64,
    frozen_until: u64,
    is_idle: bool,
    awaits_heartbeat: bool,
    /// The minimum remaining lease time at any write's response.
    min_remaining: Option<u64>,
}

fn to_instant(millis: u64) -> BootInstant {
    BootInstant::default() + Duration::from_millis(millis)
}

fn round_up_to_millis(instant: BootInstant) -> u64 {
    (instant - BootInstant::default()).as_nanos().div_ceil(1_000_000) as u64
}

impl Model {
    fn new(Parameters { timeout, ping_phase, ping_lateness }: Parameters) -> Self {
        let mut model = Self { timeout, ping_gap: TICK / 2 + ping_lateness, next_ping: ping_phase, ..Self::default() };
        model.expires_at = u64::MAX;
        model.apply(Step::Reconnect);
        model.run_until(0);
        model
    }

    fn apply(&mut self, step: Step) {
        match step {
            Step::Run(time) => self.run_until(self.now + time),
            Step::Freeze(time) => self.freeze_until(self.now + time),
            Step::FreezeUntilExpiry(margin) => {
                self.freeze_until(self.now + self.timeout / 2);
                self.freeze_until(self.expires_at.saturating_sub(margin));
            }
            Step::SetIdle(is_idle) => self.is_idle = is_idle,
            Step::Write => self.send_request(RequestKind::Write),
            Step::SetDelay(link, delay) => self.delays[link as usize] = delay,
            Step::CutFollower => self.is_cut = true,
            Step::CutFollowerAfterResponse => self.is_cut_after_response = true,
            Step::Depose => {
                self.touch_session();
                self.is_deposed = true;
            }
            Step::Reconnect => {
                self.in_transit.clear();
                self.last_arrivals = [0; 4];
                self.has_client_activity = false;
                self.is_cut = false;
                self.is_cut_after_response = false;
                self.awaits_heartbeat = true;
                self.send_request(RequestKind::Handshake);
            }
        }
    }

    fn freeze_until(&mut self, time: u64) {
        self.frozen_until = time.max(self.now);
        self.run_until(self.frozen_until.saturating_sub(1).max(self.now));
    }

    fn run_until(&mut self, end: u64) {
        loop {
            let arrival = self.in_transit.first_key_value().map_or(u64::MAX, |((time, _), _)| *time);
            let heartbeat = if self.awaits_heartbeat {
                u64::MAX
            } else {
                round_up_to_millis(self.rule.get_next_heartbeat()).max(self.frozen_until)
            };
            let next = arrival.min(heartbeat).min(self.next_ping);
            self.now = next.clamp(self.now, end);
            if next > end {
                return;
            } else if next == arrival {
                let (_, (link, message)) = self.in_transit.pop_first().unwrap();
                self.receive(link, message);
            } else if next == heartbeat {
                self.awaits_heartbeat = true;
                self.send_request(if self.is_idle { RequestKind::SyncHeartbeat } else { RequestKind::WriteHeartbeat });
            } else {
                self.next_ping += self.ping_gap;
                self.send(Link::LeaderToFollower, Message::Ping);
            }
        }
    }

    fn send_request(&mut self, kind: RequestKind) {
        self.send(Link::ClientToFollower, Message::Request(kind, self.now));
    }

    fn send(&mut self, link: Link, message: Message) {
        let arrival = &mut self.last_arrivals[link as usize];
        *arrival = (self.now + self.delays[link as usize]).max(*arrival);
        self.sent += 1;
        self.in_transit.insert((*arrival, self.sent), (link, message));
    }

    fn receive(&mut self, link: Link, message: Message) {
        match (link, message) {
            (Link::FollowerToLeader | Link::LeaderToFollower, _) if self.is_cut => {}
            (Link::ClientToFollower, _) => {
                self.has_client_activity = true;
                self.send(Link::FollowerToLeader, message);
            }
            (Link::FollowerToLeader, Message::Request(kind, _)) => self.process_on_leader(kind, message),
            (Link::FollowerToLeader, Message::Pong { has_client_activity: true }) => self.touch_session(),
            (Link::LeaderToFollower, Message::Ping) => {
                let has_client_activity = std::mem::take(&mut self.has_client_activity);
                self.send(Link::FollowerToLeader, Message::Pong { has_client_activity });
            }
            (Link::LeaderToFollower, _) => {
                self.is_cut |= self.is_cut_after_response;
                self.send(Link::FollowerToClient, message);
            }
            (Link::FollowerToClient, _) if self.now < self.frozen_until => {
                self.last_arrivals[link as usize] = self.last_arrivals[link as usize].max(self.frozen_until);
                self.send(link, message);
            }
            (Link::FollowerToClient, Message::Request(kind, sent)) => self.on_response(kind, sent),
            _ => {}
        }
    }

    fn process_on_leader(&mut self, kind: RequestKind, request: Message) {
        let has_response = match kind {
            RequestKind::SyncHeartbeat => true,
            RequestKind::Handshake => self.is_deposed || self.now < self.expires_at,
            RequestKind::Write | RequestKind::WriteHeartbeat => !self.is_deposed && self.now < self.expires_at,
        };
        if kind == RequestKind::Handshake {
            self.touch_session();
        }
        if has_response {
            self.send(Link::LeaderToFollower, request);
        }
    }

    /// Sessions expire on the first tick after their timeout.
    fn touch_session(&mut self) {
        if !self.is_deposed && self.now < self.expires_at {
            self.expires_at = ((self.now + self.timeout) / TICK + 1) * TICK;
        }
    }

    fn on_response(&mut self, kind: RequestKind, sent: u64) {
        if kind == RequestKind::Handshake {
            self.rule.record_handshake(to_instant(sent), Duration::from_millis(self.timeout));
            return self.send_request(RequestKind::WriteHeartbeat);
        }
        if kind != RequestKind::SyncHeartbeat {
            let remaining = round_up_to_millis(self.rule.end()).saturating_sub(self.now);
            self.min_remaining = self.min_remaining.map(|minimum| minimum.min(remaining));
            self.rule.record_write(to_instant(sent));
            self.naive_end = sent + self.timeout * 2 / 3;
        }
        if kind != RequestKind::Write {
            self.rule.record_heartbeat(to_instant(sent), to_instant(self.now));
            self.awaits_heartbeat = false;
        }
    }
}

#[derive(Clone, Copy, Debug)]
struct Parameters {
    timeout: u64,
    ping_phase: u64,
    ping_lateness: u64,
}

fn generate_parameters() -> impl Strategy<Value = Parameters> {
    let timeout = prop_oneof![Just(2 * TICK), 2 * TICK..4 * TICK, 4 * TICK..20 * TICK];
    (timeout, 0..TICK / 2, 0..TICK / 25).prop_map(|(timeout, ping_phase, ping_lateness)| Parameters {
        timeout,
        ping_phase,
        ping_lateness,
    })
}

fn generate_steps() -> impl Strategy<Value = Vec<Step>> {
    use Link::*;
    let link = prop::sample::select(&[ClientToFollower, FollowerToLeader, LeaderToFollower, FollowerToClient][..]);
    let time = || prop_oneof![0..50u64, 0..TICK, 0..4 * TICK];
    let step = prop_oneof![
        8 => time().prop_map(Step::Run),
        2 => time().prop_map(Step::Freeze),
        3 => (1..TICK).prop_map(Step::FreezeUntilExpiry),
        2 => any::<bool>().prop_map(Step::SetIdle),
        4 => Just(Step::Write),
        2 => (link, time()).prop_map(|(link, delay)| Step::SetDelay(link, delay)),
        1 => Just(Step::CutFollower),
        2 => Just(Step::CutFollowerAfterResponse),
        1 => Just(Step::Depose),
        2 => Just(Step::Reconnect),
    ];
    prop::collection::vec(step, 0..24)
}

/// Checks after each step that `lease_end` precedes the session's expiry, even if the leader never renews it again.
fn check_lease_safety(lease_end: impl Fn(&Model) -> u64) -> Result<(), TestError<(Parameters, Vec<Step>)>> {
    let config = Config { cases: Config::default().cases.max(20_000), failure_persistence: None, ..Config::default() };
    TestRunner::new(config).run(&(generate_parameters(), generate_steps()), |(parameters, steps)| {
        let mut model = Model::new(parameters);
        for step in steps {
            model.apply(step);
            prop_assert!(lease_end(&model) < model.expires_at, "the lease outlasts the session");
        }
        Ok(())
    })
}

#[test]
fn lease_ends_before_session_expires() {
    check_lease_safety(|model| round_up_to_millis(model.rule.end())).unwrap();
}

#[test]
fn naive_lease_can_outlast_session() {
    assert!(matches!(check_lease_safety(|model| model.naive_end), Err(TestError::Fail(..))));
}

proptest! {
    #[test]
    fn lease_keeps_reserve_and_renews_after_idle_without_faults(
        parameters in generate_parameters(),
        round_trip_percent in 0..10u64,
        idle_for in 0..100 * TICK,
    ) {
        let mut model = Model::new(parameters);
        let timeout = parameters.timeout;
        model.delays = [timeout * round_trip_percent / 400; 4];
        for step in [Step::SetIdle(true), Step::Run(idle_for), Step::SetIdle(false), Step::Write] {
            model.apply(step);
        }
        model.apply(Step::Run(timeout * round_trip_percent / 100));
        prop_assert!(round_up_to_millis(model.rule.end()) > model.now);

        model.min_remaining = Some(timeout);
        model.apply(Step::Run(10 * timeout));
        let reserve = if round_trip_percent == 0 { timeout / 2 } else { timeout / 8 };
        prop_assert!(model.min_remaining >= Some(reserve), "{:?}", model.min_remaining);
    }
}
