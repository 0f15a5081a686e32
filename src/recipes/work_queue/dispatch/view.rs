//! The dispatcher's view of a queue on one connection: an index that watch events keep current.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use crate::client::{AddWatchMode, EventType, PathEvent, PersistentEvents, RequestResult};
use crate::recipes::work_queue::context::{ConsumerNode, QueueContext};
use crate::recipes::work_queue::index::Index;
use crate::recipes::work_queue::item::Item;
use crate::recipes::work_queue::reads::read_listing;
use crate::session::{Connection, ResolvedPath};
use crate::time::Instant;

/// How long an unlocked item is withheld. By then its previous consumer has normally detected a deletion of the lock,
/// and the item's own deletion has been reported if it was acknowledged.
pub(super) const UNLOCK_DELAY: Duration = Duration::from_millis(150);

pub(super) struct QueueView<'a> {
    queue: &'a QueueContext,
    pub connection: Arc<Connection>,
    /// `None` if the server has no persistent watches, or `connection` is the main one.
    watches: Option<Watches>,
    pub index: Index,
    /// The items that have a record.
    recorded_names: HashSet<String>,
    /// Deleted items, each with the time at which a record that it still has is orphaned.
    deleted_items: VecDeque<(Instant, String)>,
    /// The events under the lock path that concern the dispatcher itself, each with the node's name.
    pub consumer_events: Vec<(String, EventType)>,
}

struct Watches {
    items: PersistentEvents,
    locks: PersistentEvents,
}

impl<'a> QueueView<'a> {
    /// Returns a view that only listings update. It is empty until the first one.
    pub fn new(queue: &'a QueueContext, connection: Arc<Connection>) -> Self {
        Self {
            queue,
            connection,
            watches: None,
            index: Index::default(),
            recorded_names: HashSet::new(),
            deleted_items: VecDeque::new(),
            consumer_events: Vec::new(),
        }
    }

    /// Sets the watches, unless the server rejects them.
    pub async fn add_watches(&mut self) -> RequestResult<()> {
        let add_watch = |parent: &'a ResolvedPath| {
            self.connection.watch_persistently(&parent.absolute, AddWatchMode::PersistentRecursive)
        };
        match futures::try_join!(add_watch(&self.queue.items), add_watch(&self.queue.locks)) {
            Ok((items, locks)) => self.watches = Some(Watches { items, locks }),
            Err(error) if error.is_rejection() => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    pub fn is_watched(&self) -> bool {
        self.watches.is_some()
    }

    /// Lists the queue and corrects the index. Returns the children of the lock path.
    pub async fn apply_listing(&mut self) -> RequestResult<Vec<String>> {
        let (listing, consumer_nodes) = read_listing(&self.connection.requests, self.queue).await?;
        let now = Instant::now();
        self.index.apply_listing(&listing, now);
        self.recorded_names = listing.recorded_names;
        let orphaned_names = self.recorded_names.iter().filter(|name| !self.index.contains(name));
        self.deleted_items = orphaned_names.map(|name| (now, name.clone())).collect();
        Ok(consumer_nodes)
    }

    /// Waits for an event, and applies it. Fails when the connection ends. Cancel safe.
    pub async fn wait_for_event(&mut self) -> RequestResult<()> {
        let Some(Watches { items, locks }) = &mut self.watches else { return std::future::pending().await };
        tokio::select! {
            biased;
            event = items.next() => self.on_item_event(event?),
            event = locks.next() => self.on_lock_path_event(event?),
        }
        Ok(())
    }

    /// Applies the events that have been received. Those of items are collected last, so that the index has every
    /// item that was put before a known request was created.
    pub fn apply_received_events(&mut self) -> RequestResult<()> {
        let mut lock_path_events = Vec::new();
        while let Some(Watches { locks, .. }) = &mut self.watches
            && let Some(event) = locks.try_next()?
        {
            lock_path_events.push(event);
        }
        while let Some(Watches { items, .. }) = &mut self.watches
            && let Some(event) = items.try_next()?
        {
            self.on_item_event(event);
        }
        for event in lock_path_events {
            self.on_lock_path_event(event);
        }
        Ok(())
    }

    /// Returns the deleted items whose records are left, as after a consumer of another library has processed them.
    pub fn take_orphaned_records(&mut self, now: Instant) -> Vec<String> {
        let deleted_names = std::iter::from_fn(|| self.deleted_items.pop_front_if(|(time, _)| *time <= now));
        let is_orphaned = |name: &String| self.recorded_names.contains(name) && !self.index.contains(name);
        deleted_names.map(|(_, name)| name).filter(is_orphaned).collect()
    }

    pub fn get_next_orphan_check_time(&self) -> Option<Instant> {
        self.deleted_items.front().map(|(time, _)| *time)
    }

    fn on_item_event(&mut self, (path, event_type): PathEvent) {
        let Some(name) = get_child_name(&path, &self.queue.items) else { return };
        match event_type {
            EventType::NodeCreated => {
                if let Some(item) = Item::parse(name) {
                    self.index.insert(item);
                }
            }
            EventType::NodeDeleted => {
                if self.index.remove(name) && self.recorded_names.contains(name) {
                    self.deleted_items.push_back((Instant::now() + UNLOCK_DELAY, name.into()));
                }
            }
            // One of the item's messages was acknowledged, and the next need not wait.
            _ => self.index.mark_unverified(name, Instant::now()),
        }
    }

    fn on_lock_path_event(&mut self, (path, event_type): PathEvent) {
        let Some(name) = get_child_name(&path, &self.queue.locks) else { return };
        match (self.queue.parse_consumer_node(name), event_type) {
            (Some(ConsumerNode::Record(item_name)), _) => {
                match event_type {
                    EventType::NodeDeleted => self.recorded_names.remove(item_name),
                    _ => self.recorded_names.insert(item_name.into()),
                };
                self.index.invalidate_record(item_name, Instant::now());
            }
            (None, _) | (_, EventType::NodeDataChanged) => {}
            (Some(ConsumerNode::Lock(item_name)), EventType::NodeCreated) => self.index.mark_locked(item_name),
            (Some(ConsumerNode::Lock(item_name)), _) => {
                self.index.mark_unverified(item_name, Instant::now() + UNLOCK_DELAY);
            }
            (Some(ConsumerNode::Request(_) | ConsumerNode::Dispatcher), _) => {
                self.consumer_events.push((name.into(), event_type));
            }
        }
    }
}

/// Returns the name of the node at `absolute`, if that is a child of `parent`.
fn get_child_name<'a>(absolute: &'a str, parent: &ResolvedPath) -> Option<&'a str> {
    let (prefix, name) = absolute.rsplit_once('/')?;
    (prefix == parent.absolute.prefix()).then_some(name)
}
