//! Translates the engine's requests into ZooKeeper requests.
//!
//! Each future queues its first request on its first poll, which preserves the engine's order.

use std::sync::Arc;

use futures::future::{OptionFuture, join};
use zk_recipes_engine::{Layout, Name, Request, Response, WatchEvent, get_protection_prefix, is_contender};

use super::parent_cleanup::ParentCleanup;
use super::reply::{ParentEvent, PendingWatch, Reply};
use crate::client::MultiWriteResult::{self, Create, SetData};
use crate::client::{
    CreateMode, CreateRequest, NoAuth, NoNode, RequestError, RequestResult, Requests, Server, WriteOp,
};
use crate::lock::incompatible::{
    IncompatibleNode, filter_out_persistent_children, find_incompatible_node, find_lock_on_semaphore_path,
};
use crate::lock::revocation::restore_candidate_id;
use crate::ops::{count_auth_entries, recreate_node};
use crate::path::ZkPath;
use crate::session::{Connection, ResolvedPath};

/// What the requests of one queue have in common.
pub(super) struct QueueContext {
    pub lock_path: ResolvedPath,
    pub layout: Layout,
    pub policy_name: Arc<str>,
    pub parent_cleanup: ParentCleanup,
}

impl QueueContext {
    /// Returns an upper estimate of the size of `operation`, in a request and in the server's log.
    pub fn estimate_logged_size(&self, operation: &WriteOp) -> usize {
        let acl = if let WriteOp::Create(node) = operation { &*node.acl } else { &[] };
        operation.estimate_size() + count_auth_entries(acl) * self.lock_path.session().estimate_auth_expansion()
    }

    fn get_child_path(&self, name: &str) -> String {
        [self.lock_path.absolute.prefix(), "/", name].concat()
    }

    /// kazoo creates the lock path only once, and fails permanently if that is deleted. The root of a namespace is
    /// always persistent.
    pub fn get_parent_mode(&self) -> CreateMode {
        let is_persistent = self.layout == Layout::Kazoo || self.lock_path.path.is_root();
        if is_persistent { CreateMode::Persistent } else { CreateMode::Container }
    }

    fn build_create(&self, name: &str, data: &Arc<[u8]>, mode: CreateMode) -> CreateRequest {
        CreateRequest::new(self.get_child_path(name), data.clone(), mode, &self.lock_path.get_contender_acl())
    }

    /// Creates `path` and its ancestors, and registers the new containers for cleanup. This call queues the requests.
    fn create_path(&self, requests: &Requests, path: &ZkPath) -> impl Future<Output = RequestResult<()>> + use<'_> {
        let creation = self.lock_path.scope.create_and_list_containers(requests, path, self.get_parent_mode());
        async {
            for (path, czxid) in creation.await? {
                if path == self.lock_path.absolute {
                    self.parent_cleanup.add_lock_path(path, czxid);
                } else {
                    self.parent_cleanup.add_ancestor(path, czxid);
                }
            }
            Ok(())
        }
    }
}

