//! Checks a policy's relation without the engine: that it has no cycle, and that the other methods agree with it.
//!
//! A cycle may need any scale of ticket gap and of priority. So this samples sets of contenders on a logarithmic scale,
//! compares every pair in each set, and shrinks the first set that has a violation.

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;
use zk_recipes_policies::{Contender, FairnessPolicy, Mode};

use super::priorities::Priorities;

/// One bit for each contender of a sample.
type ContenderSet = u64;

const SAMPLE_SIZE: usize = 48;
/// The number of samples for each pair of a priority scale and a ticket scale.
const SAMPLES_PER_SCALE: usize = 6;
/// A policy may add a constant to a ticket without an overflow below this limit.
const MAX_REQUIRED_TICKET: i32 = 1 << 30;
/// The exponent of the first power of ten that exceeds every difference of two priorities.
const MAX_PRIORITY_EXPONENT: u32 = 10;

enum Violation {
    /// The indices of contenders that each yield to the next.
    Cycle(Vec<usize>),
    /// A description, and the indices of the waiter and of the other contender.
    Contradiction(String, usize, usize),
    Panic(usize, usize),
}

/// Returns a description of the first violation, on several lines.
pub(super) fn check_relation(policy: &dyn FairnessPolicy, priorities: &Priorities, seed: u64) -> Result<(), String> {
    let mut rng = Rng::with_seed(seed);
    for priority_exponent in 0..=MAX_PRIORITY_EXPONENT {
        let max_offset = 10i64.pow(priority_exponent);
        let max_ticket = if priority_exponent == MAX_PRIORITY_EXPONENT { i32::MAX - 1 } else { MAX_REQUIRED_TICKET };
        for ticket_bits in (0..=i32::BITS - 1).flat_map(|bits| [bits; SAMPLES_PER_SCALE]) {
            let tickets = sample_tickets(&mut rng, ticket_bits, max_ticket);
            let sample = sample_contenders(&mut rng, tickets, priorities, max_offset);
            let is_required = |index: usize| {
                sample[index].ticket() <= MAX_REQUIRED_TICKET && priorities.is_required(sample[index].priority())
            };
            match find_violation(policy, &sample) {
                None => {}
                Some(Violation::Panic(waiter, other)) if !is_required(waiter) || !is_required(other) => return Ok(()),
                Some(panic @ Violation::Panic(..)) => return Err(describe_violation(panic, &sample)),
                Some(violation) => {
                    let (violation, sample) = shrink_sample(policy, violation, sample, priorities.get_origin());
                    return Err(describe_violation(violation, &sample));
                }
            }
        }
    }
    Ok(())
}

/// Returns a number in `1..=2^max_bits` whose logarithm is uniform.
fn sample_logarithmic(rng: &mut Rng, max_bits: u32) -> i64 {
    let bits = rng.u32(0..=max_bits);
    rng.i64(1..=1 << bits)
}

/// Returns ascending tickets: either uniform over `2^bits` values, or with gaps of every scale up to that.
fn sample_tickets(rng: &mut Rng, bits: u32, max_ticket: i32) -> Vec<i32> {
    let first = if rng.bool() { 0 } else { sample_logarithmic(rng, MAX_REQUIRED_TICKET.ilog2() - 1) };
    let is_uniform = rng.bool();
    let mut tickets = vec![first];
    for index in 0..SAMPLE_SIZE - 1 {
        let ticket =
            if is_uniform { first + rng.i64(0..=1 << bits) } else { tickets[index] + sample_logarithmic(rng, bits) };
        tickets.push(ticket);
    }
    tickets.sort_unstable();
    tickets.dedup();
    tickets.into_iter().filter(|ticket| *ticket <= max_ticket.into()).map(|ticket| ticket as i32).collect()
}

/// Some samples have few distinct priorities or only one mode, because a cycle may need equal ones.
fn sample_contenders(rng: &mut Rng, tickets: Vec<i32>, priorities: &Priorities, max_offset: i64) -> Vec<Contender> {
    let level_count = [1, 2, 3, 5, SAMPLE_SIZE, SAMPLE_SIZE][rng.usize(0..6)];
    let mut levels = Vec::new();
    for _ in 0..level_count {
        let magnitude = match rng.u8(0..6) {
            0 => 0,
            1 => max_offset,
            2 => sample_logarithmic(rng, max_offset.ilog2()),
            _ => rng.i64(0..=max_offset),
        };
        levels.push(priorities.get_at_offset(if rng.bool() { magnitude } else { -magnitude }));
    }
    let writer_percent = [0, 50, 50, 100][rng.usize(0..4)];
    let create_contender = |ticket| {
        let mode = if rng.u8(0..100) < writer_percent { Mode::Write } else { Mode::Read };
        Contender::new(mode, ticket, levels[rng.usize(0..level_count)])
    };
    tickets.into_iter().map(create_contender).collect()
}

fn find_violation(policy: &dyn FairnessPolicy, sample: &[Contender]) -> Option<Violation> {
    let mut yield_targets: Vec<ContenderSet> = vec![0; sample.len()];
    for (waiter_index, waiter) in sample.iter().enumerate() {
        for (other_index, other) in sample.iter().enumerate().filter(|(index, _)| *index != waiter_index) {
            let call_twice = || [policy.yields_to(waiter, other), policy.yields_to(waiter, other)];
            let Ok(results) = catch_unwind(AssertUnwindSafe(call_twice)) else {
                return Some(Violation::Panic(waiter_index, other_index));
            };
            if let Some(description) = find_contradiction(policy, waiter, other, results) {
                return Some(Violation::Contradiction(description, waiter_index, other_index));
            }
            yield_targets[waiter_index] |= ContenderSet::from(results[0]) << other_index;
        }
    }
    find_cycle(&yield_targets).map(Violation::Cycle)
}

