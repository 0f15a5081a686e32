//! Retry policies based on the `backoff` crate. No other module depends on that crate.

use std::time::Duration;

use backoff::ExponentialBackoffBuilder;
use backoff::backoff::Backoff;
use zk_recipes_policies::{RetryPolicy, RetrySchedule};

/// Retries a fixed number of times, with delays that double and have a jitter of ±50%.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias = "BoundedExponentialBackoffRetry")]
pub struct ExponentialBackoffRetry {
    base_delay: Duration,
    max_retries: u32,
    max_delay: Duration,
}

impl ExponentialBackoffRetry {
    /// Creates a policy with up to `max_retries` retries after the first attempt. The first delay is about
    /// `base_delay`.
    pub fn new(base_delay: Duration, max_retries: u32) -> Self {
        Self { base_delay, max_retries, max_delay: base_delay.max(Duration::from_secs(30)) }
    }

    /// Sets the upper bound of every delay to `max_delay`. The default is 30 seconds, or `base_delay` if that is
    /// longer.
    #[must_use]
    pub fn with_max_pause(self, max_delay: Duration) -> Self {
        Self { max_delay, ..self }
    }
}

impl RetryPolicy for ExponentialBackoffRetry {
    fn schedule(&self) -> RetrySchedule {
        let Self { base_delay, max_retries, max_delay } = *self;
        let mut delays = ExponentialBackoffBuilder::new()
            .with_initial_interval(base_delay.min(max_delay))
            .with_multiplier(2.0)
            .with_randomization_factor(0.5)
            .with_max_interval(max_delay)
            .with_max_elapsed_time(None)
            .build();
        Box::new(move |attempts| {
            let delay = delays.next_backoff()?;
            (attempts.retries < max_retries).then_some(delay.min(max_delay))
        })
    }
}

/// Adapts any [`Backoff`] to a retry policy. Each call gets a new `Backoff` from the factory function.
///
/// ```
/// let policy = zk_recipes::BackoffRetry::new(backoff::ExponentialBackoff::default);
/// let builder = zk_recipes::Framework::builder("127.0.0.1:2181").retry_policy(policy);
/// ```
#[derive(Clone, Copy, Debug)]
pub struct BackoffRetry<F>(F);

impl<F: Fn() -> B, B: Backoff> BackoffRetry<F> {
    /// Creates a policy from `factory`. It takes a function because many `Backoff`s cannot be cloned.
    pub fn new(factory: F) -> Self {
        Self(factory)
    }
}

impl<F: Fn() -> B + Send + Sync + 'static, B: Backoff + Send + 'static> RetryPolicy for BackoffRetry<F> {
    fn schedule(&self) -> RetrySchedule {
        let mut delays = (self.0)();
        delays.reset();
        Box::new(move |_| delays.next_backoff())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use zk_recipes_policies::Attempts;

    use super::*;

    fn collect_delays(policy: &impl RetryPolicy) -> Vec<Duration> {
        let mut schedule = policy.schedule();
        (0..500).map_while(|retry_count| schedule(Attempts::new(retry_count, Duration::ZERO))).collect()
    }

    proptest! {
        #[test]
        fn exponential_delays_double_within_count_and_max_delay(
            base_delay in 1..5_000u64,
            max_delay in 1..60_000u64,
            retries in 0..100u32,
        ) {
            let base_delay = Duration::from_millis(base_delay);
            let max_delay = Duration::from_millis(max_delay);
            let delays = collect_delays(&ExponentialBackoffRetry::new(base_delay, retries).with_max_pause(max_delay));
            prop_assert_eq!(delays.len(), retries as usize);
            for (doublings, delay) in (0..).zip(delays) {
                let nominal = base_delay.saturating_mul(2u32.saturating_pow(doublings)).min(max_delay);
                prop_assert!(delay >= nominal.mul_f64(0.49) && delay <= nominal.mul_f64(1.51).min(max_delay));
            }
        }
    }

    #[test]
    fn exponential_delays_have_jitter_and_accept_max_duration() {
        let policy = ExponentialBackoffRetry::new(Duration::from_secs(1), 10);
        assert_ne!(collect_delays(&policy), collect_delays(&policy));
        assert_eq!(collect_delays(&ExponentialBackoffRetry::new(Duration::MAX, 3)).len(), 3);
    }

    #[test]
    fn backoff_retry_returns_the_delays_of_its_backoff() {
        let second = Duration::from_secs(1);
        assert_eq!(collect_delays(&BackoffRetry::new(move || backoff::backoff::Constant::new(second))), [second; 500]);
        assert!(collect_delays(&BackoffRetry::new(|| backoff::backoff::Stop {})).is_empty());
    }
}
