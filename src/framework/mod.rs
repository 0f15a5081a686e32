//! `Framework`: the handle from which all operations, recipes and caches are created.

mod builder;
mod shared_state;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::BoxStream;
use tokio::runtime::Handle;
use zk_recipes_policies::RetryPolicy;

pub use self::builder::FrameworkBuilder;
use self::shared_state::SharedState;
use crate::cache::{
    Callback, Listener, MultiNodeCache, NodeCache, PersistentWatchBuilder, Subscription, TreeCacheBuilder,
    spawn_listener, start_multi_node_cache, start_node_cache,
};
use crate::client::{Acl, Client, RequestError};
use crate::error::Result;
use crate::lock::{LockRegistry, Participant, participants, revoke};
use crate::ops::{
    self, Children, Create, Delete, Exists, Get, GetAcl, NodeData, Set, SetAcl, Transaction, reset_sequence,
};
use crate::path::ZkPath;
use crate::session::{ConnectionState, RequestKind, ResolvedPath, Scope, Session};
use crate::task::drive;

/// A ZooKeeper connection that reconnects automatically, scoped to a namespace. Cheap to clone.
///
/// After a session expiry, it creates a new session with the same credentials, and every clone and recipe continues in
/// that session. The session lasts until [`close`](Self::close), or until the last handle, lock, guard and cache is
/// dropped.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let server = zk_recipes_testkit::Cluster::single().await?;
/// # let servers = server.connect_string();
/// use std::time::Duration;
/// use zk_recipes::{Framework, RetryNTimes};
///
/// let zk = Framework::builder(servers)
///     .session_timeout(Duration::from_secs(10))
///     .retry_policy(RetryNTimes::new(50, Duration::from_secs(3)))
///     .namespace("app")
///     .connect()
///     .await?;
///
/// zk.create("/school/pupil").data("tom").with_parents().await?;
/// let pupil = zk.get("/school/pupil").await?;
/// zk.set("/school/pupil", "tim").version(pupil.stat.version).await?;
/// zk.delete("/school").with_children().await?;
/// zk.close().await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[doc(alias = "CuratorFramework", alias = "forPath", alias = "inBackground")]
pub struct Framework {
    pub(crate) scope: Scope,
    pub(crate) locks: Arc<LockRegistry>,
    shared_state: Arc<SharedState>,
}

pub(crate) fn parse_namespace(namespace: &str) -> Result<ZkPath> {
    Ok(ZkPath::root().join(namespace.trim().trim_end_matches('/'))?)
}

/// Session management.
impl Framework {
    pub(crate) fn new(session: Arc<Session>, namespace: &ZkPath) -> Self {
        Self {
            scope: Scope::new(session.clone(), namespace.with_base(&session.chroot)),
            locks: Arc::default(),
            shared_state: Arc::default(),
        }
    }

    /// Returns a view of `namespace`, nested in this view's namespace, on the same session. The leading slash is
    /// optional.
    #[doc(alias = "usingNamespace")]
    pub fn namespace(&self, namespace: impl AsRef<str>) -> Result<Self> {
        let root = parse_namespace(namespace.as_ref())?.with_base(&self.scope.root);
        Ok(Self { scope: Scope { root, ..self.scope.clone() }, ..self.clone() })
    }

    /// Returns a view on the same session whose calls and recipes use `policy`, for example so that request handlers
    /// fail fast during an outage. Background work, such as releasing a lock or reloading a cache, still retries
    /// indefinitely.
    ///
    /// Keep the view instead of creating one per call: adds and puts are batched only within one view. The guards
    /// of a [cached](crate::RwLock::with_caching) lock use the policy of the view that first created it.
    ///
    /// ```
    /// # async fn serve(zk: zk_recipes::Framework) -> zk_recipes::Result<()> {
    /// use std::time::Duration;
    ///
    /// let fail_fast = zk.with_retry_policy(zk_recipes::RetryOneTime::new(Duration::from_millis(100)));
    /// let guard = fail_fast.mutex("/locks/order-17")?.lock().await?;
    /// # Ok(()) }
    /// ```
    #[must_use]
    pub fn with_retry_policy(&self, policy: impl RetryPolicy) -> Self {
        let scope = Scope { retry_policy: Some(Arc::new(policy)), ..self.scope.clone() };
        // A batch has one retry budget, so views with different policies must not share a batcher.
        Self { scope, locks: self.locks.clone(), shared_state: Arc::default() }
    }

