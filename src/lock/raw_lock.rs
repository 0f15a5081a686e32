//! `RawLock`: the acquire path of every queue-based recipe, either directly on the queue or through a cached lock.

use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use zk_recipes_engine::{CacheConfig, Layout};
use zk_recipes_policies::Mode;

use super::acquire::{LockQueue, Recipe, host_and_pid};
use super::cache_registry::{Cache, CacheRegistry};
use super::cached::CachedLock;
use super::claim::Claim;
use super::gate::Gate;
use super::guard::Guard;
use super::registry::CallerRegistry;
use super::tenant::acquire_as_tenant;
use crate::client::OptionalOperation;
use crate::error::{Error, Result};
use crate::path::{ZkPath, escape_key};
use crate::session::CallError::{Failed, Fatal};
use crate::session::{RequestKind, ResolvedPath};

const DEFAULT_CACHE_CONFIG: CacheConfig =
    CacheConfig { idle_timeout: Duration::ZERO, time_slice: Duration::from_millis(5) };

/// The state that the lock objects of one handle share.
#[derive(Default)]
pub(crate) struct LockRegistry {
    callers: Arc<CallerRegistry>,
    caches: CacheRegistry,
}

#[derive(Clone)]
pub(crate) struct RawLock {
    queue: LockQueue,
    cache: Option<CacheHandle>,
    locks: Arc<LockRegistry>,
}

#[derive(Clone)]
struct CacheHandle {
    /// The lock of `owner`, or of one of its keys.
    lock: Arc<CachedLock>,
    owner: Arc<Cache>,
}

impl RawLock {
    /// Creates a lock with the policy `StrictFifo`.
    pub fn new(locks: &Arc<LockRegistry>, lock_path: ResolvedPath, recipe: Recipe, layout: Layout) -> Self {
        Self { queue: LockQueue::new(&locks.callers, lock_path, recipe, layout), cache: None, locks: locks.clone() }
    }

    pub fn queue(&self) -> &LockQueue {
        &self.queue
    }

    pub fn lock_path(&self) -> &ResolvedPath {
        &self.queue.lock_path
    }

    pub fn with_queue(mut self, change: impl FnOnce(&mut LockQueue)) -> Self {
        change(&mut self.queue);
        if self.cache.is_some() { self.with_caching(|_| {}) } else { self }
    }

    pub fn with_caching(self, change: impl FnOnce(&mut CacheConfig)) -> Self {
        let mut cache_config = self.cache.as_ref().map_or(DEFAULT_CACHE_CONFIG, |cache| cache.owner.config);
        change(&mut cache_config);
        let owner = self.locks.caches.get_or_create(&self.queue, cache_config);
        Self { cache: Some(CacheHandle { lock: owner.lock.clone(), owner }), ..self }
    }

    /// Returns a lock with the same settings, at the child path for `key`.
    pub fn for_key(&self, key: &str) -> Self {
        let queue = self.queue.with_lock_path(self.lock_path().child(&escape_key(key)));
        let get_key_cache =
            |cache: &CacheHandle| CacheHandle { lock: cache.owner.get_key_lock(&queue), owner: cache.owner.clone() };
        Self { cache: self.cache.as_ref().map(get_key_cache), queue, locks: self.locks.clone() }
    }

    pub async fn acquire(&self, mode: Mode) -> Result<Guard> {
        let (claim, permit) = match &self.cache {
            Some(cache) => {
                let (claim, permit) = cache.lock.acquire(&self.queue, mode).await?;
                (claim, Some(permit))
            }
            None => (Arc::new(Box::pin(self.queue.acquire_claim(mode)).await?), None),
        };
        Ok(Guard::new(claim, permit, mode, self.queue.recipe == Recipe::RwLock))
    }

    pub async fn try_acquire(&self, mode: Mode) -> Result<Option<Guard>> {
        let granted = match &self.cache {
            Some(cache) => cache.lock.try_acquire(&self.queue, mode).await?,
            None => Box::pin(self.queue.try_acquire_claim(mode)).await?.map(|claim| (Arc::new(claim), None)),
        };
        Ok(granted.map(|(claim, permit)| Guard::new(claim, permit, mode, self.queue.recipe == Recipe::RwLock)))
    }

    /// Acquires `count` of a semaphore's `permits` while holding `turnstile`, which admits one waiter at a time to this
    /// queue.
    pub async fn acquire_through(&self, turnstile: &Self, count: usize, permits: usize) -> Result<Vec<Guard>> {
        let mut turnstile = turnstile.queue.clone();
        if count > 1 {
            // Lets an observer distinguish the leases that wait from those that hold.
            turnstile.data = format!("{} permits {count}", host_and_pid()).into_bytes().into();
        }
        let acquire = || self.acquire_leases(&turnstile, count, permits);
        let is_any_lost = |claims: &Vec<Claim>| claims.iter().any(|claim| claim.loss().is_some());
        let claims = acquire_as_tenant(&turnstile, Mode::Write, acquire, is_any_lost).await?;
        Ok(claims.into_iter().map(|claim| Guard::new(claim.into(), None, Mode::Write, false)).collect())
    }

    async fn acquire_leases(&self, turnstile: &LockQueue, count: usize, permits: usize) -> Result<Vec<Claim>> {
        let mut gate = Gate::new(turnstile.clone(), Mode::Write);
        loop {
            let turnstile_claim = gate.acquire_claim().await?;
            let can_replace = turnstile_claim.grant.is_contended
                && !turnstile_claim.lock_path.session().is_unsupported(OptionalOperation::MultiWithCreate2);
            let claims = if count == 1 && can_replace && self.has_fewer_nodes_than(permits).await? {
                self.queue.replace_claim(&turnstile_claim).await?.map(|claim| vec![claim])
            } else {
                let acquire_leases = try_join_all((0..count).map(|_| self.queue.acquire_claim(Mode::Write)));
                gate.run_while_holding(turnstile_claim, acquire_leases).await?
            };
            if let Some(claims) = claims
                && claims.iter().all(|claim| claim.loss().is_none())
            {
                return Ok(claims);
            }
        }
    }

    async fn has_fewer_nodes_than(&self, node_count: usize) -> Result<bool> {
        let mut call = self.lock_path().call();
        let path = self.lock_path().absolute.as_str();
        match call.request(RequestKind::Repeatable, |connection| connection.lock_requests.check_stat(path)).await {
            Ok(stat) => Ok(stat.is_some_and(|stat| (stat.num_children as usize) < node_count)),
            Err(Failed(_)) => Ok(false),
            Err(Fatal(error)) => Err(error),
        }
    }

    pub async fn acquire_timeout(&self, mode: Mode, timeout: Duration) -> Result<Guard> {
        acquire_or_time_out(&self.lock_path().path, timeout, self.acquire(mode), self.try_acquire(mode)).await
    }
}

/// Awaits `acquire` for at most `timeout`. If `timeout` is zero, awaits `try_acquire` instead, because `acquire` could
/// never succeed.
pub(crate) async fn acquire_or_time_out<T>(
    path: &ZkPath,
    timeout: Duration,
    acquire: impl Future<Output = Result<T>>,
    try_acquire: impl Future<Output = Result<Option<T>>>,
) -> Result<T> {
    let guard = if timeout.is_zero() {
        try_acquire.await?
    } else {
        crate::time::with_timeout(timeout, acquire).await.transpose()?
    };
    guard.ok_or_else(|| Error::Timeout { path: path.clone() })
}
