//! The counter from which a parent numbers its sequential children.

use crate::client::{CreateMode, CreateRequest, NoAuth, RequestResult, Requests, Server, Stat, WriteOp};
use crate::error::{Error, Result};
use crate::session::{RequestKind, ResolvedPath};

/// Returns the number that the next sequential child of the node with this `stat` gets.
///
/// This is the count of all children ever created under it. It saturates at `i32::MAX`, and is then not unique.
pub fn next_sequence_number(stat: &Stat) -> u32 {
    // `cversion` counts creates and deletes, and can wrap around. `num_children` is their difference.
    stat.cversion.wrapping_add(stat.num_children).cast_unsigned() / 2
}

/// Replaces the childless node at `path` with a persistent node that has the same data and ACL.
///
/// Fails with `NoAuth` if the server masks the ACL's password hashes, as it does for a client without ADMIN.
pub(crate) async fn recreate_node(requests: &Requests, path: &str) -> RequestResult<()> {
    let ((data, stat), (acl, _)) = futures::try_join!(requests.get_data(path), requests.get_acl(path))?;
    if acl.iter().any(|entry| entry.scheme() == "digest" && entry.id().ends_with(":x")) {
        return Err(Server(NoAuth));
    }
    let replacement = CreateRequest::new(path, data.into(), CreateMode::Persistent, &acl.into());
    let steps = vec![WriteOp::Delete(path.into(), Some(stat.version)), WriteOp::Create(replacement)];
    requests.commit_all(steps).await.map(drop)
}

pub(crate) async fn reset_sequence(target: ResolvedPath) -> Result<()> {
    if target.path.is_root() {
        return Err(Error::invalid("the root cannot be recreated, so its sequence counter cannot be reset"));
    }
    let path = target.absolute.as_str();
    let mut call = target.call();
    call.execute(
        RequestKind::NonIdempotent,
        |connection| async move { recreate_node(&connection.requests, path).await },
    )
    .await
}

/// Returns the error for a sequential create of `node` that failed with `NodeExists`.
pub(super) async fn build_collision_error(node: &ResolvedPath) -> Error {
    let parent = node.parent();
    let mut call = parent.call();
    let stat = call
        .execute(RequestKind::Repeatable, |connection| connection.requests.check_stat(parent.absolute.as_str()))
        .await;
    match stat {
        Ok(Some(stat)) if next_sequence_number(&stat) == i32::MAX.cast_unsigned() => {
            Error::SequenceExhausted { path: parent.path.clone() }
        }
        _ => Error::NodeExists { path: node.path.clone() },
    }
}
