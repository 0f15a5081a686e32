//! A simulated caller.

use crate::Name;
use zk_recipes_policies::Mode;

#[derive(Clone, Debug)]
pub(super) struct Task {
    /// `None` for a Curator client.
    pub session: Option<usize>,
    pub mode: Mode,
    pub priority: i32,
    pub waits: bool,
    pub tenant: Option<usize>,
    /// True while it waits for its tenant's gate. Its coordinator does not know it yet.
    pub is_at_gate: bool,
    /// Its claim. Set at the grant, or at creation for a Curator client.
    pub node: Option<Name>,
    /// The server's zxid at the time of the acquire call.
    pub requested_at: u64,
    /// The protection prefix of its last observed node, while it waits.
    pub arrived_identity: Option<String>,
    pub granted: bool,
    pub downgrading: bool,
    /// True once a notification or a lease lapse has ended its hold.
    pub lost: bool,
    /// True if the task is the claim of a cached lock.
    pub is_cached: bool,
}

impl Task {
    pub fn new(session: Option<usize>, mode: Mode, waits: bool) -> Self {
        Self {
            session,
            mode,
            priority: 0,
            waits,
            tenant: None,
            is_at_gate: false,
            node: None,
            requested_at: 0,
            arrived_identity: None,
            granted: false,
            downgrading: false,
            lost: false,
            is_cached: false,
        }
    }
}

pub(super) fn is_engine_holder(task: &Task) -> bool {
    task.session.is_some() && task.granted
}

pub(super) fn is_engine_writer(task: &Task) -> bool {
    is_engine_holder(task) && task.mode == Mode::Write && !task.lost
}

pub(super) fn is_curator_writer(task: &Task) -> bool {
    task.session.is_none() && task.granted && task.mode == Mode::Write
}
