//! Evicts the claims of cached locks, before they exhaust the session's limit of ephemeral nodes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use zk_recipes_engine::CallerId;

use crate::client::Ephemerals;
use crate::session::ResolvedPath;

/// The approximate size of a contender's name, with its length field.
const NAME_BYTES: usize = 80;

/// Ends the time slice of a cached claim, which is then released with its last guard.
type Evict = Box<dyn FnOnce() + Send>;
type CachedClaims = Mutex<BTreeMap<CallerId, Evict>>;

#[derive(Default)]
pub(super) struct CacheEviction {
    /// The total size of the paths of all callers' nodes, cached or not.
    node_bytes: AtomicUsize,
    /// Oldest first.
    claims: Arc<CachedClaims>,
}

/// Makes a cached claim evictable until it is dropped.
pub(super) struct Evictable {
    claims: Arc<CachedClaims>,
    caller: CallerId,
}

impl CacheEviction {
    /// Adds a node under `lock_path`, and returns its size. Evicts the oldest claims while the nodes of all locks
    /// exceed half of the limit, which leaves the rest to held locks and to other ephemeral nodes.
    pub fn add_node(&self, lock_path: &ResolvedPath) -> usize {
        let bytes = lock_path.absolute.as_str().len() + NAME_BYTES;
        self.node_bytes.fetch_add(bytes, Ordering::Relaxed);
        let max_bytes = Ephemerals::get_limit(lock_path.session().config.packet_limit) / 2;
        while self.node_bytes.load(Ordering::Relaxed) > max_bytes {
            // The mutex must be unlocked during `evict`, which drops the claim's `Evictable`.
            let Some((_, evict)) = self.claims.lock().pop_first() else { break };
            evict();
        }
        bytes
    }

    pub fn remove_node(&self, bytes: usize) {
        self.node_bytes.fetch_sub(bytes, Ordering::Relaxed);
    }

    pub fn register_claim(&self, caller: CallerId, evict: impl FnOnce() + Send + 'static) -> Evictable {
        self.claims.lock().insert(caller, Box::new(evict));
        Evictable { claims: self.claims.clone(), caller }
    }
}

impl Drop for Evictable {
    fn drop(&mut self) {
        self.claims.lock().remove(&self.caller);
    }
}
