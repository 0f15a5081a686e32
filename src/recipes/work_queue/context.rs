//! The paths of one queue, and the names of the nodes under its lock path.

use std::time::Duration;

use tokio_util::task::TaskTracker;
use zk_recipes_policies::RetryForever;

use super::item::{Item, is_item_name};
use crate::client::request_size;
use crate::session::ResolvedPath;
use crate::{Acl, AuthId, Error, Framework, NewNode, Permission, RECEIPT_CONTAINER, Result, ZkPath, escape_key};

const MAX_EXACT_COUNT: usize = 256;
const MAX_BATCH_SIZE: usize = 256;
/// The assumed size of a step on one of an item's nodes, without the parent's path and the ACL.
const STEP_BYTES: usize = 128;
const BACKGROUND_RETRY_DELAY: Duration = Duration::from_millis(250);
const RECORD_PREFIX: &str = "attempts-";
const REQUEST_PREFIX: &str = "request-";
const DISPATCHER_NAME: &str = "dispatcher";

pub(super) struct QueueContext {
    pub zk: Framework,
    /// A view that retries indefinitely, for work that no caller's retry policy bounds.
    pub background: Framework,
    /// The parent of the items.
    pub items: ResolvedPath,
    /// The parent of the items' locks, and of all other nodes of consumers.
    pub locks: ResolvedPath,
    /// Has a token for each attempt that may be counted, and that no caller has received. It is closed, so that `wait`
    /// resolves when there is none.
    pub undelivered_attempts: TaskTracker,
    /// Distinguishes the nodes of queues that share a lock path.
    name_prefix: String,
    consumer_acl: Vec<Acl>,
}

