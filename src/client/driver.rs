//! Passes requests to the client as the windows allow, polls the client, and detects stalls.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures::FutureExt;
use zookeeper_client as zk;

use super::bandwidth::{BandwidthEstimator, MIN_READS};
use super::capabilities::{Capabilities, OptionalOperation};
use super::captured_task::{ClientTask, Liveness};
use super::send_queue::{ConnectionContext, Exchange, Job, Priority, SendQueue};
use super::window::{Size, Window, WindowPermit};
use crate::client::{ClientLender, RawConnection, RequestError};
use crate::telemetry::{self, GaugeGuard};
use crate::time::{BootInstant, Timer};

/// A request of this size may take long on a slow link, and the kernel does not expose its progress.
const LARGE_REQUEST_BYTES: usize = 8 << 10;
/// The client's timer wakes it at most this often per session timeout.
const MAX_CLIENT_TICKS: f64 = 20.0;

/// The client may make a system call per request. Replies must not wait until all of a large burst is sent.
const MAX_SENDS_PER_POLL: usize = 64;

/// Dropping it ends the connection.
pub(crate) struct ConnectionDriver {
    client: Arc<zk::Client>,
    task: ClientTask,
    pipeline: RequestPipeline,
    watchdog: Timer,
}

/// The end of a connection.
pub(crate) struct Disconnect {
    pub reason: RequestError,
    pub had_requests_in_flight: bool,
}

impl Disconnect {
    pub fn is_auth_failure(&self) -> bool {
        self.reason == RequestError::OutcomeUnknown(zk::Error::AuthFailed)
    }

    /// Returns the reason, for the log.
    pub fn describe_reason(&self) -> String {
        match &self.reason {
            RequestError::OutcomeUnknown(zk::Error::Timeout) => {
                "the response timed out, or this process was paused".into()
            }
            RequestError::OutcomeUnknown(zk::Error::ConnectionLoss) => "the server or the network ended it".into(),
            other => other.to_string(),
        }
    }
}

/// The queued and in-flight requests of a connection. Dropping it fails them all.
struct RequestPipeline {
    send_queue: Arc<SendQueue>,
    capabilities: Arc<Capabilities>,
    windows: [Window; Priority::ALL.len()],
    bandwidth: BandwidthEstimator,
    /// In the order of their replies.
    in_flight: VecDeque<InFlightRequest>,
    gauge: GaugeGuard,
    /// When the oldest request reached the front of `in_flight`, and the task's wake count at that time.
    waiting_since: (BootInstant, u32),
}

struct InFlightRequest {
    exchange: Exchange,
    /// `Ready` if the exchange completed on its first poll.
    outcome: Poll<Option<usize>>,
    priority: Priority,
    share: WindowPermit,
    sent: BootInstant,
    is_large: bool,
    operation: Option<OptionalOperation>,
}

impl ConnectionDriver {
    pub fn new(connection: RawConnection, send_queue: Arc<SendQueue>, capabilities: Arc<Capabilities>) -> Self {
        let RawConnection { client, task, .. } = connection;
        let client = Arc::new(client);
        let windows = Priority::ALL.map(|_| Window::new(client.session_timeout()));
        let pipeline = RequestPipeline {
            bandwidth: BandwidthEstimator::new(client.session_timeout(), send_queue.context.packet_limit),
            send_queue,
            capabilities,
            windows,
            in_flight: VecDeque::new(),
            gauge: telemetry::IN_FLIGHT.add_to_gauge(&[], 0),
            waiting_since: Default::default(),
        };
        Self { client, task, pipeline, watchdog: Timer::after(Duration::ZERO) }
    }

    pub fn liveness(&self) -> &Arc<Liveness> {
        self.task.liveness()
    }

    /// Returns a handle through which user code can borrow the raw client.
    pub fn create_lender(&self) -> ClientLender {
        ClientLender {
            client: Arc::downgrade(&self.client),
            ephemerals: self.pipeline.send_queue.context.ephemerals.clone(),
            liveness: self.liveness().clone(),
        }
    }

