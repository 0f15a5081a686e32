//! `locks`: finding the locks that are in use.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use anyhow::{Context, Result};
use futures::{StreamExt, stream};
use serde_json::json;
use zk_recipes::{Error, Framework, ZkPath, unescape_key};

use crate::args::{LockOrder, LocksArgs};
use crate::connection::Connection;
use crate::contenders::{Contender, is_lease, read_contenders};
use crate::output::{Output, escape_line, print_diagnostic};
use crate::walk::{MAX_IN_FLIGHT, SEQUENCE_DIGIT_COUNT, collect_subtree, list_nodes, retain_user_children};

/// A lock, an election or a semaphore with at least one contender.
struct LockSummary {
    path: ZkPath,
    /// The first holder, or else the first waiter.
    first: Contender,
    holders: Vec<Contender>,
    waiter_count: usize,
}

pub async fn list_locks(connection: &mut Connection, args: LocksArgs, output: &mut Output) -> Result<()> {
    let zk = connection.open().await?;
    let (mut locks, first_error) = find_locks(&zk, &args.path).await?;
    locks.retain(|lock| !args.contended || lock.waiter_count > 0);
    match args.sort {
        LockOrder::Path => {}
        LockOrder::Waiters => locks.sort_by_key(|lock| Reverse(lock.waiter_count)),
        LockOrder::Age => {
            locks.sort_by_key(|lock| (lock.first.participant.since.is_none(), lock.first.participant.since))
        }
    }
    if output.is_json {
        for lock in &locks {
            let holders: Vec<_> = lock.holders.iter().map(Contender::to_json).collect();
            let (path, key) = (lock.path.as_str(), lock.get_key());
            output.write_json(&json!({"path": path, "key": key, "holders": holders, "waiting": lock.waiter_count}))?;
        }
    } else {
        let rows = locks.iter().map(LockSummary::format_row).collect();
        output.write_table(["PATH", "MODE", "AGE", "WAITING", "SESSION", "HOLDER"], rows)?;
    }
    first_error.map_or(Ok(()), |error| Err(error).context("some locks may be missing"))
}

/// Returns the locks below `root`, sorted by path, and the first error that may hide one.
async fn find_locks(zk: &Framework, root: &ZkPath) -> Result<(Vec<LockSummary>, Option<Error>)> {
    let detect_lock = |path: &ZkPath, children: &mut Vec<String>| {
        retain_user_children(zk, path, children);
        detect_lock_path(path, children)
    };
    let read_nodes = async |paths: &[ZkPath]| list_nodes(zk, paths, detect_lock).await;
    let (nodes, mut first_error) = collect_subtree(root, read_nodes).await?;
    let lock_paths: BTreeSet<_> = nodes.into_iter().filter_map(|(_, lock_path)| lock_path.flatten()).collect();
    let is_semaphore_mutex =
        |path: &ZkPath| path.name() == "locks" && path.parent().is_some_and(|parent| lock_paths.contains(&parent));
    let listed_paths = lock_paths.iter().filter(|path| !is_semaphore_mutex(path));
    let read_lock = async |path: &ZkPath| (path.clone(), read_contenders(zk, path).await);
    let mut results = stream::iter(listed_paths).map(read_lock).buffered(MAX_IN_FLIGHT);
    let mut locks = Vec::new();
    while let Some((path, result)) = results.next().await {
        match result {
            Ok(contenders) => locks.extend(LockSummary::new(path, contenders)),
            Err(error) => {
                print_diagnostic(&error);
                if !matches!(error, Error::IncompatibleContender { .. }) {
                    first_error.get_or_insert(error);
                }
            }
        }
    }
    Ok((locks, first_error))
}

impl LockSummary {
    fn new(path: ZkPath, mut contenders: Vec<Contender>) -> Option<Self> {
        // Only kazoo creates persistent contender nodes. Other persistent nodes are application data.
        contenders.retain(|contender| !contender.is_persistent() || contender.participant.node.contains("lock__"));
        let (holders, waiters): (Vec<_>, Vec<_>) =
            contenders.into_iter().partition(|contender| contender.participant.holds);
        let first = holders.first().or(waiters.first())?.clone();
        Some(Self { path, first, holders, waiter_count: waiters.len() })
    }

    /// Returns the last segment of the path, unescaped if it is an escaped key.
    fn get_key(&self) -> String {
        unescape_key(self.path.name()).unwrap_or_else(|| self.path.name().into())
    }

    fn format_row(&self) -> [String; 6] {
        let key = self.get_key();
        let key_suffix =
            if key == self.path.name() { String::new() } else { format!(" (key \"{}\")", escape_line(key)) };
        let holder_suffix =
            if self.holders.len() > 1 { format!(" and {} more", self.holders.len() - 1) } else { String::new() };
        [
            format!("{}{key_suffix}", self.path),
            self.first.participant.mode.to_string(),
            self.first.format_age(),
            self.waiter_count.to_string(),
            self.first.format_session(),
            escape_line(&self.first.participant.data) + &holder_suffix,
        ]
    }
}

/// Returns the path of the lock, election or semaphore that the `children` of `path` contend for, if any.
fn detect_lock_path(path: &ZkPath, children: &[String]) -> Option<ZkPath> {
    if path.name() == "leases" && children.iter().any(|name| is_lease(name)) {
        return path.parent();
    }
    children.iter().any(|name| is_contender_name(name)).then(|| path.clone())
}

/// Returns true if `name` ends in a marker and a sequence number, as the contender nodes of every library do.
fn is_contender_name(name: &str) -> bool {
    let prefix = name.trim_end_matches(|character: char| character.is_ascii_digit());
    let marker = prefix.strip_suffix('-').and_then(|prefix| prefix.rsplit(['-', '.']).next());
    name.len() - prefix.len() == SEQUENCE_DIGIT_COUNT
        && (prefix.ends_with("__") || matches!(marker, Some("lock" | "latch" | "read" | "write")))
}
