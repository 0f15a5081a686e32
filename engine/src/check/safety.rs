//! The invariants that are checked at each grant, after each step, and whenever the simulation settles.

use std::collections::BTreeSet;

use zk_recipes_policies::{Contender, Mode};

use super::curator;
use super::server::identity;
use super::state::SimulationState;
use super::task::Task;
use crate::{Failure, Name, Notification, QueueEntry};

/// `Err` describes the violated invariant.
pub(super) type CheckResult = Result<(), String>;

/// Checks the invariants that are independent of the policy.
#[derive(Clone, Debug, Default)]
pub(super) struct Safety {
    /// The greatest token granted so far.
    max_token: u64,
    /// The greatest token granted to a writer so far.
    max_writer_token: u64,
    /// Nodes that were deleted externally while another session's claim blocked them.
    must_never_hold: BTreeSet<Name>,
    /// The contenders that have had a node deleted externally. Half of a downgraded pair may remain.
    externally_deleted: BTreeSet<String>,
    /// Tasks that have left, and whose final notification is pending.
    leaving_tasks: BTreeSet<u64>,
}

fn format_entry(state: &SimulationState, entry: &QueueEntry) -> String {
    let suffix = if entry.scheme.is_some() { "" } else { ", parked" };
    format!("{} ({}{suffix})", state.get_task_name(&entry.name), entry.contender)
}

fn require(condition: bool, violation: impl FnOnce() -> String) -> CheckResult {
    if condition { Ok(()) } else { Err(violation()) }
}

impl Safety {
    pub fn on_task_left(&mut self, task_id: u64) {
        self.leaving_tasks.insert(task_id);
    }

    pub fn before_external_delete(&mut self, state: &SimulationState, name: &Name) {
        if self.is_blocked_by_another_session(state, name) {
            self.must_never_hold.insert(name.clone());
        }
        self.externally_deleted.insert(identity(name).to_owned());
    }

    /// Leaves out the half of a downgraded pair that remains after a deletion externally.
    fn get_intact_entries(&self, state: &SimulationState) -> Vec<QueueEntry> {
        state
            .server
            .get_queue_entries()
            .into_iter()
            .filter(|entry| !self.externally_deleted.contains(identity(&entry.name)))
            .collect()
    }

    pub fn check_exclusion(state: &SimulationState) -> CheckResult {
        let holders: Vec<_> = state.tasks.iter().filter(|(_, task)| state.is_valid_holder(task)).collect();
        let has_writer = holders.iter().any(|(_, task)| task.mode == Mode::Write);
        require(!has_writer || holders.len() <= state.permits().unwrap_or(1), || {
            let task_ids: Vec<_> = holders.iter().map(|(task_id, _)| task_id).collect();
            format!("exclusion: tasks {task_ids:?} hold the lock concurrently, and one of them is a writer")
        })
    }

    pub fn check_grant(
        &mut self,
        state: &SimulationState,
        session: usize,
        mode: Mode,
        node: &str,
        token: u64,
        listed_at: Option<u64>,
    ) -> CheckResult {
        let client = &state.clients[session];
        require(client.lease_live, || "granted without a lease".into())?;
        if state.permits().is_some() {
            return Ok(());
        }
        require(!self.must_never_hold.contains(node), || "granted on a node that was deleted while it waited".into())?;
        let entries = self.get_intact_entries(state);
        let Some(granted) = entries.iter().find(|entry| entry.name == node) else { return Ok(()) };
        require(state.server.nodes[node].owner == client.owner, || "granted on another session's node".into())?;

        // A grant may bypass a yield target only if that arrived after the listing.
        let was_visible = |other: &&QueueEntry| {
            other.name != node
                && listed_at.is_none_or(|listed_at| state.server.get_arrival_zxid(&other.name) <= listed_at)
                && !client.coordinator().is_leaving(&other.name)
        };
        for other in entries.iter().filter(was_visible).filter(|other| other.policy == granted.policy) {
            let is_bypassing = Self::yields_to(state, session, granted, other);
            require(!is_bypassing, || {
                format!("order: {} was granted past {}", format_entry(state, granted), format_entry(state, other))
            })?;
        }

        let previous_token = if mode == Mode::Write { self.max_token } else { self.max_writer_token };
        self.max_token = self.max_token.max(token);
        if mode == Mode::Write {
            self.max_writer_token = token;
        }
        require(token > previous_token, || format!("tokens: {token} was granted after {previous_token}"))
    }

    /// Checks a task that joined an existing claim, which bypasses the writers that arrived between that claim and
    /// `requested_at`.
    pub fn check_sharing(&self, state: &SimulationState, session: usize, node: &str, requested_at: u64) -> CheckResult {
        let between = state.server.get_arrival_zxid(node)..=requested_at;
        if between.is_empty() {
            return Ok(());
        }
        let entries = self.get_intact_entries(state);
        let Some(granted) = entries.iter().find(|entry| entry.name == node) else { return Ok(()) };
        require(state.clients[session].config.readers_join_late, || {
            format!("order: {} was joined", format_entry(state, granted))
        })?;
        let is_bypassed = |other: &&QueueEntry| {
            other.policy == granted.policy
                && other.contender.is_writer()
                && between.contains(&state.server.get_arrival_zxid(&other.name))
                && !Self::yields_to(state, session, other, granted)
        };
        entries.iter().find(is_bypassed).map_or(Ok(()), |writer| {
            Err(format!("order: a reader joined {} past {}", format_entry(state, granted), format_entry(state, writer)))
        })
    }

