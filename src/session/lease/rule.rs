//! Computes how long the servers are guaranteed to keep a session, as a state machine without a clock.
//!
//! The leader expires a session no sooner than its timeout, T, after the last activity that it knows of. A follower
//! reports a client's requests only in its response to the next ping. So a request counts only once that response is
//! known to have arrived. docs/architecture.md has the proof.

use std::collections::VecDeque;
use std::time::Duration;

use crate::time::BootInstant;

/// The leader pings at least this often: every half tick, which is at most T/4, and a little late.
const MAX_PING_GAP_PERCENT: u32 = 27;
/// Three of these span the gap between two pings.
const HEARTBEAT_INTERVAL_PERCENT: u32 = 9;
/// The rest of T is for clocks that run at different rates, and for the holder to stop.
const TRUSTED_PERCENT: u32 = 96;

#[derive(Debug, Default)]
pub(super) struct LeaseRule {
    timeout: Duration,
    end: BootInstant,
    /// The leader has recorded activity of the session at this time or later.
    last_activity: BootInstant,
    /// The last two reports, newest first. A write that was sent before the newer one can still confirm the older.
    reports: [Option<Report>; 2],
    /// The heartbeats of this connection that the follower may not have reported yet, oldest first.
    unreported: VecDeque<Heartbeat>,
}

#[derive(Clone, Copy, Debug)]
struct Heartbeat {
    sent: BootInstant,
    received: BootInstant,
}

/// The follower's report of a heartbeat, which may still be in transit to the leader.
#[derive(Clone, Copy, Debug)]
struct Report {
    heartbeat_sent: BootInstant,
    /// The follower had sent the report by this time.
    sent_by: BootInstant,
}

impl LeaseRule {
    pub fn end(&self) -> BootInstant {
        self.end
    }

    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// Records the response to a handshake that was sent at `sent`. The leader processes a handshake itself, but it may
    /// be a deposed leader, so only the next write extends the lease.
    pub fn record_handshake(&mut self, sent: BootInstant, timeout: Duration) {
        *self = Self { timeout, last_activity: sent, end: self.end, ..Self::default() };
        // This server may have granted a shorter timeout than the last.
        self.end = self.end.min(sent + self.get_timeout_fraction(TRUSTED_PERCENT));
    }

    /// Records the commit of a write that was sent at `sent`. It proves that the leader still had a quorum, and had
    /// received all that the follower sent earlier.
    pub fn record_write(&mut self, sent: BootInstant) {
        if let Some(report) = self.reports.into_iter().flatten().find(|report| report.sent_by <= sent) {
            self.last_activity = self.last_activity.max(report.heartbeat_sent);
        }
        let end = (self.last_activity + self.get_timeout_fraction(TRUSTED_PERCENT)).min(sent + self.timeout * 2 / 3);
        self.end = self.end.max(end);
    }

    /// Records a heartbeat's response, which arrived at `received`, after every ping that the leader sent until `sent`.
    pub fn record_heartbeat(&mut self, sent: BootInstant, received: BootInstant) {
        let ping_gap = self.get_timeout_fraction(MAX_PING_GAP_PERCENT);
        let mut latest_reported = None;
        while let Some(heartbeat) = self.unreported.pop_front_if(|earlier| earlier.received + ping_gap <= sent) {
            latest_reported = Some(heartbeat);
        }
        if let Some(latest) = latest_reported {
            self.reports = [Some(Report { heartbeat_sent: latest.sent, sent_by: received }), self.reports[0]];
        }
        self.unreported.push_back(Heartbeat { sent, received });
    }

    /// Returns when the next heartbeat is due. On a slow link the delay shrinks, or the lease would fall behind.
    pub fn get_next_heartbeat(&self) -> BootInstant {
        let interval = self.get_timeout_fraction(HEARTBEAT_INTERVAL_PERCENT);
        self.unreported
            .back()
            .map_or(self.last_activity, |last| (last.received + interval).min(last.sent + interval * 5 / 4))
    }

    fn get_timeout_fraction(&self, percent: u32) -> Duration {
        self.timeout / 100 * percent
    }
}
