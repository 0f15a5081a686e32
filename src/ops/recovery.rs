//! Determining the outcome of a write whose response was lost, from zxids and versions and never from timestamps.

use std::iter;

use crate::client::{NoNode, Server, Stat};
use crate::error::Result;
use crate::path::ZkPath;
use crate::session::CallError::{Failed, Fatal};
use crate::session::{Call, RequestKind, UnconfirmedWrite};

/// Returns the data and stat of `path`, or `None` if it is absent. An unreadable node fails with `OutcomeUnknown`.
pub(super) async fn read_node(call: &mut Call<'_>, path: &ZkPath) -> Result<Option<(Vec<u8>, Stat)>> {
    match call.request(RequestKind::Repeatable, |connection| connection.requests.get_data(path.as_str())).await {
        Ok(node) => Ok(Some(node)),
        Err(Failed(Server(NoNode))) => Ok(None),
        Err(Failed(_)) => Err(call.build_outcome_unknown()),
        Err(Fatal(error)) => Err(error),
    }
}

pub(super) async fn read_stat(call: &mut Call<'_>, path: &ZkPath) -> Result<Option<Stat>> {
    call.execute(RequestKind::Repeatable, |connection| connection.requests.check_stat(path.as_str())).await
}

/// Returns true if provably no node at `path` has been deleted since `unconfirmed` was sent.
///
/// In that case, if `current_stat` does not reflect the write, the write was never applied. `current_stat` must have
/// been read before this call.
pub(super) async fn prove_not_deleted(
    call: &mut Call<'_>,
    unconfirmed: &UnconfirmedWrite,
    path: &ZkPath,
    current_stat: Option<&Stat>,
) -> Result<bool> {
    if current_stat.is_some_and(|node| node.czxid <= unconfirmed.sent_after) {
        return Ok(true);
    }
    for ancestor in iter::successors(path.parent(), ZkPath::parent) {
        match read_stat(call, &ancestor).await? {
            Some(stat) if stat.pzxid <= unconfirmed.sent_after => return Ok(true),
            Some(stat) if has_deleted_child(&ancestor, &stat) => return Ok(false),
            Some(stat) if stat.czxid <= unconfirmed.sent_after => return Ok(true),
            // The result depends on whether an earlier node existed at this ancestor's path, so check its parent.
            _ => {}
        }
    }
    Ok(false)
}

/// Returns true if a child of the node at `path` has ever been deleted.
///
/// `cversion` counts creates and deletes, and `num_children` is their difference. The root initially has one child
/// and a `cversion` of -1.
fn has_deleted_child(path: &ZkPath, stat: &Stat) -> bool {
    let offset = if path.is_root() { 2 } else { 0 };
    stat.cversion != stat.num_children - offset
}
