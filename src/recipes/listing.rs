//! Lists the children of a recipe's node.

use crate::{Error, Framework, RECEIPT_CONTAINER, Result, ZkPath};

/// Returns the sorted names of the children of `parent`, without this crate's own containers. A missing `parent` has
/// none.
pub(super) async fn list_children(zk: &Framework, parent: &ZkPath) -> Result<Vec<String>> {
    let mut names = match zk.children(parent).await {
        Err(Error::NoNode { .. }) => Vec::new(),
        names => names?,
    };
    names.retain(|name| !name.starts_with(RECEIPT_CONTAINER));
    Ok(names)
}
