//! Request submission, and the read requests.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures::FutureExt;
use parking_lot::Mutex;
use zookeeper_client as zk;

use super::capabilities::OptionalOperation;
use super::oneshot_watch::OneshotWatch;
use super::request_size::get_acl_size;
use super::send_queue::{ConnectionContext, Job, PendingReply, Priority, Responder, SendQueue};
use super::watched_node::{WatchType, WatchedNode};
use super::window::{OVERHEAD, Size};
use crate::client::{RequestError, RequestResult};

/// The reply to a request.
pub(crate) trait Reply<T>: Future<Output = RequestResult<T>> + Send {}

impl<T, F: Future<Output = RequestResult<T>> + Send> Reply<T> for F {}

/// Submits requests on one connection at one priority. Paths are absolute.
///
/// Each method queues its request immediately, so requests are sent in call order. If the reply future is dropped
/// before the request is sent, the request and its data are removed from the queue immediately.
#[derive(Clone)]
pub(crate) struct Requests {
    pub(super) send_queue: Arc<SendQueue>,
    priority: Priority,
    barrier: Option<Arc<ReadBarrier>>,
}

/// Keeps reads from being older than those of another session, whose server may be ahead of this one's.
struct ReadBarrier {
    /// Incremented whenever the other session publishes an update.
    generation: Arc<AtomicU64>,
    /// The value of `generation` at the last empty write. Reads queued after that write are at least as new.
    synced_generation: Mutex<u64>,
}

impl Requests {
    pub(crate) fn new(send_queue: &Arc<SendQueue>, priority: Priority) -> Self {
        Self { send_queue: send_queue.clone(), priority, barrier: None }
    }

    /// Makes each read at least as new as all that another session read before `generation` was last incremented.
    pub(crate) fn with_read_barrier(self, generation: Arc<AtomicU64>) -> Self {
        Self { barrier: Some(Arc::new(ReadBarrier { generation, synced_generation: Mutex::new(0) })), ..self }
    }

    /// Waits until the server has caught up with the read barrier, for callers whose reads bypass this queue.
    pub(crate) async fn wait_for_read_barrier(&self) {
        if self.barrier.as_ref().is_some_and(|barrier| barrier.generation.load(Ordering::SeqCst) > 0) {
            let _ = self.check_stat("/").await;
        }
    }

    pub fn check_stat(&self, path: &str) -> impl Reply<Option<zk::Stat>> + use<> {
        let path = path.to_owned();
        self.read(get_small_reply_size(&path), None, async move |client, context| {
            Ok((client.check_stat(&path).await?.map(|stat| context.record_zxid(stat)), OVERHEAD))
        })
    }

    pub fn check_and_watch_stat(&self, path: &str) -> impl Reply<(Option<zk::Stat>, OneshotWatch)> + use<> {
        let path = path.to_owned();
        let requests = self.clone();
        self.read(get_small_reply_size(&path), None, async move |client, context| {
            let (stat, watcher) = client.check_and_watch_stat(&path).await?;
            let watch = requests.wrap_watcher(watcher, path, WatchType::Node, stat);
            Ok(((stat.map(|stat| context.record_zxid(stat)), watch), OVERHEAD))
        })
    }

    pub fn get_data(&self, path: &str) -> impl Reply<(Vec<u8>, zk::Stat)> + use<> {
        let path = path.to_owned();
        self.read(get_unknown_reply_size(&path), None, async move |client, context| {
            let (data, stat) = client.get_data(&path).await?;
            let bytes = OVERHEAD + data.len();
            Ok(((data, context.record_zxid(stat)), bytes))
        })
    }

    pub fn get_and_watch_data(&self, path: &str) -> impl Reply<(Vec<u8>, zk::Stat, OneshotWatch)> + use<> {
        let path = path.to_owned();
        let requests = self.clone();
        self.read(get_unknown_reply_size(&path), None, async move |client, context| {
            let (data, stat, watcher) = client.get_and_watch_data(&path).await?;
            let bytes = OVERHEAD + data.len();
            let watch = requests.wrap_watcher(watcher, path, WatchType::Node, Some(stat));
            Ok(((data, context.record_zxid(stat), watch), bytes))
        })
    }

    pub fn get_children(&self, path: &str) -> impl Reply<(Vec<String>, zk::Stat)> + use<> {
        let path = path.to_owned();
        self.read(get_unknown_reply_size(&path), None, async move |client, context| {
            let (names, stat) = client.get_children(&path).await?;
            let bytes = get_listing_size(&names);
            Ok(((names, context.record_zxid(stat)), bytes))
        })
    }

    pub fn get_and_watch_children(&self, path: &str) -> impl Reply<(Vec<String>, zk::Stat, OneshotWatch)> + use<> {
        let path = path.to_owned();
        let requests = self.clone();
        self.read(get_unknown_reply_size(&path), None, async move |client, context| {
            let (names, stat, watcher) = client.get_and_watch_children(&path).await?;
            let bytes = get_listing_size(&names);
            let watch = requests.wrap_watcher(watcher, path, WatchType::Children, Some(stat));
            Ok(((names, context.record_zxid(stat), watch), bytes))
        })
    }

    fn wrap_watcher(
        self,
        watcher: zk::OneshotWatcher,
        path: String,
        watch_type: WatchType,
        stat: Option<zk::Stat>,
    ) -> OneshotWatch {
        let node = WatchedNode { path, watch_type, stat, is_lock: self.priority == Priority::Locks };
        OneshotWatch::new(watcher, node, self.send_queue)
    }

