//! The limit on reads of unknown size, as a state machine without a clock.
//!
//! Responses arrive in request order, and any read can return a node of the maximum size. While a lease is required,
//! the reads in flight are therefore limited to the number of such nodes that the link delivers in a tenth of the
//! session timeout. Small responses reveal little about the bandwidth, so it is measured with a probe request.

use std::time::Duration;

use crate::time::BootInstant;

/// The limit while there is no estimate.
pub(super) const MIN_READS: usize = 2;
const MIN_PROBE_BYTES: usize = 16 << 10;
const MAX_PROBE_BYTES: usize = 256 << 10;
/// The number of probes that one estimate may use. The best result counts, since other traffic only slows a probe.
const MAX_PROBE_COUNT: usize = 4;
/// Each probe extends the validity of the estimate by this multiple of its transfer time, to bound the overhead.
const VALIDITY_PER_TRANSFER_TIME: u32 = 20;

pub(super) struct BandwidthEstimator {
    session_timeout: Duration,
    packet_limit: usize,
    /// A lower bound. Zero until a probe has completed.
    bytes_per_second: f64,
    expires_at: BootInstant,
    probe_count: usize,
    is_probing: bool,
}

impl BandwidthEstimator {
    pub fn new(session_timeout: Duration, packet_limit: usize) -> Self {
        Self {
            session_timeout,
            packet_limit,
            bytes_per_second: 0.0,
            expires_at: BootInstant::default(),
            probe_count: 0,
            is_probing: false,
        }
    }

    /// Returns the number of reads of unknown size that may be in flight at `now`.
    pub fn get_read_limit(&self, now: BootInstant) -> usize {
        if now >= self.expires_at {
            return MIN_READS;
        }
        let deliverable_bytes = self.estimate_bytes(self.session_timeout / 10);
        MIN_READS.max(deliverable_bytes / self.packet_limit.max(1))
    }

    /// Returns the size of the probe to send, if one is due. Call it when the limit blocks a read.
    pub fn start_probe(&mut self, now: BootInstant) -> Option<usize> {
        if self.is_probing {
            return None;
        }
        if now >= self.expires_at {
            *self = Self::new(self.session_timeout, self.packet_limit);
            self.expires_at = now + self.session_timeout / 10;
        }
        if self.probe_count == MAX_PROBE_COUNT {
            return None;
        }
        self.probe_count += 1;
        self.is_probing = true;
        let probe_bytes = self.estimate_bytes(self.session_timeout / 500).clamp(MIN_PROBE_BYTES, MAX_PROBE_BYTES);
        Some(probe_bytes.min(self.packet_limit / 2))
    }

    /// Records the response to a probe. `round_trip` is the minimum latency of the connection.
    pub fn finish_probe(&mut self, response_bytes: usize, latency: Duration, round_trip: Duration) {
        // The lower bound keeps jitter in `round_trip` from inflating the estimate.
        let transfer_time = latency.saturating_sub(round_trip).max(latency / 8).max(Duration::from_micros(1));
        self.bytes_per_second = self.bytes_per_second.max(response_bytes as f64 / transfer_time.as_secs_f64());
        self.expires_at = self.expires_at + (transfer_time * VALIDITY_PER_TRANSFER_TIME).min(self.session_timeout / 4);
        self.is_probing = false;
    }

    fn estimate_bytes(&self, duration: Duration) -> usize {
        (self.bytes_per_second * duration.as_secs_f64()) as usize
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(30);
    const PACKET_LIMIT: usize = 1 << 20;

    proptest! {
        #[test]
        fn read_limit_follows_bandwidth_and_expires(bytes_per_second in 1e5..1e9, round_trip_micros in 50..2_000u64) {
            let round_trip = Duration::from_micros(round_trip_micros);
            let now = BootInstant::default() + TIMEOUT;
            let mut estimator = BandwidthEstimator::new(TIMEOUT, PACKET_LIMIT);
            while let Some(probe_bytes) = estimator.start_probe(now) {
                let transfer_time = Duration::from_secs_f64(probe_bytes as f64 / bytes_per_second);
                estimator.finish_probe(probe_bytes, round_trip + transfer_time, round_trip);
            }
            let expected = (bytes_per_second * TIMEOUT.as_secs_f64() / 10.0) as usize / PACKET_LIMIT;
            let read_limit = estimator.get_read_limit(now);
            prop_assert!((expected / 2..=MIN_READS.max(expected + 1)).contains(&read_limit), "{read_limit}");
            prop_assert_eq!(estimator.get_read_limit(now + TIMEOUT * 2), MIN_READS);
        }
    }
}
