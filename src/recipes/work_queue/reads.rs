//! The reads that fill an [`Index`], on one connection.

use std::time::{Duration, SystemTime};

use super::context::{ConsumerNode, QueueContext};
use super::index::{Index, Listing};
use super::item::Item;
use super::record::AttemptRecord;
use crate::client::{NoNode, RequestResult, Requests, Server};
use crate::session::{RequestKind, ResolvedPath};
use crate::time::Instant;
use crate::{Result, Stat, ZkPath};

/// The assumed size of the data of a lock or a record.
const SMALL_DATA_BYTES: usize = 256;

/// Returns the listing of `queue`, and all children of its lock path.
///
/// The lock path is listed first. So a record whose item is not listed has outlived that item.
pub(super) async fn read_listing(requests: &Requests, queue: &QueueContext) -> RequestResult<(Listing, Vec<String>)> {
    let (consumer_nodes, item_names) =
        futures::try_join!(list_or_empty(requests, &queue.locks), list_or_empty(requests, &queue.items))?;
    let items = item_names.iter().filter_map(|name| Item::parse(name)).collect();
    let mut listing = Listing { items, ..Listing::default() };
    for name in &consumer_nodes {
        match queue.parse_consumer_node(name) {
            Some(ConsumerNode::Lock(item_name)) => _ = listing.locked_names.insert(item_name.into()),
            Some(ConsumerNode::Record(item_name)) => _ = listing.recorded_names.insert(item_name.into()),
            _ => {}
        }
    }
    Ok((listing, consumer_nodes))
}

async fn list_or_empty(requests: &Requests, parent: &ResolvedPath) -> RequestResult<Vec<String>> {
    match requests.get_children(parent.absolute.as_str()).await {
        Err(Server(NoNode)) => Ok(Vec::new()),
        listing => Ok(listing?.0),
    }
}

/// Reads the locks and the records of the items whose verification is due.
pub(super) async fn verify_items(requests: &Requests, queue: &QueueContext, index: &mut Index) -> RequestResult<()> {
    let names = index.list_unverified(Instant::now());
    if names.is_empty() {
        return Ok(());
    }
    let to_absolute = |path: ZkPath| path.with_base(&queue.locks.scope.root).to_string();
    let paths = names.iter().flat_map(|name| [queue.get_lock_path(name), queue.get_record_path(name)]);
    let results = requests.read_small_data(paths.map(to_absolute).collect(), SMALL_DATA_BYTES).await?;
    for (name, [lock, record]) in names.iter().zip(results.as_chunks().0) {
        match (lock, record) {
            (Err(Server(NoNode)), Err(Server(NoNode))) => index.mark_verified(name, None),
            (Err(Server(NoNode)), Ok((data, stat))) => {
                index.mark_verified(name, Some(AttemptRecord::parse(data, stat.version)));
            }
            // An item whose record is unreadable is left to the consumers that can read it.
            _ => index.mark_locked(name),
        }
    }
    Ok(())
}

/// Returns the current state of `queue`, as the main session reads it.
pub(super) async fn load_index(queue: &QueueContext) -> Result<Index> {
    let mut call = queue.items.call();
    let load = call.execute(RequestKind::Repeatable, |connection| async move {
        let (listing, _) = read_listing(&connection.requests, queue).await?;
        let mut index = Index::default();
        index.apply_listing(&listing, Instant::now());
        verify_items(&connection.requests, queue, &mut index).await?;
        index.advance_time(SystemTime::now());
        Ok(index)
    });
    let mut index = load.await?;
    correct_first_item(queue, &mut index).await?;
    Ok(index)
}

/// A new index orders each due item after all undelayed ones, so a series of new indexes could starve it. This moves
/// the first such item to the front, if it was due before the first undelayed one was put.
async fn correct_first_item(queue: &QueueContext, index: &mut Index) -> Result<()> {
    let mut ready = index.iter_ready().map(|(item, _)| item);
    let Some(first) = ready.next().filter(|item| item.not_before.is_none()) else { return Ok(()) };
    let mut same_priority = ready.take_while(|item| item.priority.unwrap_or(0) == first.priority.unwrap_or(0));
    let earlier_due_item = same_priority.find(|item| item.not_before.is_some() && item.sequence < first.sequence);
    let Some(due_item) = earlier_due_item.cloned() else { return Ok(()) };
    let first_path = queue.get_item_path(&first.name);
    drop(same_priority);
    let put_time = queue.zk.exists(first_path).await?.as_ref().and_then(get_put_time);
    if put_time >= due_item.not_before {
        index.move_to_front(&due_item.name);
    }
    Ok(())
}

/// Returns when the item with `stat` was put, by the server's clock.
pub(super) fn get_put_time(stat: &Stat) -> Option<SystemTime> {
    SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(stat.ctime.unsigned_abs()))
}
