//! A cached lock: executes the actions of the engine's [`CacheScheduler`].

use std::collections::HashMap;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::{Arc, OnceLock};

use futures::FutureExt;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot, watch};
use tokio_util::task::AbortOnDropHandle;
use zk_recipes_engine::{CacheAction, CacheConfig, CacheScheduler, CallerId};
use zk_recipes_policies::Mode;

use super::GuardState;
use super::acquire::LockQueue;
use super::claim::Claim;
use super::contention::ContentionWatcher;
use super::eviction::Evictable;
use super::failures::convert_failure;
use crate::error::{Error, Result};
use crate::time::{Instant, RuntimeTimer};

type CachedGrant = (Arc<Claim>, LocalPermit);

pub(super) struct CachedLock {
    queue: LockQueue,
    epoch: Instant,
    state: Mutex<State>,
    /// Notified when a local caller starts to wait.
    waiter_added: Notify,
    /// Notified when a time slice starts, so that the claim task recomputes its timeout.
    time_slice_started: Notify,
    _registration: Box<dyn Send + Sync>,
}

struct State {
    scheduler: CacheScheduler,
    waiters: HashMap<CallerId, oneshot::Sender<Result<Arc<Claim>>>>,
    /// The current claim, once it is granted.
    claim: Option<Arc<Claim>>,
    /// Set while `claim` is.
    evictable: Option<Evictable>,
    /// The claim task, which acquires and monitors the current claim.
    task: Option<AbortOnDropHandle<()>>,
    /// The number of released claims. It identifies a stale claim task, because an abort is asynchronous.
    generation: u64,
}

/// A caller's registration with a cached lock. Dropping it removes the caller.
pub(super) struct LocalPermit {
    lock: Arc<CachedLock>,
    caller: CallerId,
    /// Closed on drop. Created lazily by `wait_until_dropped`.
    drop_signal: OnceLock<watch::Sender<()>>,
}

/// Methods for callers.
impl CachedLock {
    /// `registration` is dropped with the lock.
    pub fn new(queue: LockQueue, cache_config: CacheConfig, registration: impl Send + Sync + 'static) -> Arc<Self> {
        let scheduler = CacheScheduler::new(queue.config.clone(), queue.priority, cache_config);
        let state = Mutex::new(State {
            scheduler,
            waiters: HashMap::new(),
            claim: None,
            evictable: None,
            task: None,
            generation: 0,
        });
        Arc::new(Self {
            queue,
            epoch: Instant::now(),
            state,
            waiter_added: Notify::new(),
            time_slice_started: Notify::new(),
            _registration: Box::new(registration),
        })
    }

    /// `queue` is the caller's, whose retry policy may differ from that of the lock's own queue.
    pub async fn acquire(self: &Arc<Self>, queue: &LockQueue, mode: Mode) -> Result<CachedGrant> {
        // A grant from memory never waits, so a loop of them would starve the session's own task.
        tokio::task::consume_budget().await;
        loop {
            let (permit, receiver) = {
                let mut state = self.state.lock();
                let (caller, claim) = self.register_caller(&mut state, mode);
                if let Some(claim) = claim {
                    return Ok((claim?, self.create_permit(caller)));
                }
                let (sender, receiver) = oneshot::channel();
                state.waiters.insert(caller, sender);
                (self.create_permit(caller), receiver)
            };
            self.waiter_added.notify_waiters();
            // Boxed, to keep the future of a grant from memory small.
            let response = Box::pin(queue.lock_path.run_unless_unreachable(receiver)).await?;
            let claim = response.map_err(|_| Error::Panicked)??;
            // The claim may have been lost before this task was scheduled.
            if claim.state() != GuardState::Lost {
                return Ok((claim, permit));
            }
        }
    }

