//! The background tasks of a live connection. Each runs until one of its requests gets no response.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;

use super::connect::{CONFIG_NODE, Ensemble};
use super::connection::Connection;
use super::state::Shared;
use crate::client::{Capabilities, OptionalOperation, RequestError, RequestResult, Server, Unimplemented};
use crate::telemetry;
use crate::time::{BootInstant, sleep};

const THROTTLED_DELAY: Duration = Duration::from_millis(10);
const MIN_RECONCILE_INTERVAL: Duration = Duration::from_millis(250);

/// Sends heartbeats. The lease requires an uninterrupted sequence of them, so they continue while it is not required.
/// They are then syncs, which reach the leader as a write does, but add no entry to its log.
///
/// `must_write` is for a session that an abandoned handshake may move back to its old server. Only a write detects
/// that, and the reconnect that follows removes any node that an old write has created meanwhile.
pub(super) async fn send_heartbeats(
    shared: &Shared,
    connection: &Connection,
    must_write: bool,
) -> RequestResult<Infallible> {
    let lease = &connection.lease;
    let requests = &connection.heartbeats;
    loop {
        sleep(lease.get_next_heartbeat().remaining()).await;
        let sent = BootInstant::now();
        let needs_write = must_write || shared.lease_demand.is_required();
        let outcome = if needs_write { requests.empty_write().await } else { requests.sync(CONFIG_NODE).await };
        match outcome {
            Ok(()) => lease.record_heartbeat(sent),
            Err(RequestError::NotSent) => sleep(THROTTLED_DELAY).await,
            Err(error) => return Err(error),
        }
    }
}

/// Updates the lease metric, and never returns. Without a holder or a waiter, the lease is not renewed or reported.
pub(super) async fn report_lease(shared: &Shared, handle_name: &str) {
    loop {
        let lease = shared.subscribe().borrow().lease.clone();
        let remaining = lease.and_then(|lease| lease.get_expiry_time()).map_or(Duration::ZERO, BootInstant::remaining);
        telemetry::LEASE_LEFT.set(handle_name, shared.lease_demand.is_required().then_some(remaining));
        sleep((shared.session_timeout() / 30).max(THROTTLED_DELAY)).await;
    }
}

/// Deletes the ephemeral nodes that this session had deleted, and that a restore from a backup has recreated.
pub(super) async fn delete_orphans(connection: &Connection, capabilities: &Capabilities) -> RequestResult<()> {
    if !connection.context.ephemerals.is_used() {
        return Ok(());
    }
    if capabilities.get_retry_delay(OptionalOperation::GetEphemerals).is_some() {
        connection.context.ephemerals.request_reconcile();
        return Ok(());
    }
    let requests = &connection.lock_requests;
    let reconciled = requests.reconcile_ephemerals().await;
    if reconciled == Err(Server(Unimplemented)) {
        capabilities.mark_unimplemented(OptionalOperation::GetEphemerals);
    }
    let orphans = ignore_rejection(reconciled)?.unwrap_or_default();
    let outcomes = join_all(orphans.iter().map(|path| requests.delete(path, None))).await;
    for (path, outcome) in orphans.iter().zip(outcomes) {
        let is_deleted = ignore_rejection(outcome)?.is_some();
        tracing::warn!(path, is_deleted, "a deleted ephemeral node of this session exists again, as after a restore");
    }
    Ok(())
}

pub(super) async fn reconcile_when_due(
    connection: &Connection,
    capabilities: &Capabilities,
) -> RequestResult<Infallible> {
    loop {
        connection.context.ephemerals.wait_until_reconcile_due().await;
        sleep(capabilities.get_retry_delay(OptionalOperation::GetEphemerals).unwrap_or_default()).await;
        match delete_orphans(connection, capabilities).await {
            Err(error) if error != RequestError::NotSent => return Err(error),
            _ => sleep(MIN_RECONCILE_INTERVAL).await,
        }
    }
}

/// Calls `on_change` with each ensemble configuration, until a read of the configuration node fails.
pub(super) async fn follow_ensemble(connection: &Arc<Connection>, mut on_change: impl FnMut(Ensemble)) {
    while let Ok((config, _, watch)) = connection.lock_requests.get_and_watch_data(CONFIG_NODE).await {
        on_change(Ensemble::parse(&config));
        connection.register_watch(watch).wait_until_triggered().await;
    }
}

fn ignore_rejection<T>(outcome: RequestResult<T>) -> RequestResult<Option<T>> {
    match outcome {
        Ok(value) => Ok(Some(value)),
        Err(error) if error.is_rejection() => Ok(None),
        Err(error) => Err(error),
    }
}
