//! Cached locks: serves many local callers from one ordinary claim, in time slices.
//!
//! This module is a caller of the [`Coordinator`](crate::Coordinator). A released claim exists until its last guard is
//! dropped, and the next claim queues behind it like any other. So this module enforces exclusion only between callers
//! under the same claim.

mod local_lock;

use std::time::Duration;

use zk_recipes_policies::Mode;

use self::local_lock::LocalLock;
use crate::config::QueueConfig;
use crate::protocol::{CallerId, Failure};

/// Prevents a very short idle timeout from waking the owner repeatedly during a long hold.
const MIN_POLL_TIMEOUT: Duration = Duration::from_millis(10);

/// The timeouts of a cached claim.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CacheConfig {
    /// How long the claim is retained after its last guard is dropped.
    pub idle_timeout: Duration,
    /// How long the claim still admits local callers once another contender waits.
    pub time_slice: Duration,
}

/// An action that the owner of a [`CacheScheduler`] must execute.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CacheAction {
    /// Acquire a claim, and call [`on_granted`](CacheScheduler::on_granted) when it is granted.
    Acquire(Mode),
    /// Give this caller a guard under the current claim.
    Grant(CallerId),
    /// Fail this caller's acquire. The scheduler has removed the caller.
    Fail(CallerId, Failure),
    /// Cancel the acquire of the current claim, or release it with its last guard. Report no further events for it.
    Release {
        /// True for a write claim that only readers still use, so that readers in other processes need not wait for
        /// them.
        downgrade: bool,
    },
}

#[derive(Clone, Copy, Debug)]
enum ClaimState {
    None,
    Requested(Mode),
    /// Contains the end of the time slice, once another contender waits.
    Held(Mode, Option<Duration>),
}

/// Decides when a cached lock acquires a claim, which callers it grants under that claim, and when it releases it.
///
/// After each input, execute all [actions](Self::next_action). All `now` values are relative to one arbitrary instant.
#[derive(Debug)]
pub struct CacheScheduler {
    cache_config: CacheConfig,
    local: LocalLock,
    claim: ClaimState,
    /// The time at which the claim's last guard was dropped.
    idle_since: Option<Duration>,
}

impl CacheScheduler {
    /// Creates a scheduler whose callers all have the same `priority`.
    pub fn new(config: QueueConfig, priority: i32, cache_config: CacheConfig) -> Self {
        Self { cache_config, local: LocalLock::new(config, priority), claim: ClaimState::None, idle_since: None }
    }

    /// Adds a caller that waits for `mode`, and returns its id.
    pub fn enter(&mut self, mode: Mode) -> CallerId {
        self.local.enter(mode)
    }

    /// Cancels `caller`'s acquire, or releases its hold.
    pub fn leave(&mut self, caller: CallerId) {
        self.local.leave(caller);
    }

    /// Downgrades `caller`'s write hold to a read hold. The owner must also downgrade that caller's claim.
    pub fn downgrade(&mut self, caller: CallerId) {
        if self.local.holds(caller)
            && let ClaimState::Held(mode, _) = &mut self.claim
        {
            *mode = Mode::Read;
            self.local.downgrade(caller);
        }
    }

    /// Records that the requested claim was granted.
    pub fn on_granted(&mut self) {
        if let ClaimState::Requested(mode) = self.claim {
            self.claim = ClaimState::Held(mode, None);
        }
    }

    /// Adopts a claim from a non-waiting acquire, and returns the id of its holder. Returns `None` if there is another
    /// claim or a waiter.
    pub fn adopt(&mut self, mode: Mode) -> Option<CallerId> {
        if !matches!(self.claim, ClaimState::None) || self.local.has_waiters() {
            return None;
        }
        self.claim = ClaimState::Held(mode, None);
        let caller = self.local.enter(mode);
        self.local.admit(caller, mode).then_some(caller)
    }

