//! The queue protocol that locks, elections and semaphores share, as a state machine. Its inputs are responses and
//! watch events, and its outputs are requests. It does no I/O, reads no clock and is not async.
//!
//! The driver in `zk-recipes` connects a [`Coordinator`] to ZooKeeper. Applications need only the simulation, which is
//! exported as `zk_recipes::check`; the rest may change in any release. That crate's `docs/architecture.md` defines the
//! terms.

#![forbid(unsafe_code)]

mod batching;
mod cached;
mod candidates;
#[cfg(any(test, feature = "proptest"))]
pub mod check;
mod config;
mod contenders;
mod coordinator;
mod decision;
mod grant;
mod identities;
mod listing;
mod local;
mod names;
mod parent;
mod parking;
mod protocol;
mod queue_head;
mod requests;
mod schemes;
mod view;
mod watches;
mod writes;
mod yield_order;

pub use batching::count_batchable_writes;
pub use cached::{CacheAction, CacheConfig, CacheScheduler};
pub use candidates::{has_preferred_successor, is_outranked};
pub use config::{QueueConfig, validate_policy_name};
pub use coordinator::Coordinator;
pub use identities::{PROTECTION_LEN, format_protection_prefix, get_protection_prefix};
pub use listing::{QueueEntry, has_waiter, parse_queue};
pub use names::{Name, is_contender, is_parked_candidate, parse_scheme};
pub use parent::ParentOptions;
pub use protocol::{AcquireOptions, Action, CallerId, Failure, Notification, Rejection, Request, Response, WatchEvent};
pub use schemes::{Layout, Scheme};
