//! Built-in ordering invariants for [`Check::invariant`](super::Check::invariant). Like a custom invariant, each is a
//! function of a [`History`].

use std::collections::{BTreeMap, BTreeSet};

use super::history::{History, Waiter};

/// The number of consecutive bypassing grants beyond a policy's bound that counts as starvation. A few can bypass a
/// waiter that is parked behind a long hold.
const STARVATION_MARGIN: usize = 6;

/// Checks that no task is granted while another waits for which `must_go_first(granted, waiting)` returns true.
///
/// # Errors
/// The first such grant.
pub fn never_ahead_of(history: &History, must_go_first: impl Fn(&Waiter, &Waiter) -> bool) -> Result<(), String> {
    for grant in history.grants() {
        if let Some(other) = grant.waiting.iter().find(|other| must_go_first(&grant.granted, other)) {
            return Err(format!("order: {} was granted while {other} waited", grant.granted));
        }
    }
    Ok(())
}

/// Checks that no task bypasses an earlier conflicting task.
pub fn fifo_order(history: &History) -> Result<(), String> {
    never_ahead_of(history, |granted, other| other.arrived_before(granted) && other.mode.conflicts_with(granted.mode))
}

/// Checks that no writer bypasses an earlier writer.
pub fn writers_in_order(history: &History) -> Result<(), String> {
    never_ahead_of(history, |granted, other| granted.is_writer() && other.is_writer() && other.arrived_before(granted))
}

/// Checks that no reader is granted while a writer waits.
pub fn writers_first(history: &History) -> Result<(), String> {
    never_ahead_of(history, |granted, other| granted.is_reader() && other.is_writer())
}

/// Checks that no writer is granted while a reader waits.
pub fn readers_first(history: &History) -> Result<(), String> {
    never_ahead_of(history, |granted, other| granted.is_writer() && other.is_reader())
}

/// Checks that no task is granted while a conflicting task with a higher priority waits.
pub fn priority_order(history: &History) -> Result<(), String> {
    never_ahead_of(history, |granted, other| {
        other.priority > granted.priority && other.mode.conflicts_with(granted.mode)
    })
}

/// Checks that while a tenant's task is queued, each other tenant is granted the write lock at most once.
pub fn tenants_round_robin(history: &History) -> Result<(), String> {
    let mut writers_granted = BTreeMap::new();
    for grant in history.grants() {
        let writer = grant.granted;
        let Some(tenant) = writer.tenant.filter(|_| writer.is_writer()) else { continue };
        for waiter in grant.waiting.iter().filter(|waiter| waiter.tenant.is_some_and(|other| other != tenant)) {
            if let Some(previous) = writers_granted.insert((waiter.task, waiter.position, tenant), writer) {
                return Err(format!("tenants: {waiter} waited for both {previous} and {writer} of tenant {tenant}"));
            }
        }
    }
    Ok(())
}

/// Checks that a reader waits for at most one writer's grant, excluding writers that had no time to park before it
/// arrived.
pub fn readers_wait_for_one_writer(history: &History) -> Result<(), String> {
    let mut writers_granted = BTreeMap::<_, Vec<_>>::new();
    for grant in history.grants() {
        let writer = grant.granted;
        let is_delayed = |reader: &&Waiter| {
            let writer_had_time = history.has_settled_between(writer.arrived_at, reader.arrived_at);
            writer.is_writer() && reader.is_reader() && (writer_had_time || reader.arrived_before(&writer))
        };
        for reader in grant.waiting.iter().filter(is_delayed) {
            let writers = writers_granted.entry((reader.task, reader.position)).or_default();
            writers.push(writer.task);
            if writers.len() > 1 {
                return Err(format!("order: {reader} waited for the writers {writers:?}"));
            }
        }
    }
    Ok(())
}

/// Checks that no task is bypassed by more than `limit` later arrivals. Readers of one session that share a claim count
/// as one.
pub fn bypassed_at_most(limit: usize) -> impl Fn(&History) -> Result<(), String> {
    move |history| {
        let mut bypasses = BTreeMap::<_, (BTreeSet<_>, Vec<_>)>::new();
        for grant in history.grants() {
            for waiter in grant.bypassed() {
                let (positions, tasks) = bypasses.entry((waiter.task, waiter.position)).or_default();
                positions.insert(grant.granted.position);
                tasks.push(grant.granted.task);
                if positions.len() > limit {
                    return Err(format!("bypass: {waiter} was bypassed more than {limit} times, by tasks {tasks:?}"));
                }
            }
        }
        Ok(())
    }
}

/// Checks that the policy has a starvation bound: for every mode and priority, a number of tickets after which a waiter
/// no longer yields to later arrivals. The check's [`Report`](super::Report) has the bound. Also checks that
/// `history` does not exceed it.
///
/// # Errors
/// A schedule in which the wait grows without a bound.
pub fn no_starvation(history: &History) -> Result<(), String> {
    let bound = match &history.starvation {
        Some(analysis) => analysis.compute_bound()?,
        None => 0,
    };
    check_consecutive_bypasses(history, bound as usize + STARVATION_MARGIN)
}

/// Fails once the oldest waiter has had `limit` bypassing grants, each requested after the previous one was granted and
/// the simulation settled.
fn check_consecutive_bypasses(history: &History, limit: usize) -> Result<(), String> {
    let mut bypasses = BTreeMap::new();
    for grant in history.grants() {
        let oldest = grant.waiting.iter().map(|waiter| waiter.position).min();
        for waiter in grant.bypassed().filter(|waiter| Some(waiter.position) == oldest) {
            let (since, tasks) =
                bypasses.entry((waiter.task, waiter.position)).or_insert((waiter.arrived_at, Vec::new()));
            if history.has_settled_between(*since, grant.granted.requested_at) {
                *since = grant.event_index;
                tasks.push(grant.granted.task);
            }
            if tasks.len() == limit {
                return Err(format!(
                    "starvation: the oldest waiter, {waiter}, was bypassed by the consecutive tasks {tasks:?}"
                ));
            }
        }
    }
    Ok(())
}
