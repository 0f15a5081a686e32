//! Decompressing the data of cached nodes.

use super::Watch;
use crate::cache::snapshot::Snapshot;
use crate::gzip::{MAX_DECOMPRESSED_BYTES, decompress_with_limit};

impl Watch<Snapshot> {
    /// [Decompresses](crate::gzip::decompress) the node's data. If that fails, the snapshot has no data, and
    /// [`decode`](Self::decode) reports why.
    pub fn decompressed(&self) -> Self {
        self.map(|node| decompress_node(node, MAX_DECOMPRESSED_BYTES))
    }
}

impl Watch<Vec<Snapshot>> {
    /// [Decompresses](crate::gzip::decompress) each node's data, within one limit for all. If that fails, its snapshot
    /// has no data, and `merge_json` reports why.
    pub fn decompressed(&self) -> Self {
        self.map(|nodes| {
            let mut remaining_bytes = MAX_DECOMPRESSED_BYTES;
            let decompress_within_total = |node| {
                let node = decompress_node(node, remaining_bytes);
                remaining_bytes -= node.data().map_or(0, <[u8]>::len);
                node
            };
            nodes.into_iter().map(decompress_within_total).collect()
        })
    }
}

fn decompress_node(node: Snapshot, max_bytes: usize) -> Snapshot {
    let Some((compressed, stat)) = node.data().zip(node.stat()) else { return node };
    let data = decompress_with_limit(compressed, max_bytes).map_err(|error| error.to_string().into());
    Snapshot::from_parts(node.path().clone(), data, *stat).with_stale(node.is_stale())
}
