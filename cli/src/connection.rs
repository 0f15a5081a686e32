//! The connection to ZooKeeper.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Result, bail};
use zk_recipes::client::SaslOptions;
use zk_recipes::{Acl, Attempts, AuthId, Framework, FrameworkBuilder, Permission};

use crate::args::ConnectionArgs;
use crate::credentials::{TlsConfig, read_credentials};

const RETRY_DELAY: Duration = Duration::from_millis(200);
/// How long to retry while the servers refuse connections. Long enough for a leader election.
const RETRY_TIMEOUT: Duration = Duration::from_secs(3);
/// Limits the initial connect when the servers do not respond.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(7);

/// A lazy connection, which a subcommand opens only after it has validated its input.
pub struct Connection {
    pub args: ConnectionArgs,
    /// True if the user supplied credentials or a client certificate. Set when the connection is opened.
    pub has_credentials: bool,
    zk: Option<Framework>,
    retries_forever: Arc<AtomicBool>,
}

impl Connection {
    pub fn new(args: ConnectionArgs) -> Self {
        Self { args, has_credentials: false, zk: None, retries_forever: Arc::default() }
    }

    pub async fn open(&mut self) -> Result<Framework> {
        let builder = self.create_builder()?;
        self.connect(builder).await
    }

    /// Like [`open`](Self::open), but authenticates as the digest `user` if no credentials are supplied. The default
    /// ACL then stays open.
    pub async fn open_with_fallback_login(&mut self, user: &str, password: String) -> Result<Framework> {
        let mut builder = self.create_builder()?;
        if !self.has_credentials {
            builder = builder.digest_auth(user, password).default_acl([Acl::new(Permission::ALL, AuthId::anyone())]);
        }
        self.connect(builder).await
    }

    /// Like [`open`](Self::open), but once connected, retries during any outage. For long-running subcommands.
    pub async fn open_with_unlimited_retries(&mut self) -> Result<Framework> {
        let zk = self.open().await?;
        self.retries_forever.store(true, Ordering::Relaxed);
        Ok(zk)
    }

    fn create_builder(&mut self) -> Result<FrameworkBuilder> {
        let ConnectionArgs { connect, namespace, session_timeout, .. } = &self.args;
        let retries_forever = self.retries_forever.clone();
        let retry_policy = move |attempts: Attempts| {
            let should_retry = retries_forever.load(Ordering::Relaxed) || attempts.elapsed < RETRY_TIMEOUT;
            should_retry.then_some(RETRY_DELAY)
        };
        let mut builder = Framework::builder(connect)
            .namespace(namespace.as_deref().unwrap_or_default())
            .session_timeout(*session_timeout)
            .retry_policy(retry_policy);
        let digest = read_credentials(&self.args.auth_file, "ZKR_AUTH")?;
        let sasl = read_credentials(&self.args.sasl_file, "ZKR_SASL")?;
        let sasl = sasl.map(|(user, password)| SaslOptions::from(SaslOptions::digest_md5(user, password)));
        #[cfg(feature = "kerberos")]
        let sasl = self.args.kerberos.then(|| SaslOptions::gssapi().into()).or(sasl);
        self.has_credentials = digest.is_some() || sasl.is_some();
        if let Some((user, password)) = digest {
            builder = builder.digest_auth(user, password);
        }
        if let Some(sasl) = sasl {
            builder = builder.sasl(sasl);
        }
        if let Some(tls) = TlsConfig::from_args(&self.args)? {
            self.has_credentials |= tls.identity.is_some();
            builder = builder.tls(tls.to_options()?);
        }
        Ok(builder)
    }

    async fn connect(&mut self, builder: FrameworkBuilder) -> Result<Framework> {
        let Ok(result) = tokio::time::timeout(CONNECT_TIMEOUT, builder.connect()).await else {
            bail!("cannot connect to ZooKeeper at {}: no response within {CONNECT_TIMEOUT:?}", self.args.connect);
        };
        let zk = result?;
        self.zk = Some(zk.clone());
        Ok(zk)
    }

    pub async fn close(self) -> zk_recipes::Result<()> {
        match self.zk {
            Some(zk) => zk.close().await,
            None => Ok(()),
        }
    }
}
