//! Creating a node.

use std::fmt;
use std::sync::Arc;

use zk_recipes_engine::PROTECTION_LEN;

use super::new_node::{NewNode, ValidatedNode, node_options};
use super::parents::{create_namespace, create_parents};
use super::protected::Protection;
use super::recovery::{prove_not_deleted, read_node, read_stat};
use super::sequence::build_collision_error;
use super::size::WriteSize;
use super::{awaitable, set};
use crate::client::{CreateMode, NoAuth, NoNode, NodeExists, Server, Stat, request_size};
use crate::error::{Error, Result};
use crate::path::ZkPath;
use crate::session::CallError::Failed;
use crate::session::{Call, RequestKind, ResolvedPath, Scope};

/// Creates a node. See [`Framework::create`](crate::Framework::create).
///
/// # After a lost response
/// The request is resent if the node is absent, and is ephemeral or provably never existed. If a node exists that this
/// request may have created, the result is [`OutcomeUnknown`](Error::OutcomeUnknown). A sequential create is never
/// resent, unless it is [`protected`](Self::protected). A create with [`if_absent`](Self::if_absent) is always resent.
#[must_use = "a builder does nothing until it is awaited"]
#[doc(alias = "CreateBuilder")]
pub struct Create {
    scope: Scope,
    node: NewNode,
    /// The mode in which missing parents are created, or `None` to not create them.
    parent_mode: Option<CreateMode>,
    if_present: IfPresent,
    protected: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum IfPresent {
    Fail,
    Set,
    Keep,
}

/// A node that was created.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Created {
    /// The node's path, including any sequence number and protection prefix.
    pub path: ZkPath,
    /// The node's stat.
    pub stat: Stat,
}

awaitable!(Create => Created);

impl Create {
    pub(crate) fn new(scope: Scope, path: impl AsRef<str>) -> Self {
        Self { scope, node: NewNode::new(path), parent_mode: None, if_present: IfPresent::Fail, protected: false }
    }

    node_options!(node);

    /// Creates missing parents, as persistent nodes with the handle's default ACL.
    #[doc(alias = "creatingParentsIfNeeded", alias = "mkdirs")]
    pub fn with_parents(self) -> Self {
        Self { parent_mode: Some(CreateMode::Persistent), ..self }
    }

    /// Creates missing parents, as containers with the handle's default ACL.
    #[doc(alias = "creatingParentContainersIfNeeded")]
    pub fn with_container_parents(self) -> Self {
        Self { parent_mode: Some(CreateMode::Container), ..self }
    }

    /// If the node exists, sets its data instead. Its create mode, owner and ACL are unchanged.
    #[doc(alias = "orSetData")]
    pub fn or_set(self) -> Self {
        Self { if_present: IfPresent::Set, ..self }
    }

    /// If the node exists, leaves it unchanged, whoever created it, and returns its stat. After a lost response, the
    /// request is resent for as long as the retry policy allows.
    #[doc(alias = "idempotent")]
    pub fn if_absent(self) -> Self {
        Self { if_present: IfPresent::Keep, ..self }
    }

    /// Prefixes the name with `_c_<uuid>-`, to identify the node after a lost response. If the call fails or is
    /// dropped, the node is deleted in the background.
    #[doc(alias = "withProtection")]
    pub fn protected(self) -> Self {
        Self { protected: true, ..self }
    }

