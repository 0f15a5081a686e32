//! Reads a subtree across connections: incrementally on one, and in full on the next.

use std::sync::Arc;

use super::selection::Selection;
use super::sync::TreeSync;
use super::{Nodes, Tree};
use crate::cache::task::Reader;
use crate::session::{CallError, Connection, ResolvedPath, Session, WakeReason};

pub(super) struct TreeReader {
    selection: Arc<Selection>,
    /// Retained, because the watch session closes with it.
    main_session: Arc<Session>,
    /// `None` after a failure. It is dropped at once, because it may hold the handle's permit for background checks.
    tree_sync: Option<TreeSync>,
    last_nodes: Nodes,
}

impl TreeReader {
    pub fn new(selection: Arc<Selection>, main_session: Arc<Session>) -> Self {
        Self { selection, main_session, tree_sync: None, last_nodes: Nodes::new() }
    }
}

impl Reader for TreeReader {
    type Value = Tree;

    async fn read(&mut self, connection: Arc<Connection>, root: &ResolvedPath) -> Result<Tree, CallError> {
        let loaded = self.tree_sync.take().filter(|tree_sync| Arc::ptr_eq(&tree_sync.connection, &connection));
        let is_reload = loaded.is_none();
        let tree_sync = match loaded {
            Some(mut tree_sync) => {
                tree_sync.apply_pending_changes().await?;
                tree_sync
            }
            None => TreeSync::load(connection, root, &self.selection, &self.last_nodes).await?,
        };
        if is_reload || tree_sync.nodes != self.last_nodes {
            self.main_session.raise_read_barrier();
        }
        self.last_nodes = tree_sync.nodes.clone();
        self.tree_sync = Some(tree_sync);
        Ok(Tree { nodes: self.last_nodes.clone(), stale: false })
    }

    async fn wait_for_change(&mut self) -> WakeReason {
        if let Some(tree_sync) = &mut self.tree_sync
            && tree_sync.wait_for_change().await.is_ok()
        {
            return WakeReason::Recheck;
        }
        self.tree_sync = None;
        WakeReason::Disconnected
    }
}
