//! Decides when a member is unhealthy, and publishes that in its node.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;

use super::member_info::MemberInfo;
use crate::PersistentNode;
use crate::time::{Instant, double_delay, sleep};

/// A shard is failing after this many consecutive failures.
const MIN_FAILURE_COUNT: usize = 3;
/// For how long after its last failure a shard counts as failing. It exceeds the longest backoff.
const FAILURE_WINDOW: Duration = Duration::from_secs(60);
const MIN_EXCLUSION_TIME: Duration = Duration::from_secs(30);
/// Also the time after which a timeout or an exclusion expires.
const MAX_EXCLUSION_TIME: Duration = Duration::from_mins(10);

#[derive(Default)]
pub(super) struct Health {
    /// The time of each failing shard's last failure.
    failure_times: Mutex<HashMap<usize, Instant>>,
    last_timeout: Mutex<Option<Instant>>,
    /// Why the member is unhealthy.
    reason: watch::Sender<Option<&'static str>>,
}

impl Health {
    /// Records that `shard`, one of `share_size`, has now failed `failure_count` times in a row.
    pub fn record_failure_count(&self, shard: usize, failure_count: usize, share_size: usize) {
        let mut failure_times = self.failure_times.lock();
        if failure_count < MIN_FAILURE_COUNT {
            failure_times.remove(&shard);
            return;
        }
        failure_times.insert(shard, Instant::now());
        if 2 * failure_times.len() >= share_size {
            failure_times.retain(|_, time| time.elapsed() < FAILURE_WINDOW);
        }
        if 2 * failure_times.len() >= share_size {
            failure_times.clear();
            self.mark_unhealthy("the handlers of half of its shards keep failing");
        }
    }

    pub fn record_handover_timeout(&self) {
        let previous_time = self.last_timeout.lock().replace(Instant::now());
        if previous_time.is_some_and(|time| time.elapsed() < MAX_EXCLUSION_TIME) {
            self.mark_unhealthy("its handlers keep exceeding the handover timeout");
        }
    }

    pub fn mark_unhealthy(&self, reason: &'static str) {
        self.reason.send_replace(Some(reason));
    }

    /// Whenever the member becomes unhealthy, sets `unhealthy` in `node`, which has `info`, for a time that doubles
    /// with each repetition.
    pub async fn publish_changes(&self, node: &PersistentNode, info: &MemberInfo) -> Infallible {
        let mut reasons = self.reason.subscribe();
        let mut exclusion_time = Duration::ZERO;
        loop {
            let recovery_time = Instant::now();
            let reason = reasons.wait_for(Option::is_some).await.ok().and_then(|reason| *reason);
            if recovery_time.elapsed() > MAX_EXCLUSION_TIME {
                exclusion_time = Duration::ZERO;
            }
            exclusion_time = double_delay(exclusion_time, MIN_EXCLUSION_TIME, MAX_EXCLUSION_TIME);
            tracing::warn!(member = %node.path(), reason, ?exclusion_time, "this member of the shards is unhealthy");
            // After an error, the node's reconciler keeps retrying.
            let _ = node.set_data(MemberInfo { is_unhealthy: true, ..info.clone() }.to_string()).await;
            sleep(exclusion_time).await;
            self.reason.send_replace(None);
            let _ = node.set_data(info.to_string()).await;
        }
    }
}
