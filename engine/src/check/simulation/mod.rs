//! Runs a schedule against tasks in several sessions, their coordinators, and the server model.

mod faults;

use std::fmt;
use std::sync::Arc;

use zk_recipes_policies::{FairnessPolicy, Mode};

use super::client::{Client, Message, Mutation};
use super::curator;
use super::history::{Event, History, Invariant};
use super::priorities::Priorities;
use super::safety::{CheckResult, Safety};
use super::server::{Server, SessionId, identity};
use super::starvation::StarvationAnalysis;
use super::state::SimulationState;
use super::step::{SESSIONS, Step};
use super::task::{Task, is_curator_writer, is_engine_holder, is_engine_writer};
use super::tenants::find_admitted_tasks;
use crate::{AcquireOptions, CallerId, Failure, Layout, Notification, QueueConfig, QueueEntry};

/// The number of rounds after which a simulation that has not settled counts as livelocked.
const MAX_SETTLE_ROUNDS: usize = 1_000;

/// A simulated lock. Task ids start at 1, in the order of the acquire calls.
#[derive(Clone)]
pub struct Simulation {
    pub(super) state: SimulationState,
    pub(super) mutation: Option<Mutation>,
    /// True if acquires may fail with a server error or an exhausted sequence counter.
    pub(super) expects_failures: bool,
    /// True if acquires may fail because the policy has a cycle.
    pub(super) expects_cycles: bool,
    safety: Safety,
    history: History,
    trace: Vec<Arc<str>>,
    is_batching: bool,
    /// Sessions that their clients have abandoned, and that the server has not expired yet.
    abandoned: Vec<SessionId>,
    task_count: u64,
    unique_id: u64,
}

impl fmt::Debug for Simulation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.state.clients.iter().map(|client| client.config.policy_name())).finish()
    }
}

impl Simulation {
    /// Creates a read-write lock with [`SESSIONS`] sessions, which all use `policy`.
    pub fn new(policy: impl FairnessPolicy) -> Self {
        let policy: Arc<dyn FairnessPolicy> = Arc::new(policy);
        let analysis = StarvationAnalysis::new(policy.clone(), Priorities::default());
        Self::with_policies([(); SESSIONS].map(|()| policy.clone())).with_starvation_analysis(Arc::new(analysis))
    }

    pub(super) fn with_starvation_analysis(mut self, analysis: Arc<StarvationAnalysis>) -> Self {
        self.history.starvation = Some(analysis);
        self
    }

    pub(super) fn with_policies(policies: [Arc<dyn FairnessPolicy>; SESSIONS]) -> Self {
        let client = |(owner, policy)| Client::new(QueueConfig::new(Layout::ReadWrite, policy), owner);
        let clients = policies.into_iter().enumerate().map(client).collect();
        Self {
            state: SimulationState {
                server: Server::default(),
                clients,
                tasks: Default::default(),
                task_by_identity: Default::default(),
            },
            mutation: None,
            expects_failures: false,
            expects_cycles: false,
            safety: Safety::default(),
            history: History::default(),
            trace: Vec::new(),
            is_batching: false,
            abandoned: Vec::new(),
            task_count: 0,
            unique_id: SESSIONS as u64,
        }
    }

    /// Returns the events so far.
    pub fn history(&self) -> &History {
        &self.history
    }

    /// Returns the ids of the tasks that were granted and have not released.
    pub fn holders(&self) -> Vec<u64> {
        self.state.find_tasks(|task| task.granted)
    }

    /// Returns the ids of the waiting tasks.
    pub fn waiters(&self) -> Vec<u64> {
        self.state.find_tasks(|task| !task.granted)
    }

    /// Returns the queue as it is stored on the server.
    pub fn get_queue_entries(&self) -> Vec<QueueEntry> {
        self.state.server.get_queue_entries()
    }

