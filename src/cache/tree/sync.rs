//! Synchronizing a map of nodes with a subtree on the server, over one connection.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use futures::future::join_all;

use super::check::{CheckResult, TreeChecker};
use super::selection::Selection;
use super::{Nodes, iter_children, remove_descendants};
use crate::cache::snapshot::{NodeState, Snapshot};
use crate::client::{
    AddWatchMode, EventType, NoAuth, PathEvent, PersistentEvents, RequestResult, Server, WatchType, is_same_node,
};
use crate::path::ZkPath;
use crate::session::{Connection, NodeReading, ResolvedPath};

const NO_DATA_REASON: &str = "the tree cache was built `without_data`";
/// The maximum number of nodes that are read before they are applied and their children are listed.
const MAX_READ_BATCH_SIZE: usize = 8_192;

pub(super) struct TreeSync {
    root: ResolvedPath,
    selection: Arc<Selection>,
    pub connection: Arc<Connection>,
    events: PersistentEvents,
    checker: TreeChecker,
    /// The nodes with unapplied events, each with true if it was last deleted. Parents precede their children.
    changed_nodes: BTreeMap<ZkPath, bool>,
    unapplied_check: Option<CheckResult>,
    pub nodes: Nodes,
}

impl TreeSync {
    /// Loads the subtree at `root`. Unchanged nodes reuse their value from `previous_nodes`, so they produce no event.
    pub async fn load(
        connection: Arc<Connection>,
        root: &ResolvedPath,
        selection: &Arc<Selection>,
        previous_nodes: &Nodes,
    ) -> RequestResult<Self> {
        let watch = connection.watch_persistently(&root.absolute, AddWatchMode::PersistentRecursive);
        // The sync makes this session see what the handle's main session has written.
        let (events, ()) = futures::try_join!(watch, connection.requests.sync("/"))?;
        let mut tree_sync = Self {
            root: root.clone(),
            selection: selection.clone(),
            checker: TreeChecker::new(connection.clone(), root.clone()),
            connection,
            events,
            changed_nodes: BTreeMap::new(),
            unapplied_check: None,
            nodes: Nodes::new(),
        };
        tree_sync.refresh_nodes([root.path.clone()].into(), previous_nodes).await?;
        Ok(tree_sync)
    }

    /// Waits for an event or the result of a background check. Fails when the connection ends. Cancel safe.
    pub async fn wait_for_change(&mut self) -> RequestResult<()> {
        tokio::select! {
            event = self.events.next() => self.record_event(event?),
            result = self.checker.check_next_node(&self.nodes) => self.unapplied_check = Some(result?),
        }
        Ok(())
    }

    /// Applies the last check, and all events that have been received.
    pub async fn apply_pending_changes(&mut self) -> RequestResult<()> {
        if let Some(result) = self.unapplied_check.take() {
            self.repair_node(result).await?;
        }
        while let Some(event) = self.events.try_next()? {
            self.record_event(event);
        }
        // A node's last event is no older than any earlier read of it: events precede the responses that reflect them.
        let previous_nodes = self.nodes.clone();
        let mut unread = VecDeque::new();
        for (path, is_deleted) in std::mem::take(&mut self.changed_nodes) {
            // An atomic replacement's create event may still be pending. Groups and discovery must not observe a gap.
            let is_ephemeral =
                previous_nodes.get(&path).and_then(Snapshot::stat).is_some_and(|stat| stat.ephemeral_owner != 0);
            if is_deleted && !is_ephemeral {
                self.apply_snapshot(Snapshot::new(path, NodeReading::Absent), &previous_nodes);
            } else {
                unread.push_back(path);
            }
        }
        self.refresh_nodes(unread, &previous_nodes).await
    }

    fn record_event(&mut self, (absolute, event_type): PathEvent) {
        let path = ZkPath::from_absolute(&absolute, &self.root.scope.root);
        if let Some(path) = path.filter(|path| self.selection.contains(path)) {
            self.changed_nodes.insert(path, event_type == EventType::NodeDeleted);
        }
    }

    /// Reads the node at `path` and its children again, where a background check found them to differ from the cache.
    async fn repair_node(&mut self, CheckResult { path, has_changed, child_count }: CheckResult) -> RequestResult<()> {
        let previous_nodes = self.nodes.clone();
        let cached_children = || iter_children(&previous_nodes, path.as_str()).map(|(child, _)| child.clone());
        let mut unread = VecDeque::new();
        if has_changed {
            unread.push_back(path.clone());
        }
        let has_children_cached = self.selection.may_contain_children(&path)
            && previous_nodes.get(&path).is_some_and(|node| node.stat().is_some());
        if let Some(child_count) = child_count
            && has_children_cached
        {
            let listed: BTreeSet<_> =
                self.list_children(vec![(path.clone(), child_count)]).await?.into_iter().collect();
            unread.extend(listed.symmetric_difference(&cached_children().collect()).cloned());
        }
        self.refresh_nodes(unread, &previous_nodes).await
    }

