//! The errors of a single request, classified by what they prove.

use zookeeper_client as zk;

use crate::error::Error;
use crate::path::ZkPath;

/// The result of one request on one connection.
pub(crate) type RequestResult<T> = Result<T, RequestError>;

/// Why a request failed.
#[derive(Clone, Debug, PartialEq, Eq, derive_more::Display)]
pub(crate) enum RequestError {
    /// The request was not applied, and may be sent again: it never left the queue, or the server throttled it.
    #[display("the request was not sent")]
    NotSent,
    /// The request would exceed the session's limit of ephemeral nodes, and was not sent.
    #[display("too many ephemeral nodes")]
    TooManyEphemerals,
    /// No valid response arrived. The server may have applied the request.
    OutcomeUnknown(zk::Error),
    /// The server rejected the request.
    Server(ServerError),
}

/// An error response of the server.
#[derive(Clone, Debug, PartialEq, Eq, derive_more::Display)]
#[display("{}", zk::Error::from(self.clone()))]
pub(crate) enum ServerError {
    NoNode,
    NoAuth,
    BadVersion,
    NodeExists,
    NotEmpty,
    NoChildrenForEphemerals,
    InvalidAcl,
    QuotaExceeded,
    Unimplemented,
    Other(zk::Error),
}

const NAMED_ERRORS: [(ServerError, zk::Error); 9] = [
    (ServerError::NoNode, zk::Error::NoNode),
    (ServerError::NoAuth, zk::Error::NoAuth),
    (ServerError::BadVersion, zk::Error::BadVersion),
    (ServerError::NodeExists, zk::Error::NodeExists),
    (ServerError::NotEmpty, zk::Error::NotEmpty),
    (ServerError::NoChildrenForEphemerals, zk::Error::NoChildrenForEphemerals),
    (ServerError::InvalidAcl, zk::Error::InvalidAcl),
    (ServerError::QuotaExceeded, zk::Error::QuotaExceeded),
    (ServerError::Unimplemented, zk::Error::Unimplemented),
];

impl RequestError {
    pub const CONNECTION_LOSS: Self = Self::OutcomeUnknown(zk::Error::ConnectionLoss);
    pub const CLIENT_CLOSED: Self = Self::OutcomeUnknown(zk::Error::ClientClosed);

    /// Returns the error for a condition that has no error code.
    pub fn unexpected(description: impl Into<String>) -> Self {
        Self::OutcomeUnknown(zk::Error::UnexpectedError(description.into()))
    }

    /// Returns true if the request was not applied, and sending it again would return the same error.
    pub fn is_rejection(&self) -> bool {
        matches!(self, Self::Server(_) | Self::TooManyEphemerals)
    }

    /// Returns the public error for a request on `path` that was not applied.
    pub fn into_error(self, path: &ZkPath) -> Error {
        let path = path.clone();
        match self {
            Self::Server(ServerError::NoNode) => Error::NoNode { path },
            Self::Server(ServerError::NodeExists) => Error::NodeExists { path },
            Self::Server(ServerError::BadVersion) => Error::BadVersion { path },
            Self::Server(ServerError::NotEmpty) => Error::NotEmpty { path },
            Self::Server(ServerError::NoAuth) => Error::NoAuth { path },
            Self::TooManyEphemerals => Error::TooManyEphemerals { path },
            other => Error::Refused { path, source: other.into_source() },
        }
    }

    /// Returns the public error for a write on `path` that may have been applied.
    pub fn into_outcome_unknown(self, path: &ZkPath) -> Error {
        Error::OutcomeUnknown { path: path.clone(), source: self.into_source() }
    }

    fn into_source(self) -> zk::Error {
        match self {
            Self::NotSent => zk::Error::Throttled,
            Self::TooManyEphemerals => zk::Error::UnexpectedError(self.to_string()),
            Self::OutcomeUnknown(source) => source,
            Self::Server(error) => error.into(),
        }
    }
}

impl From<zk::Error> for RequestError {
    fn from(error: zk::Error) -> Self {
        const UNKNOWN_SESSION: i32 = -12;
        const REQUEST_TIMEOUT: i32 = -122;
        if let Some((named, _)) = NAMED_ERRORS.into_iter().find(|(_, source)| *source == error) {
            return Self::Server(named);
        }
        match error {
            zk::Error::Throttled => Self::NotSent,
            zk::Error::UnexpectedErrorCode(UNKNOWN_SESSION | REQUEST_TIMEOUT) => Self::OutcomeUnknown(error),
            zk::Error::BadArguments(_)
            | zk::Error::MarshallingError
            | zk::Error::NotReadOnly
            | zk::Error::UnexpectedErrorCode(_) => Self::Server(ServerError::Other(error)),
            _ => Self::OutcomeUnknown(error),
        }
    }
}

impl From<ServerError> for zk::Error {
    fn from(error: ServerError) -> Self {
        if let ServerError::Other(source) = error {
            return source;
        }
        let named = NAMED_ERRORS.into_iter().find(|(named, _)| *named == error);
        named.map_or_else(|| Self::UnexpectedError(format!("{error:?}")), |(_, source)| source)
    }
}
