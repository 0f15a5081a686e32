//! The counting semaphore.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use zk_recipes_engine::Layout;
use zk_recipes_policies::{FairnessPolicy, Mode};

use crate::error::{Error, Result};
use crate::lock::{Guard, LEASES, LockRegistry, Participant, RawLock, Recipe, acquire_or_time_out, participants};
use crate::path::ZkPath;
use crate::session::ResolvedPath;

/// A distributed semaphore with a fixed number of permits, granted in arrival order unless it has a
/// [policy](Self::with_policy). It can share a path with Curator's `InterProcessSemaphoreV2`.
///
/// The permit count is not stored, so all users of a path must pass the same value. A permit is a [`Guard`]. Its token
/// is unique, but cannot fence off the holders of other permits.
///
/// # Disconnects, expiry and cancel safety
/// As for [`RwLock`](crate::RwLock), except that the first waiter moves to the end of the queue after an outage longer
/// than the lease.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let server = zk_recipes_testkit::Cluster::single().await?;
/// # let zk = zk_recipes::Framework::builder(server.connect_string()).connect().await?;
/// let uploads = zk.semaphore("/uploads", 2)?;
/// let permits = (uploads.acquire().await?, uploads.acquire().await?);
/// assert!(uploads.try_acquire().await?.is_none());
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[doc(alias = "InterProcessSemaphoreV2", alias = "InterProcessSemaphoreMutex", alias = "InterProcessSemaphore")]
pub struct Semaphore {
    path: ZkPath,
    /// Admits one waiter at a time to `leases`. A Curator client there also counts later leases, and would wait for
    /// them.
    turnstile: RawLock,
    leases: RawLock,
    permits: usize,
}

impl Semaphore {
    pub(crate) fn new(locks: &Arc<LockRegistry>, lock_path: ResolvedPath, permits: usize) -> Result<Self> {
        if permits == 0 {
            return Err(Error::invalid(format!("`permits` of semaphore {} must be at least 1, got 0", lock_path.path)));
        }
        Ok(Self {
            turnstile: RawLock::new(locks, lock_path.child("locks"), Recipe::Semaphore, Layout::Mutex)
                .with_queue(|queue| queue.is_gate = true),
            leases: RawLock::new(locks, lock_path.child(LEASES), Recipe::Semaphore, Layout::Leases(permits)),
            path: lock_path.path,
            permits,
        })
    }

    /// Sets the `data` that this object's permits store in their nodes, for other clients to read. The default is the
    /// host name and pid.
    #[must_use]
    pub fn with_holder_data(self, data: impl AsRef<[u8]>) -> Self {
        Self { leases: self.leases.with_queue(|queue| queue.data = data.as_ref().into()), ..self }
    }

    /// Orders this object's waiters by `policy` instead of by arrival. All processes should use the same policy. If its
    /// name is invalid, every acquire that waits fails with [`Error::InvalidArgument`].
    #[must_use]
    pub fn with_policy(self, policy: impl FairnessPolicy) -> Self {
        Self { turnstile: self.turnstile.with_queue(|queue| queue.set_policy(Arc::new(policy))), ..self }
    }

    /// Sets the [priority](crate::Contender::priority) of this object's waiters. It has an effect only under a policy
    /// that uses it, such as [`PriorityFirst`](crate::PriorityFirst).
    #[must_use]
    pub fn with_priority(self, priority: i32) -> Self {
        Self { turnstile: self.turnstile.with_queue(|queue| queue.priority = priority), ..self }
    }

    /// Makes this object's contenders wait as `tenant`, which may be any text. Tenants are served round-robin. See
    /// [`RwLock::with_tenant`](crate::RwLock::with_tenant).
    #[must_use]
    pub fn with_tenant(self, tenant: impl AsRef<str>) -> Self {
        Self { turnstile: self.turnstile.with_queue(|queue| queue.tenant = Some(tenant.as_ref().into())), ..self }
    }

    /// Returns the leases in order of creation. The first `permits` of them are held, or about to be.
    ///
    /// Only the first waiter has leases. The others wait for the mutex at `<path>/locks`.
    #[doc(alias = "getParticipantNodes")]
    pub async fn participants(&self) -> Result<Vec<Participant>> {
        let mut leases = participants(self.leases.lock_path()).await?;
        for (index, lease) in leases.iter_mut().enumerate() {
            lease.holds = index < self.permits;
        }
        Ok(leases)
    }

    /// Waits until a permit is acquired.
    pub async fn acquire(&self) -> Result<Guard> {
        Ok(self.acquire_many(1).await?.remove(0))
    }

    /// Acquires a permit, or returns `None` if all are held or being acquired. It may bypass waiters other than the
    /// first.
    pub async fn try_acquire(&self) -> Result<Option<Guard>> {
        self.leases.try_acquire(Mode::Write).await
    }

    /// Like [`acquire`](Self::acquire), but fails with [`Error::Timeout`] after `timeout`, including retries. If
    /// `timeout` is zero, behaves as [`try_acquire`](Self::try_acquire), but returns that error instead of `None`.
    pub async fn acquire_timeout(&self, timeout: Duration) -> Result<Guard> {
        acquire_or_time_out(&self.path, timeout, self.acquire(), self.try_acquire()).await
    }

    /// Waits for `count` permits, and returns one guard per permit. Later waiters stay queued behind this call, so two
    /// such calls cannot deadlock with part of their permits each. Curator acquires multiple permits one at a time, so
    /// it can deadlock.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] if `count` exceeds the semaphore's permit count.
    pub async fn acquire_many(&self, count: usize) -> Result<Vec<Guard>> {
        self.check_count(count)?;
        if count == 0 {
            return Ok(Vec::new());
        }
        self.leases.acquire_through(&self.turnstile, count, self.permits).await
    }

    /// Acquires `count` permits or none, under the conditions of [`try_acquire`](Self::try_acquire).
    pub async fn try_acquire_many(&self, count: usize) -> Result<Option<Vec<Guard>>> {
        self.check_count(count)?;
        let guards = try_join_all((0..count).map(|_| self.try_acquire())).await?;
        Ok(guards.into_iter().collect())
    }

    /// Like [`acquire_many`](Self::acquire_many), with `timeout` as in [`acquire_timeout`](Self::acquire_timeout).
    pub async fn acquire_many_timeout(&self, count: usize, timeout: Duration) -> Result<Vec<Guard>> {
        acquire_or_time_out(&self.path, timeout, self.acquire_many(count), self.try_acquire_many(count)).await
    }

    fn check_count(&self, count: usize) -> Result<()> {
        let Self { path, permits, .. } = self;
        if count > *permits {
            let reason = format!("`count` must not exceed the {permits} permits of semaphore {path}, got {count}");
            return Err(Error::invalid(reason));
        }
        Ok(())
    }
}

impl fmt::Debug for Semaphore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Semaphore").field(&self.path).finish()
    }
}
