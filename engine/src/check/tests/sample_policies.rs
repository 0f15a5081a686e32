//! The checker's results for plausible policies, with its default settings.

use std::cmp::Reverse;
use std::sync::atomic::{AtomicBool, Ordering};

use zk_recipes_policies::RankPolicy;

use super::super::invariants::no_starvation;
use super::*;

type Relation = fn(&Contender, &Contender) -> bool;

/// A policy whose other methods allow every relation, unless a field is changed.
#[derive(Clone, Copy)]
struct SamplePolicy {
    relation: Relation,
    never_yields: Option<Mode>,
    never_preferred: Option<Mode>,
    readers_join_late: bool,
}

impl FairnessPolicy for SamplePolicy {
    fn name(&self) -> &str {
        "sample"
    }

    fn may_yield(&self, mode: Mode) -> bool {
        self.never_yields != Some(mode)
    }

    fn yields_to(&self, waiter: &Contender, other: &Contender) -> bool {
        (self.relation)(waiter, other)
    }

    fn may_be_preferred(&self, mode: Mode) -> bool {
        self.never_preferred != Some(mode)
    }

    fn readers_join_late(&self) -> bool {
        self.readers_join_late
    }
}

fn create_policy(relation: Relation) -> SamplePolicy {
    SamplePolicy { relation, never_yields: None, never_preferred: None, readers_join_late: false }
}

/// Returns how many tickets `other` arrived before `waiter`.
fn get_age_gap(waiter: &Contender, other: &Contender) -> i64 {
    i64::from(waiter.ticket()) - i64::from(other.ticket())
}

fn get_priority_gap(waiter: &Contender, other: &Contender) -> i64 {
    i64::from(other.priority()) - i64::from(waiter.priority())
}

fn yields_by_priority(waiter: &Contender, other: &Contender) -> bool {
    (other.priority(), Reverse(other.ticket())) > (waiter.priority(), Reverse(waiter.ticket()))
}

/// Higher priority first, except that a contender that is `GAP` tickets older always has precedence.
fn yields_by_priority_unless_older<const GAP: i64>(waiter: &Contender, other: &Contender) -> bool {
    if get_age_gap(waiter, other).abs() >= GAP {
        other.arrived_before(waiter)
    } else {
        yields_by_priority(waiter, other)
    }
}

/// Order of arrival, except that a priority that is higher by `GAP` has precedence.
fn yields_by_arrival_unless_higher<const GAP: i64>(waiter: &Contender, other: &Contender) -> bool {
    if get_priority_gap(waiter, other).abs() >= GAP {
        yields_by_priority(waiter, other)
    } else {
        other.arrived_before(waiter)
    }
}

fn assert_rejected(name: &str, outcome: Result<impl std::fmt::Debug, Counterexample>, expected: &str) {
    let counterexample = outcome.expect_err(name);
    assert!(counterexample.violation().starts_with(expected), "{name}: {counterexample}");
}

#[test]
fn check_rejects_cyclic_policies() {
    let relations: [(&str, Relation); 11] = [
        ("50 tickets older wins", yields_by_priority_unless_older::<50>),
        ("100,000 tickets older wins", yields_by_priority_unless_older::<100_000>),
        ("500,000,000 tickets older wins", yields_by_priority_unless_older::<500_000_000>),
        ("a priority higher by 10 wins", yields_by_arrival_unless_higher::<10>),
        ("a priority higher by 1,000,000 wins", yields_by_arrival_unless_higher::<1_000_000>),
        ("equal priorities yield to each other", |waiter, other| other.priority() >= waiter.priority()),
        ("higher or earlier", |waiter, other| other.priority() > waiter.priority() || other.arrived_before(waiter)),
        ("each mode yields to the other", |waiter, other| waiter.mode() != other.mode()),
        ("writers by priority, readers by arrival", |waiter, other| match (waiter.mode(), other.mode()) {
            (Mode::Write, Mode::Write) => yields_by_priority(waiter, other),
            (Mode::Read, Mode::Read) => false,
            _ => other.arrived_before(waiter),
        }),
        ("tickets compared modulo 1,000", |waiter, other| {
            (1..500).contains(&get_age_gap(waiter, other).rem_euclid(1_000))
        }),
        ("the newest of any three adjacent first", |waiter, other| match get_age_gap(waiter, other) {
            -2..=2 => waiter.arrived_before(other),
            _ => other.arrived_before(waiter),
        }),
    ];
    for (name, relation) in relations {
        assert_rejected(name, check_policy(create_policy(relation)), "deadlock");
    }
}

