//! Mutexes and read-write locks.

mod basics;
mod batches;
mod caching;
mod contention;
pub mod exclusive;
mod fairness;
mod faults;
mod keyed;
mod lease;
mod lock_path;
mod model_replay;
mod multi_lock;
mod parents;
mod priorities;
mod request_counts;
mod tenants;
