//! A ZooKeeper session that reconnects and renews itself, with its retry loop, lease and watches.

mod acls;
mod call;
mod check_rate;
mod closing;
mod config;
mod connect;
mod connection;
mod connection_state;
mod extensions;
mod handover;
mod lease;
mod maintenance;
mod provider;
mod reconnect_backoff;
mod retry_budget;
mod scope;
mod state;
mod supervisor;
mod thread;
mod watch;
mod watch_checks;

use std::any::Any;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::future::{join, join_all};
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tokio_util::task::AbortOnDropHandle;

pub(crate) use self::acls::{AclProvider, NodeAcls};
pub(crate) use self::call::{Call, CallError, RequestKind, UnconfirmedWrite};
pub(crate) use self::check_rate::{CHECK_INTERVAL, LowPriorityPermit, MAX_CHECKS_PER_PERMIT};
pub(crate) use self::config::Config;
pub(crate) use self::connection::Connection;
pub use self::connection_state::ConnectionState;
use self::connection_state::StatePublisher;
use self::handover::TransferableNodes;
pub use self::lease::LossCause;
pub(crate) use self::lease::{ConnectionId, Lease, LeaseRequirement, LeaseStatus, Term};
pub use self::provider::ServerProvider;
pub(crate) use self::scope::{ResolvedPath, Scope};
use self::state::Shared;
pub(crate) use self::state::{SessionName, SessionSnapshot};
pub(crate) use self::thread::SessionThread;
pub(crate) use self::watch::{NodeReading, RegisteredWatch, WakeReason};
use crate::client::{AddWatchMode, OptionalOperation, RequestResult, query_expansion_size};
use crate::error::{Error, Result};
use crate::path::ZkPath;
use crate::task::SharedTask;
use crate::time::with_timeout;

/// A ZooKeeper session that is replaced whenever it is lost, until this value is closed or dropped.
pub(crate) struct Session {
    pub config: Arc<Config>,
    shared: Arc<Shared>,
    pub chroot: ZkPath,
    runtime: Handle,
    supervisor_task: SharedTask,
    watch_session: parking_lot::Mutex<WatchSessionSlot>,
    closes_on_drop: bool,
}

#[derive(Default)]
struct WatchSessionSlot {
    recursive: Weak<Session>,
    non_recursive: Weak<Session>,
    /// Includes the supervisors of earlier watch sessions that are still closing.
    supervisor_tasks: Vec<SharedTask>,
}

impl Session {
    pub async fn connect(config: Arc<Config>) -> Result<Arc<Self>> {
        let runtime = Handle::try_current().map_err(|_| Error::invalid("connecting requires a tokio runtime"))?;
        let (shared, supervisor_task, chroot) = supervisor::start(config.clone(), &runtime).await?;
        let watch_session = Default::default();
        Ok(Arc::new(Self { config, shared, chroot, runtime, supervisor_task, watch_session, closes_on_drop: true }))
    }

    /// Returns a `Session` with the same settings as `self`.
    fn with_shared(&self, shared: Arc<Shared>, supervisor_task: SharedTask, closes_on_drop: bool) -> Self {
        Self {
            config: self.config.clone(),
            shared,
            chroot: self.chroot.clone(),
            runtime: self.runtime.clone(),
            supervisor_task,
            watch_session: Default::default(),
            closes_on_drop,
        }
    }

    /// Returns a copy that does not keep the session open.
    pub fn detached(&self) -> Self {
        self.with_shared(self.shared.clone(), self.supervisor_task.clone(), false)
    }

    /// Returns the session that is only for persistent watches of `mode`. Before ZooKeeper 3.9 a connection has one
    /// mode of watch per path, so watches of different modes would interfere.
    pub async fn get_watch_session(&self, mode: AddWatchMode) -> Result<Arc<Self>> {
        let watch_session = {
            let mut slot = self.watch_session.lock();
            // Checked under the lock, so that `close` cannot miss a new watch session.
            self.shared.connection()?;
            let WatchSessionSlot { recursive, non_recursive, supervisor_tasks } = &mut *slot;
            let current = if mode == AddWatchMode::PersistentRecursive { recursive } else { non_recursive };
            current.upgrade().unwrap_or_else(|| {
                let (shared, supervisor_task) =
                    supervisor::start_watch_session(self.config.clone(), self.shared.clone(), &self.runtime);
                supervisor_tasks.retain(SharedTask::is_running);
                supervisor_tasks.push(supervisor_task.clone());
                let session = Arc::new(self.with_shared(shared, supervisor_task, true));
                *current = Arc::downgrade(&session);
                session
            })
        };
        // The first connect does not count as a retry. Any longer wait counts against the caller's retry budget.
        let timeout = self.config.connection_timeout(self.shared.session_timeout());
        tokio::select! {
            _ = with_timeout(timeout, watch_session.shared.wait_until_connected()) => {}
            () = self.shared.wait_until_disconnected() => {}
        }
        Ok(watch_session)
    }

