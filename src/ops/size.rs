//! The size limits of a write: as a request, and as an entry in the server's transaction log.

use crate::client::Acl;
use crate::error::{Error, Result};
use crate::session::{RequestKind, ResolvedPath};

/// The maximum bytes that a step adds in the log beyond its request size: a sequence number and the parent's version.
const LOGGED_STEP_OVERHEAD: usize = 16;
/// The headers of a log entry and of the proposal that carries it, and the digest.
const LOG_ENTRY_OVERHEAD: usize = 256;

/// The size of a write request, and the counts that determine the size of its log entry.
#[derive(Clone, Copy)]
pub(super) struct WriteSize {
    pub request_bytes: usize,
    pub step_count: usize,
    /// The server replaces each `auth` entry of an ACL with one entry per authenticated identity.
    pub auth_entry_count: usize,
}

pub(crate) fn count_auth_entries(entries: &[Acl]) -> usize {
    entries.iter().filter(|entry| entry.scheme() == "auth").count()
}

impl WriteSize {
    /// Fails with [`Error::TooLarge`] if the request exceeds the packet limit, or its log entry twice that. A server
    /// accepts a larger entry, but can then neither replicate it nor restart.
    pub async fn check_limits(self, target: &ResolvedPath) -> Result<()> {
        target.check_size(self.request_bytes)?;
        let session = target.session();
        let limit = session.config.packet_limit.saturating_mul(2);
        let estimated_expansion = session.estimate_auth_expansion();
        if self.auth_entry_count == 0 || self.get_logged_size(estimated_expansion) <= limit {
            return Ok(());
        }
        let mut call = target.call();
        let query = call.execute(RequestKind::Repeatable, |connection| session.query_auth_expansion(connection));
        let size = self.get_logged_size(Box::pin(query).await?);
        (size <= limit).ok_or_else(|| Error::TooLarge { path: target.path.clone(), size, limit })
    }

    fn get_logged_size(self, auth_expansion: usize) -> usize {
        let fixed_bytes = LOG_ENTRY_OVERHEAD + self.request_bytes + self.step_count * LOGGED_STEP_OVERHEAD;
        fixed_bytes.saturating_add(self.auth_entry_count.saturating_mul(auth_expansion))
    }
}
