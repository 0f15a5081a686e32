//! A connection before it carries requests: its handshake, its first write, and closing its session.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures::FutureExt;
use futures::future::join;
use zookeeper_client as zk;

use super::access::Access;
use super::captured_task::{CaptureError, ClientTask};
use super::heartbeat::EmptyWriter;
use crate::error::Error;
use crate::time::{BootInstant, with_timeout};

/// The session that a handshake requests.
#[derive(Clone)]
pub(crate) struct Handshake {
    /// `None` for a new session.
    pub resumed_session: Option<zk::SessionInfo>,
    pub timeout: Duration,
}

/// A connection whose handshake has succeeded, and that no driver runs yet.
pub(crate) struct RawConnection {
    pub(super) client: zk::Client,
    pub(super) task: ClientTask,
    pub handshake_sent: BootInstant,
}

/// Why an attempt to connect to one server failed.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum ConnectError {
    #[error("the session has expired")]
    Expired,
    /// No retry can succeed.
    #[error(transparent)]
    Fatal(Error),
    /// The client reports a refused connection and a failed handshake alike.
    #[error("it accepted no session")]
    Rejected,
    #[error("no response within {0:?}")]
    Timeout(Duration),
    #[error("{0}")]
    Other(String),
}

impl RawConnection {
    /// Connects to `address` and performs `handshake`, within `timeout`.
    pub async fn open(
        access: &Access,
        address: &str,
        #[cfg_attr(not(feature = "tls"), expect(unused_variables))] uses_tls: bool,
        handshake: &Handshake,
        timeout: Duration,
    ) -> Result<Self, ConnectError> {
        let connector = access.connector.clone().with_fail_eagerly().with_session_timeout(handshake.timeout);
        // The maximum read timeout that the client accepts. The driver decides when a link has stalled.
        let mut connector = connector.with_connection_timeout(handshake.timeout / 100 * 59);
        if let Some(session) = &handshake.resumed_session {
            connector = connector.with_session(session.clone());
        }
        let handshake_sent = BootInstant::now();
        let connect = async {
            #[cfg(feature = "tls")]
            if uses_tls {
                install_crypto_provider();
                return connector.secure_connect(address).await;
            }
            connector.connect(address).await
        };
        let (client, task) = run_step(timeout, async { Ok(ClientTask::capture(connect).await?) }).await?;
        Ok(Self { client, task, handshake_sent })
    }

    pub fn session(&self) -> &zk::SessionInfo {
        self.client.session()
    }

    pub fn session_id(&self) -> zk::SessionId {
        self.client.session_id()
    }

    /// Returns the session timeout that the server has granted.
    pub fn session_timeout(&self) -> Duration {
        self.client.session_timeout()
    }

    /// Commits an empty write within `timeout`. Returns when it was sent, and the ensemble's configuration if readable.
    ///
    /// A resumed client has forgotten the last zxid that it saw. The write keeps reads from going back in time, and
    /// settles every write of the session whose response was lost.
    pub async fn confirm(
        &self,
        empty_writer: &EmptyWriter,
        timeout: Duration,
    ) -> Result<(BootInstant, Option<Vec<u8>>), ConnectError> {
        let exchange = async {
            empty_writer.select_path(&self.client).await?;
            let write_sent = BootInstant::now();
            let (written, config) = join(empty_writer.write(&self.client), self.client.get_config()).await;
            written?;
            Ok((write_sent, config.ok().map(|(config, _)| config)))
        };
        let exchange_while_connected = async {
            tokio::select! {
                biased;
                outcome = exchange => outcome,
                reason = self.task.run() => Err(reason.into()),
            }
        };
        run_step(timeout, exchange_while_connected).await
    }

    /// Closes the session. Returns true if the server has confirmed that.
    pub async fn close_session(self) -> bool {
        drop(self.client);
        AssertUnwindSafe(self.task.close_session()).catch_unwind().await.unwrap_or(false)
    }
}

/// rustls panics if the program contains two providers and has installed neither.
#[cfg(feature = "tls")]
fn install_crypto_provider() {
    if rustls::crypto::CryptoProvider::get_default().is_none() {
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    }
}

/// Runs `step` with a timeout. It also catches panics, which the client has on some malformed responses.
async fn run_step<T>(
    timeout: Duration,
    step: impl Future<Output = Result<T, ConnectError>>,
) -> Result<T, ConnectError> {
    let outcome =
        with_timeout(timeout, AssertUnwindSafe(step).catch_unwind()).await.ok_or(ConnectError::Timeout(timeout))?;
    outcome.map_err(|_| ConnectError::Other("the client panicked".into()))?
}

impl From<CaptureError> for ConnectError {
    fn from(error: CaptureError) -> Self {
        match error {
            CaptureError::Client(error) => error.into(),
            CaptureError::TaskCount(_) => Self::Fatal(Error::invalid(error.to_string())),
        }
    }
}

impl From<zk::Error> for ConnectError {
    fn from(error: zk::Error) -> Self {
        match error {
            zk::Error::SessionExpired => Self::Expired,
            zk::Error::AuthFailed => Self::Fatal(Error::AuthFailed),
            zk::Error::BadArguments(&"no tls ca") => {
                Self::Fatal(Error::invalid("TLS needs a CA certificate to verify the server, and none is set"))
            }
            zk::Error::NoHosts | zk::Error::ConnectionLoss => Self::Rejected,
            error => Self::Other(error.to_string()),
        }
    }
}
