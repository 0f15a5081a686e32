//! The number of policy calls in a long queue.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::*;

const WAITER_COUNT: usize = 200;

struct CountingPolicy(Fairness, AtomicUsize);

impl FairnessPolicy for CountingPolicy {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn may_yield(&self, mode: Mode) -> bool {
        self.0.may_yield(mode)
    }

    fn yields_to(&self, waiter: &Contender, other: &Contender) -> bool {
        self.1.fetch_add(1, Ordering::Relaxed);
        self.0.yields_to(waiter, other)
    }

    fn may_be_preferred(&self, mode: Mode) -> bool {
        self.0.may_be_preferred(mode)
    }
}

#[test]
fn policy_calls_per_listing_are_linear_in_waiter_count() {
    for (&fairness, mode) in Fairness::ALL.iter().flat_map(|policy| [(policy, Mode::Read), (policy, Mode::Write)]) {
        let policy = Arc::new(CountingPolicy(fairness, AtomicUsize::new(0)));
        let mut simulation = simulate(policy.clone(), &[Step::ask(1, Mode::Write), Step::Settle]);
        apply_steps(&mut simulation, &[Step::ask(0, mode), ROUND_TRIP].repeat(WAITER_COUNT));
        apply_steps(&mut simulation, &[Step::Settle]);
        policy.1.store(0, Ordering::Relaxed);
        apply_steps(&mut simulation, &[Step::ask(0, mode), Step::Settle]);
        let call_count = policy.1.load(Ordering::Relaxed);
        assert!(call_count <= 10 * WAITER_COUNT, "{fairness}, {mode}: {call_count}");
    }
}
