//! Reading and setting a node's ACL.

use std::sync::Arc;

use super::parents::create_namespace;
use super::recovery::prove_not_deleted;
use super::size::WriteSize;
use super::{awaitable, debug_by_path, size};
use crate::client::{Acl, NoNode, Server, Stat, request_size};
use crate::error::{Error, Result};
use crate::path::ZkPath;
use crate::session::CallError::Failed;
use crate::session::{Call, RequestKind, ResolvedPath};

/// Reads a node's ACL and stat. See [`Framework::get_acl`](crate::Framework::get_acl).
#[must_use = "a builder does nothing until it is awaited"]
#[doc(alias = "GetACLBuilder")]
pub struct GetAcl(pub(crate) Result<ResolvedPath>);

awaitable!(GetAcl => (Vec<Acl>, Stat));
debug_by_path!(GetAcl, 0);

impl GetAcl {
    async fn run(self) -> Result<(Vec<Acl>, Stat)> {
        let target = self.0?;
        let path = target.absolute.as_str();
        target.call().execute(RequestKind::Repeatable, |connection| connection.requests.get_acl(path)).await
    }
}

/// Sets a node's ACL, and returns its new stat. See [`Framework::set_acl`](crate::Framework::set_acl).
///
/// # After a lost response
/// The request is resent if the ACL provably still has the expected version or, without one, has never been set.
/// Without a version, it succeeds if the node has the requested ACL. Otherwise the result is
/// [`OutcomeUnknown`](Error::OutcomeUnknown).
#[must_use = "a builder does nothing until it is awaited"]
#[doc(alias = "SetACLBuilder")]
pub struct SetAcl {
    target: Result<ResolvedPath>,
    acl: Arc<[Acl]>,
    version: Option<i32>,
}

awaitable!(SetAcl => Stat);
debug_by_path!(SetAcl, target);

impl SetAcl {
    pub(crate) fn new(target: Result<ResolvedPath>, acl: Arc<[Acl]>) -> Self {
        Self { target, acl, version: None }
    }

    /// Fails with [`BadVersion`](Error::BadVersion) unless the node's ACL version (`Stat::aversion`) is `version`.
    #[doc(alias = "withVersion")]
    pub fn version(self, version: i32) -> Self {
        Self { version: Some(version).filter(|version| *version != -1), ..self }
    }

    async fn run(self) -> Result<Stat> {
        let target = &self.target?;
        let acl = &self.acl;
        let version = self.version;
        if acl.is_empty() {
            return Err(Error::invalid(format!("`acl` for {} is empty: expected at least 1 entry", target.path)));
        }
        let request_bytes = request_size::HEADER_SIZE
            + request_size::get_path_and_version_size(&target.absolute)
            + request_size::get_acl_size(acl);
        let write_size = WriteSize { request_bytes, step_count: 1, auth_entry_count: size::count_auth_entries(acl) };
        write_size.check_limits(target).await?;
        let mut call = target.call();
        let path = target.absolute.as_str();
        loop {
            let response = call
                .request(RequestKind::NonIdempotent, |connection| {
                    connection.requests.set_acl(path, acl.clone(), version)
                })
                .await;
            match response {
                Err(Failed(Server(NoNode))) if target.path.is_root() => create_namespace(&mut call, target).await?,
                Err(Failed(error)) if !error.is_rejection() => {
                    if let Some(stat) = recover_set_acl(&mut call, &target.absolute, acl, version).await? {
                        return Ok(stat);
                    }
                }
                outcome => return outcome.map_err(|error| call.convert_error(error)),
            }
        }
    }
}

/// Resolves a lost response. Returns the node's stat if it has `acl`, or `None` if the request may be resent.
///
/// An ACL change records no zxid in the stat, only a version.
async fn recover_set_acl(
    call: &mut Call<'_>,
    path: &ZkPath,
    acl: &[Acl],
    version: Option<i32>,
) -> Result<Option<Stat>> {
    let unconfirmed = call.resolve_unconfirmed_write().await?;
    let (current_acl, stat) =
        call.execute(RequestKind::Repeatable, |connection| connection.requests.get_acl(path.as_str())).await?;
    if version.is_none() && current_acl == acl {
        return Ok(Some(stat));
    }
    let is_unapplied =
        stat.aversion <= version.unwrap_or(0) && prove_not_deleted(call, &unconfirmed, path, Some(&stat)).await?;
    call.allow_resend_if(is_unapplied)?;
    Ok(None)
}
