//! The contenders among a lock path's children, in order.

use zk_recipes_policies::{Contender, Mode};

use crate::names::{NodeName, is_exhausted};
use crate::protocol::Failure;
use crate::schemes::{Layout, Scheme};

pub(crate) struct QueueListing<'a> {
    /// Claims in queue order, then parked nodes by ticket. A downgraded writer of this library has two nodes, but one
    /// entry: its write node, with the mode `Read`.
    pub nodes: Vec<NodeName<'a>>,
    /// The number of children, including those that are not contenders.
    pub child_count: usize,
}

impl<'a> QueueListing<'a> {
    pub fn new(children: impl IntoIterator<Item = &'a str>) -> Self {
        let mut child_count = 0;
        let mut nodes = Vec::new();
        for child in children {
            child_count += 1;
            nodes.extend(NodeName::parse(child));
        }
        nodes.sort_unstable_by_key(|node| {
            let sequence = node.sequence().unwrap_or(node.ticket);
            (node.claim.is_none(), sequence, node.metadata.map(|metadata| metadata.identity), node.mode == Mode::Read)
        });
        nodes.dedup_by(|read_node, writer| {
            let is_pair = read_node.claim == writer.claim
                && read_node.metadata.is_some()
                && read_node.metadata == writer.metadata;
            if is_pair {
                writer.mode = Mode::Read;
            }
            is_pair
        });
        Self { nodes, child_count }
    }

    /// Returns the claims, in queue order.
    pub fn claims(&self) -> &[NodeName<'a>] {
        &self.nodes[..self.nodes.partition_point(|node| !node.is_parked())]
    }

    /// Returns the failure that prevents a contender of `scheme` from joining this queue, if any.
    pub fn find_failure(&self, scheme: Scheme) -> Option<Failure> {
        self.nodes.iter().find_map(|node| match node.claim? {
            claim if claim.scheme != scheme => Some(Failure::Incompatible(node.text.into(), claim.scheme)),
            claim => is_exhausted(claim.sequence).then_some(Failure::SequenceExhausted),
        })
    }
}

/// A contender's entry in a queue, for display.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueEntry {
    /// The name of its node.
    pub name: String,
    /// Its mode, ticket and priority.
    pub contender: Contender,
    /// Its policy's name. `None` for another library's contender.
    pub policy: Option<String>,
    /// The naming scheme of its claim. `None` if it is parked.
    pub scheme: Option<Scheme>,
    /// True if it has a claim, and no conflicting claim precedes it.
    pub is_unblocked: bool,
}

/// Returns the contenders among `children`: claims in queue order, then parked nodes by ticket.
pub fn parse_queue<'a>(children: impl IntoIterator<Item = &'a str>) -> Vec<QueueEntry> {
    let mut strongest_ahead = None;
    let mut entries = Vec::new();
    for node in QueueListing::new(children).nodes {
        let is_unblocked =
            node.claim.is_some() && !strongest_ahead.is_some_and(|ahead| node.mode.conflicts_with(ahead));
        if strongest_ahead != Some(Mode::Write) {
            strongest_ahead = Some(node.mode);
        }
        entries.push(QueueEntry {
            name: node.text.to_owned(),
            contender: node.contender(),
            policy: node.metadata.map(|metadata| metadata.policy.to_owned()),
            scheme: node.claim.map(|claim| claim.scheme),
            is_unblocked,
        });
    }
    entries
}

/// Returns true if a contender among `children` waits while the claim `held` holds the lock.
pub fn has_waiter<'a>(children: impl IntoIterator<Item = &'a str>, held: &str, layout: Layout) -> bool {
    let listing = QueueListing::new(children);
    // Earlier claims share the lock with `held`, or are being deleted.
    let mut from_held = listing.nodes.iter().skip_while(|node| node.text != held);
    let is_reader = from_held.next().is_some_and(|node| node.mode == Mode::Read);
    if let Layout::Leases(permits) = layout {
        return listing.child_count > permits && from_held.next().is_some();
    }
    // A peer's reader does not recognize our downgrade, and waits for the write node.
    let has_write_node = NodeName::parse(held).is_some_and(|node| node.mode == Mode::Write);
    let can_share = |other: &NodeName| {
        is_reader && other.mode == Mode::Read && other.claim.is_some() && (other.metadata.is_some() || !has_write_node)
    };
    !from_held.all(can_share)
}
