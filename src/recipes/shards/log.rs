//! A member's log events: one for each new plan, and one when it holds all of its assigned shards.

use std::collections::BTreeSet;
use std::fmt;

use tokio::sync::watch;

use super::plan::Plan;
use crate::ZkPath;

const MAX_LISTED_ITEMS: usize = 32;

pub(super) fn log_plan_change(path: &ZkPath, id: &str, old: &Plan, new: &Plan) {
    let format_members_only_in =
        |plan: &Plan, other: &Plan| format_list(plan.shares.keys().filter(|id| !other.shares.contains_key(*id)));
    let old_share = old.shares.get(id).cloned().unwrap_or_default();
    let new_share = new.shares.get(id).cloned().unwrap_or_default();
    tracing::info!(
        plan = %path,
        member = id,
        joined = %format_members_only_in(new, old),
        left = %format_members_only_in(old, new),
        gaining = %format_list(new_share.difference(&old_share)),
        releasing = %format_list(old_share.difference(&new_share)),
        "the shards have a new plan"
    );
}

/// Logs whenever `held` covers a new `share`. The share is empty during an outage, so this also logs the recovery.
pub(super) async fn log_held_shares(
    path: &ZkPath,
    id: &str,
    mut share: watch::Receiver<BTreeSet<usize>>,
    mut held: watch::Receiver<BTreeSet<usize>>,
) {
    let mut logged = BTreeSet::new();
    loop {
        let assigned = share.borrow_and_update().clone();
        if assigned.is_empty() {
            logged.clear();
        }
        tokio::select! {
            biased;
            changed = share.changed() => if changed.is_err() { return },
            Ok(_) = held.wait_for(|held| assigned.is_subset(held)), if assigned != logged => {
                tracing::info!(
                    plan = %path,
                    member = id,
                    shards = %format_list(assigned.iter()),
                    "holding all assigned shards"
                );
                logged = assigned.clone();
            }
        }
    }
}

fn format_list(mut items: impl Iterator<Item: fmt::Debug>) -> String {
    let first: Vec<_> = items.by_ref().take(MAX_LISTED_ITEMS).collect();
    match items.count() {
        0 => format!("{first:?}"),
        remaining_count => format!("{first:?} and {remaining_count} more"),
    }
}