    /// Executes `step`.
    ///
    /// # Errors
    /// A description of the violated invariant.
    pub fn apply(&mut self, step: Step) -> Result<(), String> {
        if let Some(session) = step.session().filter(|session| *session >= SESSIONS) {
            return Err(format!("invalid session index {session} in the schedule: there are only {SESSIONS} sessions"));
        }
        if !step.is_input() {
            self.advance()?;
        }
        match step {
            Step::Acquire { session, mode, priority, waits } => {
                self.acquire(session, Task { priority, ..Task::new(Some(session), mode, waits) })
            }
            Step::AcquireAsTenant { session, mode, priority, tenant } => {
                let task =
                    Task { priority, tenant: Some(tenant), is_at_gate: true, ..Task::new(Some(session), mode, true) };
                self.acquire(session, task);
            }
            Step::Cancel { pick } => self.with_task(pick, |task| !task.granted, Self::leave),
            Step::Release { pick } => self.with_task(pick, |task| task.granted, Self::leave),
            Step::Reacquire { pick, mode } => self.with_task(pick, is_engine_holder, |this, task_id| {
                let Task { session, priority, .. } = this.state.tasks[&task_id];
                this.leave(task_id);
                this.acquire(session.unwrap_or_default(), Task { priority, ..Task::new(session, mode, true) });
            }),
            Step::Downgrade { pick } => self.with_task(pick, is_engine_writer, Self::downgrade),
            Step::Serve { session } => _ = self.serve(session),
            Step::ServeBatch { session, is_aborted } => self.serve_batch(session, is_aborted),
            Step::Deliver { session } => _ = self.state.clients[session].deliver(),
            Step::Notify { session } => self.state.clients[session].deliver_events(),
            Step::RoundTrip { session } => {
                while self.serve(session) {}
                while self.state.clients[session].deliver() {}
            }
            Step::Backlog { session } => {
                while self.serve(session) {}
                self.state.clients[session].deliver_responses_first();
            }
            Step::Tick { session } => {
                self.state.clients[session].coordinator_mut().on_tick();
                self.retire_if_idle(session);
            }
            Step::Disconnect { session, served } => {
                self.record_trace(format!("session {session} is disconnected"));
                for _ in 0..served {
                    self.serve(session);
                }
                self.state.clients[session].disconnect(&mut self.state.server);
            }
            Step::Reconnect { session } => self.reconnect(session),
            Step::LapseLease { session } => self.lapse_lease(session),
            Step::Expire { session } => {
                self.lapse_lease(session);
                self.record_trace(format!("the server expires session {session}"));
                self.state.clients[session].expired = true;
                self.state.server.end_session(self.state.clients[session].owner);
            }
            Step::Abandon { session } => self.replace_session(session),
            Step::DenyNextRequest { session } => {
                self.record_trace(format!("the next request of session {session} is denied"));
                self.state.clients[session].denies_next_request = true;
                self.expects_failures = true;
            }
            Step::DeleteExternally { pick } => self.delete_externally(pick),
            Step::DeleteEmptyParent => self.state.server.delete_empty_parent(),
            Step::SkipTickets { count } => self.state.server.skip_tickets(count),
            Step::CuratorAcquire { mode } => {
                let node = curator::create_claim(&mut self.state.server, mode);
                let task_id = self.start_task(Task { node, ..Task::new(None, mode, true) });
                self.record_curator_node(task_id);
            }
            Step::CuratorProceed { pick } => self.with_task(
                pick,
                |task| task.session.is_none(),
                |this, task_id| {
                    if this.state.tasks[&task_id].granted {
                        this.leave(task_id)
                    } else {
                        _ = this.poll_curator(task_id)
                    }
                },
            ),
            Step::CuratorDowngrade { pick } => self.with_task(pick, is_curator_writer, Self::downgrade),
            Step::BatchWithNext => {
                self.is_batching = true;
                return Ok(());
            }
            Step::Settle => return self.settle(),
        }
        self.post_events();
        let was_batching = std::mem::take(&mut self.is_batching);
        if was_batching && step.is_input() { Ok(()) } else { self.advance() }
    }

    /// Releases the holders one at a time until every task was granted, and checks that nothing leaked.
    pub(super) fn finish(&mut self) -> CheckResult {
        self.settle()?;
        while let Some(&holder) = self.holders().first() {
            self.leave(holder);
            self.settle()?;
        }
        for session in 0..self.state.clients.len() {
            self.retire_if_idle(session);
        }
        Safety::check_no_leaks(&self.state)
    }

    pub(super) fn check_invariants(&self, invariants: &[Invariant]) -> CheckResult {
        invariants.iter().try_for_each(|invariant| invariant(&self.history))
    }

    pub(super) fn format_trace(&self) -> String {
        self.trace.iter().map(|line| format!("  {line}\n")).collect()
    }

    fn record_trace(&mut self, line: String) {
        self.trace.push(line.into());
    }

    fn with_task(&mut self, pick: usize, predicate: fn(&Task) -> bool, action: impl FnOnce(&mut Self, u64)) {
        let candidates = self.state.find_tasks(|task| predicate(task) && !task.is_cached);
        if !candidates.is_empty() {
            action(self, candidates[pick % candidates.len()]);
        }
    }

    fn start_task(&mut self, task: Task) -> u64 {
        self.task_count += 1;
        let client = task.session.map_or("Curator".to_owned(), |session| format!("session {session}"));
        let verb = if task.waits { "requests" } else { "tries" };
        let mut line = format!("task {} {verb} the {} lock in {client}", self.task_count, task.mode);
        if task.priority != 0 {
            line += &format!(", with priority {}", task.priority);
        }
        if let Some(tenant) = task.tenant {
            line += &format!(", for tenant {tenant}");
        }
        self.record_trace(line);
        self.state.tasks.insert(self.task_count, task);
        self.task_count
    }

