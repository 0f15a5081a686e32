//! The claims of the last listing, excluding those whose deletion has been observed since.
//!
//! Sequence numbers only increase, so no claim can appear ahead of a listed one. The only exception is Curator's
//! downgrade, which replaces a write node with a read node of the same number.

use std::collections::{BTreeMap, BTreeSet};

use zk_recipes_policies::Mode;

use crate::identities::ContenderId;
use crate::listing::QueueListing;
use crate::names::{Name, NodeName};

/// A sequence number, and a tie-breaker for the two nodes of a peer that downgrades.
type Position = (i32, usize);

#[derive(Clone, Debug)]
pub(crate) struct ListedClaim {
    pub name: Name,
    /// The local contender that owns the claim, if any.
    pub owner: Option<ContenderId>,
    is_peer_claim: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct View {
    claims: BTreeMap<Position, ListedClaim>,
    writers: BTreeSet<Position>,
    /// The number of children that are not claims. Each consumes a semaphore permit.
    other_child_count: usize,
    may_miss_read_node: bool,
    has_observed_deletion: bool,
}

impl View {
    pub fn new(listing: &QueueListing, owner: impl Fn(&str) -> Option<ContenderId>) -> Self {
        let mut claims = BTreeMap::new();
        let mut writers = BTreeSet::new();
        for (index, node) in listing.nodes.iter().enumerate() {
            let Some(sequence) = node.sequence() else { continue };
            let position = (sequence, index);
            let claim =
                ListedClaim { name: node.text.into(), owner: owner(node.text), is_peer_claim: node.metadata.is_none() };
            claims.insert(position, claim);
            if node.mode == Mode::Write {
                writers.insert(position);
            }
        }
        Self { other_child_count: listing.child_count - claims.len(), claims, writers, ..Self::default() }
    }

    pub fn len(&self) -> usize {
        self.claims.len()
    }

    pub fn other_child_count(&self) -> usize {
        self.other_child_count
    }

    /// Returns true if a peer's write node was deleted, which a downgrade may have replaced with a read node.
    pub fn may_miss_read_node(&self) -> bool {
        self.may_miss_read_node
    }

    /// Returns true if a watched claim was deleted, so that the claims ahead of it are probably deleted too.
    pub fn has_observed_deletion(&self) -> bool {
        self.has_observed_deletion
    }

    pub fn contains(&self, name: &str) -> bool {
        self.find_position(name).is_some()
    }

    pub fn is_writer(&self, name: &str) -> bool {
        self.find_position(name).is_some_and(|position| self.writers.contains(&position))
    }

    /// Returns the claims that block contender `id`, nearest first. A claim with the same `sequence` counts as earlier.
    pub fn blockers(&self, id: ContenderId, sequence: i32, mode: Mode) -> impl Iterator<Item = &ListedClaim> {
        let ahead = ..=(sequence, usize::MAX);
        let all = (mode == Mode::Write).then(|| self.claims.range(ahead).rev().map(|(_, claim)| claim));
        let writers =
            (mode == Mode::Read).then(|| self.writers.range(ahead).rev().map(|position| &self.claims[position]));
        all.into_iter().flatten().chain(writers.into_iter().flatten()).filter(move |claim| claim.owner != Some(id))
    }

    pub fn remove(&mut self, name: &str) {
        if let Some(position) = self.find_position(name)
            && let Some(claim) = self.claims.remove(&position)
        {
            let was_writer = self.writers.remove(&position);
            self.may_miss_read_node |= was_writer && claim.is_peer_claim;
            self.has_observed_deletion |= claim.owner.is_none();
        }
    }

    pub fn downgrade(&mut self, name: &str) {
        if let Some(position) = self.find_position(name) {
            self.writers.remove(&position);
        }
    }

    /// Clears `has_observed_deletion`, after a probe or a grant.
    pub fn clear_observed_deletion(&mut self) {
        self.has_observed_deletion = false;
    }

    fn find_position(&self, name: &str) -> Option<Position> {
        let sequence = NodeName::parse(name)?.sequence()?;
        let mut same_sequence = self.claims.range((sequence, 0)..=(sequence, usize::MAX));
        same_sequence.find(|(_, claim)| *claim.name == *name).map(|(position, _)| *position)
    }
}
