//! Retry policies, which determine how long a call is retried.

use std::time::Duration;

/// The retry state of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Attempts {
    /// The number of retries so far: 0 after the first failure.
    pub retries: u32,
    /// The time since the first failure.
    pub elapsed: Duration,
}

impl Attempts {
    /// Creates a retry state, for testing a policy.
    pub fn new(retries: u32, elapsed: Duration) -> Self {
        Self { retries, elapsed }
    }
}

/// The retry schedule of one call. After each failure it returns the delay before the next attempt, or `None` to stop
/// retrying.
pub type RetrySchedule = Box<dyn FnMut(Attempts) -> Option<Duration> + Send>;

/// Determines how long a call is retried while ZooKeeper is unreachable.
///
/// Having no connection counts as a failed attempt, and a delay ends early on reconnection. So during an outage, a call
/// lasts for the sum of its delays.
///
/// A closure also implements this trait:
///
/// ```
/// # use std::time::Duration;
/// # use zk_recipes_policies::{Attempts, RetryPolicy};
/// let linear = |attempts: Attempts| (attempts.retries < 5).then(|| Duration::from_secs(1) * (attempts.retries + 1));
/// assert_eq!(linear.schedule()(Attempts::new(2, Duration::ZERO)), Some(Duration::from_secs(3)));
/// ```
pub trait RetryPolicy: Send + Sync + 'static {
    /// Creates a schedule. Called at most once per call, at its first failure.
    fn schedule(&self) -> RetrySchedule;
}

impl<F: Fn(Attempts) -> Option<Duration> + Clone + Send + Sync + 'static> RetryPolicy for F {
    fn schedule(&self) -> RetrySchedule {
        Box::new(self.clone())
    }
}

/// Retries a fixed number of times.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RetryNTimes {
    retries: u32,
    delay: Duration,
}

impl RetryNTimes {
    /// Creates a policy that retries up to `retries` times, each after `delay`.
    pub fn new(retries: u32, delay: Duration) -> Self {
        Self { retries, delay }
    }
}

impl RetryPolicy for RetryNTimes {
    fn schedule(&self) -> RetrySchedule {
        let Self { retries, delay } = *self;
        Box::new(move |attempts| (attempts.retries < retries).then_some(delay))
    }
}

/// Retries once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RetryOneTime(Duration);

impl RetryOneTime {
    /// Creates a policy that retries once, after `delay`.
    pub fn new(delay: Duration) -> Self {
        Self(delay)
    }
}

impl RetryPolicy for RetryOneTime {
    fn schedule(&self) -> RetrySchedule {
        RetryNTimes::new(1, self.0).schedule()
    }
}

/// Retries until a timeout has elapsed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RetryUntilElapsed {
    timeout: Duration,
    delay: Duration,
}

impl RetryUntilElapsed {
    /// Creates a policy that retries after each `delay`, until `timeout` has elapsed since the first failure. The last
    /// delay is shortened to end at the timeout.
    pub fn new(timeout: Duration, delay: Duration) -> Self {
        Self { timeout, delay }
    }
}

impl RetryPolicy for RetryUntilElapsed {
    fn schedule(&self) -> RetrySchedule {
        let Self { timeout, delay } = *self;
        Box::new(move |attempts| (attempts.elapsed < timeout).then(|| delay.min(timeout - attempts.elapsed)))
    }
}

/// Retries indefinitely.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RetryForever(Duration);

impl RetryForever {
    /// Creates a policy that retries after each `delay`.
    pub fn new(delay: Duration) -> Self {
        Self(delay)
    }
}

impl RetryPolicy for RetryForever {
    fn schedule(&self) -> RetrySchedule {
        let delay = self.0;
        Box::new(move |_| Some(delay))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Returns up to `max_count` delays of a call whose attempts take no time.
    fn collect_delays(policy: &impl RetryPolicy, max_count: u32) -> Vec<Duration> {
        let mut schedule = policy.schedule();
        let mut elapsed = Duration::ZERO;
        let mut delays = Vec::new();
        for retries in 0..max_count {
            let Some(delay) = schedule(Attempts::new(retries, elapsed)) else { break };
            elapsed += delay;
            delays.push(delay);
        }
        delays
    }

    fn millis(range: std::ops::Range<u64>) -> impl Strategy<Value = Duration> {
        range.prop_map(Duration::from_millis)
    }

    proptest! {
        #[test]
        fn fixed_delay_policies_return_expected_retry_count(retries in 0..200u32, delay in millis(0..10_000)) {
            prop_assert_eq!(collect_delays(&RetryNTimes::new(retries, delay), 500), vec![delay; retries as usize]);
            prop_assert_eq!(collect_delays(&RetryOneTime::new(delay), 500), [delay]);
            prop_assert_eq!(collect_delays(&RetryForever::new(delay), 500), [delay; 500]);
        }

        #[test]
        fn until_elapsed_delays_sum_to_timeout(timeout in millis(0..5_000), delay in millis(1..10_000)) {
            let delays = collect_delays(&RetryUntilElapsed::new(timeout, delay), 10_000);
            prop_assert_eq!(delays.iter().sum::<Duration>(), timeout);
            prop_assert!(delays.iter().all(|actual| *actual <= delay));
        }
    }
}
