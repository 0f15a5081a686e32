//! Combinators that derive a watch from other watches.

use std::sync::Arc;

use super::cell::Cell;
use super::graph::{Node, Timing};
use super::{Staleness, Watch};
use crate::cache::snapshot::{NodeState, Snapshot};

impl<T: Clone + Send + Sync + 'static> Watch<T> {
    /// Applies `convert` lazily, when the result is read, so it may skip values. To accumulate state, use
    /// [`scan`](Self::scan). `convert` should not block. If it panics, the read panics, and the next read retries it.
    pub fn map<U: Clone + Send + Sync + 'static>(&self, convert: impl Fn(T) -> U + Send + 'static) -> Watch<U> {
        let (initial, mut cursor) = self.open_cursor();
        Watch::derive([self], Timing::OnRead, convert(initial), move |_| cursor.map_next(&convert))
    }

    /// Folds the current value and each later one into a state, starting from `initial_state`, even without readers.
    ///
    /// `fold` runs in the task that writes the value, so it should not block. A cache has a new value for each change
    /// that it observes, and may not observe every change on the server.
    ///
    /// ```
    /// let (sender, load) = zk_recipes::Watch::channel(3);
    /// let peak = load.scan(0, |peak, load| peak.max(load));
    /// sender.send(9);
    /// sender.send(4);
    /// assert_eq!(peak.get(), 9);
    /// ```
    pub fn scan<S>(&self, initial_state: S, mut fold: impl FnMut(S, T) -> S + Send + 'static) -> Watch<S>
    where
        S: Clone + Send + Sync + 'static,
    {
        let (initial, mut cursor) = self.open_cursor();
        let initial = fold(initial_state, initial);
        Watch::derive([self], Timing::OnWrite, initial, move |state| {
            cursor.map_next(|value| fold(state.clone(), value))
        })
    }

    /// Returns a watch that changes only when the value differs from the previous one.
    pub fn distinct(&self) -> Self
    where
        T: PartialEq,
    {
        let (initial, mut cursor) = self.open_cursor();
        Self::derive([self], Timing::OnRead, initial, move |old| cursor.map_next(|new| (new != *old).then_some(new))?)
    }

    /// Returns a watch of the latest values of `self` and `other`.
    ///
    /// Two caches are updated independently, so the pair can show part of a transaction. For nodes that must be
    /// consistent, use [`multi_node_cache`](crate::Framework::multi_node_cache).
    pub fn combine<U: Clone + Send + Sync + 'static>(&self, other: &Watch<U>) -> Watch<(T, U)> {
        let (left, mut left_cursor) = self.open_cursor();
        let (right, mut right_cursor) = other.open_cursor();
        let compute = move |(left, right): &(T, U)| match (left_cursor.next(), right_cursor.next()) {
            (None, None) => None,
            (new_left, new_right) => {
                Some((new_left.unwrap_or_else(|| left.clone()), new_right.unwrap_or_else(|| right.clone())))
            }
        };
        Watch::from_nodes(vec![self.node.clone(), other.node.clone()], Timing::OnRead, (left, right), compute)
    }

    /// Returns a watch of the latest values of all `watches`, in order. As with [`combine`](Self::combine), they need
    /// not be from one state of the server.
    pub fn combine_all<'a>(watches: impl IntoIterator<Item = &'a Self>) -> Watch<Vec<T>> {
        let watches: Vec<_> = watches.into_iter().collect();
        let (initial, mut cursors): (Vec<_>, Vec<_>) = watches.iter().map(|watch| watch.open_cursor()).unzip();
        Watch::derive(watches, Timing::OnRead, initial, move |old| {
            let mut new = None;
            for (index, cursor) in cursors.iter_mut().enumerate() {
                cursor.map_next(|value| new.get_or_insert_with(|| old.clone())[index] = value);
            }
            new
        })
    }

    /// Returns [`is_stale`](Self::is_stale) as a watch, to wait for, stream or combine.
    pub fn staleness(&self) -> Watch<bool> {
        Watch::new_computed(vec![self.node.clone()], Timing::OnRead, self.is_stale(), |cell, is_stale| {
            cell.update(|was_stale| (*was_stale != is_stale).then_some(is_stale));
            is_stale
        })
    }

    /// Moves the stale flag from the value to the watch, so that an outage produces no new value.
    pub(in crate::cache) fn without_stale_flag(&self) -> Self
    where
        T: Staleness + PartialEq,
    {
        let (mut initial, mut cursor) = self.open_cursor();
        let mut is_stale = initial.is_stale();
        initial.set_stale(false);
        Self::new_computed(vec![self.node.clone()], Timing::OnRead, initial, move |cell, _| {
            if let Some(mut new) = cursor.next() {
                is_stale = new.is_stale();
                new.set_stale(false);
                cell.update(|old| (new != *old).then_some(new));
            }
            is_stale
        })
    }

    pub(in crate::cache) fn derive<'a, I: 'a>(
        inputs: impl IntoIterator<Item = &'a Watch<I>>,
        timing: Timing,
        initial: T,
        compute: impl FnMut(&T) -> Option<T> + Send + 'static,
    ) -> Self {
        let input_nodes = inputs.into_iter().map(|input| input.node.clone()).collect();
        Self::from_nodes(input_nodes, timing, initial, compute)
    }

    /// `compute` receives the current value, and returns a new one, or `None` if the value is unchanged.
    fn from_nodes(
        inputs: Vec<Arc<Node>>,
        timing: Timing,
        initial: T,
        mut compute: impl FnMut(&T) -> Option<T> + Send + 'static,
    ) -> Self {
        Self::new_computed(inputs, timing, initial, move |cell, is_stale| {
            cell.update(&mut compute);
            is_stale
        })
    }

    /// `recompute` receives the output cell and whether any input is stale. It returns true if the output is stale.
    fn new_computed(
        inputs: Vec<Arc<Node>>,
        timing: Timing,
        initial: T,
        mut recompute: impl FnMut(&Cell<T>, bool) -> bool + Send + 'static,
    ) -> Self {
        let cell = Cell::new(initial);
        let output_cell = cell.clone();
        let node = Node::new_computed(inputs, timing, Box::new(move |is_stale| recompute(&output_cell, is_stale)));
        Self { node, cell }
    }
}

impl Watch<Snapshot> {
    /// Returns a watch of this node, or of `fallback` while this node is absent. An unreadable node does not fall back.
    pub fn or(&self, fallback: &Self) -> Self {
        let choose = |(preferred, mut fallback): (Snapshot, Snapshot)| {
            fallback.stale |= preferred.stale;
            if preferred.state() == NodeState::Absent { fallback } else { preferred }
        };
        self.combine(fallback).map(choose).distinct()
    }

    /// Treats a node with empty data as absent, such as one that exists only as a parent.
    pub fn non_empty(&self) -> Self {
        self.map(|node| if node.data().is_some_and(<[u8]>::is_empty) { node.into_absent() } else { node }).distinct()
    }
}
