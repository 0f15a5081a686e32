//! The priorities that a check gives to contenders.

use std::ops::RangeInclusive;

/// The priorities of simulated tasks, unless the check sets others.
const DEFAULT_RANGE: RangeInclusive<i32> = -100..=100;
/// By default, a policy may panic for a priority of a greater magnitude, as on an arithmetic overflow.
const MAX_REQUIRED_MAGNITUDE: u32 = 10_000;

/// The range that the user has set, if any.
#[derive(Clone, Debug, Default)]
pub(super) struct Priorities(pub Option<RangeInclusive<i32>>);

impl Priorities {
    /// Returns the priorities of simulated tasks.
    pub fn get_simulated_range(&self) -> RangeInclusive<i32> {
        self.0.clone().unwrap_or(DEFAULT_RANGE)
    }

    /// Returns the allowed priority that is nearest to 0.
    pub fn get_origin(&self) -> i32 {
        self.clamp(0)
    }

    /// Returns the allowed priority that is nearest to `offset` from the origin.
    pub fn get_at_offset(&self, offset: i64) -> i32 {
        self.clamp(i64::from(self.get_origin()) + offset)
    }

    /// Returns true if a panic of the policy for `priority` is a violation.
    pub fn is_required(&self, priority: i32) -> bool {
        self.0.is_some() || priority.unsigned_abs() <= MAX_REQUIRED_MAGNITUDE
    }

    fn clamp(&self, priority: i64) -> i32 {
        let (min, max) = self.0.clone().map_or((i32::MIN, i32::MAX), RangeInclusive::into_inner);
        priority.clamp(min.into(), max.into()) as i32
    }
}
