//! The ordering guarantees of the built-in policies, checked against the history alone.

use zk_recipes_policies::{ReaderPreferred, WriterPreferred};

use super::super::invariants::*;
use super::*;

#[test]
fn fifo_has_no_bypass_or_starvation() {
    Check::new(StrictFifo).invariant(fifo_order).invariant(bypassed_at_most(0)).invariant(no_starvation).run().unwrap();
}

#[test]
fn writer_preferred_grants_no_reader_while_writer_waits() {
    Check::new(WriterPreferred).invariant(writers_first).invariant(writers_in_order).run().unwrap();
}

#[test]
fn reader_preferred_grants_no_writer_while_reader_waits() {
    Check::new(ReaderPreferred).invariant(readers_first).invariant(writers_in_order).run().unwrap();
}

#[test]
fn phase_fair_delays_reader_by_one_writer_without_starvation() {
    let check = Check::new(PhaseFair).invariant(readers_wait_for_one_writer).invariant(writers_in_order);
    check.invariant(no_starvation).run().unwrap();
}

#[test]
fn preferring_policies_starve_other_mode_with_short_trace() {
    for (policy, starved) in [(Fairness::ReaderPreferred, "write"), (Fairness::WriterPreferred, "read")] {
        let counterexample = Check::new(policy).invariant(no_starvation).run().unwrap_err();
        assert!(
            counterexample.violation().starts_with("starvation") && counterexample.violation().contains(starved),
            "{counterexample}"
        );
        assert!(counterexample.to_string().lines().count() <= 30, "{counterexample}");
    }
}

#[test]
fn each_invariant_fails_for_policy_without_that_guarantee() {
    // Writers yield to later writers.
    let last_writer_first = TruthTablePolicy(1 << 17 | 0b11 << 0b1100);
    for (check, kind) in [
        (Check::new(PhaseFair).invariant(fifo_order), "order"),
        (Check::new(last_writer_first).invariant(writers_in_order), "order"),
        (Check::new(StrictFifo).invariant(writers_first), "order"),
        (Check::new(StrictFifo).invariant(readers_first), "order"),
        (Check::new(StrictFifo).invariant(readers_wait_for_one_writer), "order"),
        (Check::new(ReaderPreferred).invariant(bypassed_at_most(5)), "bypass"),
    ] {
        let counterexample = check.run().unwrap_err();
        assert!(counterexample.violation().starts_with(kind), "{counterexample}");
    }
}

#[test]
fn check_rejects_out_of_range_session_index() {
    let counterexample =
        Check::new(StrictFifo).schedules(Just(vec![Step::ask(SESSIONS, Mode::Read)])).run().unwrap_err();
    assert!(counterexample.violation().contains("there are only 3"), "{counterexample}");
}
