//! Cached, plain and Curator contenders on one lock. Each cached lock's claims are tasks of the simulation.

use std::collections::BTreeMap;
use std::time::Duration;

use proptest::prelude::*;
use zk_recipes_policies::{Contender, Fairness, FairnessPolicy, Mode};

use crate::check::safety::CheckResult;
use crate::check::search::create_runner;
use crate::check::{SESSIONS, Simulation, Step, schedules};
use crate::{CacheAction, CacheConfig, CacheScheduler, CallerId, Failure, Layout, QueueConfig, has_waiter};

/// The other session has only plain contenders.
const CACHE_COUNT: usize = SESSIONS - 1;
const TICK: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, Debug)]
enum CacheStep {
    Simulation(Step),
    Enter(usize, Mode),
    /// A caller releases or cancels.
    Leave(usize, usize),
    Downgrade(usize),
    /// A cache observes the state of its claim, and whether another contender waits.
    Poll(usize),
    Tick,
}

struct Cache {
    scheduler: CacheScheduler,
    time_slice: Duration,
    /// The task id of the current claim.
    claim: Option<u64>,
    is_granted: bool,
    contended_at: Option<Duration>,
    /// Each caller's mode and, once it is granted, the task id of its claim.
    callers: BTreeMap<CallerId, (Mode, Option<u64>)>,
}

struct CacheSimulation {
    simulation: Simulation,
    caches: Vec<Cache>,
    now: Duration,
}

impl CacheSimulation {
    fn new(policy: Fairness, cache_config: CacheConfig) -> Self {
        let cache = |_| Cache {
            scheduler: CacheScheduler::new(
                QueueConfig::new(Layout::ReadWrite, std::sync::Arc::new(policy)),
                0,
                cache_config,
            ),
            time_slice: cache_config.time_slice,
            claim: None,
            is_granted: false,
            contended_at: None,
            callers: BTreeMap::new(),
        };
        Self { simulation: Simulation::new(policy), caches: (0..CACHE_COUNT).map(cache).collect(), now: Duration::ZERO }
    }

    fn apply_step(&mut self, step: CacheStep) -> CheckResult {
        match step {
            // A rejected claim fails its callers, which the owner of the `CacheScheduler` handles.
            CacheStep::Simulation(Step::DenyNextRequest { .. }) => {}
            CacheStep::Simulation(step) => self.simulation.apply(step)?,
            CacheStep::Enter(index, mode) => {
                let cache = &mut self.caches[index];
                cache.callers.insert(cache.scheduler.enter(mode), (mode, None));
            }
            CacheStep::Leave(index, pick) => {
                let callers = &self.caches[index].callers;
                let caller = callers.keys().nth(pick % callers.len().max(1)).copied();
                if let Some(caller) = caller {
                    self.leave(index, caller);
                }
            }
            CacheStep::Downgrade(index) => {
                let Cache { callers, scheduler, .. } = &mut self.caches[index];
                let mut writers = callers.iter_mut().filter(|(_, (mode, _))| *mode == Mode::Write);
                if let Some((caller, (mode, Some(claim)))) = writers.find(|(_, (_, claim))| claim.is_some()) {
                    *mode = Mode::Read;
                    scheduler.downgrade(*caller);
                    let claim = *claim;
                    self.downgrade(claim);
                }
            }
            CacheStep::Poll(index) => self.poll_claim(index),
            CacheStep::Tick => self.now += TICK,
        }
        (0..CACHE_COUNT).try_for_each(|index| self.execute_actions(index))?;
        self.check_exclusion()
    }

    fn downgrade(&mut self, claim: u64) {
        if !self.simulation.state.tasks[&claim].lost {
            self.simulation.downgrade(claim);
        }
    }

    fn poll_claim(&mut self, index: usize) {
        let cache = &mut self.caches[index];
        let state = &self.simulation.state;
        let Some(task) = cache.claim.map(|claim| &state.tasks[&claim]).filter(|task| task.granted) else { return };
        let children = state.server.nodes.keys().map(|name| &**name);
        if !cache.is_granted {
            cache.is_granted = true;
            cache.scheduler.on_granted();
        } else if task.lost {
            cache.scheduler.end_time_slice();
        } else if task.node.as_ref().is_some_and(|node| has_waiter(children, node, Layout::ReadWrite)) {
            cache.contended_at.get_or_insert(self.now);
            cache.scheduler.on_contended(self.now);
        }
    }

