//! The dispatcher's event loop, which answers requests in order with the first ready items.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::future::join_all;
use tokio::sync::{OnceCell, mpsc};

use super::heartbeat::HeartbeatDemand;
use super::offer::{LocalReservation, Offer, Reservation, write_offer};
use super::requests::{LocalRequest, Request, RequestTable};
use super::view::{QueueView, UNLOCK_DELAY};
use crate::Result;
use crate::client::{AddWatchMode, EventType, RequestResult};
use crate::recipes::work_queue::context::{ConsumerNode, QueueContext};
use crate::recipes::work_queue::index::{Index, ReservationId};
use crate::recipes::work_queue::reads::verify_items;
use crate::recipes::work_queue::stats::StatsReporter;
use crate::time::{Instant, RuntimeTimer};

/// The interval of the listing that corrects the index for events that the server has withheld.
const LISTING_INTERVAL: Duration = Duration::from_secs(60);
/// The same, without persistent watches.
const UNWATCHED_LISTING_INTERVAL: Duration = Duration::from_millis(250);
/// How long the watch connection may be missing before the dispatcher uses the main one.
const WATCH_CONNECTION_TIMEOUT: Duration = Duration::from_secs(1);
const RECONNECT_DELAY: Duration = Duration::from_millis(100);

pub(super) struct Dispatcher<'a> {
    queue: &'a Arc<QueueContext>,
    /// Identifies this dispatcher's node.
    czxid: i64,
    local_requests: &'a mut mpsc::UnboundedReceiver<LocalRequest>,
    heartbeat_demand: &'a HeartbeatDemand,
    requests: RequestTable,
    ended_id_sender: mpsc::UnboundedSender<ReservationId>,
    ended_ids: mpsc::UnboundedReceiver<ReservationId>,
    stats_reporter: StatsReporter,
    next_listing_time: Instant,
    /// True if a local request has arrived, whose consumer may know of puts whose events have not.
    needs_sync: bool,
}

impl<'a> Dispatcher<'a> {
    pub fn new(
        queue: &'a Arc<QueueContext>,
        czxid: i64,
        local_requests: &'a mut mpsc::UnboundedReceiver<LocalRequest>,
        heartbeat_demand: &'a HeartbeatDemand,
    ) -> Self {
        let (ended_id_sender, ended_ids) = mpsc::unbounded_channel();
        Self {
            queue,
            czxid,
            local_requests,
            heartbeat_demand,
            requests: RequestTable::default(),
            ended_id_sender,
            ended_ids,
            stats_reporter: StatsReporter::new(queue.path()),
            next_listing_time: Instant::now(),
            needs_sync: false,
        }
    }

    /// Returns when the role is lost, or the local consumer is gone. Fails if the server rejects a read.
    pub async fn run(&mut self) -> Result<()> {
        let session = self.queue.items.session();
        let watch_session = OnceCell::new();
        loop {
            let connect = async {
                let start = || session.get_watch_session(AddWatchMode::PersistentRecursive);
                watch_session.get_or_try_init(start).await?.wait_for_connection().await
            };
            let connection = tokio::select! {
                biased;
                connection = connect => connection?,
                outcome = self.serve_main_connection() => return outcome,
            };
            let mut view = QueueView::new(self.queue, connection);
            let outcome = match view.add_watches().await {
                Ok(()) => self.serve_view(view).await,
                Err(error) => Err(error),
            };
            if let Some(outcome) = self.handle_end_of_view(outcome).await {
                return outcome;
            }
        }
    }

    /// Serves requests by listings while there is no watch connection, as when a server's connection limit is reached.
    async fn serve_main_connection(&mut self) -> Result<()> {
        loop {
            let connect = async {
                RuntimeTimer::after(WATCH_CONNECTION_TIMEOUT).await;
                self.queue.items.session().wait_for_connection().await
            };
            let connection = tokio::select! {
                connection = connect => connection?,
                () = wait_until_closed(self.local_requests, &mut self.requests) => return Ok(()),
            };
            let outcome = self.serve_view(QueueView::new(self.queue, connection)).await;
            if let Some(outcome) = self.handle_end_of_view(outcome).await {
                return outcome;
            }
        }
    }

