//! The [`Framework`] methods that construct each recipe.

use zk_recipes_engine::Layout;
use zk_recipes_policies::FairnessPolicy;

use super::barrier::Barrier;
use super::counter::Counter;
#[cfg(feature = "json")]
use super::discovery::Discovery;
use super::double_barrier::DoubleBarrier;
use super::election::Election;
use super::group::Group;
use super::keyed::{KeyedMutex, KeyedRwLock};
use super::mutex::Mutex;
use super::persistent_node::PersistentNodeBuilder;
use super::rw_lock::RwLock;
use super::semaphore::Semaphore;
use super::shards::Shards;
use super::update;
use super::work_queue::WorkQueue;
use crate::error::{BoxError, Error, Result};
use crate::framework::Framework;
use crate::lock::{RawLock, Recipe};
use crate::path::ZkPath;

/// Recipe constructors. Those that are not `async` do no I/O, and fail only for an invalid argument.
impl Framework {
    /// Returns a read-write lock that is ordered by `policy`, and whose contenders are the children of `path`.
    ///
    /// # Errors
    /// Fails if `path` or the name of `policy` is invalid.
    pub fn rw_lock<P: FairnessPolicy>(&self, path: impl AsRef<str>, policy: P) -> Result<RwLock<P>> {
        RwLock::new(&self.locks, self.scope.target(path)?, policy)
    }

    /// Returns an exclusive lock whose contenders are the children of `path`.
    pub fn mutex(&self, path: impl AsRef<str>) -> Result<Mutex> {
        Ok(Mutex(RawLock::new(&self.locks, self.scope.target(path)?, Recipe::Mutex, Layout::Mutex)))
    }

    /// Returns an exclusive lock for each key, at `<root>/<key>`.
    pub fn keyed_mutex(&self, root: impl AsRef<str>) -> Result<KeyedMutex> {
        self.mutex(root).map(KeyedMutex)
    }

    /// Returns a read-write lock with `policy` for each key, at `<root>/<key>`.
    pub fn keyed_rw_lock<P: FairnessPolicy>(&self, root: impl AsRef<str>, policy: P) -> Result<KeyedRwLock<P>> {
        self.rw_lock(root, policy).map(KeyedRwLock)
    }

    /// Returns an election whose candidates are the children of `path`.
    pub fn election(&self, path: impl AsRef<str>) -> Result<Election> {
        let lock = RawLock::new(&self.locks, self.scope.target(path)?, Recipe::Election, Layout::Latch);
        Ok(Election { zk: self.clone(), lock })
    }

    /// Returns a semaphore under `path` that allows at most `permits` concurrent holders.
    pub fn semaphore(&self, path: impl AsRef<str>, permits: usize) -> Result<Semaphore> {
        Semaphore::new(&self.locks, self.scope.target(path)?, permits)
    }

    /// Returns a group whose members are the children of `path`.
    pub fn group(&self, path: impl AsRef<str>) -> Result<Group> {
        Ok(Group { zk: self.clone(), path: self.scope.target(path)?.path })
    }

    /// Maintains an ephemeral node with `data` at `path`. The builder resolves once the node exists. Cancelling it
    /// leaves no node.
    ///
    /// # Errors
    /// [`Error::NodeExists`] if a persistent node exists at `path`, this handle already maintains `path`, or another
    /// session's node remains for twice the session timeout. The node of a crashed predecessor with the same timeout
    /// has expired by then.
    pub fn persistent_node(&self, path: impl AsRef<str>, data: impl AsRef<[u8]>) -> PersistentNodeBuilder {
        PersistentNodeBuilder::new(self.clone(), path.as_ref(), data.as_ref())
    }

    /// Returns a 64-bit counter that is stored in the node at `path`.
    pub fn atomic_i64(&self, path: impl AsRef<str>) -> Result<Counter<i64>> {
        Ok(Counter::new(self, ZkPath::new(path)?))
    }

    /// Returns a 32-bit counter that is stored in the node at `path`.
    pub fn atomic_i32(&self, path: impl AsRef<str>) -> Result<Counter<i32>> {
        Ok(Counter::new(self, ZkPath::new(path)?))
    }

