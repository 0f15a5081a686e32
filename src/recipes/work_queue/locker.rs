//! Locks items, counts their attempts, and reads them.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use futures::future::try_join_all;

use super::context::QueueContext;
use super::dispatch::Offer;
use super::index::Candidate;
use super::item::{Contents, decode_item};
use super::item_lock::{ItemLock, LockedItem, OwnerMarker};
use super::record::AttemptRecord;
use crate::session::{Lease, Term};
use crate::{Error, NodeData, Result, Stat, StepResult, Transaction, ZkPath, host_and_pid};

const STEPS_PER_ITEM: usize = 4;
/// The offsets, among an item's steps, of those that set its lock, check it, and write its record.
const LOCK_STEP: usize = 1;
const CHECK_STEP: usize = 2;
const RECORD_STEP: usize = 3;
/// After this many items of an offer were unavailable, the others are not attempted.
const MAX_MISSES: usize = 4;
/// Bounds the steps that give a recreated record its previous version.
const RECORD_VERSION_MODULUS: i32 = 64;

pub(super) struct ItemLocker {
    queue: Arc<QueueContext>,
    marker: Option<Arc<OwnerMarker>>,
    holder_data: String,
    /// Each transaction stores its number in the marker, which shows whether it has committed.
    transaction_number: u64,
}

/// The stats of the nodes that a take has written for one item.
struct LockStats {
    lock: Stat,
    record: Stat,
}

impl ItemLocker {
    pub fn new(queue: Arc<QueueContext>) -> Self {
        Self { queue, marker: None, holder_data: host_and_pid(), transaction_number: 0 }
    }

    /// Locks those of `candidates` that are still available, and counts an attempt for each. They are from `offer`, if
    /// there is one. This must not be cancelled.
    pub async fn lock_items(
        &mut self,
        mut candidates: Vec<Candidate>,
        offer: Option<&mut Offer>,
    ) -> Result<Vec<LockedItem>> {
        let queue = self.queue.clone();
        let lease_requirement = Arc::new(queue.locks.session().require_lease());
        let read_paths: Vec<_> = candidates.iter().map(|candidate| queue.get_item_path(&candidate.item.name)).collect();
        let (stats, reads) =
            tokio::join!(self.create_locks(&mut candidates, offer), queue.background.get_many(&read_paths));
        let stats = stats?;
        let Some(marker) = &self.marker else { return Ok(Vec::new()) };
        let first_lock = stats.iter().flatten().next().map(|stats| &stats.lock);
        let Some((lease, term)) = wait_for_lease(&queue, first_lock).await else {
            return Ok(Vec::new());
        };
        let reads = reads.unwrap_or_else(|error| vec![Err(error); read_paths.len()]);
        let mut reads = read_paths.into_iter().zip(reads);
        let mut locked_items = Vec::new();
        for (Candidate { item, record }, stats) in candidates.into_iter().zip(stats) {
            let read = reads.find(|(path, _)| path.name() == &*item.name);
            let Some(((path, read), stats)) = read.zip(stats) else { continue };
            let (contents, item_stat) = decode_or_read_again(&queue, &path, read).await;
            // A record that is older than the item's data has counted the attempts of another message.
            let is_record_obsolete = item_stat.is_some_and(|stat| stat.mzxid > stats.record.czxid);
            let lock = ItemLock {
                queue: queue.clone(),
                item,
                path,
                item_version: item_stat.map(|stat| stat.version),
                is_item_deleted: AtomicBool::new(is_record_obsolete),
                record: AttemptRecord::count_attempt(record),
                marker: marker.clone(),
                stat: stats.lock,
                lease: lease.clone(),
                term,
            };
            let contents = if is_record_obsolete { Ok(Contents::Empty) } else { contents };
            locked_items.push(LockedItem { lock, contents, lease_requirement: lease_requirement.clone() });
        }
        Ok(locked_items)
    }

