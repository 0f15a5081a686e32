//! Finds the starvation bound of a policy: the greatest ticket gap at which a waiter yields to a later arrival.
//!
//! A waiter stays parked only while a contender that it yields to remains. If it yields to later arrivals only up to
//! some gap, those are finitely many, and it is granted once they have left. Otherwise a stream of overlapping arrivals
//! keeps it parked indefinitely.

use std::fmt;
use std::sync::{Arc, OnceLock};

use zk_recipes_policies::{Contender, FairnessPolicy, Mode};

use super::priorities::Priorities;
use super::relation::describe_panic;
use super::simulation::Simulation;
use super::step::Step;
use crate::{Layout, QueueConfig};

/// A waiter that still yields at this gap, a quarter of all tickets, has no bound.
const UNBOUNDED_GAP: i32 = 1 << 29;
const MAX_GAP: i32 = 2 * UNBOUNDED_GAP - WAITER_TICKETS[1];
/// A policy may treat the first ticket specially, or use a remainder of the ticket. The second is a prime.
const WAITER_TICKETS: [i32; 2] = [0, 15_485_863];
/// The distance between the gaps beyond `UNBOUNDED_GAP` that are probed. A prime, so that their remainders vary.
const PROBE_STRIDE: usize = 7_368_787;
const MODES: [Mode; 2] = [Mode::Read, Mode::Write];
/// The number of arrivals in the trace of a starving schedule.
const TRACE_ROUNDS: usize = 4;

/// Computes the bound on first use. All histories of one check share it.
pub(super) struct StarvationAnalysis {
    policy: Arc<dyn FairnessPolicy>,
    priorities: Priorities,
    bound: OnceLock<Result<u32, String>>,
}

/// The mode and the priority of a waiter, and those of the contenders that arrive after it.
#[derive(Clone, Copy)]
struct Stream {
    waiter_mode: Mode,
    waiter_priority: i32,
    arrival_mode: Mode,
    arrival_priority: i32,
}

/// The arguments for which the policy panicked.
struct Panicked(Contender, Contender);

impl StarvationAnalysis {
    pub fn new(policy: Arc<dyn FairnessPolicy>, priorities: Priorities) -> Self {
        Self { policy, priorities, bound: OnceLock::new() }
    }

    /// Returns the bound for the simulated priorities, or a description of a schedule that has none.
    pub fn compute_bound(&self) -> Result<u32, String> {
        self.bound.get_or_init(|| self.analyze_streams()).clone()
    }

    /// Returns the bound if it has been computed.
    pub fn get_bound(&self) -> Option<u32> {
        self.bound.get()?.clone().ok()
    }

    fn analyze_streams(&self) -> Result<u32, String> {
        let config = QueueConfig::new(Layout::ReadWrite, self.policy.clone());
        let simulated = self.priorities.get_simulated_range();
        let mut bound = 0;
        for stream in list_streams(&self.priorities) {
            let is_simulated =
                simulated.contains(&stream.waiter_priority) && simulated.contains(&stream.arrival_priority);
            let starving_stream = match stream.find_bound(&config) {
                Ok(Some(stream_bound)) if is_simulated => {
                    bound = bound.max(stream_bound.unsigned_abs());
                    continue;
                }
                Ok(Some(_)) => continue,
                Ok(None) if is_simulated => Ok(Some(stream)),
                Ok(None) => stream.find_threshold(&config),
                Err(panicked) => Err(panicked),
            };
            match starving_stream {
                Ok(None) => {}
                Ok(Some(stream)) => return Err(self.describe_starvation(stream)),
                Err(Panicked(waiter, other)) => {
                    let is_required = [waiter, other].iter().all(|each| self.priorities.is_required(each.priority()));
                    return if is_required { Err(describe_panic(&waiter, &other)) } else { Ok(bound) };
                }
            }
        }
        Ok(bound)
    }

    fn describe_starvation(&self, stream: Stream) -> String {
        let Stream { waiter_mode, waiter_priority, arrival_mode, arrival_priority } = stream;
        let description = format!(
            "starvation: a waiter ({waiter_mode}, priority {waiter_priority}) yields to later arrivals ({arrival_mode}, \
             priority {arrival_priority}) without a bound, also after {UNBOUNDED_GAP} tickets"
        );
        let arrival = Step::Acquire { session: 0, mode: arrival_mode, priority: arrival_priority, waits: true };
        let waiter = Step::Acquire { session: 1, mode: waiter_mode, priority: waiter_priority, waits: true };
        let rounds = [arrival, Step::Release { pick: 0 }].repeat(TRACE_ROUNDS);
        let mut steps = [arrival, waiter].into_iter().chain(rounds).flat_map(|step| [step, Step::Settle]);
        let mut simulation = Simulation::new(self.policy.clone());
        let has_run = steps.all(|step| simulation.apply(step).is_ok());
        // The schedule has no ticket gaps, which some policies need before a waiter yields.
        if !has_run || !simulation.waiters().contains(&2) {
            return description;
        }
        format!(
            "{description}\n{}  task 2 still waits, for as long as the arrivals continue",
            simulation.format_trace()
        )
    }
}

