//! Snapshots of a subtree, and the events between two snapshots.

mod cache;
mod check;
mod reader;
mod selection;
mod sync;

use std::fmt;
use std::ops::Bound;

use imbl::OrdMap;
use imbl::ordmap::DiffItem;

pub use self::cache::{TreeCache, TreeCacheBuilder};
use crate::cache::snapshot::{NodeState, Snapshot};
use crate::cache::watch::Staleness;
use crate::path::ZkPath;

pub(in crate::cache) type Nodes = OrdMap<ZkPath, Snapshot>;

/// A snapshot of the nodes of a [`TreeCache`](crate::TreeCache). Cloning is cheap, because trees share structure.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Tree {
    pub(in crate::cache) nodes: Nodes,
    pub(in crate::cache) stale: bool,
}

/// A change to a [`TreeCache`](crate::TreeCache).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "TreeCacheEvent", alias = "PathChildrenCacheEvent")]
pub enum TreeEvent {
    /// A node was added. Parents precede their children.
    Added(ZkPath, Snapshot),
    /// A node's data was set, or the node was deleted and recreated. Contains its new value.
    Changed(ZkPath, Snapshot),
    /// A node was removed. Contains its last value. Children precede their parents.
    Removed(ZkPath, Snapshot),
    /// The preceding events reproduce the server's tree. It follows the initial events, and each `Stale`.
    Loaded,
    /// Changes may be missed until the next `Loaded`.
    Stale,
}

impl Tree {
    /// Returns the node at `path`, if it is cached. Staleness is reported by the tree, not by its nodes.
    pub fn get(&self, path: impl AsRef<str>) -> Option<&Snapshot> {
        self.nodes.get(path.as_ref())
    }

    /// Returns the direct children of `path`, sorted.
    pub fn children(&self, path: impl AsRef<str>) -> impl Iterator<Item = (&ZkPath, &Snapshot)> {
        iter_children(&self.nodes, path.as_ref())
    }

    /// Returns all nodes, sorted by path, starting with the cache's root.
    pub fn iter(&self) -> impl Iterator<Item = (&ZkPath, &Snapshot)> {
        self.nodes.iter()
    }

    /// Returns the number of nodes, including the cache's root.
    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    /// Returns true if the cache's root is absent.
    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    /// Returns true if changes may have been missed, because the connection is down or the handle is closed.
    pub fn is_stale(&self) -> bool {
        self.stale
    }

    /// Returns this tree with [`is_stale`](Self::is_stale) set to `stale`.
    #[must_use]
    pub fn with_stale(self, stale: bool) -> Self {
        Self { stale, ..self }
    }

    /// Returns the events that transform `old` into this tree: removals first, and a change of staleness last.
    pub(in crate::cache) fn compute_events_since(&self, old: &Self) -> Vec<TreeEvent> {
        let mut events = Vec::new();
        let mut upserts = Vec::new();
        for difference in old.nodes.diff(&self.nodes) {
            match difference {
                DiffItem::Remove(path, node) => events.push(TreeEvent::Removed(path.clone(), node.clone())),
                DiffItem::Add(path, node) => upserts.push(TreeEvent::Added(path.clone(), node.clone())),
                DiffItem::Update { new: (path, node), .. } => {
                    upserts.push(TreeEvent::Changed(path.clone(), node.clone()))
                }
            }
        }
        events.reverse();
        events.append(&mut upserts);
        if old.stale != self.stale {
            events.push(if self.stale { TreeEvent::Stale } else { TreeEvent::Loaded });
        }
        events
    }
}

/// Builds a synthetic tree, to test a pipeline through [`Watch::channel`](crate::Watch::channel). Omits absent nodes.
impl FromIterator<Snapshot> for Tree {
    fn from_iter<I: IntoIterator<Item = Snapshot>>(nodes: I) -> Self {
        let existing = nodes.into_iter().filter(|node| node.state() != NodeState::Absent);
        Self { nodes: existing.map(|node| (node.path().clone(), node.with_stale(false))).collect(), stale: false }
    }
}

