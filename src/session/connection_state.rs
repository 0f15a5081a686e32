//! The public connection state of a handle, which combines its main session and its watch sessions.

use std::fmt;

use futures::StreamExt;
use futures::stream::{self, BoxStream};
use parking_lot::Mutex;
use tokio::sync::broadcast;

use crate::telemetry::{self, GaugeGuard};

/// The number of state changes that a slow consumer may lag behind before it misses the oldest.
const MAX_STATE_BACKLOG: usize = 64;

/// The state of a [`Framework`](crate::Framework)'s connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ConnectionState {
    /// The first connection is up.
    Connected,
    /// The main connection, or one for tree caches and persistent watches, is down. The session may still be valid.
    Suspended,
    /// A connection is up again: in the same session after `Suspended`, in a new one after `Lost`.
    Reconnected,
    /// The session has expired, or no server was reachable for the session timeout. A new session is being created.
    Lost,
    /// The handle was closed, or its credentials were rejected. This is final.
    Closed,
}

impl ConnectionState {
    /// Returns true for `Connected` and `Reconnected`.
    pub fn is_connected(self) -> bool {
        matches!(self, Self::Connected | Self::Reconnected)
    }

    fn label(self) -> Option<&'static str> {
        match self {
            Self::Connected | Self::Reconnected => Some("connected"),
            Self::Suspended => Some("suspended"),
            Self::Lost => Some("lost"),
            Self::Closed => None,
        }
    }
}

impl fmt::Display for ConnectionState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

pub(crate) struct StatePublisher {
    current: Mutex<CurrentState>,
    changes: broadcast::Sender<ConnectionState>,
}

struct CurrentState {
    published: ConnectionState,
    main: ConnectionState,
    /// The number of disconnected watch sessions. It can exceed one while an old one is closing.
    watch_sessions_down: usize,
    gauge: Option<GaugeGuard>,
}

impl StatePublisher {
    pub(super) fn new() -> Self {
        let current = CurrentState {
            published: ConnectionState::Suspended,
            main: ConnectionState::Suspended,
            watch_sessions_down: 0,
            gauge: None,
        };
        Self { current: Mutex::new(current), changes: broadcast::Sender::new(MAX_STATE_BACKLOG) }
    }

    pub fn get(&self) -> ConnectionState {
        self.current.lock().published
    }

    /// Returns a stream of the current state and then each change. It ends after `Closed`.
    pub fn stream(&self) -> BoxStream<'static, ConnectionState> {
        // Changes are sent under this lock, so none is missed between reading the state and subscribing.
        let current = self.current.lock();
        let changes = (current.published != ConnectionState::Closed).then(|| self.changes.subscribe());
        let later = stream::unfold(changes, async |changes| {
            let mut changes = changes?;
            loop {
                match changes.recv().await {
                    Ok(state) => return Some((state, (state != ConnectionState::Closed).then_some(changes))),
                    Err(broadcast::error::RecvError::Lagged(_)) => {}
                    Err(broadcast::error::RecvError::Closed) => return None,
                }
            }
        });
        stream::iter([current.published]).chain(later).fuse().boxed()
    }

    pub(super) fn set_main(&self, state: ConnectionState) {
        let mut current = self.current.lock();
        current.main = state;
        if !state.is_connected() || current.watch_sessions_down == 0 {
            self.publish(&mut current, state);
        }
    }

    pub(super) fn record_watch_session_change(&self, is_down: bool) {
        let mut current = self.current.lock();
        current.watch_sessions_down =
            if is_down { current.watch_sessions_down + 1 } else { current.watch_sessions_down - 1 };
        match (current.main.is_connected(), current.watch_sessions_down) {
            (true, 0) => self.publish(&mut current, ConnectionState::Reconnected),
            (true, _) if current.published.is_connected() => self.publish(&mut current, ConnectionState::Suspended),
            _ => {}
        }
    }

    fn publish(&self, current: &mut CurrentState, state: ConnectionState) {
        let previous = std::mem::replace(&mut current.published, state);
        if previous != state {
            current.gauge = state.label().map(|state| telemetry::CONNECTIONS.add_to_gauge(&[("state", state)], 1));
            let _ = self.changes.send(state);
        }
    }
}
