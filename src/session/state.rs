//! The session state that the supervisor publishes to the rest of the crate.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use tokio::sync::watch;

use super::connection::{Connection, HandleContext, SessionRecord};
use super::connection_state::{ConnectionState, StatePublisher};
use super::handover::TransferableNodes;
use super::lease::{Lease, LeaseDemand, LossCause};
use crate::client::OptionalOperation;
use crate::error::{Error, Result};
use crate::telemetry;

/// Formats a session id as the servers log it.
pub(crate) struct SessionName(pub Option<i64>);

impl fmt::Display for SessionName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Some(id) => write!(f, "{id:#x}"),
            None => f.write_str("none"),
        }
    }
}

#[derive(Clone)]
pub(crate) struct SessionSnapshot {
    connection: Option<Arc<Connection>>,
    /// The current session's lease. `None` between sessions.
    pub lease: Option<Arc<Lease>>,
    /// The latest session's id. `None` before the first session.
    session_id: Option<i64>,
    session_timeout: Duration,
    closed: Option<Error>,
}

impl SessionSnapshot {
    /// Returns the live connection, if any. It checks liveness, because requests fail just before the state changes.
    pub fn connection(&self) -> Result<Option<&Arc<Connection>>> {
        if let Some(reason) = &self.closed {
            return Err(reason.clone());
        }
        Ok(self.connection.as_ref().filter(|connection| connection.is_live()))
    }

    /// Returns true if the session has been connected, and is waiting to reconnect.
    fn is_down(&self) -> bool {
        self.session_id.is_some() && self.connection.is_none() && self.closed.is_none()
    }

    /// Ends the current session with `cause`. Returns false if there is none.
    fn end_session(&mut self, cause: LossCause) -> bool {
        self.connection = None;
        let Some(lease) = self.lease.take() else { return false };
        lease.end(cause);
        true
    }
}

/// What a session's handles share with its supervisor.
pub(crate) struct Shared {
    snapshot: watch::Sender<SessionSnapshot>,
    pub states: Arc<StatePublisher>,
    /// The main session, if this is a watch session. Closing it closes this one, and a fatal error here closes it.
    pub(super) main: Option<Arc<Shared>>,
    /// The number of reconnects that abandoned a handshake, which may still let an old write be applied.
    pub(super) abandoned_handshake_count: AtomicUsize,
    is_confirmed_closed: AtomicBool,
    pub(super) handle: HandleContext,
    pub(super) lease_demand: LeaseDemand,
    pub transferable_nodes: TransferableNodes,
    /// Whether user code has had the raw client, with which it can add identities.
    pub has_exposed_raw_client: AtomicBool,
}

impl Shared {
    pub(super) fn new(session_timeout: Duration, main: Option<Arc<Self>>) -> Self {
        Self {
            snapshot: watch::Sender::new(SessionSnapshot {
                connection: None,
                lease: None,
                session_id: None,
                session_timeout,
                closed: None,
            }),
            states: main.as_ref().map_or_else(|| Arc::new(StatePublisher::new()), |main| main.states.clone()),
            handle: main.as_ref().map_or_else(HandleContext::default, |main| main.handle.clone()),
            main,
            abandoned_handshake_count: AtomicUsize::new(0),
            is_confirmed_closed: AtomicBool::new(false),
            lease_demand: LeaseDemand::default(),
            has_exposed_raw_client: AtomicBool::new(false),
            transferable_nodes: TransferableNodes::default(),
        }
    }

    pub fn session_id(&self) -> Option<i64> {
        let snapshot = self.snapshot.borrow();
        snapshot.lease.as_ref().and(snapshot.session_id)
    }

    /// Returns true if the servers have been closing connections on transactions that create nodes.
    pub fn is_unsupported(&self, operation: OptionalOperation) -> bool {
        self.handle.capabilities.get_retry_delay(operation).is_some()
    }

    /// Resolves once `session_id` is not the current session.
    pub async fn wait_for_session_end(&self, session_id: i64) {
        self.wait_for(|snapshot| (snapshot.lease.is_none() || snapshot.session_id != Some(session_id)).then_some(()))
            .await;
    }

