//! The crate's error type.

use std::sync::Arc;

use zk_recipes_engine::Scheme;
use zk_recipes_policies::Contender;
use zookeeper_client as zk;

use crate::path::{InvalidPath, ZkPath};

/// The result of this crate's calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error returned by a user-supplied callback.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// A server reports a disabled SASL mechanism in the same way as a wrong password.
const DIGEST_MD5_HINT: &str = if cfg!(feature = "sasl-digest-md5") {
    " (for SASL's DIGEST-MD5, servers from 3.9.6 on also need -Dzookeeper.fips-mode=false)"
} else {
    ""
};

/// The error of a failed call. Paths are relative to the namespace of the handle that was called.
///
/// Only [`OutcomeUnknown`](Self::OutcomeUnknown) leaves it unknown whether the requested write was applied.
#[derive(Clone, Debug, derive_more::Display)]
#[non_exhaustive]
#[doc(alias = "KeeperException")]
pub enum Error {
    /// A string is not a valid ZooKeeper path.
    #[display("{_0}")]
    InvalidPath(InvalidPath),
    /// A setting or an argument is invalid. The message names it.
    #[display("{_0}")]
    InvalidArgument(String),
    /// The node does not exist or, for a create, its parent does not.
    #[display("no node at {path}")]
    NoNode {
        /// The node that is missing.
        path: ZkPath,
    },
    /// The node to be created exists.
    #[display("{path} already exists")]
    NodeExists {
        /// The node.
        path: ZkPath,
    },
    /// The node does not have the expected version.
    #[display("{path} does not have the expected version")]
    BadVersion {
        /// The node.
        path: ZkPath,
    },
    /// The node to be deleted has children.
    #[display("{path} has children")]
    NotEmpty {
        /// The node.
        path: ZkPath,
    },
    /// An ACL forbids the request.
    #[display("permission denied on {path}")]
    NoAuth {
        /// The node.
        path: ZkPath,
    },
    /// The request exceeds the [packet limit](crate::FrameworkBuilder::packet_limit), or its entry in the server's
    /// transaction log would exceed twice that limit. It was not sent.
    #[display("the request for {path} is {size} bytes, over the limit of {limit}")]
    TooLarge {
        /// The node.
        path: ZkPath,
        /// The size of the request or of its log entry, in bytes.
        size: usize,
        /// The limit in bytes.
        limit: usize,
    },
    /// The session's ephemeral nodes have reached the limit beyond which a server could not close the session. Their
    /// paths, plus four bytes each, may total 1.5 times the [packet limit](crate::FrameworkBuilder::packet_limit): by
    /// default, about 16,000 lock contenders.
    #[display("cannot create {path}: the session's ephemeral node paths would exceed 1.5 times `packet_limit`")]
    TooManyEphemerals {
        /// The node, lock, election or semaphore.
        path: ZkPath,
    },
    /// A step of a transaction failed, so none was applied.
    #[display("step {step} of the transaction failed: {cause}")]
    Transaction {
        /// The zero-based index of the step.
        step: usize,
        /// The error of that step.
        cause: Box<Error>,
    },
    /// The first connection could not be established before the retry policy was exhausted.
    #[display("cannot connect to ZooKeeper at {servers}")]
    Connect {
        /// The servers that were tried.
        servers: String,
        /// The error of each server.
        source: Arc<dyn std::error::Error + Send + Sync>,
    },
    /// ZooKeeper was unreachable until the retry policy was exhausted.
    #[display("connection loss on {path}: retry policy exhausted")]
    ConnectionLoss {
        /// The node.
        path: ZkPath,
    },
    /// The servers closed the connection on every attempt at an operation, without a response, until the retry policy
    /// was exhausted.
    #[display("{operation} on {path} appears unsupported: the server closed the connection on every attempt")]
    Unsupported {
        /// The node.
        path: ZkPath,
        /// The operation's name in ZooKeeper's protocol.
        operation: &'static str,
    },
    /// A write was sent, and its response was lost. It may or may not have been applied.
    #[display("the outcome of the write to {path} is unknown: the response was lost")]
    OutcomeUnknown {
        /// The node.
        path: ZkPath,
        /// The error that caused the loss of the response.
        source: zk::Error,
    },
    /// The timeout of a wait expired.
    #[display("timed out waiting for {path}")]
    Timeout {
        /// The lock, election or semaphore.
        path: ZkPath,
    },
    /// The guard was lost, so another contender may have held the lock in the meantime.
    #[display("the guard for {path} was lost")]
    Lost {
        /// The lock, election or semaphore.
        path: ZkPath,
    },
    /// A node's data is not in the format of its recipe. The node is unchanged.
    #[display("malformed data at {path}: {reason}")]
    Malformed {
        /// The node.
        path: ZkPath,
        /// The parse error.
        reason: String,
    },
    /// A function passed to [`validate`](crate::Watch::validate) or [`try_map`](crate::Watch::try_map) rejected a
    /// value.
    #[display("invalid value: {reason}")]
    InvalidValue {
        /// The function's error.
        reason: String,
    },
    /// The sum would overflow the counter. The counter is unchanged.
    #[display("the counter {path} would overflow")]
    Overflow {
        /// The counter.
        path: ZkPath,
    },
    /// The function passed to an update returned an error, so nothing was written.
    #[display("the update of {path} was aborted by its update function")]
    Aborted {
        /// The node.
        path: ZkPath,
        /// The function's error.
        source: Arc<dyn std::error::Error + Send + Sync>,
    },
    /// For one session timeout, every attempt of an update conflicted with writers that do not join its queue of
    /// waiters. Nothing was written.
    #[display("the update of {path} conflicted with another writer in all of {attempt_count} attempts")]
    WriteConflict {
        /// The node.
        path: ZkPath,
        /// The number of writes that were attempted.
        attempt_count: usize,
    },
    /// The work queue is at its capacity.
    #[display("the queue {path} is full: `capacity` is {capacity} items")]
    QueueFull {
        /// The queue.
        path: ZkPath,
        /// Its [capacity](crate::WorkQueue::with_capacity).
        capacity: usize,
    },
    /// The lock path has a contender that ignores this recipe's nodes, so the two would not exclude each other.
    #[display("{path} is in use by an incompatible {kind}: {node}. {}", get_advice(kind))]
    IncompatibleContender {
        /// The lock, election or semaphore.
        path: ZkPath,
        /// The contender's node name.
        node: String,
        /// The contender's naming scheme.
        kind: &'static str,
    },
    /// The fairness policy has a cycle, so these waiters would wait for each other forever. This acquire has left the
    /// queue, which breaks the cycle.
    #[display("the fairness policy of {path} has a cycle: {}", format_cycle(cycle))]
    PolicyCycle {
        /// The lock, election or semaphore.
        path: ZkPath,
        /// The waiters, starting with this one. Each yields to the next, and the last to the first.
        cycle: Vec<Contender>,
    },
    /// The parent has exhausted its 2^31 sequence numbers. Recipes [reset](crate::Framework::reset_sequence) them once
    /// it is empty, if its ACL permits that.
    #[display(
        "{path} has exhausted its 2^31 sequence numbers: it must be recreated once it is empty, which recipes do if \
         they have CREATE and DELETE on its parent, and ADMIN on a digest ACL"
    )]
    SequenceExhausted {
        /// The parent of the sequential nodes.
        path: ZkPath,
    },
    /// The server rejected the credentials. The handle is closed.
    #[display("ZooKeeper rejected the credentials{DIGEST_MD5_HINT}")]
    AuthFailed,
    /// The handle has been closed.
    #[display("the ZooKeeper handle is closed")]
    Closed,
    /// The handle is closed, but no server has confirmed that its session is closed. Its ephemeral nodes, and therefore
    /// its locks, may remain until the session expires.
    #[display("no server confirmed the session close, so its ephemeral nodes may remain until it expires")]
    NotClosed,
    /// A background task of this crate panicked. It deletes the nodes that it created.
    #[display("a background task of zk-recipes panicked")]
    Panicked,
    /// The server rejected the request for another reason, such as a quota or a disabled feature.
    #[display("ZooKeeper rejected the request for {path}{}", get_hint(source))]
    Refused {
        /// The node.
        path: ZkPath,
        /// The server's error.
        source: zk::Error,
    },
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            // Its message includes that of `cause`.
            Self::Transaction { cause, .. } => cause.source(),
            Self::Connect { source, .. } | Self::Aborted { source, .. } => Some(&**source),
            Self::OutcomeUnknown { source, .. } | Self::Refused { source, .. } => Some(source),
            _ => None,
        }
    }
}