    fn leave(&mut self, index: usize, caller: CallerId) {
        self.caches[index].scheduler.leave(caller);
        let claim = self.caches[index].callers.remove(&caller).and_then(|(_, claim)| claim);
        self.release_if_unused(index, claim);
    }

    fn release_if_unused(&mut self, index: usize, claim: Option<u64>) {
        let cache = &self.caches[index];
        let is_unused = claim != cache.claim && cache.callers.values().all(|(_, caller_claim)| *caller_claim != claim);
        if is_unused && let Some(claim) = claim {
            self.simulation.leave(claim);
        }
    }

    fn execute_actions(&mut self, index: usize) -> CheckResult {
        while let Some(action) = self.caches[index].scheduler.next_action(self.now) {
            let cache = &mut self.caches[index];
            match action {
                CacheAction::Acquire(mode) => cache.claim = Some(self.simulation.acquire_for_cache(index, mode)),
                CacheAction::Grant(caller) => {
                    cache.callers.get_mut(&caller).ok_or("an unknown caller was granted")?.1 = cache.claim
                }
                CacheAction::Fail(caller, failure) => return Err(format!("{caller:?} failed with {failure:?}")),
                CacheAction::Release { downgrade } => {
                    let claim = cache.claim.take();
                    cache.is_granted = false;
                    cache.contended_at = None;
                    if downgrade && let Some(claim) = claim {
                        self.downgrade(claim);
                    }
                    self.release_if_unused(index, claim);
                }
            }
            self.check_time_slice(index, matches!(action, CacheAction::Grant(_)))?;
        }
        self.check_time_slice(index, true)
    }

    /// After its time slice ends, a claim must neither grant a caller nor be retained.
    fn check_time_slice(&self, index: usize, is_in_use: bool) -> CheckResult {
        let Cache { contended_at, time_slice, .. } = self.caches[index];
        let is_late = is_in_use && contended_at.is_some_and(|since| self.now >= since + time_slice);
        if is_late { Err(format!("bound: cache {index} has exceeded its time slice")) } else { Ok(()) }
    }

    fn check_exclusion(&self) -> CheckResult {
        let state = &self.simulation.state;
        let plain = state.tasks.values().filter(|task| !task.is_cached && state.is_valid_holder(task));
        let guards = self.caches.iter().flat_map(|cache| cache.callers.values());
        let cached = guards.filter(|(_, claim)| claim.is_some_and(|claim| state.is_valid_holder(&state.tasks[&claim])));
        let modes: Vec<_> = plain.map(|task| task.mode).chain(cached.map(|(mode, _)| *mode)).collect();
        if modes.len() > 1 && modes.contains(&Mode::Write) { Err(format!("exclusion: {modes:?}")) } else { Ok(()) }
    }

    /// Checks that all callers are granted without advancing the clock, so a contended idle claim must be released
    /// immediately.
    fn finish(&mut self) -> CheckResult {
        for _ in 0..1_000 {
            let mut steps = vec![CacheStep::Simulation(Step::Settle), CacheStep::Simulation(Step::Release { pick: 0 })];
            steps.extend((0..CACHE_COUNT).map(CacheStep::Poll));
            steps.into_iter().try_for_each(|step| self.apply_step(step))?;
            for index in 0..CACHE_COUNT {
                let holder = self.caches[index].callers.iter().find(|(_, (_, claim))| claim.is_some());
                if let Some((&caller, _)) = holder {
                    self.leave(index, caller);
                }
                self.execute_actions(index)?;
            }
            let tasks = &self.simulation.state.tasks;
            if tasks.values().all(|task| task.is_cached) && self.caches.iter().all(|cache| cache.callers.is_empty()) {
                self.now += Duration::from_secs(1);
                (0..CACHE_COUNT).try_for_each(|index| self.execute_actions(index))?;
                let is_empty = self.simulation.state.tasks.is_empty();
                return if is_empty {
                    self.simulation.finish()
                } else {
                    Err("a claim exceeded its idle timeout".into())
                };
            }
        }
        Err("lost wake-up: a waiter is never granted".into())
    }
}

