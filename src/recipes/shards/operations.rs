//! An operator's view of the shards, and changes to them. None of this requires a membership.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use zk_recipes_engine::parse_queue;

use super::Shards;
use super::member_info::MemberInfo;
use super::plan::Plan;
use super::planner::{compute_plan, compute_weights};
use crate::time::sleep;
use crate::{Error, Result};

const DRAIN_POLL_INTERVAL: Duration = Duration::from_millis(200);

/// The plan and the actual owners, as [`Shards::get_status`] has read them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ShardsStatus {
    /// The number of shards.
    pub shard_count: usize,
    /// The shards by index, and after them any that a resize has removed and that are still held.
    pub shards: Vec<ShardStatus>,
    /// The live members, sorted by id.
    pub members: Vec<ShardMember>,
}

/// One shard of a [`ShardsStatus`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ShardStatus {
    /// The shard's index.
    pub index: usize,
    /// The member that the plan assigns it to, which may be absent.
    pub planned_owner: Option<String>,
    /// The member that holds its lock. The id is empty if that lock is unreadable.
    pub owner: Option<String>,
}

/// One member of a [`ShardsStatus`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ShardMember {
    /// The id that it joined with.
    pub id: String,
    /// Its host and process id.
    pub host: String,
    /// Its [weight](Shards::with_weight). `None` if it is of a release that has no weights.
    pub weight: Option<u32>,
    /// True after a [`drain`](Shards::drain).
    pub is_drained: bool,
    /// True while it gets no shards because its handlers fail or hang.
    pub is_unhealthy: bool,
}

/// Inspection and administration. These methods use the stored number of shards, and ignore this object's.
impl Shards {
    /// Reads the plan, the members and the holder of each shard's lock. The reads are not atomic.
    ///
    /// # Errors
    /// [`Error::NoNode`] if no member has ever joined.
    pub async fn get_status(&self) -> Result<ShardsStatus> {
        let (plan, _) = self.context.read_plan().await?;
        self.context.check_shard_count(plan.shard_count)?;
        let lock_names = self.context.list_children_or_empty(&self.context.get_locks_path()).await?;
        let mut owners = self.read_owners(lock_names.iter().filter_map(|name| name.parse().ok()).collect()).await?;
        let shares = plan.shares.iter().flat_map(|(id, share)| share.iter().map(move |index| (*index, id.clone())));
        let mut planned_owners: BTreeMap<_, _> = shares.collect();
        let indices: BTreeSet<_> = (0..plan.shard_count).chain(owners.keys().copied()).collect();
        let build_shard =
            |index| ShardStatus { index, planned_owner: planned_owners.remove(&index), owner: owners.remove(&index) };
        let shards = indices.into_iter().map(build_shard).collect();
        let build_member = |(id, MemberInfo { host, weight, is_drained, is_unhealthy, .. })| ShardMember {
            id,
            host,
            weight,
            is_drained,
            is_unhealthy,
        };
        let members = self.context.read_members().await?.into_iter().map(build_member).collect();
        Ok(ShardsStatus { shard_count: plan.shard_count, shards, members })
    }

    /// Returns the holder of each of the shards `indices` that has one.
    async fn read_owners(&self, indices: Vec<usize>) -> Result<BTreeMap<usize, String>> {
        let zk = &self.context.zk;
        let listings = zk.children_many(indices.iter().map(|index| self.context.get_lock_path(*index))).await?;
        let mut holder_paths = BTreeMap::new();
        for (index, listing) in indices.into_iter().zip(listings) {
            let names = match listing {
                Err(Error::NoNode { .. }) => continue,
                names => names?,
            };
            if let Some(first) = parse_queue(names.iter().map(String::as_str)).first() {
                holder_paths.insert(index, self.context.get_lock_path(index).child(&first.name));
            }
        }
        let nodes = zk.get_many(holder_paths.values()).await?;
        let holders =
            holder_paths.into_keys().zip(nodes).filter(|(_, node)| !matches!(node, Err(Error::NoNode { .. })));
        let get_id = |node: crate::NodeData| String::from_utf8_lossy(&node.data).into_owned();
        Ok(holders.map(|(index, node)| (index, node.map(get_id).unwrap_or_default())).collect())
    }

