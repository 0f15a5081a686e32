//! The nodes of one set of shards, and the checks that several operations share.

use std::collections::BTreeMap;

use super::member_info::MemberInfo;
use super::plan::Plan;
use crate::client::Ephemerals;
use crate::{Error, Framework, RECEIPT_CONTAINER, Result, ZkPath};

/// One member may have to hold them all, within the session's limit of ephemeral nodes.
const MAX_SHARD_COUNT: usize = 10_000;
/// An upper bound of the size of a contender's name and its length field.
const CONTENDER_NAME_BYTES: usize = 80;

#[derive(Clone, Debug)]
pub(super) struct ShardContext {
    pub zk: Framework,
    pub path: ZkPath,
}

impl ShardContext {
    pub fn get_plan_path(&self) -> ZkPath {
        self.path.child("plan")
    }

    pub fn get_members_path(&self) -> ZkPath {
        self.path.child("members")
    }

    /// Fails unless `id` is one path segment that tree caches report.
    pub fn get_member_path(&self, id: &str) -> Result<ZkPath> {
        if id.is_empty() || id.contains('/') || id.starts_with(RECEIPT_CONTAINER) {
            return Err(Error::invalid(format!(
                "the member's `id` must be one path segment that does not start with {RECEIPT_CONTAINER}, got {id:?}"
            )));
        }
        Ok(self.get_members_path().join(id)?)
    }

    pub fn get_locks_path(&self) -> ZkPath {
        self.path.child("locks")
    }

    pub fn get_lock_path(&self, shard: usize) -> ZkPath {
        self.get_locks_path().child(&shard.to_string())
    }

    /// Returns the node that lists the number of shards before each resize.
    pub fn get_previous_counts_path(&self) -> ZkPath {
        self.path.child("previous-counts")
    }

    /// Returns the stored plan and its version.
    pub async fn read_plan(&self) -> Result<(Plan, i32)> {
        let path = self.get_plan_path();
        let node = self.zk.get(&path).await?;
        let plan = Plan::parse(&node.data).map_err(|reason| Error::Malformed { path, reason })?;
        Ok((plan, node.stat.version))
    }

    pub async fn read_previous_counts(&self) -> Result<Vec<usize>> {
        let data = match self.zk.get(self.get_previous_counts_path()).await {
            Err(Error::NoNode { .. }) => return Ok(Vec::new()),
            node => node?.data,
        };
        Ok(String::from_utf8_lossy(&data).split_whitespace().filter_map(|count| count.parse().ok()).collect())
    }

    /// Returns the live members by id. One that is unreadable counts as a member of the previous release.
    pub async fn read_members(&self) -> Result<BTreeMap<String, MemberInfo>> {
        let parent = self.get_members_path();
        let ids = self.list_children_or_empty(&parent).await?;
        let nodes = self.zk.get_many(ids.iter().map(|id| parent.child(id))).await?;
        let members = ids.into_iter().zip(nodes).filter(|(_, node)| !matches!(node, Err(Error::NoNode { .. })));
        Ok(members.map(|(id, node)| (id, node.map(|node| MemberInfo::parse(&node.data)).unwrap_or_default())).collect())
    }

    /// Returns the children of `path`, without the containers of receipts.
    pub async fn list_children_or_empty(&self, path: &ZkPath) -> Result<Vec<String>> {
        let mut names = match self.zk.children(path).await {
            Err(Error::NoNode { .. }) => Vec::new(),
            names => names?,
        };
        names.retain(|name| !name.starts_with(RECEIPT_CONTAINER));
        Ok(names)
    }

    /// Fails if one of `members` is of the previous release, which cannot follow `setting`.
    pub fn check_support(&self, members: &BTreeMap<String, MemberInfo>, setting: &str) -> Result<()> {
        let Some((id, _)) = members.iter().find(|(_, info)| info.weight.is_none()) else { return Ok(()) };
        Err(Error::invalid(format!(
            "cannot use {setting} on {}: the member {id:?} is of the previous release, or its node is unreadable",
            self.path
        )))
    }

    pub fn check_shard_count(&self, shard_count: usize) -> Result<()> {
        if (1..=MAX_SHARD_COUNT).contains(&shard_count) {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "`shard_count` of {} must be in 1..={MAX_SHARD_COUNT}, got {shard_count}",
            self.path
        )))
    }

    /// Fails unless one session can hold `shard_count` shards.
    pub fn check_capacity(&self, shard_count: usize) -> Result<()> {
        self.check_shard_count(shard_count)?;
        let lock_path = self.zk.scope.resolve(self.get_lock_path(shard_count - 1));
        let node_bytes = lock_path.absolute.as_str().len() + CONTENDER_NAME_BYTES;
        let max_count = Ephemerals::get_limit(lock_path.session().config.packet_limit) / node_bytes;
        if shard_count <= max_count {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "one session can hold about {max_count} shards under {}, but `shard_count` is {shard_count}: use a shorter path",
            self.path
        )))
    }
}