/// Sends `request` individually. `candidate_id` is set if it watches our own node in an election.
pub(super) async fn send(
    connection: &Arc<Connection>,
    context: &QueueContext,
    request: Request,
    candidate_id: Option<Arc<[u8]>>,
) -> RequestResult<Reply> {
    let requests = &connection.lock_requests;
    let lock_path = &context.lock_path.absolute;
    match request {
        Request::List { watch } => list_children(connection, context, watch).await,
        Request::Watch(name) => {
            let path = context.get_child_path(&name);
            let (data, stat, watcher) = requests.get_and_watch_data(&path).await?;
            if let Some(id) = candidate_id {
                Box::pin(restore_candidate_id(requests, &path, &data, stat.version, id)).await?;
            }
            let response = Response::WatchSet { zxid: stat.czxid as u64, is_modified: stat.version != 0 };
            let watch = PendingWatch { event: WatchEvent::Modified(name), watch: connection.register_watch(watcher) };
            Ok(Reply { watch: Some(watch), ..Reply::new(response) })
        }
        Request::Probe(names) => Box::pin(probe_nodes(requests, &context.lock_path, names)).await.map(Reply::new),
        Request::RecreateParent => {
            Box::pin(recreate_node(requests, lock_path.as_str())).await?;
            Ok(Reply::new(Response::Done))
        }
        Request::Create { prefix, data, create_parent } => {
            let parent_creation = create_parent.then(|| Box::pin(context.create_path(requests, lock_path)));
            let created = requests.create(context.build_create(&prefix, &data, CreateMode::EphemeralSequential)).await;
            let parent_outcome = OptionFuture::from(parent_creation).await;
            if let (Err(Server(NoNode)), Some(parent_outcome)) = (&created, parent_outcome) {
                parent_outcome?;
            }
            let (path, stat) = created?;
            Ok(Reply::new(Response::Created(get_name(&path), Some(stat.czxid as u64))))
        }
        request => {
            let creates_ancestors = matches!(request, Request::CreateFirst { create_ancestors: true, .. });
            let parent = creates_ancestors.then(|| lock_path.parent()).flatten();
            let ancestor_creation = parent.map(|parent| Box::pin(context.create_path(requests, &parent)));
            let outcome = requests.commit_all(build_operations(context, &request)).await;
            // If the ancestors are still missing, the engine's next create reports why.
            let _ = OptionFuture::from(ancestor_creation).await;
            Ok(match outcome {
                Ok(results) => convert_results(&request, &results, get_zxid(&results)),
                Err(error) => convert_error(&request, &error),
            })
        }
    }
}

/// Returns the steps of the transaction for `request`, or none if it is no write to the lock path's children.
pub(super) fn build_operations(context: &QueueContext, request: &Request) -> Vec<WriteOp> {
    let lock_path = context.lock_path.absolute.as_str();
    let create_sequential =
        |prefix: &str, data| WriteOp::Create(context.build_create(prefix, data, CreateMode::EphemeralSequential));
    let create_named = |name: &str, data| WriteOp::Create(context.build_create(name, data, CreateMode::Ephemeral));
    let delete = |name: &Name| WriteOp::Delete(context.get_child_path(name), None);
    match request {
        Request::Create { prefix, data, .. } => vec![create_sequential(prefix, data)],
        Request::CreateFirst { prefix, data, .. } => {
            let parent = context.lock_path.scope.build_ancestor_request(lock_path, context.get_parent_mode());
            vec![WriteOp::Create(parent), create_sequential(prefix, data)]
        }
        Request::Replace { path, prefix, data } => {
            vec![WriteOp::Delete(path.to_string(), None), create_sequential(prefix, data)]
        }
        Request::CreateBehind { yield_target, prefix, data } => {
            vec![WriteOp::Check(context.get_child_path(yield_target), None), create_sequential(prefix, data)]
        }
        // On ZooKeeper 3.8.0 a create inside a transaction has no stat, so the zxid comes from the set.
        Request::Unpark { parked, prefix, data } => {
            let set = WriteOp::Set(context.get_child_path(parked), Arc::default(), None);
            vec![set, delete(parked), create_sequential(prefix, data)]
        }
        Request::Park { claim, parked, data } => vec![delete(claim), create_named(parked, data)],
        Request::Downgrade { claim, read_node, data } => {
            vec![WriteOp::Set(context.get_child_path(claim), data.clone(), None), create_named(read_node, data)]
        }
        Request::Delete(names) => names.iter().map(delete).collect(),
        Request::DeleteLast(names) => {
            names.iter().map(delete).chain([WriteOp::Delete(lock_path.into(), Some(0))]).collect()
        }
        Request::List { .. } | Request::Probe(_) | Request::Watch(_) | Request::RecreateParent => Vec::new(),
    }
}

/// Converts the `results` of the operations of `request`, which the transaction `zxid` has applied.
pub(super) fn convert_results(request: &Request, results: &[MultiWriteResult], zxid: Option<i64>) -> Reply {
    let response = match (request, results.last()) {
        (Request::Park { .. } | Request::Downgrade { .. }, _) => Response::Done,
        (Request::CreateBehind { .. }, Some(Create { path, .. })) => Response::Created(get_name(path), None),
        (_, Some(Create { path, .. })) => Response::Created(get_name(path), zxid.map(i64::cast_unsigned)),
        _ => Response::Done,
    };
    let parent_event = match request {
        Request::CreateFirst { .. } => zxid.map(|czxid| ParentEvent::Created { czxid }),
        Request::DeleteLast(_) => Some(ParentEvent::Deleted),
        _ => None,
    };
    Reply { parent_event, ..Reply::new(response) }
}

