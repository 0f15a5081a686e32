//! Flow control for requests in flight, as a state machine without a clock.
//!
//! A heartbeat waits behind all earlier requests. So, as in TCP, a window starts small, grows while requests are queued
//! and latency is low, and shrinks to what the link and the server process in a small fraction of the session timeout.

use std::time::Duration;

use crate::time::BootInstant;

const MAX_REQUESTS: usize = 4096;
const MIN_BYTES: usize = 4 << 10;
const MAX_BYTES: usize = 8 << 20;
/// The initial window size per second of session timeout.
const INITIAL_BYTES_PER_SECOND: f64 = 8192.0;
/// Any read may return a megabyte, so few are sent until replies have shown their size.
const INITIAL_READ_LIMIT: usize = 2;
const READS_PER_REPLY: usize = 7;

/// The approximate size of a request or a reply, excluding paths and data.
pub(super) const OVERHEAD: usize = 48;

/// The number of bytes that a request transfers in each direction.
#[derive(Clone, Copy, Debug)]
pub(super) struct Size {
    pub request_bytes: usize,
    /// `None` for a read of data or children, whose reply can have any size.
    pub reply_bytes: Option<usize>,
}

impl Size {
    pub fn with_small_reply(request_bytes: usize) -> Self {
        Self { request_bytes, reply_bytes: Some(0) }
    }

    pub fn with_unknown_reply(request_bytes: usize) -> Self {
        Self { request_bytes, reply_bytes: None }
    }

    pub fn is_unsized_read(self) -> bool {
        self.reply_bytes.is_none()
    }
}

/// A request's share of the window.
#[derive(Debug)]
pub(super) struct WindowPermit {
    pub is_unsized_read: bool,
    request: Charge,
    reply: Charge,
}

/// A request's share of one direction of the link.
#[derive(Clone, Copy, Debug)]
struct Charge {
    bytes: usize,
    /// The bytes in flight when the request was sent.
    bytes_ahead: usize,
}

/// The bytes in flight in one direction. The two directions of a link can differ in bandwidth.
#[derive(Debug)]
struct ByteWindow {
    limit: usize,
    in_flight: usize,
}

impl ByteWindow {
    fn has_capacity(&self, bytes: usize) -> bool {
        self.in_flight + bytes <= self.limit
    }

    fn charge(&mut self, bytes: usize) -> Charge {
        let bytes_ahead = self.in_flight;
        self.in_flight += bytes;
        Charge { bytes, bytes_ahead }
    }

    /// `latency_ratio` is the target latency divided by that of the request, which transferred `actual_bytes`.
    fn adapt_limit(&mut self, charge: Charge, actual_bytes: usize, latency_ratio: f64, is_backlogged: bool) {
        let sustainable = ((charge.bytes_ahead + actual_bytes) as f64 * latency_ratio) as usize;
        if latency_ratio < 1.0 {
            self.limit = self.limit.min(sustainable).max(MIN_BYTES);
        } else if is_backlogged {
            self.limit = (self.limit + charge.bytes).min(sustainable).clamp(self.limit, MAX_BYTES);
        }
    }
}

#[derive(Debug)]
pub(super) struct Window {
    session_timeout: Duration,
    outbound: ByteWindow,
    inbound: ByteWindow,
    read_limit: usize,
    request_count: usize,
    read_count: usize,
    /// The largest of the recent replies to reads.
    reply_bytes: usize,
    /// The latest round trips of a small read and of any other small request, each with nothing ahead of it.
    round_trips: [Duration; 2],
    last_reply: BootInstant,
}

impl Window {
    pub fn new(session_timeout: Duration) -> Self {
        let initial_bytes = (session_timeout.as_secs_f64() * INITIAL_BYTES_PER_SECOND) as usize;
        let limit = initial_bytes.clamp(MIN_BYTES, MAX_BYTES);
        Self {
            session_timeout,
            outbound: ByteWindow { limit, in_flight: 0 },
            inbound: ByteWindow { limit, in_flight: 0 },
            read_limit: INITIAL_READ_LIMIT,
            request_count: 0,
            read_count: 0,
            reply_bytes: 0,
            round_trips: [Duration::ZERO; 2],
            last_reply: BootInstant::default(),
        }
    }

    /// Returns the number of reads in flight whose reply can have any size.
    pub fn unsized_read_count(&self) -> usize {
        self.read_count
    }