    /// Runs until the connection ends or stalls. `is_lease_required` returns whether a holder or a waiter exists.
    pub async fn run(&mut self, is_lease_required: impl Fn() -> bool) -> Disconnect {
        let reason = poll_fn(|cx| {
            self.pipeline.send_queue.context.is_lease_required.store(is_lease_required(), Ordering::Relaxed);
            // The client panics on some malformed replies.
            let outcome = catch_unwind(AssertUnwindSafe(|| self.poll_io(cx)));
            match outcome.unwrap_or_else(|_| Poll::Ready(zk::Error::UnexpectedError("the client panicked".into()))) {
                Poll::Pending => self.poll_stall(cx).map(|()| zk::Error::Timeout),
                ended => ended,
            }
        })
        .await;
        let RequestPipeline { capabilities, in_flight, .. } = &self.pipeline;
        capabilities.record_disconnect(in_flight.iter().filter_map(|request| request.operation));
        Disconnect { reason: reason.into(), had_requests_in_flight: !in_flight.is_empty() }
    }

    /// Fails all requests, and closes the session over this connection. Returns true if the server confirms the close.
    pub fn close_session(self) -> impl Future<Output = bool> {
        let Self { client, task, pipeline, .. } = self;
        task.liveness().retire();
        drop(client);
        drop(pipeline);
        task.close_session()
    }

    fn poll_io(&mut self, cx: &mut Context<'_>) -> Poll<zk::Error> {
        let Self { client, task, pipeline, .. } = self;
        pipeline.send_queue.wake_on_push(cx.waker());
        let mut has_more = false;
        let ended = task.enqueue_and_poll(cx, || has_more = pipeline.send_requests(client, task.wake_count()));
        if pipeline.deliver_replies(task.wake_count(), ended.is_ready()) || has_more {
            // Yields to other tasks before using the window capacity that the replies have freed.
            cx.waker().wake_by_ref();
        }
        pipeline.gauge.set(pipeline.in_flight.len());
        ended
    }

    /// Returns `Ready` if the connection has stalled. The client does not detect a stall while it still receives any
    /// data, as in a one-way partition or from a server without a quorum.
    fn poll_stall(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        while Pin::new(&mut self.watchdog).poll(cx).is_ready() {
            let remaining = self.get_stall_deadline().map_or(Duration::MAX, BootInstant::remaining);
            if remaining.is_zero() {
                return Poll::Ready(());
            }
            self.watchdog.set_after(remaining.min(self.client.session_timeout() / 16));
        }
        Poll::Pending
    }

    /// The deadline reserves enough of the lease to reach another server, and less if the link may only be slow.
    fn get_stall_deadline(&self) -> Option<BootInstant> {
        let RequestPipeline { in_flight, send_queue, waiting_since: (since, wake_count), .. } = &self.pipeline;
        let oldest = in_flight.front()?;
        let timeout = self.client.session_timeout();
        let ticks = (BootInstant::now() - *since).div_duration_f64(timeout) * MAX_CLIENT_TICKS;
        let is_receiving = f64::from(self.task.wake_count().wrapping_sub(*wake_count)) > ticks + 2.0;
        let (max_wait, reserve) =
            if oldest.is_large || is_receiving { (timeout, timeout / 12) } else { (timeout * 2 / 5, timeout / 4) };
        let is_lease_required = send_queue.context.is_lease_required.load(Ordering::Relaxed);
        let Some(lease_end) = send_queue.context.lease.get_expiry().filter(|_| is_lease_required) else {
            return Some(*since + max_wait);
        };
        let deadline = (lease_end - reserve).clamp(*since + timeout / 5, *since + max_wait);

        // If the link is slower than measured, a heartbeat can be behind many large replies. A new connection
        // discards them.
        let mut reads_ahead = 0;
        let mut first_heartbeat = None;
        for request in in_flight {
            reads_ahead += usize::from(request.share.is_unsized_read);
            if request.priority == Priority::Heartbeats {
                first_heartbeat = Some(request);
                break;
            }
        }
        let blocked_heartbeat = first_heartbeat.filter(|_| reads_ahead > MIN_READS);
        Some(match blocked_heartbeat {
            Some(heartbeat) => deadline.min((lease_end - timeout / 4).max(heartbeat.sent + timeout / 5)),
            None => deadline,
        })
    }
}

