//! A handle's pool of receipts for [exactly-once](crate::Transaction::exactly_once) transactions.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::path::ZkPath;
use crate::time::BootInstant;

/// The maximum number of concurrent exactly-once transactions. Others wait for a permit.
const MAX_RECEIPTS_IN_USE: usize = 256;
/// The maximum time for which a denial is cached, because an ACL may change.
const DENIAL_TTL: Duration = Duration::from_secs(60);

/// An ephemeral node whose version is incremented by each transaction that uses it.
#[derive(Clone)]
pub(super) struct ReceiptNode {
    pub absolute: ZkPath,
    pub version: i32,
    pub session_id: i64,
}

pub(super) struct ReceiptPool {
    pub permits: Arc<Semaphore>,
    pub state: Mutex<PoolState>,
    pub denied_bases: DeniedPaths,
}

#[derive(Default)]
pub(super) struct PoolState {
    /// The idle receipts, with the most recently used last.
    pub idle: Vec<ReceiptNode>,
    /// The number of receipts at the front of `idle` that have not been used since the last sweep.
    pub unused_count: usize,
    pub has_sweeper: bool,
    /// The container in which a receipt was last created.
    pub last_container: Option<ZkPath>,
}

impl Default for ReceiptPool {
    fn default() -> Self {
        Self {
            permits: Arc::new(Semaphore::new(MAX_RECEIPTS_IN_USE)),
            state: Mutex::default(),
            denied_bases: DeniedPaths::default(),
        }
    }
}

/// The nodes below which creating a receipt failed recently, so that not every transaction retries it.
#[derive(Default)]
pub(super) struct DeniedPaths(Mutex<(HashSet<ZkPath>, BootInstant)>);

impl DeniedPaths {
    pub fn contains(&self, path: &ZkPath) -> bool {
        let (paths, expires_at) = &mut *self.0.lock();
        let now = BootInstant::now();
        if now >= *expires_at {
            *paths = HashSet::new();
            *expires_at = now + DENIAL_TTL;
        }
        paths.contains(path)
    }

    pub fn insert(&self, path: ZkPath) {
        self.0.lock().0.insert(path);
    }
}
