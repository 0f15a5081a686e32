//! What happens to a message whose processing fails.

use std::time::Duration;

use crate::ZkPath;

#[derive(Clone)]
pub(super) struct FailurePolicy {
    pub min_backoff: Duration,
    pub max_backoff: Duration,
    /// The dead-letter queue, and the number of attempts after which a message moves there.
    pub dead_letters: Option<(ZkPath, u32)>,
    pub processing_timeout: Option<Duration>,
}

impl Default for FailurePolicy {
    fn default() -> Self {
        Self {
            min_backoff: Duration::from_millis(500),
            max_backoff: Duration::from_mins(10),
            dead_letters: None,
            processing_timeout: None,
        }
    }
}

impl FailurePolicy {
    /// Returns the delay after `attempt_count` attempts. Up to a quarter is added at random, so that messages that have
    /// failed together spread out.
    pub fn compute_backoff(&self, attempt_count: u32) -> Duration {
        let backoff = self.min_backoff.saturating_mul(2u32.saturating_pow(attempt_count.saturating_sub(1)));
        let jitter = backoff.min(self.max_backoff) / 400 * fastrand::u32(..100);
        backoff.saturating_add(jitter).min(self.max_backoff)
    }

    /// Returns the dead-letter queue, if a message belongs there after `attempt_count` failed attempts.
    pub fn get_dead_letter_queue(&self, attempt_count: u32) -> Option<&ZkPath> {
        let (path, max_attempts) = self.dead_letters.as_ref()?;
        (attempt_count >= *max_attempts).then_some(path)
    }
}