    /// Returns the dispatcher's result, or `None` after a delay if `outcome` is the loss of the connection.
    async fn handle_end_of_view(&self, outcome: RequestResult<()>) -> Option<Result<()>> {
        match outcome {
            Ok(()) => Some(Ok(())),
            Err(error) if error.is_rejection() => Some(Err(error.into_error(self.queue.path()))),
            Err(_) => {
                self.heartbeat_demand.set(false);
                RuntimeTimer::after(RECONNECT_DELAY).await;
                None
            }
        }
    }

    pub fn take_local_request(&mut self) -> Option<LocalRequest> {
        self.requests.take_local()
    }

    async fn serve_view(&mut self, mut view: QueueView<'_>) -> RequestResult<()> {
        self.heartbeat_demand.set(true);
        self.next_listing_time = Instant::now();
        // The first listing covers the requests so far.
        while let Ok(request) = self.local_requests.try_recv() {
            self.requests.add_local(request);
        }
        loop {
            if !self.update_view(&mut view).await? {
                return Ok(());
            }
            self.answer_requests(&mut view.index);
            self.heartbeat_demand.set(self.requests.has_unanswered_remote());
            self.delete_orphaned_records(&mut view);
            self.stats_reporter.report_if_due(self.queue, &view.index);
            let timer = RuntimeTimer::after(self.get_wake_delay(&view));
            tokio::select! {
                biased;
                request = self.local_requests.recv() => match request {
                    Some(request) => {
                        self.requests.add_local(request);
                        self.needs_sync = true;
                    }
                    None => return Ok(()),
                },
                Some(id) = self.ended_ids.recv() => self.end_reservation(id, &mut view.index),
                outcome = view.wait_for_event() => outcome?,
                () = timer => {}
            }
        }
    }

    /// Brings `view` and the requests up to date. Returns false if the role is lost.
    async fn update_view(&mut self, view: &mut QueueView<'_>) -> RequestResult<bool> {
        let needs_sync = std::mem::take(&mut self.needs_sync);
        let is_listing_due = self.next_listing_time <= Instant::now() || (needs_sync && !view.is_watched());
        if needs_sync || is_listing_due {
            // The events of all earlier commits precede the response.
            view.connection.requests.sync("/").await?;
        }
        if is_listing_due && !self.apply_listing(view).await? {
            return Ok(false);
        }
        view.apply_received_events()?;
        verify_items(&view.connection.requests, self.queue, &mut view.index).await?;
        for (name, event_type) in std::mem::take(&mut view.consumer_events) {
            match (self.queue.parse_consumer_node(&name), event_type) {
                (Some(ConsumerNode::Request(count)), EventType::NodeCreated) => self.requests.add_remote(&name, count),
                (Some(ConsumerNode::Request(_)), _) => self.remove_remote_request(&name, &mut view.index),
                // The listing shows whether the dispatcher's node is still this one's.
                (_, EventType::NodeDeleted) => self.next_listing_time = Instant::now(),
                _ => {}
            }
        }
        self.expire_offers(&mut view.index);
        view.index.advance_time(SystemTime::now());
        Ok(true)
    }

