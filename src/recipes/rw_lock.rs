//! The read-write lock.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use zk_recipes_engine::Layout;
use zk_recipes_policies::{Fairness, FairnessPolicy, Mode};

use crate::error::Result;
use crate::lock::{Guard, LockRegistry, Participant, RawLock, Recipe, participants};
use crate::path::ZkPath;
use crate::session::ResolvedPath;

/// A distributed read-write lock, with the fairness policy `P`.
///
/// Under every policy, a writer holds the lock exclusively. It can share a path with
/// Curator's `InterProcessReadWriteLock`. Clones, and other lock objects for the same path, are the same
/// lock. Any number of tasks may use them concurrently.
///
/// It is not re-entrant and has no upgrade: guards move between tasks, so there is no owner to identify, and two
/// readers that both upgraded would deadlock. A holder that acquires again is queued like any other contender, and may
/// deadlock with itself.
///
/// # Disconnects and expiry
/// A waiter keeps its queue position during a disconnect, and is queued again after a session expiry. It fails with
/// [`ConnectionLoss`](crate::Error::ConnectionLoss) if a single outage exhausts the retry policy. For holders, see
/// [`Guard`].
///
/// # Cancel safety
/// Dropping an acquire future at any point removes the contender from the queue, and leaves no node.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let server = zk_recipes_testkit::Cluster::single().await?;
/// # let zk = zk_recipes::Framework::builder(server.connect_string()).connect().await?;
/// let lock = zk.rw_lock("/locks/report", zk_recipes::PhaseFair)?;
/// let readers = (lock.read().await?, lock.read().await?);
/// assert!(lock.try_write().await?.is_none());
/// drop(readers);
/// let writer = lock.write().await?;
/// # Ok(()) }
/// ```
#[doc(alias = "InterProcessReadWriteLock")]
pub struct RwLock<P = Fairness> {
    lock: RawLock,
    policy: Arc<P>,
}

impl<P: FairnessPolicy> RwLock<P> {
    pub(crate) fn new(locks: &Arc<LockRegistry>, lock_path: ResolvedPath, policy: P) -> Result<Self> {
        let policy = Arc::new(policy);
        let lock = RawLock::new(locks, lock_path, Recipe::RwLock, Layout::ReadWrite);
        let lock = lock.with_queue(|queue| queue.set_policy(policy.clone()));
        lock.queue().validate_policy_name()?;
        Ok(Self { lock, policy })
    }
}

impl<P> RwLock<P> {
    /// Sets the `data` that this object's contenders store in their nodes, for other clients to read. The default is
    /// the host name and pid.
    #[must_use]
    pub fn with_holder_data(self, data: impl AsRef<[u8]>) -> Self {
        Self { lock: self.lock.with_queue(|queue| queue.data = data.as_ref().into()), ..self }
    }

    /// Sets the [priority](crate::Contender::priority) of this object's contenders. It has an effect only under a
    /// policy that uses it, such as [`PriorityFirst`](crate::PriorityFirst).
    #[must_use]
    pub fn with_priority(self, priority: i32) -> Self {
        Self { lock: self.lock.with_queue(|queue| queue.priority = priority), ..self }
    }

    /// Makes this object's contenders wait as `tenant`, which may be any text. Tenants are served round-robin across
    /// all processes, however many waiters one of them has.
    ///
    /// A tenant's waiters first queue for a lock of their own, at `<path>/tenants/<tenant>`. Only its first writer, or
    /// its first group of readers, queues for this lock and appears in [`participants`](Self::participants). The policy
    /// applies to both queues. A contender without a tenant counts as a tenant of its own.
    ///
    /// A try-acquire does not queue for the tenant's lock. A tenant's first waiter moves to the end of both queues
    /// after an outage longer than the lease.
    #[must_use]
    pub fn with_tenant(self, tenant: impl AsRef<str>) -> Self {
        Self { lock: self.lock.with_queue(|queue| queue.tenant = Some(tenant.as_ref().into())), ..self }
    }

    /// Uses kazoo's node names, to share the path with kazoo's `ReadLock` and `WriteLock` instead of with Curator.
    #[must_use]
    pub fn with_kazoo_names(self) -> Self {
        Self { lock: self.lock.with_queue(|queue| queue.config.layout = Layout::Kazoo), ..self }
    }

