//! Detects incompatible locks on a lock path, in the cases that the children's names alone do not decide.

use std::collections::HashSet;

use futures::future::join_all;
use zk_recipes_engine::{Scheme, is_contender, parse_scheme};

use crate::client::{RequestResult, Requests};
use crate::error::Error;
use crate::path::ZkPath;

/// The name of the child under which a semaphore creates its leases.
pub(crate) const LEASES: &str = "leases";

/// The claim of an incompatible contender.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct IncompatibleNode {
    /// The node's path, relative to the lock path.
    pub node: String,
    pub scheme: Scheme,
}

impl IncompatibleNode {
    pub fn into_error(self, path: &ZkPath) -> Error {
        Error::incompatible(path, self.node, self.scheme)
    }
}

/// Removes from `names` the persistent children whose suffix only resembles a claim's, such as `block-0000000001`.
///
/// Makes no request for a name with Curator's protection prefix, which the claims of these schemes normally have.
pub(crate) async fn filter_out_persistent_children(
    requests: &Requests,
    lock_path: &ZkPath,
    names: &mut Vec<String>,
) -> RequestResult<()> {
    let is_ambiguous = |name: &&String| {
        !name.starts_with("_c_")
            && matches!(parse_scheme(name), Some(Scheme::CuratorMutex | Scheme::CuratorLatch | Scheme::CuratorLease))
    };
    let ambiguous: Vec<_> = names.iter().filter(is_ambiguous).cloned().collect();
    let stats = join_all(ambiguous.iter().map(|name| requests.check_stat(lock_path.child(name).as_str()))).await;
    let mut persistent = HashSet::new();
    for (name, stat) in ambiguous.into_iter().zip(stats) {
        match stat {
            Ok(Some(stat)) if stat.ephemeral_owner == 0 => {
                persistent.insert(name);
            }
            Err(error) if !error.is_rejection() => return Err(error),
            _ => {}
        }
    }
    names.retain(|name| !persistent.contains(name));
    Ok(())
}

/// Searches `names`, the children of `lock_path`, for an incompatible node. Sends no request if all are contenders.
pub(crate) async fn find_incompatible_node(
    requests: &Requests,
    lock_path: &ZkPath,
    names: &[String],
) -> RequestResult<Option<IncompatibleNode>> {
    if names.iter().any(|name| name == LEASES) {
        let leases = get_children_or_empty(requests, &lock_path.child(LEASES)).await?;
        if let Some(lease) = leases.iter().find(|name| parse_scheme(name) == Some(Scheme::CuratorLease)) {
            return Ok(Some(IncompatibleNode { node: format!("{LEASES}/{lease}"), scheme: Scheme::CuratorLease }));
        }
    }
    find_unknown_claim(requests, lock_path, names).await
}

/// Searches the parent of `leases`, which is a semaphore's path, for any other kind of lock.
pub(super) async fn find_lock_on_semaphore_path(
    requests: &Requests,
    leases: &ZkPath,
) -> RequestResult<Option<IncompatibleNode>> {
    let lock_path = leases.parent().unwrap_or_else(ZkPath::root);
    let mut names = get_children_or_empty(requests, &lock_path).await?;
    filter_out_persistent_children(requests, &lock_path, &mut names).await?;
    match names.iter().find_map(|name| Some(IncompatibleNode { scheme: parse_scheme(name)?, node: name.clone() })) {
        None => find_unknown_claim(requests, &lock_path, &names).await,
        found => Ok(found),
    }
}

/// Searches `names` for a claim in an unsupported scheme. A persistent child is never a claim. A child whose stat
/// request is rejected counts as one.
async fn find_unknown_claim(
    requests: &Requests,
    lock_path: &ZkPath,
    names: &[String],
) -> RequestResult<Option<IncompatibleNode>> {
    let candidates = names.iter().filter(|name| !is_contender(name));
    let candidates: Vec<_> = candidates
        .filter_map(|name| Some(IncompatibleNode { scheme: guess_scheme(name)?, node: name.clone() }))
        .collect();
    let stats =
        join_all(candidates.iter().map(|candidate| requests.check_stat(lock_path.child(&candidate.node).as_str())))
            .await;
    for (candidate, stat) in candidates.into_iter().zip(stats) {
        match stat {
            Ok(stat) if stat.is_none_or(|stat| stat.ephemeral_owner == 0) => {}
            Err(error) if !error.is_rejection() => return Err(error),
            _ => return Ok(Some(candidate)),
        }
    }
    Ok(None)
}

fn guess_scheme(name: &str) -> Option<Scheme> {
    // An overflowed sequence counter produces negative numbers, some of which have one digit less.
    let has_sequence_suffix = name.as_bytes().last_chunk::<10>().is_some_and(|[first, digits @ ..]| {
        (first.is_ascii_digit() || *first == b'-') && digits.iter().all(u8::is_ascii_digit)
    });
    if name.len() == 32 && name.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        Some(Scheme::KazooSemaphore)
    } else if name.starts_with("queue-") {
        has_sequence_suffix.then_some(Scheme::WorkQueue)
    } else {
        has_sequence_suffix.then_some(Scheme::Unknown)
    }
}

async fn get_children_or_empty(requests: &Requests, lock_path: &ZkPath) -> RequestResult<Vec<String>> {
    match requests.get_children(lock_path.as_str()).await {
        Err(error) if error.is_rejection() => Ok(Vec::new()),
        listing => Ok(listing?.0),
    }
}
