//! `MultiLock`: acquires several locks as one.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, join_all, select_all};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};

use crate::task::run_until_cancelled;
use crate::time::sleep;
use crate::{Error, FairnessPolicy, Guard, GuardState, Mutex, Result, RwLock, Transaction, ZkPath};

/// Acquires a lock. If the argument is false, it is a try-acquire.
type AcquireFn = Arc<dyn Fn(bool) -> BoxFuture<'static, Result<Option<Guard>>> + Send + Sync>;

/// Acquires several locks, of any mode, as one guard.
///
/// It acquires them in the order of their server paths, regardless of the order in which they were added, so two
/// `MultiLock`s cannot deadlock. Curator's `InterProcessMultiLock` acquires in list order, so sort that list by path.
/// All locks must be on one ensemble.
///
/// # Disconnects and expiry
/// If a lock is lost while a later one is pending, the acquire restarts. Once acquired, the guard is lost when any of
/// its locks is.
///
/// # Cancel safety
/// Dropping an acquire future releases the locks acquired so far, and leaves no node.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let server = zk_recipes_testkit::Cluster::single().await?;
/// # let zk = zk_recipes::Framework::builder(server.connect_string()).connect().await?;
/// let (from, to) = (zk.mutex("/accounts/7")?, zk.mutex("/accounts/3")?);
/// let both = zk_recipes::MultiLock::new().mutex(&from).mutex(&to).lock().await?;
/// both.transaction().create("/transfer-1", "20 from 7 to 3").await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Default)]
#[must_use]
#[doc(alias = "InterProcessMultiLock")]
pub struct MultiLock(Vec<LockEntry>);

#[derive(Clone)]
struct LockEntry {
    path: ZkPath,
    server_path: ZkPath,
    acquire: AcquireFn,
}

/// The guards of a [`MultiLock`]. Dropping it releases them all.
#[derive(Debug)]
#[must_use = "dropping a guard releases it at once"]
pub struct MultiGuard(Vec<Guard>);

impl MultiLock {
    /// Creates an empty `MultiLock`.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the mutex `lock`.
    pub fn mutex(self, lock: &Mutex) -> Self {
        self.add(lock.path(), lock.server_path(), lock, |lock, should_wait| {
            async move { if should_wait { lock.lock().await.map(Some) } else { lock.try_lock().await } }.boxed()
        })
    }

    /// Adds `lock` in read mode.
    pub fn read<P: FairnessPolicy>(self, lock: &RwLock<P>) -> Self {
        self.add(lock.path(), lock.server_path(), lock, |lock, should_wait| {
            async move { if should_wait { lock.read().await.map(Some) } else { lock.try_read().await } }.boxed()
        })
    }

    /// Adds `lock` in write mode.
    pub fn write<P: FairnessPolicy>(self, lock: &RwLock<P>) -> Self {
        self.add(lock.path(), lock.server_path(), lock, |lock, should_wait| {
            async move { if should_wait { lock.write().await.map(Some) } else { lock.try_write().await } }.boxed()
        })
    }

    /// Waits until all locks are acquired.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] if no lock was added, or if one was added twice and would deadlock with itself.
    pub async fn lock(&self) -> Result<MultiGuard> {
        self.wait_for_all(&mut 0).await
    }

    /// Acquires all locks or none, without waiting for another contender.
    pub async fn try_lock(&self) -> Result<Option<MultiGuard>> {
        self.acquire(false, &mut 0).await
    }

    /// Like [`lock`](Self::lock), but fails after `timeout` with [`Error::Timeout`], which names the pending lock. If
    /// `timeout` is zero, behaves as [`try_lock`](Self::try_lock), but returns that error instead of `None`.
    pub async fn lock_timeout(&self, timeout: Duration) -> Result<MultiGuard> {
        let mut pending_index = 0;
        let guard = match timeout {
            Duration::ZERO => self.acquire(false, &mut pending_index).await?,
            _ => tokio::select! {
                biased;
                guard = self.wait_for_all(&mut pending_index) => Some(guard?),
                _ = sleep(timeout) => None,
            },
        };
        guard.ok_or_else(|| Error::Timeout { path: self.0[pending_index].path.clone() })
    }

    async fn wait_for_all(&self, pending_index: &mut usize) -> Result<MultiGuard> {
        loop {
            if let Some(guard) = self.acquire(true, pending_index).await? {
                return Ok(guard);
            }
        }
    }

