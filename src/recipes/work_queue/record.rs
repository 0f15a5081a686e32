//! An item's attempt record: a persistent node under the lock path, from the item's first take until its removal.
//!
//! Every take and every failure increments its version, which therefore fences off earlier consumers.

use std::time::{Duration, SystemTime};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct AttemptRecord {
    pub attempt_count: u32,
    /// The end of the backoff, in milliseconds since the Unix epoch. 0 if there is none.
    pub retry_millis: u64,
    /// The node's data version.
    pub version: i32,
}

impl AttemptRecord {
    /// Reads a field that is missing or invalid as 0, so that a damaged record cannot block its item.
    pub fn parse(data: &[u8], version: i32) -> Self {
        let text = String::from_utf8_lossy(data);
        let mut fields = text.split_whitespace();
        let attempt_count = fields.next().and_then(|field| field.parse().ok()).unwrap_or(0);
        let retry_millis = fields.next().and_then(|field| field.parse().ok()).unwrap_or(0);
        Self { attempt_count, retry_millis, version }
    }

    /// Returns the record after the next take, given the `previous` one.
    pub fn count_attempt(previous: Option<Self>) -> Self {
        Self {
            attempt_count: previous.map_or(1, |record| record.attempt_count.saturating_add(1)),
            retry_millis: 0,
            version: previous.map_or(0, |record| record.version.wrapping_add(1)),
        }
    }

    pub fn with_retry_delay(self, delay: Duration) -> Self {
        let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_add(delay);
        let retry_millis = since_epoch.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u64::MAX);
        Self { retry_millis, ..self }
    }

    pub fn format_data(&self) -> String {
        format!("{} {}", self.attempt_count, self.retry_millis)
    }

    pub fn get_retry_time(&self) -> Option<SystemTime> {
        // The year 2527, which every platform can represent.
        let millis = self.retry_millis.min(1 << 44);
        (millis > 0).then(|| SystemTime::UNIX_EPOCH + Duration::from_millis(millis))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// This is stored in ZooKeeper: every later version must read it the same way.
    #[test]
    fn record_format_is_stable() {
        let record = AttemptRecord { attempt_count: 3, retry_millis: 1_800_000_000_000, version: 5 };
        assert_eq!(record.format_data(), "3 1800000000000");
        assert_eq!(AttemptRecord::parse(b"3 1800000000000 later-field\n", 5), record);
        assert_eq!(AttemptRecord::parse(b"\xff", 5).attempt_count, 0);
    }
}
