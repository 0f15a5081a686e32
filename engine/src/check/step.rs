//! The steps of a schedule, and the strategies that generate them.

use std::ops::RangeInclusive;

use proptest::prelude::*;
use zk_recipes_policies::Mode;

use super::priorities::Priorities;

/// The number of simulated sessions.
pub const SESSIONS: usize = 3;

/// One step of a schedule. `session` must be less than [`SESSIONS`]. `pick` is an index into the eligible tasks or
/// nodes, modulo their count; if there are none, the step does nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the fields mean the same in every variant")]
pub enum Step {
    /// A new task requests the lock.
    Acquire { session: usize, mode: Mode, priority: i32, waits: bool },
    /// A new task of `tenant` requests the lock. It first waits until the tenant's earlier conflicting tasks are
    /// granted.
    AcquireAsTenant { session: usize, mode: Mode, priority: i32, tenant: usize },
    /// A waiting task times out or is cancelled.
    Cancel { pick: usize },
    /// A holder releases.
    Release { pick: usize },
    /// A holder releases, and a new task with its session and priority requests the lock in the same step.
    Reacquire { pick: usize, mode: Mode },
    /// A holding writer downgrades.
    Downgrade { pick: usize },
    /// The server executes the session's next request.
    Serve { session: usize },
    /// The server executes the session's next delete and create in one transaction with the writes of other locks. If
    /// `is_aborted`, one of those fails it.
    ServeBatch { session: usize, is_aborted: bool },
    /// The session receives its next response or watch event.
    Deliver { session: usize },
    /// The session receives its watch events ahead of earlier responses.
    Notify { session: usize },
    /// The session's requests are all served, and their responses all delivered.
    RoundTrip { session: usize },
    /// As `RoundTrip`, but the session receives its responses ahead of earlier watch events.
    Backlog { session: usize },
    /// The session's tick timer fires. If its coordinator is idle, it is replaced.
    Tick { session: usize },
    /// The connection breaks. The next `served` requests are still applied, and their responses are lost.
    Disconnect { session: usize, served: usize },
    /// The session reconnects, or detects that it has expired.
    Reconnect { session: usize },
    /// The session's lease lapses, until it reconnects.
    LapseLease { session: usize },
    /// The server expires the session, and the client does not detect it yet.
    Expire { session: usize },
    /// The client starts a new session while the server keeps the old one.
    Abandon { session: usize },
    /// The server denies the session's next request.
    DenyNextRequest { session: usize },
    /// An external client deletes a node.
    DeleteExternally { pick: usize },
    /// The server removes the lock path if it is empty.
    DeleteEmptyParent,
    /// `count` tickets are consumed, as by contenders that have come and gone.
    SkipTickets { count: u16 },
    /// A Curator client requests the lock.
    CuratorAcquire { mode: Mode },
    /// A Curator client checks whether it is granted, or releases if it already holds the lock.
    CuratorProceed { pick: usize },
    /// A holding Curator writer downgrades.
    CuratorDowngrade { pick: usize },
    /// The coordinators do not advance after the next step, and so process it in one batch with the following step.
    BatchWithNext,
    /// All faults are cleared, and the simulation runs until no message or timer is pending.
    Settle,
}

impl Step {
    /// Returns an `Acquire` step in `session` that waits for `mode` with priority 0.
    pub fn ask(session: usize, mode: Mode) -> Self {
        Self::Acquire { session, mode, priority: 0, waits: true }
    }

    pub(super) fn session(self) -> Option<usize> {
        use Step::*;
        match self {
            Acquire { session, .. } | Disconnect { session, .. } | Serve { session } | Deliver { session } => {
                Some(session)
            }
            Notify { session } | RoundTrip { session } | Backlog { session } | Tick { session } => Some(session),
            Reconnect { session } | LapseLease { session } | Expire { session } | Abandon { session } => Some(session),
            DenyNextRequest { session } | AcquireAsTenant { session, .. } | ServeBatch { session, .. } => Some(session),
            _ => None,
        }
    }

    /// Returns true if the step only passes input to a coordinator, which the driver may batch with other input.
    pub(super) fn is_input(self) -> bool {
        use Step::*;
        matches!(
            self,
            Acquire { .. }
                | AcquireAsTenant { .. }
                | Cancel { .. }
                | Release { .. }
                | Downgrade { .. }
                | Deliver { .. }
                | Notify { .. }
                | RoundTrip { .. }
                | Backlog { .. }
                | Tick { .. }
                | BatchWithNext
        )
    }
}

/// Generates schedules of up to 80 steps, with priorities in `-100..=100`. Half of them have no faults, so that their
/// queues make progress.
pub fn schedules() -> impl Strategy<Value = Vec<Step>> {
    schedules_within(&Priorities::default().get_simulated_range())
}

/// Generates schedules in which one task waits while up to twelve tasks of one mode and priority acquire and release,
/// each requesting the lock before the previous one releases. The simulation settles between any two calls.
pub fn steady_streams() -> impl Strategy<Value = Vec<Step>> {
    steady_streams_within(&Priorities::default().get_simulated_range())
}

/// Like [`schedules`], but the tasks that wait belong to three tenants.
pub fn tenant_schedules() -> impl Strategy<Value = Vec<Step>> {
    tenant_schedules_within(&Priorities::default().get_simulated_range())
}

