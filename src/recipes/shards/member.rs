//! The background task of one member, which follows the plan and keeps it up to date.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::StreamExt;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::holder::{MemberState, RETRY_DELAY};
use super::log::{log_held_shares, log_plan_change};
use super::member_info::MemberInfo;
use super::plan::Plan;
use super::plan_writer::PlanWriter;
use crate::recipes::supervision::is_transient;
use crate::time::sleep;
use crate::{Decoded, Error, PersistentNode, Result, Watch};

pub(super) struct MemberTask {
    pub state: Arc<MemberState>,
    pub info: MemberInfo,
    pub node: PersistentNode,
    pub plan_writer: PlanWriter,
}

impl MemberTask {
    /// Runs until `stop` is cancelled or the handle is closed, and then leaves the group.
    pub async fn run(self, stop: CancellationToken) -> Result<()> {
        let Self { state, info, node, plan_writer } = self;
        let plan_path = state.context.get_plan_path();
        let plan = plan_writer.plan.clone();
        tokio::select! {
            () = stop.cancelled() => {}
            () = maintain_plan(&state, plan_writer) => {}
            () = follow_plan(&state, &plan) => {}
            never = state.health.publish_changes(&node, &info) => match never {},
            () = log_held_shares(&plan_path, &state.id, state.share.subscribe(), state.held.subscribe()) => {}
        }
        state.offers.close_channel();
        node.close().await
    }
}

async fn maintain_plan(state: &MemberState, mut plan_writer: PlanWriter) {
    while let Err(error) = plan_writer.run().await {
        if matches!(error, Error::Closed) {
            return;
        }
        if !is_transient(&error) {
            state.report_error(error);
        }
        sleep(RETRY_DELAY).await;
    }
}

/// Runs a task for each shard that `plan` assigns to the member. Dropping the future unassigns them all.
async fn follow_plan(state: &Arc<MemberState>, plan: &Watch<Decoded<Arc<Plan>>>) {
    let mut plans = plan.combine(&plan.staleness()).stream();
    let mut assignments = BTreeMap::<usize, DropGuard>::new();
    let mut logged_plan = Arc::new(Plan::empty(0));
    while let Some((plan, is_stale)) = plans.next().await {
        let plan = plan.ok().flatten().filter(|_| !is_stale);
        let is_stale = plan.is_none();
        let mut share = plan.as_ref().and_then(|plan| plan.shares.get(&state.id)).cloned().unwrap_or_default();
        if let Some(plan) = plan {
            share.retain(|index| *index < plan.shard_count);
            assignments.retain(|index, _| share.contains(index));
            for &index in &share {
                assignments.entry(index).or_insert_with(|| spawn_shard_task(state, index));
            }
            if plan != logged_plan {
                log_plan_change(&state.context.get_plan_path(), &state.id, &logged_plan, &plan);
                logged_plan = plan;
            }
        }
        state.share.send_replace(share);
        // Each change wakes the task of every shard.
        state.is_plan_stale.send_if_modified(|current| std::mem::replace(current, is_stale) != is_stale);
    }
}

/// Dropping the result unassigns the shard.
fn spawn_shard_task(state: &Arc<MemberState>, index: usize) -> DropGuard {
    let unassigned = CancellationToken::new();
    state.context.zk.runtime().spawn(state.clone().run_shard(index, unassigned.clone()));
    unassigned.drop_guard()
}
