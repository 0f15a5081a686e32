//! Merges the requests that several queues have ready into transactions and batched reads.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::{BoxFuture, join_all};
use rustc_hash::FxHashSet;
use zk_recipes_engine::{Layout, Request, count_batchable_writes};

use super::limits::{ListingLimit, MAX_BATCH_SIZE, MIN_BATCH_SIZE};
use super::reply::Reply;
use super::requests::{self, QueueContext};
use crate::client::{MAX_BATCH_BYTES, MultiWriteResult, OptionalOperation, Requests, WriteOp, count_batched_paths};
use crate::lock::acquire_state::QueueId;
use crate::session::{Connection, Session};

/// The number of queues per batch, by the number of consecutive batches that have failed for them. A queue with more
/// failures sends its requests individually.
const BATCH_SIZES: [usize; 2] = [MAX_BATCH_SIZE, 12];
/// A longer queue is listed individually, so that it delays no other.
const MAX_BATCHED_CHILDREN: usize = 64;

#[derive(Clone, Copy)]
pub(super) struct RequestId {
    pub queue: QueueId,
    pub index: u64,
}

pub(super) type Replies = Vec<(RequestId, Reply)>;

/// The requests of one queue in one round.
pub(super) struct QueueRequests<'a> {
    pub context: &'a Arc<QueueContext>,
    pub first_id: RequestId,
    pub requests: Vec<Request>,
    pub abort_count: u8,
    pub child_count: usize,
}

struct Member {
    id: RequestId,
    context: Arc<QueueContext>,
    request: Request,
    candidate_id: Option<Arc<[u8]>>,
}

/// The requests that one pass over the ready queues has produced. They are sent in the order of the fields, which
/// preserves each queue's order.
#[derive(Default)]
pub(super) struct Round {
    /// The leading writes of each queue, by its abort count.
    writes: [Vec<Vec<Member>>; BATCH_SIZES.len()],
    individual: Vec<Member>,
    /// The final listing of each queue.
    listings: Vec<Member>,
}

/// The writes of several queues, with the operations of each.
#[derive(Default)]
struct WriteBatch {
    members: Vec<(Member, usize)>,
    operations: Vec<WriteOp>,
    queue_count: usize,
    bytes: usize,
}

impl Round {
    pub fn add(&mut self, queue: QueueRequests, get_candidate_id: impl Fn(&Request) -> Option<Arc<[u8]>>) {
        let QueueRequests { context, first_id, requests, abort_count, child_count } = queue;
        let write_count = count_batchable_writes(&requests);
        let to_member = |(request, index)| Member {
            id: RequestId { index, ..first_id },
            context: context.clone(),
            candidate_id: get_candidate_id(&request),
            request,
        };
        let mut members = requests.into_iter().zip(first_id.index..).map(to_member);
        if let Some(writes) = self.writes.get_mut(usize::from(abort_count)).filter(|_| write_count > 0) {
            writes.push(members.by_ref().take(write_count).collect());
        }
        let individual_count = self.individual.len();
        self.individual.extend(members);
        // A semaphore's listing also reads other nodes.
        let can_batch_listing = abort_count == 0
            && child_count <= MAX_BATCHED_CHILDREN
            && !matches!(context.layout, Layout::Leases(_))
            && self.individual.len() > individual_count;
        if can_batch_listing {
            self.listings.extend(self.individual.pop_if(|last| last.request == Request::List { watch: false }));
        }
    }

    /// Returns the futures that send the requests. They must be polled first in this order.
    pub fn into_futures(
        self,
        session: &Session,
        connection: &Arc<Connection>,
        listing_limit: &ListingLimit,
    ) -> Vec<BoxFuture<'static, Replies>> {
        let mut futures = Vec::new();
        let send_individually = |member: Member| member.send(connection.clone()).boxed();
        let max_bytes = MAX_BATCH_BYTES.min(session.config.packet_limit);
        for (writes, batch_size) in self.writes.into_iter().zip(BATCH_SIZES) {
            if writes.len() < MIN_BATCH_SIZE || session.is_unsupported(OptionalOperation::MultiWithCreate2) {
                futures.extend(writes.into_iter().flatten().map(send_individually));
                continue;
            }
            for batch in build_write_batches(writes, batch_size, max_bytes) {
                if batch.queue_count < MIN_BATCH_SIZE {
                    futures.extend(batch.members.into_iter().map(|(member, _)| send_individually(member)));
                } else {
                    futures.push(batch.send(connection.clone()).boxed());
                }
            }
        }
        futures.extend(self.individual.into_iter().map(send_individually));
        let mut listings = self.listings;
        let batch_size = if session.is_unsupported(OptionalOperation::MultiRead) { 0 } else { listing_limit.get() };
        while listings.len().min(batch_size) >= MIN_BATCH_SIZE {
            let paths = listings.iter().map(|member| member.context.lock_path.absolute.as_str());
            let count = count_batched_paths(paths, batch_size, max_bytes);
            let members = listings.drain(..count).collect();
            futures.push(send_listings(connection.clone(), members, listing_limit.clone()).boxed());
        }
        futures.extend(listings.into_iter().map(send_individually));
        futures
    }
}

