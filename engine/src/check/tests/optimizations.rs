//! Schedules that random generation rarely produces, which test the engine's optimizations and lost writes.

use super::*;
use Mode::{Read, Write};
use Step::{Cancel, DeleteExternally, RoundTrip, Serve, Settle};

/// Task 1 holds, task 2 has an early claim, task 3 is parked, and session 0 has listed them for task 4.
fn simulate_parked_writer() -> Simulation {
    let calls = [Step::ask(0, Write), Step::ask(1, Write), Step::ask(1, Write), Step::ask(0, Read)];
    simulate(PhaseFair, &calls.map(|call| [call, Settle]).concat())
}

fn get_claim_flags(simulation: &Simulation) -> Vec<bool> {
    let mut entries = simulation.get_queue_entries();
    entries.sort_by_key(|entry| entry.contender.ticket());
    entries.iter().map(|entry| entry.scheme.is_some()).collect()
}

#[test]
fn parked_create_fails_if_yield_target_is_deleted() {
    let mut simulation = simulate_parked_writer();
    apply_steps(&mut simulation, &[Cancel { pick: 0 }, Cancel { pick: 0 }, Settle, RELEASE, Settle, RELEASE, Settle]);
    apply_steps(&mut simulation, &[Step::ask(0, Write), Serve { session: 0 }]);
    assert_eq!(simulation.get_queue_entries(), []);
    apply_steps(&mut simulation, &[Settle]);
    assert_eq!(simulation.holders(), [5]);
}

#[test]
fn failed_parked_create_falls_back_to_claim() {
    let mut simulation = simulate_parked_writer();
    // The parked create fails, and the listing that follows it shows another parked writer.
    apply_steps(&mut simulation, &[Cancel { pick: 1 }, Step::ask(2, Write), Settle, Step::ask(0, Write), ROUND_TRIP]);
    apply_steps(&mut simulation, &[Serve { session: 0 }]);
    let newest = simulation.get_queue_entries().into_iter().max_by_key(|entry| entry.contender.ticket()).unwrap();
    assert!(newest.contender.is_writer() && newest.scheme.is_some());
}

#[test]
fn only_the_next_writer_claims_early() {
    for policy in [Fairness::PhaseFair, Fairness::ReaderPreferred, Fairness::PriorityFirst] {
        let calls = [0, 1, 2, 0].map(|session| [Step::ask(session, Write), Settle]);
        let mut simulation = simulate(policy, &calls.concat());
        assert_eq!(get_claim_flags(&simulation), [true, true, false, false], "{policy}");
        apply_steps(&mut simulation, &[RELEASE, Settle]);
        assert_eq!(get_claim_flags(&simulation), [true, true, false], "{policy}");
    }
}

#[test]
fn early_claim_parks_for_reader_that_arrives_just_before_the_release() {
    let mut simulation = simulate(PhaseFair, &[Step::ask(0, Write), Settle, Step::ask(1, Write), Settle]);
    apply_steps(&mut simulation, &[Step::ask(0, Read), RELEASE, Serve { session: 0 }, Serve { session: 0 }, Settle]);
    assert_eq!(simulation.holders(), [3]);
}

#[test]
fn early_claims_under_different_policies_do_not_alternate_forever() {
    let policies = list_built_in_policies();
    for (first, second) in policies.iter().flat_map(|first| policies.iter().map(move |second| (*first, *second))) {
        let mut simulation = Simulation::with_policies([first, first, second].map(|policy| Arc::new(policy) as _));
        let calls = [Step::ask(1, Write), Step::CuratorAcquire { mode: Write }, acquire_with_priority(1, 2, Write)];
        apply_steps(&mut simulation, &[&calls[..], &[Step::ask(2, Write), Step::ask(1, Write)]].concat());
        simulation.finish().unwrap_or_else(|violation| panic!("{first}, {second}: {violation}"));
    }
}

#[test]
fn no_writer_claims_early_after_a_reader() {
    let calls = [Step::ask(0, Read), Step::ask(1, Write), Step::ask(1, Write), RELEASE];
    let simulation = simulate(PhaseFair, &calls.map(|call| [call, Settle]).concat());
    assert_eq!(get_claim_flags(&simulation), [true, false]);
}

#[test]
fn only_yielding_contenders_are_created_parked() {
    // Writers yield to writers of a higher priority.
    let mut simulation = Simulation::new(TruthTablePolicy(1 << 17 | 1 << 0b1111 | 1 << 0b1101));
    let ask = |priority| acquire_with_priority(priority, 0, Write);
    apply_steps(&mut simulation, &[ask(1), Settle, ask(0), Settle, ask(-1), Settle]);
    for (priority, is_parked) in [(-2, true), (1, false)] {
        apply_steps(&mut simulation, &[ask(priority), Serve { session: 0 }]);
        let newest = simulation.get_queue_entries().into_iter().max_by_key(|entry| entry.contender.ticket()).unwrap();
        assert_eq!((newest.contender.priority(), newest.scheme.is_none()), (priority, is_parked));
        apply_steps(&mut simulation, &[Settle]);
    }
}

