//! Applying a plan.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow};
use futures::{StreamExt, TryStreamExt, stream};
use zk_recipes::{Acl, AuthId, Error, Framework, NewNode, Permission, Transaction, ZkPath};

use super::plan::{Action, Plan, PlanStep, get_temporary_permission};
use super::sequence::Sequences;
use crate::progress::Progress;
use crate::signals::Signals;
use crate::walk::MAX_IN_FLIGHT;

/// The size limit of one transaction, unless it has only one operation.
const MAX_BATCH_BYTES: usize = 256 << 10;
/// The size of an operation, excluding its path, data and ACL.
const STEP_OVERHEAD_BYTES: usize = 200;

/// Returns true if a new node's ACL could deny creating its children. It then has a temporary entry until the end.
fn needs_temporary_entry(plan: &Plan, PlanStep { path, node, action }: &PlanStep) -> bool {
    matches!(action, Action::Create) && !path.is_root() && plan.parents.contains(*path) && node.is_protected()
}

/// Returns true if private data is written to a node with a different ACL. The node then gets the file's ACL first.
fn needs_acl_first(PlanStep { path, node, action }: &PlanStep) -> bool {
    match action {
        // The root of a namespace, which is created on demand.
        Action::Create => path.is_root() && node.is_private(),
        Action::Replace { data_differs, acl_differs, .. } => *data_differs && *acl_differs && node.is_private(),
        _ => false,
    }
}

/// Writes the nodes, and then sets the ACLs of all written nodes, even after an error or a signal.
pub async fn apply_plan(zk: &Framework, plan: &Plan<'_>, sequences: &Sequences) -> Result<()> {
    let mut signals = Signals::install_handlers()?;
    let mut sent_count = 0;
    let write_all = async {
        restrict_overwritten_nodes(zk, plan).await?;
        write_nodes(zk, plan, &mut sent_count).await?;
        sequences.raise_counters(zk).await
    };
    let write_result = tokio::select! {
        result = write_all => result,
        signal = signals.recv() => Err(anyhow!("interrupted by {signal}")),
    };
    let finalize = async {
        if write_result.is_err() {
            remove_sealed_subtrees(zk, plan, sent_count).await?;
        }
        set_final_acls(zk, plan, sent_count).await
    };
    match (finalize.await, write_result) {
        (Ok(()), result) => result.context("the import is incomplete, and the written nodes have the file's ACLs"),
        (Err(error), result) => {
            let cause = result.err().unwrap_or_else(|| error.into());
            Err(cause.context("the import is incomplete, and some ACLs differ from the file's; run it again"))
        }
    }
}

async fn restrict_overwritten_nodes(zk: &Framework, plan: &Plan<'_>) -> Result<(), Error> {
    let updates = plan.steps.iter().filter(|step| needs_acl_first(step)).map(|PlanStep { path, node, .. }| {
        let temporary_entry = Acl::new(Permission::ALL, AuthId::authed());
        zk.set_acl(path, node.acl.iter().flatten().cloned().chain([temporary_entry])).into_future()
    });
    stream::iter(updates).buffered(MAX_IN_FLIGHT).map_ok(drop).try_collect().await
}

/// Deletes the sealed parents that the first `sent_count` steps have created, and their descendants.
/// With its final ACL, such a parent could never be completed or deleted.
async fn remove_sealed_subtrees(zk: &Framework, plan: &Plan<'_>, sent_count: usize) -> Result<(), Error> {
    let mut created = BTreeSet::new();
    for step @ PlanStep { path, node, .. } in &plan.steps[..sent_count] {
        let is_below_sealed = path.parent().is_some_and(|parent| created.contains(&parent));
        if is_below_sealed || (needs_temporary_entry(plan, step) && node.is_sealed()) {
            created.insert(*path);
        }
    }
    let get_depth = |path: &ZkPath| path.as_str().matches('/').count();
    let mut paths = Vec::from_iter(created);
    paths.sort_by_key(|path| Reverse(get_depth(path)));
    for level in paths.chunk_by(|a, b| get_depth(a) == get_depth(b)) {
        let mut results = stream::iter(level).map(|path| zk.delete(path).into_future()).buffered(MAX_IN_FLIGHT);
        while let Some(result) = results.next().await {
            // After any other error, the node stays and gets its final ACL.
            if let Err(error @ Error::ConnectionLoss { .. }) = result {
                return Err(error);
            }
        }
    }
    Ok(())
}

