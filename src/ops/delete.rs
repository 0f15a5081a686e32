//! Deleting a node.

use futures::future::try_join;

use super::delete_tree::{ProgressCallback, delete_tree};
use super::recovery::{prove_not_deleted, read_stat};
use super::{awaitable, debug_by_path};
use crate::client::{NoNode, RequestError, Server, Stat, is_same_node};
use crate::error::{Error, Result};
use crate::path::ZkPath;
use crate::session::CallError::{self, Failed, Fatal};
use crate::session::{Call, RequestKind, ResolvedPath};

/// Deletes a node. See [`Framework::delete`](crate::Framework::delete).
///
/// # After a lost response
/// The request is resent if the same node provably still exists. If the node is absent, it is unknown which client
/// deleted it: the result is [`OutcomeUnknown`](Error::OutcomeUnknown), or success with [`if_exists`](Self::if_exists).
/// A node that may have been created since the request is not deleted.
#[must_use = "a builder does nothing until it is awaited"]
#[doc(alias = "DeleteBuilder")]
pub struct Delete {
    target: Result<ResolvedPath>,
    version: Option<i32>,
    with_children: bool,
    if_exists: bool,
    is_idempotent: bool,
    guaranteed: bool,
    on_progress: ProgressCallback,
}

awaitable!(Delete => ());
debug_by_path!(Delete, target);

impl Delete {
    pub(crate) fn new(target: Result<ResolvedPath>) -> Self {
        Self {
            target,
            version: None,
            with_children: false,
            if_exists: false,
            is_idempotent: false,
            guaranteed: false,
            on_progress: Box::new(|_| {}),
        }
    }

    /// Fails with [`BadVersion`](Error::BadVersion) unless the node's data version is `version`. -1 matches any.
    #[doc(alias = "withVersion")]
    pub fn version(self, version: i32) -> Self {
        Self { version: Some(version).filter(|version| *version != -1), ..self }
    }

    /// Also deletes all descendants, including those created concurrently. This is not atomic: an error may leave the
    /// tree partially deleted. For `/`, it deletes only the descendants, except `/zookeeper`.
    ///
    /// If other clients create descendants continuously, it fails with [`NotEmpty`](Error::NotEmpty) once the retry
    /// policy is exhausted.
    #[doc(alias = "deletingChildrenIfNeeded", alias = "deleteChildren")]
    pub fn with_children(self) -> Self {
        Self { with_children: true, ..self }
    }

    /// Succeeds if the node does not exist.
    #[doc(alias = "quietly")]
    pub fn if_exists(self) -> Self {
        Self { if_exists: true, ..self }
    }

    /// After a lost response, resends the request while the retry policy allows and the same node exists. Implies
    /// [`if_exists`](Self::if_exists). It reads the node first, to distinguish it from a successor.
    pub fn idempotent(self) -> Self {
        Self { is_idempotent: true, if_exists: true, ..self }
    }

    /// As [`idempotent`](Self::idempotent), and continues in the background, until the handle is closed, if the call
    /// exhausts the retry policy or is dropped.
    pub fn guaranteed(self) -> Self {
        Self { guaranteed: true, ..self.idempotent() }
    }

    /// During a delete [`with_children`](Self::with_children), calls `callback` with the count of nodes deleted so far.
    pub fn on_progress(self, callback: impl FnMut(usize) + Send + 'static) -> Self {
        Self { on_progress: Box::new(callback), ..self }
    }

    async fn run(self) -> Result<()> {
        let target = self.target.clone()?;
        if target.path.is_root() && !self.with_children {
            return Err(Error::invalid("the root cannot be deleted; use with_children() to delete its descendants"));
        }
        if !self.guaranteed {
            return self.delete_target(target.call(), &target).await;
        }
        target.session().connection()?;
        let owned_target = target.clone();
        let task = target
            .session()
            .spawn(async move { self.delete_target(owned_target.background_call(), &owned_target).await });
        match target.run_unless_unreachable(task).await {
            Ok(Ok(outcome)) => outcome,
            _ => Err(RequestError::CONNECTION_LOSS.into_outcome_unknown(&target.path)),
        }
    }

    async fn delete_target(self, mut call: Call<'_>, target: &ResolvedPath) -> Result<()> {
        let outcome = if self.with_children {
            Box::pin(delete_tree(&mut call, target, self.version, self.on_progress)).await
        } else {
            delete_node(&mut call, &target.absolute, self.version, self.is_idempotent).await
        };
        match outcome {
            Ok(()) => Ok(()),
            Err(Failed(Server(NoNode))) if self.if_exists => Ok(()),
            Err(Failed(Server(NoNode))) => Err(call.convert_error(Server(NoNode))),
            Err(Failed(rejection)) => Err(rejection.into_error(&target.path)),
            Err(Fatal(error)) => Err(error),
        }
    }
}

async fn delete_node(
    call: &mut Call<'_>,
    path: &ZkPath,
    version: Option<i32>,
    is_idempotent: bool,
) -> Result<(), CallError> {
    let mut original_stat = None;
    if is_idempotent {
        let read = call.request(RequestKind::Repeatable, |connection| {
            try_join(connection.requests.sync(path.as_str()), connection.requests.check_stat(path.as_str()))
        });
        match read.await {
            Ok(((), None)) => return Err(Failed(Server(NoNode))),
            Ok(((), stat)) => original_stat = stat,
            // A delete requires no READ permission.
            Err(Failed(_)) => {}
            Err(fatal) => return Err(fatal),
        }
    }
    loop {
        let response = call
            .request(RequestKind::NonIdempotent, |connection| connection.requests.delete(path.as_str(), version))
            .await;
        match response {
            Err(Failed(error)) if !error.is_rejection() => {}
            response => return response,
        }
        if Box::pin(check_deleted(call, path, original_stat)).await? {
            return Err(Failed(Server(NoNode)));
        }
    }
}

/// Resolves a lost response. Returns true if the node is deleted, and false if the request may be resent.
///
/// `original_stat` is the node's stat before the first attempt, if it was read.
async fn check_deleted(call: &mut Call<'_>, path: &ZkPath, original_stat: Option<Stat>) -> Result<bool> {
    if let Some(original_stat) = original_stat {
        call.wait_for_retry().await?;
        let still_exists =
            read_stat(call, path).await?.is_some_and(|current_stat| is_same_node(&current_stat, &original_stat));
        return if still_exists { call.allow_resend_if(true).map(|()| false) } else { Ok(true) };
    }
    let unconfirmed = call.resolve_unconfirmed_write().await?;
    let Some(current_stat) = read_stat(call, path).await? else { return Ok(true) };
    let is_unapplied = prove_not_deleted(call, &unconfirmed, path, Some(&current_stat)).await?;
    call.allow_resend_if(is_unapplied)?;
    Ok(false)
}