/// A child of the lock path.
pub(super) enum ConsumerNode<'a> {
    /// The lock of the item with this name.
    Lock(&'a str),
    /// The attempt record of the item with this name.
    Record(&'a str),
    /// A request for this many items.
    Request(usize),
    Dispatcher,
}

impl QueueContext {
    /// `lock_path` is `None` for the default.
    pub fn new(zk: &Framework, path: ZkPath, lock_path: Option<ZkPath>) -> Result<Self> {
        let items = zk.scope.resolve(path);
        let default_lock_path = ZkPath::new(format!("{}-locks", items.path))?;
        let locks = zk.scope.resolve(lock_path.unwrap_or_else(|| default_lock_path.clone()));
        let is_default = locks.path == default_lock_path;
        let undelivered_attempts = TaskTracker::new();
        undelivered_attempts.close();
        Ok(Self {
            undelivered_attempts,
            zk: zk.clone(),
            background: zk.with_retry_policy(RetryForever::new(BACKGROUND_RETRY_DELAY)),
            name_prefix: if is_default { String::new() } else { escape_key(&format!("{}/", items.absolute)) },
            consumer_acl: derive_consumer_acl(&locks),
            items,
            locks,
        })
    }

    pub fn path(&self) -> &ZkPath {
        &self.items.path
    }

    pub fn get_item_path(&self, name: &str) -> ZkPath {
        self.items.path.child(name)
    }

    pub fn get_lock_path(&self, item_name: &str) -> ZkPath {
        self.locks.path.child(item_name)
    }

    pub fn get_record_path(&self, item_name: &str) -> ZkPath {
        self.locks.path.child(&[&self.name_prefix, RECORD_PREFIX, item_name].concat())
    }

    pub fn get_dispatcher_path(&self) -> ZkPath {
        self.locks.path.child(&[&self.name_prefix, DISPATCHER_NAME].concat())
    }

    /// Returns a new, unique path for a request for `item_count` items.
    pub fn generate_request_path(&self, item_count: usize) -> ZkPath {
        let id = uuid::Uuid::new_v4().simple();
        self.locks.path.child(&format!("{}{REQUEST_PREFIX}{id}-{item_count}", self.name_prefix))
    }

    pub fn parse_consumer_node<'a>(&self, name: &'a str) -> Option<ConsumerNode<'a>> {
        if is_item_name(name) {
            return Some(ConsumerNode::Lock(name));
        }
        let name = name.strip_prefix(&self.name_prefix)?;
        if let Some(item_name) = name.strip_prefix(RECORD_PREFIX) {
            return is_item_name(item_name).then_some(ConsumerNode::Record(item_name));
        }
        if let Some(request) = name.strip_prefix(REQUEST_PREFIX) {
            let item_count: usize = request.rsplit('-').next()?.parse().ok()?;
            return Some(ConsumerNode::Request(item_count.clamp(1, MAX_BATCH_SIZE)));
        }
        (name == DISPATCHER_NAME).then_some(ConsumerNode::Dispatcher)
    }

    /// Returns a node at `path`, under the lock path, that consumers may write.
    pub fn build_consumer_node(&self, path: &ZkPath) -> NewNode {
        NewNode::new(path).acl(self.consumer_acl.iter().cloned())
    }

    /// Returns the number of items that one transaction can probably lock.
    pub fn get_max_batch_size(&self) -> usize {
        let parent_bytes = self.locks.absolute.as_str().len() + self.name_prefix.len();
        let item_bytes = 4 * (parent_bytes + STEP_BYTES) + 2 * request_size::get_acl_size(&self.consumer_acl);
        (self.locks.session().config.packet_limit / item_bytes).clamp(1, MAX_BATCH_SIZE)
    }

    /// Creates the parent at `path`. It is persistent, because Curator's queues fail permanently once the server has
    /// deleted their container.
    pub async fn create_parent(&self, path: &ZkPath) -> Result<()> {
        self.zk.create(path).with_parents().if_absent().await.map(drop)
    }

    /// As [`create_parent`](Self::create_parent) for the lock path, through any outage.
    pub async fn create_lock_path(&self) -> Result<()> {
        self.background.create(&self.locks.path).with_parents().if_absent().await.map(drop)
    }

    /// Changes the queue's children. Curator's consumers watch nothing else, and so would miss an unlocked item.
    pub async fn notify_peers(&self) {
        let path = self.get_item_path(&format!("{RECEIPT_CONTAINER}-unlocked"));
        // Fails without CREATE on the queue, which a consumer does not otherwise need.
        let _ = self.zk.transaction().create(&path, "").delete(&path, None).idempotent().await;
    }

    /// Deletes the attempt record of the deleted item `name`, unless a consumer still has its lock.
    pub async fn delete_orphaned_record(&self, name: &str) {
        let lock_path = self.get_lock_path(name);
        let transaction = self.zk.transaction().create(&lock_path, "").delete(&lock_path, None);
        let _ = transaction.delete(self.get_record_path(name), None).idempotent().await;
    }

    pub async fn count(&self) -> Result<usize> {
        let child_count = self.zk.exists(self.path()).await?.map_or(0, |stat| stat.num_children as usize);
        self.count_items(child_count).await
    }

    /// Returns how many of the queue's `child_count` children are items. Others, such as receipts, are subtracted only
    /// from a short queue, so that the cost is bounded.
    pub async fn count_items(&self, child_count: usize) -> Result<usize> {
        if !(1..=MAX_EXACT_COUNT).contains(&child_count) {
            return Ok(child_count);
        }
        match self.zk.children(self.path()).await {
            Err(Error::NoNode { .. } | Error::NoAuth { .. }) => Ok(child_count),
            names => Ok(names?.iter().filter(|name| is_item_name(name)).count()),
        }
    }

    /// Parses `path`, which is that of one of this queue's items, or its name.
    pub fn parse_item_path(&self, path: &str) -> Result<Item> {
        let parsed = if path.starts_with('/') { ZkPath::new(path)? } else { self.path().join(path)? };
        let item = Item::parse(parsed.name()).filter(|_| parsed.parent().as_ref() == Some(self.path()));
        item.ok_or_else(|| Error::invalid(format!("{path:?} is not the path or name of an item of {}", self.path())))
    }
}

/// Consumers set the versions of their nodes. So they add WRITE for each identity that may delete such a node anyway.
fn derive_consumer_acl(lock_path: &ResolvedPath) -> Vec<Acl> {
    let add_write = |entry: &Acl| match entry.permission() {
        permission if permission.has(Permission::DELETE) => {
            Acl::new(permission | Permission::WRITE, AuthId::new(entry.scheme(), entry.id()))
        }
        _ => entry.clone(),
    };
    let acl: Vec<_> = lock_path.get_contender_acl().iter().map(add_write).collect();
    let is_usable = acl.iter().any(|entry| entry.permission().has(Permission::READ | Permission::WRITE));
    if is_usable || acl.is_empty() { acl } else { lock_path.session().config.acls.receipt_acl.to_vec() }
}
