//! Lists the holders and waiters of a lock.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use zk_recipes_engine::{QueueEntry, Scheme, parse_queue};
use zk_recipes_policies::{FairnessPolicy, Mode, StrictFifo};

use super::incompatible::{IncompatibleNode, filter_out_persistent_children, find_incompatible_node};
use crate::client::{NoNode, RequestResult, Server, Stat};
use crate::error::Result;
use crate::session::{Connection, RequestKind, ResolvedPath};

const MAX_READ_ATTEMPTS: usize = 3;

/// A contender in a lock queue, from this crate, Curator or kazoo. Local readers that share a node are listed once.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Participant {
    /// The name of its node.
    pub node: String,
    /// The mode that it holds or requests.
    pub mode: Mode,
    /// True if no contender in the queue blocks it. It then holds the lock, or is about to be granted it or to yield.
    pub holds: bool,
    /// True if its policy has parked it, so that other contenders can bypass it.
    pub parked: bool,
    /// The [name](crate::FairnessPolicy::name) of its policy. `None` for another library's contender.
    pub policy: Option<String>,
    /// Its priority.
    pub priority: i32,
    /// The naming scheme of its node, such as `kazoo lock`. `None` while it is parked.
    pub kind: Option<&'static str>,
    /// Its holder data or election id. Empty if the node is not readable.
    pub data: Vec<u8>,
    /// The creation time of its current node, by the server's clock. `None` if the node is not readable.
    pub since: Option<SystemTime>,
    /// The session that owns its node. `None` if the node is not readable.
    pub session_id: Option<i64>,
    pub(crate) scheme: Option<Scheme>,
}

/// Returns the claims in queue order, then the parked contenders in arrival order.
pub(crate) async fn participants(lock_path: &ResolvedPath) -> Result<Vec<Participant>> {
    let mut call = lock_path.call();
    let mut attempt_count = 0;
    loop {
        let snapshot = call.execute(RequestKind::Repeatable, |connection| read_queue(connection, lock_path)).await?;
        let queue = match snapshot {
            QueueSnapshot::Entries(entries) => entries,
            QueueSnapshot::Incompatible(node) => return Err(node.into_error(&lock_path.path)),
        };
        attempt_count += 1;
        // A node that was deleted after the listing may have been replaced by a contender that is still waiting.
        let may_have_moved = |(entry, node): &EntryWithNode| {
            matches!(node, Err(Server(NoNode)))
                && entry.policy.as_ref().is_some_and(|policy| policy != StrictFifo.name())
        };
        if attempt_count == MAX_READ_ATTEMPTS || !queue.iter().any(may_have_moved) {
            return Ok(queue.into_iter().filter_map(to_participant).collect());
        }
    }
}

/// Returns true if `path` names a contender in this crate's format.
pub(crate) fn is_own_contender(path: &str) -> bool {
    parse_queue(path.rsplit('/').take(1)).iter().any(|entry| entry.policy.is_some())
}

type EntryWithNode = (QueueEntry, RequestResult<(Vec<u8>, Stat)>);

enum QueueSnapshot {
    Entries(Vec<EntryWithNode>),
    Incompatible(IncompatibleNode),
}

async fn read_queue(connection: Arc<Connection>, lock_path: &ResolvedPath) -> RequestResult<QueueSnapshot> {
    let mut names = match connection.requests.get_children(lock_path.absolute.as_str()).await {
        Err(Server(NoNode)) => Vec::new(),
        listing => listing?.0,
    };
    filter_out_persistent_children(&connection.requests, &lock_path.absolute, &mut names).await?;
    if let Some(incompatible_node) = find_incompatible_node(&connection.requests, &lock_path.absolute, &names).await? {
        return Ok(QueueSnapshot::Incompatible(incompatible_node));
    }
    let queue = parse_queue(names.iter().map(String::as_str));
    let paths = queue.iter().map(|entry| lock_path.absolute.child(&entry.name).to_string()).collect();
    let nodes = connection.requests.read_data(paths).await?;
    Ok(QueueSnapshot::Entries(queue.into_iter().zip(nodes).collect()))
}

fn to_participant((entry, node): EntryWithNode) -> Option<Participant> {
    let (data, stat) = match node {
        Ok((data, stat)) => (data, Some(stat)),
        Err(Server(NoNode)) => return None,
        _ => (Vec::new(), None),
    };
    let QueueEntry { name, contender, policy, scheme, is_unblocked, .. } = entry;
    let kind = scheme.map(Scheme::name);
    let since = stat.and_then(|stat| {
        let creation_time = Duration::from_millis(stat.ctime.unsigned_abs());
        SystemTime::UNIX_EPOCH.checked_add(creation_time)
    });
    Some(Participant {
        node: name,
        mode: contender.mode(),
        holds: is_unblocked,
        parked: kind.is_none(),
        policy,
        priority: contender.priority(),
        kind,
        data,
        since,
        session_id: stat.map(|stat| stat.ephemeral_owner),
        scheme,
    })
}