    /// Removes the unavailable items from `candidates`. Returns the stats of each other one, if its lock still
    /// exists.
    async fn create_locks(
        &mut self,
        candidates: &mut Vec<Candidate>,
        mut offer: Option<&mut Offer>,
    ) -> Result<Vec<Option<LockStats>>> {
        let mut miss_count = 0;
        let mut unreadable_names = HashSet::new();
        let mut recreated_names = HashSet::new();
        while !candidates.is_empty() && miss_count < MAX_MISSES {
            let (mut transaction, marker) = self.start_transaction();
            if let Some(request_path) = offer.as_ref().and_then(|offer| offer.request_path()) {
                transaction = transaction.delete(request_path, None);
            }
            let first_item_step = transaction.step_count();
            for candidate in candidates.iter() {
                transaction =
                    self.add_lock_steps(transaction, candidate, !unreadable_names.contains(&candidate.item.name));
            }
            let (step, cause) = match self.commit(transaction, &marker).await {
                Ok(results) => {
                    self.marker = Some(marker);
                    if let Some(offer) = &mut offer {
                        offer.mark_request_deleted();
                    }
                    return self.get_lock_stats(candidates, results.get(first_item_step..).unwrap_or_default()).await;
                }
                Err(Error::TooLarge { .. }) if candidates.len() > 1 => {
                    candidates.truncate(candidates.len() / 2);
                    continue;
                }
                // It has not committed, or its locks have ended with their session.
                Err(Error::OutcomeUnknown { .. }) => break,
                Err(Error::Transaction { step, cause }) => (step, *cause),
                Err(error) => return Err(error),
            };
            match (step.checked_sub(first_item_step), cause) {
                (None, Error::NoNode { .. }) if step == 0 => {
                    if self.marker.take().is_none() {
                        self.queue.create_lock_path().await?;
                    }
                }
                // The offer has expired.
                (None, Error::NoNode { .. }) => break,
                (Some(item_step), Error::NoNode { .. } | Error::NodeExists { .. } | Error::BadVersion { .. }) => {
                    candidates.remove(item_step / STEPS_PER_ITEM);
                    miss_count += 1;
                }
                // An unreadable item is locked too, so that it backs off and does not block the others.
                (Some(item_step), error @ Error::NoAuth { .. }) if item_step % STEPS_PER_ITEM == CHECK_STEP => {
                    let is_new = unreadable_names.insert(candidates[item_step / STEPS_PER_ITEM].item.name.clone());
                    is_new.ok_or(error)?;
                }
                (Some(item_step), error @ Error::NoAuth { .. }) if item_step % STEPS_PER_ITEM == RECORD_STEP => {
                    let candidate = &mut candidates[item_step / STEPS_PER_ITEM];
                    let is_new = recreated_names.insert(candidate.item.name.clone());
                    is_new.ok_or(error)?;
                    self.recreate_record(candidate).await?;
                }
                (_, error) => return Err(error),
            }
        }
        Ok(Vec::new())
    }

    /// Starts a transaction whose first step sets the owner marker, or creates a new one.
    fn start_transaction(&mut self) -> (Transaction<'static>, Arc<OwnerMarker>) {
        let transaction = self.queue.background.transaction();
        self.transaction_number += 1;
        let data = self.transaction_number.to_string();
        if let Some(marker) = &self.marker {
            return (transaction.set(&marker.path, data, None), marker.clone());
        }
        let path = self.queue.locks.path.child(&format!("taken-{}", uuid::Uuid::new_v4().simple()));
        let node = self.queue.build_consumer_node(&path).data(data).ephemeral();
        (transaction.create_node(node), Arc::new(OwnerMarker { queue: self.queue.clone(), path }))
    }

    /// Commits `transaction`. If no receipt resolves a lost response, `marker` does, and there are no results.
    async fn commit(&self, transaction: Transaction<'static>, marker: &OwnerMarker) -> Result<Vec<StepResult>> {
        let outcome = transaction.exactly_once().without_recovered_results().await;
        let Err(Error::OutcomeUnknown { .. }) = outcome else { return outcome };
        self.queue.background.sync("/").await?;
        match self.queue.background.get(&marker.path).await {
            Ok(node) if node.data[..] == *self.transaction_number.to_string().as_bytes() => Ok(Vec::new()),
            _ => outcome,
        }
    }

