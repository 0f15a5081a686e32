//! Recipes other than locks and caches.

#[cfg(feature = "tower")]
mod balancing;
mod barriers;
#[cfg(feature = "json")]
mod common_properties;
mod counters;
#[cfg(feature = "json")]
mod discovery;
mod election;
mod election_runner;
mod membership;
mod semaphore;
mod shards;
mod starvation;
mod timeouts;
mod work_queue;
