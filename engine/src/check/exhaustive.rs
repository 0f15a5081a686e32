//! Explores every interleaving of a few contenders, by a depth-first search over the states of a [`Simulation`].
//!
//! A transition is a call, the server's execution of one request, a release, or a `Settle` while no request is in
//! flight. Responses and events are delivered at once: other sessions cannot distinguish a late delivery from a late
//! execution of the request that it causes.

use std::fmt::Debug;
use std::hash::BuildHasher;
use std::ops::RangeInclusive;
use std::{panic, thread};

use rustc_hash::{FxBuildHasher, FxHashSet};
use zk_recipes_policies::{Contender, Mode};

use super::history::{Event, History, Invariant};
use super::report::Counterexample;
use super::simulation::Simulation;
use super::step::{SESSIONS, Step};
use crate::{QueueConfig, Request};

/// The state count grows more than a hundredfold with each contender.
pub(super) const MAX_CONTENDERS: usize = 4;
/// No contender needs this many transitions, unless the sessions livelock.
const MAX_DEPTH_PER_CONTENDER: usize = 100;

/// The search for one assignment of priorities.
struct Search {
    /// The priority of each contender, in the order of their calls.
    priorities: Vec<i32>,
    /// True if there are invariants, for which the earlier grants distinguish two states.
    compares_grants: bool,
    visited: FxHashSet<u64>,
    /// The simulations in which every task has released.
    finished: Vec<Simulation>,
}

#[derive(Clone)]
struct SearchState {
    simulation: Simulation,
    /// The fingerprint of each session, or `None` if it has changed.
    session_fingerprints: [Option<u64>; SESSIONS],
    depth: usize,
}

/// Returns the number of distinct states.
pub(super) fn explore_interleavings(
    initial: &Simulation,
    contender_count: usize,
    priority_range: RangeInclusive<i32>,
    invariants: &[Invariant],
) -> Result<usize, Counterexample> {
    let compares_grants = !invariants.is_empty();
    let mut assignments = list_priority_assignments(contender_count, priority_range);
    if !compares_grants && !depends_on_priority(&initial.state.clients[0].config, &assignments) {
        assignments.truncate(1);
    }
    let run_search = |priorities| {
        let mut search = Search { priorities, compares_grants, visited: FxHashSet::default(), finished: Vec::new() };
        search.explore(SearchState {
            simulation: initial.clone(),
            session_fingerprints: [None; SESSIONS],
            depth: 0,
        })?;
        Ok(search)
    };
    thread::scope(|scope| {
        let threads: Vec<_> =
            assignments.into_iter().map(|priorities| scope.spawn(move || run_search(priorities))).collect();
        let mut state_count = 0;
        for thread in threads {
            let search = thread.join().unwrap_or_else(|payload| panic::resume_unwind(payload))?;
            state_count += search.visited.len();
            for simulation in &search.finished {
                simulation
                    .check_invariants(invariants)
                    .map_err(|violation| Counterexample::new(violation, simulation))?;
            }
        }
        Ok(state_count)
    })
}

/// Returns equal priorities, and then each order of `contender_count` priorities that are spread over `range`.
fn list_priority_assignments(contender_count: usize, range: RangeInclusive<i32>) -> Vec<Vec<i32>> {
    let min = i64::from(*range.start());
    let span = i64::from(*range.end()) - min;
    let mut orders = vec![Vec::new()];
    for level in 0..contender_count {
        let priority = (min + span * level as i64 / (contender_count as i64 - 1).max(1)) as i32;
        let insert_everywhere = |order: &Vec<i32>| {
            (0..=level).map(|index| [&order[..index], &[priority], &order[index..]].concat()).collect::<Vec<_>>()
        };
        orders = orders.iter().flat_map(insert_everywhere).collect();
    }
    let mut assignments = vec![vec![0.clamp(*range.start(), *range.end()); contender_count]];
    for order in orders {
        if !assignments.contains(&order) {
            assignments.push(order);
        }
    }
    assignments
}

/// Returns false if the priorities in `assignments` change no result of the policy, for the tickets that can occur.
fn depends_on_priority(config: &QueueConfig, assignments: &[Vec<i32>]) -> bool {
    let default_priority = assignments[0][0];
    let mut contenders = FxHashSet::default();
    for priority in assignments.iter().flatten() {
        for ticket in 0..4 * assignments[0].len() as i32 {
            contenders.extend([Mode::Read, Mode::Write].map(|mode| Contender::new(mode, ticket, *priority)));
        }
    }
    let reset_priority = |contender: &Contender| Contender::new(contender.mode(), contender.ticket(), default_priority);
    let differs = |waiter: &Contender, other: &Contender| {
        config.yields_to(waiter, other).ok() != config.yields_to(&reset_priority(waiter), &reset_priority(other)).ok()
    };
    contenders
        .iter()
        .any(|waiter| contenders.iter().any(|other| waiter.ticket() != other.ticket() && differs(waiter, other)))
}

impl Search {
    fn explore(&mut self, mut state: SearchState) -> Result<(), Counterexample> {
        let fingerprint = self.compute_fingerprint(&mut state);
        if !self.visited.insert(fingerprint) {
            return Ok(());
        }
        if state.depth > MAX_DEPTH_PER_CONTENDER * self.priorities.len() {
            let violation = format!("livelock: the tasks have not finished after {} steps", state.depth);
            return Err(Counterexample::new(violation, &state.simulation));
        }
        let steps = self.list_steps(&state.simulation);
        if steps.is_empty() {
            state.simulation.finish().map_err(|violation| Counterexample::new(violation, &state.simulation))?;
            self.finished.push(state.simulation);
            return Ok(());
        }
        for (mut next, step) in std::iter::repeat_n(state, steps.len()).zip(steps) {
            next.apply_transition(step).map_err(|violation| Counterexample::new(violation, &next.simulation))?;
            self.explore(next)?;
        }
        Ok(())
    }