    /// Returns the server path of this view's `/`: the chroot followed by all namespaces.
    #[doc(alias = "getNamespace")]
    pub fn root(&self) -> &ZkPath {
        &self.scope.root
    }

    /// Returns the current connection state.
    pub fn state(&self) -> ConnectionState {
        self.scope.session.state_publisher().get()
    }

    /// Returns the id of the current session, as in `Stat::ephemeral_owner`. Returns `None` between sessions and after
    /// a close.
    pub fn session_id(&self) -> Option<i64> {
        self.scope.session.session_id()
    }

    /// Returns the most recently negotiated session timeout.
    pub fn session_timeout(&self) -> Duration {
        self.scope.session.session_timeout()
    }

    /// Returns the runtime of the session's tasks. A recipe can spawn its cleanup there, including from `Drop`.
    pub fn runtime(&self) -> &Handle {
        self.scope.session.runtime()
    }

    /// Runs `work` on the session's runtime. It therefore makes progress while the returned future is kept but not
    /// polled, as in a `select!` or a buffered stream, and cannot stall while it holds a lock. Dropping the future
    /// cancels `work`.
    ///
    /// # Errors
    /// [`Error::Panicked`](crate::Error::Panicked) if `work` panics, and [`Error::Closed`](crate::Error::Closed) if the
    /// runtime has shut down.
    pub async fn drive<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) -> Result<T> {
        drive(self.runtime(), work).await
    }

    /// Returns the `T` shared by this handle's recipe objects for `path`, which lives as long as any of them keeps it.
    /// If there is none, stores and returns `initial_value`. A view with its own retry policy has its own values.
    pub fn shared_state<T: Send + Sync + 'static>(&self, path: &ZkPath, initial_value: T) -> Arc<T> {
        self.shared_state.get_or_insert(self.root(), path, &Arc::new(initial_value))
    }

    /// Returns a stream of the current state and then each change, ending with `Closed`. A consumer that lags by 64
    /// states misses the oldest.
    pub fn states(&self) -> BoxStream<'static, ConnectionState> {
        self.scope.session.state_publisher().stream()
    }

    /// Calls `callback` with the items of [`states`](Self::states), one at a time, in a task of its own.
    ///
    /// # Panics
    /// Outside a tokio runtime.
    #[doc(alias = "getConnectionStateListenable", alias = "ConnectionStateListener")]
    pub fn listen<CallbackFuture: Future<Output = ()> + Send>(
        &self,
        callback: impl FnMut(ConnectionState) -> CallbackFuture + Send + 'static,
    ) -> Subscription {
        self.add_listener(Callback(callback))
    }

    /// Like [`listen`](Self::listen), but takes a [`Listener`], which can have its own state.
    pub fn add_listener(&self, listener: impl Listener<ConnectionState>) -> Subscription {
        spawn_listener(self.states(), listener)
    }

    /// Runs `work` with the raw client, chrooted to this view's root, for operations that this crate does not provide.
    /// No request is retried, and neither requests nor ephemeral nodes are limited.
    ///
    /// The client is bound to one connection, so do not keep it or its watchers after `work`: its requests would fail,
    /// and its watchers would panic. Before ZooKeeper 3.9, a persistent watch breaks this handle's watches on its path.
    ///
    /// # Errors
    /// [`Error::ConnectionLoss`](crate::Error::ConnectionLoss) if the retry policy is exhausted without a connection,
    /// and [`Error::OutcomeUnknown`](crate::Error::OutcomeUnknown) if the connection closes before `work` completes.
    #[doc(alias = "getZookeeperClient", alias = "getZooKeeper")]
    pub async fn with_client<T>(&self, work: impl AsyncFnOnce(&Client) -> T) -> Result<T> {
        let root = self.scope.resolve(ZkPath::root());
        let connection = root.call().connection().await?;
        self.scope.session.record_raw_client_use();
        let outcome = connection.with_client(&root.absolute, work).await;
        outcome.ok_or(RequestError::CONNECTION_LOSS.into_outcome_unknown(&root.path))?
    }

    /// Closes the session, for all clones and views.
    ///
    /// Guards are lost and pending calls fail immediately. Returns when the server has deleted the session's ephemeral
    /// nodes. May be called from any runtime.
    ///
    /// # Errors
    /// [`Error::NotClosed`](crate::Error::NotClosed) if no server confirms the close within a third of the session
    /// timeout (1 to 5 seconds).
    pub async fn close(&self) -> Result<()> {
        self.scope.session.close().await
    }
}

