//! Continuing the sequence numbers of imported parents.
//!
//! A parent's next number is the count of its creates, and no request can set it. If it is too low, numbers repeat
//! or new nodes sort before old ones. It is raised by creating and deleting a child repeatedly.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use zk_recipes::{Error, Framework, ZkPath, next_sequence_number};

use super::plan::{Action, Plan, PlanStep};
use crate::output::print_diagnostic;
use crate::walk::{SEQUENCE_DIGIT_COUNT, parse_sequence_suffix};

/// The number of sequence numbers that one import may skip.
const MAX_SKIPPED_NUMBERS: u64 = 2_000_000;
const MAX_SKIPPED_PER_TRANSACTION: usize = 500;
const MAX_TRANSACTION_BYTES: usize = 256 << 10;
/// The size of a create and a delete operation, excluding their paths.
const PAIR_OVERHEAD_BYTES: usize = 128;
/// At or above this value, ten digits in a name are more likely a Unix time than a sequence number.
const MIN_TIMESTAMP: u32 = 1_000_000_000;

/// The minimum next sequence number of each parent.
#[derive(Default)]
pub struct Sequences(BTreeMap<ZkPath, u32>);

impl Sequences {
    /// Uses each parent's recorded number, or one past the highest in its children's names if that is greater.
    pub fn from_plan(plan: &Plan) -> Self {
        let recorded = plan.steps.iter().filter_map(|step| Some((step.path.clone(), step.node.next_sequence?)));
        let recorded: BTreeMap<_, _> = recorded.collect();
        let mut required = recorded.clone();
        let mut ambiguous = BTreeMap::new();
        for PlanStep { path, .. } in &plan.steps {
            let Some((parent, number)) = path.parent().zip(parse_sequence_suffix(path.name())) else { continue };
            let is_recorded = recorded.contains_key(&parent);
            let prefix = &path.name()[..path.name().len() - SEQUENCE_DIGIT_COUNT];
            let is_delimited = !prefix.ends_with(char::is_alphanumeric) && number < MIN_TIMESTAMP;
            // Any name can end in ten digits. A number that could fail the import counts only in a sequential node.
            if prefix.starts_with("queue-") || u64::from(number) < MAX_SKIPPED_NUMBERS || (is_delimited && !is_recorded)
            {
                let next_number = required.entry(parent).or_default();
                *next_number = (*next_number).max(number + 1);
            } else if !is_recorded {
                ambiguous.insert(parent, path.name());
            }
        }
        for (parent, name) in ambiguous {
            print_diagnostic(format_args!(
                "the digits of {name} look like a timestamp or an id: \
                 the sequence of {parent} does not continue from them"
            ));
        }
        Self(required)
    }

    /// Fails if raising all counters would exceed `MAX_SKIPPED_NUMBERS`.
    pub async fn check_limit(&self, zk: &Framework, plan: &Plan<'_>) -> Result<()> {
        let mut new_child_counts = BTreeMap::<ZkPath, u32>::new();
        for PlanStep { path, .. } in plan.steps.iter().filter(|step| matches!(step.action, Action::Create)) {
            *new_child_counts.entry(path.parent().unwrap_or_else(ZkPath::root)).or_default() += 1;
        }
        let mut total_gap = 0;
        for (parent, required) in &self.0 {
            let new_child_count = new_child_counts.get(parent).copied().unwrap_or(0);
            if *required > new_child_count {
                total_gap += u64::from(read_gap(zk, parent, required - new_child_count).await?);
            }
            if total_gap > MAX_SKIPPED_NUMBERS {
                bail!(
                    "the sequence numbers of {parent} continue at {required}, and an import can skip at most \
                     {MAX_SKIPPED_NUMBERS} in total; pass --no-sequences to restart them"
                );
            }
        }
        Ok(())
    }

    pub async fn raise_counters(&self, zk: &Framework) -> Result<()> {
        for (parent, required) in &self.0 {
            match raise_counter(zk, parent, *required).await {
                // Only a parent that existed before the import can deny this.
                Err(Error::Transaction { cause, .. }) if matches!(*cause, Error::NoAuth { .. }) => print_diagnostic(
                    format_args!("cannot raise the next sequence number of {parent} to {required}: permission denied"),
                ),
                result => result.with_context(|| format!("cannot raise the next sequence number of {parent}"))?,
            }
        }
        Ok(())
    }
}

/// Returns how far the counter of `parent` is below `required`, or 0 if `parent` is unreadable.
async fn read_gap(zk: &Framework, parent: &ZkPath, required: u32) -> Result<u32, Error> {
    match zk.exists(parent).await {
        Err(Error::NoAuth { .. }) => Ok(0),
        stat => Ok(required.saturating_sub(stat?.as_ref().map_or(0, next_sequence_number))),
    }
}

async fn raise_counter(zk: &Framework, parent: &ZkPath, required: u32) -> Result<(), Error> {
    let filler = parent.join("zkr-import-filler")?;
    let pair_bytes = 2 * (zk.root().as_str().len() + filler.as_str().len()) + PAIR_OVERHEAD_BYTES;
    let max_pair_count = (MAX_TRANSACTION_BYTES / pair_bytes).clamp(1, MAX_SKIPPED_PER_TRANSACTION);
    let mut gap = read_gap(zk, parent, required).await? as usize;
    while gap > 0 {
        let pair_count = gap.min(max_pair_count);
        let mut transaction = zk.transaction();
        for _ in 0..pair_count {
            transaction = transaction.create(&filler, "").delete(&filler, None);
        }
        transaction.idempotent().await?;
        gap -= pair_count;
    }
    Ok(())
}
