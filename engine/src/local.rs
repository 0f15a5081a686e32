//! A local contender: one queue position, and the callers that share it.

use std::collections::BTreeSet;

use zk_recipes_policies::Contender;

use crate::identities::ContenderId;
use crate::names::{Name, NodeName};
use crate::protocol::{AcquireOptions, CallerId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    /// Its first create is due.
    Unsent,
    /// A create, a park or an unpark is in flight.
    Enqueuing,
    /// Has a claim, and waits for a grant.
    Queued,
    /// Has replaced its claim with a parked node, and waits for a yield target.
    Parked,
    Holding,
    /// Holds the lock, and the write that adds its read node is due.
    DowngradeDue,
    Downgrading,
    /// Its claim was deleted while it held the lock. Its callers have been notified, and some have not left yet.
    Lost,
    /// Has no callers, and an earlier write is in flight.
    Leaving,
    /// Has no callers. Its nodes must be deleted, and it is removed once it has none.
    DeleteDue,
    Deleting,
}

impl Phase {
    /// Returns true if the nodes on the server may differ from the recorded ones.
    pub fn is_writing(self) -> bool {
        matches!(self, Self::Enqueuing | Self::Downgrading | Self::Leaving | Self::Deleting)
    }

    pub fn is_waiting(self) -> bool {
        matches!(self, Self::Unsent | Self::Enqueuing | Self::Queued | Self::Parked)
    }

    pub fn is_holding(self) -> bool {
        matches!(self, Self::Holding | Self::DowngradeDue | Self::Downgrading)
    }

    pub fn is_departed(self) -> bool {
        matches!(self, Self::Leaving | Self::DeleteDue | Self::Deleting)
    }
}

/// A claim or a parked node of a local contender.
#[derive(Clone, Debug)]
pub(crate) struct OwnedNode {
    pub name: Name,
    /// `None` for a parked node.
    pub sequence: Option<i32>,
    pub ticket: i32,
    /// The zxid that created the node. After a lost response it is unknown until a watch request returns it.
    pub token: Option<u64>,
}

impl OwnedNode {
    pub fn parse(name: Name, token: Option<u64>) -> Option<Self> {
        let parsed = NodeName::parse(&name)?;
        Some(Self { sequence: parsed.sequence(), ticket: parsed.ticket, token, name })
    }
}

#[derive(Clone, Debug)]
pub(crate) struct LocalContender {
    pub id: ContenderId,
    /// The protection prefix of its node names.
    pub identity: String,
    pub options: AcquireOptions,
    pub phase: Phase,
    pub callers: BTreeSet<CallerId>,
    /// Its first caller. Creates are sent in this order.
    pub first_caller: CallerId,
    /// Its last caller, which waits for the notification that the node is deleted.
    pub leaving_caller: Option<CallerId>,
    pub node: Option<OwnedNode>,
    /// The read node that a downgrade has added.
    pub read_node: Option<Name>,
    /// The ticket for its first node, if it resumes an earlier contender.
    pub resumed_ticket: Option<i32>,
    pub has_held: bool,
    /// True if its node appears to have been deleted externally.
    pub was_evicted: bool,
    /// True if a park of the current claim was in flight at a disconnect. It could still be applied, so this claim must
    /// not be granted.
    pub has_unconfirmed_park: bool,
    /// True if it has kept or regained its claim while it yielded to the holder.
    pub is_early_claim: bool,
    /// The ticket of the holder behind which its early claim had to park. It does not claim early behind that holder
    /// again: two waiters that do not yield to each other could otherwise alternate forever.
    pub early_parked_behind: Option<i32>,
}

impl LocalContender {
    pub fn new(id: ContenderId, identity: String, options: AcquireOptions, first_caller: CallerId) -> Self {
        Self {
            id,
            identity,
            options,
            phase: Phase::Unsent,
            callers: BTreeSet::new(),
            first_caller,
            leaving_caller: None,
            node: None,
            read_node: None,
            resumed_ticket: None,
            has_held: false,
            was_evicted: false,
            has_unconfirmed_park: false,
            is_early_claim: false,
            early_parked_behind: None,
        }
    }

    /// Returns the node. Panics in a phase without one.
    pub fn node(&self) -> &OwnedNode {
        self.node.as_ref().unwrap_or_else(|| panic!("a contender in phase {:?} has no node", self.phase))
    }

    /// Returns the claim's sequence number. Panics in a phase without a claim.
    pub fn sequence(&self) -> i32 {
        self.node().sequence.unwrap_or_else(|| panic!("a contender in phase {:?} has no claim", self.phase))
    }

    pub fn name(&self) -> Option<&Name> {
        self.node.as_ref().map(|node| &node.name)
    }

    pub fn names(&self) -> impl Iterator<Item = &Name> {
        self.name().into_iter().chain(&self.read_node)
    }

    /// Returns the contender as it is passed to the policy.
    pub fn contender(&self) -> Contender {
        Contender::new(self.options.mode, self.node().ticket, self.options.priority)
    }
}
