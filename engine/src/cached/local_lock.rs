//! An in-memory read-write lock, which orders its callers as the protocol would order their nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use rustc_hash::FxHashMap;
use zk_recipes_policies::{Contender, Mode};

use crate::config::{PolicyPanicked, QueueConfig};
use crate::protocol::{CallerId, Failure};
use crate::yield_order::find_yield_target;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Status {
    /// Waits at this queue position.
    Queued(u64),
    /// Waits until this yield target leaves.
    Parked(CallerId),
    Holding,
    /// The policy panicked for this caller, or put it on a cycle.
    Failed,
}

#[derive(Debug)]
pub(super) struct LocalLock {
    config: QueueConfig,
    priority: i32,
    callers: FxHashMap<CallerId, (Mode, Status)>,
    /// The callers that others might yield to: readers at index 0, and writers at index 1.
    candidates: [BTreeSet<CallerId>; 2],
    queue: BTreeMap<u64, CallerId>,
    /// Pairs of a yield target and a caller that waits for it.
    parked: BTreeSet<(CallerId, CallerId)>,
    /// The callers with the status `Failed`.
    failed: BTreeMap<CallerId, Failure>,
    holder_count: usize,
    /// Valid only while there is a holder.
    held_mode: Mode,
    /// Generates both caller ids and queue positions.
    counter: u64,
    /// The last caller that entered while none waited. Tickets are relative to it, so that they fit in 32 bits.
    first_ticket: u64,
}

impl LocalLock {
    pub fn new(config: QueueConfig, priority: i32) -> Self {
        Self {
            config,
            priority,
            callers: FxHashMap::default(),
            candidates: Default::default(),
            queue: BTreeMap::new(),
            parked: BTreeSet::new(),
            failed: BTreeMap::new(),
            holder_count: 0,
            held_mode: Mode::Read,
            counter: 0,
            first_ticket: 0,
        }
    }

    pub fn has_holders(&self) -> bool {
        self.holder_count > 0
    }

    pub fn has_readers(&self) -> bool {
        self.has_holders() && self.held_mode == Mode::Read
    }

    pub fn has_waiters(&self) -> bool {
        self.callers.len() > self.holder_count
    }

    pub fn is_free_for(&self, mode: Mode) -> bool {
        !self.has_holders() || !mode.conflicts_with(self.held_mode)
    }

    pub fn holds(&self, caller: CallerId) -> bool {
        self.callers.get(&caller).is_some_and(|(_, status)| *status == Status::Holding)
    }

    pub fn enter(&mut self, mode: Mode) -> CallerId {
        self.counter += 1;
        let caller = CallerId(self.counter);
        if !self.has_waiters() {
            self.first_ticket = caller.0;
        }
        self.add_candidate(caller, mode);
        self.enqueue(caller, mode);
        caller
    }

    /// Does nothing if `caller` is already removed.
    pub fn leave(&mut self, caller: CallerId) {
        let Some((mode, status)) = self.callers.remove(&caller) else { return };
        match status {
            Status::Queued(position) => _ = self.queue.remove(&position),
            Status::Parked(yield_target) => _ = self.parked.remove(&(yield_target, caller)),
            Status::Holding => self.holder_count -= 1,
            Status::Failed => _ = self.failed.remove(&caller),
        }
        self.remove_candidate(caller, mode);
    }

    /// `caller` must hold the lock.
    pub fn downgrade(&mut self, caller: CallerId) {
        self.held_mode = Mode::Read;
        self.callers.insert(caller, (Mode::Read, Status::Holding));
        self.add_candidate(caller, Mode::Read);
        self.remove_candidate(caller, Mode::Write);
    }

    /// Returns the first queued caller that has no yield target, and parks or fails the callers ahead of it.
    pub fn find_first_eligible(&mut self) -> Option<(CallerId, Mode)> {
        loop {
            let caller = *self.queue.first_key_value()?.1;
            let mode = self.callers[&caller].0;
            match self.find_target(caller, mode) {
                Ok(None) => return Some((caller, mode)),
                Ok(Some(yield_target)) => self.park(caller, mode, yield_target),
                Err(PolicyPanicked) => self.mark_failed(caller, mode, Failure::PolicyPanicked),
            }
            self.queue.pop_first();
        }
    }

    /// Removes and returns a caller whose acquire has failed.
    pub fn take_failed(&mut self) -> Option<(CallerId, Failure)> {
        let (caller, failure) = self.failed.pop_first()?;
        self.leave(caller);
        Some((caller, failure))
    }