    /// Changes the number of shards to `shard_count` while the members run, and returns once the new plan is stored.
    ///
    /// The owners of removed shards are asked to release them. A process that is configured with an earlier number can
    /// still join. The owners change at different times, so do not derive a key's shard from the number of shards.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] if one session could not hold `shard_count` shards, or if a member is of a release
    /// that cannot resize. [`Error::NoNode`] if no member has ever joined.
    pub async fn resize(&self, shard_count: usize) -> Result<()> {
        let context = &self.context;
        context.check_capacity(shard_count)?;
        loop {
            let (old_plan, version) = context.read_plan().await?;
            if old_plan.shard_count == shard_count {
                return Ok(());
            }
            let members = context.read_members().await?;
            context.check_support(&members, "`resize`")?;
            let mut counts = BTreeSet::from_iter(context.read_previous_counts().await?);
            counts.insert(old_plan.shard_count);
            let counts: Vec<_> = counts.iter().map(usize::to_string).collect();
            let absent_ids = old_plan.shares.keys().filter(|id| !members.contains_key(*id)).cloned().collect();
            let plan = compute_plan(&Plan { shard_count, ..old_plan }, &compute_weights(&members), &absent_ids);
            let transaction = context.zk.transaction().set(context.get_plan_path(), plan.to_string(), version);
            match transaction.set_or_create(context.get_previous_counts_path(), counts.join(" ")).idempotent().await {
                Err(Error::Transaction { cause, .. }) if matches!(*cause, Error::BadVersion { .. }) => {}
                Err(Error::Transaction { cause, .. }) => return Err(*cause),
                outcome => return outcome.map(drop),
            }
        }
    }

    /// Moves the shards of the member `id` to the others, and waits until it holds none. It gets no more until it joins
    /// again or is [undrained](Self::undrain), unless only drained members remain.
    ///
    /// # Errors
    /// [`Error::NoNode`] if there is no such member. [`Error::InvalidArgument`] if no other member could take its
    /// shards, or if one is of a release that cannot drain.
    pub async fn drain(&self, id: impl AsRef<str>) -> Result<()> {
        let id = id.as_ref();
        self.set_drained(id, true).await?;
        loop {
            let status = self.get_status().await?;
            // A member that has left can still hold shards, and a rebalance delay reserves them for it.
            let is_member = status.members.iter().any(|member| member.id == id);
            let is_assigned = |shard: &ShardStatus| is_member && shard.planned_owner.as_deref() == Some(id);
            if !status.shards.iter().any(|shard| is_assigned(shard) || shard.owner.as_deref() == Some(id)) {
                return Ok(());
            }
            sleep(DRAIN_POLL_INTERVAL * (1 + status.shard_count as u32 / 1_000)).await;
            // Fails if the drain has become impossible, and repeats it if the member has restarted.
            match self.set_drained(id, true).await {
                Ok(()) | Err(Error::NoNode { .. }) => {}
                Err(error @ Error::InvalidArgument(_)) => return self.undrain(id).await.and(Err(error)),
                Err(error) => return Err(error),
            }
        }
    }

    /// Lets the [drained](Self::drain) member `id` get shards again. Fails with [`Error::NoNode`] if it is absent.
    pub async fn undrain(&self, id: impl AsRef<str>) -> Result<()> {
        self.set_drained(id.as_ref(), false).await
    }

    async fn set_drained(&self, id: &str, is_drained: bool) -> Result<()> {
        let context = &self.context;
        let path = context.get_member_path(id)?;
        loop {
            let node = context.zk.get(&path).await?;
            let info = MemberInfo::parse(&node.data);
            if is_drained {
                let members = context.read_members().await?;
                context.check_support(&members, "`drain`")?;
                if members.iter().all(|(other_id, other)| other_id == id || other.is_drained) {
                    return Err(Error::invalid(format!("cannot drain {path}: no other member could take its shards")));
                }
            }
            if info.is_drained == is_drained {
                return Ok(());
            }
            let data = MemberInfo { is_drained, ..info }.to_string();
            match context.zk.set(&path, data).version(node.stat.version).await {
                Err(Error::BadVersion { .. } | Error::OutcomeUnknown { .. }) => {}
                outcome => return outcome.map(drop),
            }
        }
    }
}
