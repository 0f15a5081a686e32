//! The producer side of a watch.

use std::fmt;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::Watch;
use super::cell::Cell;
use super::graph::{CacheTask, Node};
use super::synchronizer::Synchronizer;
use crate::telemetry::{self, GaugeGuard};

/// A value with a flag that is true if it may lag behind the server.
pub(crate) trait Staleness {
    fn is_stale(&self) -> bool;
    fn set_stale(&mut self, is_stale: bool);
}

/// Publishes the values of a source watch. When it is dropped, the watch becomes stale and its streams end.
pub(crate) struct Publisher<T> {
    node: Weak<Node>,
    cell: Cell<T>,
    /// Sets the value's stale flag, if it has one. Returns true if that changes the value.
    mark_value_stale: fn(&mut T) -> bool,
    gauge: GaugeGuard,
}

/// Sets the value of a watch created by [`Watch::channel`]. Once all its clones are dropped, that watch is stale and
/// its streams end.
pub struct WatchSender<T>(Arc<Mutex<Publisher<T>>>);

impl<T: Clone + Send + Sync + 'static> Watch<T> {
    /// Creates a watch with the initial `value`, and a sender that sets it. Use it for a setting from another source,
    /// or to test a pipeline without a server.
    ///
    /// ```
    /// use zk_recipes::{Snapshot, Watch};
    ///
    /// let (sender, node) = Watch::channel(Snapshot::present("/limit", "20")?);
    /// let limit = node.decode(|data| String::from_utf8_lossy(data).parse::<u32>()).last_good()?;
    /// sender.send(Snapshot::present("/limit", "twenty")?);
    /// assert_eq!(limit.get(), Some(20));
    /// # Ok::<_, zk_recipes::Error>(())
    /// ```
    pub fn channel(value: T) -> (WatchSender<T>, Self) {
        let (publisher, watch) = Self::new_source(value, |_| false);
        (WatchSender(Arc::new(Mutex::new(publisher))), watch)
    }

    /// Creates a watch that `task` updates. The task is aborted when the watch has no more readers.
    pub(in crate::cache) fn spawn<F>(
        synchronizer: Arc<Synchronizer>,
        initial: T,
        task: impl FnOnce(Publisher<T>) -> F,
    ) -> Self
    where
        T: Staleness,
        F: Future<Output = ()> + Send + 'static,
    {
        let mark_value_stale = |value: &mut T| {
            let was_stale = value.is_stale();
            value.set_stale(true);
            !was_stale
        };
        let (publisher, watch) = Self::new_source(initial, mark_value_stale);
        let _task = synchronizer.target.session().spawn_owned(task(publisher));
        let _ = watch.node.cache_task.set(CacheTask { synchronizer, _task });
        watch
    }

    fn new_source(initial: T, mark_value_stale: fn(&mut T) -> bool) -> (Publisher<T>, Self) {
        let watch = Self { node: Node::new_source(), cell: Cell::new(initial) };
        let publisher = Publisher {
            node: Arc::downgrade(&watch.node),
            cell: watch.cell.clone(),
            mark_value_stale,
            gauge: telemetry::STALE_CACHES.add_to_gauge(&[], 0),
        };
        (publisher, watch)
    }
}

impl<T> Publisher<T> {
    fn publish(&self, new: T, is_stale: bool) {
        self.cell.update(|_| Some(new));
        self.propagate_change(is_stale, false);
    }

    pub fn publish_if_changed(&self, new: T)
    where
        T: PartialEq + Staleness,
    {
        if self.cell.read(|old| *old != new) {
            let is_stale = new.is_stale();
            self.publish(new, is_stale);
        }
    }

    pub fn mark_stale(&self) {
        self.set_stale(false);
    }

    fn set_stale(&self, is_last: bool) {
        self.cell.modify(self.mark_value_stale);
        self.propagate_change(true, is_last);
    }

    fn propagate_change(&self, is_stale: bool, is_last: bool) {
        self.gauge.set(is_stale.into());
        if let Some(node) = self.node.upgrade() {
            node.propagate_change(is_stale, is_last);
        }
    }
}

/// Also runs if the cache's task panics, or its runtime shuts down.
impl<T> Drop for Publisher<T> {
    fn drop(&mut self) {
        self.set_stale(true);
    }
}

impl<T> WatchSender<T> {
    /// Replaces the value. When it returns, every [`scan`](Watch::scan) has processed `value`.
    pub fn send(&self, value: T) {
        self.0.lock().publish(value, false);
    }
}

impl<T> Clone for WatchSender<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> fmt::Debug for WatchSender<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WatchSender").finish_non_exhaustive()
    }
}
