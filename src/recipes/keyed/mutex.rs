//! One exclusive lock per key.

use std::fmt;
use std::time::Duration;

use super::build_multi_lock;
use crate::{FairnessPolicy, Guard, MultiGuard, MultiLock, Mutex, Result, ZkPath};

/// A [`Mutex`] for each key, such as an order, a user or a file. Any text is a key, and distinct keys never conflict.
///
/// The lock of a key is at `<root>/<key>`, so Curator's `InterProcessMutex` on that path shares it. A key that is no
/// plain path segment is [escaped](crate::escape_key). A key that is not in use has no znode, and costs no memory.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let server = zk_recipes_testkit::Cluster::single().await?;
/// # let zk = zk_recipes::Framework::builder(server.connect_string()).connect().await?;
/// let orders = zk.keyed_mutex("/locks/orders")?;
/// let guard = orders.lock("EU/1042").await?;
/// assert!(orders.try_lock("EU/1042").await?.is_none());
/// let others = orders.lock_all(["US/7", "EU/9"]).await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct KeyedMutex(pub(crate) Mutex);

impl KeyedMutex {
    /// Applies [`Mutex::with_holder_data`] to every key.
    #[must_use]
    pub fn with_holder_data(self, data: impl AsRef<[u8]>) -> Self {
        Self(self.0.with_holder_data(data))
    }

    /// Applies [`Mutex::with_policy`] to every key.
    #[must_use]
    pub fn with_policy(self, policy: impl FairnessPolicy) -> Self {
        Self(self.0.with_policy(policy))
    }

    /// Applies [`Mutex::with_priority`] to every key.
    #[must_use]
    pub fn with_priority(self, priority: i32) -> Self {
        Self(self.0.with_priority(priority))
    }

    /// Applies [`Mutex::with_tenant`] to every key.
    #[must_use]
    pub fn with_tenant(self, tenant: impl AsRef<str>) -> Self {
        Self(self.0.with_tenant(tenant))
    }

    /// Applies [`Mutex::with_caching`] to every key. The idle claims are released when the last clone is dropped.
    #[must_use]
    pub fn with_caching(self, idle_timeout: Duration) -> Self {
        Self(self.0.with_caching(idle_timeout))
    }

    /// Applies [`Mutex::with_turn`] to every key.
    #[must_use]
    pub fn with_turn(self, time_slice: Duration) -> Self {
        Self(self.0.with_turn(time_slice))
    }

    /// Returns the parent of the keys' lock paths, relative to the namespace.
    pub fn path(&self) -> &ZkPath {
        self.0.path()
    }

    /// Returns the lock of `key`, as for [`MultiLock`] or [`Mutex::participants`]. Does no I/O.
    pub fn for_key(&self, key: impl AsRef<str>) -> Mutex {
        Mutex(self.0.0.for_key(key.as_ref()))
    }

    /// Waits until the lock of `key` is acquired.
    pub async fn lock(&self, key: impl AsRef<str>) -> Result<Guard> {
        self.for_key(key).lock().await
    }

    /// Calls [`Mutex::try_lock`] for `key`.
    pub async fn try_lock(&self, key: impl AsRef<str>) -> Result<Option<Guard>> {
        self.for_key(key).try_lock().await
    }

    /// Calls [`Mutex::lock_timeout`] for `key`.
    pub async fn lock_timeout(&self, key: impl AsRef<str>, timeout: Duration) -> Result<Guard> {
        self.for_key(key).lock_timeout(timeout).await
    }

    /// Waits until the locks of all `keys` are acquired, as a [`MultiLock`] does. Two such calls cannot deadlock,
    /// whatever the order of their keys. A repeated key is locked once.
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::Error::InvalidArgument) if `keys` is empty.
    pub async fn lock_all(&self, keys: impl IntoIterator<Item: AsRef<str>>) -> Result<MultiGuard> {
        self.select_keys(keys).lock().await
    }

    /// Acquires the locks of all `keys` or of none, without waiting for another contender.
    pub async fn try_lock_all(&self, keys: impl IntoIterator<Item: AsRef<str>>) -> Result<Option<MultiGuard>> {
        self.select_keys(keys).try_lock().await
    }

    /// Like [`lock_all`](Self::lock_all), with the `timeout` of [`MultiLock::lock_timeout`].
    pub async fn lock_all_timeout(
        &self,
        keys: impl IntoIterator<Item: AsRef<str>>,
        timeout: Duration,
    ) -> Result<MultiGuard> {
        self.select_keys(keys).lock_timeout(timeout).await
    }

    fn select_keys(&self, keys: impl IntoIterator<Item: AsRef<str>>) -> MultiLock {
        build_multi_lock(keys, |locks, key| locks.mutex(&self.for_key(key)))
    }
}

impl fmt::Debug for KeyedMutex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("KeyedMutex").field(self.path()).finish()
    }
}