    /// Returns a barrier that is set while the node at `path` exists.
    pub fn barrier(&self, path: impl AsRef<str>) -> Result<Barrier> {
        let path = ZkPath::new(path)?;
        if path.is_root() {
            return Err(Error::invalid("the `path` of a barrier must not be the root, which cannot be deleted"));
        }
        Ok(Barrier { zk: self.clone(), path })
    }

    /// Returns a double barrier for `member_count` members, whose nodes are the children of `path`.
    pub fn double_barrier(&self, path: impl AsRef<str>, member_count: usize) -> Result<DoubleBarrier> {
        let path = ZkPath::new(path)?;
        if path.is_root() {
            return Err(Error::invalid(
                "the `path` of a double barrier must not be the root, where every node would count as a member",
            ));
        }
        if member_count == 0 {
            return Err(Error::invalid(format!("`member_count` of the barrier {path} must be at least 1, got 0")));
        }
        Ok(DoubleBarrier { zk: self.clone(), path, member_count })
    }

    /// Returns a work queue whose items are the children of `path`.
    pub fn work_queue(&self, path: impl AsRef<str>) -> Result<WorkQueue> {
        WorkQueue::new(self, ZkPath::new(path)?)
    }

    /// Returns a set of `shard_count` shards, in 1..=10,000, whose assignment is coordinated under `path`.
    pub fn shards(&self, path: impl AsRef<str>, shard_count: usize) -> Result<Shards> {
        Shards::new(self, ZkPath::new(path)?, shard_count)
    }

    /// Returns a service registry whose services are the children of `base_path`.
    #[cfg(feature = "json")]
    pub fn discovery(&self, base_path: impl AsRef<str>) -> Result<Discovery> {
        Ok(Discovery { zk: self.clone(), base_path: ZkPath::new(base_path)? })
    }

    /// Reads the node at `path`, computes its new data with `change`, and writes that if the version is unchanged.
    /// Retries on a conflict, so `change` may run several times. Returns the value that was written.
    ///
    /// `change` receives `None` if the node is absent. The node is then created, with its parents. The write is applied
    /// [exactly once](crate::Transaction::exactly_once). ZooKeeper compares only versions, so it cannot detect a node
    /// that was deleted and recreated between the read and the write, if the new node has reached the same version.
    ///
    /// An update that keeps conflicting queues in a temporary child of the node, and other updates wait for it. That
    /// requires CREATE and DELETE on the node. While that child exists, `children` lists it, and a `delete` of the node
    /// needs `with_children`.
    ///
    /// # Errors
    /// If `change` fails, nothing is written. An [`Error`] is returned unchanged, any other type as [`Error::Aborted`].
    /// [`Error::WriteConflict`] if writers that do not queue, such as Curator's, win every attempt for a session
    /// timeout.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let server = zk_recipes_testkit::Cluster::single().await?;
    /// # let zk = zk_recipes::Framework::builder(server.connect_string()).connect().await?;
    /// let hosts = zk.update("/hosts", |old| Ok([old.unwrap_or_default(), b"host-1\n"].concat())).await?;
    /// assert_eq!(hosts, b"host-1\n");
    /// # Ok(()) }
    /// ```
    #[doc(alias = "DistributedAtomicValue", alias = "SharedValue")]
    pub async fn update<T: AsRef<[u8]>>(
        &self,
        path: impl AsRef<str>,
        change: impl FnMut(Option<&[u8]>) -> Result<T, BoxError>,
    ) -> Result<T> {
        let (value, _) = update::update_node(self, &ZkPath::new(path)?, None, change).await?;
        Ok(value)
    }

    /// As [`update`](Self::update), for a node that holds JSON. An empty node counts as absent.
    ///
    /// # Errors
    /// Also [`Error::Malformed`] if the data cannot be deserialized as `T`. The node is then left unchanged.
    #[cfg(feature = "json")]
    #[doc(alias = "ModeledFramework")]
    pub async fn update_json<T: serde::Serialize + serde::de::DeserializeOwned>(
        &self,
        path: impl AsRef<str>,
        change: impl FnMut(Option<T>) -> Result<T, BoxError>,
    ) -> Result<T> {
        update::update_json(self, &ZkPath::new(path)?, change).await
    }
}
