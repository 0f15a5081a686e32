//! `Queue`: the driver's state for one coordinator, which connects it to its callers and its requests.

use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;
use tokio_util::sync::{CancellationToken, DropGuard};
use zk_recipes_engine::{
    AcquireOptions, Action, CallerId, Coordinator, Layout, Notification, Rejection, Request, Response, WatchEvent,
};

use super::batch::{QueueRequests, RequestId, Round};
use super::crash;
use super::reply::{ParentEvent, PendingWatch, Reply, ReplyOrder};
use super::requests::QueueContext;
use super::revalidation::UnvalidatedHolders;
use super::session_view::SessionView;
use crate::client::OptionalOperation;
use crate::lock::acquire_state::{AcquireState, Grant, QueueId, SharedAcquireState};
use crate::path::ZkPath;
use crate::session::LossCause;
use crate::time::RuntimeInstant;

/// The delay before resuming on a connection that failed a request but is still open, as after throttling.
const RESUME_DELAY: Duration = Duration::from_millis(100);
/// How long a queue outlives its last caller, if what it has observed may save the next caller a request.
const IDLE_TIMEOUT: Duration = Duration::from_millis(100);

/// The absolute lock path, the layout and the policy name.
pub(super) type QueueKey = (ZkPath, Layout, Arc<str>);

#[derive(Clone, Copy, PartialEq)]
enum TimerKind {
    Tick,
    Resume,
    Idle,
}

pub(super) struct Queue {
    id: QueueId,
    coordinator: Coordinator,
    context: Arc<QueueContext>,
    callers: FxHashMap<CallerId, Arc<SharedAcquireState>>,
    is_connected: bool,
    has_input: bool,
    unsent_requests: Vec<Request>,
    reply_order: ReplyOrder,
    /// Dropping it cancels the queue's watches.
    watch_scope: Option<DropGuard>,
    unvalidated: UnvalidatedHolders,
    timer: Option<(TimerKind, RuntimeInstant)>,
    /// The number of consecutive rounds whose batch failed for this queue.
    abort_count: u8,
    /// The number of children in the last listing.
    child_count: usize,
    last_parent_event: Option<ParentEvent>,
    /// True if this queue has waited for another session.
    is_contended: bool,
    /// True if it has been idle for `IDLE_TIMEOUT`.
    is_expired: bool,
}

/// Inputs.
impl Queue {
    pub fn new(id: QueueId, coordinator: Coordinator, context: QueueContext, view: &SessionView) -> Self {
        let mut queue = Self {
            id,
            coordinator,
            context: Arc::new(context),
            callers: FxHashMap::default(),
            is_connected: false,
            has_input: false,
            unsent_requests: Vec::new(),
            reply_order: ReplyOrder::default(),
            watch_scope: None,
            unvalidated: UnvalidatedHolders::default(),
            timer: None,
            abort_count: 0,
            child_count: 0,
            last_parent_event: None,
            is_contended: false,
            is_expired: false,
        };
        queue.connect(view);
        queue
    }

    /// Must precede each input. Returns true for the first since the queue last advanced.
    pub fn begin_input(&mut self, view: &SessionView) -> bool {
        self.coordinator.set_lease_live(view.is_lease_live);
        !std::mem::replace(&mut self.has_input, true)
    }

    pub fn acquire(&mut self, shared_state: Arc<SharedAcquireState>, options: AcquireOptions) {
        let caller = shared_state.caller;
        self.is_expired = false;
        self.callers.insert(caller, shared_state);
        self.coordinator.acquire(caller, options);
    }

    pub fn leave(&mut self, caller: CallerId) {
        self.coordinator.leave(caller);
    }

    pub fn downgrade(&mut self, caller: CallerId) {
        self.coordinator.downgrade(caller);
    }

