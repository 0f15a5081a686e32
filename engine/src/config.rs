//! The configuration that all contenders of one coordinator share.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use zk_recipes_policies::{Contender, FairnessPolicy, Mode};

use crate::schemes::Layout;

/// Checks that `name` is valid in a node name.
///
/// # Errors
/// A message, unless `name` has 1 to 16 characters of `a-z` and `0-9`.
pub fn validate_policy_name(name: &str) -> Result<(), String> {
    let has_valid_characters = name.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit());
    let is_valid = has_valid_characters && (1..=16).contains(&name.len());
    is_valid.ok_or_else(|| format!("the policy name must be 1 to 16 characters of a-z and 0-9, got {name:?}"))
}

/// The layout and the fairness policy of a queue.
#[derive(Clone)]
pub struct QueueConfig {
    /// The node naming and the grant condition.
    pub layout: Layout,
    /// The maximum number of deletes in one request. At least 2.
    pub deletes_per_request: usize,
    policy: Arc<dyn FairnessPolicy>,
    policy_name: Arc<str>,
    /// Index 0 is for readers, and index 1 for writers.
    may_yield_by_mode: [bool; 2],
    may_be_preferred_by_mode: [bool; 2],
    pub(crate) readers_join_late: bool,
}

/// The policy's code has panicked.
pub(crate) struct PolicyPanicked;

impl QueueConfig {
    /// Reads the constant properties of `policy` here, so that a panic in them reaches the user and not the driver.
    pub fn new(layout: Layout, policy: Arc<dyn FairnessPolicy>) -> Self {
        let may_yield_by_mode = [Mode::Read, Mode::Write].map(|mode| policy.may_yield(mode));
        let may_be_preferred_by_mode = [Mode::Read, Mode::Write].map(|mode| policy.may_be_preferred(mode));
        let policy_name = policy.name().into();
        let readers_join_late = policy.readers_join_late();
        Self {
            layout,
            deletes_per_request: 128,
            policy,
            policy_name,
            may_yield_by_mode,
            may_be_preferred_by_mode,
            readers_join_late,
        }
    }

    /// Returns the policy's name.
    pub fn policy_name(&self) -> &Arc<str> {
        &self.policy_name
    }

    /// Returns true if a contender of `mode` can yield.
    pub fn may_yield(&self, mode: Mode) -> bool {
        self.may_yield_by_mode[usize::from(mode == Mode::Write)]
    }

    pub(crate) fn may_be_preferred(&self, mode: Mode) -> bool {
        self.may_be_preferred_by_mode[usize::from(mode == Mode::Write)]
    }

    pub(crate) fn ever_yields(&self) -> bool {
        self.may_yield_by_mode.contains(&true)
    }

    pub(crate) fn yields_to(&self, waiter: &Contender, other: &Contender) -> Result<bool, PolicyPanicked> {
        let call_policy = || self.may_yield(waiter.mode()) && self.policy.yields_to(waiter, other);
        catch_unwind(AssertUnwindSafe(call_policy)).map_err(|_| PolicyPanicked)
    }

    /// Returns the permit count of a semaphore, or `None` for other layouts.
    pub(crate) fn permits(&self) -> Option<usize> {
        if let Layout::Leases(permits) = self.layout { Some(permits) } else { None }
    }
}

impl fmt::Debug for QueueConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QueueConfig").field("layout", &self.layout).field("policy", &self.policy_name).finish()
    }
}
