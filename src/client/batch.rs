//! Batched reads of many paths.
//!
//! The reply to a batch has no size limit, so each read is charged its maximum reply size against the connection's
//! reply budget. With a high round-trip time that would be slow, so the node sizes are read first.

use std::sync::atomic::Ordering;

use futures::future::join_all;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::SemaphorePermit;
use zookeeper_client as zk;

use super::capabilities::OptionalOperation;
use super::requests::{Reply, Requests, get_listing_size};
use super::send_queue::REPLY_BUDGET_BYTES;
use super::window::{OVERHEAD, Size};
use crate::client::{RequestError, RequestResult, Server, ServerError};

pub(crate) const MAX_BATCH_BYTES: usize = 64 * 1024;
/// The size of one operation in a batch, excluding its path.
const STEP_OVERHEAD: usize = 24;
const MAX_READS_PER_BATCH: usize = 256;
const MAX_CONCURRENT_BATCHES: usize = 32;
/// The target reply size of a batch whose node sizes are known.
const TARGET_REPLY_BYTES: usize = 1 << 20;
/// The assumed size of a child name.
const ASSUMED_NAME_BYTES: usize = 256;
/// Above this round-trip time, sizes are read first. Assuming the maximum size would allow too few reads in flight.
const HIGH_LATENCY_MICROS: u64 = 2_500;
/// Up to this number of paths, reading the sizes first is not worth the round trip.
const MAX_UNSIZED_PATHS: usize = 4;

/// Splits `paths` into slices of at most `max_count` paths, each of which fits into one request.
pub(crate) fn split_into_batches<P: AsRef<str>>(
    mut paths: &[P],
    max_count: usize,
    packet_limit: usize,
) -> impl Iterator<Item = &[P]> {
    std::iter::from_fn(move || {
        let count = count_batched_paths(paths.iter().map(P::as_ref), max_count, packet_limit);
        paths.split_off(..count)
    })
}

/// Returns how many of the first `paths` fit into one request: at least 1, and at most `max_count`.
pub(crate) fn count_batched_paths<'a>(
    paths: impl Iterator<Item = &'a str>,
    max_count: usize,
    packet_limit: usize,
) -> usize {
    let mut bytes = STEP_OVERHEAD;
    let fits = |path: &&str| {
        bytes += path.len() + STEP_OVERHEAD;
        bytes <= MAX_BATCH_BYTES.min(packet_limit)
    };
    paths.take(max_count).take_while(fits).count().max(1)
}

#[derive(Clone, Copy)]
enum ReadKind {
    Data,
    Children,
}

struct Batch {
    paths: Vec<String>,
    /// The expected maximum size of the reply.
    reply_bytes: usize,
}

/// The result for one node of a batched read of data. An error does not affect the batch's other nodes.
pub(crate) type DataResult = RequestResult<(Vec<u8>, zk::Stat)>;
/// As [`DataResult`], for a batched read of children.
pub(crate) type ChildrenResult = RequestResult<Vec<String>>;

/// Each method returns one result per path, in order.
impl Requests {
    pub async fn read_data(&self, paths: Vec<String>) -> RequestResult<Vec<DataResult>> {
        let results = self.read_unknown_sizes(ReadKind::Data, paths).await?;
        results.into_iter().map(convert_data).collect()
    }

    /// On a fast link, this assumes that each listing fits into one packet.
    pub async fn read_children(&self, paths: Vec<String>) -> RequestResult<Vec<ChildrenResult>> {
        let results = self.read_unknown_sizes(ReadKind::Children, paths).await?;
        results.into_iter().map(convert_children).collect()
    }

    /// As [`Self::read_children`], but reads the child counts first on any link, for listings of any size.
    pub async fn read_large_children(&self, paths: Vec<String>) -> RequestResult<Vec<ChildrenResult>> {
        if paths.len() <= MAX_UNSIZED_PATHS {
            return self.read_children(paths).await;
        }
        let results = self.read_after_querying_sizes(ReadKind::Children, paths).await?;
        results.into_iter().map(convert_children).collect()
    }

    async fn read_unknown_sizes(&self, kind: ReadKind, paths: Vec<String>) -> RequestResult<Vec<zk::MultiReadResult>> {
        let context = &self.send_queue.context;
        let is_low_latency = context.round_trip_micros.load(Ordering::Relaxed) < HIGH_LATENCY_MICROS;
        // One batch of large nodes could delay the heartbeats for longer than the lease.
        let may_skip_sizes = is_low_latency && !context.is_lease_required.load(Ordering::Relaxed);
        if paths.len() <= MAX_UNSIZED_PATHS || may_skip_sizes {
            let estimates = paths.into_iter().map(|path| (path, context.packet_limit));
            return self.read_many(kind, estimates.collect(), None).await;
        }
        self.read_after_querying_sizes(kind, paths).await
    }

