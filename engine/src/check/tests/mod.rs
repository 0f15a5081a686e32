mod cached;
mod optimizations;
mod ordering;
mod policy_calls;
mod priorities;
mod sample_policies;

use std::sync::Arc;

use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use zk_recipes_policies::{
    Contender, Fairness, FairnessPolicy, Mode, PhaseFair, PriorityFirst, PriorityWithAging, StrictFifo,
};

use super::client::Mutation;
use super::search::{create_runner, find_counterexample};
use super::*;
use crate::{Layout, Request, Response};

const RELEASE: Step = Step::Release { pick: 0 };
const ROUND_TRIP: Step = Step::RoundTrip { session: 0 };

fn acquire_with_priority(priority: i32, session: usize, mode: Mode) -> Step {
    Step::Acquire { session, mode, priority, waits: true }
}

fn list_built_in_policies() -> Vec<Fairness> {
    [Fairness::ALL, &[Fairness::PriorityFirst, Fairness::PriorityWithAging(PriorityWithAging::new(3))]].concat()
}

fn apply_steps(simulation: &mut Simulation, steps: &[Step]) {
    for step in steps {
        simulation.apply(*step).unwrap();
    }
}

fn simulate(policy: impl FairnessPolicy, steps: &[Step]) -> Simulation {
    let mut simulation = Simulation::new(policy);
    apply_steps(&mut simulation, steps);
    simulation
}

#[test]
fn mixed_policies_exclude_and_never_deadlock() {
    let policies = prop::array::uniform3(prop::sample::select(list_built_in_policies()));
    let case = |(policies, steps): ([Fairness; 3], _)| {
        (Simulation::with_policies(policies.map(|policy| Arc::new(policy) as _)), steps)
    };
    find_counterexample((policies, schedules()).prop_map(case), &[]).unwrap();
}

/// A policy that yields according to a truth table over both modes, the ticket order and the priority order. Bit 19
/// restricts it to even tickets.
#[derive(Clone, Copy, Debug)]
struct TruthTablePolicy(u32);

impl FairnessPolicy for TruthTablePolicy {
    fn name(&self) -> &str {
        "arbitrary"
    }

    fn may_yield(&self, mode: Mode) -> bool {
        self.0 >> (16 + u32::from(mode == Mode::Write)) & 1 == 1
    }

    fn yields_to(&self, waiter: &Contender, other: &Contender) -> bool {
        let inputs =
            [waiter.is_writer(), other.is_writer(), other.arrived_before(waiter), other.priority() > waiter.priority()];
        let is_exempt = self.0 >> 19 & 1 == 1 && other.ticket() % 2 == 1;
        !is_exempt && self.0 >> inputs.into_iter().fold(0, |row, input| row * 2 + u32::from(input)) & 1 == 1
    }

    fn readers_join_late(&self) -> bool {
        self.0 >> 18 & 1 == 1
    }
}

fn check_truth_table_policies(cases: impl Strategy<Value = (TruthTablePolicy, Vec<Step>)>) {
    let result = create_runner().run(&cases, |(policy, steps)| {
        let mut simulation = Simulation::new(policy);
        simulation.expects_cycles = true;
        let outcome = steps.into_iter().try_for_each(|step| simulation.apply(step)).and_then(|()| simulation.finish());
        if let Err(violation) = outcome {
            let is_policy_error = policy.readers_join_late() && violation.starts_with("order: a reader joined");
            prop_assert!(is_policy_error, "{violation}\n{}", simulation.format_trace());
        }
        Ok(())
    });
    result.unwrap();
}

#[test]
fn no_policy_can_break_exclusion_or_hang_the_lock() {
    check_truth_table_policies((any::<u32>().prop_map(TruthTablePolicy), schedules()));
}

#[test]
fn sequence_exhaustion_preserves_exclusion() {
    let case = |(policy, remaining, mut steps): (Fairness, i32, Vec<Step>)| {
        let mut simulation = Simulation::new(policy);
        simulation.state.server.counter = Some(i32::MAX - remaining);
        simulation.expects_failures = true;
        // Curator does not handle an exhausted counter.
        steps.retain(|step| !matches!(step, Step::CuratorAcquire { .. }));
        (simulation, steps)
    };
    let cases = (prop::sample::select(Fairness::ALL), 0..8, schedules()).prop_map(case);
    find_counterexample(cases, &[]).unwrap();
}

fn simulate_exclusive(policy: impl FairnessPolicy, layout: Layout) -> Simulation {
    let mut simulation = Simulation::new(policy);
    for (unique_id, client) in (0..).zip(&mut simulation.state.clients) {
        client.config.layout = layout;
        client.reset_coordinator(unique_id);
    }
    simulation
}

