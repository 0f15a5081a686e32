//! The cache of several nodes, whose every value is one state of the server.
//!
//! A server applies no write during a `multiRead`. That request sets no watches, so they are set before it.

use std::mem;
use std::sync::Arc;

use futures::future::{BoxFuture, try_join_all};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};

use super::snapshot::Snapshot;
use super::task::{Reader, spawn_cache_task};
use super::watch::Watch;
use crate::client::{NoAuth, RequestResult, Server, request_size};
use crate::error::{Error, Result};
use crate::path::ZkPath;
use crate::session::{CallError, Connection, ConnectionId, ResolvedPath, WakeReason};

/// The default of the servers' `multiRead.maxOps`.
const MAX_NODE_COUNT: usize = 1_000;
/// A server builds the whole response in memory, and a heartbeat can wait behind it.
const MAX_DATA_BYTES: usize = 16 << 20;

/// Caches several nodes, with one [`Snapshot`] per path, in order. Each value is a state that the server had, so it
/// never shows part of a transaction. In other respects it behaves as a [`NodeCache`](crate::NodeCache).
///
/// # Limits
/// Each change reads all nodes in one request. So the cache takes at most 1,000 nodes, with 16 MiB of data in total. If
/// the data later exceeds that, the cache logs a warning, and retains its last value as stale until the data shrinks.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let server = zk_recipes_testkit::Cluster::single().await?;
/// # let zk = zk_recipes::Framework::builder(server.connect_string()).connect().await?;
/// let nodes = zk.multi_node_cache(["/certificate", "/key"]).await?;
/// zk.transaction().create("/certificate", "new").create("/key", "new").await?;
///
/// let pair = nodes.wait_for(|pair| pair[0].data().is_some()).await?;
/// assert_eq!(pair[1].data(), Some(&b"new"[..]));
/// # Ok(()) }
/// ```
pub type MultiNodeCache = Watch<Vec<Snapshot>>;

struct MultiNodeReader {
    nodes: Vec<ResolvedPath>,
    /// The size of each node's data when its watch was set.
    data_sizes: Vec<usize>,
    /// The connection that has the `watches`.
    connection_id: Option<ConnectionId>,
    /// Each resolves to the index of its node.
    watches: FuturesUnordered<BoxFuture<'static, (usize, WakeReason)>>,
    unwatched_indexes: Vec<usize>,
}

pub(crate) async fn start_multi_node_cache(nodes: Vec<ResolvedPath>) -> Result<MultiNodeCache> {
    let node_count = nodes.len();
    let Some(first) = nodes.first().filter(|_| node_count <= MAX_NODE_COUNT).cloned() else {
        let message =
            format!("`paths` of a multi-node cache must have 1 to {MAX_NODE_COUNT} entries, got {node_count}");
        return Err(Error::invalid(message));
    };
    let get_step_size =
        |node: &ResolvedPath| request_size::STEP_HEADER_SIZE + request_size::get_path_and_version_size(&node.absolute);
    let step_bytes: usize = nodes.iter().map(get_step_size).sum();
    first.check_size(request_size::HEADER_SIZE + step_bytes + request_size::STEP_HEADER_SIZE)?;
    let reader = MultiNodeReader {
        nodes,
        data_sizes: vec![0; node_count],
        connection_id: None,
        watches: FuturesUnordered::new(),
        unwatched_indexes: Vec::new(),
    };
    spawn_cache_task(first, reader).await
}

impl MultiNodeReader {
    async fn set_missing_watches(&mut self, connection: &Arc<Connection>) -> RequestResult<()> {
        // Cleared until all watches are set, so that the attempt after a failure starts again.
        if self.connection_id.take() != Some(connection.id) {
            self.watches.clear();
            self.unwatched_indexes = (0..self.nodes.len()).collect();
        }
        while let Some(Some((index, _))) = self.watches.next().now_or_never() {
            self.unwatched_indexes.push(index);
        }
        let indexes = mem::take(&mut self.unwatched_indexes);
        let watches = try_join_all(indexes.iter().map(|index| watch_size(connection, &self.nodes[*index]))).await?;
        for (index, (data_size, trigger)) in indexes.into_iter().zip(watches) {
            self.data_sizes[index] = data_size;
            self.watches.push(trigger.map(move |reason| (index, reason)).boxed());
        }
        self.connection_id = Some(connection.id);
        Ok(())
    }
}

impl Reader for MultiNodeReader {
    type Value = Vec<Snapshot>;

    async fn read(&mut self, connection: Arc<Connection>, _: &ResolvedPath) -> Result<Self::Value, CallError> {
        self.set_missing_watches(&connection).await?;
        let data_bytes = self.data_sizes.iter().sum();
        if data_bytes > MAX_DATA_BYTES {
            let message = format!(
                "the nodes of a multi-node cache must have at most {MAX_DATA_BYTES} bytes of data, got {data_bytes}"
            );
            return Err(Error::invalid(message).into());
        }
        let paths = self.nodes.iter().map(|node| node.absolute.to_string()).collect();
        let results = connection.requests.read_data_atomically(paths, data_bytes).await?;
        let snapshots =
            self.nodes.iter().zip(results).map(|(node, result)| Snapshot::from_read(node.path.clone(), result));
        Ok(snapshots.collect::<RequestResult<_>>()?)
    }

    async fn wait_for_change(&mut self) -> WakeReason {
        let Some((index, reason)) = self.watches.next().await else { return WakeReason::Recheck };
        self.unwatched_indexes.push(index);
        reason
    }
}

/// Watches `node`. Returns the size of its data, and a future for its next change.
async fn watch_size(
    connection: &Arc<Connection>,
    node: &ResolvedPath,
) -> RequestResult<(usize, BoxFuture<'static, WakeReason>)> {
    match connection.requests.check_and_watch_stat(node.absolute.as_str()).await {
        Ok((stat, watch)) => {
            let data_size = stat.map_or(0, |stat| stat.data_length.unsigned_abs() as usize);
            Ok((data_size, connection.register_watch(watch).wait_until_triggered().boxed()))
        }
        Err(Server(NoAuth)) => Ok((0, wait_until_readable(connection.clone(), node.absolute.clone()).boxed())),
        Err(error) => Err(error),
    }
}

/// Polls only the node at `absolute`, so that it does not cause a read of all nodes each time.
async fn wait_until_readable(connection: Arc<Connection>, absolute: ZkPath) -> WakeReason {
    loop {
        let reason = connection.recheck_unreadable().wait_until_triggered().await;
        let is_unreadable = async || connection.requests.check_stat(absolute.as_str()).await == Err(Server(NoAuth));
        if reason == WakeReason::Disconnected || !is_unreadable().await {
            return reason;
        }
    }
}
