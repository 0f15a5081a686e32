//! Leader election.

mod runner;
mod schedule;

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use zk_recipes_engine::{QueueConfig, QueueEntry, Scheme, is_parked_candidate, parse_queue};
use zk_recipes_policies::{FairnessPolicy, Mode};

use crate::cache::{OneshotReader, ReadFuture, Staleness, Watch, spawn_cache_task};
use crate::client::{NoAuth, Server};
use crate::error::Result;
use crate::framework::Framework;
use crate::lock::{
    Guard, IncompatibleNode, LEASES, Participant, REVOCATION_REQUEST, RawLock, filter_out_persistent_children,
    find_incompatible_node, participants, watch_candidate,
};
use crate::session::{CHECK_INTERVAL, Connection, NodeReading, RequestKind, ResolvedPath};

/// Elects one leader at a time, in order of arrival unless it has a [policy](Self::with_policy). It shares a path with
/// Curator's `LeaderLatch`. A service campaigns with [`run`](Self::run) or [`run_periodic`](Self::run_periodic).
///
/// # Disconnects and expiry
/// A leader keeps its leadership during a disconnect that ends within the lease. Otherwise its guard is lost before
/// another candidate can lead; drop its [`Leadership`] and campaign again. A candidate keeps its queue position during
/// a disconnect, is queued again after a session expiry, and fails if a single outage exhausts the retry policy.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let server = zk_recipes_testkit::Cluster::single().await?;
/// # let zk = zk_recipes::Framework::builder(server.connect_string()).connect().await?;
/// let election = zk.election("/leader")?;
/// let leader = election.campaign("host-1").await?;
/// assert_eq!(election.leader().await?.as_deref(), Some("host-1"));
/// leader.resign().await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[doc(alias = "LeaderLatch", alias = "LeaderSelector")]
pub struct Election {
    pub(super) zk: Framework,
    pub(super) lock: RawLock,
}

/// An acquired leadership: a [`Guard`], with its token, loss signal and guarded writes. Dropping it resigns.
#[derive(Debug)]
#[must_use = "dropping the leadership resigns at once"]
pub struct Leadership {
    guard: Guard,
    config: QueueConfig,
}

/// The current leader, as seen by an observer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Leader {
    id: Option<String>,
    stale: bool,
    incompatible_node: Option<IncompatibleNode>,
}

impl Election {
    /// Orders this object's candidates by `policy` instead of by arrival. All processes should use the same policy. If
    /// its name is invalid, every campaign fails with [`InvalidArgument`](crate::Error::InvalidArgument).
    ///
    /// A policy never deposes a leader. The leader learns of a preferred candidate from [`Leadership::outranked`].
    #[must_use]
    pub fn with_policy(self, policy: impl FairnessPolicy) -> Self {
        Self { lock: self.lock.with_queue(|queue| queue.set_policy(Arc::new(policy))), ..self }
    }

    /// Sets the [priority](crate::Contender::priority) of this object's candidates. It has an effect only under a
    /// policy that uses it, such as [`PriorityFirst`](crate::PriorityFirst).
    #[must_use]
    pub fn with_priority(self, priority: i32) -> Self {
        Self { lock: self.lock.with_queue(|queue| queue.priority = priority), ..self }
    }

    /// Joins the election as the candidate `id`, and waits to become the leader.
    ///
    /// # Cancel safety
    /// Dropping the future withdraws the candidate, and leaves no node.
    #[doc(alias = "await")]
    pub async fn campaign(&self, id: impl AsRef<str>) -> Result<Leadership> {
        let guard = self.create_candidate_lock(id.as_ref()).acquire(Mode::Write).await?;
        Ok(self.create_leadership(guard))
    }

    /// Like [`campaign`](Self::campaign), but fails with [`Timeout`](crate::Error::Timeout) after `timeout`, including
    /// retries. If `timeout` is zero, behaves as [`try_campaign`](Self::try_campaign), but returns that error instead
    /// of `None`.
    pub async fn campaign_timeout(&self, id: impl AsRef<str>, timeout: Duration) -> Result<Leadership> {
        let guard = self.create_candidate_lock(id.as_ref()).acquire_timeout(Mode::Write, timeout).await?;
        Ok(self.create_leadership(guard))
    }