impl From<InvalidPath> for Error {
    fn from(error: InvalidPath) -> Self {
        Self::InvalidPath(error)
    }
}

impl Error {
    /// Returns the path that the error concerns, if there is one. For a transaction, it is that of the failed step.
    pub fn path(&self) -> Option<&ZkPath> {
        match self {
            Self::NoNode { path }
            | Self::NodeExists { path }
            | Self::BadVersion { path }
            | Self::NotEmpty { path }
            | Self::NoAuth { path }
            | Self::TooLarge { path, .. }
            | Self::TooManyEphemerals { path }
            | Self::ConnectionLoss { path }
            | Self::Unsupported { path, .. }
            | Self::OutcomeUnknown { path, .. }
            | Self::Timeout { path }
            | Self::Lost { path }
            | Self::Malformed { path, .. }
            | Self::Overflow { path }
            | Self::Aborted { path, .. }
            | Self::WriteConflict { path, .. }
            | Self::QueueFull { path, .. }
            | Self::IncompatibleContender { path, .. }
            | Self::PolicyCycle { path, .. }
            | Self::SequenceExhausted { path }
            | Self::Refused { path, .. } => Some(path),
            Self::Transaction { cause, .. } => cause.path(),
            Self::InvalidPath(_)
            | Self::InvalidArgument(_)
            | Self::InvalidValue { .. }
            | Self::Connect { .. }
            | Self::AuthFailed
            | Self::Closed
            | Self::NotClosed
            | Self::Panicked => None,
        }
    }

