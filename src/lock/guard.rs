//! `Guard`: the RAII handle of an acquired lock, permit or leadership.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{Either, OptionFuture};
use tracing::Instrument;
use zk_recipes_engine::{QueueConfig, has_preferred_successor};
use zk_recipes_policies::Mode;

use super::cached::LocalPermit;
use super::claim::Claim;
use super::contention::ContentionWatcher;
use super::revocation::wait_until_revoked;
use super::token::FencingToken;
use super::weak_guard::WeakGuard;
use crate::error::{Error, Result};
use crate::ops::{Fence, Transaction};
use crate::path::ZkPath;
use crate::session::LossCause;
use crate::task::run_until_cancelled;
use crate::time::with_timeout;

const RELEASE_TIMEOUT: Duration = Duration::from_secs(5);

/// The validity of a [`Guard`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GuardState {
    /// The lock is held.
    Held,
    /// The connection is down, or the guard's node has not been validated on the new connection yet. The lease is still
    /// live, so the servers have not granted the lock to another contender. The guard is lost unless the reconnect and
    /// the validation complete within the lease.
    Doubtful,
    /// Another contender may hold the lock, now or soon. This state is final.
    Lost,
}

/// An acquired lock, semaphore permit or leadership. Dropping the guard releases it.
///
/// # Loss
/// A disconnect makes the guard [doubtful](GuardState::Doubtful). It is held again once its node is validated on a new
/// connection, if that happens within the lease: about half the session timeout. Otherwise it is lost, before the
/// server can grant the lock to another contender. It is also lost when its session ends, its handle is closed, or its
/// node is deleted. A lost guard's node remains, and blocks other contenders, until the guard is dropped or the session
/// ends.
///
/// A process can pause between a check and a write. Protect writes with [`token`](Self::token) or
/// [`transaction`](Self::transaction).
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let server = zk_recipes_testkit::Cluster::single().await?;
/// # let zk = zk_recipes::Framework::builder(server.connect_string()).connect().await?;
/// # async fn build_report() -> &'static str { "all is well" }
/// let guard = zk.mutex("/locks/report")?.lock().await?;
/// let report = guard.run(build_report()).await?;
/// guard.transaction().create("/report", report).await?;
/// guard.release().await?;
/// # Ok(()) }
/// ```
#[must_use = "dropping a guard releases it at once"]
#[doc(alias = "Lease", alias = "Locker")]
pub struct Guard {
    claim: Arc<Claim>,
    /// Set under a cached lock.
    permit: Option<LocalPermit>,
    mode: Mode,
    can_downgrade: bool,
}

impl Guard {
    pub(super) fn new(claim: Arc<Claim>, permit: Option<LocalPermit>, mode: Mode, can_downgrade: bool) -> Self {
        Self { claim, permit, mode, can_downgrade }
    }

    /// Returns the parent of the guard's node: the path of the lock or election, or a semaphore's `leases` node.
    pub fn path(&self) -> &ZkPath {
        &self.claim.lock_path.path
    }

    /// Returns the path of the guard's contender node.
    pub fn node(&self) -> ZkPath {
        self.claim.get_node_path().path
    }

    /// Returns the fencing token to pass with each write to a fenced resource.
    pub fn token(&self) -> FencingToken {
        self.claim.grant.token.into()
    }

    /// Returns the mode: shared or exclusive.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// Returns the current state. Reads the clock, so the result is correct even immediately after a long process
    /// pause. Does no I/O.
    #[doc(alias = "isAcquiredInThisProcess", alias = "hasLeadership")]
    pub fn state(&self) -> GuardState {
        self.claim.state()
    }

    /// Returns the cause of the loss, or `None` if the guard is not lost. Does no I/O.
    pub fn loss(&self) -> Option<LossCause> {
        self.claim.loss()
    }

