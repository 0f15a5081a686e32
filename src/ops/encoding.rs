//! The format in which a builder stores or reads a node's data.

use std::sync::Arc;

use crate::error::{Error, Result};
use crate::path::ZkPath;

#[derive(Clone, Copy)]
pub(super) enum Encoding {
    Plain,
    #[cfg(feature = "gzip")]
    Gzip,
}

impl Encoding {
    pub fn encode(self, data: Arc<[u8]>) -> Arc<[u8]> {
        match self {
            Self::Plain => data,
            #[cfg(feature = "gzip")]
            Self::Gzip => crate::gzip::compress(data).into(),
        }
    }

    /// Decodes the data `stored` in the node at `path`.
    pub fn decode(self, stored: Vec<u8>, path: &ZkPath) -> Result<Vec<u8>> {
        let decoded: std::io::Result<_> = match self {
            Self::Plain => Ok(stored),
            #[cfg(feature = "gzip")]
            Self::Gzip => crate::gzip::decompress(&stored),
        };
        decoded.map_err(|error| Error::Malformed { path: path.clone(), reason: error.to_string() })
    }
}
