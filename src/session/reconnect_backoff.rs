//! The minimum interval between two connections, as a state machine without a clock.

use std::time::Duration;

use super::retry_budget::MIN_STABLE_DURATION;
use crate::time::{BootInstant, double_delay};

const MIN_INTERVAL: Duration = Duration::from_millis(20);
const MAX_INTERVAL: Duration = Duration::from_millis(500);

/// The interval doubles while servers drop each connection on first use.
pub(super) struct ReconnectBackoff {
    interval: Duration,
}

impl ReconnectBackoff {
    pub fn new() -> Self {
        Self { interval: MIN_INTERVAL }
    }

    /// Records a connection that lasted from `started` to `ended`, and returns the earliest time for the next.
    pub fn on_disconnect(
        &mut self,
        started: BootInstant,
        ended: BootInstant,
        had_requests_in_flight: bool,
        session_timeout: Duration,
    ) -> BootInstant {
        let earliest = started + self.interval;
        self.interval = if had_requests_in_flight && ended < started + MIN_STABLE_DURATION {
            double_delay(self.interval, MIN_INTERVAL, MAX_INTERVAL.min(session_timeout / 8))
        } else {
            MIN_INTERVAL
        };
        earliest
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn interval_doubles_to_an_eighth_of_the_session_timeout_and_resets_after_a_stable_connection() {
        let mut backoff = ReconnectBackoff::new();
        let started = BootInstant::default();
        let mut get_interval_millis = |lifetime: Duration| {
            let earliest = backoff.on_disconnect(started, started + lifetime, true, Duration::from_secs(2));
            (earliest - started).as_millis()
        };
        assert_eq!([Duration::ZERO; 6].map(&mut get_interval_millis), [20, 40, 80, 160, 250, 250]);
        get_interval_millis(MIN_STABLE_DURATION);
        assert_eq!(get_interval_millis(Duration::ZERO), 20);
    }
}