    /// Resolves when the guard is lost, or once it has been released.
    pub fn lost(&self) -> impl Future<Output = ()> + Send + 'static + use<> {
        let ended = self.claim.wait_until_ended();
        let dropped = self.permit.as_ref().map(LocalPermit::wait_until_dropped);
        async move {
            tokio::select! {
                () = ended => {}
                Some(()) = OptionFuture::from(dropped) => {}
            }
        }
    }

    /// Resolves when another task or process, of this or another library, waits for this guard. For a read guard, that
    /// is a writer. For a permit, it is any contender that finds no free permit. Also resolves when
    /// [`lost`](Self::lost) does, and if listing the lock path is no longer permitted.
    ///
    /// Lists the lock path on the first poll, and again whenever a contender is added or removed. Guards that do not
    /// call it cause no such requests.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let server = zk_recipes_testkit::Cluster::single().await?;
    /// # let zk = zk_recipes::Framework::builder(server.connect_string()).connect().await?;
    /// # let lock = zk.mutex("/locks/index")?;
    /// # let other = tokio::spawn(async move { loop { drop(lock.lock().await) } });
    /// # async fn compact_forever() { std::future::pending().await }
    /// let guard = zk.mutex("/locks/index")?.lock().await?;
    /// tokio::select! {
    ///     () = guard.contended() => println!("releasing for a waiter"),
    ///     () = compact_forever() => {}
    /// }
    /// # Ok(()) }
    /// ```
    pub fn contended(&self) -> impl Future<Output = ()> + Send + 'static + use<> {
        let remote = ContentionWatcher::new(&self.claim).wait_for_waiter();
        let waiter = match &self.permit {
            Some(permit) => Either::Left(permit.wait_until_contended(remote)),
            None => Either::Right(remote),
        };
        let lost = self.lost();
        async move {
            tokio::select! {
                biased;
                () = lost => {}
                () = waiter => {}
            }
        }
    }

    /// Resolves when a waiter that the policy of `config` prefers is ready to succeed this guard, or when it is lost.
    pub(crate) fn wait_until_outranked(
        &self,
        config: QueueConfig,
    ) -> impl Future<Output = ()> + Send + 'static + use<> {
        let watcher = ContentionWatcher::new(&self.claim);
        let lost = self.lost();
        async move {
            let is_outranked =
                |names: &[&str], held: &str| has_preferred_successor(names.iter().copied(), held, &config);
            tokio::select! {
                biased;
                () = lost => {}
                () = watcher.wait_until(is_outranked), if config.may_yield(Mode::Write) => {}
            }
        }
    }

    /// Resolves when [`Framework::revoke`](crate::Framework::revoke) or Curator's `Revoker` requests that this guard be
    /// released. The guard is still held. Also resolves when [`lost`](Self::lost) does.
    ///
    /// The request replaces the node's data, so others no longer see the holder data. A leader restores its id.
    #[doc(alias = "makeRevocable")]
    pub fn revoked(&self) -> impl Future<Output = ()> + Send + 'static + use<> {
        let request = wait_until_revoked(
            self.claim.get_node_path(),
            self.claim.grant.layout,
            self.claim.entry.shared_state.clone(),
        );
        let lost = self.lost();
        let end_time_slice = self.permit.as_ref().map(LocalPermit::end_time_slice_callback);
        async move {
            tokio::select! {
                biased;
                () = lost => {}
                // Otherwise, every later guard of a cached lock would find the same request.
                () = request => {
                    if let Some(end_time_slice) = end_time_slice {
                        end_time_slice();
                    }
                }
            }
        }
    }

    /// Runs `work`, and cancels it if the guard is lost.
    ///
    /// # Errors
    /// [`Error::Lost`] if the guard was lost before `work` completed.
    pub async fn run<T>(&self, work: impl IntoFuture<Output = T>) -> Result<T> {
        let work = std::pin::pin!(work.into_future().instrument(self.claim.span.clone()));
        let outcome =
            run_until_cancelled(work, || self.state() == GuardState::Lost, self.claim.wait_until_ended()).await;
        self.claim.check_not_lost()?;
        outcome.ok_or_else(|| Error::Lost { path: self.path().clone() })
    }

    /// Returns a transaction that commits only while this guard's node exists, and otherwise fails with
    /// [`Error::Lost`].
    pub fn transaction(&self) -> Transaction<'_> {
        Transaction::new(self.claim.lock_path.scope.clone()).guarded_by(self)
    }

    /// Atomically converts a write guard into a read guard with the same token. Does nothing to a read guard. Curator's
    /// and kazoo's readers keep waiting until the guard is released.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] unless the guard belongs to an [`RwLock`](crate::RwLock). [`Error::Lost`] if it is
    /// lost.
    ///
    /// # Cancel safety
    /// The guard is a read guard from the first poll. If the future is dropped or the retry policy is exhausted, the
    /// downgrade completes in the background.
    pub async fn downgrade(&mut self) -> Result<()> {
        if !self.can_downgrade {
            return Err(Error::invalid(format!("cannot downgrade {}: not a read-write lock", self.path())));
        }
        if std::mem::replace(&mut self.mode, Mode::Read) == Mode::Read {
            return Ok(());
        }
        self.claim.entry.downgrade();
        if let Some(permit) = &self.permit {
            permit.downgrade();
        }
        self.claim.wait_until_downgraded().await
    }

    /// Releases the guard, and waits until its node is deleted (unless other local readers share the node, or a cached
    /// lock retains it).
    ///
    /// # Errors
    /// [`Error::Lost`] if the guard was ever lost. [`Error::ConnectionLoss`] if ZooKeeper is unreachable. The node is
    /// then deleted in the background, as after a drop.
    pub async fn release(self) -> Result<()> {
        self.claim.check_not_lost()?;
        // The other handles of a cached lock's claim are guards of their own.
        if self.permit.is_none() {
            return Box::pin(self.claim.release()).await;
        }
        drop(self.permit);
        match Arc::into_inner(self.claim) {
            Some(claim) => Box::pin(claim.release()).await,
            None => Ok(()),
        }
    }
}

