//! The cache of one node.

use std::sync::Arc;

use super::snapshot::Snapshot;
use super::task::{OneshotReader, ReadFuture, spawn_cache_task};
use super::watch::Watch;
use crate::error::Result;
use crate::session::{Connection, ResolvedPath};

/// Caches one node across its creation, changes and deletion. It never writes, and reverts to an older value only if
/// the ensemble does.
///
/// A node whose ACL denies reading is [unreadable](crate::NodeState::Unreadable). A change that the server does not
/// report, such as an ACL change, is detected by a background check: after about ten seconds, or within a minute if the
/// handle has 1,000 cached nodes.
///
/// # Disconnects and expiry
/// It retains its last value, marked as [stale](Snapshot::is_stale), and reloads after reconnecting, however long the
/// outage lasts. The retry policy bounds only the initial load.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let server = zk_recipes_testkit::Cluster::single().await?;
/// # let zk = zk_recipes::Framework::builder(server.connect_string()).connect().await?;
/// let cache = zk.node_cache("/limit").await?;
/// let limit = cache.decode(|data| String::from_utf8_lossy(data).parse::<u32>());
/// assert_eq!(limit.get(), Ok(None));
///
/// zk.create("/limit").data("20").await?;
/// limit.wait_for(|limit| *limit == Ok(Some(20))).await??;
/// # Ok(()) }
/// ```
#[doc(alias = "CuratorCache")]
pub type NodeCache = Watch<Snapshot>;

pub(crate) async fn start_node_cache(target: ResolvedPath) -> Result<NodeCache> {
    spawn_cache_task(target, OneshotReader::new(read_node)).await
}

fn read_node(connection: Arc<Connection>, target: &ResolvedPath) -> ReadFuture<'_, Snapshot> {
    Box::pin(async move {
        let (reading, registered_watch) = connection.watch_node(target.absolute.as_str()).await?;
        Ok((Snapshot::new(target.path.clone(), reading), registered_watch))
    })
}