    /// Grants the lock to `caller`, which must be the result of [`find_first_eligible`](Self::find_first_eligible).
    /// Returns false if a holder conflicts with `mode`.
    pub fn admit(&mut self, caller: CallerId, mode: Mode) -> bool {
        let is_free = self.is_free_for(mode);
        if is_free {
            self.queue.pop_first();
            self.callers.insert(caller, (mode, Status::Holding));
            self.holder_count += 1;
            self.held_mode = mode;
        }
        is_free
    }

    pub fn remove_holders(&mut self) {
        if self.has_holders() {
            let holding: BTreeSet<_> = self.callers.keys().copied().filter(|caller| self.holds(*caller)).collect();
            for caller in holding {
                self.leave(caller);
            }
        }
    }

    fn enqueue(&mut self, caller: CallerId, mode: Mode) {
        match self.find_target(caller, mode) {
            Ok(None) => {
                self.queue.insert(self.counter, caller);
                self.callers.insert(caller, (mode, Status::Queued(self.counter)));
            }
            Ok(Some(yield_target)) => self.park(caller, mode, yield_target),
            Err(PolicyPanicked) => self.mark_failed(caller, mode, Failure::PolicyPanicked),
        }
    }

    fn mark_failed(&mut self, caller: CallerId, mode: Mode, failure: Failure) {
        self.failed.insert(caller, failure);
        self.callers.insert(caller, (mode, Status::Failed));
    }

    fn park(&mut self, caller: CallerId, mode: Mode, yield_target: CallerId) {
        if let Some(cycle) = self.find_cycle(caller, yield_target) {
            return self.mark_failed(caller, mode, Failure::PolicyCycle(cycle));
        }
        self.parked.insert((yield_target, caller));
        self.callers.insert(caller, (mode, Status::Parked(yield_target)));
    }

    /// Returns the cycle that `caller` would close by parking behind `yield_target`, starting with `caller`.
    fn find_cycle(&self, caller: CallerId, yield_target: CallerId) -> Option<Vec<Contender>> {
        // A caller that no other waits for, such as a new one, cannot close a cycle.
        self.parked.range(get_waiter_range(caller)).next()?;
        let mut cycle = vec![caller];
        let mut current = yield_target;
        while current != caller {
            let (_, Status::Parked(next)) = self.callers.get(&current)? else { return None };
            cycle.push(current);
            current = *next;
        }
        Some(cycle.into_iter().map(|id| self.to_contender(id, self.callers[&id].0)).collect())
    }

    fn add_candidate(&mut self, caller: CallerId, mode: Mode) {
        if self.config.ever_yields() && self.config.may_be_preferred(mode) {
            self.candidates[usize::from(mode == Mode::Write)].insert(caller);
        }
    }

    /// Removes `yield_target`, and evaluates the callers that were parked behind it again.
    fn remove_candidate(&mut self, yield_target: CallerId, mode: Mode) {
        self.candidates[usize::from(mode == Mode::Write)].remove(&yield_target);
        let waiters: Vec<_> = self.parked.extract_if(get_waiter_range(yield_target), |_| true).collect();
        for (_, caller) in waiters {
            self.counter += 1;
            self.enqueue(caller, self.callers[&caller].0);
        }
    }

    fn find_target(&self, caller: CallerId, mode: Mode) -> Result<Option<CallerId>, PolicyPanicked> {
        let other_mode = if mode == Mode::Read { Mode::Write } else { Mode::Read };
        let same_mode = &self.candidates[usize::from(mode == Mode::Write)];
        let others = &self.candidates[usize::from(other_mode == Mode::Write)];
        let to_candidate = |id: CallerId, mode| (id, self.to_contender(id, mode));
        let earlier = same_mode.range(..caller).rev().map(|id| to_candidate(*id, mode));
        let later = same_mode.range(CallerId(caller.0 + 1)..).rev().map(|id| to_candidate(*id, mode));
        let remaining = others.iter().rev().map(|id| to_candidate(*id, other_mode)).chain(later);
        find_yield_target(&self.config, &self.to_contender(caller, mode), earlier, remaining)
    }

    fn to_contender(&self, caller: CallerId, mode: Mode) -> Contender {
        let ticket = caller.0.wrapping_sub(self.first_ticket).cast_signed();
        Contender::new(mode, ticket.clamp(i32::MIN.into(), i32::MAX.into()) as i32, self.priority)
    }
}

/// Returns the range of `LocalLock::parked` that has the waiters for `yield_target`.
fn get_waiter_range(yield_target: CallerId) -> RangeInclusive<(CallerId, CallerId)> {
    (yield_target, CallerId(0))..=(yield_target, CallerId(u64::MAX))
}
