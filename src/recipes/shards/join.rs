//! Checks that a process can join, and starts its member.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::channel::mpsc;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::Shards;
use super::holder::MemberState;
use super::member::MemberTask;
use super::member_info::MemberInfo;
use super::plan::Plan;
use super::plan_writer::PlanWriter;
use super::stream::ShardStream;
use crate::{Error, PersistentNode, Result, ZkPath, host_and_pid};

impl Shards {
    /// Joins as `id`. The member leaves when `stop` is cancelled, which dropping the result does.
    pub(super) async fn start_member(&self, id: &str, stop: CancellationToken) -> Result<ShardStream> {
        let context = &self.context;
        let zk = &context.zk;
        let member_path = context.get_member_path(id)?;
        let shard_count = self.check_requirements().await?;
        let group = zk.group(context.get_members_path())?;
        let (members, plan) = tokio::try_join!(group.members(), zk.node_cache(context.get_plan_path()))?;
        let plan = plan.decode(|data| Plan::parse(data).map(Arc::new));
        let info = MemberInfo {
            host: host_and_pid(),
            weight: Some(self.weight),
            rebalance_delay: self.rebalance_delay,
            ..MemberInfo::default()
        };
        let node = self.create_member_node(member_path, &info).await?;
        let (sender, offers) = mpsc::unbounded();
        let state = Arc::new(MemberState {
            context: context.clone(),
            id: id.into(),
            handover_timeout: self.handover_timeout,
            share: watch::Sender::default(),
            is_plan_stale: watch::Sender::new(false),
            held: watch::Sender::default(),
            health: Default::default(),
            offers: sender,
            last_error_kind: Default::default(),
        });
        let plan_writer = PlanWriter {
            context: context.clone(),
            id: id.into(),
            members,
            plan,
            shard_count,
            configured_count: self.shard_count,
            absence_times: BTreeMap::new(),
        };
        let member_task = zk.runtime().spawn(MemberTask { state, info, node, plan_writer }.run(stop.clone()));
        Ok(ShardStream { offers, stop_guard: stop.drop_guard(), member_task })
    }

    /// Creates the plan if it is missing, and returns its number of shards.
    async fn check_requirements(&self) -> Result<usize> {
        let Self { context, shard_count, weight, .. } = self;
        if *weight == 0 {
            return Err(Error::invalid("`weight` must be at least 1, got 0"));
        }
        let plan_path = context.get_plan_path();
        if context.zk.exists(&plan_path).await?.is_none() {
            context.check_capacity(*shard_count)?;
            context
                .zk
                .create(&plan_path)
                .data(Plan::empty(*shard_count).to_string())
                .with_parents()
                .if_absent()
                .await?;
        }
        let stored_count = context.read_plan().await?.0.shard_count;
        if stored_count != *shard_count && !context.read_previous_counts().await?.contains(shard_count) {
            let path = &context.path;
            let hint = "to change that, call `resize` or run `zkr shards resize`";
            return Err(Error::invalid(format!(
                "{path} has {stored_count} shards, but `shard_count` is {shard_count}: {hint}"
            )));
        }
        context.check_capacity(stored_count)?;
        if *weight != 1 || !self.rebalance_delay.is_zero() {
            context.check_support(&context.read_members().await?, "a weight or a rebalance delay")?;
        }
        self.check_rights().await?;
        Ok(stored_count)
    }

    /// Sends a transaction with a member's writes. Its last step always fails, so it changes nothing.
    async fn check_rights(&self) -> Result<()> {
        let zk = &self.context.zk;
        let plan_path = self.context.get_plan_path();
        let mut new_path = self.context.get_locks_path();
        if zk.exists(&new_path).await?.is_some() {
            new_path = new_path.child("probe");
        }
        let transaction = zk.transaction().set(&plan_path, "", None).create(&new_path, "").create(&new_path, "");
        match transaction.idempotent().await {
            Err(Error::Transaction { cause, .. }) if matches!(*cause, Error::NoAuth { .. }) => Err(*cause),
            Ok(_) | Err(Error::Transaction { .. }) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// The node keeps the flag `drained` as others write it.
    async fn create_member_node(&self, path: ZkPath, info: &MemberInfo) -> Result<PersistentNode> {
        let is_drained = AtomicBool::new(false);
        let merge = move |own_data: &[u8], external_data: Option<&[u8]>| {
            if let Some(data) = external_data {
                is_drained.store(MemberInfo::parse(data).is_drained, Ordering::Relaxed);
            }
            let info = MemberInfo { is_drained: is_drained.load(Ordering::Relaxed), ..MemberInfo::parse(own_data) };
            info.to_string().into_bytes()
        };
        self.context.zk.persistent_node(path, info.to_string()).merge_external_writes(merge).await
    }
}
