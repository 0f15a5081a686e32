//! Fairness policies, which determine the grant order.
//!
//! The examples use one queue: W1 holds the lock; R2, W3, R4, W5 and R6 arrive in that order; each releases once
//! granted.

use std::sync::Arc;

use crate::{Contender, Mode};

/// Determines which waiters yield to other contenders. It has no effect on mutual exclusion: no policy can cause
/// conflicting holders.
///
/// Contenders are granted in order of arrival, except that one that yields is parked until all contenders that it
/// yields to have left. A policy is deadlock-free if its relation has no cycle, which
/// [`RankPolicy`](crate::RankPolicy) guarantees. If waiters do form a cycle, the acquire of one of them fails.
pub trait FairnessPolicy: Send + Sync + 'static {
    /// Returns the name that is stored in node names: 1 to 16 characters of `a-z` and `0-9`. One name must always
    /// identify the same relation.
    fn name(&self) -> &str;

    /// Returns true if a contender of `mode` can yield. One that never yields is granted with fewer requests.
    /// [`yields_to`](Self::yields_to) must return false for a `waiter` of such a mode.
    fn may_yield(&self, mode: Mode) -> bool;

    /// Returns true if `waiter` yields to `other`, which may be a waiter or a holder. The result must depend only on
    /// these two arguments.
    fn yields_to(&self, waiter: &Contender, other: &Contender) -> bool;

    /// Returns true if any contender can yield to one of this mode. If false, contenders of this mode are skipped,
    /// which saves one call of [`yields_to`](Self::yields_to) for each of them and each waiter.
    fn may_be_preferred(&self, _mode: Mode) -> bool {
        true
    }

    /// Returns true if a reader may share the claim of an earlier waiting reader of the same handle. That saves
    /// requests, but bypasses the writers that arrived between the two. So return true only if every writer yields to
    /// every reader.
    fn readers_join_late(&self) -> bool {
        false
    }
}

/// No contender bypasses an earlier conflicting one, and adjacent readers share the lock. Starvation-free.
///
/// After W1, with R2, W3, R4, W5, R6 waiting, it grants R2, W3, R4, W5, R6.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StrictFifo;

impl FairnessPolicy for StrictFifo {
    fn name(&self) -> &str {
        "fifo"
    }

    fn may_yield(&self, _: Mode) -> bool {
        false
    }

    fn yields_to(&self, _: &Contender, _: &Contender) -> bool {
        false
    }
}

/// No reader is granted while a writer waits. Readers may starve.
///
/// After W1, with R2, W3, R4, W5, R6 waiting, it grants W3, W5, R2+R4+R6.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WriterPreferred;

impl FairnessPolicy for WriterPreferred {
    fn name(&self) -> &str {
        "writerpreferred"
    }

    fn may_yield(&self, mode: Mode) -> bool {
        mode == Mode::Read
    }

    fn yields_to(&self, waiter: &Contender, other: &Contender) -> bool {
        waiter.is_reader() && other.is_writer()
    }

    fn may_be_preferred(&self, mode: Mode) -> bool {
        mode == Mode::Write
    }
}

/// No writer is granted while a reader waits or holds. Writers may starve.
///
/// After W1, with R2, W3, R4, W5, R6 waiting, it grants R2+R4+R6, W3, W5; new readers would bypass W3.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReaderPreferred;

impl FairnessPolicy for ReaderPreferred {
    fn name(&self) -> &str {
        "readerpreferred"
    }

    fn may_yield(&self, mode: Mode) -> bool {
        mode == Mode::Write
    }

    fn yields_to(&self, waiter: &Contender, other: &Contender) -> bool {
        waiter.is_writer() && (other.is_reader() || other.arrived_before(waiter))
    }

    fn readers_join_late(&self) -> bool {
        true
    }
}

/// Read and write phases alternate: a reader waits for one writer, plus any that had arrived but not yet parked.
/// Starvation-free.
///
/// After W1, with R2, W3, R4, W5, R6 waiting, it grants R2+R4+R6, W3, W5; new readers would queue behind W3.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PhaseFair;

impl FairnessPolicy for PhaseFair {
    fn name(&self) -> &str {
        "phasefair"
    }

    fn may_yield(&self, mode: Mode) -> bool {
        mode == Mode::Write
    }

    fn yields_to(&self, waiter: &Contender, other: &Contender) -> bool {
        waiter.is_writer() && other.is_writer() && other.arrived_before(waiter)
    }
}

/// Implements `FairnessPolicy` for a wrapper by forwarding every method.
macro_rules! delegate_policy {
    ($(impl$(<$generic:ident>)? for $wrapper:ty => |$this:ident| $inner:expr;)*) => {$(
        impl$(<$generic: FairnessPolicy + ?Sized>)? FairnessPolicy for $wrapper {
            fn name(&$this) -> &str {
                $inner.name()
            }

            fn may_yield(&$this, mode: Mode) -> bool {
                $inner.may_yield(mode)
            }

            fn yields_to(&$this, waiter: &Contender, other: &Contender) -> bool {
                $inner.yields_to(waiter, other)
            }

            fn may_be_preferred(&$this, mode: Mode) -> bool {
                $inner.may_be_preferred(mode)
            }

            fn readers_join_late(&$this) -> bool {
                $inner.readers_join_late()
            }
        }
    )*};
}

pub(crate) use delegate_policy;

delegate_policy! {
    impl<P> for Box<P> => |self| **self;
    impl<P> for Arc<P> => |self| **self;
}
