//! The node names of contenders, in this library and in peer libraries.
//!
//! Ours are `_c_<uuid>-r1.<policy>.<y|n>.<priority>.<ticket>.` and then a peer's marker (a claim), or `parked-r`,
//! `parked-w` or, in an election, `parked-c`. Claims, and nodes that are created parked, end in their sequence number.
//! `r1` is the format, `y` says that the contender can park, and the ticket is empty while it is the node's own number.
//! Later formats must keep the markers, so that we still wait for them.

use std::sync::Arc;

use zk_recipes_policies::{Contender, Mode};

use crate::identities::PROTECTION_LEN;
use crate::schemes::{Layout, Scheme};

/// A child's name, without its lock path.
pub type Name = Arc<str>;

const SEQUENCE_DIGITS: usize = 10;
const PARKED_READER: &str = "parked-r";
const PARKED_WRITER: &str = "parked-w";
/// Earlier releases ignore this suffix. Their observers of an election would reject a path with `PARKED_WRITER`.
const PARKED_CANDIDATE: &str = "parked-c";
const PARKED_SUFFIXES: [(&str, Mode); 3] =
    [(PARKED_READER, Mode::Read), (PARKED_WRITER, Mode::Write), (PARKED_CANDIDATE, Mode::Write)];

/// Returns true if `name` is that of a claim or a parked node, ours or a known peer's.
pub fn is_contender(name: &str) -> bool {
    NodeName::parse(name).is_some()
}

/// Returns true if `name` is the parked node of a candidate in an election.
pub fn is_parked_candidate(name: &str) -> bool {
    name.ends_with(PARKED_CANDIDATE) && is_contender(name)
}

/// Returns the scheme of `name`, or `None` if it is not a known kind of claim.
pub fn parse_scheme(name: &str) -> Option<Scheme> {
    Some(NodeName::parse(name)?.claim?.scheme)
}

/// Returns true if `sequence` shows an exhausted counter. The server's counter saturates at its maximum, and concurrent
/// creates then get negative numbers.
pub(crate) fn is_exhausted(sequence: i32) -> bool {
    !(0..i32::MAX).contains(&sequence)
}

/// The metadata that this library encodes in its node names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct NodeMetadata<'a> {
    pub identity: &'a str,
    pub policy: &'a str,
    pub yields: bool,
    pub priority: i32,
    pub ticket: Option<i32>,
}

impl<'a> NodeMetadata<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let (identity, rest) = text.split_at_checked(PROTECTION_LEN)?;
        let mut fields = rest.strip_prefix("r1.")?.split('.');
        let policy = fields.next()?;
        let yields = fields.next()?;
        let priority = fields.next()?;
        let ticket = fields.next()?;
        let ticket = if ticket.is_empty() { None } else { Some(ticket.parse().ok()?) };
        Some(Self { identity, policy, yields: yields == "y", priority: priority.parse().ok()?, ticket })
    }

    fn format_with_suffix(&self, suffix: &str) -> String {
        let Self { identity, policy, priority, .. } = self;
        let yields = if self.yields { 'y' } else { 'n' };
        let ticket = self.ticket.map(|ticket| ticket.to_string()).unwrap_or_default();
        format!("{identity}r1.{policy}.{yields}.{priority}.{ticket}.{suffix}")
    }

    /// Returns a claim's name without its sequence number.
    pub fn format_claim_prefix(&self, layout: Layout, mode: Mode) -> String {
        self.format_with_suffix(layout.marker(mode))
    }

    /// Returns a parked node's name. If `ticket` is `None`, the server must append the sequence number.
    pub fn format_parked_name(&self, layout: Layout, mode: Mode) -> String {
        self.format_with_suffix(match (layout, mode) {
            (Layout::Latch, _) => PARKED_CANDIDATE,
            (_, Mode::Read) => PARKED_READER,
            (_, Mode::Write) => PARKED_WRITER,
        })
    }
}

/// The parsed name of a claim or a parked node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct NodeName<'a> {
    pub text: &'a str,
    pub mode: Mode,
    /// `None` for a parked node.
    pub claim: Option<ClaimPosition>,
    /// `None` for a peer's node.
    pub metadata: Option<NodeMetadata<'a>>,
    pub ticket: i32,
}

/// The scheme and the sequence number of a claim.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ClaimPosition {
    pub scheme: Scheme,
    pub sequence: i32,
}