    fn acquire(&mut self, session: usize, task: Task) {
        let Task { mode, priority, tenant, is_at_gate, .. } = task;
        let task_id = self.start_task(task);
        self.history.events.push(Event::Requested { task: task_id, session, mode, priority, tenant });
        if !is_at_gate {
            self.call_coordinator(task_id);
        }
    }

    fn call_coordinator(&mut self, task_id: u64) {
        let is_semaphore = self.state.permits().is_some();
        let Some(task) = self.state.tasks.get_mut(&task_id) else { return };
        task.is_at_gate = false;
        task.requested_at = self.state.server.zxid;
        let Task { session, mode, priority, waits, .. } = *task;
        // A semaphore's leases ignore priorities, so a positive one selects the tasks whose claim replaces a mutex
        // node.
        let replaces = (is_semaphore && priority > 0).then(|| "/mutex".into());
        let options = AcquireOptions { mode, priority, resumes: None, data: [].into(), waits, replaces };
        self.state.clients[session.unwrap_or_default()].coordinator_mut().acquire(CallerId(task_id), options);
    }

    /// Starts a task that schedule steps never pick, and returns its id.
    #[cfg(test)]
    pub(super) fn acquire_for_cache(&mut self, session: usize, mode: Mode) -> u64 {
        self.acquire(session, Task { is_cached: true, ..Task::new(Some(session), mode, true) });
        self.task_count
    }

    pub(super) fn leave(&mut self, task_id: u64) {
        let Some(task) = self.state.tasks.remove(&task_id) else { return };
        self.record_trace(format!("task {task_id} {}", if task.granted { "releases" } else { "cancels" }));
        match (task.session, task.node) {
            _ if task.is_at_gate => self.history.events.push(Event::Left { task: task_id }),
            (Some(session), _) => {
                self.safety.on_task_left(task_id);
                self.history.events.push(Event::Left { task: task_id });
                self.state.clients[session].coordinator_mut().leave(CallerId(task_id));
            }
            (None, Some(node)) => self.state.server.delete(&node),
            (None, None) => {}
        }
    }

    pub(super) fn downgrade(&mut self, task_id: u64) {
        self.record_trace(format!("task {task_id} downgrades"));
        let Some(task) = self.state.tasks.get_mut(&task_id) else { return };
        // A caller stops writing before it requests a downgrade.
        task.mode = Mode::Read;
        match task.session {
            Some(session) => {
                task.downgrading = true;
                self.history.events.push(Event::Downgraded { task: task_id });
                self.state.clients[session].coordinator_mut().downgrade(CallerId(task_id));
            }
            None => {
                task.node = task.node.as_ref().map(|node| curator::downgrade(&mut self.state.server, node));
                self.record_curator_node(task_id);
            }
        }
    }

    fn record_curator_node(&mut self, task_id: u64) {
        if let Some(node) = &self.state.tasks[&task_id].node {
            self.state.task_by_identity.insert(identity(node).to_owned(), task_id);
        }
    }

    fn poll_curator(&mut self, task_id: u64) -> bool {
        let Some(task) = self.state.tasks.get_mut(&task_id) else { return false };
        task.granted = task.node.as_ref().is_some_and(|node| curator::is_holder(&self.state.server, node, task.mode));
        if task.granted {
            self.trace.push(format!("task {task_id} is granted").into());
        }
        task.granted
    }

    fn serve(&mut self, session: usize) -> bool {
        let Some(response) = self.state.clients[session].serve(&mut self.state.server, self.mutation) else {
            return false;
        };
        self.post_events();
        self.record_arrivals();
        self.state.clients[session].inbound.push_back(response);
        true
    }

    fn serve_batch(&mut self, session: usize, is_aborted: bool) {
        let responses = self.state.clients[session].serve_batch(&mut self.state.server, is_aborted);
        self.post_events();
        self.record_arrivals();
        self.state.clients[session].inbound.extend(responses);
    }

    fn post_events(&mut self) {
        for (owner, event) in self.state.server.fired.drain(..) {
            let watcher = self.state.clients.iter_mut().find(|client| client.owner == owner && client.connected);
            if let Some(client) = watcher {
                client.inbound.push_back(Message::Event(event));
            }
        }
    }

