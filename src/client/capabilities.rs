//! Detects operations that a server does not support, when its only signal is to close the connection.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::time::Duration;

use parking_lot::Mutex;

use crate::time::{BootInstant, double_delay};

/// The number of consecutive connections that must end during an operation before it is considered unsupported.
const FAILURE_THRESHOLD: u32 = 2;
/// How long an operation is then avoided. The network may have been the cause, so it is retried afterwards. The
/// delay doubles with each failure.
const MIN_RETRY_DELAY: Duration = Duration::from_secs(1);
const MAX_RETRY_DELAY: Duration = Duration::from_hours(1);

/// An operation that ZooKeeper 3.5 or an older ClickHouse Keeper lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum OptionalOperation {
    Create2,
    CreateContainer,
    CreateTtl,
    MultiWithCreate2,
    MultiRead,
    AddWatch,
    GetEphemerals,
    WhoAmI,
}

impl OptionalOperation {
    /// Returns the operation's name in the ZooKeeper protocol.
    pub fn name(self) -> &'static str {
        match self {
            Self::Create2 => "create2",
            Self::CreateContainer => "createContainer",
            Self::CreateTtl => "createTTL",
            Self::MultiWithCreate2 => "multi with create2",
            Self::MultiRead => "multiRead",
            Self::AddWatch => "addWatch",
            Self::GetEphemerals => "getEphemerals",
            Self::WhoAmI => "whoAmI",
        }
    }

    /// Returns true if all calls work without this operation.
    fn is_optional(self) -> bool {
        matches!(self, Self::GetEphemerals | Self::WhoAmI)
    }
}

impl fmt::Display for OptionalOperation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The observed server support for each [`OptionalOperation`], across connections and sessions.
#[derive(Default)]
pub(crate) struct Capabilities(Mutex<State>);

#[derive(Default)]
struct State {
    supported: HashSet<OptionalOperation>,
    avoided: HashMap<OptionalOperation, Backoff>,
    /// An operation that has never had a response, and the number of consecutive connections that ended during it.
    suspect: Option<(OptionalOperation, u32)>,
}

struct Backoff {
    delay: Duration,
    ends_at: BootInstant,
}

impl Backoff {
    fn new(delay: Duration) -> Self {
        Self { delay, ends_at: BootInstant::now() + delay }
    }
}

impl Capabilities {
    pub(super) fn record_response(&self, operation: OptionalOperation) {
        let mut state = self.0.lock();
        if state.supported.insert(operation) {
            state.avoided.remove(&operation);
        }
        state.suspect.take_if(|(suspect, _)| *suspect == operation);
    }

    /// Records that a connection ended with the operations `in_flight`, oldest first.
    pub(super) fn record_disconnect(&self, mut in_flight: impl Iterator<Item = OptionalOperation>) {
        let mut state = self.0.lock();
        let unverified = in_flight.find(|operation| !state.supported.contains(operation));
        state.suspect = unverified.map(|operation| match state.suspect {
            Some((suspect, failure_count)) if suspect == operation => (operation, failure_count.saturating_add(1)),
            _ => (operation, 1),
        });
        let Some((operation, failure_count)) = state.suspect else { return };
        let delay = match state.avoided.get(&operation) {
            Some(previous) => double_delay(previous.delay, MIN_RETRY_DELAY, MAX_RETRY_DELAY),
            None if failure_count >= FAILURE_THRESHOLD => MIN_RETRY_DELAY,
            None => return,
        };
        state.avoided.insert(operation, Backoff::new(delay));
    }

    /// Records that a server responded with `Unimplemented`, which it follows by closing the connection.
    pub fn mark_unimplemented(&self, operation: OptionalOperation) {
        self.0.lock().avoided.insert(operation, Backoff::new(MAX_RETRY_DELAY));
    }

    /// Returns the time until `operation` may be tried again, or `None` if it may be used now.
    pub fn get_retry_delay(&self, operation: OptionalOperation) -> Option<Duration> {
        let remaining = self.0.lock().avoided.get(&operation)?.ends_at.remaining();
        (!remaining.is_zero()).then_some(remaining)
    }

    /// Returns the required operation on which the servers repeatedly close the connection, if any.
    pub fn get_unsupported_operation(&self) -> Option<OptionalOperation> {
        let (operation, failure_count) = self.0.lock().suspect?;
        (failure_count >= FAILURE_THRESHOLD && !operation.is_optional()).then_some(operation)
    }
}