impl RequestPipeline {
    /// Sends the queued requests that the windows admit. Returns true if it stopped at `MAX_SENDS_PER_POLL`.
    fn send_requests(&mut self, client: &Arc<zk::Client>, wake_count: u32) -> bool {
        let now = BootInstant::now();
        let max_in_flight = self.in_flight.len() + MAX_SENDS_PER_POLL;
        if self.in_flight.is_empty() {
            self.waiting_since = (now, wake_count);
        }
        for priority in Priority::ALL {
            while let Some((job, share)) = self.pop_job(priority, now) {
                let Some(mut exchange) = (job.start)(client, &self.send_queue.context) else {
                    self.windows[priority as usize].cancel(&share);
                    continue;
                };
                // The first poll passes the request to the client.
                let outcome = poll_exchange(&mut exchange);
                let is_large = job.size.request_bytes + job.size.reply_bytes.unwrap_or(0) >= LARGE_REQUEST_BYTES;
                let operation = job.operation;
                self.in_flight.push_back(InFlightRequest {
                    exchange,
                    outcome,
                    priority,
                    share,
                    sent: now,
                    is_large,
                    operation,
                });
                if self.in_flight.len() == max_in_flight {
                    return true;
                }
            }
        }
        false
    }

    /// Takes the next job of `priority` if it may be sent. Queues a probe if only the bandwidth estimate blocks it.
    fn pop_job(&mut self, priority: Priority, now: BootInstant) -> Option<(Job, WindowPermit)> {
        let is_limited =
            priority == Priority::Calls && self.send_queue.context.is_lease_required.load(Ordering::Relaxed);
        let read_limit = if is_limited { self.bandwidth.get_read_limit(now) } else { usize::MAX };
        let window = &mut self.windows[priority as usize];
        let mut is_at_read_limit = false;
        let popped = self.send_queue.pop(priority, |size| {
            is_at_read_limit = size.is_unsized_read() && window.unsized_read_count() >= read_limit;
            if is_at_read_limit { None } else { window.admit(size, now) }
        });
        if is_at_read_limit && let Some(probe_bytes) = self.bandwidth.start_probe(now) {
            self.send_queue.push(Priority::BandwidthProbes, create_probe(probe_bytes));
        }
        popped
    }

    /// Delivers the replies that have arrived. Returns true if a queued request may have become sendable.
    fn deliver_replies(&mut self, wake_count: u32, has_ended: bool) -> bool {
        let mut now = None;
        let mut backlogged = [None; Priority::ALL.len()];
        let mut has_new_estimate = false;
        while let Some(request) = self.in_flight.front_mut() {
            if request.outcome.is_pending() {
                request.outcome = poll_exchange(&mut request.exchange);
            }
            let reply_bytes = match request.outcome {
                Poll::Ready(Some(reply_bytes)) => reply_bytes,
                Poll::Ready(None) if !has_ended => 0,
                _ => break,
            };
            let now = *now.get_or_insert_with(BootInstant::now);
            let priority = request.priority;
            let micros = (now - request.sent).as_micros() as u64;
            let round_trip_micros =
                self.send_queue.context.round_trip_micros.fetch_min(micros, Ordering::Relaxed).min(micros);
            if priority == Priority::BandwidthProbes {
                self.bandwidth.finish_probe(reply_bytes, now - request.sent, Duration::from_micros(round_trip_micros));
                has_new_estimate = true;
            }
            let is_backlogged =
                *backlogged[priority as usize].get_or_insert_with(|| self.send_queue.has_jobs(priority));
            self.windows[priority as usize].release(&request.share, reply_bytes, request.sent, now, is_backlogged);
            if let Some(operation) = request.operation {
                self.capabilities.record_response(operation);
            }
            self.waiting_since = (now, wake_count);
            self.in_flight.pop_front();
        }
        has_new_estimate || backlogged.contains(&Some(true))
    }
}

/// A `sync` echoes its path, which need not exist, and requires no permission.
fn create_probe(probe_bytes: usize) -> Job {
    let start = move |client: &Arc<zk::Client>, _: &Arc<ConnectionContext>| {
        let client = client.clone();
        let path = ["/zookeeper/config/probe-", &"0".repeat(probe_bytes)].concat();
        Some(async move { client.sync(&path).await.ok().map(|()| probe_bytes) }.boxed())
    };
    let size = Size { request_bytes: probe_bytes, reply_bytes: Some(probe_bytes) };
    Job { size, operation: None, start: Box::new(start) }
}

/// Needs no waker: only the client's task completes an exchange, and exchanges are polled after each poll of that task.
fn poll_exchange(exchange: &mut Exchange) -> Poll<Option<usize>> {
    exchange.as_mut().poll(&mut Context::from_waker(Waker::noop()))
}

impl Drop for RequestPipeline {
    fn drop(&mut self) {
        self.send_queue.close();
    }
}
