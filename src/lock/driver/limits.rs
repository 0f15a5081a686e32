//! The limits on the number of queues in one batch.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

pub(super) const MAX_BATCH_SIZE: usize = 128;
/// A smaller batch gains too little: before ZooKeeper 3.8.2, its creates need another round trip for their zxid.
pub(super) const MIN_BATCH_SIZE: usize = 4;
/// About 160 KB of names. A heartbeat can wait behind the whole response.
const TARGET_CHILDREN_PER_BATCH: usize = 2_000;

/// The number of listings per batch. The length of a new queue is unknown, so this starts small and adapts to the
/// responses.
#[derive(Clone)]
pub(super) struct ListingLimit(Arc<AtomicUsize>);

impl ListingLimit {
    pub fn new() -> Self {
        Self(Arc::new(AtomicUsize::new(4 * MIN_BATCH_SIZE)))
    }

    pub fn get(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }

    pub fn record_response(&self, listing_count: usize, child_count: usize) {
        let target = TARGET_CHILDREN_PER_BATCH * listing_count / child_count.max(1);
        let limit = self.get();
        if limit > 0 {
            self.0.store(target.min(2 * limit).clamp(MIN_BATCH_SIZE, MAX_BATCH_SIZE), Ordering::Relaxed);
        }
    }

    /// Stops batching, after the servers have rejected a batch, as for their `multiRead.maxOps`.
    pub fn record_rejection(&self) {
        self.0.store(0, Ordering::Relaxed);
    }
}
