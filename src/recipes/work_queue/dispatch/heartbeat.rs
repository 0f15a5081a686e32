//! The dispatcher's heartbeats, and the detection of their absence.

use std::convert::Infallible;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::recipes::work_queue::context::QueueContext;
use crate::time::{Instant, RuntimeTimer};
use crate::{Result, host_and_pid};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// A dispatcher is replaced once this many consecutive checks have found no new heartbeat.
const MAX_MISSED_HEARTBEATS: usize = 2;

/// Whether another consumer may be waiting for the dispatcher.
#[derive(Default)]
pub(super) struct HeartbeatDemand {
    is_active: AtomicBool,
    /// True if it has been active since the last heartbeat.
    has_been_active: AtomicBool,
}

impl HeartbeatDemand {
    pub fn set(&self, is_active: bool) {
        self.is_active.store(is_active, Ordering::Relaxed);
        self.has_been_active.fetch_or(is_active, Ordering::Relaxed);
    }

    pub async fn send_heartbeats(&self, queue: &QueueContext) -> Infallible {
        loop {
            RuntimeTimer::after(HEARTBEAT_INTERVAL).await;
            if self.has_been_active.swap(self.is_active.load(Ordering::Relaxed), Ordering::Relaxed) {
                let _ = queue.background.set(queue.get_dispatcher_path(), host_and_pid()).await;
            }
        }
    }
}

/// One consumer's checks since its last offer. They outlive a cancelled take, so that short takes detect a stall too.
#[derive(Default)]
pub(super) struct StallDetector {
    last_check_time: Option<Instant>,
    last_zxid: Option<i64>,
    missed_count: usize,
}

impl StallDetector {
    /// Polls the dispatcher's node. Returns its version once that stays the same, or `None` once the node is missing.
    /// Cancel safe.
    ///
    /// A watch would send each heartbeat to every waiting consumer.
    pub async fn wait_until_stalled(&mut self, queue: &QueueContext) -> Result<Option<i32>> {
        loop {
            let elapsed = self.last_check_time.get_or_insert_with(Instant::now).elapsed();
            RuntimeTimer::after(HEARTBEAT_INTERVAL.saturating_sub(elapsed)).await;
            let Some(stat) = queue.background.exists(queue.get_dispatcher_path()).await? else { return Ok(None) };
            self.last_check_time = Some(Instant::now());
            let previous_zxid = self.last_zxid.replace(stat.mzxid);
            self.missed_count = if previous_zxid == self.last_zxid { self.missed_count + 1 } else { 0 };
            if self.missed_count >= MAX_MISSED_HEARTBEATS {
                return Ok(Some(stat.version));
            }
        }
    }
}
