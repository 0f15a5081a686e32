//! Parsing and validating an export file, which may have been edited.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::{fs, io};

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use zk_recipes::{Acl, Permission, ZkPath};

use crate::acl::parse_exported_entry;
use crate::args::parse_path;
use crate::text::strip_byte_order_mark;

pub struct Node {
    pub data: Vec<u8>,
    /// `None` for the default ACL.
    pub acl: Option<Vec<Acl>>,
    /// The number that its next sequential child gets, if the file records that.
    pub next_sequence: Option<u32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Line {
    path: String,
    data: Option<String>,
    data_base64: Option<String>,
    acl: Option<Vec<String>>,
    next_sequence: Option<u32>,
}

impl Node {
    /// Returns true if the ACL could deny the import READ, CREATE or DELETE.
    pub fn is_protected(&self) -> bool {
        !self.grants_to_anyone(Permission::CREATE | Permission::DELETE | Permission::READ)
    }

    /// Returns true if the ACL restricts READ.
    pub fn is_private(&self) -> bool {
        !self.grants_to_anyone(Permission::READ)
    }

    /// Returns true if no ACL entry grants CREATE or ADMIN, so that no child can ever be added.
    pub fn is_sealed(&self) -> bool {
        let allows_children =
            |entry: &Acl| entry.permission().has(Permission::CREATE) || entry.permission().has(Permission::ADMIN);
        self.acl.as_ref().is_some_and(|acl| !acl.iter().any(allows_children))
    }

    fn grants_to_anyone(&self, permission: Permission) -> bool {
        let is_open = |entry: &Acl| entry.scheme() == "world" && entry.permission().has(permission);
        self.acl.as_ref().is_none_or(|acl| acl.iter().any(is_open))
    }

    /// Returns an upper bound on the bytes that the node at `path` occupies in a request.
    pub fn estimate_size(&self, path: &ZkPath) -> usize {
        let entry_sizes = self.acl.iter().flatten().map(|entry| 12 + entry.scheme().len() + entry.id().len());
        path.as_str().len() + self.data.len() + entry_sizes.sum::<usize>()
    }
}

/// Returns the paths under which an import of `nodes` creates children, if only to skip sequence numbers.
pub fn list_parents(nodes: &BTreeMap<ZkPath, Node>) -> BTreeSet<ZkPath> {
    let sequence_parents = nodes.iter().filter(|(_, node)| node.next_sequence.is_some()).map(|(path, _)| path.clone());
    nodes.keys().filter_map(ZkPath::parent).chain(sequence_parents).collect()
}

/// Reads `file`, or standard input if it is `-`. With `target_root`, the file's root node is moved to that path.
pub fn read_nodes(file: &OsStr, target_root: Option<&ZkPath>, includes_acl: bool) -> Result<BTreeMap<ZkPath, Node>> {
    let text = if file == "-" { io::read_to_string(io::stdin()) } else { fs::read_to_string(file) };
    let text = text.with_context(|| format!("cannot read {} as UTF-8 text", file.display()))?;
    let mut nodes = BTreeMap::new();
    for (line_number, line) in (1..).zip(text.lines()) {
        // In concatenated files, any line can start with a byte order mark.
        let line = strip_byte_order_mark(line).trim();
        if !line.is_empty() {
            let (path, node) = parse_line(line, includes_acl).with_context(|| format!("line {line_number}"))?;
            let duplicate = nodes.insert(path.clone(), node);
            ensure!(duplicate.is_none(), "line {line_number}: {path} is in the file twice");
        }
    }
    let Some(source_root) = nodes.keys().next().cloned() else { bail!("{} has no nodes", file.display()) };
    let Some(target_root) = target_root else { return Ok(nodes) };
    nodes.into_iter().map(|(path, node)| Ok((rebase_path(&path, &source_root, target_root)?, node))).collect()
}

fn rebase_path(path: &ZkPath, source_root: &ZkPath, target_root: &ZkPath) -> Result<ZkPath> {
    match path.as_str().strip_prefix(source_root.as_str()) {
        Some(suffix) if source_root.is_root() || suffix.is_empty() || suffix.starts_with('/') => {
            Ok(target_root.join(suffix)?)
        }
        _ => bail!("--to requires a single root node, and {path} is not below {source_root}"),
    }
}

fn parse_line(text: &str, includes_acl: bool) -> Result<(ZkPath, Node)> {
    let line: Line = serde_json::from_str(text).map_err(|error| anyhow!(error.to_string().replace("line 1 ", "")))?;
    let data = match (line.data, line.data_base64) {
        (Some(_), Some(_)) => bail!("data and data_base64 are mutually exclusive"),
        (None, Some(encoded)) => BASE64_STANDARD.decode(encoded).context("data_base64 is not valid base64")?,
        (data, None) => data.unwrap_or_default().into_bytes(),
    };
    let acl = match line.acl {
        Some(entries) if includes_acl => {
            ensure!(!entries.is_empty(), "acl must not be empty");
            Some(entries.iter().map(|entry| parse_exported_entry(entry)).collect::<Result<_>>()?)
        }
        _ => None,
    };
    Ok((parse_path(&line.path)?, Node { data, acl, next_sequence: line.next_sequence }))
}
