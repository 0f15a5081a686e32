//! [`Watch`]: an observable value.

mod cell;
mod combine;
mod decode;
#[cfg(feature = "gzip")]
mod decompress;
mod fallible;
mod graph;
mod listener;
#[cfg(feature = "json")]
mod merge;
mod source;
mod synchronizer;

use std::fmt;
use std::sync::Arc;

use futures::StreamExt;
use futures::stream::{self, BoxStream};

use self::cell::{Cell, Cursor};
pub use self::decode::{DecodeError, Decoded, InvalidData};
pub use self::fallible::InvalidValue;
use self::graph::{Node, Timing};
pub(crate) use self::listener::{Callback, spawn_listener};
pub use self::listener::{Listener, Subscription};
pub(super) use self::source::Publisher;
pub(crate) use self::source::Staleness;
pub use self::source::WatchSender;
pub(super) use self::synchronizer::{SyncRequests, Synchronizer};
use crate::error::{Error, Result};

/// The latest value of a cache, or a value derived from caches. Cheap to clone.
///
/// Derived values need no task: they are recomputed when read, at most once per change, so they never lag behind their
/// inputs. Dropping the last handle, stream and listener frees the underlying caches.
///
/// Once its [`Framework`](crate::Framework) is closed, or the framework's runtime has shut down, it retains its last
/// value and is stale, and its streams end.
pub struct Watch<T> {
    pub(in crate::cache) node: Arc<Node>,
    pub(in crate::cache) cell: Cell<T>,
}

impl<T: Clone + Send + Sync + 'static> Watch<T> {
    /// Returns the current value, and a cursor for later values.
    pub(in crate::cache) fn open_cursor(&self) -> (T, Cursor<T>) {
        self.node.refresh();
        self.cell.open_cursor()
    }

    /// Returns a clone of the current value. Does no I/O. If cloning is expensive, watch `map(Arc::new)` instead.
    #[doc(alias = "getCurrentData")]
    pub fn get(&self) -> T {
        self.node.refresh();
        self.cell.read(T::clone)
    }

    /// Returns once the value reflects everything that any client committed before this call. It costs an empty write
    /// per connection, and a read per node cache. A tree cache applies its pending events instead, and so can still
    /// lack a change that the server does not report, such as one of an ACL.
    ///
    /// # Errors
    /// [`Error::ConnectionLoss`] if an outage outlasts the retry policy of an underlying cache, [`Error::Closed`] if
    /// its handle is closed, or the error of its read.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let server = zk_recipes_testkit::Cluster::single().await?;
    /// # let zk = zk_recipes::Framework::builder(server.connect_string()).connect().await?;
    /// let is_paused = zk.node_cache("/paused").await?.map(|node| node.data().is_some());
    /// zk.create("/paused").await?;
    /// is_paused.sync().await?;
    /// assert!(is_paused.get());
    /// # Ok(()) }
    /// ```
    pub async fn sync(&self) -> Result<()> {
        Synchronizer::sync_all(&self.node.collect_synchronizers()).await
    }

    /// Returns true if any cache that the value derives from may have missed changes. Does no I/O.
    pub fn is_stale(&self) -> bool {
        self.node.refresh();
        self.node.is_stale()
    }

    /// Returns a stream of the current value and each later one. A slow consumer skips to the latest.
    pub fn stream(&self) -> BoxStream<'static, T> {
        let (first, cursor) = self.open_cursor();
        let later = stream::unfold((self.node.clone(), cursor), async |(node, mut cursor)| {
            let value = loop {
                let changed = node.changed.notified();
                node.refresh();
                match (node.has_ended(), cursor.next()) {
                    (_, Some(value)) => break value,
                    (true, None) => return None,
                    (false, None) => changed.await,
                }
            };
            Some((value, (node, cursor)))
        });
        stream::iter([first]).chain(later).fuse().boxed()
    }

    /// Returns the first value that satisfies `predicate`, starting with the current one.
    ///
    /// # Errors
    /// [`Error::Closed`] if the handle is closed first.
    pub async fn wait_for(&self, mut predicate: impl FnMut(&T) -> bool) -> Result<T> {
        let mut matches = self.stream().filter(|value| std::future::ready(predicate(value)));
        matches.next().await.ok_or(Error::Closed)
    }

    /// Returns a tokio receiver of the current value and each later one, which is as current as this watch. It keeps
    /// the underlying caches running until its last clone is dropped, and is closed when their handle is.
    ///
    /// A borrow of the receiver blocks the caches' tasks, so do not hold one across an `await`.
    ///
    /// # Panics
    /// Panics if called outside a tokio runtime.
    pub fn to_tokio_watch(&self) -> tokio::sync::watch::Receiver<T> {
        let (initial, mut cursor) = self.open_cursor();
        let (sender, receiver) = tokio::sync::watch::channel(initial);
        let value_sender = sender.clone();
        let forwarder = Watch::derive([self], Timing::OnWrite, (), move |()| {
            cursor.map_next(|value| value_sender.send_replace(value));
            None
        });
        tokio::spawn(async move {
            tokio::select! {
                () = sender.closed() => {}
                _ = forwarder.wait_for(|()| false) => {}
            }
        });
        receiver
    }

    /// Calls `callback` with the items of [`stream`](Self::stream), one at a time, in a task of its own.
    ///
    /// ```
    /// # fn mirror(zk: zk_recipes::Framework, cache: zk_recipes::NodeCache) {
    /// let subscription = cache.listen(move |node| {
    ///     let zk = zk.clone();
    ///     async move {
    ///         let _ = zk.set("/mirror", node.data().unwrap_or_default()).await;
    ///     }
    /// });
    /// # }
    /// ```
    ///
    /// # Panics
    /// Panics if called outside a tokio runtime.
    pub fn listen<Fut: Future<Output = ()> + Send>(
        &self,
        callback: impl FnMut(T) -> Fut + Send + 'static,
    ) -> Subscription {
        self.add_listener(Callback(callback))
    }

    /// As [`listen`](Self::listen), for a stateful `listener`.
    #[doc(alias = "addListener")]
    pub fn add_listener(&self, listener: impl Listener<T>) -> Subscription {
        spawn_listener(self.stream(), listener)
    }
}

impl<T> Clone for Watch<T> {
    fn clone(&self) -> Self {
        Self { node: self.node.clone(), cell: self.cell.clone() }
    }
}

impl<T: fmt::Debug> fmt::Debug for Watch<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.node.refresh();
        self.cell.read(|value| f.debug_tuple("Watch").field(value).finish())
    }
}
