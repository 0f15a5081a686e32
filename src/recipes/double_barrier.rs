//! A barrier that a number of processes enter together, and leave together.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use futures::StreamExt;
use futures::future::try_join_all;

use super::barrier::wait_until_deleted;
use super::listing::list_children;
use crate::time::{double_delay, sleep, with_timeout};
use crate::{Error, Framework, Result, ZkPath, host_and_pid};

/// The node that a member creates when it observes that `member_count` is reached.
const READY_NODE: &str = "ready";
const MIN_REPEAT_DELAY: Duration = Duration::from_millis(250);
const MAX_REPEAT_DELAY: Duration = Duration::from_secs(10);

/// A barrier whose members start once all have entered, and finish once all are leaving. It can share a path with
/// Curator's `DistributedDoubleBarrier` and kazoo's `DoubleBarrier`. The member count is not stored, so all members
/// must pass the same value.
///
/// # Disconnects, expiry and crashes
/// A wait continues across disconnects, unless it needs a request during an outage that exhausts the retry policy.
///
/// A crashed member stops counting when its session ends. In `enter`, the others then wait for a replacement. In
/// `leave`, they proceed without it and are not notified. If all members crash inside, the next round starts empty.
///
/// A member whose session expires in `enter` registers again in the next session. A member whose session expires inside
/// does not, so that it never counts towards a later round, and its `leave` need not wait for the others.
///
/// # Cancel safety
/// Dropping `enter`, its result or `leave` removes the member, as if it had crashed.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let server = zk_recipes_testkit::Cluster::single().await?;
/// # let zk = zk_recipes::Framework::builder(server.connect_string()).connect().await?;
/// let round = zk.double_barrier("/rounds/1", 2)?;
/// let member = async || round.enter().await?.leave().await;
/// tokio::try_join!(member(), member())?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[doc(alias = "DistributedDoubleBarrier")]
pub struct DoubleBarrier {
    pub(super) zk: Framework,
    pub(super) path: ZkPath,
    pub(super) member_count: usize,
}

/// A member inside a [`DoubleBarrier`].
#[derive(Debug)]
#[must_use = "dropping it leaves without waiting for the others"]
pub struct InsideBarrier {
    barrier: DoubleBarrier,
    node: MemberNode,
}

/// A member's ephemeral node. Dropping it deletes the node in the background.
#[derive(Debug)]
struct MemberNode {
    zk: Framework,
    path: ZkPath,
    may_exist: bool,
}

impl DoubleBarrier {
    /// Waits until the member count is reached. An additional member that enters during a round does not wait.
    pub async fn enter(&self) -> Result<InsideBarrier> {
        let zk = &self.zk;
        let ready_path = self.path.join(READY_NODE)?;
        let mut reconnects = zk.states().skip(1).filter(|state| std::future::ready(state.is_connected()));
        // Watch `ready` before counting, because the first kazoo member to leave deletes it immediately. kazoo also
        // needs a persistent parent.
        let (mut ready_watch, _) = tokio::try_join!(zk.exists(&ready_path).watch(), async {
            if zk.exists(&self.path).await?.is_none() {
                zk.create(&self.path).with_parents().if_absent().await?;
            }
            Ok(())
        })?;
        if ready_watch.0.is_some() && self.delete_ready_if_stale().await? {
            ready_watch = zk.exists(&ready_path).watch().await?;
        }
        let (ready_stat, mut ready_watcher) = ready_watch;
        let path = self.path.join(uuid::Uuid::new_v4().to_string())?;
        let node = MemberNode { zk: zk.clone(), path, may_exist: true };
        node.create().await?;
        while ready_stat.is_none() {
            let (members, _) = self.list_members().await?;
            if members.len() >= self.member_count && self.announce_ready(&node, &members).await? {
                break;
            }
            let (own_stat, own_watcher) = zk.exists(&node.path).watch().await?;
            tokio::select! {
                biased;
                event = &mut ready_watcher => {
                    event?;
                    break;
                }
                // The node was deleted with its session. Recreating it may complete the count.
                () = std::future::ready(()), if own_stat.is_none() => node.create().await?,
                event = own_watcher => {
                    event?;
                }
                // A `ready` that was created and deleted during a disconnect triggers no event.
                Some(_) = reconnects.next() => {}
            }
        }
        Ok(InsideBarrier { barrier: self.clone(), node })
    }

    /// As [`enter`](Self::enter), but withdraws the member and fails with [`Error::Timeout`] after `timeout`.
    pub async fn enter_timeout(&self, timeout: Duration) -> Result<InsideBarrier> {
        with_timeout(timeout, self.enter()).await.ok_or_else(|| Error::Timeout { path: self.path.clone() })?
    }

    /// Creates `ready`. Returns false if `node` is gone: the round may then be over, and the next must not start early.
    async fn announce_ready(&self, node: &MemberNode, members: &BTreeSet<String>) -> Result<bool> {
        let ready = self.path.join(READY_NODE)?;
        let mut transaction = self.zk.transaction().check(&node.path, None).create(&ready, "");
        // A kazoo member deletes `ready` when it starts to leave, which may have happened already. It would then treat
        // a new `ready` as a member, and wait for it. The waiters need only the create event.
        if members.iter().any(|name| is_kazoo_member(name)) {
            transaction = transaction.delete(&ready, None);
        }
        match transaction.idempotent().await {
            Ok(_) => Ok(true),
            Err(Error::Transaction { cause, .. }) => match *cause {
                Error::NodeExists { .. } => Ok(true),
                Error::NoNode { .. } => Ok(false),
                error => Err(error),
            },
            Err(error) => Err(error),
        }
    }