    /// Returns no permit if other callers were already waiting for the next claim. The returned claim is then not
    /// cached.
    pub async fn try_acquire(
        self: &Arc<Self>,
        queue: &LockQueue,
        mode: Mode,
    ) -> Result<Option<(Arc<Claim>, Option<LocalPermit>)>> {
        tokio::task::consume_budget().await;
        {
            let mut state = self.state.lock();
            self.check_claim(&mut state);
            self.execute_actions(&mut state, None);
            if state.scheduler.can_admit(mode) {
                let (caller, claim) = self.register_caller(&mut state, mode);
                if let Some(claim) = claim {
                    return Ok(Some((claim?, Some(self.create_permit(caller)))));
                }
                state.scheduler.leave(caller);
                self.execute_actions(&mut state, None);
            }
            if state.scheduler.has_holders() {
                return Ok(None);
            }
            // An idle read claim would block a try-acquire in write mode.
            state.scheduler.end_time_slice();
            self.execute_actions(&mut state, None);
        }
        let Some(claim) = Box::pin(queue.try_acquire_claim(mode)).await? else { return Ok(None) };
        let claim = Arc::new(claim);
        let mut state = self.state.lock();
        let permit = state.scheduler.adopt(mode).map(|caller| self.create_permit(caller));
        if permit.is_some() {
            let monitor =
                self.clone().monitor_claim(state.generation, ContentionWatcher::new(&claim), claim.wait_until_ended());
            let task = self.queue.lock_path.session().spawn_owned(monitor);
            self.store_claim(&mut state, claim.clone());
            state.task = Some(task);
        }
        Ok(Some((claim, permit)))
    }

    /// Ends the time slice, so that the claim is released with its last guard.
    pub fn retire(self: &Arc<Self>) {
        let mut state = self.state.lock();
        state.scheduler.end_time_slice();
        self.execute_actions(&mut state, None);
    }

    /// Registers a caller. Also returns its outcome, if that is decided immediately.
    fn register_caller(self: &Arc<Self>, state: &mut State, mode: Mode) -> (CallerId, Option<Result<Arc<Claim>>>) {
        self.check_claim(state);
        let caller = state.scheduler.enter(mode);
        (caller, self.execute_actions(state, Some(caller)))
    }

    /// Ends the time slice unless the claim is held. The claim task may not have run since a process pause.
    fn check_claim(&self, state: &mut State) {
        if state.claim.as_ref().is_some_and(|claim| claim.state() != GuardState::Held) {
            state.scheduler.end_time_slice();
        }
    }

    fn store_claim(self: &Arc<Self>, state: &mut State, claim: Arc<Claim>) {
        let lock = Arc::downgrade(self);
        let evict = move || {
            if let Some(lock) = lock.upgrade() {
                lock.retire();
            }
        };
        state.evictable = Some(self.queue.registry.eviction.register_claim(claim.entry.shared_state.caller, evict));
        state.claim = Some(claim);
    }

    fn create_permit(self: &Arc<Self>, caller: CallerId) -> LocalPermit {
        LocalPermit { lock: self.clone(), caller, drop_signal: OnceLock::new() }
    }

    /// Executes the scheduler's pending actions. Returns the outcome, if any, for `new_caller`, which is not in
    /// `waiters` yet.
    fn execute_actions(
        self: &Arc<Self>,
        state: &mut State,
        new_caller: Option<CallerId>,
    ) -> Option<Result<Arc<Claim>>> {
        let now = self.epoch.elapsed();
        let mut granted = None;
        while let Some(action) = state.scheduler.next_action(now) {
            match action {
                CacheAction::Grant(caller) if Some(caller) == new_caller => granted = state.claim.clone().map(Ok),
                CacheAction::Fail(caller, failure) => {
                    let error = convert_failure(&self.queue.lock_path.path, failure);
                    if Some(caller) == new_caller {
                        granted = Some(Err(error));
                    } else if let Some(waiter) = state.waiters.remove(&caller) {
                        let _ = waiter.send(Err(error));
                    }
                }
                CacheAction::Grant(caller) => {
                    if let Some((waiter, claim)) = state.waiters.remove(&caller).zip(state.claim.clone()) {
                        let _ = waiter.send(Ok(claim));
                    }
                }
                CacheAction::Acquire(mode) => {
                    let task = self.clone().acquire_and_monitor_claim(state.generation, mode);
                    state.task = Some(self.queue.lock_path.session().spawn_owned(task));
                }
                CacheAction::Release { downgrade } => {
                    state.task = None;
                    state.evictable = None;
                    state.generation += 1;
                    let claim = state.claim.take();
                    if downgrade && let Some(claim) = claim {
                        claim.entry.downgrade();
                    }
                }
            }
        }
        granted
    }
}