    /// The server's watches need no hash: with immediate delivery, they are those that the coordinators have recorded.
    fn compute_fingerprint(&self, state: &mut SearchState) -> u64 {
        let SearchState { simulation, session_fingerprints, .. } = state;
        let sessions = simulation.history().get_sessions();
        let expects_calls = sessions.len() < self.priorities.len();
        let mut active_sessions = Vec::new();
        for (client, fingerprint) in simulation.state.clients.iter().zip(session_fingerprints) {
            if expects_calls || !client.coordinator().is_idle() {
                active_sessions.push(
                    *fingerprint.get_or_insert_with(|| hash_debug_output((client.coordinator(), &client.outbound))),
                );
            }
        }
        let server = &simulation.state.server;
        let node_names: Vec<_> = server.nodes.keys().collect();
        let holders = simulation.holders();
        let grants = self.compares_grants.then(|| hash_grants(simulation.history()));
        FxBuildHasher.hash_one((node_names, server.counter, sessions, active_sessions, holders, grants))
    }

    fn list_steps(&self, simulation: &Simulation) -> Vec<Step> {
        let busy_sessions = (0..SESSIONS).filter(|session| !simulation.state.clients[*session].outbound.is_empty());
        let mut steps: Vec<_> = busy_sessions.map(|session| Step::Serve { session }).collect();
        let has_settled = simulation.history().events().last() == Some(&Event::Settled);
        if steps.is_empty() && !simulation.waiters().is_empty() && !has_settled {
            steps.push(Step::Settle);
        }
        steps.extend((0..simulation.holders().len()).map(|pick| Step::Release { pick }));
        let sessions = simulation.history().get_sessions();
        if let Some(&priority) = self.priorities.get(sessions.len()) {
            // Unused sessions are interchangeable.
            let first_unused = sessions.iter().max().map_or(0, |session| session + 1);
            for session in 0..=first_unused.min(SESSIONS - 1) {
                steps.extend([Mode::Write, Mode::Read].map(|mode| Step::Acquire {
                    session,
                    mode,
                    priority,
                    waits: true,
                }));
            }
        }
        steps
    }
}

impl SearchState {
    /// Applies `step`, and then the steps whose timing no other session can observe.
    fn apply_transition(&mut self, step: Step) -> Result<(), String> {
        self.depth += 1;
        let sole_caller_session = self.find_sole_caller_session(step);
        self.apply(step)?;
        if let Some(session) = sole_caller_session {
            self.apply(Step::Serve { session })?;
        }
        while let Some(step) = self.find_unobservable_step() {
            self.apply(step)?;
        }
        Ok(())
    }

    fn apply(&mut self, step: Step) -> Result<(), String> {
        match step.session().or_else(|| self.get_releasing_session(step)) {
            Some(session) => self.session_fingerprints[session] = None,
            None => self.session_fingerprints = [None; SESSIONS],
        }
        self.simulation.apply(step)
    }

    fn get_releasing_session(&self, step: Step) -> Option<usize> {
        let Step::Release { pick } = step else { return None };
        self.simulation.state.tasks[&self.simulation.holders()[pick]].session
    }

    /// If `step` is a call in a session with no other task and no request in flight, returns that session. The call
    /// then has no effect until its request is executed.
    fn find_sole_caller_session(&self, step: Step) -> Option<usize> {
        let state = &self.simulation.state;
        let (session, expected_task_count) = match step {
            Step::Acquire { session, .. } => (session, 0),
            _ => (self.get_releasing_session(step)?, 1),
        };
        let task_count = state.find_tasks(|task| task.session == Some(session)).len();
        (task_count == expected_task_count && state.clients[session].outbound.is_empty()).then_some(session)
    }

    /// Returns a delivery, or the execution of a watch on the session's own node, which only that session changes.
    fn find_unobservable_step(&self) -> Option<Step> {
        self.simulation.state.clients.iter().enumerate().find_map(|(session, client)| match client.outbound.front() {
            _ if !client.inbound.is_empty() => Some(Step::Deliver { session }),
            Some(Request::Watch(name)) if client.coordinator().owns(name) => Some(Step::Serve { session }),
            _ => None,
        })
    }
}

/// Covers every field of the engine's state, without requiring `Hash` of it.
fn hash_debug_output(value: impl Debug) -> u64 {
    FxBuildHasher.hash_one(format!("{value:?}"))
}

/// Hashes the grants so far, and the number of arrivals that a later grant must observe.
fn hash_grants(history: &History) -> u64 {
    let events = history.events();
    let settled_at = events.iter().rposition(|event| *event == Event::Settled).unwrap_or(0);
    let settled_arrival_count =
        events[..settled_at].iter().filter(|event| matches!(event, Event::Arrived { .. })).count();
    let mut grants = Vec::new();
    for grant in history.grants() {
        let waiters = [grant.granted].into_iter().chain(grant.waiting);
        grants.push(waiters.map(|waiter| (waiter.task, waiter.mode, waiter.ticket)).collect::<Vec<_>>());
    }
    FxBuildHasher.hash_one((settled_arrival_count, grants))
}
