//! The schedule of a periodic job, which is stored as the due time of its last finished run.

use std::time::{Duration, SystemTime};

use tokio_util::sync::CancellationToken;

use crate::recipes::supervision::retry_through_outages;
use crate::time::sleep;
use crate::{Error, Framework, Result, ZkPath};

/// Bounds a delay, so that a change of the system's clock or of the stored time takes effect.
const MAX_DELAY: Duration = Duration::from_secs(60);
/// How long a shutdown waits for the record of a finished run.
const RECORD_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub(super) struct Schedule {
    zk: Framework,
    path: ZkPath,
    period_millis: u64,
}

pub(super) struct DueRun {
    schedule: Schedule,
    /// In milliseconds since the Unix epoch, as all times here.
    due_millis: u64,
}

impl Schedule {
    pub fn new(zk: &Framework, election_path: &ZkPath, period: Duration) -> Result<Self> {
        let period_millis = period.as_millis().try_into().unwrap_or(u64::MAX);
        if period_millis == 0 {
            return Err(Error::invalid(format!("`period` must be at least 1 ms, got {period:?}")));
        }
        Ok(Self { zk: zk.clone(), path: election_path.child("last-run"), period_millis })
    }

    /// The caller must be the leader, whose session has therefore seen the records of its predecessors.
    pub async fn wait_until_due(&self) -> Result<DueRun> {
        loop {
            let last_millis = match retry_through_outages(|| self.zk.get(&self.path).into_future()).await {
                Err(Error::NoNode { .. }) => None,
                node => self.parse_time(&node?.data)?,
            };
            let now_millis = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
            let due_millis = compute_due_time(last_millis, self.period_millis, now_millis);
            if due_millis <= now_millis {
                return Ok(DueRun { schedule: self.clone(), due_millis });
            }
            sleep(Duration::from_millis(due_millis - now_millis).min(MAX_DELAY)).await;
        }
    }

    /// Returns `None` if `data` is empty.
    fn parse_time(&self, data: &[u8]) -> Result<Option<u64>> {
        let text = String::from_utf8_lossy(data);
        let parse_field = |field: &str| {
            let reason = format!("expected milliseconds since the Unix epoch, got {field:?}");
            field.parse().map_err(|_| Error::Malformed { path: self.path.clone(), reason })
        };
        text.split_whitespace().next().map(parse_field).transpose()
    }
}

impl DueRun {
    /// Stores this run, even if the leadership is lost by now, unless a later one is stored. Retries through any outage
    /// until shortly after `stop` is cancelled.
    pub async fn record_completion(&self, stop: &CancellationToken) -> Result<()> {
        let Schedule { zk, path, .. } = &self.schedule;
        let advance_time = |old: Option<&[u8]>| {
            let last_millis = self.schedule.parse_time(old.unwrap_or_default())?;
            Ok(last_millis.unwrap_or(0).max(self.due_millis).to_string())
        };
        let wait_for_timeout = async {
            stop.cancelled().await;
            sleep(RECORD_TIMEOUT).await;
        };
        tokio::select! {
            outcome = retry_through_outages(|| zk.update(path, advance_time)) => outcome.map(drop),
            () = wait_for_timeout => Err(Error::ConnectionLoss { path: path.clone() }),
        }
    }
}

/// Returns the due time of the next run: the latest one that is not after `now`, if there is one.
fn compute_due_time(last: Option<u64>, period: u64, now: u64) -> u64 {
    let Some(last) = last else { return now };
    let period_count = (now.saturating_sub(last) / period).max(1);
    last.saturating_add(period_count * period)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn due_times_stay_on_multiples_of_the_period_and_missed_ones_are_merged() {
        let due_times = [50, 105, 110, 119, 157].map(|now| compute_due_time(Some(100), 10, now));
        assert_eq!(due_times, [110, 110, 110, 110, 150]);
        assert_eq!(compute_due_time(None, 10, 57), 57);
        assert_eq!(compute_due_time(Some(1), u64::MAX, 57), u64::MAX);
    }
}