    /// Like [`campaign`](Self::campaign), but returns `None` instead of waiting if there is another candidate.
    pub async fn try_campaign(&self, id: impl AsRef<str>) -> Result<Option<Leadership>> {
        let guard = self.create_candidate_lock(id.as_ref()).try_acquire(Mode::Write).await?;
        Ok(guard.map(|guard| self.create_leadership(guard)))
    }

    /// Returns the candidates in order, with their nodes and sessions. [`candidates`](Self::candidates) returns only
    /// ids.
    pub async fn participants(&self) -> Result<Vec<Participant>> {
        participants(self.lock.lock_path()).await
    }

    fn create_leadership(&self, guard: Guard) -> Leadership {
        Leadership { guard, config: self.lock.queue().config.clone() }
    }

    fn create_candidate_lock(&self, id: &str) -> RawLock {
        self.lock.clone().with_queue(|queue| queue.data = id.as_bytes().into())
    }

    /// Returns the id of the first candidate, which is the leader or is about to be granted the leadership. The id is
    /// empty if a [revocation](crate::Framework::revoke) has replaced it, and the candidate has not restored it within
    /// two seconds.
    ///
    /// # Errors
    /// [`IncompatibleContender`](crate::Error::IncompatibleContender) if another kind of recipe is in use on the path,
    /// such as Curator's `LeaderSelector`. This also applies to [`follow`](Self::follow) and
    /// [`candidates`](Self::candidates).
    #[doc(alias = "getLeader")]
    pub async fn leader(&self) -> Result<Option<String>> {
        let lock_path = self.lock.lock_path();
        let (leader, _) =
            lock_path.call().execute(RequestKind::Repeatable, |connection| read_leader(connection, lock_path)).await?;
        self.check_compatible(leader.incompatible_node)?;
        Ok(leader.id)
    }

    /// Watches the leader without joining the election. While another kind of recipe uses the path, the value is stale.
    pub async fn follow(&self) -> Result<Watch<Leader>> {
        let leader = spawn_cache_task(self.lock.lock_path().clone(), OneshotReader::new(read_leader)).await?;
        self.check_compatible(leader.get().incompatible_node)?;
        Ok(leader)
    }

    /// Returns the ids of the leader and then of the other candidates, in queue order. Those that a policy has parked
    /// come last, in order of arrival.
    #[doc(alias = "getParticipants")]
    pub async fn candidates(&self) -> Result<Vec<String>> {
        let candidates = participants(self.lock.lock_path()).await?;
        self.check_compatible(
            candidates.iter().find_map(|candidate| to_incompatible_node(&candidate.node, candidate.scheme)),
        )?;
        let ids = try_join_all(candidates.into_iter().map(|candidate| self.resolve_id(candidate))).await?;
        Ok(ids.into_iter().flatten().map(|id| String::from_utf8_lossy(&id).into()).collect())
    }

    /// Returns `None` if the candidate has left.
    async fn resolve_id(&self, candidate: Participant) -> Result<Option<Vec<u8>>> {
        if candidate.data != REVOCATION_REQUEST {
            return Ok(Some(candidate.data));
        }
        let node = self.lock.lock_path().child(&candidate.node);
        let mut call = node.call();
        let read =
            call.execute(RequestKind::Repeatable, |connection| watch_candidate(connection, node.absolute.as_str()));
        Ok(match read.await?.0 {
            NodeReading::Present(data, _) => Some(data),
            NodeReading::Unreadable => Some(Vec::new()),
            NodeReading::Absent => None,
        })
    }

    fn check_compatible(&self, incompatible_node: Option<IncompatibleNode>) -> Result<()> {
        match incompatible_node {
            Some(node) => Err(node.into_error(&self.lock.lock_path().path)),
            None => Ok(()),
        }
    }
}

/// Returns `None` if `node` is an election's. A parked node has no `scheme`, and that of a lock is reported as a
/// read-write lock's.
fn to_incompatible_node(node: &str, scheme: Option<Scheme>) -> Option<IncompatibleNode> {
    let parked_scheme = if is_parked_candidate(node) { Scheme::CuratorLatch } else { Scheme::CuratorReadWrite };
    let scheme = scheme.unwrap_or(parked_scheme);
    (scheme != Scheme::CuratorLatch).then(|| IncompatibleNode { node: node.into(), scheme })
}