    /// Retains the claim for `idle_timeout` after the last guard is dropped, and grants from memory until another
    /// contender requests the lock. It then admits local callers for at most one more [time slice](Self::with_turn).
    ///
    /// Clones share the claim, as do this handle's other lock objects with the same path and settings. The claim is
    /// released when the last of them is dropped, so keep one alive. Other processes need no change, and may use
    /// Curator.
    ///
    /// # Trade-offs
    /// - Processes alternate in time slices. The policy orders the claims, and each process's own callers.
    /// - Guards under one claim share its fencing token, and releasing does not remove its node.
    /// - Another process's try-acquire fails while the claim exists, although it triggers the claim's release.
    /// - A process that crashes while idle blocks the lock for a session timeout.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let server = zk_recipes_testkit::Cluster::single().await?;
    /// # let zk = zk_recipes::Framework::builder(server.connect_string()).connect().await?;
    /// let lock = zk.rw_lock("/locks/routes", zk_recipes::StrictFifo)?.with_caching(std::time::Duration::from_secs(5));
    /// for _ in 0..100_000 {
    ///     let _guard = lock.read().await?; // only the first acquire sends a request
    /// }
    /// # Ok(()) }
    /// ```
    #[must_use]
    pub fn with_caching(self, idle_timeout: Duration) -> Self {
        Self { lock: self.lock.with_caching(|config| config.idle_timeout = idle_timeout), ..self }
    }

    /// Sets the `time_slice` during which a [cached](Self::with_caching) claim still admits local callers after another
    /// contender starts to wait. The default is 5 ms. Without `with_caching`, the claim is shared in time slices but
    /// not retained while idle.
    #[must_use]
    pub fn with_turn(self, time_slice: Duration) -> Self {
        Self { lock: self.lock.with_caching(|config| config.time_slice = time_slice), ..self }
    }

    /// Returns the lock path, relative to the namespace.
    pub fn path(&self) -> &ZkPath {
        &self.lock.lock_path().path
    }

    /// Returns the lock path on the server, including the chroot and the namespace.
    pub fn server_path(&self) -> &ZkPath {
        &self.lock.lock_path().absolute
    }

    pub(crate) fn for_key(&self, key: &str) -> Self {
        Self { lock: self.lock.for_key(key), policy: self.policy.clone() }
    }

    /// Returns the fairness policy.
    pub fn policy(&self) -> &P {
        &self.policy
    }

    /// Waits until the read lock is acquired.
    #[doc(alias = "readLock")]
    pub async fn read(&self) -> Result<Guard> {
        self.lock.acquire(Mode::Read).await
    }

    /// Waits until the write lock is acquired.
    #[doc(alias = "writeLock")]
    pub async fn write(&self) -> Result<Guard> {
        self.lock.acquire(Mode::Write).await
    }

    /// Acquires the read lock, or returns `None` if that requires waiting for another contender.
    pub async fn try_read(&self) -> Result<Option<Guard>> {
        self.lock.try_acquire(Mode::Read).await
    }

    /// Acquires the write lock, or returns `None` if that requires waiting for another contender.
    pub async fn try_write(&self) -> Result<Option<Guard>> {
        self.lock.try_acquire(Mode::Write).await
    }

    /// Like [`read`](Self::read), but fails with [`Timeout`](crate::Error::Timeout) after `timeout`, including retries.
    /// If `timeout` is zero, behaves as [`try_read`](Self::try_read), but returns that error instead of `None`.
    pub async fn read_timeout(&self, timeout: Duration) -> Result<Guard> {
        self.lock.acquire_timeout(Mode::Read, timeout).await
    }

    /// Like [`write`](Self::write), but fails with [`Timeout`](crate::Error::Timeout) after `timeout`, including
    /// retries. If `timeout` is zero, behaves as [`try_write`](Self::try_write), but returns that error instead of
    /// `None`.
    pub async fn write_timeout(&self, timeout: Duration) -> Result<Guard> {
        self.lock.acquire_timeout(Mode::Write, timeout).await
    }

    /// Returns the holders and waiters: the claims in queue order, then the parked contenders in arrival order.
    #[doc(alias = "getParticipantNodes")]
    pub async fn participants(&self) -> Result<Vec<Participant>> {
        participants(self.lock.lock_path()).await
    }
}

impl<P> Clone for RwLock<P> {
    fn clone(&self) -> Self {
        Self { lock: self.lock.clone(), policy: self.policy.clone() }
    }
}

impl<P: FairnessPolicy> fmt::Debug for RwLock<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RwLock")
            .field("path", &self.lock.lock_path().path)
            .field("policy", &self.policy.name())
            .finish()
    }
}
