//! The dependency graph of watches, with a dirty flag per node. It does not store their values.
//!
//! A write marks all transitive dependents as dirty. A read recomputes the dirty nodes, inputs first. Neither recurses,
//! and each visits a node once, so the time is proportional to the size of the pipeline, whatever its shape.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use rustc_hash::FxHashSet;
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

use super::synchronizer::Synchronizer;

/// When a derived value is recomputed.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::cache) enum Timing {
    OnRead,
    OnWrite,
}

/// Recomputes a value. Receives true if any input is stale, and returns true if the result is stale.
type Recompute = Box<dyn FnMut(bool) -> bool + Send>;

pub(in crate::cache) struct Node {
    /// Greater than the ids of its inputs, so that sorting by id is a topological sort.
    id: u64,
    inputs: Vec<Arc<Node>>,
    dependents: Mutex<Vec<Weak<Node>>>,
    timing: Timing,
    recompute: Mutex<Recompute>,
    dirty: AtomicBool,
    is_stale: AtomicBool,
    has_ended: AtomicBool,
    pub changed: Notify,
    /// Set if this is a source node whose values come from ZooKeeper.
    pub cache_task: OnceLock<CacheTask>,
}

/// The task that publishes the values of a source node.
pub(in crate::cache) struct CacheTask {
    pub synchronizer: Arc<Synchronizer>,
    pub _task: AbortOnDropHandle<()>,
}

impl Node {
    pub fn new_source() -> Arc<Self> {
        Self::new(Vec::new(), Timing::OnRead, Box::new(|is_stale| is_stale))
    }

    pub fn new_computed(inputs: Vec<Arc<Self>>, timing: Timing, recompute: Recompute) -> Arc<Self> {
        let node = Self::new(inputs, timing, recompute);
        for input in &node.inputs {
            let mut dependents = input.dependents.lock();
            if dependents.len() == dependents.capacity() {
                dependents.retain(|dependent| dependent.strong_count() > 0);
            }
            dependents.push(Arc::downgrade(&node));
        }
        // An input may have changed before this node was registered as its dependent.
        node.dirty.store(true, SeqCst);
        node.refresh();
        node
    }

    fn new(inputs: Vec<Arc<Self>>, timing: Timing, recompute: Recompute) -> Arc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Arc::new(Self {
            id: NEXT_ID.fetch_add(1, SeqCst),
            inputs,
            dependents: Mutex::default(),
            timing,
            recompute: Mutex::new(recompute),
            dirty: AtomicBool::new(false),
            is_stale: AtomicBool::new(false),
            has_ended: AtomicBool::new(false),
            changed: Notify::new(),
            cache_task: OnceLock::new(),
        })
    }

    pub fn is_stale(&self) -> bool {
        self.is_stale.load(SeqCst)
    }

    /// Returns true if the value is final.
    pub fn has_ended(&self) -> bool {
        self.has_ended.load(SeqCst)
    }

    /// Propagates a new value of this source node to its dependents. `is_last` is true if the value is final.
    pub fn propagate_change(self: &Arc<Self>, is_stale: bool, is_last: bool) {
        self.is_stale.store(is_stale, SeqCst);
        self.has_ended.store(is_last, SeqCst);
        let affected = self.collect_reachable(|node| node.dependents.lock().iter().filter_map(Weak::upgrade).collect());
        for dependent in affected.iter().skip(1) {
            dependent.dirty.store(true, SeqCst);
        }
        for node in &affected {
            node.changed.notify_waiters();
        }
        for node in affected.iter().filter(|node| node.timing == Timing::OnWrite) {
            // A panic must not terminate the source. The node stays dirty, so the next read retries.
            let _ = catch_unwind(AssertUnwindSafe(|| node.refresh()));
        }
    }

    /// Recomputes this node and its dirty inputs, so that its value reflects every earlier write.
    pub fn refresh(self: &Arc<Self>) {
        if self.is_dirty() {
            let get_dirty_inputs = |node: &Self| node.inputs.iter().filter(|input| input.is_dirty()).cloned().collect();
            for node in &self.collect_reachable(get_dirty_inputs) {
                node.recompute_if_dirty();
            }
        }
    }

    /// Returns the synchronizer of each cache that this node derives from.
    pub fn collect_synchronizers(self: &Arc<Self>) -> Vec<Arc<Synchronizer>> {
        let nodes = self.collect_reachable(|node| node.inputs.clone());
        nodes
            .iter()
            .filter_map(|node| node.cache_task.get())
            .map(|cache_task| cache_task.synchronizer.clone())
            .collect()
    }

    /// Returns true if the node is dirty. Blocks while another thread is recomputing it.
    fn is_dirty(&self) -> bool {
        let _recompute_guard = self.recompute.lock();
        self.dirty.load(SeqCst)
    }

    fn recompute_if_dirty(&self) {
        let mut recompute = self.recompute.lock();
        let was_dirty = self.dirty.swap(false, SeqCst);
        if !was_dirty {
            return;
        }
        // A dirty input means that a write occurred after the inputs were recomputed, and the swap cleared its flag.
        let has_dirty_input = self.inputs.iter().any(|input| input.is_dirty());
        let has_ended = !has_dirty_input && self.inputs.iter().all(|input| input.has_ended());
        let outcome = catch_unwind(AssertUnwindSafe(|| recompute(self.inputs.iter().any(|input| input.is_stale()))));
        self.dirty.fetch_or(has_dirty_input || outcome.is_err(), SeqCst);
        let is_stale = outcome.unwrap_or_else(|panic| resume_unwind(panic));
        self.is_stale.store(is_stale, SeqCst);
        self.has_ended.store(has_ended, SeqCst);
    }

    /// Returns this node and all nodes that are reachable through `get_neighbors`, in topological order.
    fn collect_reachable(self: &Arc<Self>, get_neighbors: impl Fn(&Self) -> Vec<Arc<Self>>) -> Vec<Arc<Self>> {
        let mut reachable = vec![self.clone()];
        let mut found_ids = FxHashSet::default();
        let mut index = 0;
        while let Some(node) = reachable.get(index) {
            for neighbor in get_neighbors(node) {
                if found_ids.insert(neighbor.id) {
                    reachable.push(neighbor);
                }
            }
            index += 1;
        }
        reachable.sort_unstable_by_key(|node| node.id);
        reachable
    }
}

/// Drops the inputs iteratively, because recursion would overflow the stack on a long chain.
impl Drop for Node {
    fn drop(&mut self) {
        while let Some(input) = self.inputs.pop() {
            if let Some(mut input) = Arc::into_inner(input) {
                self.inputs.append(&mut input.inputs);
            }
        }
    }
}
