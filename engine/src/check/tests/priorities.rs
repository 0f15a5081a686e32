//! Priorities, tenants, elections by priority, and the exhaustive search.

use super::super::invariants::*;
use super::*;
use crate::{has_preferred_successor, is_outranked};

#[test]
fn priority_first_grants_by_priority_and_may_starve() {
    Check::new(PriorityFirst).invariant(priority_order).run().unwrap();
    let counterexample = Check::new(PriorityFirst).invariant(no_starvation).run().unwrap_err();
    assert!(counterexample.violation().ends_with("task 2 still waits, for as long as the arrivals continue"));
}

#[test]
fn tenants_are_served_round_robin() {
    Check::new(StrictFifo).schedules(tenant_schedules()).invariant(tenants_round_robin).run().unwrap();
}

#[test]
fn each_invariant_for_priorities_and_tenants_fails_without_that_guarantee() {
    let counterexample = Check::new(StrictFifo).invariant(priority_order).run().unwrap_err();
    assert!(counterexample.violation().starts_with("order"), "{counterexample}");
    let counterexample = Check::new(PriorityFirst).invariant(tenants_round_robin).run().unwrap_err();
    assert!(counterexample.violation().starts_with("tenants"), "{counterexample}");
}

#[test]
fn leader_is_outranked_exactly_when_a_higher_priority_waits() {
    let outcome = create_runner().run(&schedules(), |steps| {
        let mut simulation = simulate_exclusive(PriorityFirst, Layout::Latch);
        for step in steps.into_iter().filter_map(to_exclusive_step).chain([Step::Settle]) {
            simulation.apply(step).map_err(TestCaseError::fail)?;
        }
        let entries = simulation.get_queue_entries();
        let [leader, waiters @ ..] = &entries[..] else { return Ok(()) };
        let get_rank = |entry: &QueueEntry| (-entry.contender.priority(), entry.contender.ticket());
        let best_waiter = waiters.iter().min_by_key(|entry| get_rank(entry));
        let expected = best_waiter.is_some_and(|best| get_rank(best) < get_rank(leader));
        let names = || entries.iter().map(|entry| entry.name.as_str());
        let config = &simulation.state.clients[0].config;
        prop_assert_eq!(is_outranked(names(), &leader.name, config), expected);
        prop_assert_eq!(has_preferred_successor(names(), &leader.name, config), expected);
        // Otherwise observers would briefly report a candidate that never leads.
        prop_assert_eq!(waiters.first().filter(|next| next.scheme.is_some()).or(best_waiter), best_waiter);
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn exhaustive_search_passes_priority_first_with_three_contenders() {
    let check = Check::new(PriorityFirst).schedules(Just(Vec::new())).invariant(priority_order);
    let report = check.exhaustive(3).run().unwrap();
    assert!(report.state_count > Some(100_000), "{report}");
}

#[test]
fn exhaustive_search_finds_a_violation_that_needs_three_contenders() {
    let check = |count| Check::new(PhaseFair).schedules(Just(Vec::new())).invariant(fifo_order).exhaustive(count).run();
    assert!(check(2).unwrap().state_count > Some(100));
    let counterexample = check(3).unwrap_err();
    assert!(counterexample.violation().starts_with("order"), "{counterexample}");
}

#[test]
fn check_rejects_invalid_settings() {
    let counterexample = Check::new(StrictFifo).exhaustive(5).run().unwrap_err();
    assert_eq!(counterexample.violation(), "`contender_count` must be in 1..=4, got 5");
    let counterexample = Check::new(StrictFifo).priorities(std::ops::RangeInclusive::new(1, 0)).run().unwrap_err();
    assert!(counterexample.violation().contains("must not be empty"), "{counterexample}");
}

/// Each priority yields to the next, modulo 3. So each member of a cycle has one yield target, and may claim early.
struct ModularPolicy;

impl FairnessPolicy for ModularPolicy {
    fn name(&self) -> &str {
        "modular"
    }

    fn may_yield(&self, _: Mode) -> bool {
        true
    }

    fn yields_to(&self, waiter: &Contender, other: &Contender) -> bool {
        (other.priority() - waiter.priority()).rem_euclid(3) == 1
    }
}

#[test]
fn cycle_of_writers_neither_stalls_nor_livelocks() {
    let case = |steps: Vec<Step>| {
        let mut simulation = simulate_exclusive(ModularPolicy, Layout::Mutex);
        simulation.expects_cycles = true;
        (simulation, steps.into_iter().filter_map(to_exclusive_step).collect())
    };
    find_counterexample(schedules().prop_map(case), &[]).unwrap();
}

#[test]
fn try_campaign_does_not_outrank_the_leader() {
    let mut simulation = simulate_exclusive(PriorityFirst, Layout::Latch);
    let try_campaign = Step::Acquire { session: 1, mode: Mode::Write, priority: 10, waits: false };
    apply_steps(&mut simulation, &[Step::ask(0, Mode::Write), Step::Settle, try_campaign, Step::Serve { session: 1 }]);
    let entries = simulation.get_queue_entries();
    assert_eq!(entries.len(), 2);
    let names = entries.iter().map(|entry| entry.name.as_str());
    assert!(!has_preferred_successor(names, &entries[0].name, &simulation.state.clients[0].config));
}
