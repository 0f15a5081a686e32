//! An operator's view of a queue, and changes to single items.

use std::time::SystemTime;

use super::WorkQueue;
use super::item::{Item, decode_messages};
use super::reads::load_index;
use super::record::AttemptRecord;
use super::stats::{QueueStats, compute_stats};
use crate::{Error, NodeData, Result, ZkPath};

/// The state of a [`QueuedItem`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ItemState {
    /// It is due and unlocked.
    Ready,
    /// It waits for its due time, or for the end of a backoff.
    Delayed,
    /// A consumer has locked it.
    Taken,
}

/// An item of a queue, as [`WorkQueue::peek`] has read it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueuedItem {
    /// The item's path.
    pub path: ZkPath,
    /// Its state.
    pub state: ItemState,
    /// Its next message. If it has none, its stored data, which is empty if it is unreadable.
    pub data: Vec<u8>,
    /// 1, except for an item of Curator's `putMulti`. 0 if it is unreadable, or not in Curator's format.
    pub message_count: usize,
    /// Its priority, if it was put with one.
    pub priority: Option<i32>,
    /// Its due time, or the end of its backoff if that is later.
    pub not_before: Option<SystemTime>,
    /// The number of times that it has been taken.
    pub attempt_count: u32,
    /// The host of the consumer that has taken it, if its lock is readable.
    pub consumer: Option<String>,
}

/// Inspection. `stats` and `peek` list the queue.
impl WorkQueue {
    /// Returns the numbers of items by state, and the age of the oldest ready one.
    pub async fn stats(&self) -> Result<QueueStats> {
        let index = load_index(&self.queue).await?;
        compute_stats(&self.queue, &index).await
    }

    /// Reads up to `max_count` items without taking them: the ready ones in the order of delivery, then the delayed
    /// ones by time, and then the taken ones.
    pub async fn peek(&self, max_count: usize) -> Result<Vec<QueuedItem>> {
        let queue = &self.queue;
        let index = load_index(queue).await?;
        let mut taken: Vec<_> = index.iter_locked().collect();
        taken.sort_by_key(|item| item.sequence);
        let ready = index.iter_ready().map(|(item, _)| (item, ItemState::Ready));
        let delayed = index.iter_delayed().map(|item| (item, ItemState::Delayed));
        let taken = taken.into_iter().map(|item| (item, ItemState::Taken));
        let items: Vec<_> = ready.chain(delayed).chain(taken).take(max_count).collect();
        let mut paths = Vec::new();
        for (Item { name, .. }, _) in &items {
            paths.extend([queue.get_item_path(name), queue.get_record_path(name), queue.get_lock_path(name)]);
        }
        let nodes = queue.zk.get_many(&paths).await?;
        let mut queued_items = Vec::new();
        for ((item, state), nodes) in items.into_iter().zip(nodes.as_chunks().0) {
            queued_items.extend(build_queued_item(queue.get_item_path(&item.name), item, state, nodes));
        }
        Ok(queued_items)
    }

    /// Deletes the item with this path or name, in any state, and returns true if it existed. A consumer that has taken
    /// it is not interrupted, but its transaction fails.
    pub async fn remove(&self, path: impl AsRef<str>) -> Result<bool> {
        let name = self.queue.parse_item_path(path.as_ref())?.name;
        let existed = self.delete_if_present(self.queue.get_item_path(&name)).await?;
        self.queue.delete_orphaned_record(&name).await;
        Ok(existed)
    }

    /// Deletes the lock of the item with this path or name, as for a consumer that hangs, and returns true if it had
    /// one. That task is [lost](super::Task::lost), and the message is delivered again without a backoff.
    pub async fn unlock(&self, path: impl AsRef<str>) -> Result<bool> {
        let name = self.queue.parse_item_path(path.as_ref())?.name;
        let existed = self.delete_if_present(self.queue.get_lock_path(&name)).await?;
        if existed {
            self.queue.notify_peers().await;
        }
        Ok(existed)
    }

    async fn delete_if_present(&self, path: ZkPath) -> Result<bool> {
        match self.queue.zk.transaction().delete(path, None).exactly_once().await {
            Err(Error::Transaction { cause, .. }) if matches!(*cause, Error::NoNode { .. }) => Ok(false),
            Err(Error::Transaction { cause, .. }) => Err(*cause),
            outcome => outcome.map(|_| true),
        }
    }
}

/// Returns `None` if the item was deleted after the listing.
fn build_queued_item(
    path: ZkPath,
    item: &Item,
    state: ItemState,
    [node, record, lock]: &[Result<NodeData>; 3],
) -> Option<QueuedItem> {
    let stored_data = match node {
        Ok(node) => &node.data[..],
        Err(Error::NoNode { .. }) => return None,
        Err(_) => &[],
    };
    let messages = decode_messages(stored_data).unwrap_or_default();
    let record = record.as_ref().ok().map(|node| AttemptRecord::parse(&node.data, node.stat.version));
    Some(QueuedItem {
        path,
        state,
        data: messages.first().unwrap_or(&stored_data).to_vec(),
        message_count: messages.len(),
        priority: item.priority,
        not_before: item.not_before.max(record.and_then(|record| record.get_retry_time())),
        attempt_count: record.map_or(0, |record| record.attempt_count),
        consumer: lock.as_ref().ok().map(|lock| String::from_utf8_lossy(&lock.data).into()),
    })
}
