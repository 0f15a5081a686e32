//! The task that keeps a connection up, and replaces lost sessions.

use std::convert::Infallible;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::future::{self, FutureExt, try_join, try_join3};
use tokio::runtime::Handle;
use tracing::Instrument;

use super::closing::{AbandonedSessions, build_resume_handshake, close};
use super::config::Config;
use super::connect::{DialError, DialMode, Dialer, Established};
use super::connection::{Connection, SessionRecord};
use super::lease::LossCause;
use super::maintenance::{delete_orphans, follow_ensemble, reconcile_when_due, report_lease, send_heartbeats};
use super::reconnect_backoff::ReconnectBackoff;
use super::retry_budget::RetryBudget;
use super::state::{SessionName, Shared};
use crate::client::{ConnectionDriver, Disconnect, Handshake, OptionalOperation};
use crate::error::{Error, Result};
use crate::path::ZkPath;
use crate::task::SharedTask;
use crate::telemetry;
use crate::time::{BootInstant, sleep, with_timeout};

/// Establishes the first connection within the retry policy. Returns the shared state, the task and the chroot.
pub(super) async fn start(config: Arc<Config>, runtime: &Handle) -> Result<(Arc<Shared>, SharedTask, ZkPath)> {
    let mut dialer = Dialer::new(config.clone(), runtime.clone());
    let mut budget = RetryBudget::default();
    let handshake = Handshake { resumed_session: None, timeout: config.session_timeout };
    telemetry::register_metrics(LossCause::REPORTED.map(LossCause::label));
    let _connecting = telemetry::CONNECTIONS.add_to_gauge(&[("state", "suspended")], 1);
    let mut diagnose_at = Some(BootInstant::now() + config.connection_timeout(handshake.timeout));
    let first = loop {
        match dialer.dial(handshake.clone(), DialMode::OneRound).await {
            Ok(first) => break first,
            Err(DialError::Fatal(error)) => return Err(error),
            Err(DialError::Expired | DialError::Unreachable) => match budget.next_delay(&*config.retry_policy) {
                // A policy that retries forever would otherwise hide a wrong address or certificate.
                Some(delay) if diagnose_at.take_if(|at| *at <= BootInstant::now()).is_some() => {
                    future::join(dialer.log_causes(), sleep(delay)).await;
                }
                Some(delay) => sleep(delay).await,
                None => return Err(dialer.into_error().await),
            },
        }
    };
    let chroot = dialer.chroot();
    let mut supervisor = Supervisor::new(config, dialer, None);
    let first = supervisor.adopt(first);
    supervisor.shared.publish_connection(first.connection.clone());
    Ok((supervisor.shared.clone(), SharedTask::spawn(runtime, supervisor.run(Some(first))), chroot))
}

/// Starts the supervisor of a watch session. It retries its first connection indefinitely, like any later one.
pub(super) fn start_watch_session(
    config: Arc<Config>,
    main: Arc<Shared>,
    runtime: &Handle,
) -> (Arc<Shared>, SharedTask) {
    let supervisor = Supervisor::new(config.clone(), Dialer::new(config, runtime.clone()), Some(main));
    // An error-level span tags this session's events at every log level.
    let span = tracing::error_span!(parent: None, "tree_cache_session");
    (supervisor.shared.clone(), SharedTask::spawn(runtime, supervisor.run(None).instrument(span)))
}

struct Supervisor {
    config: Arc<Config>,
    shared: Arc<Shared>,
    dialer: Dialer,
    session: Option<SessionRecord>,
    driver: Option<ConnectionDriver>,
    abandoned: AbandonedSessions,
}

struct AdoptedConnection {
    connection: Arc<Connection>,
    follows_ensemble: bool,
    has_abandoned_handshake: bool,
    server: String,
}

impl Supervisor {
    fn new(config: Arc<Config>, dialer: Dialer, main: Option<Arc<Shared>>) -> Self {
        let shared = Arc::new(Shared::new(config.session_timeout, main));
        Self { config, shared, dialer, session: None, driver: None, abandoned: AbandonedSessions::default() }
    }

    async fn run(mut self, first: Option<AdoptedConnection>) {
        let shared = self.shared.clone();
        let name = self.config.name.clone();
        let main_closed = future::OptionFuture::from(shared.main.as_deref().map(Shared::wait_until_closed));
        tokio::select! {
            biased;
            _ = shared.wait_until_closed() => {}
            () = report_lease(&shared, &name), if telemetry::IS_ENABLED && shared.main.is_none() => {}
            Some(_) = main_closed => shared.close(Error::Closed),
            outcome = AssertUnwindSafe(self.stay_connected(first)).catch_unwind() => {
                let Err(reason) = outcome.unwrap_or(Err(Error::Panicked));
                tracing::error!(%reason, "the handle is closed");
                shared.close(reason);
            }
        }
        let Self { dialer, session, driver, abandoned, .. } = &mut self;
        let closing = close(dialer, session.as_ref(), driver.take(), abandoned, shared.session_timeout());
        let is_confirmed = AssertUnwindSafe(closing).catch_unwind().await.unwrap_or(false);
        if is_confirmed {
            shared.confirm_closed();
        }
        let session_id = session.as_ref().map(SessionRecord::id);
        tracing::info!(session = %SessionName(session_id), is_confirmed, "the session is closed");
        if shared.main.is_none() {
            telemetry::LEASE_LEFT.set(&name, None);
        }
    }