/// Keeps `sent_count` at the number of steps that may have been applied.
async fn write_nodes(zk: &Framework, plan: &Plan<'_>, sent_count: &mut usize) -> Result<()> {
    for parent in plan.missing_parents.iter().filter(|parent| !parent.is_root()) {
        zk.create(parent).with_parents().if_absent().await?;
    }
    let mut progress = Progress::new("imported");
    while *sent_count < plan.steps.len() {
        let batch_start = *sent_count;
        let mut batch = zk.transaction();
        let mut batch_bytes = 0;
        for step @ PlanStep { path, node, .. } in &plan.steps[batch_start..] {
            batch_bytes += STEP_OVERHEAD_BYTES + zk.root().as_str().len() + node.estimate_size(path);
            if batch_bytes > MAX_BATCH_BYTES && *sent_count > batch_start {
                break;
            }
            batch = add_step(batch, plan, step);
            *sent_count += 1;
        }
        if let Err(error) = batch.await {
            if !matches!(error, Error::OutcomeUnknown { .. }) {
                *sent_count = batch_start;
            }
            return Err(error.into());
        }
        progress.report_count(*sent_count);
    }
    Ok(())
}

fn add_step(
    batch: Transaction<'static>,
    plan: &Plan,
    step @ PlanStep { path, node, action }: &PlanStep,
) -> Transaction<'static> {
    match (action, &node.acl) {
        // The root of a namespace, which is created on demand.
        (Action::Create, _) if path.is_root() => batch.set(path, &node.data, 0),
        (Action::Create, None) => batch.create(path, &node.data),
        (Action::Create, Some(acl)) => {
            let temporary_entry =
                needs_temporary_entry(plan, step).then(|| Acl::new(get_temporary_permission(), AuthId::authed()));
            batch.create_node(NewNode::new(path).data(&node.data).acl(acl.iter().cloned().chain(temporary_entry)))
        }
        (Action::Replace { stat, data_differs: true, .. }, _) => batch.set(path, &node.data, stat.version),
        _ => batch,
    }
}

/// Sets the file's ACL wherever the first `sent_count` steps, or an earlier import, have left a different one.
/// Continues after an error, and returns the first error.
async fn set_final_acls(zk: &Framework, plan: &Plan<'_>, sent_count: usize) -> Result<(), Error> {
    let updates = plan.steps.iter().enumerate().filter_map(|(index, step @ PlanStep { path, node, action })| {
        let acl_version = match action {
            Action::FinalizeAcl => 0,
            _ if needs_acl_first(step) => -1,
            _ if index >= sent_count => return None,
            Action::Create if path.is_root() || needs_temporary_entry(plan, step) => 0,
            Action::Replace { stat, acl_differs: true, .. } => stat.aversion,
            _ => return None,
        };
        Some(zk.set_acl(path, node.acl.clone()?).version(acl_version).into_future())
    });
    let mut results = stream::iter(updates).buffered(MAX_IN_FLIGHT);
    let mut first_error = None;
    while let Some(result) = results.next().await {
        match result {
            Ok(_) | Err(Error::NoNode { .. }) => {}
            // Each further update would wait for the retry policy too.
            Err(error @ Error::ConnectionLoss { .. }) => return Err(error),
            Err(error) => {
                first_error.get_or_insert(error);
            }
        }
    }
    first_error.map_or(Ok(()), Err)
}
