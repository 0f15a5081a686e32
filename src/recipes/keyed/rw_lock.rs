//! One read-write lock per key.

use std::fmt;
use std::time::Duration;

use super::build_multi_lock;
use crate::{Fairness, FairnessPolicy, Guard, MultiGuard, MultiLock, Result, RwLock, ZkPath};

/// An [`RwLock`] for each key. Keys and their paths are as for [`KeyedMutex`](crate::KeyedMutex), and Curator's
/// `InterProcessReadWriteLock` shares a key's lock.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let server = zk_recipes_testkit::Cluster::single().await?;
/// # let zk = zk_recipes::Framework::builder(server.connect_string()).connect().await?;
/// let pages = zk.keyed_rw_lock("/locks/pages", zk_recipes::PhaseFair)?;
/// let readers = (pages.read("docs/index.html").await?, pages.read("docs/index.html").await?);
/// assert!(pages.try_write("docs/index.html").await?.is_none());
/// let writer = pages.write_all(["a.html", "b.html"]).await?;
/// # Ok(()) }
/// ```
pub struct KeyedRwLock<P = Fairness>(pub(crate) RwLock<P>);

impl<P> KeyedRwLock<P> {
    /// Applies [`RwLock::with_holder_data`] to every key.
    #[must_use]
    pub fn with_holder_data(self, data: impl AsRef<[u8]>) -> Self {
        Self(self.0.with_holder_data(data))
    }

    /// Applies [`RwLock::with_priority`] to every key.
    #[must_use]
    pub fn with_priority(self, priority: i32) -> Self {
        Self(self.0.with_priority(priority))
    }

    /// Applies [`RwLock::with_tenant`] to every key.
    #[must_use]
    pub fn with_tenant(self, tenant: impl AsRef<str>) -> Self {
        Self(self.0.with_tenant(tenant))
    }

    /// Applies [`RwLock::with_caching`] to every key. The idle claims are released when the last clone is dropped.
    #[must_use]
    pub fn with_caching(self, idle_timeout: Duration) -> Self {
        Self(self.0.with_caching(idle_timeout))
    }

    /// Applies [`RwLock::with_turn`] to every key.
    #[must_use]
    pub fn with_turn(self, time_slice: Duration) -> Self {
        Self(self.0.with_turn(time_slice))
    }

    /// Returns the parent of the keys' lock paths, relative to the namespace.
    pub fn path(&self) -> &ZkPath {
        self.0.path()
    }

    /// Returns the lock of `key`, as for [`MultiLock`] or [`RwLock::participants`]. Does no I/O.
    pub fn for_key(&self, key: impl AsRef<str>) -> RwLock<P> {
        self.0.for_key(key.as_ref())
    }

    /// Waits until the read lock of `key` is acquired.
    pub async fn read(&self, key: impl AsRef<str>) -> Result<Guard> {
        self.for_key(key).read().await
    }

    /// Calls [`RwLock::try_read`] for `key`.
    pub async fn try_read(&self, key: impl AsRef<str>) -> Result<Option<Guard>> {
        self.for_key(key).try_read().await
    }

    /// Calls [`RwLock::read_timeout`] for `key`.
    pub async fn read_timeout(&self, key: impl AsRef<str>, timeout: Duration) -> Result<Guard> {
        self.for_key(key).read_timeout(timeout).await
    }

    /// Waits until the write lock of `key` is acquired.
    pub async fn write(&self, key: impl AsRef<str>) -> Result<Guard> {
        self.for_key(key).write().await
    }

    /// Calls [`RwLock::try_write`] for `key`.
    pub async fn try_write(&self, key: impl AsRef<str>) -> Result<Option<Guard>> {
        self.for_key(key).try_write().await
    }

    /// Calls [`RwLock::write_timeout`] for `key`.
    pub async fn write_timeout(&self, key: impl AsRef<str>, timeout: Duration) -> Result<Guard> {
        self.for_key(key).write_timeout(timeout).await
    }
}

/// Each of these acquires several keys as [`KeyedMutex::lock_all`](crate::KeyedMutex::lock_all) and its variants do.
impl<P: FairnessPolicy> KeyedRwLock<P> {
    /// Waits until the read locks of all `keys` are acquired.
    pub async fn read_all(&self, keys: impl IntoIterator<Item: AsRef<str>>) -> Result<MultiGuard> {
        self.select_keys(keys, MultiLock::read).lock().await
    }

    /// Acquires the read locks of all `keys` or of none, without waiting for another contender.
    pub async fn try_read_all(&self, keys: impl IntoIterator<Item: AsRef<str>>) -> Result<Option<MultiGuard>> {
        self.select_keys(keys, MultiLock::read).try_lock().await
    }

    /// Like [`read_all`](Self::read_all), with the `timeout` of [`MultiLock::lock_timeout`].
    pub async fn read_all_timeout(
        &self,
        keys: impl IntoIterator<Item: AsRef<str>>,
        timeout: Duration,
    ) -> Result<MultiGuard> {
        self.select_keys(keys, MultiLock::read).lock_timeout(timeout).await
    }

    /// Waits until the write locks of all `keys` are acquired.
    pub async fn write_all(&self, keys: impl IntoIterator<Item: AsRef<str>>) -> Result<MultiGuard> {
        self.select_keys(keys, MultiLock::write).lock().await
    }

    /// Acquires the write locks of all `keys` or of none, without waiting for another contender.
    pub async fn try_write_all(&self, keys: impl IntoIterator<Item: AsRef<str>>) -> Result<Option<MultiGuard>> {
        self.select_keys(keys, MultiLock::write).try_lock().await
    }

    /// Like [`write_all`](Self::write_all), with the `timeout` of [`MultiLock::lock_timeout`].
    pub async fn write_all_timeout(
        &self,
        keys: impl IntoIterator<Item: AsRef<str>>,
        timeout: Duration,
    ) -> Result<MultiGuard> {
        self.select_keys(keys, MultiLock::write).lock_timeout(timeout).await
    }

    fn select_keys(
        &self,
        keys: impl IntoIterator<Item: AsRef<str>>,
        add_lock: fn(MultiLock, &RwLock<P>) -> MultiLock,
    ) -> MultiLock {
        build_multi_lock(keys, |locks, key| add_lock(locks, &self.for_key(key)))
    }
}

impl<P> Clone for KeyedRwLock<P> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<P: FairnessPolicy> fmt::Debug for KeyedRwLock<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyedRwLock").field("path", self.path()).field("policy", &self.0.policy().name()).finish()
    }
}