#[test]
fn check_rejects_policies_that_contradict_themselves_or_panic() {
    static FLAG: AtomicBool = AtomicBool::new(false);
    let by_priority = create_policy(yields_by_priority);
    let urgent_writers_bypass_readers =
        create_policy(|waiter, other| waiter.is_writer() && other.is_reader() && waiter.priority() < 1_000);
    for (name, policy, expected) in [
        (
            "readers yield",
            SamplePolicy { never_yields: Some(Mode::Read), ..by_priority },
            "contradiction: `may_yield(Read)`",
        ),
        (
            "writers are preferred",
            SamplePolicy { never_preferred: Some(Mode::Write), ..by_priority },
            "contradiction: `may_be_preferred(Write)`",
        ),
        (
            "late readers",
            SamplePolicy { readers_join_late: true, ..urgent_writers_bypass_readers },
            "contradiction: `readers_join_late`",
        ),
        (
            "mutable state",
            create_policy(|_, _| FLAG.fetch_not(Ordering::Relaxed)),
            "contradiction: `yields_to` returned both",
        ),
        (
            "division by the priority",
            create_policy(|waiter, other| other.ticket() / other.priority() < waiter.ticket() / waiter.priority()),
            "panic",
        ),
    ] {
        assert_rejected(name, check_policy(policy), expected);
    }
}

#[test]
fn no_starvation_rejects_policies_without_a_bound() {
    let relations: [(&str, Relation); 8] = [
        ("by ticket modulo 7", |waiter, other| waiter.ticket() % 7 > other.ticket() % 7),
        ("by ticket modulo 100", |waiter, other| waiter.ticket() % 100 > other.ticket() % 100),
        ("by priority", yields_by_priority),
        ("last in, first out", |waiter, other| waiter.arrived_before(other)),
        ("negative priorities last", |waiter, other| waiter.priority() < 0 && other.priority() >= 0),
        ("a priority of 1,000,000 first", |waiter, other| {
            waiter.priority() < 1_000_000 && other.priority() >= 1_000_000
        }),
        ("even tickets first", |waiter, other| waiter.ticket() % 2 > other.ticket() % 2),
        ("readers yield to urgent writers", |waiter, other| {
            waiter.is_reader() && other.is_writer() && other.priority() > 50
        }),
    ];
    for (name, relation) in relations {
        assert_rejected(name, Check::new(create_policy(relation)).invariant(no_starvation).run(), "starvation");
    }
}

#[test]
fn check_accepts_starvation_free_policies_and_reports_their_bounds() {
    let delay_writers = |delay: i32| {
        let compute_rank =
            move |contender: &Contender| contender.ticket() + if contender.is_writer() { delay } else { 0 };
        Box::new(RankPolicy::new("delay", compute_rank))
    };
    let by_batch = |contender: &Contender| (contender.ticket() / 100, Reverse(contender.priority()));
    let narrow_aging = |contender: &Contender| contender.ticket() - 10 * contender.priority();
    let policies: [(Box<dyn FairnessPolicy>, u32); 7] = [
        (Box::new(PhaseFair), 0),
        (delay_writers(20), 19),
        (delay_writers(1_000_000), 999_999),
        (Box::new(PriorityWithAging::new(5)), 999),
        (Box::new(PriorityWithAging::new(1_000_000)), 199_999_999),
        (Box::new(RankPolicy::new("batch", by_batch)), 99),
        (Box::new(RankPolicy::new("narrow", narrow_aging)), 1_999),
    ];
    for (policy, expected_bound) in policies {
        let name = policy.name().to_owned();
        let report = Check::new(policy).invariant(no_starvation).run().expect(&name);
        assert_eq!(report.starvation_bound, Some(expected_bound), "{name}");
    }
}

#[test]
fn check_accepts_acyclic_policies_that_may_starve() {
    check_policy(create_policy(|waiter, other| waiter.arrived_before(other))).unwrap();
    check_policy(create_policy(|waiter, other| waiter.priority() < 0 && other.priority() >= 0)).unwrap();
    check_policy(RankPolicy::new("deadline", |contender: &Contender| contender.priority())).unwrap();
}

#[test]
fn cycle_is_shrunk_and_printed() {
    let counterexample = check_policy(create_policy(yields_by_priority_unless_older::<50>)).unwrap_err();
    let lines: Vec<_> = counterexample.violation().lines().collect();
    assert_eq!(lines[0], "deadlock: `yields_to` has a cycle of 3 waiters");
    assert!(lines[1].starts_with("  task 1 (") && lines[1].contains("ticket 0,"), "{counterexample}");
    assert!(lines[1..].iter().any(|line| line.contains("ticket 50,")), "{counterexample}");
}

#[test]
fn priorities_limit_the_search() {
    let policy = create_policy(yields_by_arrival_unless_higher::<10>);
    Check::new(policy).priorities(1..=10).run().unwrap();
    assert_rejected("1..=11", Check::new(policy).priorities(1..=11).run(), "deadlock");
}