    /// Handles the reply to the request `index`. Returns the watches to await, each with its cancellation.
    pub fn on_reply(&mut self, index: u64, reply: Reply) -> Vec<(PendingWatch, CancellationToken)> {
        let mut watches = Vec::new();
        let mut next_reply = self.reply_order.accept(index, reply);
        while let Some(Reply { response, watch, parent_event }) = next_reply {
            let Some(response) = response else {
                self.abort_count = self.abort_count.saturating_add(1);
                self.disconnect();
                return Vec::new();
            };
            self.record_response(&response, watch.as_ref());
            self.last_parent_event =
                parent_event.filter(|event| *event != ParentEvent::NotCreated).or(self.last_parent_event);
            self.coordinator.on_response(response);
            if let Some(watch) = watch {
                let scope = self.watch_scope.get_or_insert_with(|| CancellationToken::new().drop_guard());
                watches.push((watch, scope.token().clone()));
            }
            next_reply = self.reply_order.pop_buffered();
        }
        watches
    }

    /// `event` is `None` if the connection has closed.
    pub fn on_watch_event(&mut self, event: Option<WatchEvent>) {
        self.is_contended |= matches!(&event, Some(WatchEvent::Deleted(name)) if !self.coordinator.owns(name));
        match event {
            Some(event) => self.coordinator.on_watch_event(event),
            None => self.disconnect(),
        }
    }

    pub fn on_timer(&mut self, view: &SessionView) {
        match self.timer.take() {
            Some((TimerKind::Tick, _)) => self.coordinator.on_tick(),
            Some((TimerKind::Resume, _)) => self.connect(view),
            Some((TimerKind::Idle, _)) => self.is_expired = true,
            None => {}
        }
    }

    /// Moves to the connection of `view`, if it has one.
    pub fn reconnect(&mut self, view: &SessionView, is_new_session: bool) {
        self.disconnect();
        self.abort_count = 0;
        if is_new_session {
            self.coordinator.on_session_ended();
        }
        self.connect(view);
    }

    pub fn check_lease_expiry(&self) {
        for shared_state in self.callers.values() {
            shared_state.update(AcquireState::check_lease_expiry);
        }
    }

    fn connect(&mut self, view: &SessionView) {
        if let Some(connection) = view.connection.as_ref().filter(|_| !self.is_connected) {
            self.is_connected = true;
            self.unvalidated = UnvalidatedHolders::new(connection.id, self.callers.values());
            if self.context.lock_path.session().is_unsupported(OptionalOperation::MultiWithCreate2) {
                self.coordinator.forbid_atomic_create();
            }
            self.coordinator.on_connected();
        }
    }

    fn disconnect(&mut self) {
        self.is_connected = false;
        self.unsent_requests.clear();
        self.reply_order.abandon_requests();
        self.watch_scope = None;
        self.coordinator.on_disconnected();
    }

    fn record_response(&mut self, response: &Result<Response, Rejection>, watch: Option<&PendingWatch>) {
        match (response, watch) {
            (Ok(Response::Children(names) | Response::Incompatible { children: names, .. }), _) => {
                self.child_count = names.len();
                self.unvalidated.mark_validated(names.iter().map(String::as_str));
            }
            (_, Some(PendingWatch { event: WatchEvent::Modified(name), .. })) => {
                self.unvalidated.mark_validated([&**name].into_iter());
            }
            (Ok(Response::Created(..) | Response::Done), _) => self.abort_count = 0,
            (Err(Rejection::Aborted), _) => self.abort_count = self.abort_count.saturating_add(1),
            _ => {}
        }
    }
}

/// Outputs.
impl Queue {
    /// Processes the inputs so far, and notifies the callers. Returns true if the queue had no unsent request, and now
    /// has one.
    pub fn advance(&mut self, view: &SessionView) -> bool {
        let had_requests = !self.unsent_requests.is_empty();
        self.has_input = false;
        self.coordinator.advance();
        while let Some(action) = self.coordinator.next_action() {
            match action {
                Action::Notify(caller, notification) => self.notify_caller(caller, notification, view),
                Action::Send(request) => self.unsent_requests.push(request),
            }
        }
        self.coordinator.shrink_to_fit();
        !had_requests && !self.unsent_requests.is_empty()
    }

