//! The assignment of shards to members.
//!
//! It is stored as text: a line `shards <count>`, then one line per member, with its shard indices, a tab and its id.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Plan {
    pub shard_count: usize,
    /// The indices of the shards that are assigned to each member, by member id.
    pub shares: BTreeMap<String, BTreeSet<usize>>,
}

impl Plan {
    pub fn empty(shard_count: usize) -> Self {
        Self { shard_count, shares: BTreeMap::new() }
    }

    pub fn parse(data: &[u8]) -> Result<Self, String> {
        let text = str::from_utf8(data).map_err(|error| format!("invalid shard plan: {error}"))?;
        let mut lines = text.lines();
        let header = lines.next().unwrap_or_default();
        let Some(shard_count) = header.strip_prefix("shards ").and_then(|count| count.parse().ok()) else {
            return Err(format!("invalid shard plan at line 1: expected `shards <count>`, got {header:?}"));
        };
        let mut shares = BTreeMap::new();
        for (line_number, line) in (2..).zip(lines) {
            let Some((id, share)) = parse_share(line) else {
                return Err(format!(
                    "invalid shard plan at line {line_number}: expected `<indices><tab><id>`, got {line:?}"
                ));
            };
            shares.insert(id, share);
        }
        Ok(Self { shard_count, shares })
    }
}

/// Parses a member's line into its id and its shard indices.
fn parse_share(line: &str) -> Option<(String, BTreeSet<usize>)> {
    let (indices, id) = line.split_once('\t')?;
    let share = indices.split_whitespace().map(str::parse).collect::<Result<_, _>>().ok()?;
    Some((id.to_owned(), share))
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "shards {}", self.shard_count)?;
        for (id, share) in &self.shares {
            let indices: Vec<_> = share.iter().map(usize::to_string).collect();
            writeln!(f, "{}\t{id}", indices.join(" "))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The plan is stored in ZooKeeper, so every later version must parse it the same way.
    #[test]
    fn plan_format_is_stable() {
        let shares = [("a b".into(), [0, 1].into()), ("c".into(), [2].into()), ("d".into(), [].into())];
        let plan = Plan { shard_count: 3, shares: shares.into() };
        let text = "shards 3\n0 1\ta b\n2\tc\n\td\n";
        assert_eq!(plan.to_string(), text);
        assert_eq!(Plan::parse(text.as_bytes()), Ok(plan));
    }
}