    async fn stay_connected(&mut self, mut first: Option<AdoptedConnection>) -> Result<Infallible> {
        let mut backoff = ReconnectBackoff::new();
        let mut last_connected = BootInstant::now();
        loop {
            let adopted = match first.take() {
                Some(first) => first,
                None => {
                    let established = self.redial(last_connected).await?;
                    self.adopt(established)
                }
            };
            let started = BootInstant::now();
            let timeout = adopted.connection.session_timeout;
            let session = SessionName(Some(adopted.connection.session_id));
            let server = adopted.server.clone();
            let disconnect = self.serve(adopted).await;
            if self.shared.suspend() {
                last_connected = BootInstant::now();
                let reason = disconnect.describe_reason();
                tracing::warn!(%session, server, reason, "connection lost");
            }
            self.driver = None;
            if disconnect.is_auth_failure() {
                return Err(Error::AuthFailed);
            }
            let earliest =
                backoff.on_disconnect(started, BootInstant::now(), disconnect.had_requests_in_flight, timeout);
            sleep(earliest.remaining()).await;
        }
    }

    /// Resumes the session if possible within its timeout from `last_connected`, and otherwise creates a new one.
    async fn redial(&mut self, last_connected: BootInstant) -> Result<Established> {
        loop {
            let (handshake, timeout) = match &self.session {
                Some(session) => (build_resume_handshake(session), (last_connected + session.timeout).remaining()),
                None => (Handshake { resumed_session: None, timeout: self.config.session_timeout }, Duration::MAX),
            };
            match with_timeout(timeout, self.dialer.dial(handshake, DialMode::UntilConnected)).await {
                Some(Ok(established)) => return Ok(established),
                Some(Err(DialError::Fatal(error))) => return Err(error),
                Some(Err(DialError::Expired)) => {
                    if let Some(session) = self.session.take() {
                        self.shared.mark_lost(&session, "the servers expired the session");
                    }
                }
                Some(Err(DialError::Unreachable)) | None => {
                    self.abandon_session("no server responded within the session timeout")
                }
            }
        }
    }

    fn abandon_session(&mut self, reason: &str) {
        if let Some(session) = self.session.take() {
            self.shared.mark_lost(&session, reason);
            self.abandoned.push(session);
        }
    }

    fn adopt(&mut self, established: Established) -> AdoptedConnection {
        if self.session.as_ref().is_some_and(|session| session.id() != established.raw.session_id().0) {
            self.abandon_session("the server assigned a different session id");
        }
        let has_abandoned_handshake = self.dialer.take_abandoned_handshake();
        if has_abandoned_handshake {
            self.shared.abandoned_handshake_count.fetch_add(1, Ordering::Relaxed);
        }
        let server = self.dialer.server();
        let is_resumed = self.session.is_some();
        let session = self.session.get_or_insert_with(|| SessionRecord::new(&established.raw, &self.config));
        session.timeout = established.raw.session_timeout();
        let follows_ensemble = self.config.follows_ensemble && established.ensemble.has_client_addresses();
        let (connection, driver) =
            Connection::new(established, session, &self.config, &self.shared.handle, self.shared.main.is_none());
        self.driver = Some(driver);
        let session = SessionName(Some(connection.session_id));
        let timeout = connection.session_timeout;
        let message = if is_resumed { "reconnected in the same session" } else { "connected in a new session" };
        tracing::info!(%session, server, ?timeout, "{message}");
        AdoptedConnection { connection, follows_ensemble, has_abandoned_handshake, server }
    }

    /// Runs the connection until it ends. Publishes it after closing abandoned sessions and deleting orphaned ephemeral
    /// nodes.
    async fn serve(&mut self, adopted: AdoptedConnection) -> Disconnect {
        let AdoptedConnection { connection, follows_ensemble, has_abandoned_handshake, .. } = adopted;
        let Self { config, shared, dialer, driver, abandoned, .. } = self;
        let maintenance = async {
            if !shared.has_published() {
                let transfer_nodes = async |old_session_id| {
                    shared.is_unsupported(OptionalOperation::MultiWithCreate2)
                        || shared.transferable_nodes.transfer_all(&connection, config, old_session_id).await.is_ok()
                };
                abandoned.close_all(dialer, &transfer_nodes).await;
                delete_orphans(&connection, &shared.handle.capabilities).await?;
                shared.publish_connection(connection.clone());
            }
            let following =
                follows_ensemble.then(|| follow_ensemble(&connection, |ensemble| dialer.set_ensemble(ensemble)));
            try_join3(
                reconcile_when_due(&connection, &shared.handle.capabilities),
                connection.watch_checks.run(&connection.lock_requests, &connection.check_limiter),
                future::OptionFuture::from(following).map(Ok),
            )
            .await
        };
        let is_lease_required = || shared.lease_demand.is_required();
        let run_driver = future::OptionFuture::from(driver.as_mut().map(|driver| driver.run(is_lease_required)));
        tokio::select! {
            biased;
            Some(disconnect) = run_driver => disconnect,
            Err(reason) = try_join(send_heartbeats(shared, &connection, has_abandoned_handshake), maintenance) => {
                Disconnect { reason, had_requests_in_flight: true }
            }
        }
    }
}

/// Also runs if the runtime drops the task, so that no caller waits forever.
impl Drop for Supervisor {
    fn drop(&mut self) {
        self.shared.close(Error::Closed);
    }
}