    fn add<L: Clone + Send + Sync + 'static>(
        mut self,
        path: &ZkPath,
        server_path: &ZkPath,
        lock: &L,
        acquire: fn(L, bool) -> BoxFuture<'static, Result<Option<Guard>>>,
    ) -> Self {
        let lock = lock.clone();
        let acquire = Arc::new(move |should_wait| acquire(lock.clone(), should_wait));
        self.0.push(LockEntry { path: path.clone(), server_path: server_path.clone(), acquire });
        self
    }

    /// Returns `None` if a try-acquire failed or an acquired lock was lost. Sets `pending_index` to the index of the
    /// lock that is being acquired.
    async fn acquire(&self, should_wait: bool, pending_index: &mut usize) -> Result<Option<MultiGuard>> {
        let mut order: Vec<_> = self.0.iter().enumerate().collect();
        order.sort_by_key(|(_, entry)| entry.server_path.as_str());
        let duplicate = order.array_windows().find(|[(_, a), (_, b)]| a.server_path == b.server_path);
        if let Some([(_, LockEntry { path, .. }), _]) = duplicate {
            return Err(Error::InvalidArgument(format!("the lock {path} was added to the MultiLock twice")));
        }
        if order.is_empty() {
            return Err(Error::InvalidArgument("a MultiLock must have at least 1 lock, got 0".into()));
        }
        let mut guards = Vec::new();
        let mut losses = FuturesUnordered::new();
        for (index, LockEntry { acquire, .. }) in order {
            *pending_index = index;
            let guard = tokio::select! {
                Some(()) = losses.next() => None,
                guard = acquire(should_wait) => guard?,
            };
            let Some(guard) = guard else { return Ok(None) };
            losses.push(guard.lost());
            guards.push((index, guard));
        }
        guards.sort_by_key(|(index, _)| *index);
        let guard = MultiGuard(guards.into_iter().map(|(_, guard)| guard).collect());
        Ok((guard.state() != GuardState::Lost).then_some(guard))
    }
}

impl MultiGuard {
    /// Returns the individual guards, with their tokens, in the order in which the locks were added.
    pub fn guards(&self) -> &[Guard] {
        &self.0
    }

    /// Returns the worst state of the guards: `Lost`, then `Doubtful`, then `Held`.
    pub fn state(&self) -> GuardState {
        let has_state = |state: &GuardState| self.0.iter().any(|guard| guard.state() == *state);
        [GuardState::Lost, GuardState::Doubtful].into_iter().find(has_state).unwrap_or(GuardState::Held)
    }

    /// Resolves when any of the guards is lost, or once it has been released.
    pub fn lost(&self) -> impl Future<Output = ()> + Send + 'static + use<> {
        select_all(self.0.iter().map(|guard| guard.lost().boxed())).map(drop)
    }

    /// Resolves when any of the guards is [contended](Guard::contended).
    pub fn contended(&self) -> impl Future<Output = ()> + Send + 'static + use<> {
        select_all(self.0.iter().map(|guard| guard.contended().boxed())).map(drop)
    }

    /// Runs `work` as [`Guard::run`] does, and cancels it if any of the guards is lost.
    pub async fn run<T>(&self, work: impl IntoFuture<Output = T>) -> Result<T> {
        let find_lost_guard = || self.0.iter().find(|guard| guard.state() == GuardState::Lost);
        let work = std::pin::pin!(work.into_future());
        let outcome = run_until_cancelled(work, || find_lost_guard().is_some(), self.lost()).await;
        let outcome = outcome.filter(|_| find_lost_guard().is_none());
        outcome.ok_or_else(|| Error::Lost { path: find_lost_guard().unwrap_or(&self.0[0]).path().clone() })
    }

    /// Returns a transaction that commits only while every guard is held. Its paths are in the namespace of the first
    /// lock added.
    pub fn transaction(&self) -> Transaction<'_> {
        self.0[1..].iter().fold(self.0[0].transaction(), Transaction::guarded_by)
    }

    /// Releases every guard as [`Guard::release`] does, and returns the first error.
    pub async fn release(self) -> Result<()> {
        let results = join_all(self.0.into_iter().map(Guard::release)).await;
        results.into_iter().collect()
    }
}

impl fmt::Debug for MultiLock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.iter().map(|entry| &entry.server_path)).finish()
    }
}