pub(super) fn convert_error(request: &Request, error: &RequestError) -> Reply {
    let parent_event = match (request, error) {
        (Request::CreateFirst { .. }, Server(error)) if *error != NoNode => Some(ParentEvent::NotCreated),
        (Request::DeleteLast(_), Server(NoAuth)) => Some(ParentEvent::DeleteDenied),
        _ => None,
    };
    Reply { parent_event, ..Reply::from_error(error) }
}

/// Returns the zxid of the transaction with these `results`, if any of them has a stat.
pub(super) fn get_zxid(results: &[MultiWriteResult]) -> Option<i64> {
    results.iter().find_map(|result| match result {
        Create { stat, .. } | SetData { stat } if !stat.is_invalid() => Some(stat.mzxid),
        _ => None,
    })
}

fn get_name(path: &str) -> Name {
    path.rsplit('/').next().unwrap_or_default().into()
}

async fn list_children(connection: &Arc<Connection>, context: &QueueContext, watch: bool) -> RequestResult<Reply> {
    let requests = &connection.lock_requests;
    let lock_path = &context.lock_path.absolute;
    let is_semaphore = matches!(context.layout, Layout::Leases(_));
    let listing = async {
        if !watch {
            return requests.get_children(lock_path.as_str()).await.map(|(children, _)| (children, None));
        }
        let (children, _, watcher) = requests.get_and_watch_children(lock_path.as_str()).await?;
        Ok((children, Some(PendingWatch { event: WatchEvent::Children, watch: connection.register_watch(watcher) })))
    };
    let semaphore_path_check =
        OptionFuture::from(is_semaphore.then(|| Box::pin(find_lock_on_semaphore_path(requests, lock_path))));
    let (listing, semaphore_path_check) = join(listing, semaphore_path_check).await;
    let (mut children, watch) = listing?;
    let response = match semaphore_path_check {
        Some(incompatible_node) => {
            Box::pin(filter_out_persistent_children(requests, lock_path, &mut children)).await?;
            build_listing_response(children, incompatible_node?)
        }
        None => convert_listing(requests, context, children).await?,
    };
    Ok(Reply { watch, ..Reply::new(response) })
}

/// Converts the `children` of a lock path other than a semaphore's. Reads those whose names do not identify them.
pub(super) async fn convert_listing(
    requests: &Requests,
    context: &QueueContext,
    mut children: Vec<String>,
) -> RequestResult<Response> {
    if children.iter().all(|name| is_protected_contender(name)) {
        return Ok(Response::Children(children));
    }
    let lock_path = &context.lock_path.absolute;
    Box::pin(filter_out_persistent_children(requests, lock_path, &mut children)).await?;
    let incompatible_node = Box::pin(find_incompatible_node(requests, lock_path, &children)).await?;
    Ok(build_listing_response(children, incompatible_node))
}

fn is_protected_contender(name: &str) -> bool {
    get_protection_prefix(name).is_some() && is_contender(name)
}

fn build_listing_response(children: Vec<String>, incompatible_node: Option<IncompatibleNode>) -> Response {
    match incompatible_node {
        Some(IncompatibleNode { node, scheme }) => Response::Incompatible { children, node: node.into(), scheme },
        None => Response::Children(children),
    }
}

/// Returns which of `names` do not exist. Reads their children, which contenders never have, so that no data is
/// transferred.
async fn probe_nodes(requests: &Requests, lock_path: &ResolvedPath, names: Vec<Name>) -> RequestResult<Response> {
    let paths = names.iter().map(|name| (lock_path.absolute.child(name).to_string(), 0)).collect();
    let found = names.into_iter().zip(requests.read_counted_children(paths).await?);
    let missing = found.filter(|(_, result)| matches!(result, Err(Server(NoNode))));
    Ok(Response::Missing(missing.map(|(name, _)| name).collect()))
}