impl Member {
    async fn send(self, connection: Arc<Connection>) -> Replies {
        let reply = requests::send(&connection, &self.context, self.request, self.candidate_id).await;
        vec![(self.id, Reply::from_result(reply))]
    }
}

/// Queues with different policies can share a lock path. They get different batches, so that their claims have
/// different fencing tokens.
fn build_write_batches(writes: Vec<Vec<Member>>, batch_size: usize, max_bytes: usize) -> Vec<WriteBatch> {
    let mut batches = Vec::new();
    let mut batch = WriteBatch::default();
    let mut paths = FxHashSet::default();
    for members in writes {
        let context = members[0].context.clone();
        let operations: Vec<_> =
            members.iter().map(|member| requests::build_operations(&context, &member.request)).collect();
        let bytes = operations.iter().flatten().map(|operation| context.estimate_logged_size(operation)).sum::<usize>();
        let path = &context.lock_path.absolute;
        if batch.queue_count == batch_size || batch.bytes + bytes > max_bytes || paths.contains(path) {
            batches.push(std::mem::take(&mut batch));
            paths.clear();
        }
        paths.insert(path.clone());
        batch.queue_count += 1;
        batch.bytes += bytes;
        for (member, operations) in members.into_iter().zip(operations) {
            batch.members.push((member, operations.len()));
            batch.operations.extend(operations);
        }
    }
    batches.push(batch);
    batches
}

impl WriteBatch {
    async fn send(self, connection: Arc<Connection>) -> Replies {
        let operation_count = self.operations.len();
        let committed = connection.lock_requests.commit(self.operations).await;
        let zxid = match &committed {
            Ok(Ok(results)) => find_zxid(&connection.lock_requests, results).await,
            _ => None,
        };
        let mut replies = Vec::with_capacity(self.members.len());
        let mut range = 0..0;
        for (Member { id, request, .. }, count) in self.members {
            range = range.end..range.end + count;
            let reply = match &committed {
                Ok(Ok(results)) if results.len() == operation_count => {
                    requests::convert_results(&request, &results[range.clone()], zxid)
                }
                Ok(Err((index, error))) if range.contains(index) => requests::convert_error(&request, error),
                Ok(Err(_)) => Reply::aborted(),
                Err(error) if error.is_rejection() => Reply::aborted(),
                _ => Reply::default(),
            };
            replies.push((id, reply));
        }
        replies
    }
}

/// Returns the zxid of the transaction with these `results`, if it has created a node. Before ZooKeeper 3.8.2 only a
/// container's result has a stat, so one of the nodes is read.
async fn find_zxid(requests: &Requests, results: &[MultiWriteResult]) -> Option<i64> {
    if let Some(zxid) = requests::get_zxid(results) {
        return Some(zxid);
    }
    // The last create is a contender's, whose name is unique.
    let path = results.iter().rev().find_map(|result| match result {
        MultiWriteResult::Create { path, .. } => Some(path),
        _ => None,
    })?;
    Some(requests.check_stat(path).await.ok()??.czxid)
}

/// If the server rejects the whole batch, the members get no response, and so list individually after a delay.
async fn send_listings(connection: Arc<Connection>, members: Vec<Member>, limit: ListingLimit) -> Replies {
    let requests = &connection.lock_requests;
    let paths = members.iter().map(|member| member.context.lock_path.absolute.to_string()).collect();
    let listings = match requests.get_children_in_one_request(paths).await {
        Ok(listings) => listings,
        Err(error) => {
            if error.is_rejection() {
                limit.record_rejection();
            }
            return members.iter().map(|member| (member.id, Reply::default())).collect();
        }
    };
    limit.record_response(listings.len(), listings.iter().flatten().map(Vec::len).sum());
    let replies = members.iter().zip(listings).map(async |(member, listing)| {
        let reply = async { requests::convert_listing(requests, &member.context, listing?).await.map(Reply::new) };
        (member.id, Reply::from_result(reply.await))
    });
    join_all(replies.collect::<Vec<_>>()).await
}
