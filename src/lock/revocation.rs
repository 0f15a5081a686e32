//! Revocation: requests a release by setting the data of the holder's node, as Curator's `Revoker` does.

use std::sync::Arc;
use std::time::Duration;

use zk_recipes_engine::{Layout, Scheme};

use super::acquire_state::SharedAcquireState;
use super::participant::{Participant, participants};
use crate::client::{NoNode, RequestResult, Requests, Server};
use crate::error::{Error, Result};
use crate::session::CallError::Failed;
use crate::session::{Connection, NodeReading, RegisteredWatch, RequestKind, ResolvedPath};
use crate::time::with_timeout;

pub(crate) const REVOCATION_REQUEST: &[u8] = b"__REVOKE__";
/// How long an observer waits for a revoked candidate to restore its id.
const RESTORE_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) async fn revoke(node: ResolvedPath, participant: &Participant) -> Result<()> {
    // Curator's `LeaderLatch` ignores the request, and would lose its id.
    if participant.scheme == Some(Scheme::CuratorLatch) && participant.policy.is_none() {
        return Ok(());
    }
    if participant.scheme == Some(Scheme::CuratorLatch) {
        check_next_candidate(&node).await?;
    }
    let mut call = node.call();
    let path = node.absolute.as_str();
    let result = call
        .request(RequestKind::Idempotent, |connection| {
            connection.requests.set_data(path, REVOCATION_REQUEST.into(), None)
        })
        .await;
    match result {
        Ok(_) | Err(Failed(Server(NoNode))) => Ok(()),
        Err(error) => Err(call.convert_error(error)),
    }
}

/// Fails if a candidate of Curator's `LeaderLatch` is next after `node`. A write to `node` would consume that
/// candidate's watch, which it does not set again, so it would never lead.
async fn check_next_candidate(node: &ResolvedPath) -> Result<()> {
    let candidates = participants(&node.parent()).await?;
    let next = candidates.iter().skip_while(|candidate| candidate.node != node.path.name()).nth(1);
    match next.filter(|candidate| candidate.policy.is_none()) {
        Some(next) => Err(Error::invalid(format!(
            "cannot revoke {}: the next candidate, {}, is a Curator LeaderLatch, which would then never lead",
            node.path, next.node
        ))),
        None => Ok(()),
    }
}

/// Writes `id` back to our candidate's node at `path`, if `data` shows that a request has replaced it.
pub(super) async fn restore_candidate_id(
    requests: &Requests,
    path: &str,
    data: &[u8],
    version: i32,
    id: Arc<[u8]>,
) -> RequestResult<()> {
    if data != REVOCATION_REQUEST || *id == *REVOCATION_REQUEST {
        return Ok(());
    }
    match requests.set_data(path, id, Some(version)).await {
        Err(error) if !error.is_rejection() => Err(error),
        _ => Ok(()),
    }
}

/// Reads and watches a candidate's node. If a request has replaced the id, waits for the candidate to restore it. The
/// data is empty if it does not.
pub(crate) async fn watch_candidate(
    connection: Arc<Connection>,
    path: &str,
) -> RequestResult<(NodeReading, RegisteredWatch)> {
    let (reading, watch) = connection.clone().watch_node(path).await?;
    if !matches!(&reading, NodeReading::Present(data, _) if data == REVOCATION_REQUEST) {
        return Ok((reading, watch));
    }
    with_timeout(RESTORE_TIMEOUT, watch.wait_until_triggered()).await;
    Ok(match connection.watch_node(path).await? {
        (NodeReading::Present(data, stat), watch) if data == REVOCATION_REQUEST => {
            (NodeReading::Present(Vec::new(), stat), watch)
        }
        restored => restored,
    })
}

/// Resolves when `node` receives a revocation request or is deleted, or when the handle is closed.
pub(super) async fn wait_until_revoked(node: ResolvedPath, layout: Layout, shared_state: Arc<SharedAcquireState>) {
    let mut call = node.background_call();
    let path = node.absolute.as_str();
    while let Ok((reading, watch)) =
        call.execute(RequestKind::Repeatable, |connection| connection.watch_node(path)).await
    {
        match reading {
            NodeReading::Present(data, _) if data == REVOCATION_REQUEST => return,
            // A downgrade is one write, which restores the holder data. Any other write was the request.
            NodeReading::Present(_, stat) if stat.version > 1 && shared_state.state.lock().is_downgrade_requested() => {
                return;
            }
            // Two writes: the request, and the write that restored the id.
            NodeReading::Present(_, stat) if stat.version > 1 && layout == Layout::Latch => return,
            NodeReading::Absent => return,
            _ => {
                watch.wait_until_triggered().await;
            }
        }
    }
}