pub(super) fn schedules_within(priorities: &RangeInclusive<i32>) -> impl Strategy<Value = Vec<Step>> + use<> {
    // Curator's contenders have priority 0.
    let peer_step = if priorities.contains(&0) { curator_step().boxed() } else { Just(Step::Settle).boxed() };
    let faulty_step = prop_oneof![12 => normal_step(priorities), 2 => fault_step(), 2 => peer_step];
    prop_oneof![prop::collection::vec(normal_step(priorities), 0..80), prop::collection::vec(faulty_step, 0..80)]
}

pub(super) fn steady_streams_within(priorities: &RangeInclusive<i32>) -> impl Strategy<Value = Vec<Step>> + use<> {
    let contender = || (mode(), priority(priorities), 0..SESSIONS);
    let stream_sessions = prop::collection::vec(0..SESSIONS, 0..=12);
    (contender(), contender(), stream_sessions).prop_map(|(first, waiter, stream_sessions)| {
        let acquire = |(mode, priority, session)| Step::Acquire { session, mode, priority, waits: true };
        let (stream_mode, stream_priority, _) = first;
        let mut calls = vec![acquire(first), acquire(waiter)];
        for session in stream_sessions {
            calls.extend([acquire((stream_mode, stream_priority, session)), Step::Release { pick: 0 }]);
        }
        calls.into_iter().flat_map(|call| [call, Step::Settle]).collect()
    })
}

pub(super) fn tenant_schedules_within(priorities: &RangeInclusive<i32>) -> impl Strategy<Value = Vec<Step>> + use<> {
    let assign_tenant = |(step, tenant)| match step {
        Step::Acquire { session, mode, priority, waits: true } => {
            Step::AcquireAsTenant { session, mode, priority, tenant }
        }
        step => step,
    };
    let tenants = prop::collection::vec(0..3usize, 80);
    (schedules_within(priorities), tenants)
        .prop_map(move |(steps, tenants)| steps.into_iter().zip(tenants).map(assign_tenant).collect())
}

/// Most priorities are 0 or near it, so that many are equal.
fn priority(priorities: &RangeInclusive<i32>) -> impl Strategy<Value = i32> + use<> {
    let allowed = Priorities(Some(priorities.clone()));
    let near_origin = prop_oneof![Just(0), -1..3i64].prop_map(move |offset| allowed.get_at_offset(offset));
    prop_oneof![4 => near_origin, 1 => priorities.clone()]
}

fn mode() -> impl Strategy<Value = Mode> {
    prop_oneof![Just(Mode::Read), Just(Mode::Write)]
}

fn normal_step(priorities: &RangeInclusive<i32>) -> impl Strategy<Value = Step> + use<> {
    let session = || 0..SESSIONS;
    let pick = || 0..8usize;
    prop_oneof![
        8 => (session(), mode(), priority(priorities), prop::bool::weighted(0.1))
            .prop_map(|(session, mode, priority, tries)| Step::Acquire { session, mode, priority, waits: !tries }),
        1 => pick().prop_map(|pick| Step::Cancel { pick }),
        3 => pick().prop_map(|pick| Step::Release { pick }),
        2 => (pick(), mode()).prop_map(|(pick, mode)| Step::Reacquire { pick, mode }),
        1 => pick().prop_map(|pick| Step::Downgrade { pick }),
        6 => session().prop_map(|session| Step::Serve { session }),
        3 => (session(), any::<bool>()).prop_map(|(session, is_aborted)| Step::ServeBatch { session, is_aborted }),
        6 => session().prop_map(|session| Step::Deliver { session }),
        6 => session().prop_map(|session| Step::RoundTrip { session }),
        4 => session().prop_map(|session| Step::Backlog { session }),
        1 => session().prop_map(|session| Step::Notify { session }),
        1 => session().prop_map(|session| Step::Tick { session }),
        3 => Just(Step::BatchWithNext),
        1 => Just(Step::Settle),
        1 => (0..12u32).prop_map(|bits| Step::SkipTickets { count: 1 << bits }),
    ]
}

fn fault_step() -> impl Strategy<Value = Step> {
    let session = || 0..SESSIONS;
    prop_oneof![
        4 => (session(), 0..4usize).prop_map(|(session, served)| Step::Disconnect { session, served }),
        6 => session().prop_map(|session| Step::Reconnect { session }),
        1 => session().prop_map(|session| Step::LapseLease { session }),
        1 => session().prop_map(|session| Step::Expire { session }),
        1 => session().prop_map(|session| Step::Abandon { session }),
        3 => (0..8usize).prop_map(|pick| Step::DeleteExternally { pick }),
        2 => session().prop_map(|session| Step::DenyNextRequest { session }),
        1 => Just(Step::DeleteEmptyParent),
    ]
}

fn curator_step() -> impl Strategy<Value = Step> {
    prop_oneof![
        mode().prop_map(|mode| Step::CuratorAcquire { mode }),
        (0..4usize).prop_map(|pick| Step::CuratorProceed { pick }),
        (0..4usize).prop_map(|pick| Step::CuratorDowngrade { pick }),
    ]
}
