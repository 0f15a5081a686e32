//! Comparing a file with the server, before anything is written.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use zk_recipes::{Acl, Error, Framework, Permission, Stat, ZkPath};

use super::file::{Node, list_parents};
use crate::acl::format_entries;
use crate::walk::{MAX_IN_FLIGHT, is_ephemeral};

/// The default packet limit, minus the overhead of a transaction with one operation.
const MAX_NODE_BYTES: usize = 0xf_ffff - 42;
/// The size of a default or temporary ACL entry.
const ACL_ENTRY_BYTES: usize = 23;
const PROBE_NODE_NAME: &str = "zkr-import-probe";

/// Returns the permissions of the temporary ACL entry, which lets the import populate a protected parent.
pub fn get_temporary_permission() -> Permission {
    Permission::CREATE | Permission::DELETE | Permission::READ | Permission::ADMIN
}

pub enum Action {
    Create,
    /// The node exists with `stat`, and differs in its data, its ACL or both.
    Replace {
        stat: Stat,
        data_differs: bool,
        acl_differs: bool,
    },
    /// An earlier import created the node, and stopped before removing the temporary entry from its ACL.
    FinalizeAcl,
    /// The node exists, and its ACL denies reading it.
    Unreadable,
    Keep,
}

/// The action for one node of the file.
pub struct PlanStep<'a> {
    pub path: &'a ZkPath,
    pub node: &'a Node,
    pub action: Action,
}

pub struct Plan<'a> {
    /// Parents precede their children.
    pub steps: Vec<PlanStep<'a>>,
    /// The parents of the file's nodes.
    pub parents: BTreeSet<ZkPath>,
    /// The ancestors of the file's nodes that are neither in the file nor on the server.
    pub missing_parents: BTreeSet<ZkPath>,
}

impl Action {
    pub fn is_conflict(&self) -> bool {
        matches!(self, Self::Replace { .. } | Self::Unreadable)
    }
}

impl<'a> Plan<'a> {
    pub async fn new(zk: &Framework, nodes: &'a BTreeMap<ZkPath, Node>) -> Result<Self> {
        let parents = list_parents(nodes);
        let mut nodes_by_depth = BTreeMap::<_, Vec<_>>::new();
        for (path, node) in nodes {
            let extra_bytes = if node.acl.is_none() || parents.contains(path) { ACL_ENTRY_BYTES } else { 0 };
            let size = zk.root().as_str().len() + node.estimate_size(path) + extra_bytes;
            ensure!(size <= MAX_NODE_BYTES, "{path} is too large: {size} bytes, and the limit is {MAX_NODE_BYTES}");
            let depth = path.as_str().trim_end_matches('/').matches('/').count();
            nodes_by_depth.entry(depth).or_default().push((path, node));
        }
        let mut actions = BTreeMap::<&ZkPath, Action>::new();
        for level in nodes_by_depth.into_values() {
            // A node cannot exist if its parent does not.
            let has_new_parent = |path: &ZkPath| {
                path.parent().is_some_and(|parent| matches!(actions.get(&parent), Some(Action::Create)))
            };
            let choose_action = async |(path, node): (&'a ZkPath, &Node)| {
                let action = if has_new_parent(path) { Action::Create } else { compare_node(zk, path, node).await? };
                anyhow::Ok((path, action))
            };
            let level_actions: Vec<_> =
                stream::iter(level).map(choose_action).buffered(MAX_IN_FLIGHT).try_collect().await?;
            actions.extend(level_actions);
        }
        let mut steps = Vec::new();
        for ((path, node), action) in nodes.iter().zip(actions.into_values()) {
            steps.push(PlanStep { path, node, action });
        }
        Ok(Self { steps, parents, missing_parents: BTreeSet::new() })
    }

    /// Has the server validate each ACL and the client's permissions, with requests that cannot commit.
    pub async fn validate_on_server(&mut self, zk: &Framework) -> Result<()> {
        let existing_parents = self.find_existing_parents(zk).await?;
        let probe_parent = async |parent: &ZkPath| {
            let probe = parent.join(PROBE_NODE_NAME)?;
            let result = zk.transaction().create(&probe, "").check(&probe, 1).await;
            check_probe_result(result).with_context(|| format!("cannot create nodes in {parent}"))
        };
        stream::iter(&existing_parents).map(probe_parent).buffered(MAX_IN_FLIGHT).try_collect::<()>().await?;

        let mut seen_acls = BTreeSet::new();
        let mut steps_to_probe = Vec::new();
        for step in &self.steps {
            let needs_probe = match (&step.action, &step.node.acl) {
                (Action::Create, Some(acl)) => seen_acls.insert(format_entries(acl)),
                (action, _) => action.is_conflict(),
            };
            if needs_probe {
                steps_to_probe.push(step);
            }
        }
        stream::iter(steps_to_probe).map(|step| probe_step(zk, step)).buffered(MAX_IN_FLIGHT).try_collect().await
    }