/// Methods for the claim task.
impl CachedLock {
    fn acquire_and_monitor_claim(self: Arc<Self>, generation: u64, mode: Mode) -> impl Future<Output = ()> + Send {
        async move {
            let outcome = loop {
                match AssertUnwindSafe(self.queue.acquire_claim(mode)).catch_unwind().await {
                    // Each waiter has a retry budget of its own.
                    Ok(Err(Error::ConnectionLoss { .. })) => {
                        _ = self.queue.lock_path.session().wait_for_connection().await
                    }
                    outcome => break outcome.unwrap_or(Err(Error::Panicked)),
                }
            };
            let signals = self.update(generation, |state| match outcome {
                Ok(claim) => {
                    let signals = (ContentionWatcher::new(&claim), claim.wait_until_ended());
                    self.store_claim(state, Arc::new(claim));
                    state.scheduler.on_granted();
                    Some(signals)
                }
                Err(error) => {
                    for (caller, waiter) in state.waiters.drain() {
                        state.scheduler.leave(caller);
                        let _ = waiter.send(Err(error.clone()));
                    }
                    None
                }
            });
            if let Some((watcher, ended)) = signals.flatten() {
                self.monitor_claim(generation, watcher, ended).await;
            }
        }
        .boxed()
    }

    async fn monitor_claim(
        self: Arc<Self>,
        generation: u64,
        watcher: ContentionWatcher,
        ended: impl Future<Output = ()>,
    ) {
        let mut contended = pin!(watcher.wait_for_possible_contention().fuse());
        let mut ended = pin!(ended.fuse());
        let get_timeout = |state: &mut State| state.scheduler.get_poll_timeout(self.epoch.elapsed());
        while let Some(timeout) = self.update(generation, get_timeout) {
            tokio::select! {
                () = &mut contended => {
                    self.update(generation, |state| state.scheduler.on_contended(self.epoch.elapsed()))
                }
                () = &mut ended => self.update(generation, |state| state.scheduler.end_time_slice()),
                () = self.time_slice_started.notified() => None,
                () = RuntimeTimer::after(timeout) => None,
            };
        }
    }

    /// Applies `change`, unless the claim of `generation` has been released. Then executes the pending actions.
    fn update<T>(self: &Arc<Self>, generation: u64, change: impl FnOnce(&mut State) -> T) -> Option<T> {
        let mut state = self.state.lock();
        let outcome = (state.generation == generation).then(|| change(&mut state));
        self.execute_actions(&mut state, None);
        outcome
    }
}

impl LocalPermit {
    pub fn downgrade(&self) {
        let mut state = self.lock.state.lock();
        state.scheduler.downgrade(self.caller);
        self.lock.execute_actions(&mut state, None);
    }

    /// Returns a function that ends the claim's time slice, if this permit is still held when it is called.
    pub fn end_time_slice_callback(&self) -> impl FnOnce() + use<> {
        let lock = self.lock.clone();
        let caller = self.caller;
        move || {
            let mut state = lock.state.lock();
            if state.scheduler.holds(caller) {
                state.scheduler.end_time_slice();
                lock.execute_actions(&mut state, None);
            }
        }
    }

    pub fn wait_until_dropped(&self) -> impl Future<Output = ()> + Send + 'static + use<> {
        let mut drop_signal = self.drop_signal.get_or_init(Default::default).subscribe();
        async move { while drop_signal.changed().await.is_ok() {} }
    }

    /// Resolves when a local caller waits, or when `remote` resolves to report a waiter in ZooKeeper.
    pub fn wait_until_contended<F: Future<Output = ()>>(&self, remote: F) -> impl Future<Output = ()> + use<F> {
        let lock = self.lock.clone();
        let caller = self.caller;
        async move {
            let local = async {
                loop {
                    let waiter_added = lock.waiter_added.notified();
                    if lock.state.lock().scheduler.has_local_waiter_behind(caller) {
                        return;
                    }
                    waiter_added.await;
                }
            };
            tokio::select! {
                biased;
                () = local => return,
                () = remote => {}
            }
            // The claim task detects the same waiter, but possibly only after this caller has released and reacquired.
            let mut state = lock.state.lock();
            if state.scheduler.holds(caller) {
                state.scheduler.on_contended(lock.epoch.elapsed());
                lock.time_slice_started.notify_one();
                lock.execute_actions(&mut state, None);
            }
        }
    }
}

impl Drop for LocalPermit {
    fn drop(&mut self) {
        let mut state = self.lock.state.lock();
        state.scheduler.leave(self.caller);
        if !state.waiters.is_empty() {
            state.waiters.remove(&self.caller);
            self.lock.check_claim(&mut state);
        }
        self.lock.execute_actions(&mut state, None);
    }
}
