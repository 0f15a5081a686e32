//! The cache of a subtree.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use futures::StreamExt;
use futures::stream::{self, BoxStream};

use super::reader::TreeReader;
use super::selection::{PathFilter, Selection};
use super::{Nodes, Tree, TreeEvent};
use crate::cache::node::NodeCache;
use crate::cache::snapshot::{NodeState, Snapshot};
use crate::cache::task::spawn_cache_task;
use crate::cache::watch::Watch;
use crate::client::AddWatchMode;
use crate::error::Result;
use crate::ops::{awaitable, debug_by_path};
use crate::path::ZkPath;
use crate::session::{NodeReading, ResolvedPath};

/// Caches a node and all its descendants. It dereferences to a [`Watch`] of a [`Tree`].
///
/// It never writes. Nodes are read individually, so a tree may reflect part of a transaction. A read through the handle
/// is never older than a tree that the cache has published. All of a handle's tree caches share one additional
/// connection to the servers.
///
/// A node whose ACL denies reading is cached as [unreadable](crate::NodeState::Unreadable), without its children. A
/// change that the server does not report, such as an ACL change, is detected by a background check of 25 nodes per
/// second.
///
/// # Disconnects and expiry
/// It retains its last tree, marked as stale. After reconnecting, it reloads the subtree and reports exactly the
/// difference. The retry policy bounds only the initial load.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let server = zk_recipes_testkit::Cluster::single().await?;
/// # let zk = zk_recipes::Framework::builder(server.connect_string()).connect().await?;
/// let jobs = zk.tree_cache("/jobs").max_depth(1).await?;
/// let count = jobs.map(|tree| tree.children("/jobs").count());
///
/// zk.create("/jobs/backup").with_parents().await?;
/// count.wait_for(|count| *count == 1).await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[doc(alias = "CuratorCache", alias = "PathChildrenCache")]
pub struct TreeCache {
    trees: Watch<Tree>,
    selection: Arc<Selection>,
}

impl TreeCache {
    /// Returns a stream of `Added` for each cached node, then `Loaded`, and then each change.
    ///
    /// A slow consumer receives the difference between the last tree that it consumed and the latest one, so it retains
    /// at most one old tree, and may miss intermediate states. For every event, use a
    /// [`PersistentWatch`](crate::PersistentWatch).
    pub fn events(&self) -> BoxStream<'static, TreeEvent> {
        let mut last_tree = None;
        let events = move |tree: Tree| {
            let previous = last_tree.replace(tree.clone());
            // The inverted flag ensures that the first tree reports `Loaded` or `Stale`.
            let previous = previous.unwrap_or_else(|| Tree { nodes: Nodes::new(), stale: !tree.stale });
            stream::iter(tree.compute_events_since(&previous))
        };
        self.trees.stream().flat_map(events).boxed()
    }

    /// Returns a cache of the node at `path` that derives from this one, and so costs no request and no watch.
    ///
    /// The tree cannot tell whether a node exists if `path` is invalid, outside the tree, too deep or filtered out, or
    /// below an unreadable node. Its state is then [`Unreadable`](NodeState::Unreadable), so that it is never taken for
    /// absent. Except in the last case, this call logs an error.
    pub fn node(&self, path: impl AsRef<str>) -> NodeCache {
        let root = &self.selection.root;
        let path = path.as_ref();
        let parsed_path = ZkPath::new(path);
        let is_selected = parsed_path.as_ref().is_ok_and(|path| self.selection.contains(path));
        if !is_selected {
            tracing::error!(%root, ?path, "`node` requires a valid path that the tree cache contains");
        }
        let path = parsed_path.unwrap_or_else(|_| root.clone());
        let get_node = move |tree: Tree| {
            let node = if is_selected {
                find_node(&tree, &path)
            } else {
                Snapshot::new(path.clone(), NodeReading::Unreadable)
            };
            node.with_stale(tree.stale)
        };
        self.trees.map(get_node).distinct()
    }
}

/// Returns the node at `path`. If it is not cached, its nearest cached ancestor shows whether it is absent.
fn find_node(tree: &Tree, path: &ZkPath) -> Snapshot {
    if let Some(node) = tree.get(path) {
        return node.clone();
    }
    let nearest_ancestor = std::iter::successors(path.parent(), ZkPath::parent).find_map(|ancestor| tree.get(ancestor));
    let is_hidden = nearest_ancestor.is_some_and(|ancestor| ancestor.state() == NodeState::Unreadable);
    Snapshot::new(path.clone(), if is_hidden { NodeReading::Unreadable } else { NodeReading::Absent })
}

impl fmt::Debug for TreeCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TreeCache").field(&self.trees).finish()
    }
}

impl Deref for TreeCache {
    type Target = Watch<Tree>;

    fn deref(&self) -> &Watch<Tree> {
        &self.trees
    }
}

/// Starts a [`TreeCache`], and returns it once it is loaded. See
/// [`Framework::tree_cache`](crate::Framework::tree_cache).
#[must_use = "a builder does nothing until it is awaited"]
pub struct TreeCacheBuilder {
    root: Result<ResolvedPath>,
    max_depth: usize,
    filters: Vec<PathFilter>,
    has_data: bool,
}

awaitable!(TreeCacheBuilder => TreeCache);
debug_by_path!(TreeCacheBuilder, root);

impl TreeCacheBuilder {
    pub(crate) fn new(root: Result<ResolvedPath>) -> Self {
        Self { root, max_depth: usize::MAX, filters: Vec::new(), has_data: true }
    }

    /// Caches at most `max_depth` levels below the node: 1 for only its children. Unlimited by default.
    #[doc(alias = "setMaxDepth")]
    pub fn max_depth(self, max_depth: usize) -> Self {
        Self { max_depth, ..self }
    }

    /// Caches only the nodes' stats, and transfers no data. A set is still reported as a change.
    #[doc(alias = "setCacheData", alias = "DO_NOT_CACHE_DATA")]
    pub fn without_data(self) -> Self {
        Self { has_data: false, ..self }
    }

    /// Caches only the descendants whose path satisfies `predicate`. A node that it rejects is not read, and neither is
    /// its subtree, so it must also accept the ancestors of the nodes to cache. The root is always cached.
    ///
    /// `predicate` should not block, and must return the same result for the same path. Several filters all apply.
    #[doc(alias = "TreeCacheSelector", alias = "setSelector")]
    pub fn filter(mut self, predicate: impl Fn(&ZkPath) -> bool + Send + Sync + 'static) -> Self {
        self.filters.push(Box::new(predicate));
        self
    }

    async fn run(self) -> Result<TreeCache> {
        let Self { root, max_depth, filters, has_data } = self;
        let mut root = root?;
        let selection = Arc::new(Selection { root: root.path.clone(), max_depth, filters, has_data });
        let main_session = root.scope.session.clone();
        root.scope.session = main_session.get_watch_session(AddWatchMode::PersistentRecursive).await?;
        let trees = spawn_cache_task(root, TreeReader::new(selection.clone(), main_session)).await?;
        Ok(TreeCache { trees, selection })
    }
}
