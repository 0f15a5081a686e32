//! Group membership.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::{Error, Framework, PersistentNode, Result, Snapshot, TreeCache, Watch, ZkPath};

/// A set of live processes, each with an id and data. It can share a path with Curator's `GroupMember`.
///
/// Do not use a path of Curator's service discovery, whose queries fail on a member whose data is not its JSON.
///
/// # Disconnects and expiry
/// A member stays listed until its session ends, and is recreated in the next session: see [`PersistentNode`].
/// During an outage, [`Members`] retains its last list and reports it as stale: see [`TreeCache`].
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let server = zk_recipes_testkit::Cluster::single().await?;
/// # let zk = zk_recipes::Framework::builder(server.connect_string()).connect().await?;
/// let group = zk.group("/groups/billing")?;
/// let _membership = group.join("host-1", "127.0.0.1:8080").await?;
///
/// let members = group.members().await?;
/// assert_eq!(members.round_robin().unwrap().data(), b"127.0.0.1:8080");
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[doc(alias = "GroupMember")]
pub struct Group {
    pub(super) zk: Framework,
    pub(super) path: ZkPath,
}

impl Group {
    /// Registers the member `id` with `data`, until the result is dropped or closed. Cancelling the call leaves no
    /// node.
    ///
    /// # Errors
    /// As [`Framework::persistent_node`](crate::Framework::persistent_node), or if `id` is not one path segment.
    pub async fn join(&self, id: impl AsRef<str>, data: impl AsRef<[u8]>) -> Result<PersistentNode> {
        let id = id.as_ref();
        if id.is_empty() || id.contains('/') {
            return Err(Error::InvalidArgument(format!("the member id {id:?} must be one path segment")));
        }
        self.zk.persistent_node(self.path.join(id)?, data).await
    }

    /// Watches the members without joining the group. Returns once they are loaded.
    #[doc(alias = "getCurrentMembers")]
    pub async fn members(&self) -> Result<Members> {
        let cache = self.zk.tree_cache(&self.path).max_depth(1).await?;
        let path = self.path.clone();
        if cache.get().get(&path).is_some_and(|node| node.data().is_none()) {
            return Err(Error::NoAuth { path });
        }
        let to_member = |(path, node): (&ZkPath, &Snapshot)| Member { path: path.clone(), node: node.clone() };
        // The tree has one level, so every node after the root is a member.
        let list = cache.map(move |tree| tree.iter().skip(1).map(to_member).collect()).distinct();
        let next_index = Arc::new(AtomicUsize::new(fastrand::usize(..1 << 16)));
        Ok(Members { cache, list, next_index })
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Group").field(&self.path).finish()
    }
}

/// One member of a [`Group`]. Cheap to clone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    path: ZkPath,
    node: Snapshot,
}

impl Member {
    /// Returns the id that the member joined with.
    pub fn id(&self) -> &str {
        self.path.name()
    }

    /// Returns the path of the member's node.
    pub fn path(&self) -> &ZkPath {
        &self.path
    }

    /// Returns the member's data, which is empty without READ permission.
    pub fn data(&self) -> &[u8] {
        self.node.data().unwrap_or_default()
    }
}

/// The live members of a [`Group`]. No method does I/O. Clones share the round-robin index.
#[derive(Clone, Debug)]
pub struct Members {
    cache: TreeCache,
    list: Watch<Arc<[Member]>>,
    next_index: Arc<AtomicUsize>,
}

impl Members {
    /// Returns all members, sorted by id.
    pub fn all(&self) -> Arc<[Member]> {
        self.list.get()
    }

    /// Returns the next member in round-robin order, or `None` if the group is empty.
    pub fn round_robin(&self) -> Option<Member> {
        let members = self.all();
        let index = self.next_index.fetch_add(1, Ordering::Relaxed).checked_rem(members.len())?;
        members.get(index).cloned()
    }

    /// Returns a random member, or `None` if the group is empty.
    pub fn random(&self) -> Option<Member> {
        fastrand::choice(self.all().iter()).cloned()
    }

    /// Returns true if changes may have been missed, because the connection is down or the handle is closed.
    pub fn is_stale(&self) -> bool {
        self.cache.get().is_stale()
    }

    /// Returns [`all`](Self::all) as a [`Watch`], to wait on, stream or combine.
    pub fn watch(&self) -> &Watch<Arc<[Member]>> {
        &self.list
    }
}
