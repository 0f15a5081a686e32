//! A barrier that one process sets and removes, and that other processes wait on.

use std::time::Duration;

use crate::time::with_timeout;
use crate::{Error, EventKind, Framework, Result, ZkPath};

/// A barrier that blocks waiters while its node exists. It can share a path with Curator's `DistributedBarrier` and
/// kazoo's `Barrier`.
///
/// # Disconnects, expiry and crashes
/// The node is persistent: if the process that set the barrier crashes, it stays set until a client removes it. A wait
/// continues across disconnects and session expiry. The retry policy limits only a call that starts during an outage.
///
/// # Cancel safety
/// Dropping a wait has no side effects. A dropped `set` or `remove` may or may not take effect.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let server = zk_recipes_testkit::Cluster::single().await?;
/// # let zk = zk_recipes::Framework::builder(server.connect_string()).connect().await?;
/// let migration = zk.barrier("/barriers/migration")?;
/// migration.set().await?;
/// tokio::try_join!(migration.wait(), migration.remove())?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[doc(alias = "DistributedBarrier")]
pub struct Barrier {
    pub(super) zk: Framework,
    pub(super) path: ZkPath,
}

impl Barrier {
    /// Sets the barrier by creating its node. Succeeds if it is already set.
    pub async fn set(&self) -> Result<()> {
        self.zk.create(&self.path).with_parents().if_absent().await.map(drop)
    }

    /// Removes the barrier by deleting its node. Succeeds if it is not set.
    pub async fn remove(&self) -> Result<()> {
        self.zk.delete(&self.path).idempotent().await
    }

    /// Returns true if the barrier is set.
    pub async fn is_set(&self) -> Result<bool> {
        self.zk.sync(&self.path).await?;
        Ok(self.zk.exists(&self.path).await?.is_some())
    }

    /// Waits until the barrier is not set. Also returns if it is removed and set again during the call.
    pub async fn wait(&self) -> Result<()> {
        // A lagging server may not have applied the create yet.
        self.zk.sync(&self.path).await?;
        wait_until_deleted(&self.zk, &self.path).await
    }

    /// As [`wait`](Self::wait), but fails with [`Error::Timeout`] after `timeout`. If `timeout` is zero, it checks
    /// once.
    pub async fn wait_timeout(&self, timeout: Duration) -> Result<()> {
        let is_open = match timeout {
            Duration::ZERO => !self.is_set().await?,
            _ => with_timeout(timeout, self.wait()).await.transpose()?.is_some(),
        };
        is_open.ok_or_else(|| Error::Timeout { path: self.path.clone() })
    }
}

/// Waits until the node at `path` is absent or has been deleted.
pub(super) async fn wait_until_deleted(zk: &Framework, path: &ZkPath) -> Result<()> {
    loop {
        // Unlike `exists`, this leaves no watch to remove if the node is absent.
        let watcher = match zk.get(path).watch().await {
            Err(Error::NoNode { .. }) => return Ok(()),
            result => result?.1,
        };
        if watcher.await?.kind == EventKind::Deleted {
            return Ok(());
        }
    }
}
