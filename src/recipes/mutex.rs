//! The exclusive lock.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use zk_recipes_engine::Layout;
use zk_recipes_policies::{FairnessPolicy, Mode};

use crate::error::Result;
use crate::lock::{Guard, Participant, RawLock, participants};
use crate::path::ZkPath;

/// A distributed exclusive lock, granted in order of arrival unless it has a [policy](Self::with_policy). It shares a
/// path with Curator's `InterProcessMutex`.
///
/// It is not re-entrant. Sharing, disconnects, expiry and cancel safety are as for [`RwLock`](crate::RwLock).
#[derive(Clone)]
#[doc(alias = "InterProcessMutex")]
pub struct Mutex(pub(crate) RawLock);

impl Mutex {
    /// Sets the `data` that this object's contenders store in their nodes, for other clients to read. The default is
    /// the host name and pid.
    #[must_use]
    pub fn with_holder_data(self, data: impl AsRef<[u8]>) -> Self {
        Self(self.0.with_queue(|queue| queue.data = data.as_ref().into()))
    }

    /// Orders this object's waiters by `policy` instead of by arrival. All processes should use the same policy. If its
    /// name is invalid, every acquire fails with [`InvalidArgument`](crate::Error::InvalidArgument).
    #[must_use]
    pub fn with_policy(self, policy: impl FairnessPolicy) -> Self {
        Self(self.0.with_queue(|queue| queue.set_policy(Arc::new(policy))))
    }

    /// Sets the [priority](crate::Contender::priority) of this object's contenders. It has an effect only under a
    /// policy that uses it, such as [`PriorityFirst`](crate::PriorityFirst).
    #[must_use]
    pub fn with_priority(self, priority: i32) -> Self {
        Self(self.0.with_queue(|queue| queue.priority = priority))
    }

    /// Makes this object's contenders wait as `tenant`, which may be any text. Tenants are served round-robin. See
    /// [`RwLock::with_tenant`](crate::RwLock::with_tenant).
    #[must_use]
    pub fn with_tenant(self, tenant: impl AsRef<str>) -> Self {
        Self(self.0.with_queue(|queue| queue.tenant = Some(tenant.as_ref().into())))
    }

    /// Uses kazoo's node names, to share the path with kazoo's `Lock` instead of with Curator.
    #[must_use]
    pub fn with_kazoo_names(self) -> Self {
        Self(self.0.with_queue(|queue| queue.config.layout = Layout::Kazoo))
    }

    /// Retains the claim for `idle_timeout` after the last guard is dropped, and grants from memory until another
    /// contender requests the lock. See [`RwLock::with_caching`](crate::RwLock::with_caching) for the trade-offs.
    #[must_use]
    pub fn with_caching(self, idle_timeout: Duration) -> Self {
        Self(self.0.with_caching(|config| config.idle_timeout = idle_timeout))
    }

    /// Sets the `time_slice` during which a [cached](Self::with_caching) claim still admits local callers after another
    /// contender starts to wait. The default is 5 ms. Without `with_caching`, the claim is shared in time slices but
    /// not retained while idle.
    #[must_use]
    pub fn with_turn(self, time_slice: Duration) -> Self {
        Self(self.0.with_caching(|config| config.time_slice = time_slice))
    }

    /// Returns the lock path, relative to the namespace.
    pub fn path(&self) -> &ZkPath {
        &self.0.lock_path().path
    }

    /// Returns the lock path on the server, including the chroot and the namespace.
    pub fn server_path(&self) -> &ZkPath {
        &self.0.lock_path().absolute
    }

    /// Waits until the lock is acquired.
    #[doc(alias = "acquire")]
    pub async fn lock(&self) -> Result<Guard> {
        self.0.acquire(Mode::Write).await
    }

    /// Acquires the lock, or returns `None` if that requires waiting for another contender.
    pub async fn try_lock(&self) -> Result<Option<Guard>> {
        self.0.try_acquire(Mode::Write).await
    }

    /// Like [`lock`](Self::lock), but fails with [`Timeout`](crate::Error::Timeout) after `timeout`, including retries.
    /// If `timeout` is zero, behaves as [`try_lock`](Self::try_lock), but returns that error instead of `None`.
    pub async fn lock_timeout(&self, timeout: Duration) -> Result<Guard> {
        self.0.acquire_timeout(Mode::Write, timeout).await
    }

    /// Returns the holder, then the waiters in queue order.
    #[doc(alias = "getParticipantNodes")]
    pub async fn participants(&self) -> Result<Vec<Participant>> {
        participants(self.0.lock_path()).await
    }
}

impl fmt::Debug for Mutex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Mutex").field(&self.0.lock_path().path).finish()
    }
}
