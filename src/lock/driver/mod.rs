//! `Driver`: the one task per handle that passes inputs to the coordinators of all lock paths, and sends their
//! requests.

mod batch;
mod crash;
mod drain;
mod limits;
mod parent_cleanup;
mod parent_history;
mod queue;
mod reply;
mod requests;
mod revalidation;
mod session_view;
mod timers;

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;

use futures::future::{BoxFuture, OptionFuture};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use rustc_hash::FxHashMap;
use tokio::sync::{mpsc, watch};
use tokio::task::unconstrained;
use zk_recipes_engine::{Coordinator, QueueConfig, WatchEvent};

use self::batch::{Replies, Round};
use self::drain::Drain;
use self::limits::{ListingLimit, MAX_BATCH_SIZE, MIN_BATCH_SIZE};
use self::parent_cleanup::ParentCleanup;
use self::parent_history::ParentHistory;
use self::queue::{Queue, QueueKey};
use self::reply::{ParentEvent, PendingWatch};
use self::requests::QueueContext;
use self::session_view::SessionView;
use self::timers::Timers;
use super::acquire_state::{AcquireCommand, Command, QueueId};
use crate::session::{LeaseRequirement, ResolvedPath, Scope, Session, SessionSnapshot};
use crate::time::RuntimeInstant;

/// With this many requests or batches in flight, only a full batch is sent.
const MAX_PARTIAL_BATCHES_IN_FLIGHT: usize = 4;

/// The event of a queue's watch, or `None` if the connection has closed. It is absent if the watch was cancelled.
type WatchOutcome = Option<(QueueId, Option<WatchEvent>)>;

pub(super) struct Driver {
    /// Does not keep the session open: without users, closing it is the most reliable way to delete its nodes.
    session: Arc<Session>,
    view: SessionView,
    commands: mpsc::UnboundedReceiver<Command>,
    queues: FxHashMap<QueueId, Box<Queue>>,
    queue_ids: HashMap<QueueKey, QueueId>,
    last_queue_id: QueueId,
    /// The queues that have had an input since they last advanced.
    ready_queues: Vec<QueueId>,
    /// The queues that have unsent requests.
    sending_queues: Vec<QueueId>,
    replies: FuturesUnordered<BoxFuture<'static, Replies>>,
    events: FuturesUnordered<BoxFuture<'static, WatchOutcome>>,
    drain: Drain,
    timers: Timers,
    listing_limit: ListingLimit,
    parent_history: ParentHistory,
    parent_cleanup: ParentCleanup,
    /// Set while any queue exists.
    lease_requirement: Option<LeaseRequirement>,
}

impl Driver {
    /// Spawns a driver, which runs until the handle is closed.
    pub fn spawn(session: &Session) -> mpsc::UnboundedSender<Command> {
        let session = Arc::new(session.detached());
        let (sender, commands) = mpsc::unbounded_channel();
        session.clone().spawn(async move {
            let driver = Self {
                parent_cleanup: ParentCleanup::spawn(session.clone()),
                session,
                view: SessionView::default(),
                commands,
                queues: FxHashMap::default(),
                queue_ids: HashMap::new(),
                last_queue_id: 0,
                ready_queues: Vec::new(),
                sending_queues: Vec::new(),
                replies: FuturesUnordered::new(),
                events: FuturesUnordered::new(),
                drain: Drain::new(),
                timers: Timers::new(),
                listing_limit: ListingLimit::new(),
                parent_history: ParentHistory::new(),
                lease_requirement: None,
            };
            driver.run().await;
        });
        sender
    }

    async fn run(mut self) {
        // A panic outside of any one queue may have lost inputs of all.
        while AssertUnwindSafe(self.run_event_loop()).catch_unwind().await.is_err() {
            self.replies.clear();
            for id in self.list_queue_ids() {
                self.crash_queue(id);
            }
        }
    }

    async fn run_event_loop(&mut self) {
        let mut snapshots = self.session.subscribe();
        let mut is_open = self.apply_snapshot(&mut snapshots);
        while is_open {
            self.process_ready_inputs();
            let lease_change = self.lease_requirement.as_ref().and_then(|_| self.view.watch_lease());
            tokio::select! {
                biased;
                _ = snapshots.changed() => is_open = self.apply_snapshot(&mut snapshots),
                () = self.timers.wait_until_due() => {
                    is_open = self.apply_snapshot(&mut snapshots);
                    self.fire_timers();
                }
                Some(command) = self.commands.recv() => self.handle_command(command),
                Some(replies) = self.replies.next() => self.on_replies(replies),
                Some(outcome) = self.events.next() => self.on_watch_outcome(outcome),
                Some(()) = OptionFuture::from(lease_change) => {}
            }
        }
    }

