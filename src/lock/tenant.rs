//! Serves tenants round-robin. Each tenant has a [`Gate`], and only its holders queue for the lock.

use std::sync::Arc;

use zk_recipes_engine::Layout;
use zk_recipes_policies::Mode;

use super::acquire::LockQueue;
use super::gate::Gate;
use crate::client::CreateMode;
use crate::error::{Error, Result};
use crate::path::escape_key;
use crate::session::{CallError, Connection, RequestKind, ResolvedPath};

/// The child of a lock path under which each tenant has its gate. It contains no marker, so Curator sorts it last.
const TENANTS: &str = "tenants";

/// Calls `acquire` while holding the gate of `queue`'s tenant, or at once if it has none. Calls it again if the gate is
/// lost or outranked, or if `is_lost` returns true for the result.
pub(super) async fn acquire_as_tenant<T, F: Future<Output = Result<T>>>(
    queue: &LockQueue,
    mode: Mode,
    acquire: impl Fn() -> F,
    is_lost: fn(&T) -> bool,
) -> Result<T> {
    let Some(tenant) = &queue.tenant else { return acquire().await };
    // Boxed, to keep the future small without a tenant.
    Box::pin(async {
        let gate_path = queue.lock_path.child(TENANTS).child(&escape_key(tenant));
        let mut gate = Gate::new(queue.create_gate_queue(gate_path.clone()), mode);
        if queue.config.layout == Layout::Kazoo {
            create_persistent_lock_path(&queue.lock_path).await?;
        }
        loop {
            let gate_claim = gate.acquire_claim().await?;
            match gate.run_while_holding(gate_claim, acquire()).await {
                Ok(Some(acquired)) if !is_lost(&acquired) => return Ok(acquired),
                Ok(_) => {}
                // The lock path can be recreated only while it has no children, which includes the gates.
                Err(Error::SequenceExhausted { .. }) => {
                    gate.release().await?;
                    delete_if_empty(&gate_path).await?;
                    delete_if_empty(&gate_path.parent()).await?;
                    return acquire().await;
                }
                Err(error) => return Err(error),
            }
        }
    })
    .await
}

async fn delete_if_empty(node: &ResolvedPath) -> Result<()> {
    let delete = |connection: Arc<Connection>| connection.lock_requests.delete(node.absolute.as_str(), None);
    ignore_rejection(node.call().request(RequestKind::Repeatable, delete).await)
}

/// kazoo fails if the server deletes its lock path, which the gate would otherwise create as a container.
async fn create_persistent_lock_path(lock_path: &ResolvedPath) -> Result<()> {
    let create = |connection: Arc<Connection>| {
        lock_path.scope.create_with_ancestors(&connection.lock_requests, &lock_path.absolute, CreateMode::Persistent)
    };
    // A rejection may only mean that the path exists. Otherwise the gate reports it.
    ignore_rejection(lock_path.call().request(RequestKind::Repeatable, create).await)
}

fn ignore_rejection(outcome: Result<(), CallError>) -> Result<()> {
    match outcome {
        Err(CallError::Fatal(error)) => Err(error),
        Ok(()) | Err(CallError::Failed(_)) => Ok(()),
    }
}