/// Operations. Each takes the path first, then options, then `.await`.
impl Framework {
    /// Creates a node. It is persistent and empty unless options say otherwise.
    pub fn create(&self, path: impl AsRef<str>) -> Create {
        Create::new(self.scope.clone(), path)
    }

    /// Deletes a node.
    pub fn delete(&self, path: impl AsRef<str>) -> Delete {
        Delete::new(self.scope.target(path))
    }

    /// Reads a node's data and stat.
    #[doc(alias = "getData")]
    pub fn get(&self, path: impl AsRef<str>) -> Get {
        Get::new(self.scope.target(path))
    }

    /// Replaces a node's data.
    #[doc(alias = "setData")]
    pub fn set(&self, path: impl AsRef<str>, data: impl AsRef<[u8]>) -> Set {
        Set::new(self.scope.target(path), data.as_ref())
    }

    /// Reads a node's stat, if it exists.
    #[doc(alias = "checkExists")]
    pub fn exists(&self, path: impl AsRef<str>) -> Exists {
        Exists(self.scope.target(path))
    }

    /// Lists the names of a node's children.
    #[doc(alias = "getChildren")]
    pub fn children(&self, path: impl AsRef<str>) -> Children {
        Children(self.scope.target(path))
    }

    /// Reads the nodes at `paths` in batches, which is several times faster than one [`get`](Self::get) each. Returns
    /// one result per path, in order, such as [`NoNode`](crate::Error::NoNode). The results are no atomic snapshot, and
    /// set no watches.
    ///
    /// # Errors
    /// If a path is invalid, or ZooKeeper is unreachable.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let server = zk_recipes_testkit::Cluster::single().await?;
    /// # let zk = zk_recipes::Framework::builder(server.connect_string()).connect().await?;
    /// zk.create("/a").data("1").await?;
    /// let nodes = zk.get_many(["/a", "/missing"]).await?;
    /// assert!(nodes[0].is_ok() && nodes[1].is_err());
    /// # Ok(()) }
    /// ```
    pub async fn get_many(&self, paths: impl IntoIterator<Item: AsRef<str>>) -> Result<Vec<Result<NodeData>>> {
        ops::get_many(self.resolve_paths(paths)?).await
    }

    /// Like [`get_many`](Self::get_many), but lists the [`children`](Self::children) of each of `paths`.
    pub async fn children_many(&self, paths: impl IntoIterator<Item: AsRef<str>>) -> Result<Vec<Result<Vec<String>>>> {
        ops::list_many(self.resolve_paths(paths)?).await
    }

    fn resolve_paths(&self, paths: impl IntoIterator<Item: AsRef<str>>) -> Result<Vec<ResolvedPath>> {
        paths.into_iter().map(|path| self.scope.target(path)).collect()
    }

    /// Reads a node's ACL.
    #[doc(alias = "getACL")]
    pub fn get_acl(&self, path: impl AsRef<str>) -> GetAcl {
        GetAcl(self.scope.target(path))
    }

    /// Replaces a node's ACL.
    #[doc(alias = "setACL")]
    pub fn set_acl(&self, path: impl AsRef<str>, acl: impl IntoIterator<Item = Acl>) -> SetAcl {
        SetAcl::new(self.scope.target(path), acl.into_iter().collect())
    }

