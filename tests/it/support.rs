//! Shared fixtures and helpers.

use std::time::Duration;

use futures::future::join_all;
use tokio::task::JoinHandle;
use zk_recipes::{
    ConnectionState, Error, Fairness, Framework, FrameworkBuilder, Guard, Mode, Result, RetryNTimes, RwLock,
};
pub use zk_recipes_testkit::{Cluster, Direction, Fault, Op, Proxy, Request, eventually, soon};

/// For tests that wait for a session to expire.
pub const SHORT_SESSION_TIMEOUT: Duration = Duration::from_secs(3);

pub fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// A cluster, and a client that connects to it without a proxy.
pub struct TestContext {
    pub cluster: Cluster,
    pub zk: Framework,
}

impl TestContext {
    pub async fn new() -> Self {
        Self::with_cluster(Cluster::single().await.unwrap()).await
    }

    pub async fn with_cluster(cluster: Cluster) -> Self {
        Self { zk: Framework::builder(cluster.connect_string()).connect().await.unwrap(), cluster }
    }

    pub fn builder(&self) -> FrameworkBuilder {
        Framework::builder(self.cluster.connect_string())
    }

    pub async fn connect(&self) -> Framework {
        self.builder().connect().await.unwrap()
    }

    pub async fn connect_via_proxy(&self) -> (Framework, Proxy) {
        self.connect_via_proxy_with(|builder| builder).await
    }

    pub async fn connect_with_short_session(&self) -> (Framework, Proxy) {
        self.connect_via_proxy_with(|builder| builder.session_timeout(SHORT_SESSION_TIMEOUT)).await
    }

    pub async fn connect_via_proxy_with(
        &self,
        configure: impl FnOnce(FrameworkBuilder) -> FrameworkBuilder,
    ) -> (Framework, Proxy) {
        let proxy = self.cluster.proxy().unwrap();
        (configure(Framework::builder(proxy.connect_string())).connect().await.unwrap(), proxy)
    }

    /// Returns the names of the children of `path`, or an empty list if `path` does not exist.
    pub async fn get_children(&self, path: &str) -> Vec<String> {
        match self.zk.children(path).await {
            Err(Error::NoNode { .. }) => Vec::new(),
            names => names.unwrap(),
        }
    }

    #[track_caller]
    pub fn wait_for_child_count(&self, path: &str, count: usize) -> impl Future<Output = ()> {
        eventually(async move || self.get_children(path).await.len() == count)
    }

    #[track_caller]
    pub fn wait_for_watch_count(&self, count: u64) -> impl Future<Output = ()> {
        eventually(async move || self.cluster.watch_count().await.unwrap() == count)
    }

    /// Returns the node path of the contender at `index` in the queue of the lock at `path`.
    pub async fn get_contender_path(&self, path: &str, index: usize) -> String {
        format!("{path}/{}", self.zk.participants(path).await.unwrap()[index].node)
    }

    /// Starts an acquire, and returns once its node exists under `path`.
    pub async fn enqueue(&self, path: &str, lock: &RwLock, mode: Mode) -> Waiter {
        let initial_count = self.get_children(path).await.len();
        let waiter = Waiter::start(lock, mode);
        self.wait_for_child_count(path, initial_count + 1).await;
        waiter
    }
}

/// Runs `test` concurrently for all fairness policies, each with its own path.
pub async fn for_each_policy(test: impl AsyncFn(Fairness, &str)) {
    join_all(Fairness::ALL.iter().map(async |policy| test(*policy, &format!("/{policy}")).await)).await;
}

pub async fn acquire(lock: &RwLock, mode: Mode) -> Result<Guard> {
    if mode == Mode::Read { lock.read().await } else { lock.write().await }
}

pub async fn try_acquire(lock: &RwLock, mode: Mode) -> Result<Option<Guard>> {
    if mode == Mode::Read { lock.try_read().await } else { lock.try_write().await }
}

/// An acquire that runs in its own task. Dropping it cancels the acquire.
pub struct Waiter(pub JoinHandle<Result<Guard>>);

impl Waiter {
    pub fn start(lock: &RwLock, mode: Mode) -> Self {
        let lock = lock.clone();
        Self(tokio::spawn(async move { acquire(&lock, mode).await }))
    }

    pub fn is_waiting(&self) -> bool {
        !self.0.is_finished()
    }

    #[track_caller]
    pub fn wait_for_result(mut self) -> impl Future<Output = Result<Guard>> {
        soon(async move { (&mut self.0).await.unwrap() })
    }

    #[track_caller]
    pub fn wait_for_grant(self) -> impl Future<Output = Guard> {
        let result = self.wait_for_result();
        async { result.await.unwrap() }
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        self.0.abort();
    }
}

#[track_caller]
pub fn wait_for_state(zk: &Framework, state: ConnectionState) -> impl Future<Output = ()> {
    eventually(async move || zk.state() == state)
}

/// Cuts `proxy`, and waits until `zk` has detected the connection loss.
pub async fn disconnect(zk: &Framework, proxy: &Proxy) {
    proxy.cut();
    eventually(async || !zk.state().is_connected()).await;
}

/// Waits for an attempt to resume the session after a cut. The count rises by 2, because the client's task opens one
/// connection of its own before it is dropped.
pub async fn wait_for_reconnect_attempt(proxy: &Proxy, connections_before: u64) {
    eventually(async || proxy.connection_count() >= connections_before + 2).await;
}

/// Takes the requests that `proxy` has recorded, excluding lease heartbeats.
pub fn take_requests(proxy: &Proxy) -> Vec<Request> {
    proxy.take_requests().into_iter().filter(|request| !is_heartbeat(request)).collect()
}

pub fn is_heartbeat(request: &Request) -> bool {
    request.op == Op::Multi && ["/", "/zookeeper", "/zookeeper/config"].contains(&request.path.as_str())
}

pub fn match_op(op: Op) -> impl Fn(&Request) -> bool + Send + 'static {
    move |request| request.op == op && !is_heartbeat(request)
}

/// Waits for `count` heartbeats, which measure time in which the client could send other requests. Returns those other
/// requests.
pub async fn wait_for_heartbeats(proxy: &Proxy, count: usize) -> Vec<Request> {
    let mut requests = Vec::new();
    eventually(async || {
        requests.extend(proxy.take_requests());
        requests.iter().filter(|request| is_heartbeat(request)).count() >= count
    })
    .await;
    requests.into_iter().filter(|request| !is_heartbeat(request)).collect()
}

/// Returns the cause of the failure of a single connection attempt.
pub async fn get_connect_failure(builder: FrameworkBuilder) -> String {
    match soon(builder.retry_policy(RetryNTimes::new(0, millis(1))).connect()).await {
        Err(Error::Connect { source, .. }) => source.to_string(),
        other => panic!("{other:?}"),
    }
}

pub fn count_live_tasks() -> usize {
    tokio::runtime::Handle::current().metrics().num_alive_tasks()
}

macro_rules! assert_matches {
    ($value:expr, $($pattern:tt)+) => {
        match $value {
            $($pattern)+ => {}
            other => panic!("{other:?} does not match {}", stringify!($($pattern)+)),
        }
    };
}
pub(crate) use assert_matches;
