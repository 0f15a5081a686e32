//! Keeps the stored plan up to date. Every member does so, after a delay that grows with its rank by id. So there is
//! normally one write per change, and a member that cannot write delays the plan only briefly.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::{FutureExt, StreamExt};

use super::context::ShardContext;
use super::member_info::MemberInfo;
use super::plan::Plan;
use super::planner::{compute_plan, compute_weights};
use crate::time::{Instant, sleep, with_timeout};
use crate::{Decoded, Error, Members, Result, Watch};

/// The delay of the second member. It is added again each time that the rank doubles.
const RANK_DELAY: Duration = Duration::from_millis(400);

pub(super) struct PlanWriter {
    pub context: ShardContext,
    pub id: String,
    pub members: Members,
    pub plan: Watch<Decoded<Arc<Plan>>>,
    /// The number of shards in the last valid plan, with which a deleted or malformed one is restored.
    pub shard_count: usize,
    /// The number of shards that this member was configured with.
    pub configured_count: usize,
    /// Since when each member of the plan is known to be absent.
    pub absence_times: BTreeMap<String, Instant>,
}

impl PlanWriter {
    /// Returns `Ok` once the handle is closed. After an error, it can be called again.
    pub async fn run(&mut self) -> Result<()> {
        let inputs = self.members.watch().combine(&self.plan);
        let mut changes = inputs.combine(&inputs.staleness()).stream();
        loop {
            let change = with_timeout(self.get_remaining_delay(), changes.next()).await;
            let is_closed = change.is_some_and(|inputs| inputs.is_none());
            if is_closed {
                return Ok(());
            }
            let rank = self.members.all().iter().take_while(|member| member.id() < self.id.as_str()).count();
            sleep(RANK_DELAY * (rank + 1).next_power_of_two().ilog2()).await;
            while let Some(Some(_)) = changes.next().now_or_never() {}
            if inputs.is_stale() {
                self.absence_times.clear();
                continue;
            }
            let cached_plan = self.plan.get().ok().flatten();
            if self.compute_change(cached_plan.as_deref()).is_some() {
                self.write_plan().await?;
            }
        }
    }

    /// Returns the time until the next absent member is no longer awaited.
    fn get_remaining_delay(&self) -> Duration {
        let delay = get_rebalance_delay(&self.parse_members());
        let remaining_delays = self.absence_times.values().map(|time| delay.saturating_sub(time.elapsed()));
        remaining_delays.min().unwrap_or(Duration::MAX).max(RANK_DELAY / 4)
    }

    /// The members are read after the plan, so that a lagging server cannot make this undo another member's write.
    async fn write_plan(&mut self) -> Result<()> {
        let zk = self.context.zk.clone();
        let path = self.context.get_plan_path();
        let node = match zk.get(&path).await {
            Err(Error::NoNode { .. }) => None,
            node => Some(node?),
        };
        self.members.watch().sync().await?;
        let old_plan = node.as_ref().and_then(|node| Plan::parse(&node.data).ok());
        let Some(plan) = self.compute_change(old_plan.as_ref()) else { return Ok(()) };
        // Otherwise this process could not join again after all nodes were deleted.
        if node.is_none() && plan.shard_count != self.configured_count {
            let counts = zk.create(self.context.get_previous_counts_path()).data(self.configured_count.to_string());
            counts.with_parents().if_absent().await?;
        }
        let outcome = match node {
            Some(node) => zk.set(&path, plan.to_string()).version(node.stat.version).await.map(drop),
            None => zk.create(&path).data(plan.to_string()).with_parents().if_absent().await.map(drop),
        };
        match outcome {
            // Another write has changed the plan, which causes the next check.
            Err(Error::BadVersion { .. } | Error::NoNode { .. }) => Ok(()),
            outcome => outcome,
        }
    }

    /// Returns the plan that should replace `old_plan`, if it differs.
    fn compute_change(&mut self, old_plan: Option<&Plan>) -> Option<Plan> {
        let old_plan = old_plan.filter(|plan| self.context.check_shard_count(plan.shard_count).is_ok());
        let empty_plan = Plan::empty(self.shard_count);
        let base = old_plan.unwrap_or(&empty_plan);
        self.shard_count = base.shard_count;
        let members = self.parse_members();
        let absent_shares = base.shares.iter().filter(|(id, share)| !members.contains_key(*id) && !share.is_empty());
        let get_absence_time = |id: &String| self.absence_times.get(id).copied().unwrap_or_else(Instant::now);
        self.absence_times = absent_shares.map(|(id, _)| (id.clone(), get_absence_time(id))).collect();
        let delay = get_rebalance_delay(&members);
        let awaited = self.absence_times.iter().filter(|(_, time)| time.elapsed() < delay);
        let reserved_ids: BTreeSet<_> = awaited.map(|(id, _)| id.clone()).collect();
        let plan = compute_plan(base, &compute_weights(&members), &reserved_ids);
        (!members.is_empty() && old_plan != Some(&plan)).then_some(plan)
    }

    fn parse_members(&self) -> BTreeMap<String, MemberInfo> {
        self.members.all().iter().map(|member| (member.id().into(), MemberInfo::parse(member.data()))).collect()
    }
}

/// Returns the longest delay of `members`, or zero if one is of the previous release, which would not respect it.
fn get_rebalance_delay(members: &BTreeMap<String, MemberInfo>) -> Duration {
    let delays: Option<Vec<_>> = members.values().map(|info| info.weight.and(Some(info.rebalance_delay))).collect();
    delays.into_iter().flatten().max().unwrap_or_default()
}
