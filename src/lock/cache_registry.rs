//! Finds the cached lock that lock objects with equal settings share, and those of its keys.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use zk_recipes_engine::{CacheConfig, Layout};

use super::acquire::LockQueue;
use super::cached::CachedLock;
use crate::path::ZkPath;

/// The settings that must be equal for lock objects to share a claim.
#[derive(Clone, PartialEq, Eq, Hash)]
struct CacheSettings {
    absolute_path: ZkPath,
    path: ZkPath,
    layout: Layout,
    policy_name: Arc<str>,
    priority: i32,
    tenant: Option<Arc<str>>,
    data: Arc<[u8]>,
    cache_config: CacheConfig,
}

#[derive(Default)]
pub(super) struct CacheRegistry(Arc<WeakMap<CacheSettings, Cache>>);

/// Only lock objects own this, so its claims are released when the last of them is dropped.
pub(super) struct Cache {
    pub lock: Arc<CachedLock>,
    pub config: CacheConfig,
    /// The cached locks of the keys under this path. Each lives as long as it has a caller or a claim.
    key_locks: Arc<WeakMap<ZkPath, CachedLock>>,
    _entry: WeakMapEntry<CacheSettings, Self>,
}

/// A map that does not own its values. Each value owns its [`WeakMapEntry`].
struct WeakMap<K, V>(Mutex<HashMap<K, Weak<V>>>);

/// Removes the entry of a dropped value.
struct WeakMapEntry<K: Eq + Hash, V> {
    map: Arc<WeakMap<K, V>>,
    key: K,
}

impl CacheRegistry {
    pub fn get_or_create(&self, queue: &LockQueue, config: CacheConfig) -> Arc<Cache> {
        let settings = CacheSettings {
            absolute_path: queue.lock_path.absolute.clone(),
            path: queue.lock_path.path.clone(),
            layout: queue.config.layout,
            policy_name: queue.config.policy_name().clone(),
            priority: queue.priority,
            tenant: queue.tenant.clone(),
            data: queue.data.clone(),
            cache_config: config,
        };
        self.0.get_or_create(settings, |_entry| {
            Arc::new(Cache {
                lock: CachedLock::new(queue.clone(), config, ()),
                config,
                key_locks: Arc::default(),
                _entry,
            })
        })
    }
}

impl Cache {
    /// Returns the cached lock for `queue`, which differs from this cache's only in its path.
    pub fn get_key_lock(&self, queue: &LockQueue) -> Arc<CachedLock> {
        let path = queue.lock_path.absolute.clone();
        self.key_locks.get_or_create(path, |entry| CachedLock::new(queue.clone(), self.config, entry))
    }
}

impl Drop for Cache {
    fn drop(&mut self) {
        let key_locks: Vec<_> = self.key_locks.0.lock().values().filter_map(Weak::upgrade).collect();
        for lock in key_locks.iter().chain([&self.lock]) {
            lock.retire();
        }
    }
}

impl<K, V> Default for WeakMap<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Clone + Eq + Hash, V> WeakMap<K, V> {
    fn get_or_create(self: &Arc<Self>, key: K, create: impl FnOnce(WeakMapEntry<K, V>) -> Arc<V>) -> Arc<V> {
        let mut values = self.0.lock();
        if let Some(value) = values.get(&key).and_then(Weak::upgrade) {
            return value;
        }
        let value = create(WeakMapEntry { map: self.clone(), key: key.clone() });
        values.insert(key, Arc::downgrade(&value));
        value
    }
}

impl<K: Eq + Hash, V> Drop for WeakMapEntry<K, V> {
    fn drop(&mut self) {
        let mut values = self.map.0.lock();
        // A new value may already have replaced this one.
        if values.get(&self.key).is_some_and(|value| value.strong_count() == 0) {
            values.remove(&self.key);
        }
    }
}