    /// Repeats the event of `ready`, with backoff, while `member` exists. A round with kazoo has no lasting `ready`, so
    /// a member that set its watch late would wait forever once another has left.
    async fn repeat_ready(&self, member: &ZkPath) -> Result<Infallible> {
        let ready = self.path.join(READY_NODE)?;
        let mut delay = MIN_REPEAT_DELAY;
        loop {
            sleep(delay).await;
            delay = double_delay(delay, MIN_REPEAT_DELAY, MAX_REPEAT_DELAY);
            // A failure of any kind is covered by the next repetition, or by the wait for `member`.
            let _ = self.zk.transaction().check(member, None).create(&ready, "").delete(&ready, None).await;
        }
    }

    /// Returns the members' names, and whether `ready` exists.
    async fn list_members(&self) -> Result<(BTreeSet<String>, bool)> {
        let mut names = BTreeSet::from_iter(list_children(&self.zk, &self.path).await?);
        let is_ready = names.remove(READY_NODE);
        Ok((names, is_ready))
    }

    /// Returns the members that are older than `ready`, and so belong to its round. `None` if there is no `ready`.
    async fn list_started_members(&self) -> Result<Option<BTreeSet<String>>> {
        let Some(ready) = self.zk.exists(self.path.join(READY_NODE)?).await? else { return Ok(None) };
        let (names, _) = self.list_members().await?;
        let stats = try_join_all(names.iter().map(async |name| self.zk.exists(self.path.join(name)?).await)).await?;
        let started =
            names.into_iter().zip(stats).filter(|(_, stat)| stat.is_some_and(|stat| stat.czxid < ready.czxid));
        Ok(Some(started.map(|(name, _)| name).collect()))
    }

    /// Deletes a `ready` that is older than every member, and so belongs to an earlier round. Returns true if `ready`
    /// is absent afterwards.
    async fn delete_ready_if_stale(&self) -> Result<bool> {
        match self.list_started_members().await? {
            None => Ok(true),
            Some(started) if started.is_empty() => self.delete_ready().await.map(|()| true),
            Some(_) => Ok(false),
        }
    }

    async fn delete_ready(&self) -> Result<()> {
        self.zk.delete(self.path.join(READY_NODE)?).idempotent().await
    }
}

/// kazoo names its members with 32 hex digits, where Curator and this crate use a UUID with dashes.
fn is_kazoo_member(name: &str) -> bool {
    name.len() == 32 && name.bytes().all(|byte| byte.is_ascii_hexdigit())
}

impl MemberNode {
    async fn create(&self) -> Result<()> {
        self.zk.create(&self.path).data(host_and_pid()).ephemeral().with_parents().if_absent().await.map(drop)
    }

    async fn delete(mut self) -> Result<()> {
        // The name is unique, so the delete can always be repeated.
        match self.zk.transaction().delete(&self.path, None).idempotent().await {
            Ok(_) => {}
            Err(Error::Transaction { cause, .. }) if matches!(*cause, Error::NoNode { .. }) => {}
            Err(Error::Transaction { cause, .. }) => return Err(*cause),
            Err(error) => return Err(error),
        }
        self.may_exist = false;
        Ok(())
    }
}

impl Drop for MemberNode {
    fn drop(&mut self) {
        if self.may_exist {
            self.zk.runtime().spawn(self.zk.delete(&self.path).guaranteed().into_future());
        }
    }
}

impl InsideBarrier {
    /// As [`leave`](Self::leave), but removes the member and fails with [`Error::Timeout`] after `timeout`.
    pub async fn leave_timeout(self, timeout: Duration) -> Result<()> {
        let path = self.barrier.path.clone();
        with_timeout(timeout, self.leave()).await.ok_or(Error::Timeout { path })?
    }

    /// Waits until every member has called `leave` or has lost its session.
    pub async fn leave(self) -> Result<()> {
        let Self { barrier, node } = self;
        let own_name = node.path.name().to_owned();
        let mut node = Some(node);
        // Members that enter after this listing may belong to the next round.
        let (mut round_members, mut is_ready) = barrier.list_members().await?;
        if !round_members.contains(&own_name) {
            // The session has expired, so the others may have left, and be waiting for this member in the next round.
            round_members = barrier.list_started_members().await?.unwrap_or_default();
        }
        let has_kazoo_member = round_members.iter().any(|name| is_kazoo_member(name));
        // As in Curator and kazoo, the first member by name stays until it is alone, and the others wait for it.
        while let (Some(first), Some(last)) = (round_members.first(), round_members.last()) {
            let is_first = *first == own_name;
            let awaited_name = if is_first { last } else { first };
            let is_alone = *awaited_name == own_name;
            if (is_alone || !is_first)
                && let Some(node) = node.take()
            {
                if is_alone {
                    barrier.delete_ready().await?;
                    return node.delete().await;
                }
                node.delete().await?;
            }
            let awaited_path = barrier.path.join(awaited_name)?;
            tokio::select! {
                result = wait_until_deleted(&barrier.zk, &awaited_path) => result?,
                Err(error) = barrier.repeat_ready(&awaited_path), if has_kazoo_member => return Err(error),
            }
            let current_members;
            (current_members, is_ready) = barrier.list_members().await?;
            round_members.retain(|name| current_members.contains(name));
        }
        if is_ready {
            barrier.delete_ready_if_stale().await?;
        }
        Ok(())
    }
}