/// Reads the leader and watches only its node, so that other candidates joining or leaving wake no observer.
fn read_leader(connection: Arc<Connection>, lock_path: &ResolvedPath) -> ReadFuture<'_, Leader> {
    Box::pin(async move {
        loop {
            let (listing, watch) = connection.clone().watch_children(lock_path.absolute.as_str()).await?;
            let mut names = listing.map(|(names, _)| names).unwrap_or_default();
            filter_out_persistent_children(&connection.requests, &lock_path.absolute, &mut names).await?;
            let queue = parse_queue(names.iter().map(String::as_str));
            let incompatible_node =
                match queue.iter().find_map(|QueueEntry { name, scheme, .. }| to_incompatible_node(name, *scheme)) {
                    None => find_incompatible_node(&connection.requests, &lock_path.absolute, &names).await?,
                    found => found,
                };
            let Some(first) = queue.first().filter(|first| first.is_unblocked && incompatible_node.is_none()) else {
                // A semaphore's leases are children of `leases`, which this watch does not cover.
                let watch = if names.iter().any(|name| name == LEASES) {
                    connection.recheck_after(CHECK_INTERVAL)
                } else {
                    watch
                };
                return Ok((Leader { id: None, stale: incompatible_node.is_some(), incompatible_node }, watch));
            };
            match watch_candidate(connection.clone(), lock_path.absolute.child(&first.name).as_str()).await? {
                (NodeReading::Present(data, _), watch) => {
                    let id = Some(String::from_utf8_lossy(&data).into());
                    return Ok((Leader { id, stale: false, incompatible_node }, watch));
                }
                (NodeReading::Absent, _) => {}
                (NodeReading::Unreadable, _) => return Err(Server(NoAuth)),
            }
        }
    })
}

impl fmt::Debug for Election {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Election").field(&self.lock.lock_path().path).finish()
    }
}

impl Leadership {
    fn share(&self) -> Self {
        Self { guard: self.guard.share(), config: self.config.clone() }
    }

    /// Resolves when a candidate waits that the election's [policy](Election::with_policy) prefers to this leader. The
    /// leadership is still held, and the leader decides when to [`resign`](Self::resign).
    ///
    /// Also resolves when [`lost`](Guard::lost) does, and if listing the election's path is no longer permitted. Lists
    /// that path on the first poll, and again whenever a candidate is added or removed.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let server = zk_recipes_testkit::Cluster::single().await?;
    /// # let zk = zk_recipes::Framework::builder(server.connect_string()).connect().await?;
    /// let election = zk.election("/leader")?.with_policy(zk_recipes::PriorityFirst);
    /// let fallback = election.campaign("remote-region").await?;
    /// let preferred = tokio::spawn(async move { election.with_priority(10).campaign("home-region").await });
    /// fallback.outranked().await;
    /// fallback.resign().await?;
    /// let leadership = preferred.await??;
    /// # Ok(()) }
    /// ```
    pub fn outranked(&self) -> impl Future<Output = ()> + Send + 'static + use<> {
        self.guard.wait_until_outranked(self.config.clone())
    }

    /// Releases the leadership, as [`Guard::release`] does.
    #[doc(alias = "close")]
    pub async fn resign(self) -> Result<()> {
        self.guard.release().await
    }
}

impl Deref for Leadership {
    type Target = Guard;

    fn deref(&self) -> &Guard {
        &self.guard
    }
}

impl From<Leadership> for Guard {
    fn from(leadership: Leadership) -> Self {
        leadership.guard
    }
}

impl Leader {
    /// Returns the leader's id, or `None` if there is no leader.
    pub fn id(&self) -> Option<&str> {
        self.id.as_deref()
    }

    /// Returns true if a change may have been missed, because the connection is down or the handle is closed.
    pub fn is_stale(&self) -> bool {
        self.stale
    }
}

impl Staleness for Leader {
    fn is_stale(&self) -> bool {
        self.stale
    }

    fn set_stale(&mut self, is_stale: bool) {
        self.stale = is_stale;
    }
}
