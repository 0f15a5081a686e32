//! Which nodes a tree cache holds.

use crate::ops::RECEIPT_CONTAINER;
use crate::path::ZkPath;

pub(super) type PathFilter = Box<dyn Fn(&ZkPath) -> bool + Send + Sync>;

pub(super) struct Selection {
    pub root: ZkPath,
    pub max_depth: usize,
    pub filters: Vec<PathFilter>,
    pub has_data: bool,
}

impl Selection {
    /// Returns true if the node at `path` is cached whenever it exists and its ancestors are readable.
    pub fn contains(&self, path: &ZkPath) -> bool {
        let mut ancestor = path.clone();
        while ancestor != self.root {
            let is_below_root = ancestor.depth() > self.root.depth();
            match ancestor.parent() {
                Some(parent) if is_below_root && self.contains_child(&ancestor) => ancestor = parent,
                _ => return false,
            }
        }
        true
    }

    /// As [`contains`](Self::contains), for a `path` whose parent is known to be contained.
    pub fn contains_child(&self, path: &ZkPath) -> bool {
        path.depth() <= self.get_depth_limit()
            && !path.name().starts_with(RECEIPT_CONTAINER)
            && self.filters.iter().all(|filter| filter(path))
    }

    /// Returns true if the children of `path` are within the maximum depth.
    pub fn may_contain_children(&self, path: &ZkPath) -> bool {
        path.depth() < self.get_depth_limit()
    }

    fn get_depth_limit(&self) -> usize {
        self.root.depth().saturating_add(self.max_depth)
    }
}