    /// Returns true if the call had no effect and its cause is transient, so that the same call is safe and may succeed
    /// later: [`Connect`](Self::Connect), [`ConnectionLoss`](Self::ConnectionLoss), [`Timeout`](Self::Timeout),
    /// [`WriteConflict`](Self::WriteConflict) and [`QueueFull`](Self::QueueFull).
    ///
    /// It is false for [`OutcomeUnknown`](Self::OutcomeUnknown), since a retry could apply the write twice.
    pub fn is_retryable(&self) -> bool {
        matches!(
            self,
            Self::Connect { .. }
                | Self::ConnectionLoss { .. }
                | Self::Timeout { .. }
                | Self::WriteConflict { .. }
                | Self::QueueFull { .. }
        )
    }

    pub(crate) fn incompatible(path: &ZkPath, node: String, scheme: Scheme) -> Self {
        Self::IncompatibleContender { path: path.clone(), node, kind: scheme.name() }
    }

    pub(crate) fn invalid(reason: impl Into<String>) -> Self {
        Self::InvalidArgument(reason.into())
    }
}

fn format_cycle(cycle: &[Contender]) -> String {
    let waiters: Vec<_> = cycle.iter().chain(cycle.first()).map(|waiter| format!("({waiter})")).collect();
    waiters.join(" yields to ")
}

fn get_hint(server_error: &zk::Error) -> &'static str {
    match server_error {
        zk::Error::Unimplemented => ": the operation is disabled, or unsupported as on some servers before 3.6",
        zk::Error::NoChildrenForEphemerals => ": its parent is ephemeral",
        zk::Error::MarshallingError => {
            ": if zookeeper.watchManagerName is WatchManagerOptimized, it lacks the persistent watches that tree \
             caches, `persistent_watch`, groups, discovery and shards require"
        }
        _ => "",
    }
}

fn get_advice(kind: &str) -> &'static str {
    const ADVICE: [(Scheme, &str); 6] = [
        (Scheme::WorkQueue, "Use a work queue there, or `zkr jobs`"),
        (Scheme::CuratorReadWrite, "Use a read-write lock there"),
        (Scheme::CuratorMutex, "Use a mutex there, also with a LeaderSelector"),
        (Scheme::CuratorLatch, "Use an election there"),
        (Scheme::CuratorLease, "Use a semaphore there, with one permit for an InterProcessSemaphoreMutex"),
        (Scheme::Kazoo, "Use a lock with kazoo's names there"),
    ];
    let entry = ADVICE.iter().find(|(scheme, _)| scheme.name() == kind);
    entry.map_or("Use another path", |(_, advice)| advice)
}