fn cache_schedules() -> impl Strategy<Value = Vec<CacheStep>> {
    let mode = prop::sample::select(&[Mode::Read, Mode::Write][..]);
    let cached = prop_oneof![
        3 => (0..CACHE_COUNT, mode).prop_map(|(index, mode)| CacheStep::Enter(index, mode)),
        3 => (0..CACHE_COUNT, 0..4usize).prop_map(|(index, pick)| CacheStep::Leave(index, pick)),
        1 => (0..CACHE_COUNT).prop_map(CacheStep::Downgrade),
        5 => (0..CACHE_COUNT).prop_map(CacheStep::Poll),
        2 => Just(CacheStep::Tick),
        2 => Just(CacheStep::Simulation(Step::Settle)),
        2 => Just(CacheStep::Simulation(Step::Release { pick: 0 })),
    ];
    (schedules(), prop::collection::vec([cached.clone(), cached], 40)).prop_map(|(steps, cached)| {
        let mut others = steps.into_iter().map(CacheStep::Simulation);
        cached.into_iter().flat_map(|pair| pair.into_iter().chain(others.next())).collect()
    })
}

#[test]
fn cached_locks_preserve_exclusion_time_slices_and_liveness() {
    let cache_config = (0..8u32, 0..4u32).prop_map(|(idle_timeout, time_slice)| CacheConfig {
        idle_timeout: TICK * idle_timeout,
        time_slice: TICK * time_slice,
    });
    let cases = (prop::sample::select(super::list_built_in_policies()), cache_config, cache_schedules());
    let result = create_runner().run(&cases, |(policy, cache_config, steps)| {
        let mut model = CacheSimulation::new(policy, cache_config);
        let result = steps.into_iter().try_for_each(|step| model.apply_step(step)).and_then(|()| model.finish());
        result.map_err(|violation| TestCaseError::fail(format!("{violation}\n{}", model.simulation.format_trace())))
    });
    result.unwrap();
}

#[test]
fn policy_panic_fails_only_the_evaluated_caller() {
    struct PanickingPolicy;

    impl FairnessPolicy for PanickingPolicy {
        fn name(&self) -> &str {
            "panicking"
        }

        fn may_yield(&self, _: Mode) -> bool {
            true
        }

        fn yields_to(&self, _: &Contender, _: &Contender) -> bool {
            panic!("this panic is part of the test")
        }
    }

    let config = QueueConfig::new(Layout::ReadWrite, std::sync::Arc::new(PanickingPolicy));
    let mut scheduler = CacheScheduler::new(config, 0, CacheConfig { idle_timeout: TICK, time_slice: TICK });
    let holder = scheduler.adopt(Mode::Read).unwrap();
    let waiter = scheduler.enter(Mode::Read);
    assert_eq!(scheduler.next_action(Duration::ZERO), Some(CacheAction::Fail(waiter, Failure::PolicyPanicked)));
    assert_eq!(scheduler.next_action(Duration::ZERO), None);
    assert!(scheduler.holds(holder));
    assert!(!scheduler.has_local_waiter_behind(holder));
}

#[test]
fn local_callers_are_granted_in_policy_order() {
    for (policy, expected) in [
        (Fairness::StrictFifo, "1 2 3 4 5 6"),
        (Fairness::WriterPreferred, "1 3 5 246"),
        (Fairness::ReaderPreferred, "1 246 3 5"),
        (Fairness::PhaseFair, "1 246 3 5"),
    ] {
        let mut scheduler = CacheSimulation::new(policy, CacheConfig { idle_timeout: TICK, time_slice: TICK })
            .caches
            .remove(0)
            .scheduler;
        let mut holders = Vec::from_iter(scheduler.adopt(Mode::Write));
        for mode in [Mode::Read, Mode::Write].into_iter().cycle().take(5) {
            scheduler.enter(mode);
        }
        let mut groups = Vec::new();
        while !holders.is_empty() {
            groups.push(holders.iter().map(|caller| caller.0.to_string()).collect::<String>());
            for caller in holders.drain(..) {
                scheduler.leave(caller);
            }
            while let Some(CacheAction::Grant(caller)) = scheduler.next_action(Duration::ZERO) {
                holders.push(caller);
            }
        }
        assert_eq!(groups.join(" "), expected, "{policy}");
    }
}