impl<'a> NodeName<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        if let Some(parked) = Self::parse_parked(text, text, None) {
            return Some(parked);
        }
        let digits_offset = text.len().checked_sub(SEQUENCE_DIGITS)?;
        // A negative number may be one character longer.
        [Some(digits_offset), digits_offset.checked_sub(1)].into_iter().flatten().find_map(|offset| {
            let (prefix, digits) = text.split_at_checked(offset)?;
            let sequence = digits.parse::<i32>().ok().filter(|value| offset == digits_offset || *value < 0)?;
            let Some((scheme, mode)) = Scheme::parse_claim_prefix(prefix) else {
                return Self::parse_parked(text, prefix, Some(sequence));
            };
            let metadata = NodeMetadata::parse(prefix);
            let ticket = metadata.and_then(|metadata| metadata.ticket).unwrap_or(sequence);
            Some(Self { text, mode, claim: Some(ClaimPosition { scheme, sequence }), metadata, ticket })
        })
    }

    fn parse_parked(text: &'a str, prefix: &'a str, sequence: Option<i32>) -> Option<Self> {
        let (metadata, mode) =
            PARKED_SUFFIXES.iter().find_map(|(suffix, mode)| Some((prefix.strip_suffix(suffix)?, *mode)))?;
        let metadata = NodeMetadata::parse(metadata)?;
        Some(Self { text, mode, claim: None, metadata: Some(metadata), ticket: metadata.ticket.or(sequence)? })
    }

    pub fn is_parked(&self) -> bool {
        self.claim.is_none()
    }

    pub fn sequence(&self) -> Option<i32> {
        self.claim.map(|claim| claim.sequence)
    }

    /// Returns the contender as it is passed to the policy.
    pub fn contender(&self) -> Contender {
        Contender::new(self.mode, self.ticket, self.metadata.map_or(0, |metadata| metadata.priority))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const IDENTITY: &str = "_c_0f8fad5b-d9cb-469f-a165-70867728950e-";

    /// These strings are stored in ZooKeeper: every later version must read them the same way.
    #[test]
    fn format_r1_is_pinned() {
        assert_eq!(crate::format_protection_prefix(0x0f8fad5b_d9cb_469f_a165_70867728950e), IDENTITY);
        let metadata =
            NodeMetadata { identity: IDENTITY, policy: "phasefair", yields: true, priority: -3, ticket: Some(7) };
        let claim = format!("{IDENTITY}r1.phasefair.y.-3.7.__WRIT__");
        assert_eq!(metadata.format_claim_prefix(Layout::ReadWrite, Mode::Write), claim);
        let claim = claim + "0000000012";
        let child = NodeName::parse(&claim).unwrap();
        assert_eq!(
            (child.mode, child.sequence(), child.ticket, child.metadata),
            (Mode::Write, Some(12), 7, Some(metadata))
        );

        let parked = format!("{IDENTITY}r1.phasefair.y.-3.7.parked-r");
        assert_eq!(metadata.format_parked_name(Layout::ReadWrite, Mode::Read), parked);
        assert_eq!(
            NodeName::parse(&parked),
            Some(NodeName { text: &parked, mode: Mode::Read, claim: None, metadata: Some(metadata), ticket: 7 })
        );

        let candidate = format!("{IDENTITY}r1.phasefair.y.-3.7.parked-c");
        assert_eq!(metadata.format_parked_name(Layout::Latch, Mode::Write), candidate);
        assert!(is_parked_candidate(&candidate) && !is_parked_candidate(&parked));

        let metadata = NodeMetadata { ticket: None, ..metadata };
        let parked = format!("{IDENTITY}r1.phasefair.y.-3..parked-w");
        assert_eq!(metadata.format_parked_name(Layout::ReadWrite, Mode::Write), parked);
        let text = &(parked + "0000000009");
        let expected = NodeName { text, mode: Mode::Write, claim: None, metadata: Some(metadata), ticket: 9 };
        assert_eq!(NodeName::parse(text), Some(expected));

        let first = format!("{IDENTITY}r1.fifo.n.0..lock-0000000005");
        assert_eq!(NodeName::parse(&first).map(|child| child.ticket), Some(5));
    }

    #[test]
    fn peer_nodes_and_later_formats_parse_as_claims() {
        for (suffix, layout, mode, sequence) in [
            ("__READ__0000000003", Layout::ReadWrite, Mode::Read, 3),
            ("r2.anything.__WRIT__0000000004", Layout::ReadWrite, Mode::Write, 4),
            ("lock-2147483647", Layout::Mutex, Mode::Write, i32::MAX),
            ("lock--2147483648", Layout::Mutex, Mode::Write, i32::MIN),
            ("latch--000000001", Layout::Latch, Mode::Write, -1),
            ("__rlock__-2147483647", Layout::Kazoo, Mode::Read, -i32::MAX),
        ] {
            let text = &format!("{IDENTITY}{suffix}");
            let claim = Some(ClaimPosition { scheme: layout.scheme(), sequence });
            assert_eq!(NodeName::parse(text), Some(NodeName { text, mode, claim, metadata: None, ticket: sequence }));
        }
    }

    #[test]
    fn other_children_are_not_contenders() {
        for name in
            ["", "0", "config", "0000000001", "x-lock-", "x-lock-12", "x-lock-00000000001", "parked-w", "ключ-é"]
        {
            assert_eq!(NodeName::parse(name), None, "{name}");
        }
    }

    proptest! {
        #[test]
        fn parked_name_never_contains_claim_marker(policy in "lock|latch|lease|[a-z0-9]{1,16}", priority: i32) {
            let metadata =
                NodeMetadata { identity: IDENTITY, policy: &policy, yields: true, priority, ticket: Some(1) };
            let parked = metadata.format_parked_name(Layout::ReadWrite, Mode::Write);
            let layouts = [Layout::ReadWrite, Layout::Mutex, Layout::Latch, Layout::Kazoo, Layout::Leases(1)];
            prop_assert!(layouts.iter().all(|layout| !parked.contains(layout.marker(Mode::Write))));
            prop_assert_eq!(NodeName::parse(&parked).and_then(|child| child.metadata), Some(metadata));
        }

        #[test]
        fn parse_accepts_any_prefix_before_marker(prefix in "\\PC{1,60}") {
            let name = format!("{prefix}__WRIT__0000000009");
            prop_assert_eq!(NodeName::parse(&name).and_then(|child| child.sequence()), Some(9));
        }
    }
}