impl fmt::Debug for StarvationAnalysis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("StarvationAnalysis").field(&self.policy.name()).finish()
    }
}

/// Returns the streams for all modes and for priorities on a logarithmic scale, those nearest to the origin first.
fn list_streams(priorities: &Priorities) -> Vec<Stream> {
    let round_offsets = (1..10).flat_map(|exponent| [2, 5, 10].map(|factor| factor * 10i64.pow(exponent)));
    let offsets = (0..=10).chain(round_offsets).flat_map(|offset| [offset, -offset]);
    let mut levels = Vec::new();
    let mut streams = Vec::new();
    for priority in offsets.map(|offset| priorities.get_at_offset(offset)) {
        if levels.contains(&priority) {
            continue;
        }
        levels.push(priority);
        for (waiter_priority, arrival_priority) in
            levels.iter().flat_map(|level| [(*level, priority), (priority, *level)])
        {
            for waiter_mode in MODES {
                streams.extend(MODES.map(|arrival_mode| Stream {
                    waiter_mode,
                    waiter_priority,
                    arrival_mode,
                    arrival_priority,
                }));
            }
        }
    }
    streams
}

impl Stream {
    fn yields_at(self, waiter_ticket: i32, gap: i32, config: &QueueConfig) -> Result<bool, Panicked> {
        let waiter = Contender::new(self.waiter_mode, waiter_ticket, self.waiter_priority);
        let arrival = Contender::new(self.arrival_mode, waiter_ticket + gap, self.arrival_priority);
        config.yields_to(&waiter, &arrival).map_err(|_| Panicked(waiter, arrival))
    }

    /// Returns the greatest gap at which the waiter yields, or `None` if there is no bound.
    fn find_bound(self, config: &QueueConfig) -> Result<Option<i32>, Panicked> {
        let mut bound = 0;
        for waiter_ticket in WAITER_TICKETS {
            for gap in (UNBOUNDED_GAP..MAX_GAP).step_by(PROBE_STRIDE) {
                if self.yields_at(waiter_ticket, gap, config)? {
                    return Ok(None);
                }
            }
            // Descends geometrically to a gap at which the waiter yields.
            let mut upper = UNBOUNDED_GAP;
            let mut lower = UNBOUNDED_GAP - 1;
            while lower > 0 && !self.yields_at(waiter_ticket, lower, config)? {
                upper = lower;
                lower -= (lower / 4).max(1);
            }
            let last_gap =
                find_last(lower.into(), upper.into(), |gap| self.yields_at(waiter_ticket, gap as i32, config))?;
            bound = bound.max(last_gap as i32);
        }
        Ok(Some(bound))
    }

    /// For a stream without a bound, moves both priorities toward 0 until there is one. Returns the last stream without
    /// a bound, or `None` if the bound had merely grown with the priorities beyond the range of tickets.
    fn find_threshold(self, config: &QueueConfig) -> Result<Option<Self>, Panicked> {
        let step_count = i64::from(self.waiter_priority.unsigned_abs().max(self.arrival_priority.unsigned_abs()));
        let scale_to = |step: i64| Self {
            waiter_priority: (i64::from(self.waiter_priority) * step / step_count) as i32,
            arrival_priority: (i64::from(self.arrival_priority) * step / step_count) as i32,
            ..self
        };
        let is_bounded = |step| Ok(!scale_to(step).yields_at(0, UNBOUNDED_GAP, config)?);
        // Finds the lowest threshold. At higher ones, the policy's arithmetic may have wrapped around.
        let mut upper = 1;
        while upper < step_count && is_bounded(upper)? {
            upper *= 2;
        }
        let last_bounded = find_last(upper / 2, upper.min(step_count), is_bounded)?;
        let has_grown = scale_to(last_bounded).find_bound(config)?.is_none_or(|bound| bound > UNBOUNDED_GAP / 4);
        Ok((!has_grown).then(|| scale_to(last_bounded + 1)))
    }
}

/// Returns the last value in `lower..upper` that satisfies `predicate`, by binary search. `lower` counts as one.
fn find_last(
    mut lower: i64,
    mut upper: i64,
    predicate: impl Fn(i64) -> Result<bool, Panicked>,
) -> Result<i64, Panicked> {
    while upper - lower > 1 {
        let middle = lower.midpoint(upper);
        if predicate(middle)? {
            lower = middle;
        } else {
            upper = middle;
        }
    }
    Ok(lower)
}
