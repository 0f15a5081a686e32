//! A consumer's lock on an item.
//!
//! As in Curator, a lock is an ephemeral node with the item's name, so a successor's lock has the same path. Three
//! conditions prove in a transaction that a lock is still a consumer's own:
//!
//! | Condition | Excludes a successor |
//! |---|---|
//! | the attempt record has the version that the take gave it | of this library |
//! | the lock has version 1, where others leave theirs at 0 | of Curator, or of an earlier release |
//! | the consumer's owner marker exists | after the whole lock path was deleted |

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::context::QueueContext;
use super::item::{Contents, Item};
use super::record::AttemptRecord;
use crate::client::is_same_node;
use crate::session::{Lease, LeaseRequirement, Term};
use crate::{Error, Result, Stat, ZkPath};

pub(super) const LOCK_VERSION: i32 = 1;

pub(super) struct ItemLock {
    pub queue: Arc<QueueContext>,
    pub item: Item,
    pub path: ZkPath,
    /// `None` if the item is unreadable.
    pub item_version: Option<i32>,
    /// Set once the item that the record counts is known to be gone. Another may have its name.
    pub is_item_deleted: AtomicBool,
    pub record: AttemptRecord,
    pub marker: Arc<OwnerMarker>,
    pub stat: Stat,
    pub lease: Arc<Lease>,
    pub term: Term,
}

pub(super) struct LockedItem {
    pub lock: ItemLock,
    /// Or why the item cannot be delivered.
    pub contents: Result<Contents, String>,
    pub lease_requirement: Arc<LeaseRequirement>,
}

/// An ephemeral node with a unique name, which a consumer shares with its tasks. Dropping it deletes the node.
pub(super) struct OwnerMarker {
    pub queue: Arc<QueueContext>,
    pub path: ZkPath,
}

impl ItemLock {
    /// Returns true if `stat` is that of this lock, and not of a successor's.
    pub fn is_own(&self, stat: Option<Stat>) -> bool {
        stat.is_some_and(|stat| is_same_node(&stat, &self.stat))
    }

    pub fn is_item_deleted(&self) -> bool {
        self.is_item_deleted.load(Ordering::SeqCst)
    }

    pub fn get_lock_path(&self) -> ZkPath {
        self.queue.get_lock_path(&self.item.name)
    }

    pub fn build_lost_error(&self) -> Error {
        Error::Lost { path: self.path.clone() }
    }
}

impl Drop for OwnerMarker {
    fn drop(&mut self) {
        let zk = &self.queue.zk;
        zk.runtime().spawn(zk.delete(&self.path).guaranteed().into_future());
    }
}
