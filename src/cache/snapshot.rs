//! The cached state of one node.

use std::borrow::Cow;
use std::sync::Arc;

use super::watch::Staleness;
use crate::client::{NoAuth, NoNode, RequestResult, Server, Stat};
use crate::error::Result;
use crate::path::ZkPath;
use crate::session::NodeReading;

/// Whether a node exists and is readable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeState {
    /// The node exists, and was read.
    Present,
    /// The node does not exist.
    Absent,
    /// The node's ACL denies this client read access.
    Unreadable,
}

/// The last observed state of a node. Cloning does not copy the data.
#[derive(Clone, Debug, PartialEq, Eq)]
#[doc(alias = "ChildData")]
pub struct Snapshot {
    path: ZkPath,
    node: Option<Arc<PresentNode>>,
    state: NodeState,
    pub(super) stale: bool,
}

#[derive(Debug, PartialEq, Eq)]
struct PresentNode {
    data: StoredData,
    stat: Stat,
}

/// A node's data, or the reason that a snapshot lacks it.
pub(super) type StoredData = Result<Vec<u8>, Cow<'static, str>>;

impl Snapshot {
    /// Returns the node's path, in the namespace of the handle that read it.
    pub fn path(&self) -> &ZkPath {
        &self.path
    }

    /// Returns the node's data, if it is [present](NodeState::Present). A tree cache
    /// [without data](crate::TreeCacheBuilder::without_data) has none.
    pub fn data(&self) -> Option<&[u8]> {
        self.stored_data()?.as_deref().ok()
    }

    /// Returns the node's stat at the time its data was read, if it is [present](NodeState::Present). Changes to its
    /// children or its ACL do not refresh the stat.
    pub fn stat(&self) -> Option<&Stat> {
        self.node.as_ref().map(|node| &node.stat)
    }

    /// Returns whether the node is present, absent or unreadable.
    pub fn state(&self) -> NodeState {
        self.state
    }

    /// Returns true if changes may have been missed, because the connection is down or the handle is closed.
    pub fn is_stale(&self) -> bool {
        self.stale
    }
}

/// Constructors of synthetic snapshots, to test a pipeline through [`Watch::channel`](crate::Watch::channel). Each
/// fails if `path` is invalid.
impl Snapshot {
    /// Returns a snapshot of a node that has `data`. All fields of its stat except `data_length` are zero.
    pub fn present(path: impl AsRef<str>, data: impl AsRef<[u8]>) -> Result<Self> {
        let data = data.as_ref().to_vec();
        let stat = Stat {
            czxid: 0,
            mzxid: 0,
            pzxid: 0,
            ctime: 0,
            mtime: 0,
            version: 0,
            cversion: 0,
            aversion: 0,
            ephemeral_owner: 0,
            data_length: data.len().try_into().unwrap_or(i32::MAX),
            num_children: 0,
        };
        Ok(Self::new(ZkPath::new(path)?, NodeReading::Present(data, stat)))
    }

    /// Returns a snapshot of a node that does not exist.
    pub fn absent(path: impl AsRef<str>) -> Result<Self> {
        Ok(Self::new(ZkPath::new(path)?, NodeReading::Absent))
    }

    /// Returns a snapshot of a node whose ACL denies reading.
    pub fn unreadable(path: impl AsRef<str>) -> Result<Self> {
        Ok(Self::new(ZkPath::new(path)?, NodeReading::Unreadable))
    }

    /// Returns this snapshot with [`is_stale`](Self::is_stale) set to `stale`.
    #[must_use]
    pub fn with_stale(self, stale: bool) -> Self {
        Self { stale, ..self }
    }
}

impl Snapshot {
    pub(super) fn new(path: ZkPath, reading: NodeReading) -> Self {
        match reading {
            NodeReading::Present(data, stat) => Self::from_parts(path, Ok(data), stat),
            NodeReading::Absent => Self { path, node: None, state: NodeState::Absent, stale: false },
            NodeReading::Unreadable => Self { path, node: None, state: NodeState::Unreadable, stale: false },
        }
    }

    pub(super) fn from_parts(path: ZkPath, data: StoredData, stat: Stat) -> Self {
        Self { path, node: Some(Arc::new(PresentNode { data, stat })), state: NodeState::Present, stale: false }
    }

    /// Converts the `result` of reading the node at `path`. Fails unless it shows the node's state.
    pub(super) fn from_read(path: ZkPath, result: RequestResult<(Vec<u8>, Stat)>) -> RequestResult<Self> {
        let reading = match result {
            Ok((data, stat)) => NodeReading::Present(data, stat),
            Err(Server(NoNode)) => NodeReading::Absent,
            Err(Server(NoAuth)) => NodeReading::Unreadable,
            Err(error) => return Err(error),
        };
        Ok(Self::new(path, reading))
    }

    /// Returns `None` unless the node is present.
    pub(super) fn stored_data(&self) -> Option<&StoredData> {
        self.node.as_ref().map(|node| &node.data)
    }

    pub(super) fn into_absent(self) -> Self {
        Self { node: None, state: NodeState::Absent, ..self }
    }
}

impl Staleness for Snapshot {
    fn is_stale(&self) -> bool {
        self.stale
    }

    fn set_stale(&mut self, is_stale: bool) {
        self.stale = is_stale;
    }
}

impl Staleness for Vec<Snapshot> {
    fn is_stale(&self) -> bool {
        self.iter().any(Snapshot::is_stale)
    }

    fn set_stale(&mut self, is_stale: bool) {
        for snapshot in self {
            snapshot.stale = is_stale;
        }
    }
}
