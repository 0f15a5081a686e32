//! Reading the data or the children of many nodes in batches.

use std::sync::Arc;

use super::read::{NodeData, convert_listing};
use crate::client::RequestResult;
use crate::error::Result;
use crate::path::ZkPath;
use crate::session::{Connection, RequestKind, ResolvedPath};

pub(crate) async fn get_many(targets: Vec<ResolvedPath>) -> Result<Vec<Result<NodeData>>> {
    let results = read_all(&targets, |connection, paths| async move { connection.requests.read_data(paths).await });
    let convert = |(result, target): (RequestResult<_>, &ResolvedPath)| {
        result.map(|(data, stat)| NodeData { data, stat }).map_err(|error| error.into_error(&target.path))
    };
    Ok(results.await?.into_iter().zip(&targets).map(convert).collect())
}

pub(crate) async fn list_many(targets: Vec<ResolvedPath>) -> Result<Vec<Result<Vec<String>>>> {
    let results = read_all(&targets, |connection, paths| async move { connection.requests.read_children(paths).await });
    let convert = |(listing, target): (_, &ResolvedPath)| {
        convert_listing(listing, &target.path).map_err(|error| error.into_error(&target.path))
    };
    Ok(results.await?.into_iter().zip(&targets).map(convert).collect())
}

/// Calls `read` with the absolute paths of `targets`, and again after a disconnect.
async fn read_all<T, F: Future<Output = RequestResult<Vec<T>>>>(
    targets: &[ResolvedPath],
    read: impl Fn(Arc<Connection>, Vec<String>) -> F,
) -> Result<Vec<T>> {
    let Some(first) = targets.first() else { return Ok(Vec::new()) };
    let list_paths = || targets.iter().map(|target| &target.absolute).map(ZkPath::to_string).collect();
    first.call().execute(RequestKind::Repeatable, |connection| read(connection, list_paths())).await
}
