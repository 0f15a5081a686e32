//! The settings that all sessions of a handle share.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use zk_recipes_policies::RetryPolicy;

use super::acls::NodeAcls;
use super::provider::ServerProvider;
use super::thread::SessionThread;
use crate::client::{Access, EmptyWriter};

/// Resolves a host name and a port to socket addresses.
pub(crate) type Resolve = Box<dyn Fn(String, u16) -> BoxFuture<'static, io::Result<Vec<SocketAddr>>> + Send + Sync>;

pub(crate) struct Config {
    /// Stored here, because every task on the thread holds the `Config` until the session has been closed.
    pub thread: Option<SessionThread>,
    pub name: Arc<str>,
    pub provider: Arc<dyn ServerProvider>,
    pub resolve: Resolve,
    pub follows_ensemble: bool,
    pub access: Access,
    /// The requested session timeout. The server may grant a different one.
    pub session_timeout: Duration,
    pub connection_timeout: Option<Duration>,
    pub retry_policy: Arc<dyn RetryPolicy>,
    pub packet_limit: usize,
    pub acls: NodeAcls,
    /// Returns true for the absolute path of an ephemeral node that only this crate creates.
    pub is_library_node: fn(&str) -> bool,
    pub empty_writer: Arc<EmptyWriter>,
}

impl Config {
    /// Returns the timeout for one step of connecting to one server.
    pub fn connection_timeout(&self, session_timeout: Duration) -> Duration {
        let default = (session_timeout / 3).clamp(Duration::from_millis(250), Duration::from_secs(5));
        self.connection_timeout.unwrap_or(default)
    }
}
