//! The events of a simulation, as observed by the tasks and the server.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use zk_recipes_policies::{Contender, Mode};

use super::starvation::StarvationAnalysis;

pub(super) type Invariant = Box<dyn Fn(&History) -> Result<(), String>>;

/// One event. Task ids start at 1, in the order of the acquire calls. Curator's tasks have no events.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the fields mean the same in every variant")]
pub enum Event {
    /// The task has called the lock.
    Requested { task: u64, session: usize, mode: Mode, priority: i32, tenant: Option<usize> },
    /// The server has created the task's first node. Later arrivals have a greater `position`; readers that share a
    /// claim have the same.
    Arrived { task: u64, position: u64, ticket: i32 },
    /// The task has lost its position to a session expiry or a deletion, and will arrive again.
    Evicted { task: u64 },
    /// The task has acquired the lock.
    Granted { task: u64 },
    /// The task has downgraded to a read hold.
    Downgraded { task: u64 },
    /// The task has released, cancelled or failed.
    Left { task: u64 },
    /// All faults are cleared, and all earlier responses and watch events are delivered.
    Settled,
}

/// A task that has a position in the queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Waiter {
    /// The task id.
    pub task: u64,
    /// The index of its session.
    pub session: usize,
    /// The requested mode.
    pub mode: Mode,
    /// Its priority.
    pub priority: i32,
    /// Its [ticket](Contender::ticket).
    pub ticket: i32,
    /// Its tenant, if it has one.
    pub tenant: Option<usize>,
    /// As in [`Event::Arrived`].
    pub position: u64,
    /// The index of its [`Event::Requested`].
    pub requested_at: usize,
    /// The index of its [`Event::Arrived`].
    pub arrived_at: usize,
}

/// A grant, and the tasks that were still waiting at that time.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Grant {
    /// The index of its [`Event::Granted`].
    pub event_index: usize,
    /// The granted task.
    pub granted: Waiter,
    /// The waiting tasks that were visible to the granted one: they arrived before it, or before the last
    /// [`Event::Settled`]. No lock can order a task whose arrival races with the grant.
    pub waiting: Vec<Waiter>,
}

/// The events of one schedule, which are the input of an invariant.
#[derive(Clone, Debug, Default)]
pub struct History {
    pub(super) events: Vec<Event>,
    /// `None` if the sessions have different policies.
    pub(super) starvation: Option<Arc<StarvationAnalysis>>,
}

impl History {
    /// Returns all events, in order.
    pub fn events(&self) -> &[Event] {
        &self.events
    }

    /// Returns the grants, in order.
    pub fn grants(&self) -> Vec<Grant> {
        let mut requested = BTreeMap::new();
        let mut queue = BTreeMap::<u64, Waiter>::new();
        let mut grants = Vec::new();
        let mut settled_at = 0;
        for (event_index, event) in self.events.iter().enumerate() {
            match *event {
                Event::Requested { task, session, mode, priority, tenant } => {
                    let waiter = Waiter {
                        task,
                        session,
                        mode,
                        priority,
                        tenant,
                        ticket: 0,
                        position: 0,
                        requested_at: event_index,
                        arrived_at: 0,
                    };
                    requested.insert(task, waiter);
                }
                Event::Arrived { task, position, ticket } => {
                    queue.insert(task, Waiter { ticket, position, arrived_at: event_index, ..requested[&task] });
                }
                Event::Granted { task } => {
                    // A task whose node was deleted just before its grant has no position to compare.
                    let Some(granted) = queue.remove(&task) else { continue };
                    let is_known = |other: &Waiter| {
                        other.position < granted.position
                            || (other.position > granted.position && other.arrived_at < settled_at)
                    };
                    grants.push(Grant {
                        event_index,
                        granted,
                        waiting: queue.values().copied().filter(is_known).collect(),
                    });
                }
                Event::Evicted { task } | Event::Left { task } => _ = queue.remove(&task),
                Event::Settled => settled_at = event_index,
                Event::Downgraded { .. } => {}
            }
        }
        grants
    }

    /// Returns true if there is an [`Event::Settled`] at an index in `from..to`.
    pub fn has_settled_between(&self, from: usize, to: usize) -> bool {
        self.events.get(from..to).is_some_and(|events| events.contains(&Event::Settled))
    }

    /// Returns the session of each task, in the order of their calls.
    pub(super) fn get_sessions(&self) -> Vec<usize> {
        let get_session =
            |event: &Event| if let Event::Requested { session, .. } = event { Some(*session) } else { None };
        self.events.iter().filter_map(get_session).collect()
    }
}

impl Waiter {
    /// Returns true if the task requested a read lock.
    pub fn is_reader(&self) -> bool {
        self.mode == Mode::Read
    }

    /// Returns true if the task requested a write lock.
    pub fn is_writer(&self) -> bool {
        self.mode == Mode::Write
    }

    /// Returns true if the server created this task's first node before `other`'s.
    pub fn arrived_before(&self, other: &Self) -> bool {
        self.position < other.position
    }
}

impl fmt::Display for Waiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "task {} ({})", self.task, Contender::new(self.mode, self.ticket, self.priority))
    }
}

impl Grant {
    /// Returns the waiters that this grant bypassed: those that arrived earlier and conflict with it.
    pub fn bypassed(&self) -> impl Iterator<Item = &Waiter> {
        let granted = &self.granted;
        self.waiting.iter().filter(|other| other.arrived_before(granted) && other.mode.conflicts_with(granted.mode))
    }
}
