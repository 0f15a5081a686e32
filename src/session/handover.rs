//! Moving ephemeral nodes from an abandoned session to its successor, so that they never disappear in between.

use std::collections::HashSet;

use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use super::config::Config;
use super::connection::Connection;
use crate::client::{CreateMode, CreateRequest, RequestResult, WriteOp};
use crate::path::ZkPath;

const MAX_CONCURRENT_TRANSFERS: usize = 256;

/// The absolute paths of the ephemeral nodes that the handle would create again in a new session.
#[derive(Default)]
pub(crate) struct TransferableNodes(Mutex<HashSet<ZkPath>>);

impl TransferableNodes {
    pub fn insert(&self, path: ZkPath) {
        self.0.lock().insert(path);
    }

    pub fn remove(&self, path: &ZkPath) {
        self.0.lock().remove(path);
    }

    /// Replaces each node that `old_session_id` owns with a node of the connection's session, atomically. That session
    /// must not expire meanwhile: a successor's node at the same path could be taken for its own.
    ///
    /// Fails only if a response is lost. A node whose transfer is rejected is deleted with its old session.
    pub(super) async fn transfer_all(
        &self,
        connection: &Connection,
        config: &Config,
        old_session_id: i64,
    ) -> RequestResult<()> {
        let paths = self.0.lock().clone();
        let transfer = |path: ZkPath| async move {
            match transfer_node(connection, config, old_session_id, path.as_str()).await {
                Err(error) if error.is_rejection() => Ok(()),
                outcome => outcome,
            }
        };
        stream::iter(paths).map(transfer).buffer_unordered(MAX_CONCURRENT_TRANSFERS).try_collect().await
    }
}

async fn transfer_node(connection: &Connection, config: &Config, old_session_id: i64, path: &str) -> RequestResult<()> {
    let (data, stat) = connection.requests.get_data(path).await?;
    if stat.ephemeral_owner != old_session_id {
        return Ok(());
    }
    let replacement = CreateRequest::new(path, data.into(), CreateMode::Ephemeral, &config.acls.get_node_acl(path));
    let steps = vec![WriteOp::Delete(path.into(), Some(stat.version)), WriteOp::Create(replacement)];
    connection.requests.commit_all(steps).await.map(drop)
}
