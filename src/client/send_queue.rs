//! The queue of unsent requests, and the channels for their replies.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, AtomicUsize, Ordering};
use std::task::{Context, Poll, Waker, ready};

use futures::channel::oneshot;
use futures::future::{BoxFuture, FutureExt};
use futures::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use zookeeper_client as zk;

use super::capabilities::OptionalOperation;
use super::ephemerals::Ephemerals;
use super::heartbeat::EmptyWriter;
use super::window::Size;
use crate::client::{RequestError, RequestResult};
use crate::time::BootInstant;

/// Limits the outstanding replies to batched reads. A server keeps each reply in memory until it has been sent.
pub(super) const REPLY_BUDGET_BYTES: usize = 64 << 20;

/// Each priority has its own FIFO queue and window, so that none waits for another's backlog.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Priority {
    Heartbeats,
    Locks,
    Calls,
    BandwidthProbes,
}

impl Priority {
    pub(super) const ALL: [Self; 4] = [Self::Heartbeats, Self::Locks, Self::Calls, Self::BandwidthProbes];
}

/// The session's lease, as far as a connection renews it and depends on it.
pub(crate) trait LeaseTracker: Send + Sync {
    /// Records the commit of a write that was sent at `sent`.
    fn record_commit(&self, sent: BootInstant);

    /// Returns when the lease expires, or `None` if it has.
    fn get_expiry(&self) -> Option<BootInstant>;
}

/// The per-connection state that replies update before their callers receive them.
pub(crate) struct ConnectionContext {
    pub lease: Arc<dyn LeaseTracker>,
    pub ephemerals: Arc<Ephemerals>,
    /// The greatest zxid in a reply on this connection. Any write that is sent later gets a greater one.
    pub last_zxid: AtomicI64,
    /// The number of watches that were dropped before they fired.
    pub(super) dropped_watches: AtomicUsize,
    /// The minimum observed round-trip time, in microseconds.
    pub(super) round_trip_micros: AtomicU64,
    /// One permit per kilobyte of `REPLY_BUDGET_BYTES`.
    pub(super) reply_budget: Semaphore,
    pub(super) packet_limit: usize,
    pub(super) empty_writer: Arc<EmptyWriter>,
    /// Whether a holder or a waiter depended on the lease when the driver last ran.
    pub(super) is_lease_required: AtomicBool,
}

impl ConnectionContext {
    pub fn new(
        lease: Arc<dyn LeaseTracker>,
        ephemerals: Arc<Ephemerals>,
        packet_limit: usize,
        empty_writer: Arc<EmptyWriter>,
    ) -> Self {
        Self {
            lease,
            ephemerals,
            last_zxid: AtomicI64::new(0),
            dropped_watches: AtomicUsize::new(0),
            round_trip_micros: AtomicU64::new(u64::MAX),
            reply_budget: Semaphore::new(REPLY_BUDGET_BYTES >> 10),
            packet_limit,
            empty_writer,
            is_lease_required: AtomicBool::new(false),
        }
    }

    /// Updates `last_zxid` from `stat`, and returns `stat`.
    pub(super) fn record_zxid(&self, stat: zk::Stat) -> zk::Stat {
        self.last_zxid.fetch_max(stat.mzxid.max(stat.pzxid), Ordering::Relaxed);
        stat
    }
}

/// Runs a request, delivers its reply, and returns the reply's size, or `None` if the reply was lost.
pub(super) type Exchange = BoxFuture<'static, Option<usize>>;
/// Starts a job. Returns `None` if there is nothing to send.
type Start = Box<dyn FnOnce(&Arc<zk::Client>, &Arc<ConnectionContext>) -> Option<Exchange> + Send>;

/// A request that has not been sent.
pub(super) struct Job {
    pub size: Size,
    pub operation: Option<OptionalOperation>,
    pub start: Start,
}

/// The jobs of one priority. They are keyed by an increasing id, so that a cancelled job can be removed.
#[derive(Default)]
struct JobQueue {
    next_id: u64,
    jobs: BTreeMap<u64, Job>,
}