    /// Passes all ready inputs to the coordinators, watch events last as they require, and executes the resulting
    /// actions.
    fn process_ready_inputs(&mut self) {
        // Bounded, so that a stream of commands cannot starve the other inputs.
        for _ in 0..self.commands.len() {
            let Ok(command) = self.commands.try_recv() else { break };
            self.handle_command(command);
        }
        while let Some(replies) = self.drain.next_ready(&mut self.replies) {
            self.on_replies(replies);
        }
        while let Some(outcome) = self.drain.next_ready(&mut self.events) {
            self.on_watch_outcome(outcome);
        }
        self.check_lease();
        self.advance_queues();
        self.send_requests();
    }

    fn advance_queues(&mut self) {
        let now = RuntimeInstant::now();
        for id in std::mem::take(&mut self.ready_queues) {
            let Some(queue) = self.queues.get_mut(&id) else { continue };
            let Ok(has_new_requests) = catch_unwind(AssertUnwindSafe(|| queue.advance(&self.view))) else {
                self.crash_queue(id);
                continue;
            };
            if has_new_requests {
                self.sending_queues.push(id);
            }
            if queue.can_retire() {
                self.retire_queue(id, now);
            } else if let Some(deadline) = queue.update_timer(&self.view, now) {
                self.timers.insert(deadline, id);
            }
        }
    }

    /// While many requests are in flight, new ones would only wait behind them. So they accumulate into a batch.
    fn send_requests(&mut self) {
        let can_grow = self.queues.len() >= MIN_BATCH_SIZE && self.sending_queues.len() < MAX_BATCH_SIZE;
        let should_wait = can_grow && self.replies.len() >= MAX_PARTIAL_BATCHES_IN_FLIGHT;
        let Some(connection) = self.view.connection.as_ref().filter(|_| !should_wait) else { return };
        let mut round = Round::default();
        for id in self.sending_queues.drain(..) {
            if let Some(queue) = self.queues.get_mut(&id) {
                queue.take_requests(&mut round);
            }
        }
        self.replies.extend(round.into_futures(&self.session, connection, &self.listing_limit));
    }

    fn handle_command(&mut self, command: Command) {
        match command {
            Command::Acquire(command) => {
                let AcquireCommand { lock_path, config, options, shared_state } = command;
                let id = self.get_or_create_queue(&lock_path, config);
                shared_state.set_queue_id(id);
                self.update_queue(id, |queue, _| queue.acquire(shared_state, options));
            }
            Command::Leave(state) => _ = self.update_queue(state.queue_id(), |queue, _| queue.leave(state.caller)),
            Command::Downgrade(state) => {
                self.update_queue(state.queue_id(), |queue, _| queue.downgrade(state.caller));
            }
            Command::Replaced(state, name) => {
                self.update_queue(state.queue_id(), |queue, _| queue.on_watch_event(Some(WatchEvent::Deleted(name))));
            }
        }
    }

    fn on_replies(&mut self, replies: Replies) {
        self.check_lease();
        for (request_id, reply) in replies {
            if let Some(event) = reply.parent_event {
                self.parent_history.record_event(event);
            }
            let id = request_id.queue;
            let watches = self.update_queue(id, |queue, _| queue.on_reply(request_id.index, reply));
            for (PendingWatch { event, watch }, cancellation) in watches.into_iter().flatten() {
                let event = async move {
                    // Pinned, so that this future contains it only once. Every held lock has one.
                    let reason = cancellation.run_until_cancelled(pin!(watch.wait_until_triggered())).await?;
                    Some((id, PendingWatch::convert_event(event, reason)))
                };
                // Without `unconstrained`, tokio's cooperative budget could hide a ready event from `Drain`.
                self.events.push(unconstrained(event).boxed());
            }
        }
    }

    fn on_watch_outcome(&mut self, outcome: WatchOutcome) {
        if let Some((id, event)) = outcome {
            self.update_queue(id, |queue, _| queue.on_watch_event(event));
        }
    }

