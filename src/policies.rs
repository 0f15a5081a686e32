//! Fairness policies for locks, and retry policies for the [`Framework`](crate::Framework).

pub use zk_recipes_policies::{
    Attempts, Contender, Fairness, FairnessPolicy, Mode, PhaseFair, PriorityFirst, PriorityWithAging, RankPolicy,
    ReaderPreferred, RetryForever, RetryNTimes, RetryOneTime, RetryPolicy, RetrySchedule, RetryUntilElapsed,
    StrictFifo, UnknownFairness, WriterPreferred,
};

#[cfg(feature = "backoff")]
pub use crate::backoff::{BackoffRetry, ExponentialBackoffRetry};