/// `results` are those of two calls of `yields_to(waiter, other)`.
fn find_contradiction(
    policy: &dyn FairnessPolicy,
    waiter: &Contender,
    other: &Contender,
    results: [bool; 2],
) -> Option<String> {
    match results {
        [true, false] | [false, true] => Some("`yields_to` returned both true and false".into()),
        [true, true] if !policy.may_yield(waiter.mode()) => {
            Some(format!("`may_yield({:?})` is false, but `yields_to` is true", waiter.mode()))
        }
        [true, true] if !policy.may_be_preferred(other.mode()) => {
            Some(format!("`may_be_preferred({:?})` is false, but `yields_to` is true", other.mode()))
        }
        [false, false] if waiter.is_writer() && other.is_reader() && policy.readers_join_late() => {
            Some("`readers_join_late` is true, but `yields_to` is false".into())
        }
        _ => None,
    }
}

/// `yield_targets[i]` has the contenders that contender `i` yields to.
fn find_cycle(yield_targets: &[ContenderSet]) -> Option<Vec<usize>> {
    // Removes the contenders that could be granted, until none is left or all that remain yield to another.
    let mut waiting: ContenderSet = (1 << yield_targets.len()) - 1;
    let find_grantable = |waiting: ContenderSet| {
        (0..yield_targets.len()).find(|index| waiting >> index & 1 == 1 && yield_targets[*index] & waiting == 0)
    };
    while let Some(index) = find_grantable(waiting) {
        waiting &= !(1 << index);
    }
    if waiting == 0 {
        return None;
    }
    let mut chain = Vec::new();
    let mut current = waiting.trailing_zeros() as usize;
    while !chain.contains(&current) {
        chain.push(current);
        current = (yield_targets[current] & waiting).trailing_zeros() as usize;
    }
    Some(chain.into_iter().skip_while(|index| *index != current).collect())
}

/// Simplifies `sample` for as long as it has a violation.
fn shrink_sample(
    policy: &dyn FairnessPolicy,
    mut violation: Violation,
    mut sample: Vec<Contender>,
    origin: i32,
) -> (Violation, Vec<Contender>) {
    let keep_if_violated = |simpler: Vec<Contender>| Some((find_violation(policy, &simpler)?, simpler));
    loop {
        let next = list_simpler_samples(&sample, origin).into_iter().find_map(keep_if_violated);
        match next {
            Some(simpler) => (violation, sample) = simpler,
            None => return (violation, sample),
        }
    }
}

/// Returns the variants of `sample` with one contender less, one ticket gap smaller, or one priority nearer to
/// `origin`.
fn list_simpler_samples(sample: &[Contender], origin: i32) -> Vec<Vec<Contender>> {
    let halve_repeatedly =
        |delta: i64| std::iter::successors(Some(delta), |delta| Some(delta / 2)).take_while(|delta| *delta != 0);
    let subtract = |indices: std::ops::Range<usize>, ticket_delta: i64, priority_delta: i64| {
        let mut simpler = sample.to_vec();
        for contender in &mut simpler[indices] {
            let ticket = i64::from(contender.ticket()) - ticket_delta;
            let priority = i64::from(contender.priority()) - priority_delta;
            *contender = Contender::new(contender.mode(), ticket as i32, priority as i32);
        }
        simpler
    };
    let mut variants: Vec<_> =
        (0..sample.len()).map(|index| [&sample[..index], &sample[index + 1..]].concat()).collect();
    for (index, contender) in sample.iter().enumerate() {
        let min_ticket = index.checked_sub(1).map_or(0, |previous| sample[previous].ticket() + 1);
        for delta in halve_repeatedly((contender.ticket() - min_ticket).into()) {
            variants.push(subtract(index..sample.len(), delta, 0));
        }
        for delta in halve_repeatedly(i64::from(contender.priority()) - i64::from(origin)) {
            variants.push(subtract(index..index + 1, 0, delta));
        }
    }
    variants
}

fn describe_violation(violation: Violation, sample: &[Contender]) -> String {
    match violation {
        Violation::Cycle(indices) => {
            let mut description = format!("deadlock: `yields_to` has a cycle of {} waiters", indices.len());
            for (index, next) in indices.iter().zip(indices.iter().cycle().skip(1)) {
                description += &format!("\n  task {} ({}) yields to task {}", index + 1, sample[*index], next + 1);
            }
            description
        }
        Violation::Contradiction(description, waiter, other) => {
            format!("contradiction: {description} for `waiter` ({}) and `other` ({})", sample[waiter], sample[other])
        }
        Violation::Panic(waiter, other) => describe_panic(&sample[waiter], &sample[other]),
    }
}

pub(super) fn describe_panic(waiter: &Contender, other: &Contender) -> String {
    format!(
        "panic: `yields_to` panicked for `waiter` ({waiter}) and `other` ({other}). If it overflowed, compute in \
         `i64`: tickets can have any size. `Check::priorities` excludes priorities that cannot occur"
    )
}
