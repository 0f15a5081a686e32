//! Choosing the parent of a receipt, among the nodes where the handle may create children.

use std::sync::Arc;

use super::RECEIPT_CONTAINER;
use crate::client::{CreateMode, CreateRequest, NoNode, NodeExists, RequestResult, Server};
use crate::path::ZkPath;
use crate::session::{Connection, Scope};

/// Returns the nodes below which receipts may be stored, in order of preference: the chroot, the namespace's root, and
/// then each node from there down to `deepest`. The higher a node is, the less likely a recipe uses its children.
pub(super) fn list_bases(scope: &Scope, deepest: &ZkPath) -> Vec<ZkPath> {
    let below_root = |path: &ZkPath| path.depth() > scope.root.depth();
    let mut bases: Vec<_> =
        std::iter::successors(Some(deepest.clone()), ZkPath::parent).take_while(below_root).collect();
    bases.extend([scope.root.clone(), scope.session.chroot.clone()]);
    bases.reverse();
    bases.dedup();
    bases
}

/// Returns the shared container in `base`, and a private one in case another identity's ACL denies access to the first.
pub(super) fn list_containers(base: &ZkPath, receipt_name: &str) -> [ZkPath; 2] {
    [base.child(RECEIPT_CONTAINER), base.child(&format!("{RECEIPT_CONTAINER}-{receipt_name}"))]
}

/// Creates the receipt `node` and, if necessary, its `container`. Returns the id of the session that owns it.
///
/// Fails with `NoNode` if the container's parent is missing and is not the chroot or the namespace's root.
pub(super) async fn create_receipt(
    connection: Arc<Connection>,
    scope: &Scope,
    container: &ZkPath,
    node: &ZkPath,
) -> RequestResult<i64> {
    let requests = &connection.requests;
    let acl = &scope.session.config.acls.receipt_acl;
    let create = |path: &ZkPath, mode| requests.create(CreateRequest::new(path.as_str(), Arc::default(), mode, acl));
    let mut has_created_container = false;
    loop {
        match create(node, CreateMode::Ephemeral).await {
            Ok(_) | Err(Server(NodeExists)) => return Ok(connection.session_id),
            Err(Server(NoNode)) => {}
            // The server does not delete a container that never had a child.
            Err(error) if has_created_container && error.is_rejection() => {
                let _ = requests.delete(container.as_str(), None).await;
                return Err(error);
            }
            Err(error) => return Err(error),
        }
        match (create(container, CreateMode::Container).await, container.parent()) {
            (Ok(_), _) => has_created_container = true,
            (Err(Server(NodeExists)), _) => {}
            (Err(Server(NoNode)), Some(base)) if base == scope.root || base == scope.session.chroot => {
                scope.create_with_ancestors(requests, &base, CreateMode::Persistent).await?;
            }
            (Err(error), _) => return Err(error),
        }
    }
}
