//! Property tests for fairness policies. They run the production engine against a model of ZooKeeper, and check the
//! resulting history against built-in or custom invariants.
//!
//! ```
//! # use zk_recipes_engine::check;
//! # use zk_recipes_policies::{PhaseFair, ReaderPreferred};
//! use check::Check;
//! use check::invariants::{no_starvation, writers_in_order};
//!
//! Check::new(PhaseFair).invariant(writers_in_order).invariant(no_starvation).run().unwrap();
//!
//! let starved = Check::new(ReaderPreferred).invariant(no_starvation).run().unwrap_err();
//! assert!(starved.violation().starts_with("starvation"));
//! ```

mod client;
mod curator;
mod exhaustive;
mod history;
pub mod invariants;
mod priorities;
mod relation;
mod report;
mod safety;
mod search;
mod server;
mod simulation;
mod starvation;
mod state;
mod step;
mod task;
mod tenants;
#[cfg(test)]
mod tests;

pub use history::{Event, Grant, History, Waiter};
/// Re-exported for writing custom schedule strategies.
pub use proptest;
pub use report::{Counterexample, Report};
pub use search::{Check, check_policy};
pub use simulation::Simulation;
pub use step::{SESSIONS, Step, schedules, steady_streams, tenant_schedules};

pub use crate::{QueueEntry, Scheme};