    /// Records that another contender waits for the current claim, which starts the time slice.
    pub fn on_contended(&mut self, now: Duration) {
        if let ClaimState::Held(_, slice_end) = &mut self.claim {
            slice_end.get_or_insert(now.saturating_add(self.cache_config.time_slice));
        }
    }

    /// Stops granting under the current claim, because it may be lost or its lock objects were dropped.
    pub fn end_time_slice(&mut self) {
        if let ClaimState::Held(_, slice_end) = &mut self.claim {
            *slice_end = Some(Duration::ZERO);
        }
    }

    /// Returns true if `caller` holds under the current claim.
    pub fn holds(&self, caller: CallerId) -> bool {
        self.local.holds(caller)
    }

    /// Returns true if any caller holds the lock under the current claim.
    pub fn has_holders(&self) -> bool {
        self.local.has_holders()
    }

    /// Returns true if `caller` holds under the current claim while a local caller waits.
    pub fn has_local_waiter_behind(&self, caller: CallerId) -> bool {
        self.holds(caller) && self.local.has_waiters()
    }

    /// Returns true if the current claim covers `mode`, and no holder conflicts with it. Waiters may still have
    /// precedence.
    pub fn can_admit(&self, mode: Mode) -> bool {
        matches!(self.claim, ClaimState::Held(held, _) if held == mode || held == Mode::Write)
            && self.local.is_free_for(mode)
    }

    /// Returns the maximum delay until the next call of [`next_action`](Self::next_action), if the only inputs until
    /// then come from callers.
    pub fn get_poll_timeout(&self, now: Duration) -> Duration {
        match self.claim {
            ClaimState::Held(_, Some(slice_end)) => slice_end.saturating_sub(now),
            _ if self.cache_config.idle_timeout.is_zero() => Duration::MAX,
            _ => match self.idle_since {
                Some(since) => self.cache_config.idle_timeout.saturating_sub(now - since),
                None => self.cache_config.idle_timeout.max(MIN_POLL_TIMEOUT),
            },
        }
    }

    /// Returns the next action to execute. `now` must be monotonic.
    pub fn next_action(&mut self, now: Duration) -> Option<CacheAction> {
        let first = self.local.find_first_eligible();
        if let Some((caller, failure)) = self.local.take_failed() {
            return Some(CacheAction::Fail(caller, failure));
        }
        match (self.claim, first) {
            (ClaimState::None, first) => {
                let (_, mode) = first?;
                self.claim = ClaimState::Requested(mode);
                Some(CacheAction::Acquire(mode))
            }
            // The claim must have the first waiter's mode, or the policy in other processes would yield to the wrong
            // mode.
            (ClaimState::Requested(requested_mode), Some((_, mode))) if mode == requested_mode => None,
            (ClaimState::Requested(_), _) => Some(self.release_claim()),
            (ClaimState::Held(_, Some(slice_end)), _) if slice_end <= now => Some(self.release_claim()),
            (ClaimState::Held(Mode::Read, _), Some((_, Mode::Write))) => Some(self.release_claim()),
            (ClaimState::Held(..), Some((caller, mode))) => {
                self.idle_since = None;
                self.local.admit(caller, mode).then_some(CacheAction::Grant(caller))
            }
            (ClaimState::Held(..), None) if self.local.has_holders() => None,
            (ClaimState::Held(_, slice_end), None) => {
                let idle_time = now - *self.idle_since.get_or_insert(now);
                let should_release = slice_end.is_some() || idle_time >= self.cache_config.idle_timeout;
                if should_release { Some(self.release_claim()) } else { None }
            }
        }
    }

    fn release_claim(&mut self) -> CacheAction {
        let downgrade = matches!(self.claim, ClaimState::Held(Mode::Write, _)) && self.local.has_readers();
        self.local.remove_holders();
        self.claim = ClaimState::None;
        self.idle_since = None;
        CacheAction::Release { downgrade }
    }
}