    /// Charges a request of `size`, or returns `None` if it must wait. An empty window admits any size.
    pub fn admit(&mut self, size: Size, now: BootInstant) -> Option<WindowPermit> {
        if self.request_count == 0 && now - self.last_reply > self.session_timeout / 10 {
            // The link and the reply sizes may have changed while the window was idle.
            *self = Self::new(self.session_timeout);
        }
        let is_unsized_read = size.is_unsized_read();
        let reply_bytes = size.reply_bytes.unwrap_or(self.reply_bytes);
        let fits = self.outbound.has_capacity(size.request_bytes)
            && self.inbound.has_capacity(reply_bytes)
            && self.request_count < MAX_REQUESTS
            && (!is_unsized_read || self.read_count < self.read_limit);
        if !fits && self.request_count > 0 {
            return None;
        }
        self.request_count += 1;
        self.read_count += usize::from(is_unsized_read);
        let request = self.outbound.charge(size.request_bytes);
        let reply = self.inbound.charge(reply_bytes);
        Some(WindowPermit { is_unsized_read, request, reply })
    }

    /// Frees `share` without adapting the limits, as for a request that was not sent.
    pub fn cancel(&mut self, share: &WindowPermit) {
        self.outbound.in_flight -= share.request.bytes;
        self.inbound.in_flight -= share.reply.bytes;
        self.request_count -= 1;
        self.read_count -= usize::from(share.is_unsized_read);
    }

    /// Frees `share` after a reply, and adapts the limits. `is_backlogged` is true if requests wait for this window.
    pub fn release(
        &mut self,
        share: &WindowPermit,
        reply_bytes: usize,
        sent: BootInstant,
        now: BootInstant,
        is_backlogged: bool,
    ) {
        let WindowPermit { is_unsized_read, request, reply } = *share;
        self.cancel(share);
        self.last_reply = now;
        if is_unsized_read {
            self.reply_bytes = reply_bytes.max(self.reply_bytes - self.reply_bytes.div_ceil(16));
            self.read_limit = MAX_REQUESTS.min(self.read_limit + if is_backlogged { READS_PER_REPLY } else { 0 });
        }

        let latency = now - sent;
        if request.bytes_ahead == 0 && request.bytes + reply_bytes <= MIN_BYTES {
            self.round_trips[usize::from(is_unsized_read)] = latency.min(self.session_timeout / 16);
        }
        let target_latency = self.round_trips[0].max(self.round_trips[1]) + self.session_timeout / 40;
        let latency_ratio = target_latency.div_duration_f64(latency);
        self.outbound.adapt_limit(request, request.bytes, latency_ratio, is_backlogged);
        self.inbound.adapt_limit(reply, reply_bytes, latency_ratio, is_backlogged);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;

    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(10);

    /// Simulates a saturated link. Returns the maximum request latency and the link utilization.
    fn simulate_saturation(
        size: Size,
        reply_bytes: usize,
        bytes_per_second: f64,
        round_trip: Duration,
    ) -> (Duration, f64) {
        let transfer = Duration::from_secs_f64((size.request_bytes + reply_bytes) as f64 / bytes_per_second);
        let mut window = Window::new(TIMEOUT);
        let mut in_flight = VecDeque::new();
        let start = BootInstant::default() + TIMEOUT;
        let count = 20_000;
        let mut now = start;
        let mut link_free = start;
        let mut max_latency = Duration::ZERO;
        for _ in 0..count {
            while let Some(share) = window.admit(size, now) {
                link_free = link_free.max(now) + transfer;
                in_flight.push_back((share, now, link_free + round_trip));
            }
            let bytes = window.outbound.in_flight.max(window.inbound.in_flight);
            assert!(in_flight.len() == 1 || (in_flight.len() <= MAX_REQUESTS && bytes <= MAX_BYTES));
            let (share, sent, received) = in_flight.pop_front().unwrap();
            now = received;
            max_latency = max_latency.max(now - sent);
            window.release(&share, reply_bytes, sent, now, true);
        }
        (max_latency, (transfer * count).div_duration_f64(now - start))
    }

    proptest! {
        #[test]
        fn window_keeps_utilization_high_and_latency_low(
            bytes in prop_oneof![200..2_000usize, 2_000..1_000_000usize],
            is_read: bool,
            bytes_per_second in 100_000.0..2_000_000.0,
            round_trip in (0..50u64).prop_map(Duration::from_millis),
        ) {
            let (request, reply) = if is_read { (64, bytes) } else { (bytes, 0) };
            let size = if is_read { Size::with_unknown_reply(request) } else { Size::with_small_reply(request) };
            let (max_latency, utilization) = simulate_saturation(size, reply, bytes_per_second, round_trip);
            let transfer = Duration::from_secs_f64((request + reply) as f64 / bytes_per_second);
            prop_assert!(max_latency <= TIMEOUT / 8 + transfer * INITIAL_READ_LIMIT as u32, "{max_latency:?}");
            // A request that takes over half the target latency is sent alone, so the link idles for a round trip.
            let is_sent_alone = transfer + round_trip > TIMEOUT / 80;
            let expected =
                if is_sent_alone { 0.99 * transfer.div_duration_f64(transfer + round_trip) } else { 1.0 };
            prop_assert!(utilization >= expected.min(0.7), "{utilization}");
        }
    }
}