    /// Returns false if the role is lost.
    async fn apply_listing(&mut self, view: &mut QueueView<'_>) -> RequestResult<bool> {
        let node = self.queue.locks.scope.resolve(self.queue.get_dispatcher_path());
        let stat = view.connection.requests.check_stat(node.absolute.as_str()).await?;
        if stat.is_none_or(|stat| stat.czxid != self.czxid) {
            return Ok(false);
        }
        let names = view.apply_listing().await?;
        let listed_names: HashSet<_> = names.iter().map(String::as_str).collect();
        for name in self.requests.list_remote_names().iter().filter(|name| !listed_names.contains(&***name)) {
            self.remove_remote_request(name, &mut view.index);
        }
        for name in &names {
            if let Some(ConsumerNode::Request(item_count)) = self.queue.parse_consumer_node(name) {
                self.requests.add_remote(name, item_count);
            }
        }
        let interval = if view.is_watched() { LISTING_INTERVAL } else { UNWATCHED_LISTING_INTERVAL };
        self.next_listing_time = Instant::now() + interval;
        Ok(true)
    }

    fn answer_requests(&mut self, index: &mut Index) {
        let zk = &self.queue.zk;
        let max_name_bytes = self.queue.locks.session().config.packet_limit / 8;
        while index.has_ready()
            && let Some((id, request)) = self.requests.pop_unanswered()
        {
            let item_count = match &request {
                Request::Local(request) if request.response.is_closed() => continue,
                Request::Local(LocalRequest { item_count, .. }) | Request::Remote { item_count, .. } => *item_count,
            };
            let candidates = index.reserve(id, item_count, max_name_bytes);
            let item_names = candidates.iter().map(|candidate| candidate.item.name.clone()).collect();
            self.requests.record_reservation(id, item_names);
            match request {
                Request::Local(request) => {
                    let _guard = LocalReservation { id, ended_ids: self.ended_id_sender.clone() };
                    let _ = request.response.send(Ok(Offer { candidates, reservation: Reservation::Local { _guard } }));
                }
                Request::Remote { node_name, .. } => {
                    zk.runtime().spawn(write_offer(self.queue.clone(), node_name, candidates));
                }
            }
        }
    }

    /// Deletes the requests of consumers that have not acted on their offers.
    fn expire_offers(&mut self, index: &mut Index) {
        let zk = &self.queue.zk;
        while let Some((_, name)) = self.requests.get_next_deadline().filter(|(time, _)| *time <= Instant::now()) {
            zk.runtime().spawn(zk.delete(self.queue.locks.path.child(&name)).guaranteed().into_future());
            self.remove_remote_request(&name, index);
        }
    }

    fn remove_remote_request(&mut self, node_name: &str, index: &mut Index) {
        if let Some(id) = self.requests.remove_remote(node_name) {
            self.end_reservation(id, index);
        }
    }

    /// The events of the consumer's locks may still be in flight, so the items are verified after a delay.
    fn end_reservation(&mut self, id: ReservationId, index: &mut Index) {
        let verification_time = Instant::now() + UNLOCK_DELAY;
        for name in self.requests.take_reservation(id) {
            index.end_reservation(id, &name, verification_time);
        }
    }

    fn delete_orphaned_records(&self, view: &mut QueueView<'_>) {
        let names = view.take_orphaned_records(Instant::now());
        if !names.is_empty() {
            let queue = self.queue.clone();
            self.queue.zk.runtime().spawn(async move {
                join_all(names.iter().map(|name| queue.delete_orphaned_record(name))).await;
            });
        }
    }

    fn get_wake_delay(&self, view: &QueueView<'_>) -> Duration {
        let times = [
            self.requests.get_next_deadline().map(|(time, _)| time),
            view.index.get_next_verification_time(),
            view.get_next_orphan_check_time(),
            self.stats_reporter.get_next_time(),
        ];
        let wake_time = times.into_iter().flatten().fold(self.next_listing_time, Instant::min);
        let delay = wake_time.saturating_duration_since(Instant::now());
        let due_time = view.index.get_next_due_time();
        due_time.map_or(delay, |time| time.duration_since(SystemTime::now()).unwrap_or_default().min(delay))
    }
}

/// Stores the local consumer's requests until it is gone.
async fn wait_until_closed(local_requests: &mut mpsc::UnboundedReceiver<LocalRequest>, table: &mut RequestTable) {
    while let Some(request) = local_requests.recv().await {
        table.add_local(request);
    }
}
