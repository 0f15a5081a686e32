//! The recipes. Those that `tests/public_api.rs` lists use only the crate's public API.

mod barrier;
mod batcher;
mod constructors;
mod counter;
#[cfg(feature = "json")]
mod discovery;
mod double_barrier;
mod election;
mod group;
mod keyed;
mod listing;
mod multi_lock;
mod mutex;
mod persistent_node;
mod rw_lock;
mod semaphore;
mod sequence;
mod shards;
mod supervision;
mod update;
mod work_queue;

pub use barrier::Barrier;
pub use counter::{Counter, CounterValue};
#[cfg(feature = "tower")]
pub use discovery::ServiceChanges;
#[cfg(feature = "json")]
pub use discovery::{Discovery, Payload, Registration, Service, ServiceInstance, ServiceQuery, SpringPayload};
pub use double_barrier::{DoubleBarrier, InsideBarrier};
pub use election::{Election, Leader, Leadership};
pub use group::{Group, Member, Members};
pub use keyed::{KeyedMutex, KeyedRwLock};
pub use multi_lock::{MultiGuard, MultiLock};
pub use mutex::Mutex;
pub use persistent_node::{PersistentNode, PersistentNodeBuilder};
pub use rw_lock::RwLock;
pub use semaphore::Semaphore;
pub use shards::{Shard, ShardMember, ShardStatus, ShardStream, Shards, ShardsStatus};
pub use work_queue::{ItemState, Put, QueueStats, QueuedItem, Task, TaskTransaction, WorkQueue};