    async fn run(self) -> Result<Created> {
        if self.node.path == "/" && !self.node.sequential && self.if_present != IfPresent::Fail {
            return Box::pin(self.adopt_root()).await;
        }
        let mut node = self.node.validate(&self.scope)?;
        let prefix_len = if self.protected { PROTECTION_LEN } else { 0 };
        let request_bytes = request_size::HEADER_SIZE + prefix_len + node.get_size();
        let auth_entry_count = node.count_auth_entries();
        let write_size = WriteSize { request_bytes, step_count: 1, auth_entry_count };
        write_size.check_limits(&node.target).await?;
        let accepts_existing = self.if_present != IfPresent::Fail && !node.sequential;
        let is_idempotent = accepts_existing && self.if_present == IfPresent::Keep && !self.protected;
        let kind = if is_idempotent { RequestKind::Idempotent } else { RequestKind::NonIdempotent };
        let mut protection = if self.protected { Some(Protection::new(&mut node.target)) } else { None };
        let node = &node;
        let mut call = node.target.call();
        let created = loop {
            let create = call.request(kind, |connection| connection.requests.create(node.to_create_request()));
            // The rare paths are boxed to keep this future small.
            match (create.await, &protection) {
                (Ok((absolute, stat)), _) => break build_created(node, &absolute, stat),
                (Err(Failed(Server(NoNode))), _) if self.parent_mode.is_some() || node.is_top_level() => {
                    let mode = self.parent_mode.unwrap_or(CreateMode::Persistent);
                    Box::pin(create_parents(&mut call, &node.target, mode)).await?;
                }
                (Err(Failed(Server(NoNode))), _) => {
                    return Err(Error::NoNode { path: node.target.path.parent().unwrap_or_else(ZkPath::root) });
                }
                // The server checks the parent's CREATE permission first, which an existing node does not require.
                (Err(Failed(error @ Server(NodeExists | NoAuth))), _) if accepts_existing => {
                    match Box::pin(adopt_existing(&mut call, &node.target, &node.data, self.if_present)).await? {
                        Some(stat) => break Created { path: node.target.path.clone(), stat },
                        None if error == Server(NoAuth) => return Err(call.convert_error(error)),
                        None => {}
                    }
                }
                (Err(Failed(Server(NodeExists))), _) if node.sequential => {
                    return Err(Box::pin(build_collision_error(&node.target)).await);
                }
                (Err(Failed(error)), Some(protection)) if !error.is_rejection() => {
                    if let Some((path, stat)) = Box::pin(protection.recover_create(&mut call, node)).await? {
                        break Created { path, stat };
                    }
                }
                (Err(Failed(error)), None) if !error.is_rejection() && !node.sequential => {
                    if let Some(stat) = Box::pin(recover_create(&mut call, node, self.if_present)).await? {
                        break Created { path: node.target.path.clone(), stat };
                    }
                }
                (Err(error), _) => return Err(call.convert_error(error)),
            }
        };
        if let Some(protection) = &mut protection {
            protection.disarm();
        }
        Ok(created)
    }

    /// Applies `if_present` to `/`. The root always exists, except that a namespace's root is created on demand.
    async fn adopt_root(self) -> Result<Created> {
        let root = self.scope.resolve(ZkPath::root());
        let data = self.node.encoding.encode(self.node.data);
        root.check_size(request_size::HEADER_SIZE + request_size::get_set_data_size(&root.absolute, &data))?;
        let mut call = root.call();
        loop {
            match adopt_existing(&mut call, &root, &data, self.if_present).await? {
                Some(stat) => return Ok(Created { path: ZkPath::root(), stat }),
                None => create_namespace(&mut call, &root).await?,
            }
        }
    }
}

impl fmt::Debug for Create {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Create").field(&self.node).finish()
    }
}

fn build_created(node: &ValidatedNode, absolute: &str, stat: Stat) -> Created {
    let sequential_path = if node.sequential { ZkPath::from_absolute(absolute, &node.target.scope.root) } else { None };
    Created { path: sequential_path.unwrap_or_else(|| node.target.path.clone()), stat }
}

/// Applies `if_present` to the node, and returns its stat. Returns `None` if it does not exist.
async fn adopt_existing(
    call: &mut Call<'_>,
    target: &ResolvedPath,
    data: &Arc<[u8]>,
    if_present: IfPresent,
) -> Result<Option<Stat>> {
    if if_present == IfPresent::Keep {
        return read_stat(call, &target.absolute).await;
    }
    match set::set_data(call, target, data, None).await {
        Err(Failed(Server(NoNode))) => Ok(None),
        outcome => outcome.map(Some).map_err(|error| call.convert_error(error)),
    }
}

/// Resolves a lost response. Returns the node's stat if the call has succeeded, or `None` if the create may be resent.
async fn recover_create(call: &mut Call<'_>, node: &ValidatedNode, if_present: IfPresent) -> Result<Option<Stat>> {
    // An ephemeral node that is created late is removed with its session.
    let unconfirmed = if node.ephemeral {
        call.resolve_unconfirmed_write_in_current_session().await?
    } else {
        call.resolve_unconfirmed_write().await?
    };
    let path = &node.target.absolute;
    let expected_owner = if node.ephemeral { unconfirmed.session } else { 0 };
    let is_unapplied = match read_node(call, path).await? {
        // A second ephemeral node belongs to this session alone, and is removed with it.
        None if node.ephemeral => true,
        None => prove_not_deleted(call, &unconfirmed, path, None).await?,
        Some((_, stat)) if stat.czxid <= unconfirmed.sent_after => true,
        Some((data, stat)) if stat.ephemeral_owner != expected_owner || (stat.version == 0 && *data != *node.data) => {
            prove_not_deleted(call, &unconfirmed, path, None).await?
        }
        Some((data, stat)) if if_present == IfPresent::Set && *data == *node.data => return Ok(Some(stat)),
        Some(_) => false,
    };
    call.allow_resend_if(is_unapplied)?;
    Ok(None)
}