    /// Moves the unsent requests to `round`.
    pub fn take_requests(&mut self, round: &mut Round) {
        let requests = std::mem::take(&mut self.unsent_requests);
        let queue_requests = QueueRequests {
            context: &self.context,
            first_id: RequestId { queue: self.id, index: self.reply_order.add_requests(requests.len()) },
            requests,
            abort_count: self.abort_count,
            child_count: self.child_count,
        };
        round.add(queue_requests, |request| self.get_candidate_id(request));
    }

    pub fn can_retire(&self) -> bool {
        let has_useful_state = self.is_contended || self.coordinator.has_predictions();
        self.coordinator.is_idle() && (self.is_expired || !has_useful_state)
    }

    /// Starts or cancels the queue's timer. Returns the deadline of a new one.
    pub fn update_timer(&mut self, view: &SessionView, now: RuntimeInstant) -> Option<RuntimeInstant> {
        let required_timer = if self.coordinator.is_idle() {
            Some((TimerKind::Idle, IDLE_TIMEOUT))
        } else if self.is_connected {
            self.coordinator.get_tick_delay().map(|delay| (TimerKind::Tick, delay))
        } else {
            view.connection.as_ref().map(|_| (TimerKind::Resume, RESUME_DELAY))
        };
        if required_timer.map(|(kind, _)| kind) == self.timer.map(|(kind, _)| kind) {
            return None;
        }
        self.timer = required_timer.map(|(kind, delay)| (kind, now + delay));
        self.timer.map(|(_, deadline)| deadline)
    }

    pub fn has_timer_at(&self, deadline: RuntimeInstant) -> bool {
        self.timer.is_some_and(|(_, own_deadline)| own_deadline == deadline)
    }

    pub fn has_holder(&self) -> bool {
        self.callers.values().any(|shared_state| {
            let state = shared_state.state.lock();
            state.grant().is_some() && !state.is_released()
        })
    }

    pub fn context(&self) -> &QueueContext {
        &self.context
    }

    pub fn get_key(&self) -> QueueKey {
        (self.context.lock_path.absolute.clone(), self.context.layout, self.context.policy_name.clone())
    }

    pub fn last_parent_event(&self) -> Option<ParentEvent> {
        self.last_parent_event
    }

    /// Fails the callers and deletes their nodes, after a panic.
    pub async fn clean_up(self: Box<Self>) {
        let Self { coordinator, context, callers, watch_scope, .. } = *self;
        drop(watch_scope);
        crash::clean_up(&context.lock_path, callers.into_values().collect(), move |name| coordinator.owns(name)).await;
    }

    /// Returns the id that the node of `request` must have as its data, if that watches our own node in an election.
    fn get_candidate_id(&self, request: &Request) -> Option<Arc<[u8]>> {
        match request {
            Request::Watch(name) if self.context.layout == Layout::Latch => self.coordinator.get_node_data(name),
            _ => None,
        }
    }

    fn notify_caller(&mut self, caller: CallerId, notification: Notification, view: &SessionView) {
        let is_final = matches!(notification, Notification::Failed(_) | Notification::Left(_));
        let Some(shared_state) = self.callers.get(&caller) else { return };
        if let (Notification::Lost, Some(connection)) = (&notification, &view.connection)
            && !shared_state.state.lock().is_being_replaced()
        {
            connection.report_ephemeral_deleted();
        }
        shared_state.update(|state| match notification {
            Notification::Granted { node, token } => {
                let grant = Grant {
                    path: self.context.lock_path.path.clone(),
                    session_id: view.connection.as_ref().map(|connection| connection.session_id),
                    node,
                    layout: self.context.layout,
                    token,
                    lease: view.lease.clone().unwrap_or_default(),
                    term: view.term,
                    is_contended: self.is_contended,
                };
                state.record_grant(grant, self.unvalidated.connection_id);
            }
            Notification::Failed(failure) => state.record_failure(failure),
            Notification::Downgraded => state.complete_downgrade(),
            Notification::Lost => state.record_loss(LossCause::NodeDeleted),
            Notification::Left(outcome) => state.complete_release(outcome),
        });
        if is_final {
            self.callers.remove(&caller);
        }
    }
}
