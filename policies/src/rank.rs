//! Fairness policies that sort contenders by a key. A sort order has no cycle, so they cannot deadlock.

use std::fmt;
use std::io::Write;

use crate::{Contender, FairnessPolicy, Mode};

/// A policy that grants the lowest rank first, and equal ranks in order of arrival. It cannot deadlock.
///
/// Readers still share the lock: a waiter yields only to contenders that it conflicts with.
///
/// ```
/// # use zk_recipes_policies::{Contender, RankPolicy};
/// // Each caller passes its deadline as its priority.
/// let earliest_deadline_first = RankPolicy::new("deadline", |contender: &Contender| contender.priority());
/// ```
#[derive(Clone)]
pub struct RankPolicy<F> {
    name: String,
    compute_rank: F,
}

impl<F, R> RankPolicy<F>
where
    F: Fn(&Contender) -> R + Send + Sync + 'static,
    R: Ord,
{
    /// Creates a policy with this [`name`](FairnessPolicy::name). `compute_rank` must depend only on its argument, and
    /// be the same in all processes that use `name`.
    pub fn new(name: impl Into<String>, compute_rank: F) -> Self {
        Self { name: name.into(), compute_rank }
    }
}

impl<F, R> FairnessPolicy for RankPolicy<F>
where
    F: Fn(&Contender) -> R + Send + Sync + 'static,
    R: Ord,
{
    fn name(&self) -> &str {
        &self.name
    }

    fn may_yield(&self, _: Mode) -> bool {
        true
    }

    fn yields_to(&self, waiter: &Contender, other: &Contender) -> bool {
        yields_by_rank(waiter, other, &self.compute_rank)
    }
}

impl<F> fmt::Debug for RankPolicy<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RankPolicy").field(&self.name).finish()
    }
}

/// Grants the highest priority first, and equal priorities in order of arrival. Low priorities may starve.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PriorityFirst;

impl FairnessPolicy for PriorityFirst {
    fn name(&self) -> &str {
        "priorityfirst"
    }

    fn may_yield(&self, _: Mode) -> bool {
        true
    }

    fn yields_to(&self, waiter: &Contender, other: &Contender) -> bool {
        yields_by_rank(waiter, other, |contender| -i64::from(contender.priority()))
    }
}

/// Ranks a contender as if it had arrived `tickets_per_priority` tickets earlier for each level of its priority.
/// Starvation-free: a waiter yields to a later arrival only if their tickets differ by less than `tickets_per_priority`
/// times the difference of their priorities.
///
/// Every node that is created in the lock path consumes a [ticket](Contender::ticket), so a contender that waits
/// consumes two or three.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct PriorityWithAging {
    tickets_per_priority: u32,
    /// `aging` and the digits of `tickets_per_priority`, padded with NUL. Inline, so that `Fairness` is `Copy`.
    name: [u8; 16],
}

impl PriorityWithAging {
    /// Creates the policy. All processes must pass the same `tickets_per_priority`, which is part of its name.
    pub fn new(tickets_per_priority: u32) -> Self {
        let mut name = [0; 16];
        write!(&mut name[..], "aging{tickets_per_priority}").expect("a u32 has at most 10 digits");
        Self { tickets_per_priority, name }
    }

    /// Returns the number of tickets that one level of priority is worth.
    pub fn tickets_per_priority(&self) -> u32 {
        self.tickets_per_priority
    }
}

impl FairnessPolicy for PriorityWithAging {
    fn name(&self) -> &str {
        str::from_utf8(&self.name).expect("the name is ASCII").trim_end_matches('\0')
    }

    fn may_yield(&self, _: Mode) -> bool {
        true
    }

    fn yields_to(&self, waiter: &Contender, other: &Contender) -> bool {
        yields_by_rank(waiter, other, |contender| {
            let ticket_offset = i128::from(contender.priority()) * i128::from(self.tickets_per_priority);
            i128::from(contender.ticket()) - ticket_offset
        })
    }
}

impl fmt::Debug for PriorityWithAging {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PriorityWithAging").field(&self.tickets_per_priority).finish()
    }
}

fn yields_by_rank<R: Ord>(waiter: &Contender, other: &Contender, compute_rank: impl Fn(&Contender) -> R) -> bool {
    let get_sort_key = |contender: &Contender| (compute_rank(contender), contender.ticket());
    waiter.mode().conflicts_with(other.mode()) && get_sort_key(other) < get_sort_key(waiter)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// These names are stored in ZooKeeper, and each must always identify the same relation.
    #[test]
    fn policy_names_are_pinned() {
        assert_eq!(PriorityFirst.name(), "priorityfirst");
        assert_eq!(PriorityWithAging::new(0).name(), "aging0");
        assert_eq!(PriorityWithAging::new(u32::MAX).name(), "aging4294967295");
    }

    #[test]
    fn aging_waiter_yields_to_higher_priority_only_within_its_ticket_offset() {
        let policy = PriorityWithAging::new(10);
        let waiter = Contender::new(Mode::Write, 100, 1);
        assert!(policy.yields_to(&waiter, &Contender::new(Mode::Write, 119, 3)));
        assert!(!policy.yields_to(&waiter, &Contender::new(Mode::Write, 120, 3)));
    }

    #[test]
    fn extreme_priorities_and_tickets_do_not_overflow() {
        let lowest = Contender::new(Mode::Write, i32::MAX, i32::MIN);
        let highest = Contender::new(Mode::Write, 0, i32::MAX);
        let policies: [&dyn FairnessPolicy; 2] = [&PriorityFirst, &PriorityWithAging::new(u32::MAX)];
        for policy in policies {
            assert!(policy.yields_to(&lowest, &highest));
            assert!(!policy.yields_to(&highest, &lowest));
        }
    }
}
