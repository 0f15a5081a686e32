//! `Check`: runs the checks of a policy, and shrinks a failing schedule.

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;

use proptest::prop_oneof;
use proptest::strategy::{BoxedStrategy, Strategy};
use proptest::test_runner::{Config, RngSeed, TestCaseError, TestError, TestRunner};
use zk_recipes_policies::FairnessPolicy;

use super::exhaustive::{MAX_CONTENDERS, explore_interleavings};
use super::history::{History, Invariant};
use super::priorities::Priorities;
use super::relation::check_relation;
use super::report::{Counterexample, Report};
use super::simulation::Simulation;
use super::starvation::StarvationAnalysis;
use super::step::{Step, schedules_within, steady_streams_within, tenant_schedules_within};
use crate::config::validate_policy_name;

const DEFAULT_SEED: u64 = 1;
const DEFAULT_CASES: u32 = 2_000;

/// A property test of a policy, with ordering invariants of your choice.
///
/// It always includes the checks of [`check_policy`].
#[must_use = "a check does nothing until it is run"]
pub struct Check {
    policy: Arc<dyn FairnessPolicy>,
    invariants: Vec<Invariant>,
    /// `None` for the default mix.
    schedules: Option<BoxedStrategy<Vec<Step>>>,
    priorities: Priorities,
    exhaustive_contender_count: Option<usize>,
}

impl Check {
    /// Creates a check of `policy` that uses a mix of [`schedules`](super::schedules),
    /// [`steady_streams`](super::steady_streams) and [`tenant_schedules`](super::tenant_schedules).
    pub fn new(policy: impl FairnessPolicy) -> Self {
        Self {
            policy: Arc::new(policy),
            invariants: Vec::new(),
            schedules: None,
            priorities: Priorities::default(),
            exhaustive_contender_count: None,
        }
    }

    /// Adds `invariant`: a [built-in one](super::invariants), or a custom function that returns a description of the
    /// violation.
    pub fn invariant(mut self, invariant: impl Fn(&History) -> Result<(), String> + 'static) -> Self {
        self.invariants.push(Box::new(invariant));
        self
    }

    /// Replaces the schedule strategy with `schedules`. After a schedule's last step, the holders release one at a
    /// time.
    pub fn schedules(self, schedules: impl Strategy<Value = Vec<Step>> + 'static) -> Self {
        Self { schedules: Some(schedules.boxed()), ..self }
    }

    /// Sets the `range` of priorities that contenders can have. Include 0 if other libraries share the lock.
    ///
    /// By default, simulated tasks have priorities in `-100..=100`, and cycles and starvation are sought among all. A
    /// policy may then panic for priorities beyond ±10,000, as on an overflow, which ends that search.
    pub fn priorities(self, range: RangeInclusive<i32>) -> Self {
        Self { priorities: Priorities(Some(range)), ..self }
    }

    /// Also explores every interleaving of the calls, requests and releases of `contender_count` contenders, at most 4.
    /// They have each combination of modes and sessions, with equal priorities and with each order of distinct ones.
    /// There are no faults, and timers
    /// fire only while no request is in flight.
    pub fn exhaustive(self, contender_count: usize) -> Self {
        Self { exhaustive_contender_count: Some(contender_count), ..self }
    }

    /// Runs 2,000 schedules from a fixed seed. The environment variables `PROPTEST_CASES` and `PROPTEST_RNG_SEED`
    /// override the count and the seed.
    ///
    /// # Errors
    /// A shrunk counterexample.
    pub fn run(self) -> Result<Report, Counterexample> {
        self.validate().map_err(Counterexample::without_trace)?;
        let Self { policy, invariants, schedules, priorities, exhaustive_contender_count } = self;
        let config = create_runner().config().clone();
        let seed = if let RngSeed::Fixed(seed) = config.rng_seed { seed } else { DEFAULT_SEED };
        check_relation(&*policy, &priorities, seed).map_err(Counterexample::without_trace)?;

        let priority_range = priorities.get_simulated_range();
        let starvation = Arc::new(StarvationAnalysis::new(policy.clone(), priorities));
        let initial = Simulation::new(policy).with_starvation_analysis(starvation.clone());
        let schedules = schedules.unwrap_or_else(|| mix_default_schedules(&priority_range));
        find_counterexample(schedules.prop_map(|steps| (initial.clone(), steps)), &invariants)?;

        let explore = |contender_count| explore_interleavings(&initial, contender_count, priority_range, &invariants);
        let state_count = exhaustive_contender_count.map(explore).transpose()?;
        Ok(Report { schedule_count: config.cases, state_count, starvation_bound: starvation.get_bound() })
    }

    fn validate(&self) -> Result<(), String> {
        validate_policy_name(self.policy.name())?;
        let range = self.priorities.get_simulated_range();
        if range.is_empty() {
            return Err(format!("the `range` of priorities must not be empty, got {range:?}"));
        }
        match self.exhaustive_contender_count {
            Some(count) if !(1..=MAX_CONTENDERS).contains(&count) => {
                Err(format!("`contender_count` must be in 1..={MAX_CONTENDERS}, got {count}"))
            }
            _ => Ok(()),
        }
    }
}

fn mix_default_schedules(priorities: &RangeInclusive<i32>) -> BoxedStrategy<Vec<Step>> {
    let mix = prop_oneof![
        8 => schedules_within(priorities),
        1 => steady_streams_within(priorities),
        1 => tenant_schedules_within(priorities),
    ];
    mix.boxed()
}

impl fmt::Debug for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Check").field("policy", &self.policy.name()).finish_non_exhaustive()
    }
}

/// Checks `policy` with the default settings of a [`Check`].
///
/// It first checks that `yields_to` has no cycle, and that the policy's other methods agree with it. It then runs the
/// engine through generated schedules of calls, responses and faults. Those check mutual exclusion, increasing tokens,
/// that no contender is granted ahead of one that it yields to, and that there is no lost wake-up or leaked node. To
/// check a specific grant order, add an invariant to a [`Check`].
///
/// # Errors
/// A shrunk counterexample.
pub fn check_policy(policy: impl FairnessPolicy) -> Result<(), Counterexample> {
    Check::new(policy).run()?;
    Ok(())
}

pub(super) fn create_runner() -> TestRunner {
    let mut config = Config { failure_persistence: None, max_shrink_iters: 20_000, ..Config::default() };
    if std::env::var_os("PROPTEST_CASES").is_none() {
        config.cases = DEFAULT_CASES;
    }
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(DEFAULT_SEED);
    }
    TestRunner::new(config)
}

fn run_schedule(simulation: &mut Simulation, steps: &[Step], invariants: &[Invariant]) -> Result<(), String> {
    for step in steps {
        simulation.apply(*step)?;
    }
    simulation.finish()?;
    simulation.check_invariants(invariants)
}

pub(super) fn find_counterexample(
    cases: impl Strategy<Value = (Simulation, Vec<Step>)>,
    invariants: &[Invariant],
) -> Result<(), Counterexample> {
    let run_case = |(mut simulation, steps): (Simulation, Vec<Step>)| {
        run_schedule(&mut simulation, &steps, invariants)
            .map_err(|violation| Counterexample::new(violation, &simulation))
    };
    match create_runner().run(&cases, |case| {
        run_case(case).map_err(|counterexample| TestCaseError::fail(counterexample.violation().to_owned()))
    }) {
        Ok(()) => Ok(()),
        Err(TestError::Fail(reason, case)) => run_case(case).and(Err(Counterexample::without_trace(reason))),
        Err(TestError::Abort(reason)) => Err(Counterexample::without_trace(reason)),
    }
}
