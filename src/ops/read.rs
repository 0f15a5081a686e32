//! Reading a node's data, stat or children.

use super::encoding::Encoding;
use super::watcher::{ObservedState, Watcher, read_and_watch};
use super::{awaitable, debug_by_path};
use crate::client::{NoNode, RequestResult, Server, Stat, WatchType};
use crate::error::Result;
use crate::path::ZkPath;
use crate::session::CallError::{Failed, Fatal};
use crate::session::{RequestKind, ResolvedPath};

/// A node's data and stat.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "ChildData")]
pub struct NodeData {
    /// The node's data.
    pub data: Vec<u8>,
    /// The node's stat.
    pub stat: Stat,
}

/// Reads a node. See [`Framework::get`](crate::Framework::get).
#[must_use = "a builder does nothing until it is awaited"]
#[doc(alias = "GetDataBuilder")]
pub struct Get {
    target: Result<ResolvedPath>,
    encoding: Encoding,
}

awaitable!(Get => NodeData);
debug_by_path!(Get, target);

impl Get {
    pub(crate) fn new(target: Result<ResolvedPath>) -> Self {
        Self { target, encoding: Encoding::Plain }
    }

    /// [Decompresses](crate::gzip::decompress) the data, as Curator's option does. Other data is
    /// [`Malformed`](crate::Error::Malformed).
    #[cfg(feature = "gzip")]
    pub fn decompressed(self) -> Self {
        Self { encoding: Encoding::Gzip, ..self }
    }

    async fn run(self) -> Result<NodeData> {
        let target = self.target?;
        let mut call = target.call();
        let path = target.absolute.as_str();
        let read = call.execute(RequestKind::Repeatable, |connection| connection.requests.get_data(path));
        let (stored, stat) = read.await?;
        Ok(NodeData { data: self.encoding.decode(stored, &target.path)?, stat })
    }

    /// Also watches for the node's next change or its deletion.
    #[doc(alias = "watched", alias = "usingWatcher")]
    pub async fn watch(self) -> Result<(NodeData, Watcher)> {
        let target = self.target?;
        let mut call = target.call();
        let path = target.absolute.as_str();
        let read = call.execute(RequestKind::Repeatable, |connection| async move {
            let (stored, stat, watcher) = connection.requests.get_and_watch_data(path).await?;
            Ok((stored, stat, connection.register_watch(watcher)))
        });
        let (stored, stat, registered_watch) = read.await?;
        let node = NodeData { data: self.encoding.decode(stored, &target.path)?, stat };
        let watcher =
            Watcher::new(target.clone(), WatchType::Node, Some(ObservedState::new(stat, &[])), registered_watch);
        Ok((node, watcher))
    }
}

/// Reads a node's stat, if it exists. See [`Framework::exists`](crate::Framework::exists).
#[must_use = "a builder does nothing until it is awaited"]
#[doc(alias = "ExistsBuilder")]
pub struct Exists(pub(crate) Result<ResolvedPath>);

awaitable!(Exists => Option<Stat>);
debug_by_path!(Exists, 0);

impl Exists {
    async fn run(self) -> Result<Option<Stat>> {
        let target = self.0?;
        let path = target.absolute.as_str();
        target.call().execute(RequestKind::Repeatable, |connection| connection.requests.check_stat(path)).await
    }

    /// Also watches for the node's creation, next change or deletion.
    #[doc(alias = "watched", alias = "usingWatcher")]
    pub async fn watch(self) -> Result<(Option<Stat>, Watcher)> {
        let target = &self.0?;
        let (observed, registered_watch) = target
            .call()
            .execute(RequestKind::Repeatable, |connection| {
                read_and_watch(WatchType::Node, connection, &target.absolute)
            })
            .await?;
        Ok((
            observed.map(|observed| observed.stat),
            Watcher::new(target.clone(), WatchType::Node, observed, registered_watch),
        ))
    }
}

/// Lists the names of a node's children, sorted. See [`Framework::children`](crate::Framework::children).
///
/// A namespace's root that has not been created yet has no children.
#[must_use = "a builder does nothing until it is awaited"]
#[doc(alias = "GetChildrenBuilder")]
pub struct Children(pub(crate) Result<ResolvedPath>);

awaitable!(Children => Vec<String>);
debug_by_path!(Children, 0);

impl Children {
    async fn run(self) -> Result<Vec<String>> {
        let target = self.0?;
        let mut call = target.call();
        let path = target.absolute.as_str();
        let read = call.request(RequestKind::Repeatable, |connection| connection.requests.get_children(path));
        let listing = match read.await {
            Ok((names, _)) => Ok(names),
            Err(Failed(error)) => Err(error),
            Err(Fatal(error)) => return Err(error),
        };
        convert_listing(listing, &target.path).map_err(|error| call.convert_error(error))
    }

    /// Also watches for the next child that is added or removed, or for the node's deletion.
    #[doc(alias = "watched", alias = "usingWatcher")]
    pub async fn watch(self) -> Result<(Vec<String>, Watcher)> {
        let target = &self.0?;
        let mut call = target.call();
        let (listing, registered_watch) = call
            .execute(RequestKind::Repeatable, |connection| connection.watch_children(target.absolute.as_str()))
            .await?;
        if listing.is_none() && !target.path.is_root() {
            return Err(call.convert_error(Server(NoNode)));
        }
        let observed = listing.as_ref().map(|(names, stat)| ObservedState::new(*stat, names));
        let names = listing.map(|(names, _)| sort_names(names)).unwrap_or_default();
        Ok((names, Watcher::new(target.clone(), WatchType::Children, observed, registered_watch)))
    }
}

/// Sorts the children of `path`. A missing root of a namespace has none.
pub(super) fn convert_listing(listing: RequestResult<Vec<String>>, path: &ZkPath) -> RequestResult<Vec<String>> {
    match listing {
        Err(Server(NoNode)) if path.is_root() => Ok(Vec::new()),
        listing => listing.map(sort_names),
    }
}

fn sort_names(mut names: Vec<String>) -> Vec<String> {
    names.sort_unstable();
    names
}
