//! The sizes of requests on the wire, as the server counts them against its packet limit. Paths are absolute.

use zookeeper_client::Acl;

use crate::path::ZkPath;

/// The size of a request header, in bytes.
pub(crate) const HEADER_SIZE: usize = 8;
/// The size of the header that precedes each step of a transaction, and follows the last step.
pub(crate) const STEP_HEADER_SIZE: usize = 9;
const INT_SIZE: usize = 4;

/// Returns the size of a delete or a version check of `path`.
pub(crate) fn get_path_and_version_size(path: &ZkPath) -> usize {
    INT_SIZE + path.as_str().len() + INT_SIZE
}

/// Returns the size of a request body that sets `path` to `data`.
pub(crate) fn get_set_data_size(path: &ZkPath, data: &[u8]) -> usize {
    get_path_and_version_size(path) + INT_SIZE + data.len()
}

/// Returns the serialized size of an ACL with `entries`.
pub(crate) fn get_acl_size(entries: &[Acl]) -> usize {
    INT_SIZE + entries.iter().map(|entry| get_acl_entry_size(entry.scheme(), entry.id())).sum::<usize>()
}

/// Returns the serialized size of one ACL entry: its permissions, `scheme` and `id`.
pub(super) fn get_acl_entry_size(scheme: &str, id: &str) -> usize {
    3 * INT_SIZE + scheme.len() + id.len()
}
