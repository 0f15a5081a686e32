//! The state of a node at the time that a watch was set on it.

use zookeeper_client as zk;

/// The part of a node that a watch covers.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum WatchType {
    Node,
    Children,
}

/// The baseline with which a background check compares a node.
#[derive(Clone)]
pub(crate) struct WatchedNode {
    pub path: String,
    pub watch_type: WatchType,
    /// `None` if the node did not exist.
    pub stat: Option<zk::Stat>,
    /// Whether a lock's holder or waiter set the watch.
    pub is_lock: bool,
}

/// Compares creation times too, because zxids repeat on an ensemble that was wiped or restored.
pub(crate) fn is_same_node(a: &zk::Stat, b: &zk::Stat) -> bool {
    (a.czxid, a.ctime) == (b.czxid, b.ctime)
}

impl WatchType {
    pub fn is_unchanged(self, before: &zk::Stat, now: &zk::Stat) -> bool {
        let revision = |stat: &zk::Stat| match self {
            Self::Node => (stat.mzxid, stat.mtime, stat.version),
            Self::Children => (stat.pzxid, 0, stat.cversion),
        };
        is_same_node(before, now) && revision(before) == revision(now)
    }
}

impl WatchedNode {
    /// Returns true if `current` shows the same node, with the same ACL and no change that the watch covers.
    pub fn is_unchanged(&self, current: Option<zk::Stat>) -> bool {
        match (self.stat, current) {
            (Some(before), Some(now)) => self.watch_type.is_unchanged(&before, &now) && before.aversion == now.aversion,
            (before, now) => before == now,
        }
    }
}
