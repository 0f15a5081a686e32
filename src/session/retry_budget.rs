//! The retry state of one call.

use std::time::Duration;

use zk_recipes_policies::{Attempts, RetryPolicy, RetrySchedule};

use crate::telemetry;
use crate::time::RuntimeInstant;

/// A connection that lasts less than this does not end an outage.
pub(super) const MIN_STABLE_DURATION: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct RetryBudget(Option<RetryState>);

struct RetryState {
    schedule: RetrySchedule,
    first_failure: RuntimeInstant,
    retries: u32,
}

impl RetryBudget {
    /// Records a failure. Returns the delay before the next attempt, or `None` if `policy` is exhausted.
    pub fn next_delay(&mut self, policy: &dyn RetryPolicy) -> Option<Duration> {
        let RetryState { schedule, first_failure, retries } = self.0.get_or_insert_with(|| RetryState {
            schedule: policy.schedule(),
            first_failure: RuntimeInstant::now(),
            retries: 0,
        });
        let delay = schedule(Attempts::new(*retries, first_failure.elapsed()));
        tracing::debug!(retries, ?delay, "retrying after the delay, unless the retry policy is exhausted");
        if delay.is_some() {
            telemetry::RETRIES.increment(&[]);
        }
        *retries = retries.saturating_add(1);
        // Never zero, or a policy without delays would busy-loop.
        delay.map(|delay| delay.max(Duration::from_millis(1)))
    }
}