pub(crate) struct SendQueue {
    /// `None` once the connection has ended.
    queues: Mutex<Option<[JobQueue; Priority::ALL.len()]>>,
    driver: AtomicWaker,
    pub context: Arc<ConnectionContext>,
}

impl SendQueue {
    pub fn new(context: ConnectionContext) -> Self {
        Self { queues: Mutex::new(Some(Default::default())), driver: AtomicWaker::new(), context: Arc::new(context) }
    }

    /// Returns the job's id, or `None` if the connection has ended.
    pub(super) fn push(&self, priority: Priority, job: Job) -> Option<u64> {
        let mut queues = self.queues.lock();
        let queue = &mut queues.as_mut()?[priority as usize];
        // If the queue is not empty, the driver has been woken, or waits for a reply to free window capacity.
        let is_first = queue.jobs.is_empty();
        let job_id = queue.next_id;
        queue.next_id += 1;
        queue.jobs.insert(job_id, job);
        drop(queues);
        if is_first {
            self.driver.wake();
        }
        Some(job_id)
    }

    /// Removes a job, unless it has been sent. The caller drops it, with the mutex unlocked.
    fn remove(&self, priority: Priority, job_id: u64) -> Option<Job> {
        self.queues.lock().as_mut()?[priority as usize].jobs.remove(&job_id)
    }

    pub(super) fn wake_on_push(&self, driver: &Waker) {
        self.driver.register(driver);
    }

    /// Removes and returns the first job of `priority`, if `admit` returns `Some` for its size.
    pub(super) fn pop<T>(&self, priority: Priority, admit: impl FnOnce(Size) -> Option<T>) -> Option<(Job, T)> {
        let mut queues = self.queues.lock();
        let first = queues.as_mut()?[priority as usize].jobs.first_entry()?;
        let share = admit(first.get().size)?;
        Some((first.remove(), share))
    }

    pub(super) fn has_jobs(&self, priority: Priority) -> bool {
        self.queues.lock().as_ref().is_some_and(|queues| !queues[priority as usize].jobs.is_empty())
    }

    /// Fails all queued and future jobs with [`RequestError::NotSent`].
    pub(super) fn close(&self) {
        // The jobs are dropped after the mutex is unlocked, since dropping them wakes their callers.
        let _jobs = self.queues.lock().take();
    }
}

/// Sends the reply to the caller. If it is dropped first, it sends an error.
pub(super) struct Responder<T> {
    caller: Option<oneshot::Sender<RequestResult<T>>>,
    pub is_sent: bool,
}

impl<T> Responder<T> {
    pub fn new() -> (Self, oneshot::Receiver<RequestResult<T>>) {
        let (caller, receiver) = oneshot::channel();
        (Self { caller: Some(caller), is_sent: false }, receiver)
    }

    pub fn is_awaited(&self) -> bool {
        self.caller.as_ref().is_some_and(|caller| !caller.is_canceled())
    }

    pub fn respond(&mut self, reply: RequestResult<T>) {
        if let Some(caller) = self.caller.take() {
            let _ = caller.send(reply);
        }
    }
}

impl<T> Drop for Responder<T> {
    fn drop(&mut self) {
        self.respond(Err(if self.is_sent { RequestError::CONNECTION_LOSS } else { RequestError::NotSent }));
    }
}

/// The caller's end of a request. Dropping it removes the request from the queue.
pub(super) struct PendingReply<T> {
    pub receiver: oneshot::Receiver<RequestResult<T>>,
    pub send_queue: Arc<SendQueue>,
    pub priority: Priority,
    /// `None` if the job is known not to be in the queue.
    pub job_id: Option<u64>,
}

impl<T> Future for PendingReply<T> {
    type Output = RequestResult<T>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let reply = ready!(self.receiver.poll_unpin(cx));
        self.job_id = None;
        Poll::Ready(reply.unwrap_or(Err(RequestError::CONNECTION_LOSS)))
    }
}

impl<T> Drop for PendingReply<T> {
    fn drop(&mut self) {
        if let Some(job_id) = self.job_id {
            self.receiver.close();
            drop(self.send_queue.remove(self.priority, job_id));
        }
    }
}