/// For recipes that supervise a guard which their user has. The lock must not be cached.
impl Guard {
    /// Returns another handle to this guard. Releasing one releases all, and dropping the last one does too.
    pub(crate) fn share(&self) -> Self {
        Self { claim: self.claim.clone(), permit: None, ..*self }
    }

    pub(crate) fn create_weak_handle(&self) -> WeakGuard {
        WeakGuard::new(&self.claim)
    }

    /// As [`run`](Self::run), but returns `None` after a loss, and lets `work` continue after a release.
    pub(crate) async fn run_until_loss<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let is_lost = || self.claim.is_lost_while_held();
        let lost = async {
            self.claim.wait_until_ended().await;
            if !is_lost() {
                std::future::pending().await
            }
        };
        run_until_cancelled(work.instrument(self.claim.span.clone()), is_lost, lost).await
    }

    /// Releases the guard even if it is lost. Waits briefly for the deletion of its node, which otherwise continues in
    /// the background.
    pub(crate) async fn release_all_handles(&self) {
        self.claim.entry.leave();
        if self.loss().is_none() {
            with_timeout(RELEASE_TIMEOUT, Box::pin(self.claim.release())).await;
        }
    }
}

impl<'guard> Transaction<'guard> {
    /// Makes the transaction commit only while the node of `guard` exists. Otherwise it fails with [`Error::Lost`].
    pub fn guarded_by(self, guard: &'guard Guard) -> Self {
        self.with_fence(Fence {
            lock: guard.path().clone(),
            node: guard.claim.get_node_path(),
            lost: Box::pin(guard.claim.wait_until_ended()),
        })
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Guard")
            .field("path", self.path())
            .field("mode", &self.mode)
            .field("token", &self.claim.grant.token)
            .field("state", &self.state())
            .finish()
    }
}
