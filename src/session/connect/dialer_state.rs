//! The dialer's state that persists from one race to the next.

use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;

use super::directory::{Directory, Endpoint};
use crate::client::ConnectError;
use crate::error::BoxError;
use crate::session::config::Config;
use crate::task::SharedTask;

pub(super) struct DialerState {
    pub config: Arc<Config>,
    runtime: Handle,
    pub directory: Directory,
    /// The duration of the latest handshake.
    pub handshake_time: Duration,
    /// Each server's latest failure in the latest race.
    pub failures: Vec<(Endpoint, ConnectError)>,
    pub provider_failure: Option<BoxError>,
    pub has_abandoned_handshake: bool,
    /// Tasks that close the surplus sessions that a race has created.
    pub cleanup_tasks: Vec<SharedTask>,
}

impl DialerState {
    pub fn new(config: Arc<Config>, runtime: Handle) -> Self {
        Self {
            config,
            runtime,
            directory: Directory::default(),
            handshake_time: Duration::ZERO,
            failures: Vec::new(),
            provider_failure: None,
            has_abandoned_handshake: false,
            cleanup_tasks: Vec::new(),
        }
    }

    pub fn close_in_background(&mut self, cleanup: impl Future<Output = ()> + Send + 'static) {
        self.cleanup_tasks.retain(SharedTask::is_running);
        self.cleanup_tasks.push(SharedTask::spawn(&self.runtime, cleanup));
    }

    pub fn record_failure(&mut self, endpoint: Endpoint, failure: ConnectError) {
        tracing::debug!(server = %endpoint, %failure, "cannot connect");
        self.failures.retain(|(other, _)| *other != endpoint);
        self.failures.push((endpoint, failure));
    }
}
