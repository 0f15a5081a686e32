//! The settings of a [`Framework`].

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use zk_recipes_policies::{RetryPolicy, RetryUntilElapsed};

use crate::client::{Access, Acl};
use crate::error::{Error, Result};
use crate::framework::{Framework, parse_namespace};
use crate::path::ZkPath;
use crate::session::{AclProvider, Config, NodeAcls, ServerProvider, Session, SessionThread};
use crate::task::drive;

/// The default of ZooKeeper's `jute.maxbuffer`.
const DEFAULT_PACKET_LIMIT: usize = 0xf_ffff;
const MIN_TIMEOUT: Duration = Duration::from_millis(1);
const MAX_TIMEOUT: Duration = Duration::from_millis(i32::MAX as u64);

/// The settings of a [`Framework`]. Invalid settings are reported by [`connect`](Self::connect).
#[derive(Clone)]
#[must_use]
#[doc(alias = "CuratorFrameworkFactory")]
pub struct FrameworkBuilder {
    provider: Arc<dyn ServerProvider>,
    access: Access,
    session_timeout: Duration,
    connection_timeout: Option<Duration>,
    retry_policy: Arc<dyn RetryPolicy>,
    namespace: String,
    packet_limit: usize,
    acl: Option<Arc<[Acl]>>,
    acl_provider: Option<AclProvider>,
    config_error: Option<Error>,
    follows_ensemble: bool,
    has_own_thread: bool,
    name: Arc<str>,
}

impl Framework {
    /// Returns a builder for the servers in `connect_string`: `host[:port],host[:port]…[/chroot]`.
    #[doc(alias = "newClient", alias = "connectString")]
    pub fn builder(connect_string: impl AsRef<str>) -> FrameworkBuilder {
        Self::builder_with(connect_string.as_ref().to_owned())
    }

    /// Returns a builder for the servers that `provider` supplies.
    #[doc(alias = "ensembleProvider")]
    pub fn builder_with(provider: impl ServerProvider) -> FrameworkBuilder {
        FrameworkBuilder {
            provider: Arc::new(provider),
            access: Access::anonymous(),
            session_timeout: Duration::from_secs(30),
            connection_timeout: None,
            retry_policy: Arc::new(RetryUntilElapsed::new(Duration::from_secs(30), Duration::from_millis(250))),
            namespace: String::new(),
            packet_limit: DEFAULT_PACKET_LIMIT,
            acl: None,
            acl_provider: None,
            config_error: None,
            follows_ensemble: true,
            has_own_thread: false,
            name: "default".into(),
        }
    }
}

impl FrameworkBuilder {
    /// Sets the requested session timeout: how long the server keeps the session, and its locks, after the last packet
    /// from this client. The default is 30 seconds. The server may raise or lower it.
    pub fn session_timeout(self, session_timeout: Duration) -> Self {
        Self { session_timeout, ..self }
    }

    /// Sets the timeout for the handshake with one server, which also applies to the first write. The default is a
    /// third of the negotiated session timeout, clamped between 250 ms and 5 seconds. Other servers are tried
    /// concurrently.
    pub fn connection_timeout(self, timeout: Duration) -> Self {
        Self { connection_timeout: Some(timeout), ..self }
    }

    /// If `follows_ensemble` is true, which is the default, falls back to the member addresses in the ensemble's
    /// current configuration when no configured server responds. Disable it if servers must be reached only through a
    /// proxy or a tunnel. That configuration has no TLS ports, so it is never used with TLS.
    #[doc(alias = "EnsembleTracker")]
    pub fn follow_ensemble(self, follows_ensemble: bool) -> Self {
        Self { follows_ensemble, ..self }
    }

    /// Sets the retry policy of all calls and of the first connection. The default retries for 30 seconds.
    pub fn retry_policy(self, policy: impl RetryPolicy) -> Self {
        Self { retry_policy: Arc::new(policy), ..self }
    }

