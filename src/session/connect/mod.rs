//! Finds a server that creates a new session or resumes an existing one.

mod attempt;
mod diagnosis;
mod dialer_state;
mod directory;
mod ensemble;
mod race;
mod schedule;
mod servers;

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use tokio::runtime::Handle;

pub(super) use self::attempt::Established;
use self::attempt::open;
use self::dialer_state::DialerState;
pub(super) use self::ensemble::{CONFIG_NODE, Ensemble};
pub(super) use self::race::DialError;
use self::race::Race;
pub(super) use self::schedule::DialMode;
use super::config::Config;
use crate::client::{ConnectError, Handshake};
use crate::error::{BoxError, Error};
use crate::path::ZkPath;
use crate::task::SharedTask;
use crate::time::with_timeout;

/// The outcome of an attempt to close a session.
#[derive(PartialEq)]
pub(super) enum CloseOutcome {
    Closed,
    /// The server does not resume sessions, so this session must expire.
    Unsupported,
    Failed,
}

pub(super) struct Dialer(DialerState);

impl Dialer {
    pub fn new(config: Arc<Config>, runtime: Handle) -> Self {
        Self(DialerState::new(config, runtime))
    }

    pub fn chroot(&self) -> ZkPath {
        self.0.directory.chroot()
    }

    /// Returns the last used server.
    pub fn server(&self) -> String {
        self.0.directory.last_used.as_ref().map(ToString::to_string).unwrap_or_default()
    }

    pub fn set_ensemble(&mut self, ensemble: Ensemble) {
        self.0.directory.set_ensemble(ensemble);
    }

    /// Connects with `handshake`. A server that does not resume sessions creates a new one instead.
    pub async fn dial(&mut self, handshake: Handshake, mode: DialMode) -> Result<Established, DialError> {
        Race::new(&mut self.0, handshake, mode).run().await
    }

    /// Returns true if, since the last call, a handshake was abandoned without a response at the previously used
    /// server. When it reaches the leader, that server owns the session again, and writes that were pending there can
    /// still be applied.
    pub fn take_abandoned_handshake(&mut self) -> bool {
        std::mem::take(&mut self.0.has_abandoned_handshake)
    }

    /// Waits until the sessions that lost a race are closed, with a timeout in case a server is unresponsive.
    pub async fn wait_for_cleanup(&self) {
        let timeout = (4 * self.0.handshake_time).max(Duration::from_millis(250));
        with_timeout(timeout, join_all(self.0.cleanup_tasks.iter().map(SharedTask::wait_until_finished))).await;
    }

    /// Closes `session` through the last used server. `before_close` runs once the session is resumed, which restarts
    /// its timeout. If it returns false, the session stays open.
    pub async fn close_session(&self, session: Handshake, before_close: impl Future<Output = bool>) -> CloseOutcome {
        let Some(endpoint) = &self.0.directory.last_used else { return CloseOutcome::Failed };
        match open(&self.0.config, endpoint, &session).await {
            Ok(opened) => {
                let is_resumed = session.resumed_session.is_some_and(|session| session.id() == opened.session_id());
                if is_resumed && !before_close.await {
                    return CloseOutcome::Failed;
                }
                match (is_resumed, opened.close_session().await) {
                    (false, _) => CloseOutcome::Unsupported,
                    (true, true) => CloseOutcome::Closed,
                    (true, false) => CloseOutcome::Failed,
                }
            }
            Err(ConnectError::Expired) => CloseOutcome::Closed,
            Err(_) => CloseOutcome::Failed,
        }
    }

    /// Logs why each server of the latest race failed.
    pub async fn log_causes(&self) {
        diagnosis::log_failures(&self.describe_failures().await);
    }

    async fn describe_failures(&self) -> String {
        let timeout = self.0.config.connection_timeout(self.0.config.session_timeout);
        diagnosis::diagnose_failures(self.0.failures.clone(), self.0.config.access.tls, timeout).await
    }

    /// Returns the error that explains why the latest race found no server.
    pub async fn into_error(mut self) -> Error {
        let hosts: Vec<_> = self.0.directory.hosts().iter().map(ToString::to_string).collect();
        match self.0.provider_failure.take().filter(|_| hosts.is_empty()) {
            Some(failure) => Error::Connect { servers: "unknown addresses".into(), source: failure.into() },
            None => Error::Connect {
                servers: hosts.join(","),
                source: BoxError::from(self.describe_failures().await).into(),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use zk_recipes_policies::RetryNTimes;
    use zk_recipes_testkit::{Cluster, Direction};

    use super::*;
    use crate::Framework;
    use crate::session::Session;

    #[tokio::test]
    async fn connect_tries_every_resolved_address() {
        let cluster = Cluster::single().await.unwrap();
        let (disconnecting, unresponsive) = (cluster.proxy().unwrap(), cluster.proxy().unwrap());
        disconnecting.cut();
        unresponsive.stall(Direction::Both);
        let addresses = [disconnecting.address(0), unresponsive.address(0), cluster.address(0)];
        // The order of the attempts is random.
        while disconnecting.connection_count() == 0 || unresponsive.connection_count() == 0 {
            let builder = Framework::builder("zk.invalid").retry_policy(RetryNTimes::new(0, Duration::ZERO));
            let mut config = builder.build_config().unwrap();
            config.resolve = Box::new(move |_, _| Box::pin(async move { Ok(addresses.into()) }));
            Session::connect(Arc::new(config)).await.unwrap().close().await.unwrap();
        }
    }
}
