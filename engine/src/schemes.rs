//! The node naming schemes of this library and of peer libraries.

use std::fmt;

use zk_recipes_policies::Mode;

/// A naming scheme. Contenders exclude each other only if they follow the same one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Scheme {
    /// Curator's `InterProcessReadWriteLock`.
    CuratorReadWrite,
    /// Curator's `InterProcessMutex` and `LeaderSelector`.
    CuratorMutex,
    /// Curator's `LeaderLatch`.
    CuratorLatch,
    /// The leases of Curator's `InterProcessSemaphoreV2`.
    CuratorLease,
    /// kazoo's `Lock`, `ReadLock` and `WriteLock`.
    Kazoo,
    /// kazoo's `Semaphore`.
    KazooSemaphore,
    /// The locks of DistributedLock for .NET.
    DotNet,
    /// The lock of an item of a work queue, ours or Curator's.
    WorkQueue,
    /// Any other ephemeral node that ends in a sequence number.
    Unknown,
}

/// The markers that precede the sequence number in a claim's name.
const MARKERS: [(&str, Scheme, Mode); 7] = [
    ("__WRIT__", Scheme::CuratorReadWrite, Mode::Write),
    ("__READ__", Scheme::CuratorReadWrite, Mode::Read),
    ("lock-", Scheme::CuratorMutex, Mode::Write),
    ("latch-", Scheme::CuratorLatch, Mode::Write),
    ("lease-", Scheme::CuratorLease, Mode::Write),
    ("__lock__", Scheme::Kazoo, Mode::Write),
    ("__rlock__", Scheme::Kazoo, Mode::Read),
];

impl Scheme {
    /// Returns the scheme's display name.
    pub fn name(self) -> &'static str {
        match self {
            Self::CuratorReadWrite => "Curator read-write lock",
            Self::CuratorMutex => "Curator mutex",
            Self::CuratorLatch => "Curator leader latch",
            Self::CuratorLease => "Curator semaphore lease",
            Self::Kazoo => "kazoo lock",
            Self::KazooSemaphore => "kazoo semaphore",
            Self::DotNet => "DistributedLock (.NET) lock",
            Self::WorkQueue => "item lock of a work queue",
            Self::Unknown => "lock of an unknown library",
        }
    }

    /// Returns the scheme and mode for `prefix`, a claim's name without its sequence number.
    pub(crate) fn parse_claim_prefix(prefix: &str) -> Option<(Self, Mode)> {
        match prefix {
            "lock-" | "write-" => Some((Self::DotNet, Mode::Write)),
            "read-" => Some((Self::DotNet, Mode::Read)),
            _ => MARKERS.iter().find(|(marker, ..)| prefix.ends_with(marker)).map(|(_, scheme, mode)| (*scheme, *mode)),
        }
    }
}

impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// The kinds of queue that this library can join.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Layout {
    /// A read-write lock.
    ReadWrite,
    /// An exclusive lock.
    Mutex,
    /// An election.
    Latch,
    /// Either kind of lock, under kazoo's names.
    Kazoo,
    /// A semaphore with this permit count: a claim is granted once fewer children than that precede it.
    Leases(usize),
}

impl Layout {
    /// Returns the scheme of this layout's nodes.
    pub fn scheme(self) -> Scheme {
        match self {
            Self::ReadWrite => Scheme::CuratorReadWrite,
            Self::Mutex => Scheme::CuratorMutex,
            Self::Latch => Scheme::CuratorLatch,
            Self::Kazoo => Scheme::Kazoo,
            Self::Leases(_) => Scheme::CuratorLease,
        }
    }

    pub(crate) fn marker(self, mode: Mode) -> &'static str {
        let entry = MARKERS.iter().find(|(_, scheme, marker_mode)| (*scheme, *marker_mode) == (self.scheme(), mode));
        entry.expect("only read-write locks have readers").0
    }
}
