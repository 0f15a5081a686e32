//! The options of a node to create, in a single request or in a transaction.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::encoding::Encoding;
use super::size;
use crate::client::{Acl, CreateMode, CreateRequest, request_size};
use crate::error::{Error, Result};
use crate::session::{ResolvedPath, Scope};

const MAX_TTL: Duration = Duration::from_millis((1 << 40) - 1);
/// Replaces the sequence number while a sequential node's path is validated, because the prefix may end in `/` or `.`.
const SEQUENCE_PLACEHOLDER: &str = "0";

/// Generates the options that [`NewNode`] and [`Create`](super::Create) share.
macro_rules! node_options {
    ($($node:ident)?) => {
        /// Sets the node's data. Empty by default.
        pub fn data(mut self, data: impl AsRef<[u8]>) -> Self {
            self$(.$node)?.data = data.as_ref().into();
            self
        }

        /// Stores the data [compressed](crate::gzip), as Curator's option does.
        #[cfg(feature = "gzip")]
        pub fn compressed(mut self) -> Self {
            self$(.$node)?.encoding = $crate::ops::encoding::Encoding::Gzip;
            self
        }

        /// Makes the node ephemeral: the server deletes it when this session ends.
        #[doc(alias = "withMode")]
        pub fn ephemeral(mut self) -> Self {
            self$(.$node)?.ephemeral = true;
            self
        }

        /// Makes the node sequential: the server appends an increasing ten-digit number to the name.
        #[doc(alias = "withMode")]
        pub fn sequential(mut self) -> Self {
            self$(.$node)?.sequential = true;
            self
        }

        /// Makes the node a container: the server deletes it some time after its last child is deleted.
        #[doc(alias = "withMode")]
        pub fn container(mut self) -> Self {
            self$(.$node)?.container = true;
            self
        }

        /// The server deletes the node once it has no children and has not been set for `ttl`. The server must run
        /// with `zookeeper.extendedTypesEnabled`.
        #[doc(alias = "withTtl")]
        pub fn ttl(mut self, ttl: std::time::Duration) -> Self {
            self$(.$node)?.ttl = Some(ttl);
            self
        }

        /// Sets the node's ACL, instead of the handle's default.
        #[doc(alias = "withACL")]
        pub fn acl(mut self, acl: impl IntoIterator<Item = $crate::client::Acl>) -> Self {
            self$(.$node)?.acl = Some(acl.into_iter().collect());
            self
        }
    };
}
pub(super) use node_options;

/// A node for a [`Transaction`](super::Transaction) to create. Persistent and empty by default.
#[derive(Clone)]
#[must_use]
pub struct NewNode {
    pub(super) path: String,
    pub(super) data: Arc<[u8]>,
    pub(super) encoding: Encoding,
    pub(super) ephemeral: bool,
    pub(super) sequential: bool,
    pub(super) container: bool,
    pub(super) ttl: Option<Duration>,
    pub(super) acl: Option<Arc<[Acl]>>,
}

impl NewNode {
    /// Returns the options for a persistent, empty node at `path`.
    pub fn new(path: impl AsRef<str>) -> Self {
        let path = path.as_ref().to_owned();
        Self {
            path,
            data: Arc::default(),
            encoding: Encoding::Plain,
            ephemeral: false,
            sequential: false,
            container: false,
            ttl: None,
            acl: None,
        }
    }

    node_options!();

    /// Validates the path and the combination of options, and resolves the path in `scope`.
    pub(super) fn validate(self, scope: &Scope) -> Result<ValidatedNode> {
        let has_placeholder = self.sequential && self.path.ends_with(['/', '.']);
        let target =
            if has_placeholder { scope.target(self.path + SEQUENCE_PLACEHOLDER)? } else { scope.target(&self.path)? };
        let invalid = |reason: &str| Err(Error::invalid(format!("cannot create {}: {reason}", target.path)));
        let mode = match (self.ephemeral, self.sequential, self.container, self.ttl) {
            _ if target.path.is_root() => return Err(Error::NodeExists { path: target.path }),
            (false, false, true, None) => CreateMode::Container,
            (_, _, true, _) => return invalid("a container cannot be ephemeral or sequential, or have a TTL"),
            (true, _, _, Some(_)) => return invalid("an ephemeral node cannot have a TTL"),
            (_, _, _, Some(ttl)) if !(Duration::from_millis(1)..=MAX_TTL).contains(&ttl) => {
                return invalid(&format!("`ttl` must be between 1 ms and 2^40 - 1 ms, got {ttl:?}"));
            }
            (false, false, ..) => CreateMode::Persistent,
            (false, true, ..) => CreateMode::PersistentSequential,
            (true, false, ..) => CreateMode::Ephemeral,
            (true, true, ..) => CreateMode::EphemeralSequential,
        };
        let acl = self.acl.unwrap_or_else(|| target.get_acl());
        if acl.is_empty() {
            return invalid("`acl` is empty: expected at least 1 entry");
        }
        let Self { data, encoding, ephemeral, sequential, ttl, .. } = self;
        let data = encoding.encode(data);
        Ok(ValidatedNode { target, data, ephemeral, sequential, has_placeholder, mode, ttl, acl })
    }
}

/// Omits the data, and the ACL, which may contain password hashes.
impl fmt::Debug for NewNode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NewNode").field("path", &self.path).finish_non_exhaustive()
    }
}

/// A [`NewNode`] with validated options and a resolved path.
pub(super) struct ValidatedNode {
    pub target: ResolvedPath,
    pub data: Arc<[u8]>,
    pub ephemeral: bool,
    pub sequential: bool,
    /// True if `target` ends in [`SEQUENCE_PLACEHOLDER`], which is not sent.
    has_placeholder: bool,
    mode: CreateMode,
    ttl: Option<Duration>,
    acl: Arc<[Acl]>,
}

impl ValidatedNode {
    /// Returns the path to send. For a sequential node, this is the prefix before the sequence number.
    pub fn get_wire_path(&self) -> &str {
        let path = self.target.absolute.as_str();
        if self.has_placeholder { &path[..path.len() - SEQUENCE_PLACEHOLDER.len()] } else { path }
    }

    pub fn to_create_request(&self) -> CreateRequest {
        CreateRequest {
            ttl: self.ttl,
            ..CreateRequest::new(self.get_wire_path(), self.data.clone(), self.mode, &self.acl)
        }
    }

    /// Returns the node's size in a create request, in bytes.
    pub fn get_size(&self) -> usize {
        request_size::get_set_data_size(&self.target.absolute, &self.data)
            + request_size::get_acl_size(&self.acl)
            + self.ttl.map_or(0, |_| size_of::<i64>())
    }

    pub fn count_auth_entries(&self) -> usize {
        size::count_auth_entries(&self.acl)
    }

    /// Returns true if the parent is the namespace's root, which is created on demand.
    pub fn is_top_level(&self) -> bool {
        self.target.path.depth() == 1
    }
}