    /// Makes all paths relative to the node `namespace`, which is created on the first write. The leading slash is
    /// optional.
    pub fn namespace(self, namespace: impl AsRef<str>) -> Self {
        Self { namespace: namespace.as_ref().to_owned(), ..self }
    }

    /// Sets the maximum request size in bytes. It must not exceed the server's `jute.maxbuffer`. Both default to
    /// 1,048,575.
    pub fn packet_limit(self, packet_limit: usize) -> Self {
        Self { packet_limit, ..self }
    }

    /// Sets the ACL of new nodes, their parents, and lock nodes.
    ///
    /// By default, nodes are open to all, or private to their creator if the handle has credentials.
    /// Contender nodes then remain readable by all. To share a lock among several identities, include them all in
    /// `acl`.
    pub fn default_acl(self, acl: impl IntoIterator<Item = Acl>) -> Self {
        Self { acl: Some(acl.into_iter().collect()), ..self }
    }

    /// Chooses the ACL of new nodes and their parents by path. Where `provider` returns `None`, the
    /// [default](Self::default_acl) applies. An ACL that is passed to a create takes precedence.
    ///
    /// `provider` receives the path on the server, including the chroot and the namespace, and should not block. For a
    /// sequential node that path lacks the final number, or ends in `0` if it would end in `/` or `.`. The contenders
    /// of a lock get the ACL of the lock's path. If `provider` panics or returns an empty list, the create fails.
    ///
    /// ```
    /// use zk_recipes::{Acl, AuthId, Framework, Permission};
    ///
    /// let public = vec![Acl::new(Permission::ALL, AuthId::authed()), Acl::new(Permission::READ, AuthId::anyone())];
    /// let builder = Framework::builder("zk1:2181")
    ///     .digest_auth("billing", "secret")
    ///     .acl_provider(move |path| path.as_str().starts_with("/services").then(|| public.clone()));
    /// ```
    #[doc(alias = "aclProvider", alias = "ACLProvider")]
    pub fn acl_provider(self, provider: impl Fn(&ZkPath) -> Option<Vec<Acl>> + Send + Sync + 'static) -> Self {
        Self { acl_provider: Some(Arc::new(provider)), ..self }
    }

    /// Authenticates every connection with `credentials` in `scheme`, which one of the servers' authentication
    /// providers must implement. May be called more than once.
    ///
    /// New nodes are then private by [default](Self::default_acl), except with the schemes `ip` and `ensemble`, which
    /// identify no user.
    #[doc(alias = "authorization", alias = "addAuthInfo")]
    pub fn auth(mut self, scheme: impl AsRef<str>, credentials: impl AsRef<[u8]>) -> Self {
        let scheme = scheme.as_ref().trim();
        if scheme.is_empty() {
            self.config_error = Some(Error::invalid("the `scheme` of `auth` must not be empty"));
        }
        Self { access: self.access.with_auth(scheme, credentials.as_ref()), ..self }
    }

    /// Authenticates every connection as `user` with the `digest` scheme. May be called more than once.
    pub fn digest_auth(mut self, user: impl AsRef<str>, password: impl AsRef<str>) -> Self {
        let user = user.as_ref();
        let password = password.as_ref();
        if user.is_empty() || user.contains(':') {
            self.config_error = Some(Error::invalid("the `user` of `digest_auth` must not be empty or contain ':'"));
        }
        self.auth("digest", format!("{user}:{password}"))
    }

    /// Authenticates every connection with SASL.
    #[cfg(any(feature = "sasl-digest-md5", feature = "sasl-gssapi"))]
    pub fn sasl(self, options: impl Into<crate::client::SaslOptions>) -> Self {
        Self { access: self.access.with_sasl(options.into()), ..self }
    }

    /// Uses TLS for every server whose address does not start with `tcp://`.
    ///
    /// If the program has installed no default `CryptoProvider` for rustls, connecting installs that of `aws-lc-rs`. If
    /// a host name has several addresses, TLS uses only the first that accepts a connection.
    #[cfg(feature = "tls")]
    pub fn tls(self, options: crate::client::TlsOptions) -> Self {
        Self { access: self.access.with_tls(options), ..self }
    }