    fn fire_timers(&mut self) {
        let now = RuntimeInstant::now();
        while let Some((deadline, id)) = self.timers.pop_due(now) {
            if self.queues.get(&id).is_some_and(|queue| queue.has_timer_at(deadline)) {
                self.update_queue(id, Queue::on_timer);
            }
        }
    }

    /// Applies the latest session snapshot. Returns false if the handle is closed.
    fn apply_snapshot(&mut self, snapshots: &mut watch::Receiver<SessionSnapshot>) -> bool {
        let snapshot = snapshots.borrow_and_update().clone();
        let Ok(connection) = snapshot.connection() else { return false };
        let is_new_connection = connection.map(Arc::as_ptr) != self.view.connection.as_ref().map(Arc::as_ptr);
        let is_new_session = snapshot.lease.as_ref().map(Arc::as_ptr) != self.view.lease.as_ref().map(Arc::as_ptr);
        if !is_new_connection && !is_new_session {
            return true;
        }
        self.view.connection = connection.cloned();
        self.view.lease.clone_from(&snapshot.lease);
        self.replies.clear();
        self.events.clear();
        self.sending_queues.clear();
        for id in self.list_queue_ids() {
            self.update_queue(id, |queue, view| queue.reconnect(view, is_new_session));
        }
        // Guards are doubtful until their nodes are validated, so their requests come first.
        self.ready_queues.sort_by_cached_key(|id| !self.queues.get(id).is_some_and(|queue| queue.has_holder()));
        true
    }

    fn check_lease(&mut self) {
        if self.view.refresh_lease() {
            for id in self.list_queue_ids() {
                self.update_queue(id, |queue, _| queue.check_lease_expiry());
            }
        }
    }
}

/// The set of queues.
impl Driver {
    fn list_queue_ids(&self) -> Vec<QueueId> {
        self.queues.keys().copied().collect()
    }

    /// Passes an input to the queue `id`. Returns `None` if it does not exist, or panics.
    fn update_queue<T>(&mut self, id: QueueId, update: impl FnOnce(&mut Queue, &SessionView) -> T) -> Option<T> {
        let queue = self.queues.get_mut(&id)?;
        if queue.begin_input(&self.view) {
            self.ready_queues.push(id);
        }
        let outcome = catch_unwind(AssertUnwindSafe(|| update(queue, &self.view))).ok();
        if outcome.is_none() {
            self.crash_queue(id);
        }
        outcome
    }

    fn get_or_create_queue(&mut self, lock_path: &ResolvedPath, config: QueueConfig) -> QueueId {
        let key = (lock_path.absolute.clone(), config.layout, config.policy_name().clone());
        let id = *self.queue_ids.entry(key).or_insert(self.last_queue_id + 1);
        if id <= self.last_queue_id {
            return id;
        }
        self.last_queue_id = id;
        let scope = Scope::new(self.session.clone(), lock_path.scope.root.clone());
        let context = QueueContext {
            lock_path: ResolvedPath { scope, path: lock_path.path.clone(), absolute: lock_path.absolute.clone() },
            layout: config.layout,
            policy_name: config.policy_name().clone(),
            parent_cleanup: self.parent_cleanup.clone(),
        };
        let parent_options = self.parent_history.get_options(&context);
        let coordinator = Coordinator::new(config, uuid::Uuid::new_v4().as_u128(), parent_options);
        self.queues.insert(id, Box::new(Queue::new(id, coordinator, context, &self.view)));
        self.lease_requirement.get_or_insert_with(|| self.session.require_lease());
        id
    }

    fn remove_queue(&mut self, id: QueueId) -> Option<Box<Queue>> {
        let queue = self.queues.remove(&id)?;
        self.queue_ids.remove(&queue.get_key());
        if self.queues.is_empty() {
            self.lease_requirement = None;
        }
        Some(queue)
    }

    fn retire_queue(&mut self, id: QueueId, now: RuntimeInstant) {
        let Some(queue) = self.remove_queue(id) else { return };
        let context = queue.context();
        let path = &context.lock_path.absolute;
        self.parent_history.record_use(path, queue.last_parent_event(), now);
        if let Some(ParentEvent::Created { czxid }) = queue.last_parent_event()
            && self.parent_history.may_delete(context, now)
        {
            self.parent_cleanup.add_lock_path(path.clone(), czxid);
        }
    }

    fn crash_queue(&mut self, id: QueueId) {
        if let Some(queue) = self.remove_queue(id) {
            self.session.spawn(queue.clean_up());
        }
    }
}
