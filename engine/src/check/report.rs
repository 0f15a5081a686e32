//! The outcomes of a check.

use std::fmt;

use super::simulation::Simulation;

/// What a successful [`Check`](super::Check) has covered. It prints as one line.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// The number of generated schedules.
    pub schedule_count: u32,
    /// The number of distinct states that [`exhaustive`](super::Check::exhaustive) has explored.
    pub state_count: Option<usize>,
    /// With [`no_starvation`](super::invariants::no_starvation): no waiter yields to a contender that arrives more than
    /// this many tickets after it, for the check's [priorities](super::Check::priorities).
    pub starvation_bound: Option<u32>,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "passed {} schedules", self.schedule_count)?;
        if let Some(state_count) = self.state_count {
            write!(f, " and {state_count} states")?;
        }
        if let Some(bound) = self.starvation_bound {
            write!(f, "; the starvation bound is {bound} tickets")?;
        }
        Ok(())
    }
}

/// A violated invariant. It prints with the cycle or the schedule that violates it.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[error("{violation}\n{trace}")]
pub struct Counterexample {
    violation: String,
    trace: String,
}

impl Counterexample {
    /// Returns the description of the violated invariant.
    pub fn violation(&self) -> &str {
        &self.violation
    }

    pub(super) fn new(violation: String, simulation: &Simulation) -> Self {
        Self { violation, trace: simulation.format_trace() }
    }

    pub(super) fn without_trace(violation: impl ToString) -> Self {
        Self { violation: violation.to_string(), trace: String::new() }
    }
}

/// Same as `Display`, because `unwrap` prints the `Debug` output.
impl fmt::Debug for Counterexample {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
