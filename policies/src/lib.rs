//! The fairness policies and retry policies of `zk-recipes`.
//!
//! This crate does no I/O, reads no clock and is not async. Most applications use these items through `zk-recipes`.

#![forbid(unsafe_code)]

mod contender;
mod fairness;
mod rank;
mod retry;
mod selection;

pub use contender::{Contender, Mode};
pub use fairness::{FairnessPolicy, PhaseFair, ReaderPreferred, StrictFifo, WriterPreferred};
pub use rank::{PriorityFirst, PriorityWithAging, RankPolicy};
pub use retry::{Attempts, RetryForever, RetryNTimes, RetryOneTime, RetryPolicy, RetrySchedule, RetryUntilElapsed};
pub use selection::{Fairness, UnknownFairness};
