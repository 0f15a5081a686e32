//! Creating the missing ancestors of a node.

use crate::client::CreateMode;
use crate::error::Result;
use crate::path::ZkPath;
use crate::session::{Call, RequestKind, ResolvedPath, Scope};

pub(super) async fn create_namespace(call: &mut Call<'_>, ResolvedPath { scope, .. }: &ResolvedPath) -> Result<()> {
    create_with_ancestors(call, scope, &scope.root, CreateMode::Persistent).await
}

pub(super) async fn create_parents(call: &mut Call<'_>, node: &ResolvedPath, mode: CreateMode) -> Result<()> {
    create_with_ancestors(call, &node.scope, &node.absolute.parent().unwrap_or_else(ZkPath::root), mode).await
}

async fn create_with_ancestors(call: &mut Call<'_>, scope: &Scope, absolute: &ZkPath, mode: CreateMode) -> Result<()> {
    call.execute(RequestKind::Repeatable, |connection| {
        scope.create_with_ancestors(&connection.requests, absolute, mode)
    })
    .await
}
