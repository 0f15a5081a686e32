//! The size of an `auth` ACL entry after the server has expanded it to the connection's identities.

use super::request_size::get_acl_entry_size;
use super::requests::Requests;
use crate::client::{Capabilities, OptionalOperation, RequestResult};

/// A colon and a SHA-512 hash in base64. Servers use SHA-1 unless `digestAlg` selects a longer hash.
const MAX_DIGEST_SUFFIX_BYTES: usize = 1 + 88;
/// The assumed size of a SASL principal or a certificate's distinguished name, which only the server knows.
pub(super) const ASSUMED_IDENTITY_BYTES: usize = 1024;

/// Returns the maximum size of the ACL entry for `user`.
pub(super) fn get_entry_size(scheme: &str, user: &str) -> usize {
    let suffix_bytes = if scheme == "digest" { MAX_DIGEST_SUFFIX_BYTES } else { 0 };
    get_acl_entry_size(scheme, user) + suffix_bytes
}

/// Asks the server. Returns `None` if it lacks `whoAmI`, as versions before 3.7 do.
pub(crate) async fn query_expansion_size(
    requests: &Requests,
    capabilities: &Capabilities,
) -> RequestResult<Option<usize>> {
    if capabilities.get_retry_delay(OptionalOperation::WhoAmI).is_some() {
        return Ok(None);
    }
    let identities = match requests.list_identities().await {
        Err(error) if error.is_rejection() => {
            capabilities.mark_unimplemented(OptionalOperation::WhoAmI);
            return Ok(None);
        }
        identities => identities?,
    };
    // Every connection has an `ip` identity, which does not count as authenticated.
    let authenticated = identities.iter().filter(|identity| identity.scheme() != "ip");
    Ok(Some(authenticated.map(|identity| get_entry_size(identity.scheme(), identity.user())).sum()))
}
