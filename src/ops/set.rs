//! Setting a node's data.

use std::sync::Arc;

use super::encoding::Encoding;
use super::parents::create_namespace;
use super::recovery::{prove_not_deleted, read_node};
use super::{awaitable, debug_by_path};
use crate::client::{NoNode, Server, Stat, request_size};
use crate::error::Result;
use crate::path::ZkPath;
use crate::session::CallError::{self, Failed};
use crate::session::{Call, RequestKind, ResolvedPath};

/// Sets a node's data, and returns its new stat. See [`Framework::set`](crate::Framework::set).
///
/// # After a lost response
/// Without a version, the request is resent if provably no client has written since, and otherwise succeeds if the node
/// has the requested data. With a version, it is resent if it provably was not applied. In all other cases the result
/// is [`OutcomeUnknown`](crate::Error::OutcomeUnknown).
#[must_use = "a builder does nothing until it is awaited"]
#[doc(alias = "SetDataBuilder")]
pub struct Set {
    target: Result<ResolvedPath>,
    data: Arc<[u8]>,
    encoding: Encoding,
    version: Option<i32>,
}

awaitable!(Set => Stat);
debug_by_path!(Set, target);

impl Set {
    pub(crate) fn new(target: Result<ResolvedPath>, data: &[u8]) -> Self {
        Self { target, data: data.into(), encoding: Encoding::Plain, version: None }
    }

    /// Fails with [`BadVersion`](crate::Error::BadVersion) unless the node's data version is `version`. -1 matches any.
    #[doc(alias = "withVersion")]
    pub fn version(self, version: i32) -> Self {
        Self { version: Some(version).filter(|version| *version != -1), ..self }
    }

    /// Stores the data [compressed](crate::gzip), as Curator's option does.
    #[cfg(feature = "gzip")]
    pub fn compressed(self) -> Self {
        Self { encoding: Encoding::Gzip, ..self }
    }

    async fn run(self) -> Result<Stat> {
        let target = &self.target?;
        let data = &self.encoding.encode(self.data);
        target.check_size(request_size::HEADER_SIZE + request_size::get_set_data_size(&target.absolute, data))?;
        let mut call = target.call();
        loop {
            match set_data(&mut call, target, data, self.version).await {
                Err(Failed(Server(NoNode))) if target.path.is_root() => {
                    Box::pin(create_namespace(&mut call, target)).await?;
                }
                outcome => return outcome.map_err(|error| call.convert_error(error)),
            }
        }
    }
}

/// Sets the data of `target`, and resolves lost responses.
pub(super) async fn set_data(
    call: &mut Call<'_>,
    target: &ResolvedPath,
    data: &Arc<[u8]>,
    version: Option<i32>,
) -> Result<Stat, CallError> {
    let path = &target.absolute;
    loop {
        let response = call
            .request(RequestKind::NonIdempotent, |connection| {
                connection.requests.set_data(path.as_str(), data.clone(), version)
            })
            .await;
        match response {
            Err(Failed(error)) if !error.is_rejection() => {}
            response => return response,
        }
        if let Some(stat) = Box::pin(recover_set(call, path, data, version)).await? {
            return Ok(stat);
        }
    }
}

/// Resolves a lost response. Returns the node's stat if the call has succeeded, or `None` if the set may be resent.
async fn recover_set(call: &mut Call<'_>, path: &ZkPath, data: &[u8], version: Option<i32>) -> Result<Option<Stat>> {
    let unconfirmed = call.resolve_unconfirmed_write().await?;
    let is_unapplied = match (read_node(call, path).await?, version) {
        (None, _) => prove_not_deleted(call, &unconfirmed, path, None).await?,
        (Some((_, stat)), _) if stat.mzxid <= unconfirmed.sent_after => true,
        (Some((current_data, stat)), None) if current_data == data => return Ok(Some(stat)),
        (Some((_, stat)), None) => {
            stat.version == 0 && prove_not_deleted(call, &unconfirmed, path, Some(&stat)).await?
        }
        // Equal data proves nothing here: two clients that increment a counter write the same value.
        (Some((current_data, stat)), Some(version)) => {
            let writes_since = stat.version.wrapping_sub(version);
            (writes_since <= 0 || (writes_since == 1 && current_data != data))
                && prove_not_deleted(call, &unconfirmed, path, Some(&stat)).await?
        }
    };
    call.allow_resend_if(is_unapplied)?;
    Ok(None)
}
