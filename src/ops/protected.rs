//! Protected creates: identifying a node after the response to its create was lost.

use zk_recipes_engine::{format_protection_prefix, get_protection_prefix};

use super::new_node::ValidatedNode;
use super::recovery::{prove_not_deleted, read_stat};
use crate::client::{NoNode, Server, Stat};
use crate::error::Result;
use crate::path::ZkPath;
use crate::session::CallError::Failed;
use crate::session::{Call, RequestKind, ResolvedPath};

/// The unique name prefix of a protected create. Dropping it deletes the node, unless it is disarmed.
#[derive(Clone)]
pub(super) struct Protection {
    parent: ResolvedPath,
    prefix: String,
    armed: bool,
}

impl Protection {
    /// Adds a unique prefix to the name of `target`. The result is armed.
    pub fn new(target: &mut ResolvedPath) -> Self {
        let parent = target.parent();
        let prefix = format_protection_prefix(uuid::Uuid::new_v4().as_u128());
        *target = parent.child(&format!("{prefix}{}", target.path.name()));
        Self { parent, prefix, armed: true }
    }

    pub fn disarm(&mut self) {
        self.armed = false;
    }

    /// Resolves a lost response. Returns the created node's path and stat, or `None` if the create must be resent.
    pub async fn recover_create(
        &self,
        call: &mut Call<'_>,
        requested: &ValidatedNode,
    ) -> Result<Option<(ZkPath, Stat)>> {
        // A second ephemeral node belongs to this session alone, and a first one that commits late is removed with the
        // lost session.
        let unconfirmed = if requested.ephemeral {
            call.resolve_unconfirmed_write_in_current_session().await?;
            None
        } else {
            Some(call.resolve_unconfirmed_write().await?)
        };
        if let Some(node) = self.find_node(call).await?
            && let Some(stat) = read_stat(call, &node.absolute).await?
        {
            let session_id = call.connection().await?.session_id;
            if stat.ephemeral_owner == 0 || stat.ephemeral_owner == session_id {
                return Ok(Some((node.path, stat)));
            }
            delete_if_exists(call, &node).await?;
        }
        // Another client may already have deleted a persistent node, for example by dequeuing it.
        let is_unapplied = match &unconfirmed {
            Some(unconfirmed) => prove_not_deleted(call, unconfirmed, &requested.target.absolute, None).await?,
            None => true,
        };
        call.allow_resend_if(is_unapplied)?;
        Ok(None)
    }

    /// Returns the child of `parent` whose name has this prefix, if any.
    async fn find_node(&self, call: &mut Call<'_>) -> Result<Option<ResolvedPath>> {
        let list = call.request(RequestKind::Repeatable, |connection| {
            connection.requests.get_children(self.parent.absolute.as_str())
        });
        match list.await {
            Ok((names, _)) => {
                let name = names.iter().find(|name| get_protection_prefix(name) == Some(&self.prefix));
                Ok(name.map(|name| self.parent.child(name)))
            }
            Err(Failed(Server(NoNode))) => Ok(None),
            Err(error) => Err(call.convert_error(error)),
        }
    }
}

async fn delete_if_exists(call: &mut Call<'_>, node: &ResolvedPath) -> Result<()> {
    let path = node.absolute.as_str();
    match call.request(RequestKind::Repeatable, |connection| connection.requests.delete(path, None)).await {
        Ok(()) | Err(Failed(Server(NoNode))) => Ok(()),
        Err(error) => Err(call.convert_error(error)),
    }
}

impl Drop for Protection {
    fn drop(&mut self) {
        let was_armed = std::mem::take(&mut self.armed);
        if !was_armed {
            return;
        }
        let protection = self.clone();
        self.parent.session().spawn(async move {
            let mut call = protection.parent.background_call();
            match protection.find_node(&mut call).await? {
                Some(node) => delete_if_exists(&mut call, &node).await,
                None => Ok(()),
            }
        });
    }
}