    async fn read_after_querying_sizes(
        &self,
        kind: ReadKind,
        paths: Vec<String>,
    ) -> RequestResult<Vec<zk::MultiReadResult>> {
        let sized_paths = self.query_sizes(kind, paths).await?;
        self.read_many(kind, sized_paths, Some(TARGET_REPLY_BYTES)).await
    }

    /// Reads `paths`, whose nodes are expected to have at most `data_bytes` of data each.
    pub async fn read_small_data(&self, paths: Vec<String>, data_bytes: usize) -> RequestResult<Vec<DataResult>> {
        let sized_paths = paths.into_iter().map(|path| (path, OVERHEAD + data_bytes)).collect();
        let results = self.read_many(ReadKind::Data, sized_paths, Some(TARGET_REPLY_BYTES)).await?;
        results.into_iter().map(convert_data).collect()
    }

    /// Lists the children of `paths`. Each entry is a path and its expected child count.
    pub async fn read_counted_children(&self, paths: Vec<(String, usize)>) -> RequestResult<Vec<ChildrenResult>> {
        let sized_paths = paths.into_iter().map(|(path, children)| (path, estimate_listing_size(children)));
        let results = self.read_many(ReadKind::Children, sized_paths.collect(), Some(TARGET_REPLY_BYTES)).await?;
        results.into_iter().map(convert_children).collect()
    }

    /// Lists the children of `paths`, which must fit into one request. This call queues that request.
    pub fn get_children_in_one_request(&self, paths: Vec<String>) -> impl Reply<Vec<ChildrenResult>> + use<> {
        let results = self.read_batch(ReadKind::Children, paths, None);
        async { results.await?.into_iter().map(convert_children).collect() }
    }

    /// Reads `paths`, which must fit into one request, in one state of the server. They are expected to have
    /// `data_bytes` of data in total.
    pub async fn read_data_atomically(&self, paths: Vec<String>, data_bytes: usize) -> RequestResult<Vec<DataResult>> {
        let reply_bytes = data_bytes + paths.len() * OVERHEAD;
        let _permit = self.reserve_reply_budget(reply_bytes).await;
        let results = self.read_batch(ReadKind::Data, paths, Some(reply_bytes)).await?;
        results.into_iter().map(convert_data).collect()
    }

