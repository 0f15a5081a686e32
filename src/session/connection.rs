//! One connection of one session.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use super::check_rate::CheckRateLimiter;
use super::config::Config;
use super::connect::Established;
use super::extensions::Extensions;
use super::lease::{ConnectionId, Lease};
use super::watch_checks::WatchChecks;
use crate::client::{
    Capabilities, Client, ClientLender, ConnectionContext, ConnectionDriver, Ephemerals, Liveness, Priority,
    RawConnection, Requests, SendQueue, SessionInfo,
};
use crate::error::Result;
use crate::path::ZkPath;

/// The state that all sessions of a handle share.
#[derive(Clone, Default)]
pub(super) struct HandleContext {
    pub capabilities: Arc<Capabilities>,
    pub check_limiter: CheckRateLimiter,
    pub extensions: Arc<Extensions>,
    /// Incremented whenever the next read of the main session must follow an empty write.
    pub read_barrier: Arc<AtomicU64>,
}

/// The state of one session, which outlives its connections.
#[derive(Clone)]
pub(super) struct SessionRecord {
    pub credentials: SessionInfo,
    /// The session timeout that the server granted.
    pub timeout: Duration,
    pub lease: Arc<Lease>,
    pub ephemerals: Arc<Ephemerals>,
}

impl SessionRecord {
    pub fn new(raw: &RawConnection, config: &Config) -> Self {
        Self {
            credentials: raw.session().clone(),
            timeout: raw.session_timeout(),
            lease: Arc::default(),
            ephemerals: Arc::new(Ephemerals::new(config.packet_limit, config.is_library_node)),
        }
    }

    pub fn id(&self) -> i64 {
        self.credentials.id().0
    }
}

pub(crate) struct Connection {
    pub requests: Requests,
    /// Lock requests do not wait behind `requests`. Background checks use this priority too.
    pub lock_requests: Requests,
    pub(super) heartbeats: Requests,
    pub id: ConnectionId,
    pub session_id: i64,
    pub session_timeout: Duration,
    pub(super) context: Arc<ConnectionContext>,
    pub(super) liveness: Arc<Liveness>,
    pub check_limiter: CheckRateLimiter,
    pub(super) watch_checks: WatchChecks,
    pub(super) lease: Arc<Lease>,
    lender: ClientLender,
}

impl Connection {
    /// Returns the connection and its driver. No request is sent unless the driver runs.
    pub(super) fn new(
        established: Established,
        session: &SessionRecord,
        config: &Config,
        handle: &HandleContext,
        is_main: bool,
    ) -> (Arc<Self>, ConnectionDriver) {
        let id = session.lease.record_handshake(established.raw.handshake_sent, session.timeout);
        session.lease.record_write(established.write_sent);
        session.lease.record_heartbeat(established.write_sent);

        let context = ConnectionContext::new(
            session.lease.clone(),
            session.ephemerals.clone(),
            config.packet_limit,
            config.empty_writer.clone(),
        );
        let send_queue = Arc::new(SendQueue::new(context));
        let driver = ConnectionDriver::new(established.raw, send_queue.clone(), handle.capabilities.clone());
        let requests = Requests::new(&send_queue, Priority::Calls);
        let connection = Self {
            requests: if is_main { requests.with_read_barrier(handle.read_barrier.clone()) } else { requests },
            lock_requests: Requests::new(&send_queue, Priority::Locks),
            heartbeats: Requests::new(&send_queue, Priority::Heartbeats),
            id,
            session_id: session.id(),
            session_timeout: session.timeout,
            context: send_queue.context.clone(),
            liveness: driver.liveness().clone(),
            check_limiter: handle.check_limiter.clone(),
            watch_checks: WatchChecks::default(),
            lease: session.lease.clone(),
            lender: driver.create_lender(),
        };
        (Arc::new(connection), driver)
    }

    pub fn is_live(&self) -> bool {
        self.liveness.is_live()
    }

    /// Returns the greatest zxid seen on this connection. Any write that is sent later gets a greater one.
    pub(super) fn last_zxid(&self) -> i64 {
        self.context.last_zxid.load(Ordering::Relaxed)
    }

    /// Reports that another client has deleted an ephemeral node of this session.
    pub fn report_ephemeral_deleted(&self) {
        self.context.ephemerals.request_reconcile();
    }

    /// Runs `work` with the raw client at `chroot`. Returns `None` once the connection has ended.
    pub async fn with_client<T>(&self, chroot: &ZkPath, work: impl AsyncFnOnce(&Client) -> T) -> Option<Result<T>> {
        self.requests.wait_for_read_barrier().await;
        self.lender.lend(chroot, work).await
    }
}