    pub fn session_timeout(&self) -> Duration {
        self.snapshot.borrow().session_timeout
    }

    pub fn subscribe(&self) -> watch::Receiver<SessionSnapshot> {
        self.snapshot.subscribe()
    }

    pub fn connection(&self) -> Result<Option<Arc<Connection>>> {
        self.snapshot.borrow().connection().map(Option::<&_>::cloned)
    }

    /// Returns true if the latest connection has been published to callers. It may have ended since.
    pub(super) fn has_published(&self) -> bool {
        self.snapshot.borrow().connection.is_some()
    }

    pub async fn wait_until_connected(&self) -> Result<Arc<Connection>> {
        self.wait_for(|snapshot| snapshot.connection().map(Option::<&_>::cloned).transpose()).await
    }

    pub async fn wait_until_disconnected(&self) {
        self.wait_for(|snapshot| (!matches!(snapshot.connection(), Ok(Some(_)))).then_some(())).await;
    }

    pub async fn wait_until_closed(&self) -> Error {
        self.wait_for(|snapshot| snapshot.closed.clone()).await
    }

    pub(super) fn is_confirmed_closed(&self) -> bool {
        self.is_confirmed_closed.load(Ordering::SeqCst)
    }

    async fn wait_for<T>(&self, extract: impl Fn(&SessionSnapshot) -> Option<T>) -> T {
        let mut snapshot = self.subscribe();
        loop {
            if let Some(outcome) = extract(&snapshot.borrow_and_update()) {
                return outcome;
            }
            // Cannot fail: `self` holds the sender.
            let _ = snapshot.changed().await;
        }
    }

    pub(super) fn publish_connection(&self, connection: Arc<Connection>) {
        self.update_snapshot(|snapshot| {
            let is_first = snapshot.session_id.replace(connection.session_id).is_none();
            snapshot.session_timeout = connection.session_timeout;
            snapshot.lease = Some(connection.lease.clone());
            snapshot.connection = Some(connection);
            Some(if is_first { ConnectionState::Connected } else { ConnectionState::Reconnected })
        });
    }

    /// Withdraws the connection. Returns true if it had been published.
    pub(super) fn suspend(&self) -> bool {
        self.update_snapshot(|snapshot| {
            if let Some(lease) = &snapshot.lease {
                lease.record_disconnect();
            }
            snapshot.connection.take().map(|_| ConnectionState::Suspended)
        })
    }

    pub(super) fn mark_lost(&self, session: &SessionRecord, reason: &str) {
        tracing::warn!(session = %SessionName(Some(session.id())), reason, "the session is lost");
        if self.main.is_none() {
            telemetry::SESSIONS_LOST.increment(&[]);
        }
        self.update_snapshot(|snapshot| snapshot.end_session(LossCause::SessionEnded).then_some(ConnectionState::Lost));
    }

    /// Closes the handle with `reason`. Guards are lost immediately, before their nodes are deleted.
    pub(super) fn close(&self, reason: Error) {
        if let Some(main) = self.main.as_ref().filter(|_| !matches!(reason, Error::Closed)) {
            main.close(reason.clone());
        }
        self.update_snapshot(|snapshot| {
            snapshot.end_session(LossCause::Closed);
            snapshot.closed = Some(reason);
            Some(ConnectionState::Closed)
        });
    }

    pub(super) fn confirm_closed(&self) {
        self.is_confirmed_closed.store(true, Ordering::SeqCst);
    }

    /// Applies `update`, which returns the new state, if any. Returns true if there is one. Does nothing after a close.
    fn update_snapshot(&self, update: impl FnOnce(&mut SessionSnapshot) -> Option<ConnectionState>) -> bool {
        self.snapshot.send_if_modified(|snapshot| {
            let was_down = snapshot.is_down();
            if snapshot.closed.is_some() {
                return false;
            }
            let Some(state) = update(snapshot) else { return false };
            if self.main.is_none() {
                self.states.set_main(state);
            } else if snapshot.is_down() != was_down {
                self.states.record_watch_session_change(!was_down);
            }
            true
        })
    }
}