/// Adapts `step` to a layout that has only writers. The model of Curator is that of its read-write lock.
fn to_exclusive_step(step: Step) -> Option<Step> {
    let mode = Mode::Write;
    match step {
        Step::Acquire { session, priority, waits, .. } => Some(Step::Acquire { session, mode, priority, waits }),
        Step::Reacquire { pick, .. } => Some(Step::Reacquire { pick, mode }),
        Step::Downgrade { .. } | Step::CuratorAcquire { .. } => None,
        step => Some(step),
    }
}

#[test]
fn semaphore_grants_exactly_its_permit_count() {
    let case = |(permits, steps): (usize, Vec<Step>)| {
        let steps = steps.into_iter().filter_map(to_exclusive_step).collect();
        (simulate_exclusive(StrictFifo, Layout::Leases(permits)), steps)
    };
    find_counterexample((1..4usize, schedules()).prop_map(case), &[]).unwrap();
}

/// Early claims occur only while there are no readers.
#[test]
fn mutex_with_early_claims_keeps_policy_order() {
    let case = |(policy, steps): (Fairness, Vec<Step>)| {
        (simulate_exclusive(policy, Layout::Mutex), steps.into_iter().filter_map(to_exclusive_step).collect())
    };
    find_counterexample((prop::sample::select(list_built_in_policies()), schedules()).prop_map(case), &[]).unwrap();
}

#[test]
fn probing_grants_long_queue_in_fifo_order() {
    let writers =
        (0..40).map(|index| Step::Acquire { session: index % SESSIONS, mode: Mode::Write, priority: 0, waits: true });
    let writers: Vec<_> = writers.flat_map(|step| [step, Step::Settle]).collect();
    let curator = [Step::CuratorAcquire { mode: Mode::Read }; 3];
    let case =
        move |steps: Vec<Step>| (Simulation::new(StrictFifo), [&writers[..2], &curator, &writers, &steps].concat());
    let cases = schedules().prop_map(case);
    let mut test_runner = TestRunner::deterministic();
    for _ in 0..100 {
        let (mut simulation, steps) = cases.new_tree(&mut test_runner).unwrap().current();
        apply_steps(&mut simulation, &steps);
        simulation.finish().unwrap();
        invariants::fifo_order(simulation.history()).unwrap();
    }
}

/// The part of a name that all nodes of one coordinator share.
const SESSION_PREFIX_LEN: usize = 27;

fn run_with_mutation(policy: Fairness, mutation: Mutation) -> Counterexample {
    let case = move |steps| {
        let mut simulation = Simulation::new(policy);
        simulation.mutation = Some(mutation);
        (simulation, steps)
    };
    find_counterexample(schedules().prop_map(case), &[]).expect_err("the check did not detect the mutation")
}

#[test]
fn check_detects_reader_bypassing_write_claim() {
    // While a session has only created read claims, its listings omit all write claims.
    let counterexample =
        run_with_mutation(Fairness::ReaderPreferred, |request, response, mutation_state| match (request, response) {
            (Request::Create { prefix, .. } | Request::Unpark { prefix, .. }, _) => mutation_state.push(prefix.clone()),
            (_, Ok(Response::Children(names))) if mutation_state.iter().all(|prefix| prefix.ends_with("__READ__")) => {
                names.retain(|name| !name.contains("__WRIT__"));
            }
            _ => {}
        });
    assert!(
        ["exclusion", "tokens"].iter().any(|kind| counterexample.violation().starts_with(kind)),
        "{counterexample}"
    );
}

#[test]
fn check_detects_stale_listing_after_unpark() {
    // After an unpark, the session's listing omits other sessions' nodes that its previous listing did not contain.
    let counterexample =
        run_with_mutation(Fairness::WriterPreferred, |request, response, mutation_state| match (request, response) {
            (Request::Unpark { parked, .. }, Ok(_)) => mutation_state.push(parked[..SESSION_PREFIX_LEN].to_owned()),
            (_, Ok(Response::Children(names))) => {
                if mutation_state.last().is_some_and(|prefix| prefix.len() == SESSION_PREFIX_LEN) {
                    names.retain(|name| mutation_state.iter().any(|known| name.starts_with(known)));
                }
                mutation_state.clone_from(names);
            }
            _ => {}
        });
    assert!(
        ["exclusion", "order", "tokens"].iter().any(|kind| counterexample.violation().starts_with(kind)),
        "{counterexample}"
    );
}

#[test]
fn check_detects_cyclic_policy_with_short_trace() {
    let always_yields = TruthTablePolicy((1 << 18) - 1);
    let counterexample = check_policy(always_yields).unwrap_err();
    assert!(counterexample.violation().starts_with("deadlock"), "{counterexample}");
    assert!(counterexample.to_string().lines().count() <= 10, "{counterexample}");
}

#[test]
fn check_detects_late_reader_bypassing_non_yielding_writer() {
    let cases = schedules().prop_map(|steps| (Simulation::new(TruthTablePolicy(1 << 18)), steps));
    let counterexample = find_counterexample(cases, &[]).unwrap_err();
    assert!(counterexample.violation().starts_with("order: a reader joined"), "{counterexample}");
}
