//! The inputs and outputs of a [`Coordinator`](crate::Coordinator).

use std::sync::Arc;

use zk_recipes_policies::{Contender, Mode};

use crate::names::Name;
use crate::schemes::Scheme;

/// Identifies one acquire call, and then its guard. Later calls have greater ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct CallerId(pub u64);

/// The parameters of an acquire.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AcquireOptions {
    /// Shared or exclusive.
    pub mode: Mode,
    /// The priority that is passed to the policy.
    pub priority: i32,
    /// A holder that becomes a waiter again, as this caller. It is notified with `Left`, and this caller has its
    /// ticket.
    pub resumes: Option<CallerId>,
    /// The data of the contender's nodes.
    pub data: Arc<[u8]>,
    /// If false, the acquire fails with [`Failure::Busy`] instead of waiting.
    pub waits: bool,
    /// The path of a node outside the lock path, which the claim must replace atomically. If the claim is not created,
    /// or is deleted, the acquire fails with [`Failure::Lost`] instead of queueing again.
    pub replaces: Option<Arc<str>>,
}

impl AcquireOptions {
    /// Returns true if callers with equal options may share one claim.
    pub(crate) fn is_shareable(&self) -> bool {
        self.mode == Mode::Read && self.waits
    }
}

/// An action that the driver must execute.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Send a request. The server must receive the requests, and the coordinator their responses, in this order.
    Send(Request),
    /// Deliver a notification to a caller.
    Notify(CallerId, Notification),
}

/// A request on the lock path or its children. Each is atomic unless stated otherwise.
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each variant explains its fields")]
pub enum Request {
    /// Create an ephemeral sequential child, after creating the lock path if `create_parent`.
    Create { prefix: String, data: Arc<[u8]>, create_parent: bool },
    /// Create the lock path, which must not exist, and an ephemeral sequential child. That child is then the only one.
    /// If `create_ancestors`, first create the missing ancestors of the lock path.
    CreateFirst { prefix: String, data: Arc<[u8]>, create_ancestors: bool },
    /// Delete the node at `path`, and create an ephemeral sequential child.
    Replace { path: Arc<str>, prefix: String, data: Arc<[u8]> },
    /// Create an ephemeral sequential child, if `yield_target` exists.
    CreateBehind { yield_target: Name, prefix: String, data: Arc<[u8]> },
    /// Set `parked`'s data (for the zxid), delete it, and create an ephemeral sequential child.
    Unpark { parked: Name, prefix: String, data: Arc<[u8]> },
    /// Delete `claim` and create the ephemeral child `parked`.
    Park { claim: Name, parked: Name, data: Arc<[u8]> },
    /// Set `claim`'s data (to wake its watchers) and create the ephemeral child `read_node`.
    Downgrade { claim: Name, read_node: Name, data: Arc<[u8]> },
    /// Delete all of these, or none.
    Delete(Vec<Name>),
    /// Delete these and the lock path. Fails if that has other children, or if its data was set.
    DeleteLast(Vec<Name>),
    /// List the children, and watch the lock path's children once if `watch`.
    List { watch: bool },
    /// Check which of these children do not exist. Need not be atomic.
    Probe(Vec<Name>),
    /// Watch a child's data once.
    Watch(Name),
    /// Delete and create the lock path, to reset its sequence counter. Fails unless it is empty.
    RecreateParent,
}

/// The response to a successful [`Request`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each variant explains its fields")]
pub enum Response {
    /// For the creates and `Unpark`: the new child's name and, if it is a claim, the zxid that created it.
    Created(Name, Option<u64>),
    /// For `List`: the names of the children.
    Children(Vec<String>),
    /// For `List`, if `node` shows that the lock path is used by a lock that would ignore our nodes.
    Incompatible { children: Vec<String>, node: Name, scheme: Scheme },
    /// For `Probe`: the children that do not exist.
    Missing(Vec<Name>),
    /// For `Watch`: the zxid that created the child, and whether its data was set since.
    WatchSet { zxid: u64, is_modified: bool },
    /// For all other requests.
    Done,
}

/// The error of a failed [`Request`], which has changed nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Rejection {
    /// The child or the lock path does not exist.
    NoNode,
    /// An ACL rejects the request.
    NoAuth,
    /// A hard quota rejects the request.
    QuotaExceeded,
    /// The server does not implement the operation.
    Unsupported,
    /// The session has reached its limit of ephemeral nodes.
    TooManyNodes,
    /// The lock path is an ephemeral node, which can have no children.
    EphemeralParent,
    /// The lock path still has children.
    NotEmpty,
    /// The server does not accept the ACL of our nodes.
    InvalidAcl,
    /// The request was [batched](crate::count_batchable_writes) with another one that failed, and may be sent again.
    Aborted,
    /// The response type does not match the request.
    UnexpectedResponse,
    /// Any other error, with the client's message.
    Other(String),
}

/// The event that triggered a watch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum WatchEvent {
    /// This child was deleted.
    Deleted(Name),
    /// This child's data was set.
    Modified(Name),
    /// The lock path's children changed.
    Children,
}

/// A notification for a caller.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Notification {
    /// The caller has acquired the lock.
    Granted {
        /// The name of its claim.
        node: Name,
        /// Its fencing token.
        token: u64,
    },
    /// The acquire or downgrade failed. The coordinator has removed the caller.
    Failed(Failure),
    /// The caller's write hold has become a read hold.
    Downgraded,
    /// The caller's node was deleted, or its session has ended.
    Lost,
    /// The caller has left, and its node is deleted unless other callers share it. The coordinator has removed the
    /// caller.
    Left(Result<(), Failure>),
}

/// The reason why an acquire, downgrade or release failed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The lock is unavailable, and `waits` is false.
    Busy,
    /// The caller's node was deleted externally.
    Lost,
    /// This child is a contender whose scheme ignores our nodes.
    Incompatible(Name, Scheme),
    /// The lock path's sequence counter is exhausted.
    SequenceExhausted,
    /// The policy panicked.
    PolicyPanicked,
    /// Each of these parked contenders yields to the next, and the last to the first, which is the caller.
    PolicyCycle(Vec<Contender>),
    /// The driver panicked.
    DriverPanicked,
    /// The server rejected a request.
    Server(Rejection),
}