    /// Returns the existing nodes that will get a new child, and adds missing ancestors to `missing_parents`.
    async fn find_existing_parents(&mut self, zk: &Framework) -> Result<BTreeSet<ZkPath>> {
        let is_new: BTreeMap<_, _> =
            self.steps.iter().map(|step| (step.path, matches!(step.action, Action::Create))).collect();
        let parents = is_new.iter().filter(|(_, is_new)| **is_new).filter_map(|(path, _)| path.parent());
        let parents: BTreeSet<_> = parents.filter(|parent| is_new.get(parent) != Some(&true)).collect();
        let mut existing_parents = BTreeSet::new();
        for parent in parents {
            for ancestor in std::iter::successors(Some(parent), ZkPath::parent) {
                match is_new.get(&ancestor) {
                    Some(true) => bail!("the file has nodes below a child of {ancestor}, but not that child"),
                    None if zk.exists(&ancestor).await?.is_none() => {
                        self.missing_parents.insert(ancestor);
                    }
                    _ => {
                        existing_parents.insert(ancestor);
                        break;
                    }
                }
            }
        }
        Ok(existing_parents)
    }
}

async fn compare_node(zk: &Framework, path: &ZkPath, node: &Node) -> Result<Action> {
    let result = tokio::try_join!(zk.get(path).into_future(), zk.get_acl(path).into_future());
    let (existing, (existing_acl, _)) = match result {
        Err(Error::NoNode { .. }) => return Ok(Action::Create),
        Err(Error::NoAuth { .. }) => return Ok(Action::Unreadable),
        result => result?,
    };
    let stat = existing.stat;
    ensure!(!is_ephemeral(&stat), "{path} is an ephemeral node of the session {:#x}", stat.ephemeral_owner);
    let data_differs = existing.data != node.data;
    let new_acl = node.acl.as_ref().filter(|acl| **acl != existing_acl);
    let acl_differs = new_acl.is_some();
    if let Some(new_acl) = new_acl
        && !data_differs
        && stat.aversion == 0
        && let Some(extra_entries) = existing_acl.strip_prefix(&new_acl[..])
        && extra_entries.iter().all(|entry| entry.permission() == get_temporary_permission())
    {
        return Ok(Action::FinalizeAcl);
    }
    Ok(if data_differs || acl_differs { Action::Replace { stat, data_differs, acl_differs } } else { Action::Keep })
}

async fn probe_step(zk: &Framework, PlanStep { path, node, action }: &PlanStep<'_>) -> Result<()> {
    if let Action::Replace { stat, data_differs: true, .. } = action {
        let result = zk.transaction().set(path, "", stat.version).check(path, stat.version).await;
        check_probe_result(result).with_context(|| format!("cannot write to {path}"))?;
    }
    let result = match (action, &node.acl) {
        (Action::Unreadable, _) => bail!("cannot overwrite {path}: permission denied"),
        (Action::Replace { acl_differs: true, .. }, Some(acl)) => probe_acl(zk, path, acl).await,
        (Action::Create, Some(acl)) => probe_acl(zk, &path.join(PROBE_NODE_NAME)?, acl).await,
        _ => Ok(()),
    };
    result.with_context(|| format!("cannot set the ACL of {path}"))
}

/// Succeeds if the first operation of a probe transaction passed. The second checks a version that the first rules out.
fn check_probe_result<T>(result: Result<T, Error>) -> Result<()> {
    match result {
        Err(Error::Transaction { step: 1, .. }) | Ok(_) => Ok(()),
        Err(Error::Transaction { cause, .. }) if matches!(*cause, Error::NoAuth { .. }) => bail!("permission denied"),
        Err(error) => Err(error.into()),
    }
}

/// The server validates `acl` first, then the existence of `path` and the ADMIN permission, and the version last.
async fn probe_acl(zk: &Framework, path: &ZkPath, acl: &[Acl]) -> Result<()> {
    match zk.set_acl(path, acl.to_vec()).version(i32::MAX).await {
        Ok(_) | Err(Error::NoNode { .. } | Error::BadVersion { .. }) => Ok(()),
        Err(Error::Refused { source, .. }) => Err(source.into()),
        Err(error) => Err(error.into()),
    }
}
