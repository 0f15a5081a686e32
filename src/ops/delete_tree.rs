//! Recursive deletion of a subtree.

use std::sync::Arc;

use futures::future::{join_all, try_join_all};

use super::recovery::read_stat;
use crate::client::{
    BadVersion, NoNode, NotEmpty, RequestError, RequestResult, Server, Stat, WriteOp, is_same_node, split_into_batches,
};
use crate::error::{Error, Result};
use crate::path::ZkPath;
use crate::session::CallError::{self, Failed, Fatal};
use crate::session::{Call, Connection, RequestKind, ResolvedPath};

/// Receives the count of nodes deleted so far.
pub(super) type ProgressCallback = Box<dyn FnMut(usize) + Send>;

/// The maximum number of deletes per transaction.
const MAX_BATCH_SIZE: usize = 250;
/// The maximum number of deletes in flight: low enough not to delay the session's other requests and its lease.
const MAX_IN_FLIGHT: usize = 4 * MAX_BATCH_SIZE;

/// A smaller transaction saves little, and its failure would give a concurrent creator one more round trip to add a
/// child.
const MIN_TRANSACTION_SIZE: usize = 32;
/// The number of races lost to concurrent creators that count as one failed attempt for the retry policy.
const RACES_PER_RETRY: usize = 200;

/// Deletes `root` and its descendants. Assumes that every node is a leaf until the server returns `NotEmpty`, so that
/// leaves are never listed.
pub(super) async fn delete_tree(
    call: &mut Call<'_>,
    root: &ResolvedPath,
    version: Option<i32>,
    on_progress: ProgressCallback,
) -> Result<(), CallError> {
    // `version` is checked first, so that a mismatch deletes no children.
    let root_stat = match read_stat(call, &root.absolute).await? {
        None if root.path.is_root() => return Ok(()),
        None => return Err(Failed(Server(NoNode))),
        Some(stat) if version.is_some_and(|version| version != stat.version) => return Err(Failed(Server(BadVersion))),
        Some(stat) => stat,
    };
    let mut deleter = TreeDeleter { root, root_stat, version, deleted_count: 0, on_progress };
    // Each entry is a group of parents, deeper than the groups before it, and the number of times it has been listed.
    let mut stack = vec![(vec![root.absolute.clone()], 0)];
    let mut races_lost = 0;
    while let Some((parents, listing_count)) = stack.pop() {
        let mut to_delete = deleter.list_children(call, &parents).await?;
        to_delete.extend(parents.iter().filter(|parent| **parent != root.scope.root).cloned());
        let Some(not_empty) = deleter.delete_nodes(call, &to_delete).await? else { break };
        let (to_relist, deeper): (Vec<_>, Vec<_>) =
            not_empty.into_iter().partition(|path| path.depth() == parents[0].depth());
        if !to_relist.is_empty() {
            stack.push((to_relist, listing_count + 1));
        }
        stack.extend(deeper.chunks(MAX_IN_FLIGHT).map(|group| (group.to_vec(), 0)));

        // Two listings suffice, unless another client creates nodes as fast as they are deleted. The retry policy
        // bounds that case as it bounds an outage.
        races_lost += usize::from(listing_count >= 2);
        if races_lost == RACES_PER_RETRY {
            races_lost = 0;
            match call.wait_for_retry().await {
                Err(_) if matches!(root.session().connection(), Ok(Some(_))) => {
                    return Err(Failed(Server(NotEmpty)));
                }
                wait_result => wait_result?,
            }
        }
    }
    Ok(())
}

struct TreeDeleter<'a> {
    root: &'a ResolvedPath,
    root_stat: Stat,
    version: Option<i32>,
    deleted_count: usize,
    on_progress: ProgressCallback,
}

impl TreeDeleter<'_> {
    async fn list_children(&mut self, call: &mut Call<'_>, parents: &[ZkPath]) -> Result<Vec<ZkPath>> {
        let list = call.execute(RequestKind::Repeatable, |connection| async move {
            connection.requests.read_large_children(parents.iter().map(ZkPath::to_string).collect()).await
        });
        let mut child_paths = Vec::new();
        for (parent, listing) in parents.iter().zip(list.await?) {
            match listing {
                Ok(children) => child_paths.extend(children.iter().map(|name| parent.child(name))),
                Err(error) if error != Server(NoNode) => return Err(self.convert_error(parent, error)),
                _ => {}
            }
        }
        child_paths.retain(|path| *path != "/zookeeper");
        Ok(child_paths)
    }

    /// Deletes `paths`. Returns those that have children, or `None` if the whole tree is already deleted.
    async fn delete_nodes(&mut self, call: &mut Call<'_>, paths: &[ZkPath]) -> Result<Option<Vec<ZkPath>>> {
        let root = &self.root.absolute;
        let version = self.version;
        let packet_limit = self.root.session().config.packet_limit;
        let get_version = &move |path: &ZkPath| version.filter(|_| path == root);
        let mut not_empty = Vec::new();
        for window in paths.chunks(MAX_IN_FLIGHT) {
            let outcomes = loop {
                let delete = call.request(RequestKind::NonIdempotent, |connection| {
                    let delete = |batch| delete_batch(connection.clone(), batch, get_version);
                    try_join_all(split_into_batches(window, MAX_BATCH_SIZE, packet_limit).map(delete))
                });
                match delete.await {
                    Ok(outcomes) => break outcomes,
                    Err(Failed(_)) => {}
                    Err(Fatal(error)) => return Err(error),
                }
                // A tree that another client has recreated in the meantime must not be deleted.
                call.wait_for_retry().await?;
                if read_stat(call, root).await?.is_none_or(|stat| !is_same_node(&stat, &self.root_stat)) {
                    return Ok(None);
                }
            };
            for (path, outcome) in window.iter().zip(outcomes.into_iter().flatten()) {
                match outcome {
                    Ok(()) => self.deleted_count += 1,
                    Err(Server(NoNode)) => {}
                    Err(Server(NotEmpty)) => not_empty.push(path.clone()),
                    Err(rejection) => return Err(self.convert_error(path, rejection)),
                }
            }
            call.mark_partially_applied();
            (self.on_progress)(self.deleted_count);
        }
        Ok(Some(not_empty))
    }

    fn convert_error(&self, absolute: &ZkPath, rejection: RequestError) -> Error {
        let path = ZkPath::from_absolute(absolute.as_str(), &self.root.scope.root);
        rejection.into_error(path.as_ref().unwrap_or(&self.root.path))
    }
}

/// Deletes `paths` in one transaction if possible, and otherwise individually. Returns one result per path.
async fn delete_batch(
    connection: Arc<Connection>,
    paths: &[ZkPath],
    get_version: &(impl Fn(&ZkPath) -> Option<i32> + Sync),
) -> RequestResult<Vec<RequestResult<()>>> {
    if paths.len() >= MIN_TRANSACTION_SIZE {
        let steps = paths.iter().map(|path| WriteOp::Delete(path.to_string(), get_version(path))).collect();
        match connection.requests.commit(steps).await {
            Ok(Ok(_)) => return Ok(vec![Ok(()); paths.len()]),
            Err(error) if !error.is_rejection() => return Err(error),
            _ => {}
        }
    }
    let outcomes =
        join_all(paths.iter().map(|path| connection.requests.delete(path.as_str(), get_version(path)))).await;
    match outcomes.iter().find_map(|outcome| outcome.as_ref().err().filter(|error| !error.is_rejection())) {
        Some(error) => Err(error.clone()),
        None => Ok(outcomes),
    }
}
