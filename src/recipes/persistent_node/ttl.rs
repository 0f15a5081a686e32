//! A node that outlives its session by a time to live, in the layout of Curator's `PersistentTtlNode`.
//!
//! The node is a container. Its one child has the TTL and is written often, which the node's watchers do not see.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::client::{
    BadVersion, CreateMode, CreateRequest, NoAuth, NoNode, NodeExists, NotEmpty, RequestResult, Requests, Server,
    WriteOp,
};
use crate::session::{Connection, NodeReading, RegisteredWatch, ResolvedPath};
use crate::time::Instant;

const TOUCH_NODE: &str = "touch";

pub(super) struct TtlNode {
    pub ttl: Duration,
    /// The data that we write to the child, to distinguish our writes from those of other processes.
    marker: Arc<[u8]>,
    history: Mutex<TouchHistory>,
}

/// Indicates whether another process maintains the same node.
#[derive(Clone, Copy, Default)]
struct TouchHistory {
    has_touched: bool,
    /// When a write of the child by another process was last detected.
    last_external_touch: Option<Instant>,
}

impl TtlNode {
    pub fn new(ttl: Duration) -> Self {
        Self { ttl, marker: uuid::Uuid::new_v4().to_string().as_bytes().into(), history: Mutex::default() }
    }

    /// Ensures that the node exists, and resets its TTL. Returns a watch on the node, and whether this handle owns it.
    ///
    /// Replaces different data only if `must_write`: a restarted process shares the node with its predecessor for a
    /// while, and the two must not revert each other's writes indefinitely.
    pub async fn touch(
        &self,
        connection: Arc<Connection>,
        target: &ResolvedPath,
        data: &Arc<[u8]>,
        must_write: bool,
        was_owned: bool,
    ) -> RequestResult<(RegisteredWatch, bool)> {
        let requests = &connection.requests;
        let path = target.absolute.as_str();
        let acl = &target.get_acl();
        let child = target.absolute.child(TOUCH_NODE);
        let new_child = || CreateRequest {
            ttl: Some(self.ttl),
            ..CreateRequest::new(child.as_str(), self.marker.clone(), CreateMode::Persistent, acl)
        };
        loop {
            let (reading, watch) = connection.clone().watch_node(path).await?;
            let result = match reading {
                NodeReading::Unreadable => Err(Server(NoAuth)),
                NodeReading::Absent => {
                    let node = CreateRequest::new(path, data.clone(), CreateMode::Container, acl);
                    requests.commit_all(vec![WriteOp::Create(node), WriteOp::Create(new_child())]).await.map(drop)
                }
                NodeReading::Present(actual, stat) => {
                    let has_our_data = *actual == **data;
                    let is_predecessor = has_our_data && !data.is_empty() && stat.num_children == 0;
                    match self.write_marker(requests, child.as_str()).await {
                        Ok(()) if has_our_data || !must_write => return Ok((watch, true)),
                        Ok(()) => requests.set_data(path, data.clone(), Some(stat.version)).await.map(drop),
                        Err(Server(NoNode)) if was_owned || is_predecessor => {
                            requests.create(new_child()).await.map(drop)
                        }
                        // A predecessor's container is indistinguishable from a persistent node, but the server sweeps
                        // only the container, and only if it has had a child, which Curator creates late.
                        Err(Server(NoNode)) if stat.cversion == 0 => {
                            let steps = vec![WriteOp::Create(new_child()), WriteOp::Delete(child.to_string(), None)];
                            requests.commit_all(steps).await.map(drop)
                        }
                        Err(Server(NoNode)) => return Ok((watch, false)),
                        Err(error) => Err(error),
                    }
                }
            };
            match (result, target.absolute.parent()) {
                (Err(Server(NoNode)), Some(parent)) => {
                    target.scope.create_with_ancestors(requests, &parent, CreateMode::Container).await?;
                }
                (Ok(()) | Err(Server(NodeExists | BadVersion)), _) => {}
                (Err(error), _) => return Err(error),
            }
        }
    }

    /// Deletes the node, unless another process maintains it too. A node with other children stays until they are
    /// deleted.
    pub async fn remove(&self, connection: Arc<Connection>, target: &ResolvedPath) -> RequestResult<()> {
        let last_external_touch = self.history.lock().last_external_touch;
        if last_external_touch.is_some_and(|time| time.elapsed() < self.ttl) {
            return Ok(());
        }
        let requests = &connection.requests;
        let child = target.absolute.child(TOUCH_NODE);
        let delete_nodes = async {
            let (marker, stat) = requests.get_data(child.as_str()).await?;
            if *marker != *self.marker {
                return Ok(());
            }
            requests.delete(child.as_str(), Some(stat.version)).await?;
            requests.delete(target.absolute.as_str(), None).await
        };
        match delete_nodes.await {
            // Without that child, the node may belong to another client.
            Err(Server(NoNode | NotEmpty | BadVersion)) => Ok(()),
            result => result,
        }
    }

    /// Restarts the child's TTL, and records who wrote it last.
    async fn write_marker(&self, requests: &Requests, child: &str) -> RequestResult<()> {
        let write = requests.set_data(child, self.marker.clone(), None);
        let ((previous_marker, _), _) = futures::try_join!(requests.get_data(child), write)?;
        let mut history = self.history.lock();
        if history.has_touched && *previous_marker != *self.marker {
            history.last_external_touch = Some(Instant::now());
        }
        history.has_touched = true;
        Ok(())
    }
}
