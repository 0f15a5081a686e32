//! Logs the holder of a lock when an acquire is slow.

use std::collections::HashSet;
use std::time::Duration;

use parking_lot::Mutex;
use zk_recipes_engine::parse_queue;
use zk_recipes_policies::Mode;

use crate::path::ZkPath;
use crate::session::{ResolvedPath, SessionName};

pub(super) const SLOW_ACQUIRE_THRESHOLD: Duration = Duration::from_secs(3);
/// Limits the logged holder data, which has arbitrary content and size.
const MAX_LOGGED_DATA_BYTES: usize = 100;

/// The lock paths on which a waiter has logged a slow acquire and is still waiting. Other waiters on them do not log.
#[derive(Default)]
pub(super) struct SlowAcquirePaths(Mutex<HashSet<ZkPath>>);

/// The one waiter that logs for `lock_path`. Dropping it unregisters the path.
pub(super) struct SlowAcquireLogger<'a> {
    slow_acquires: &'a SlowAcquirePaths,
    lock_path: &'a ResolvedPath,
}

impl SlowAcquirePaths {
    pub fn try_register<'a>(&'a self, lock_path: &'a ResolvedPath) -> Option<SlowAcquireLogger<'a>> {
        let is_first = self.0.lock().insert(lock_path.absolute.clone());
        is_first.then(|| SlowAcquireLogger { slow_acquires: self, lock_path })
    }
}

impl SlowAcquireLogger<'_> {
    pub async fn log_holder(&self, mode: Mode) {
        let path = &self.lock_path.path;
        let session = SessionName(self.lock_path.session().session_id());
        match self.read_queue_head().await {
            Some((contenders, data, owner)) => {
                let holder = String::from_utf8_lossy(&data);
                let holder_session = SessionName(Some(owner));
                tracing::info!(
                    %session, %path, %mode, contenders, ?holder, %holder_session,
                    "slow lock acquire in progress"
                );
            }
            None => tracing::info!(%session, %path, %mode, "slow lock acquire in progress, holder unknown"),
        }
    }

    /// Returns the number of contenders, and the data and session id of the first one.
    async fn read_queue_head(&self) -> Option<(usize, Vec<u8>, i64)> {
        let lock_path = &self.lock_path.absolute;
        let connection = self.lock_path.session().connection().ok()??;
        let (names, _) = connection.requests.get_children(lock_path.as_str()).await.ok()?;
        let queue = parse_queue(names.iter().map(String::as_str));
        let head_path = lock_path.child(&queue.first()?.name);
        let (mut data, stat) = connection.requests.get_data(head_path.as_str()).await.ok()?;
        data.truncate(MAX_LOGGED_DATA_BYTES);
        Some((queue.len(), data, stat.ephemeral_owner))
    }
}

impl Drop for SlowAcquireLogger<'_> {
    fn drop(&mut self) {
        self.slow_acquires.0.lock().remove(&self.lock_path.absolute);
    }
}