    pub async fn close(&self) -> Result<()> {
        self.shared.close(Error::Closed);
        // Watch sessions own no nodes, so they block no other client if their close is not confirmed.
        let watch_supervisors = self.watch_session.lock().supervisor_tasks.clone();
        join(
            self.supervisor_task.wait_until_finished(),
            join_all(watch_supervisors.iter().map(SharedTask::wait_until_finished)),
        )
        .await;
        self.shared.is_confirmed_closed().ok_or(Error::NotClosed)
    }

    /// Returns the maximum size to which the server expands an `auth` ACL entry on `connection`.
    pub async fn query_auth_expansion(&self, connection: Arc<Connection>) -> RequestResult<usize> {
        let size = query_expansion_size(&connection.requests, &self.shared.handle.capabilities).await?;
        Ok(size.unwrap_or_else(|| self.estimate_auth_expansion()))
    }

    /// Returns an upper estimate of [`query_auth_expansion`](Self::query_auth_expansion), without a request.
    pub fn estimate_auth_expansion(&self) -> usize {
        self.config.access.estimate_auth_expansion(self.shared.has_exposed_raw_client.load(Ordering::Relaxed))
    }

    pub fn runtime(&self) -> &Handle {
        &self.runtime
    }

    /// Spawns `task` on the runtime that connected, so that it works from `Drop` and from other threads.
    pub fn spawn<T: Send + 'static>(&self, task: impl Future<Output = T> + Send + 'static) -> JoinHandle<T> {
        self.runtime.spawn(task)
    }

    pub fn spawn_owned(&self, task: impl Future<Output = ()> + Send + 'static) -> AbortOnDropHandle<()> {
        AbortOnDropHandle::new(self.spawn(task))
    }

    /// Keeps the lease renewed until the returned guard is dropped.
    pub fn require_lease(&self) -> LeaseRequirement {
        self.shared.lease_demand.require_lease()
    }
}

/// The state that the supervisor maintains.
impl Session {
    /// Returns the live connection, if there is one. Fails once the handle is closed.
    pub fn connection(&self) -> Result<Option<Arc<Connection>>> {
        self.shared.connection()
    }

    pub fn session_id(&self) -> Option<i64> {
        self.shared.session_id()
    }

    pub fn session_timeout(&self) -> Duration {
        self.shared.session_timeout()
    }

    pub fn state_publisher(&self) -> &StatePublisher {
        &self.shared.states
    }

    pub fn subscribe(&self) -> tokio::sync::watch::Receiver<SessionSnapshot> {
        self.shared.subscribe()
    }

    pub async fn wait_for_connection(&self) -> Result<Arc<Connection>> {
        self.shared.wait_until_connected().await
    }

    /// Returns why the handle was closed.
    pub async fn wait_for_close(&self) -> Error {
        self.shared.wait_until_closed().await
    }

    /// Resolves once `session_id` is not the current session.
    pub async fn wait_for_session_end(&self, session_id: i64) {
        self.shared.wait_for_session_end(session_id).await;
    }

    /// Makes all later reads of the main session at least as new as what the watch sessions have read so far.
    pub fn raise_read_barrier(&self) {
        self.shared.handle.read_barrier.fetch_add(1, Ordering::SeqCst);
    }

    /// Returns true if the servers have been closing connections on `operation`.
    pub fn is_unsupported(&self, operation: OptionalOperation) -> bool {
        self.shared.is_unsupported(operation)
    }

    pub fn transferable_nodes(&self) -> &TransferableNodes {
        &self.shared.transferable_nodes
    }

    /// Records that user code gets the raw client, with which it can add identities.
    pub fn record_raw_client_use(&self) {
        self.shared.has_exposed_raw_client.store(true, Ordering::Relaxed);
    }

    /// Returns the handle's value of type `T`, which a higher layer owns.
    pub fn get_extension<T: Any + Default + Send + Sync>(&self) -> Arc<T> {
        self.shared.handle.extensions.get_or_default()
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if self.closes_on_drop {
            self.shared.close(Error::Closed);
        }
    }
}