    pub fn get_acl(&self, path: &str) -> impl Reply<(Vec<zk::Acl>, zk::Stat)> + use<> {
        let path = path.to_owned();
        self.read(get_small_reply_size(&path), None, async move |client, context| {
            let (acl, stat) = client.get_acl(&path).await?;
            let bytes = OVERHEAD + get_acl_size(&acl);
            Ok(((acl, context.record_zxid(stat)), bytes))
        })
    }

    pub fn sync(&self, path: &str) -> impl Reply<()> + use<> {
        let path = path.to_owned();
        self.read(get_small_reply_size(&path), None, async move |client, _| Ok((client.sync(&path).await?, OVERHEAD)))
    }

    /// Lists the identities that the connection has authenticated as.
    pub(crate) fn list_identities(&self) -> impl Reply<Vec<zk::AuthUser>> + use<> {
        self.read(get_small_reply_size(""), Some(OptionalOperation::WhoAmI), async |client, _| {
            Ok((client.list_auth_users().await?, OVERHEAD))
        })
    }

    pub(crate) fn add_watch(&self, path: &str, mode: zk::AddWatchMode) -> impl Reply<zk::PersistentWatcher> + use<> {
        let path = path.to_owned();
        self.read(get_small_reply_size(&path), Some(OptionalOperation::AddWatch), async move |client, _| {
            Ok((client.watch(&path, mode).await?, OVERHEAD))
        })
    }

    /// Reconciles the session's tracked ephemeral nodes with the server's list. Returns the orphaned nodes.
    pub(crate) fn reconcile_ephemerals(&self) -> impl Reply<Vec<String>> + use<> {
        self.read(get_small_reply_size("/"), Some(OptionalOperation::GetEphemerals), async |client, context| {
            let ended_borrow_count = context.ephemerals.ended_borrow_count();
            let listed = client.list_ephemerals("/").await?;
            let bytes = get_listing_size(&listed);
            Ok((context.ephemerals.reconcile(listed, ended_borrow_count), bytes))
        })
    }

    /// Like [`submit`](Self::submit), but queues an empty write first if the server may lag. A `sync` is not enough,
    /// because a deposed leader would respond to it.
    pub(super) fn read<T, F, E>(
        &self,
        size: Size,
        operation: Option<OptionalOperation>,
        exchange: E,
    ) -> impl Reply<T> + use<T, F, E>
    where
        T: Send + 'static,
        F: Reply<(T, usize)> + 'static,
        E: FnOnce(Arc<zk::Client>, Arc<ConnectionContext>) -> F + Send + 'static,
    {
        if let Some(barrier) = &self.barrier {
            let mut synced_generation = barrier.synced_generation.lock();
            let generation = barrier.generation.load(Ordering::SeqCst);
            let previous_generation = std::mem::replace(&mut *synced_generation, generation);
            if previous_generation < generation {
                let start = |client: &Arc<zk::Client>, context: &Arc<ConnectionContext>| {
                    let client = client.clone();
                    let writer = context.empty_writer.clone();
                    Some(async move { writer.write(&client).await.ok().map(|()| OVERHEAD) }.boxed())
                };
                self.send_queue.push(
                    self.priority,
                    Job { size: get_small_reply_size("/"), operation: None, start: Box::new(start) },
                );
            }
        }
        self.submit(size, operation, exchange)
    }

    /// Queues a request. Once it is admitted, `exchange` must send one request on its first poll, and return the reply
    /// and its size.
    ///
    /// Exchanges complete in reply order, and before any caller receives a later reply.
    pub(super) fn submit<T, F, E>(
        &self,
        size: Size,
        operation: Option<OptionalOperation>,
        exchange: E,
    ) -> impl Reply<T> + use<T, F, E>
    where
        T: Send + 'static,
        F: Reply<(T, usize)> + 'static,
        E: FnOnce(Arc<zk::Client>, Arc<ConnectionContext>) -> F + Send + 'static,
    {
        let (mut responder, receiver) = Responder::new();
        let start = move |client: &Arc<zk::Client>, context: &Arc<ConnectionContext>| {
            if !responder.is_awaited() {
                return None;
            }
            responder.is_sent = true;
            let respond = move |outcome: RequestResult<(T, usize)>| {
                let bytes = match &outcome {
                    Ok((_, bytes)) => Some(*bytes),
                    Err(error) => (error.is_rejection() || *error == RequestError::NotSent).then_some(OVERHEAD),
                };
                responder.respond(outcome.map(|(reply, _)| reply));
                bytes
            };
            Some(exchange(client.clone(), context.clone()).map(respond).boxed())
        };
        let job_id = self.send_queue.push(self.priority, Job { size, operation, start: Box::new(start) });
        PendingReply { receiver, send_queue: self.send_queue.clone(), priority: self.priority, job_id }
    }
}

/// Returns the size of a request on `path` whose reply is small.
fn get_small_reply_size(path: &str) -> Size {
    Size::with_small_reply(OVERHEAD + path.len())
}

/// Returns the size of a request on `path` whose reply can have any size.
fn get_unknown_reply_size(path: &str) -> Size {
    Size::with_unknown_reply(OVERHEAD + path.len())
}

pub(super) fn get_listing_size(names: &[String]) -> usize {
    OVERHEAD + names.iter().map(|name| size_of::<i32>() + name.len()).sum::<usize>()
}