    /// Waits until the connected server has caught up with the leader, so that later reads show all writes that were
    /// committed before this call. A leader that has just lost its leadership may not have all of those writes yet.
    pub async fn sync(&self, path: impl AsRef<str>) -> Result<()> {
        let target = self.scope.target(path)?;
        let mut call = target.call();
        call.execute(RequestKind::Repeatable, |connection| connection.requests.sync(target.absolute.as_str())).await
    }

    /// Restarts the [sequence numbers](crate::next_sequence_number) of a node's children at 0, by replacing the node
    /// atomically with a persistent one that has the same data and ACL.
    ///
    /// # Errors
    /// [`Error::NotEmpty`](crate::Error::NotEmpty) if the node has children. [`Error::NoAuth`](crate::Error::NoAuth)
    /// without CREATE and DELETE on its parent, or if it has a digest ACL and the handle lacks ADMIN: the server then
    /// masks the password hashes.
    pub async fn reset_sequence(&self, path: impl AsRef<str>) -> Result<()> {
        reset_sequence(self.scope.target(path)?).await
    }

    /// Starts a transaction: add steps, then await it.
    #[doc(alias = "inTransaction", alias = "multi", alias = "forOperations")]
    pub fn transaction(&self) -> Transaction<'static> {
        Transaction::new(self.scope.clone())
    }
}

/// Lock inspection and caches.
impl Framework {
    /// Returns the holders and waiters of the lock or election at `path`, from any library: the claims in queue order,
    /// then the parked contenders in arrival order.
    ///
    /// # Errors
    /// [`Error::IncompatibleContender`](crate::Error::IncompatibleContender) if `path` is in use by a semaphore, or by
    /// a lock whose queue order is unknown.
    pub async fn participants(&self, path: impl AsRef<str>) -> Result<Vec<Participant>> {
        participants(&self.scope.target(path)?).await
    }

    /// Requests that `participant` release the lock or election at `path`, by setting its node's data as Curator's
    /// `Revoker` does. The request is advisory: see [`Guard::revoked`](crate::Guard::revoked). Succeeds if
    /// `participant` has already left. Does nothing to a candidate of Curator's `LeaderLatch`, which ignores requests
    /// and would have its id overwritten.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`](crate::Error::InvalidArgument) if such a candidate is next after `participant`. The
    /// request would consume its watch, and it would never lead.
    #[doc(alias = "attemptRevoke", alias = "Revoker")]
    pub async fn revoke(&self, path: impl AsRef<str>, participant: &Participant) -> Result<()> {
        let node_path = ZkPath::new(path)?.join(&participant.node)?;
        revoke(self.scope.target(node_path)?, participant).await
    }

    /// Caches and watches the node at `path`, which need not exist. Returns after the initial load.
    pub async fn node_cache(&self, path: impl AsRef<str>) -> Result<NodeCache> {
        start_node_cache(self.scope.target(path)?).await
    }

    /// Caches and watches the nodes at `paths`, which need not exist, so that each value is one state of the server.
    /// Returns after the initial load.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`](crate::Error::InvalidArgument) if `paths` is empty, or beyond the
    /// [limits](MultiNodeCache#limits).
    pub async fn multi_node_cache(&self, paths: impl IntoIterator<Item: AsRef<str>>) -> Result<MultiNodeCache> {
        start_multi_node_cache(self.resolve_paths(paths)?).await
    }

    /// Returns a builder for a stream of every change to the node at `path`, which need not exist.
    pub fn persistent_watch(&self, path: impl AsRef<str>) -> PersistentWatchBuilder {
        PersistentWatchBuilder::new(self.scope.target(path))
    }

    /// Returns a builder for a cache of the subtree at `path`, which need not exist. Awaiting it returns after the
    /// initial load.
    pub fn tree_cache(&self, path: impl AsRef<str>) -> TreeCacheBuilder {
        TreeCacheBuilder::new(self.scope.target(path))
    }
}

impl fmt::Debug for Framework {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Framework").field("root", self.root()).field("state", &self.state()).finish()
    }
}
