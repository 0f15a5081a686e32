//! The code shared by locks, elections and semaphores: the driver that connects the engine to ZooKeeper, and the guard.

mod acquire;
mod acquire_state;
mod cache_registry;
mod cached;
mod claim;
mod contention;
mod driver;
mod eviction;
mod failures;
mod gate;
mod guard;
mod incompatible;
mod participant;
mod raw_lock;
mod registry;
mod revocation;
mod slow_acquire;
mod tenant;
mod token;
mod weak_guard;

pub(crate) use acquire::Recipe;
pub use acquire::host_and_pid;
pub use guard::{Guard, GuardState};
pub(crate) use incompatible::{IncompatibleNode, LEASES, filter_out_persistent_children, find_incompatible_node};
pub use participant::Participant;
pub(crate) use participant::{is_own_contender, participants};
pub(crate) use raw_lock::{LockRegistry, RawLock, acquire_or_time_out};
pub(crate) use revocation::{REVOCATION_REQUEST, revoke, watch_candidate};
pub use token::FencingToken;
pub(crate) use weak_guard::WeakGuard;