impl Staleness for Tree {
    fn is_stale(&self) -> bool {
        self.stale
    }

    fn set_stale(&mut self, is_stale: bool) {
        self.stale = is_stale;
    }
}

impl fmt::Debug for Tree {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tree").field("len", &self.len()).field("stale", &self.stale).finish()
    }
}

pub(in crate::cache) fn iter_children<'a>(
    nodes: &'a Nodes,
    path: &str,
) -> impl Iterator<Item = (&'a ZkPath, &'a Snapshot)> + use<'a> {
    let prefix = format!("{}/", path.trim_end_matches('/'));
    let mut after = Bound::Excluded(prefix.clone());
    std::iter::from_fn(move || {
        loop {
            let (path, node) = nodes.range::<_, str>((after.as_ref().map(String::as_str), Bound::Unbounded)).next()?;
            match path.as_str().strip_prefix(&prefix)?.split_once('/') {
                // Skips that child's subtree: '0' follows '/'.
                Some((child, _)) => after = Bound::Included(format!("{prefix}{child}0")),
                None => {
                    after = Bound::Excluded(path.to_string());
                    return Some((path, node));
                }
            }
        }
    })
}

pub(in crate::cache) fn remove_descendants(nodes: &mut Nodes, path: &ZkPath) {
    let start = format!("{}/", path.prefix());
    let end = format!("{}0", path.prefix());
    let range = nodes.range::<_, str>((Bound::Excluded(start.as_str()), Bound::Excluded(end.as_str())));
    let descendants: Vec<_> = range.map(|(path, _)| path.clone()).collect();
    for descendant in descendants {
        nodes.remove(&descendant);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    fn generate_paths() -> impl Strategy<Value = Vec<ZkPath>> {
        prop::collection::vec("(/[a!0]{1,3}){1,3}".prop_map(|path| ZkPath::new(path).unwrap()), 0..400)
    }

    fn add_paths(tree: &mut Tree, paths: &[ZkPath]) {
        let ancestors_and_self = paths.iter().flat_map(ZkPath::ancestors_and_self).chain(["/"]);
        tree.nodes
            .extend(ancestors_and_self.map(|path| (ZkPath::new(path).unwrap(), Snapshot::unreadable(path).unwrap())));
    }

    proptest! {
        #[test]
        fn children_handles_names_that_sort_before_and_after_slash(paths in generate_paths()) {
            let mut tree = Tree::default();
            add_paths(&mut tree, &paths);
            for (parent, _) in tree.iter().take(10) {
                let expected = tree.iter().filter(|(path, _)| path.parent().as_ref() == Some(parent));
                prop_assert_eq!(tree.children(parent).collect::<Vec<_>>(), expected.collect::<Vec<_>>());
            }
        }

        #[test]
        fn events_transform_old_tree_into_new_tree(
            initial in generate_paths(),
            added in generate_paths(),
            pruned in generate_paths(),
            change_count in 0..20usize,
        ) {
            let mut old = Tree::default();
            add_paths(&mut old, &initial);
            let mut new = old.clone();
            add_paths(&mut new, &added[..change_count.min(added.len())]);
            for path in pruned.iter().take(change_count) {
                remove_descendants(&mut new.nodes, path);
            }
            let mut replayed: BTreeSet<_> = old.nodes.keys().cloned().collect();
            for event in new.compute_events_since(&old) {
                match event {
                    TreeEvent::Added(path, _) => {
                        prop_assert!(replayed.contains(&path.parent().unwrap()) && replayed.insert(path));
                    }
                    TreeEvent::Removed(path, _) => prop_assert!(replayed.remove(&path)),
                    other => prop_assert!(false, "{other:?}"),
                }
            }
            prop_assert!(replayed.iter().eq(new.nodes.keys()));
        }
    }
}