    /// Sets the value of the metric label `handle`, which distinguishes this handle's lease from others.
    pub fn name(self, name: impl AsRef<str>) -> Self {
        Self { name: name.as_ref().into(), ..self }
    }

    /// Runs the session on a dedicated thread, so that a program that blocks its runtime, or has none, loses no guard.
    /// Every call can then be awaited on any executor. The thread exits when the last handle is dropped.
    ///
    /// ```
    /// # fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let server = tokio::runtime::Runtime::new()?.block_on(zk_recipes_testkit::Cluster::single())?;
    /// use futures::executor::block_on;
    ///
    /// let zk = block_on(zk_recipes::Framework::builder(server.connect_string()).own_thread().connect())?;
    /// let guard = block_on(zk.mutex("/locks/backup")?.lock())?;
    /// std::thread::sleep(std::time::Duration::from_millis(10)); // any blocking work
    /// block_on(guard.release())?;
    /// # Ok(()) }
    /// ```
    pub fn own_thread(self) -> Self {
        Self { has_own_thread: true, ..self }
    }

    /// Connects to ZooKeeper. Without [`own_thread`](Self::own_thread), the session's background tasks run on the
    /// calling tokio runtime, which must have its time driver enabled.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] or [`Error::InvalidPath`] for an invalid setting, [`Error::AuthFailed`], or
    /// [`Error::Connect`] once the retry policy is exhausted.
    #[doc(alias = "build", alias = "start", alias = "blockUntilConnected")]
    pub async fn connect(self) -> Result<Framework> {
        let namespace = parse_namespace(&self.namespace)?;
        let config = Arc::new(self.build_config()?);
        let session = match config.thread.as_ref().map(|thread| thread.runtime.clone()) {
            Some(runtime) => drive(&runtime, Session::connect(config)).await??,
            None => Session::connect(config).await?,
        };
        Ok(Framework::new(session, &namespace))
    }

    pub(crate) fn build_config(self) -> Result<Config> {
        if let Some(error) = self.config_error {
            return Err(error);
        }
        validate_timeout("session_timeout", self.session_timeout)?;
        if let Some(timeout) = self.connection_timeout {
            validate_timeout("connection_timeout", timeout)?;
        }
        if self.acl.as_ref().is_some_and(|acl| acl.is_empty()) {
            return Err(Error::invalid("`default_acl` must have at least 1 entry, got 0"));
        }
        let acls = NodeAcls::new(self.acl, self.acl_provider, self.access.has_credentials);
        let thread = self.has_own_thread.then(SessionThread::start).transpose();
        Ok(Config {
            thread: thread.map_err(|error| Error::invalid(format!("cannot start the session's thread: {error}")))?,
            name: self.name,
            provider: self.provider,
            resolve: Box::new(|name, port| Box::pin(async_net::resolve((name, port)))),
            access: self.access,
            follows_ensemble: self.follows_ensemble,
            session_timeout: self.session_timeout,
            connection_timeout: self.connection_timeout,
            retry_policy: self.retry_policy,
            packet_limit: self.packet_limit,
            acls,
            is_library_node: crate::lock::is_own_contender,
            empty_writer: Arc::default(),
        })
    }
}

fn validate_timeout(name: &str, timeout: Duration) -> Result<()> {
    if (MIN_TIMEOUT..=MAX_TIMEOUT).contains(&timeout) {
        return Ok(());
    }
    let min = MIN_TIMEOUT.as_millis();
    let max = MAX_TIMEOUT.as_millis();
    Err(Error::invalid(format!("`{name}` must be in {min}..={max} ms, got {timeout:?}")))
}

/// Omits the credentials, and the ACL because it contains password hashes.
impl fmt::Debug for FrameworkBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FrameworkBuilder")
            .field("namespace", &self.namespace)
            .field("session_timeout", &self.session_timeout)
            .finish_non_exhaustive()
    }
}
