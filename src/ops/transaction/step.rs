//! One step of a transaction, and its result.

use std::collections::HashMap;
use std::sync::Arc;

use futures::future::{join_all, try_join_all};

use crate::client::{MultiWriteResult, NoNode, RequestError, Server, Stat, WriteOp, request_size};
use crate::error::{Error, Result};
use crate::ops::new_node::ValidatedNode;
use crate::path::ZkPath;
use crate::session::{RequestKind, ResolvedPath};

/// The number of children whose stats are read concurrently, newest first, to find the one that a transaction created.
const STAT_BATCH_SIZE: usize = 64;

/// The result of one step of a [`Transaction`](super::Transaction).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "CuratorTransactionResult")]
pub enum StepResult {
    /// A node was created at this path.
    Created(ZkPath),
    /// A node's data was set, and this is its stat.
    Set(Stat),
    /// A node was deleted.
    Deleted,
    /// A check passed.
    Checked,
    /// A set or a sequential create of an [exactly-once](super::Transaction::exactly_once) transaction whose response
    /// was lost. It was applied, but its stat or name cannot be recovered, for example because the node changed again.
    Applied,
}

pub(super) enum TransactionStep {
    Create(ValidatedNode),
    Set(ResolvedPath, Arc<[u8]>, Option<i32>),
    /// The flag is true while the node is assumed to exist.
    SetOrCreate(ValidatedNode, bool),
    Delete(ResolvedPath, Option<i32>),
    Check(ResolvedPath, Option<i32>),
}

impl TransactionStep {
    pub fn target(&self) -> &ResolvedPath {
        match self {
            Self::Create(node) | Self::SetOrCreate(node, _) => &node.target,
            Self::Set(target, ..) | Self::Delete(target, _) | Self::Check(target, _) => target,
        }
    }

    /// Returns the node that this step creates, if any.
    fn new_node(&self) -> Option<&ValidatedNode> {
        match self {
            Self::Create(node) | Self::SetOrCreate(node, false) => Some(node),
            _ => None,
        }
    }

    pub fn to_write_op(&self) -> WriteOp {
        let path = || self.target().absolute.to_string();
        match self {
            Self::Create(node) | Self::SetOrCreate(node, false) => WriteOp::Create(node.to_create_request()),
            Self::SetOrCreate(node, true) => WriteOp::Set(path(), node.data.clone(), None),
            Self::Set(_, data, version) => WriteOp::Set(path(), data.clone(), *version),
            Self::Delete(_, version) => WriteOp::Delete(path(), *version),
            Self::Check(_, version) => WriteOp::Check(path(), *version),
        }
    }

    pub fn get_size(&self) -> usize {
        match self {
            Self::Create(node) | Self::SetOrCreate(node, _) => node.get_size(),
            Self::Set(target, data, _) => request_size::get_set_data_size(&target.absolute, data),
            Self::Delete(target, _) | Self::Check(target, _) => {
                request_size::get_path_and_version_size(&target.absolute)
            }
        }
    }

    pub fn count_auth_entries(&self) -> usize {
        match self {
            Self::Create(node) | Self::SetOrCreate(node, _) => node.count_auth_entries(),
            _ => 0,
        }
    }

    pub fn needs_namespace(&self) -> bool {
        self.new_node().map_or_else(|| self.target().path.is_root(), ValidatedNode::is_top_level)
    }

    pub fn convert_error(&self, rejection: RequestError) -> Error {
        match (self.new_node(), self.target().path.parent()) {
            (Some(_), Some(path)) if rejection == Server(NoNode) => Error::NoNode { path },
            _ => rejection.into_error(&self.target().path),
        }
    }

    pub fn convert_result(&self, result: MultiWriteResult) -> StepResult {
        match result {
            MultiWriteResult::Create { path, .. } => StepResult::Created(
                ZkPath::from_absolute(&path, &self.target().scope.root).unwrap_or_else(ZkPath::root),
            ),
            MultiWriteResult::SetData { stat } => StepResult::Set(stat),
            MultiWriteResult::Delete => StepResult::Deleted,
            _ => StepResult::Checked,
        }
    }

    /// Reconstructs this step's result in the committed transaction `zxid`, by reading from the server.
    async fn recover_result(&self, zxid: i64, is_path_shared: bool) -> StepResult {
        let target = self.target();
        let recovered = match (self, self.new_node()) {
            (Self::Delete(..), _) => return StepResult::Deleted,
            (Self::Check(..), _) => return StepResult::Checked,
            (_, Some(node)) if !node.sequential => return StepResult::Created(target.path.clone()),
            // Two writes to one path have the same zxid, and are indistinguishable.
            _ if is_path_shared => None,
            (_, Some(node)) => find_sequential_node(node, zxid).await.ok().flatten().map(StepResult::Created),
            (_, None) => {
                let stat = read_target_stat(target).await.ok().flatten();
                stat.filter(|stat| stat.mzxid == zxid).map(StepResult::Set)
            }
        };
        recovered.unwrap_or(StepResult::Applied)
    }
}

/// Reconstructs the results of a transaction that committed as `zxid`, and whose response was lost.
pub(super) async fn recover_results(steps: &[TransactionStep], zxid: i64) -> Vec<StepResult> {
    let mut write_counts = HashMap::<&ZkPath, usize>::new();
    for step in steps {
        let is_write = !matches!(step, TransactionStep::Check(..));
        *write_counts.entry(&step.target().path).or_default() += usize::from(is_write);
    }
    join_all(steps.iter().map(|step| step.recover_result(zxid, write_counts[&step.target().path] > 1))).await
}

pub(super) async fn read_target_stat(target: &ResolvedPath) -> Result<Option<Stat>> {
    target
        .call()
        .execute(RequestKind::Repeatable, |connection| connection.requests.check_stat(target.absolute.as_str()))
        .await
}

/// Returns the path of the sequential `node` that the transaction `zxid` created, if it still exists.
async fn find_sequential_node(node: &ValidatedNode, zxid: i64) -> Result<Option<ZkPath>> {
    let parent = node.target.parent();
    let mut call = parent.call();
    let (mut names, _) = call
        .execute(RequestKind::Repeatable, |connection| connection.requests.get_children(parent.absolute.as_str()))
        .await?;
    let prefix = node.get_wire_path().rsplit('/').next().unwrap_or_default();
    let is_number = |digits: &str| digits.len() == 10 && digits.bytes().all(|byte| byte.is_ascii_digit());
    names.retain(|name| name.strip_prefix(prefix).is_some_and(is_number));
    names.sort_unstable();
    for newest in names.rchunks(STAT_BATCH_SIZE) {
        let children: Vec<_> = newest.iter().map(|name| parent.child(name)).collect();
        let stats = try_join_all(children.iter().map(read_target_stat)).await?;
        if let Some(index) = stats.iter().position(|stat| stat.is_some_and(|stat| stat.czxid == zxid)) {
            return Ok(Some(children[index].path.clone()));
        }
        if stats.iter().flatten().any(|stat| stat.czxid < zxid) {
            break;
        }
    }
    Ok(None)
}
