//! An ordering invariant finds a bug in a plausible policy, and then holds for the corrected one.

use zk_recipes::check::invariants::{bypassed_at_most, no_starvation, writers_in_order};
use zk_recipes::check::{Check, check_policy};
use zk_recipes::{BoxError, Contender, FairnessPolicy, Mode};

const MAX_BYPASSES: i32 = 3;

/// An incorrect policy: a writer yields to readers that arrive within three tickets of it.
struct WithinThree;

impl FairnessPolicy for WithinThree {
    fn name(&self) -> &str {
        "withinthree"
    }

    fn may_yield(&self, mode: Mode) -> bool {
        mode == Mode::Write
    }

    fn yields_to(&self, waiter: &Contender, other: &Contender) -> bool {
        waiter.is_writer() && other.is_reader() && other.ticket() <= waiter.ticket().saturating_add(MAX_BYPASSES)
    }
}

/// Each writer is ranked as if it had arrived three tickets later, and every contender yields to a better rank.
struct BoundedBypass;

fn compute_rank(contender: &Contender) -> (i32, bool) {
    let offset = if contender.is_writer() { MAX_BYPASSES } else { 0 };
    (contender.ticket().saturating_add(offset), contender.is_writer())
}

impl FairnessPolicy for BoundedBypass {
    fn name(&self) -> &str {
        "boundedbypass"
    }

    fn may_yield(&self, _: Mode) -> bool {
        true
    }

    fn yields_to(&self, waiter: &Contender, other: &Contender) -> bool {
        waiter.mode().conflicts_with(other.mode()) && compute_rank(other) < compute_rank(waiter)
    }
}

fn main() -> Result<(), BoxError> {
    check_policy(WithinThree)?;
    let result = Check::new(WithinThree).invariant(bypassed_at_most(3)).run();
    let counterexample = result.err().ok_or("expected a counterexample for WithinThree")?;
    println!("WithinThree violates the bound:\n{counterexample}");

    let check = Check::new(BoundedBypass).invariant(bypassed_at_most(3));
    check.invariant(writers_in_order).invariant(no_starvation).run()?;
    println!("BoundedBypass satisfies the bound");
    Ok(())
}
