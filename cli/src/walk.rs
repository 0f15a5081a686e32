//! Subtree traversal.

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use zk_recipes::{Error, Framework, RECEIPT_CONTAINER, Stat, ZkPath};

/// The maximum number of nodes with concurrent requests.
pub const MAX_IN_FLIGHT: usize = 256;
/// The number of nodes in one read of a traversal.
const CHUNK_SIZE: usize = 128;
const MAX_CONCURRENT_CHUNKS: usize = 4;
/// The length of the suffix that the server appends to the name of a sequential node.
pub const SEQUENCE_DIGIT_COUNT: usize = 10;

/// A node's value, and the names of its children.
pub type NodeResult<T> = Result<(T, Vec<String>), Error>;

/// Traverses the subtree at `root` breadth-first. `read_nodes` returns one result for each of its paths.
///
/// For a result of `NoAuth`, `visit_node` gets `None` and the walk continues. Returns the first such error.
pub async fn walk_subtree<T>(
    root: &ZkPath,
    read_nodes: impl AsyncFn(&[ZkPath]) -> Result<Vec<NodeResult<T>>, Error>,
    mut visit_node: impl FnMut(ZkPath, Option<T>) -> Result<()>,
) -> Result<Option<Error>> {
    let mut next_level = vec![root.clone()];
    let mut auth_error = None;
    while !next_level.is_empty() {
        let level = std::mem::take(&mut next_level);
        let read_chunk = async |paths: &[ZkPath]| {
            let results = read_nodes(paths).await?;
            Ok::<_, Error>(stream::iter(results.into_iter().zip(paths.to_vec())).map(Ok::<_, Error>))
        };
        let chunks = stream::iter(level.chunks(CHUNK_SIZE)).map(read_chunk).buffered(MAX_CONCURRENT_CHUNKS);
        let mut results = chunks.try_flatten();
        while let Some((result, path)) = results.try_next().await? {
            match result {
                Ok((value, children)) => {
                    for name in &children {
                        next_level.push(path.join(name)?);
                    }
                    visit_node(path, Some(value))?;
                }
                Err(Error::NoNode { .. }) if path != *root => {}
                Err(error @ Error::NoAuth { .. }) => {
                    auth_error.get_or_insert(error);
                    visit_node(path, None)?;
                }
                Err(error) => return Err(error.into()),
            }
        }
    }
    Ok(auth_error)
}

/// Like [`walk_subtree`], but also returns each path with its value.
pub async fn collect_subtree<T>(
    root: &ZkPath,
    read_nodes: impl AsyncFn(&[ZkPath]) -> Result<Vec<NodeResult<T>>, Error>,
) -> Result<(Vec<(ZkPath, Option<T>)>, Option<Error>)> {
    let mut nodes = Vec::new();
    let push_node = |path, value| {
        nodes.push((path, value));
        Ok(())
    };
    let auth_error = walk_subtree(root, read_nodes, push_node).await?;
    Ok((nodes, auth_error))
}

/// Lists each of `paths`. `get_value` receives a path and its children, and may remove some of those.
pub async fn list_nodes<T>(
    zk: &Framework,
    paths: &[ZkPath],
    get_value: impl Fn(&ZkPath, &mut Vec<String>) -> T,
) -> Result<Vec<NodeResult<T>>, Error> {
    let add_value = |(path, listing): (&ZkPath, Result<Vec<String>, Error>)| {
        let mut children = listing?;
        Ok((get_value(path, &mut children), children))
    };
    Ok(paths.iter().zip(zk.children_many(paths).await?).map(add_value).collect())
}

/// Removes the server's `/zookeeper` and the library's receipts from the `children` of `path`.
pub fn retain_user_children(zk: &Framework, path: &ZkPath, children: &mut Vec<String>) {
    let is_server_root = path.is_root() && zk.root().is_root();
    children.retain(|name| !(name.starts_with(RECEIPT_CONTAINER) || is_server_root && name == "zookeeper"));
}

/// Returns true if a session owns the node. A TTL node has a marker in `ephemeral_owner`, whose high byte is 0xff.
pub fn is_ephemeral(stat: &Stat) -> bool {
    stat.ephemeral_owner != 0 && stat.ephemeral_owner >> 56 != -1
}

/// Returns the number that `name` ends in, if that could be a sequence number.
pub fn parse_sequence_suffix(name: &str) -> Option<u32> {
    let suffix_start = name.len().checked_sub(SEQUENCE_DIGIT_COUNT)?;
    let suffix = name.get(suffix_start..)?;
    if !suffix.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    suffix.parse::<i32>().ok().map(i32::cast_unsigned)
}
