//! The `zookeeper-client` crate, re-exported for [`Framework::with_client`](crate::Framework::with_client) and for TLS
//! and SASL options.

// This is also the only module that calls that crate. Callers queue requests, and the connection's driver passes them
// to the client. Since nothing else holds the client, the driver can bound the requests in flight, knows which were
// never sent, and can close the session over its own connection.

mod access;
mod bandwidth;
mod batch;
mod capabilities;
mod captured_task;
mod driver;
mod ephemerals;
mod error;
mod handshake;
mod heartbeat;
mod identity_size;
mod lender;
mod oneshot_watch;
mod persistent_events;
pub(crate) mod request_size;
mod requests;
mod send_queue;
mod watched_node;
mod window;
mod writes;

pub use zookeeper_client::*;

pub(crate) use self::access::Access;
pub(crate) use self::batch::{MAX_BATCH_BYTES, count_batched_paths, split_into_batches};
pub(crate) use self::capabilities::{Capabilities, OptionalOperation};
pub(crate) use self::captured_task::Liveness;
pub(crate) use self::driver::{ConnectionDriver, Disconnect};
pub(crate) use self::ephemerals::Ephemerals;
pub(crate) use self::error::RequestError::Server;
pub(crate) use self::error::ServerError::{
    BadVersion, InvalidAcl, NoAuth, NoChildrenForEphemerals, NoNode, NodeExists, NotEmpty, QuotaExceeded, Unimplemented,
};
pub(crate) use self::error::{RequestError, RequestResult, ServerError};
pub(crate) use self::handshake::{ConnectError, Handshake, RawConnection};
pub(crate) use self::heartbeat::EmptyWriter;
pub(crate) use self::identity_size::query_expansion_size;
pub(crate) use self::lender::ClientLender;
pub(crate) use self::oneshot_watch::{OneshotWatch, PendingEvent};
pub(crate) use self::persistent_events::{PathEvent, PersistentEvents};
pub(crate) use self::requests::Requests;
pub(crate) use self::send_queue::{ConnectionContext, LeaseTracker, Priority, SendQueue};
pub(crate) use self::watched_node::{WatchType, WatchedNode, is_same_node};
pub(crate) use self::writes::{CreateRequest, WriteOp};