    /// Checks that a task that has left receives exactly one final notification. Other notifications may race with its
    /// departure.
    pub fn check_final_notification(&mut self, task_id: u64, notification: &Notification) -> CheckResult {
        if !matches!(notification, Notification::Left(_) | Notification::Failed(_)) {
            return Ok(());
        }
        require(self.leaving_tasks.remove(&task_id), || {
            format!("task {task_id} received {notification:?} after its final notification")
        })?;
        require(*notification != Notification::Left(Err(Failure::Lost)) || !self.externally_deleted.is_empty(), || {
            format!("task {task_id} received `Lost`, but no node was deleted externally")
        })
    }

    fn yields_to(state: &SimulationState, session: usize, waiter: &QueueEntry, other: &QueueEntry) -> bool {
        let config = &state.clients[session].config;
        config.yields_to(&waiter.contender, &other.contender).unwrap_or(false)
    }

    /// A downgraded holder whose read node was deleted externally appears as a writer again, which triggers no watch.
    fn may_wait_for(&self, state: &SimulationState, session: usize, waiter: &QueueEntry, other: &QueueEntry) -> bool {
        let as_reader = || QueueEntry {
            contender: Contender::new(Mode::Read, other.contender.ticket(), other.contender.priority()),
            ..other.clone()
        };
        Self::yields_to(state, session, waiter, other)
            || (self.externally_deleted.contains(identity(&other.name))
                && Self::yields_to(state, session, waiter, &as_reader()))
    }

    fn is_blocked_by_another_session(&self, state: &SimulationState, name: &str) -> bool {
        let entries = self.get_intact_entries(state);
        let Some(index) = entries.iter().position(|entry| entry.name == name && entry.scheme.is_some()) else {
            return false;
        };
        let owner = |entry: &QueueEntry| state.server.nodes[&*entry.name].owner;
        let is_held = state.tasks.values().any(|task| task.node.as_deref() == Some(name));
        !is_held
            && entries[..index].iter().any(|ahead| {
                owner(ahead) != owner(&entries[index])
                    && ahead.contender.mode().conflicts_with(entries[index].contender.mode())
            })
    }

    pub fn check_settled(&self, state: &SimulationState) -> CheckResult {
        require(!state.server.has_deleted_foreign_parent, || "a session deleted another's lock path".into())?;
        let entries = state.server.get_queue_entries();
        let queue = || entries.iter().map(|entry| format_entry(state, entry)).collect::<Vec<_>>().join(", ");
        for (task_id, task) in &state.tasks {
            let is_unaware = task.granted && !task.lost && !state.is_valid_holder(task);
            require(!is_unaware, || format!("task {task_id} was not notified that its node was deleted"))?;
            require(task.granted || task.waits, || format!("task {task_id} is waiting, although `waits` is false"))?;
            require(!task.downgrading, || format!("the downgrade of task {task_id} did not complete"))?;
        }
        require(self.leaving_tasks.is_empty(), || {
            format!("the releases of tasks {:?} did not complete", self.leaving_tasks)
        })?;
        let is_stuck =
            state.find_tasks(|task| task.granted).len() < state.tasks.len().min(state.permits().unwrap_or(1));
        require(!is_stuck, || format!("stall: no task holds the lock, and these wait: {}", queue()))?;
        for entry in &entries {
            let owner = state.server.nodes[&*entry.name].owner;
            let Some(session) = state.clients.iter().position(|client| client.owner == owner) else {
                require(owner == curator::SESSION_ID, || format!("orphan: {}", format_entry(state, entry)))?;
                continue;
            };
            require(!state.clients[session].coordinator().is_leaving(&entry.name), || {
                format!("orphan: {}", format_entry(state, entry))
            })?;
            // Compares protection prefixes, because only the read node of a downgraded holder may remain.
            let is_held = |task: &Task| task.node.as_ref().is_some_and(|node| identity(node) == identity(&entry.name));
            let has_reason = match entry.scheme {
                Some(_) => !entry.is_unblocked || state.tasks.values().any(is_held),
                None => entries.iter().any(|other| other != entry && self.may_wait_for(state, session, entry, other)),
            };
            require(has_reason, || {
                format!("lost wake-up: {} has no blocker or yield target in {}", format_entry(state, entry), queue())
            })?;
        }
        Ok(())
    }

    pub fn check_no_leaks(state: &SimulationState) -> CheckResult {
        require(state.server.nodes.is_empty(), || format!("leaked nodes: {:?}", state.server.nodes.keys()))?;
        require(state.clients.iter().all(|client| client.coordinator().is_idle()), || {
            "a coordinator is not idle after the last release".into()
        })?;
        require(state.server.watch_count() == 0, || "a watch remains after the last release".into())
    }
}
