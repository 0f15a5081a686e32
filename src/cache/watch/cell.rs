//! The versioned value of a watch, and cursors that read each version at most once.

use std::sync::Arc;

use parking_lot::Mutex;

pub(in crate::cache) struct Cell<T>(Arc<Mutex<Versioned<T>>>);

struct Versioned<T> {
    version: u64,
    value: T,
}

pub(in crate::cache) struct Cursor<T> {
    cell: Cell<T>,
    last_version: u64,
}

impl<T> Cell<T> {
    pub fn new(value: T) -> Self {
        Self(Arc::new(Mutex::new(Versioned { version: 0, value })))
    }

    pub fn read<U>(&self, read: impl FnOnce(&T) -> U) -> U {
        read(&self.0.lock().value)
    }

    /// Calls `modify` under the lock, and increments the version if it returns true.
    pub fn modify(&self, modify: impl FnOnce(&mut T) -> bool) {
        let mut current = self.0.lock();
        let has_changed = modify(&mut current.value);
        current.version += u64::from(has_changed);
    }

    /// Calls `compute` with the current value, and stores its result unless that is `None`.
    pub fn update(&self, compute: impl FnOnce(&T) -> Option<T>) {
        self.modify(|value| {
            let Some(new_value) = compute(value) else { return false };
            *value = new_value;
            true
        });
    }
}

impl<T: Clone> Cell<T> {
    /// Returns the current value, and a cursor for later values.
    pub fn open_cursor(&self) -> (T, Cursor<T>) {
        let current = self.0.lock();
        (current.value.clone(), Cursor { cell: self.clone(), last_version: current.version })
    }
}

impl<T: Clone> Cursor<T> {
    /// Returns the current value, if it is newer than the last one that this cursor read.
    pub fn next(&mut self) -> Option<T> {
        self.map_next(|value| value)
    }

    /// As [`next`](Self::next), and applies `convert`. The cursor advances only after `convert` has returned, so a
    /// panic does not lose the value.
    pub fn map_next<U>(&mut self, convert: impl FnOnce(T) -> U) -> Option<U> {
        let current = self.cell.0.lock();
        if current.version <= self.last_version {
            return None;
        }
        let version = current.version;
        let value = current.value.clone();
        drop(current);
        let converted = convert(value);
        self.last_version = version;
        Some(converted)
    }
}

impl<T> Clone for Cell<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