#[test]
fn reader_joins_sent_claim_only_if_preferred_and_claim_waits() {
    for &policy in Fairness::ALL {
        let mut simulation = Simulation::new(policy);
        apply_steps(
            &mut simulation,
            &[Step::ask(0, Write), Settle, Step::ask(1, Read), Settle, Step::ask(1, Read), Settle, RELEASE, Settle],
        );
        let claims = if policy == Fairness::ReaderPreferred { 1 } else { 2 };
        assert_eq!((simulation.holders(), simulation.get_queue_entries().len()), (vec![2, 3], claims), "{policy}");
        apply_steps(&mut simulation, &[Step::ask(1, Read), Settle]);
        assert_eq!(simulation.get_queue_entries().len(), claims + 1, "{policy}");
    }
}

#[test]
fn deleted_claim_is_not_granted_when_blocker_event_arrives_first() {
    let mut simulation =
        simulate(StrictFifo, &[Step::ask(1, Read), Settle, Step::ask(0, Write), RoundTrip { session: 0 }]);
    // Both watches are set, and only the response for the blocker's has been delivered.
    apply_steps(&mut simulation, &[Serve { session: 0 }, Serve { session: 0 }, Step::Deliver { session: 0 }]);
    apply_steps(
        &mut simulation,
        &[DeleteExternally { pick: 0 }, RELEASE, Serve { session: 1 }, Step::Notify { session: 0 }],
    );
    apply_steps(&mut simulation, &[Step::Deliver { session: 0 }]);
    assert_eq!(simulation.holders(), []);
    simulation.finish().unwrap();
}

#[test]
fn park_applied_after_disconnect_cannot_delete_granted_claim() {
    let start = [Step::ask(1, Read), Settle, Step::ask(0, Write), ROUND_TRIP];
    let mut simulation = simulate(Fairness::ReaderPreferred, &start);
    let delayed_park = simulation.state.clients[0].outbound[0].clone();
    assert!(matches!(delayed_park, Request::Park { .. }));
    apply_steps(&mut simulation, &[Step::Disconnect { session: 0, served: 0 }, RELEASE, Serve { session: 1 }, Settle]);
    assert_eq!(simulation.holders(), [2]);
    assert!(simulation.state.server.serve(0, &delayed_park).is_err());
}

#[test]
fn lost_delete_is_resent_if_listing_is_denied() {
    let mut simulation = simulate(StrictFifo, &[Step::ask(0, Write), Settle, RELEASE]);
    let outage = [Step::Disconnect { session: 0, served: 0 }, Step::Reconnect { session: 0 }];
    apply_steps(
        &mut simulation,
        &[&outage[..], &[Step::DenyNextRequest { session: 0 }, ROUND_TRIP, Serve { session: 0 }]].concat(),
    );
    assert_eq!(simulation.get_queue_entries(), []);
}

#[test]
fn lock_path_is_deleted_with_the_claim_that_created_it() {
    let mut simulation = simulate(StrictFifo, &[Step::ask(0, Write), Settle, RELEASE, Settle]);
    assert_eq!(simulation.state.server.counter, None);
    apply_steps(&mut simulation, &[Step::ask(0, Write), Settle, RELEASE, Settle]);
    assert!(simulation.state.server.counter.is_some(), "a reused lock path is retained");
}

#[test]
fn release_retains_lock_path_with_another_claim() {
    let simulation = simulate(StrictFifo, &[Step::ask(0, Write), Settle, Step::ask(1, Write), Settle, RELEASE, Settle]);
    assert_eq!((simulation.holders(), simulation.get_queue_entries().len()), (vec![2], 1));
}

#[test]
fn aborted_delete_and_create_are_sent_again() {
    let reacquire = Step::Reacquire { pick: 0, mode: Write };
    let abort = Step::ServeBatch { session: 0, is_aborted: true };
    let mut simulation = simulate(StrictFifo, &[Step::ask(0, Write), Settle, reacquire, abort]);
    assert_eq!(simulation.state.clients[0].inbound.len(), 2);
    apply_steps(&mut simulation, &[Settle]);
    assert_eq!((simulation.holders(), simulation.get_queue_entries().len()), (vec![2], 1));
}

#[test]
fn local_successors_are_granted_without_a_request() {
    let calls = [Step::BatchWithNext, Step::ask(0, Write)].repeat(4);
    let mut simulation = simulate(StrictFifo, &[Step::ask(1, Write), Settle, RELEASE, Settle]);
    apply_steps(&mut simulation, &[&calls[..], &[ROUND_TRIP, ROUND_TRIP, RELEASE, ROUND_TRIP]].concat());
    for expected_holder in 3..=5 {
        assert_eq!(simulation.holders(), [expected_holder]);
        apply_steps(&mut simulation, &[RELEASE]);
    }
}
