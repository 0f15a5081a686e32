//! One lock per key, under a common root.

mod mutex;
mod rw_lock;

use std::collections::BTreeSet;

pub use mutex::KeyedMutex;
pub use rw_lock::KeyedRwLock;

use crate::MultiLock;

/// Returns a `MultiLock` to which `add_key` has added each of `keys` once, in order.
fn build_multi_lock(
    keys: impl IntoIterator<Item: AsRef<str>>,
    add_key: impl Fn(MultiLock, &str) -> MultiLock,
) -> MultiLock {
    let mut added_keys = BTreeSet::new();
    let mut locks = MultiLock::new();
    for key in keys {
        if added_keys.insert(key.as_ref().to_owned()) {
            locks = add_key(locks, key.as_ref());
        }
    }
    locks
}