    /// Reads the nodes in `unread`, and all descendants of those that are new.
    async fn refresh_nodes(&mut self, mut unread: VecDeque<ZkPath>, previous_nodes: &Nodes) -> RequestResult<()> {
        while !unread.is_empty() {
            let paths: Vec<_> = unread.drain(..unread.len().min(MAX_READ_BATCH_SIZE)).collect();
            let mut unlisted = Vec::new();
            for node in self.read_nodes(paths).await? {
                let path = node.path().clone();
                let child_count = node.stat().map_or(0, |stat| stat.num_children.unsigned_abs() as usize);
                let is_new = self.apply_snapshot(node, previous_nodes);
                if is_new && child_count > 0 && self.selection.may_contain_children(&path) {
                    unlisted.push((path, child_count));
                }
            }
            unread.extend(self.list_children(unlisted).await?);
        }
        Ok(())
    }

    async fn read_nodes(&mut self, paths: Vec<ZkPath>) -> RequestResult<Vec<Snapshot>> {
        let requests = &self.connection.requests;
        let absolute_paths: Vec<_> = paths.iter().map(|path| self.get_absolute_path(path)).collect();
        if self.selection.has_data {
            let results = requests.read_data(absolute_paths).await?;
            return paths.into_iter().zip(results).map(|(path, result)| Snapshot::from_read(path, result)).collect();
        }
        // A `multiRead` cannot read a stat without the data.
        let results = join_all(absolute_paths.iter().map(|path| requests.check_stat(path))).await;
        let convert = |(path, result)| match result {
            Ok(Some(stat)) => Ok(Snapshot::from_parts(path, Err(NO_DATA_REASON.into()), stat)),
            Ok(None) => Ok(Snapshot::new(path, NodeReading::Absent)),
            Err(error) => Snapshot::from_read(path, Err(error)),
        };
        paths.into_iter().zip(results).map(convert).collect()
    }

    /// Returns the paths of the selected children of `parents`. Each entry of `parents` is a path and its child count.
    async fn list_children(&mut self, parents: Vec<(ZkPath, usize)>) -> RequestResult<Vec<ZkPath>> {
        let requests = parents.iter().map(|(path, count)| (self.get_absolute_path(path), *count)).collect();
        let results = self.connection.requests.read_counted_children(requests).await?;
        let mut child_paths = Vec::new();
        for ((parent, _), result) in parents.iter().zip(results) {
            match result {
                Ok(mut children) => {
                    children.sort_unstable();
                    let paths = children.iter().map(|name| parent.child(name));
                    child_paths.extend(paths.filter(|path| self.selection.contains_child(path)));
                }
                // Older servers return the stat of an unreadable node.
                Err(Server(NoAuth)) => {
                    self.apply_snapshot(Snapshot::new(parent.clone(), NodeReading::Unreadable), &Nodes::new());
                }
                Err(_) => {}
            }
        }
        Ok(child_paths)
    }

    fn get_absolute_path(&self, path: &ZkPath) -> String {
        path.with_base(&self.root.scope.root).to_string()
    }

    /// Stores or removes the node `new`. Returns true if it is not the node that was cached at its path, so that its
    /// children are unknown.
    fn apply_snapshot(&mut self, new: Snapshot, previous_nodes: &Nodes) -> bool {
        let path = new.path().clone();
        let stat = new.stat().copied();
        let parent = path.parent_str().and_then(|parent| self.nodes.get(parent));
        if path != self.root.path && parent.is_none_or(|parent| parent.state() != NodeState::Present) {
            // If the parent is new, the parent's event is still pending, and handling it will read this node.
            return false;
        }
        let old = match new.state() {
            NodeState::Absent => self.nodes.remove(&path),
            _ => {
                let unchanged = previous_nodes.get(&path).filter(|previous| is_unchanged(previous, &new));
                self.nodes.insert(path.clone(), unchanged.cloned().unwrap_or(new))
            }
        };
        let old_stat = old.as_ref().and_then(Snapshot::stat);
        let is_same = old_stat.zip(stat).is_some_and(|(old, new)| is_same_node(old, &new));
        if old.is_some() && !is_same {
            remove_descendants(&mut self.nodes, &path);
        }
        !is_same
    }
}

fn is_unchanged(old: &Snapshot, new: &Snapshot) -> bool {
    let has_same_stat = old.stat().zip(new.stat()).is_none_or(|(old, new)| WatchType::Node.is_unchanged(old, new));
    has_same_stat && old.data() == new.data()
}
