//! Ends the hold on items, in batches: acknowledges them, retries them, or moves them to a dead-letter queue.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::context::QueueContext;
use super::item::{Item, encode_item};
use super::item_lock::{ItemLock, LOCK_VERSION};
use super::record::AttemptRecord;
use crate::recipes::batcher::{Batcher, MAX_BATCH_WEIGHT};
use crate::{Error, NewNode, Result, Transaction, ZkPath};

const MAX_SETTLEMENTS_PER_BATCH: usize = 256;
/// The offset of the item's own step among those of [`add_settlement_steps`]. Earlier ones prove ownership.
const ITEM_STEP: usize = 3;

#[derive(Clone)]
pub(super) enum Action {
    /// Removes the message. `remaining_data` has the item's other messages, if there are any.
    Remove {
        remaining_data: Option<Arc<[u8]>>,
        dead_letter: Option<DeadLetter>,
    },
    Retry {
        delay: Duration,
    },
    /// Unlocks an item that no handler has received, and uncounts the attempt.
    Release,
    /// Deletes the lock and the record of an item that another client has deleted.
    CleanUp,
}

#[derive(Clone)]
pub(super) struct DeadLetter {
    pub queue_path: ZkPath,
    pub message: Arc<[u8]>,
}

pub(super) struct Settlement {
    lock: Arc<ItemLock>,
    action: Action,
}

/// Shared by the tasks of one consumer.
pub(super) type SettlementBatcher = Batcher<Settlement, ()>;

/// Applies `action` exactly once, if `lock` is still held. Otherwise fails with [`Error::Lost`].
pub(super) async fn settle_item(batcher: &Arc<SettlementBatcher>, lock: &Arc<ItemLock>, action: Action) -> Result<()> {
    let queue = lock.queue.clone();
    let action = if lock.is_item_deleted() { Action::CleanUp } else { action };
    let weight = action.count_data_bytes().max(MAX_BATCH_WEIGHT / MAX_SETTLEMENTS_PER_BATCH);
    let settlement = Settlement { lock: lock.clone(), action };
    let write = move |settlements| write_batch(queue.clone(), settlements);
    batcher.submit(&lock.queue.zk, &lock.path, (settlement, weight), write).await
}

impl Action {
    /// Returns true if an item with this name may be available to other consumers afterwards.
    pub fn retains_item(&self) -> bool {
        matches!(
            self,
            Self::Retry { .. } | Self::Release | Self::CleanUp | Self::Remove { remaining_data: Some(_), .. }
        )
    }

    fn count_data_bytes(&self) -> usize {
        let Self::Remove { remaining_data, dead_letter } = self else { return 0 };
        let message = dead_letter.as_ref().map(|dead_letter| &dead_letter.message);
        remaining_data.iter().chain(message).map(|data| data.len()).sum()
    }
}

/// Adds the steps of `action`. They fail unless `lock` is still held.
pub(super) fn add_settlement_steps<'a>(
    transaction: Transaction<'a>,
    lock: &ItemLock,
    action: &Action,
) -> Transaction<'a> {
    let transaction = transaction.check(&lock.marker.path, None).delete(lock.get_lock_path(), LOCK_VERSION);
    let record_path = lock.queue.get_record_path(&lock.item.name);
    let record = lock.record;
    let retained_record = match action {
        Action::Retry { delay } => record.with_retry_delay(*delay),
        // The record is not deleted, because its next version must differ from that of this take.
        Action::Release => AttemptRecord { attempt_count: record.attempt_count - 1, ..record },
        Action::CleanUp => return transaction.delete(record_path, record.version),
        Action::Remove { remaining_data, dead_letter } => {
            let transaction = transaction.delete(record_path, record.version);
            let transaction = match remaining_data {
                Some(data) => transaction.set(&lock.path, data, lock.item_version),
                None => transaction.delete(&lock.path, lock.item_version),
            };
            let Some(DeadLetter { queue_path, message }) = dead_letter else { return transaction };
            let prefix = Item::format_prefix(lock.item.priority, None).unwrap_or_default();
            let item = NewNode::new(queue_path.child(&prefix)).data(encode_item(message)).sequential();
            return transaction.create_node(item);
        }
    };
    let transaction = transaction.set(record_path, retained_record.format_data(), record.version);
    match lock.item_version {
        Some(version) => transaction.check(&lock.path, version),
        None => transaction,
    }
}

/// Returns one result per settlement. One that fails is left out, and the others are sent again.
async fn write_batch(queue: Arc<QueueContext>, settlements: Vec<Settlement>) -> Vec<Result<()>> {
    let mut results = vec![Ok(()); settlements.len()];
    let mut pending: VecDeque<_> = settlements.into_iter().enumerate().collect();
    let mut max_count = pending.len();
    let mut has_unlocked_items = false;
    while !pending.is_empty() {
        let count = max_count.min(pending.len());
        let mut transaction = queue.zk.transaction();
        let mut first_steps = Vec::with_capacity(count);
        for (_, Settlement { lock, action }) in pending.range(..count) {
            first_steps.push(transaction.step_count());
            transaction = add_settlement_steps(transaction, lock, action);
        }
        let (failed_range, error) = match transaction.exactly_once().without_recovered_results().await {
            Ok(_) => {
                has_unlocked_items |= pending.drain(..count).any(|(_, settlement)| settlement.action.retains_item());
                continue;
            }
            Err(Error::TooLarge { .. }) if count > 1 => {
                max_count = count / 2;
                continue;
            }
            Err(Error::Transaction { step, cause }) => {
                let index = first_steps.partition_point(|first_step| *first_step <= step) - 1;
                match pending[index].1.handle_step_error(step - first_steps[index], *cause).await {
                    Ok(()) => continue,
                    // Smaller transactions keep the bytes linear when many tasks are lost together.
                    Err(error) => {
                        max_count = (2 * index).max(16);
                        (index..index + 1, error)
                    }
                }
            }
            Err(error) => (0..count, error),
        };
        for (result_index, _) in pending.drain(failed_range) {
            results[result_index] = Err(error.clone());
        }
    }
    if has_unlocked_items {
        queue.notify_peers().await;
    }
    results
}

impl Settlement {
    /// Handles the failure of its step at `offset`. Returns `Ok` if it should be sent again.
    async fn handle_step_error(&mut self, offset: usize, cause: Error) -> Result<()> {
        match (cause, &self.action) {
            // An operator, or a Curator consumer that takes no locks, has deleted the item.
            (Error::NoNode { .. }, _) if offset == ITEM_STEP => self.action = Action::CleanUp,
            (Error::NoNode { .. } | Error::BadVersion { .. }, _) if offset <= ITEM_STEP => {
                return Err(self.lock.build_lost_error());
            }
            (Error::NoNode { .. }, Action::Remove { dead_letter: Some(dead_letter), .. }) => {
                self.lock.queue.create_parent(&dead_letter.queue_path).await?;
            }
            (error, _) => return Err(error),
        }
        Ok(())
    }
}
