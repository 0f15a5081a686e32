//! Caches of nodes and subtrees, the [`Watch`] combinators that derive values from them, and persistent watches.

mod multi_node;
mod node;
mod persistent_watch;
mod snapshot;
mod task;
mod tree;
mod watch;

pub use multi_node::MultiNodeCache;
pub(crate) use multi_node::start_multi_node_cache;
pub use node::NodeCache;
pub(crate) use node::start_node_cache;
pub use persistent_watch::{PersistentWatch, PersistentWatchBuilder, WatchEvent};
pub use snapshot::{NodeState, Snapshot};
pub(crate) use task::{OneshotReader, ReadFuture, spawn_cache_task};
pub use tree::{Tree, TreeCache, TreeCacheBuilder, TreeEvent};
pub(crate) use watch::{Callback, Staleness, spawn_listener};
pub use watch::{DecodeError, Decoded, InvalidData, InvalidValue, Listener, Subscription, Watch, WatchSender};
