//! State shared by the recipe objects for one path.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::path::ZkPath;

#[derive(Default)]
pub(crate) struct SharedState(Mutex<Table>);

#[derive(Default)]
struct Table {
    values: HashMap<(TypeId, ZkPath, ZkPath), Weak<dyn Any + Send + Sync>>,
    /// The size of `values` at which dead entries are pruned.
    prune_threshold: usize,
}

impl SharedState {
    /// Returns the live value for `root` and `path`, or inserts `value`. It takes a value rather than a closure, so
    /// that no caller code runs under the mutex.
    pub fn get_or_insert<T: Any + Send + Sync>(&self, root: &ZkPath, path: &ZkPath, value: &Arc<T>) -> Arc<T> {
        let mut table = self.0.lock();
        let key = (TypeId::of::<T>(), root.clone(), path.clone());
        if let Some(existing) = table.values.get(&key).and_then(Weak::upgrade)
            && let Ok(existing) = existing.downcast()
        {
            return existing;
        }
        if table.values.len() >= table.prune_threshold {
            table.values.retain(|_, entry| entry.strong_count() > 0);
            table.prune_threshold = 2 * table.values.len() + 16;
        }
        table.values.insert(key, Arc::downgrade(value) as _);
        value.clone()
    }
}
