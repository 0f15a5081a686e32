//! Decoding a node's data into a typed value.

use std::sync::Arc;

use super::Watch;
use crate::cache::snapshot::{NodeState, Snapshot};
use crate::error::{BoxError, Error};
use crate::path::ZkPath;

/// A node's data as a `T`: `None` if the node is absent.
pub type Decoded<T> = Result<Option<T>, DecodeError>;

/// The reason that a node has no decoded value.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum DecodeError {
    /// The node's ACL denies this client read access.
    #[error("permission to read {0} is denied")]
    Unreadable(ZkPath),
    /// The decoder rejected the node's data.
    #[error(transparent)]
    Invalid(InvalidData),
}

/// A node's data that a decoder has rejected.
#[derive(Clone, Debug, thiserror::Error)]
#[error("cannot decode the data of {path}: {cause}")]
#[non_exhaustive]
pub struct InvalidData {
    /// The node's path.
    pub path: ZkPath,
    /// The decoder's error.
    pub cause: Arc<dyn std::error::Error + Send + Sync>,
}

impl DecodeError {
    /// Returns the node's path.
    pub fn path(&self) -> &ZkPath {
        match self {
            Self::Unreadable(path) | Self::Invalid(InvalidData { path, .. }) => path,
        }
    }

    pub(super) fn invalid(path: &ZkPath, cause: impl Into<BoxError>) -> Self {
        Self::Invalid(InvalidData { path: path.clone(), cause: cause.into().into() })
    }
}

impl From<DecodeError> for Error {
    fn from(error: DecodeError) -> Self {
        match error {
            DecodeError::Unreadable(path) => Self::NoAuth { path },
            DecodeError::Invalid(InvalidData { path, cause }) => Self::Malformed { path, reason: cause.to_string() },
        }
    }
}

/// Compares by message, so that [`Watch::distinct`] works on decoded values.
impl PartialEq for DecodeError {
    fn eq(&self, other: &Self) -> bool {
        self.to_string() == other.to_string()
    }
}

impl Watch<Snapshot> {
    /// Decodes the node's data. If `decode` rejects the data, the value is an `Err` until the data changes.
    ///
    /// An outage produces no new value: call [`is_stale`](Self::is_stale) on the result. `decode` runs lazily, like the
    /// function of a [`map`](Self::map).
    pub fn decode<T, E>(&self, decode: impl Fn(&[u8]) -> Result<T, E> + Send + 'static) -> Watch<Decoded<T>>
    where
        T: Clone + Send + Sync + 'static,
        E: Into<BoxError>,
    {
        self.without_stale_flag().map(move |node| {
            let decoded = get_decodable_data(&node)?.map(&decode).transpose();
            decoded.map_err(|error| DecodeError::invalid(node.path(), error))
        })
    }

    /// [Decodes](Self::decode) the node's data as JSON.
    #[cfg(feature = "json")]
    pub fn json<T: serde::de::DeserializeOwned + Clone + Send + Sync + 'static>(&self) -> Watch<Decoded<T>> {
        // Windows editors prepend a byte order mark, which JSON parsers may ignore.
        self.decode(|data| serde_json::from_slice(crate::json::strip_byte_order_mark(data)))
    }
}

/// Returns the data of `node`, or `None` if it is absent. Fails if it exists and the snapshot lacks its data.
pub(super) fn get_decodable_data(node: &Snapshot) -> Result<Option<&[u8]>, DecodeError> {
    match node.stored_data() {
        Some(Ok(data)) => Ok(Some(data)),
        Some(Err(reason)) => Err(DecodeError::invalid(node.path(), reason.to_string())),
        None if node.state() == NodeState::Unreadable => Err(DecodeError::Unreadable(node.path().clone())),
        None => Ok(None),
    }
}