    /// Records an event for each waiting task whose node has appeared on or disappeared from the server.
    fn record_arrivals(&mut self) {
        let SimulationState { server, clients, tasks, task_by_identity } = &mut self.state;
        for (&task_id, task) in tasks.iter_mut().filter(|(_, task)| !task.granted) {
            let identity =
                task.session.and_then(|session| clients[session].coordinator().get_identity(CallerId(task_id)));
            let current_identity = identity.filter(|identity| server.find_node_of(identity).is_some());
            if current_identity != task.arrived_identity.as_deref() {
                if task.arrived_identity.is_some() {
                    self.history.events.push(Event::Evicted { task: task_id });
                }
                if let Some(identity) = current_identity {
                    let position = server.get_arrival_zxid(identity);
                    let ticket = server.get_ticket(identity).unwrap_or_default();
                    self.history.events.push(Event::Arrived { task: task_id, position, ticket });
                    self.trace.push(format!("task {task_id} arrives with ticket {ticket}").into());
                    task_by_identity.entry(identity.to_owned()).or_insert(task_id);
                }
                task.arrived_identity = current_identity.map(String::from);
            }
        }
    }

    fn end_task(&mut self, task_id: u64, reason: &str) {
        self.state.tasks.remove(&task_id);
        self.history.events.push(Event::Left { task: task_id });
        self.record_trace(format!("task {task_id} {reason}"));
    }

    fn advance(&mut self) -> CheckResult {
        self.post_events();
        self.record_arrivals();
        for session in 0..self.state.clients.len() {
            self.state.clients[session].advance();
            while let Some((CallerId(task_id), notification, listed_at)) =
                self.state.clients[session].notifications.pop_front()
            {
                self.notify(session, task_id, notification, listed_at)?;
            }
        }
        Safety::check_exclusion(&self.state)?;
        let admitted = find_admitted_tasks(&self.state.tasks);
        for task_id in &admitted {
            self.call_coordinator(*task_id);
        }
        if admitted.is_empty() { Ok(()) } else { self.advance() }
    }

    fn retire_if_idle(&mut self, session: usize) {
        if self.state.clients[session].coordinator().is_idle() {
            self.unique_id += 1;
            self.state.clients[session].reset_coordinator(self.unique_id);
            self.state.server.unwatch(self.state.clients[session].owner);
        }
    }

    fn notify(
        &mut self,
        session: usize,
        task_id: u64,
        notification: Notification,
        listed_at: Option<u64>,
    ) -> CheckResult {
        let Some(task) = self.state.tasks.get_mut(&task_id) else {
            return self.safety.check_final_notification(task_id, &notification);
        };
        match notification {
            Notification::Granted { node, token } => {
                task.granted = true;
                task.node = Some(node.clone());
                let mode = task.mode;
                let requested_at = task.requested_at;
                self.record_trace(format!("task {task_id} is granted"));
                self.history.events.push(Event::Granted { task: task_id });
                self.safety.check_sharing(&self.state, session, &node, requested_at)?;
                self.safety.check_grant(&self.state, session, mode, &node, token, listed_at)?;
            }
            Notification::Downgraded => task.downgrading = false,
            Notification::Lost => {
                task.lost = true;
                task.downgrading = false;
            }
            Notification::Failed(Failure::Busy) if !task.waits => {
                self.end_task(task_id, "fails because the lock is busy")
            }
            Notification::Failed(Failure::SequenceExhausted | Failure::Server(_)) if self.expects_failures => {
                self.end_task(task_id, "fails");
            }
            Notification::Failed(Failure::Lost) if self.state.permits().is_some() => {
                self.end_task(task_id, "fails because its claim is lost")
            }
            Notification::Failed(Failure::PolicyCycle(_)) if self.expects_cycles => {
                self.end_task(task_id, "fails because the policy has a cycle")
            }
            Notification::Failed(Failure::PolicyCycle(cycle)) => {
                let members: Vec<_> = cycle.iter().map(|contender| format!("({contender})")).collect();
                return Err(format!("deadlock: task {task_id} is the first of the cycle {}", members.join(" -> ")));
            }
            Notification::Failed(_) | Notification::Left(_) => {
                return Err(format!("task {task_id} received the unexpected notification {notification:?}"));
            }
        }
        Ok(())
    }

    fn settle(&mut self) -> CheckResult {
        for session in 0..self.state.clients.len() {
            self.reconnect(session);
        }
        for owner in std::mem::take(&mut self.abandoned) {
            self.state.server.end_session(owner);
        }
        for _ in 0..MAX_SETTLE_ROUNDS {
            self.advance()?;
            let mut is_busy = false;
            for session in 0..self.state.clients.len() {
                is_busy |= self.serve(session);
                is_busy |= self.state.clients[session].deliver();
            }
            for task_id in self.state.find_tasks(|task| task.session.is_none() && !task.granted) {
                is_busy |= self.poll_curator(task_id);
            }
            if is_busy {
                continue;
            }
            if self.state.clients.iter().all(|client| client.coordinator().get_tick_delay().is_none()) {
                self.history.events.push(Event::Settled);
                return self.safety.check_settled(&self.state);
            }
            for client in &mut self.state.clients {
                client.coordinator_mut().on_tick();
            }
        }
        Err(format!("livelock: the sessions did not settle within {MAX_SETTLE_ROUNDS} rounds"))
    }
}