    async fn reserve_reply_budget(&self, reply_bytes: usize) -> Option<SemaphorePermit<'_>> {
        let kilobytes = (reply_bytes.min(REPLY_BUDGET_BYTES) >> 10) as u32;
        self.send_queue.context.reply_budget.acquire_many(kilobytes).await.ok()
    }

    async fn query_sizes(&self, kind: ReadKind, paths: Vec<String>) -> RequestResult<Vec<(String, usize)>> {
        let size = |stat: zk::Stat| match kind {
            ReadKind::Data => stat.data_length.unsigned_abs() as usize,
            ReadKind::Children => estimate_listing_size(stat.num_children.unsigned_abs() as usize),
        };
        let stats = join_all(paths.iter().map(|path| self.check_stat(path))).await;
        let with_size = |(path, stat): (_, RequestResult<Option<_>>)| match stat {
            Err(error) if !error.is_rejection() => Err(error),
            stat => Ok((path, stat.ok().flatten().map_or(0, size))),
        };
        paths.into_iter().zip(stats).map(with_size).collect()
    }

    /// `target_reply_bytes` is the target reply size per batch, or `None` if the sizes in `sized_paths` are estimates.
    async fn read_many(
        &self,
        kind: ReadKind,
        sized_paths: Vec<(String, usize)>,
        target_reply_bytes: Option<usize>,
    ) -> RequestResult<Vec<zk::MultiReadResult>> {
        let context = &self.send_queue.context;
        let batches =
            build_batches(sized_paths, target_reply_bytes.unwrap_or(REPLY_BUDGET_BYTES / 2), context.packet_limit);
        let read = |batch: Batch| async move {
            let _permit = self.reserve_reply_budget(batch.reply_bytes).await;
            self.read_or_split(kind, batch, target_reply_bytes.is_some()).await
        };
        stream::iter(batches).map(read).buffered(MAX_CONCURRENT_BATCHES).try_concat().await
    }

    /// A server responds with `BadArguments` to a batch over `multiRead.maxOps` or `multiRead.maxResponseBytes`.
    async fn read_or_split(
        &self,
        kind: ReadKind,
        batch: Batch,
        is_size_known: bool,
    ) -> RequestResult<Vec<zk::MultiReadResult>> {
        let path_count = batch.paths.len();
        let mut results = Vec::with_capacity(path_count);
        let mut chunk_len = path_count;
        while results.len() < path_count {
            let chunk = &batch.paths[results.len()..path_count.min(results.len() + chunk_len)];
            let reply_bytes =
                is_size_known.then(|| (batch.reply_bytes / path_count * chunk.len()).min(TARGET_REPLY_BYTES));
            match (self.read_batch(kind, chunk.to_vec(), reply_bytes).await, chunk) {
                (Err(Server(ServerError::Other(zk::Error::BadArguments(_)))), [path]) => {
                    results.push(self.read_one(kind, path).await?)
                }
                (Err(Server(ServerError::Other(zk::Error::BadArguments(_)))), _) => chunk_len = chunk.len().div_ceil(2),
                (outcome, _) => results.extend(outcome?),
            }
        }
        Ok(results)
    }

    async fn read_one(&self, kind: ReadKind, path: &str) -> RequestResult<zk::MultiReadResult> {
        let outcome = match kind {
            ReadKind::Data => self.get_data(path).await.map(|(data, stat)| zk::MultiReadResult::Data { data, stat }),
            ReadKind::Children => {
                self.get_children(path).await.map(|(children, _)| zk::MultiReadResult::Children { children })
            }
        };
        match outcome {
            Err(Server(error)) => Ok(zk::MultiReadResult::Error { err: error.into() }),
            outcome => outcome,
        }
    }

    /// If `reply_bytes` is given, this reply does not affect the window's size estimate for later replies.
    fn read_batch(
        &self,
        kind: ReadKind,
        paths: Vec<String>,
        reply_bytes: Option<usize>,
    ) -> impl Reply<Vec<zk::MultiReadResult>> + use<> {
        let request_bytes = paths.iter().map(|path| STEP_OVERHEAD + path.len()).sum();
        self.read(Size { request_bytes, reply_bytes }, Some(OptionalOperation::MultiRead), async move |client, _| {
            let mut reader = client.new_multi_reader();
            for path in &paths {
                match kind {
                    ReadKind::Data => reader.add_get_data(path)?,
                    ReadKind::Children => reader.add_get_children(path)?,
                }
            }
            let results = reader.commit().await?;
            if results.len() != paths.len() {
                let (expected, actual) = (paths.len(), results.len());
                return Err(RequestError::unexpected(format!("expected {expected} multiRead results, got {actual}")));
            }
            let bytes = results.iter().map(get_result_size).sum::<usize>();
            Ok((results, bytes))
        })
    }
}

fn build_batches(sized_paths: Vec<(String, usize)>, reply_limit: usize, packet_limit: usize) -> Vec<Batch> {
    let mut batches = Vec::<Batch>::new();
    let mut sizes = sized_paths.iter().map(|(_, bytes)| *bytes);
    let paths: Vec<_> = sized_paths.iter().map(|(path, _)| path).collect();
    for request in split_into_batches(&paths, MAX_READS_PER_BATCH, packet_limit) {
        for (index, (path, bytes)) in request.iter().zip(&mut sizes).enumerate() {
            match batches.last_mut().filter(|last| index > 0 && last.reply_bytes.saturating_add(bytes) <= reply_limit) {
                Some(last) => {
                    last.paths.push((*path).clone());
                    last.reply_bytes += bytes;
                }
                None => batches.push(Batch { paths: vec![(*path).clone()], reply_bytes: bytes }),
            }
        }
    }
    batches
}

fn estimate_listing_size(child_count: usize) -> usize {
    child_count.saturating_mul(ASSUMED_NAME_BYTES)
}

fn get_result_size(result: &zk::MultiReadResult) -> usize {
    match result {
        zk::MultiReadResult::Data { data, .. } => OVERHEAD + data.len(),
        zk::MultiReadResult::Children { children } => get_listing_size(children),
        _ => STEP_OVERHEAD,
    }
}

/// Fails if `result` is of another kind than was requested.
fn convert_data(result: zk::MultiReadResult) -> RequestResult<DataResult> {
    match result {
        zk::MultiReadResult::Data { data, stat } => Ok(Ok((data, stat))),
        zk::MultiReadResult::Error { err } => Ok(Err(err.into())),
        other => Err(RequestError::unexpected(format!("expected the data of a node, got {other:?}"))),
    }
}

/// Fails if `result` is of another kind than was requested.
fn convert_children(result: zk::MultiReadResult) -> RequestResult<ChildrenResult> {
    match result {
        zk::MultiReadResult::Children { children } => Ok(Ok(children)),
        zk::MultiReadResult::Error { err } => Ok(Err(err.into())),
        other => Err(RequestError::unexpected(format!("expected the children of a node, got {other:?}"))),
    }
}