    /// Replaces the record of `candidate`, which only another identity may write, with an equal one. If another
    /// consumer has taken the item meanwhile, nothing changes, and the attempt to lock it fails.
    async fn recreate_record(&self, candidate: &mut Candidate) -> Result<()> {
        let Some(record) = &mut candidate.record else { return Ok(()) };
        let lock_path = self.queue.get_lock_path(&candidate.item.name);
        let path = self.queue.get_record_path(&candidate.item.name);
        let data = record.format_data();
        let version = record.version.rem_euclid(RECORD_VERSION_MODULUS);
        let transaction = self.queue.background.transaction().create(&lock_path, "").delete(&lock_path, None);
        let node = self.queue.build_consumer_node(&path).data(&data);
        let mut transaction = transaction.delete(&path, record.version).create_node(node);
        for _ in 0..version {
            transaction = transaction.set(&path, &data, None);
        }
        match transaction.exactly_once().without_recovered_results().await {
            Ok(_) => record.version = version,
            Err(Error::Transaction { .. }) => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Adds `STEPS_PER_ITEM` steps.
    fn add_lock_steps(
        &self,
        transaction: Transaction<'static>,
        candidate: &Candidate,
        is_readable: bool,
    ) -> Transaction<'static> {
        let queue = &self.queue;
        let name = &candidate.item.name;
        let lock_path = queue.get_lock_path(name);
        let record_path = queue.get_record_path(name);
        let record_data = AttemptRecord::count_attempt(candidate.record).format_data();
        let transaction = transaction
            .create_node(queue.build_consumer_node(&lock_path).ephemeral())
            .set(&lock_path, &self.holder_data, None)
            .check(if is_readable { queue.get_item_path(name) } else { lock_path }, None);
        match candidate.record {
            Some(record) => transaction.set(record_path, record_data, record.version),
            None => transaction.create_node(queue.build_consumer_node(&record_path).data(record_data)),
        }
    }

    /// Takes the stats of `candidates` from the `results` of their steps, or reads those that are missing.
    async fn get_lock_stats(&self, candidates: &[Candidate], results: &[StepResult]) -> Result<Vec<Option<LockStats>>> {
        let get_stats = async |(index, candidate): (usize, &Candidate)| {
            let get_result = |offset| results.get(index * STEPS_PER_ITEM + offset);
            match (get_result(LOCK_STEP), get_result(RECORD_STEP)) {
                (Some(&StepResult::Set(lock)), Some(&StepResult::Set(record))) => Ok(Some(LockStats { lock, record })),
                // The record was created in the same transaction as the lock.
                (Some(&StepResult::Set(lock)), _) => Ok(Some(LockStats { lock, record: lock })),
                _ => self.read_lock_stats(&candidate.item.name).await,
            }
        };
        let reads: Vec<_> = candidates.iter().enumerate().map(get_stats).collect();
        try_join_all(reads).await
    }

    async fn read_lock_stats(&self, item_name: &str) -> Result<Option<LockStats>> {
        let zk = &self.queue.background;
        let lock = zk.exists(self.queue.get_lock_path(item_name)).await?;
        let record = zk.exists(self.queue.get_record_path(item_name)).await?;
        let own_lock = lock.filter(|stat| Some(stat.ephemeral_owner) == zk.session_id());
        Ok(own_lock.map(|lock| LockStats { lock, record: record.unwrap_or(lock) }))
    }
}

/// Waits until the lease of the session that owns the lock with `stat` is live. Returns `None` if that session ends.
async fn wait_for_lease(queue: &QueueContext, stat: Option<&Stat>) -> Option<(Arc<Lease>, Term)> {
    let session = queue.locks.session();
    let session_id = stat?.ephemeral_owner;
    let lease = session.subscribe().borrow().lease.clone()?;
    while session.session_id() == Some(session_id) {
        if let Some(term) = lease.live_term() {
            return Some((lease, term));
        }
        tokio::select! {
            () = lease.wait_until_live() => {}
            () = session.wait_for_session_end(session_id) => {}
        }
    }
    None
}

/// Returns the contents and the stat of the locked item at `path`.
///
/// `read` may have preceded the lock. That matters only if it failed or shows several messages, since no other item
/// is modified.
async fn decode_or_read_again(
    queue: &QueueContext,
    path: &ZkPath,
    read: Result<NodeData>,
) -> (Result<Contents, String>, Option<Stat>) {
    let decode = |read: Result<NodeData>| match read {
        Ok(node) => (decode_item(&node.data).ok_or_else(|| "it is not in Curator's format".into()), Some(node.stat)),
        Err(Error::NoNode { .. }) => (Ok(Contents::Empty), None),
        Err(error) => (Err(error.to_string()), None),
    };
    match decode(read) {
        (Ok(Contents::Messages(_, Some(_))), _) | (_, None) => decode(queue.background.get(path).await),
        decoded => decoded,
    }
}
