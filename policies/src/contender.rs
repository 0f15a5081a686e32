//! The properties of a contender that a policy can use.

use std::fmt;

/// The access mode of a lock: shared or exclusive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Mode {
    /// Shared with other readers.
    Read,
    /// Exclusive.
    Write,
}

impl Mode {
    /// Returns true if `self` and `other` cannot hold the lock concurrently.
    pub fn conflicts_with(self, other: Self) -> bool {
        self == Self::Write || other == Self::Write
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::Read { "read" } else { "write" })
    }
}

/// A holder or a waiter of a lock, as it is passed to a [`FairnessPolicy`](crate::FairnessPolicy).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Contender {
    mode: Mode,
    ticket: i32,
    priority: i32,
}

impl Contender {
    /// Creates a contender, for testing a policy.
    pub fn new(mode: Mode, ticket: i32, priority: i32) -> Self {
        Self { mode, ticket, priority }
    }

    /// Returns the requested mode. A writer that has downgraded is a reader.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// Returns its number in order of arrival. Tickets have gaps, and restart when the lock path is recreated.
    pub fn ticket(&self) -> i32 {
        self.ticket
    }

    /// Returns the priority that its caller set: 0 by default, and for the contenders of other libraries.
    pub fn priority(&self) -> i32 {
        self.priority
    }

    /// Returns true if the mode is [`Mode::Read`].
    pub fn is_reader(&self) -> bool {
        self.mode == Mode::Read
    }

    /// Returns true if the mode is [`Mode::Write`].
    pub fn is_writer(&self) -> bool {
        self.mode == Mode::Write
    }

    /// Returns true if ZooKeeper committed this contender's first node before `other`'s.
    pub fn arrived_before(&self, other: &Self) -> bool {
        self.ticket < other.ticket
    }
}

impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, ticket {}, priority {}", self.mode, self.ticket, self.priority)
    }
}
