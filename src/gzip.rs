//! Data in the format of Curator's `GzipCompressionProvider`.
//!
//! The builders and watches have `compressed` and `decompressed` options. These functions serve other calls, such as a
//! transaction's `set`, or a work queue's `put`.

use std::io::{self, Read};

use flate2::Compression;
use flate2::bufread::{GzEncoder, MultiGzDecoder};

/// The limit of [`decompress`]. A node of 1 MB could otherwise expand to 1 GB.
pub const MAX_DECOMPRESSED_BYTES: usize = 64 << 20;

/// Returns `data` in gzip format.
pub fn compress(data: impl AsRef<[u8]>) -> Vec<u8> {
    let mut compressed = Vec::new();
    // Reading from a slice cannot fail.
    let _ = GzEncoder::new(data.as_ref(), Compression::default()).read_to_end(&mut compressed);
    compressed
}

/// Returns the content of the gzip data `compressed`. Empty data, as an implicitly created parent has, stays empty.
///
/// # Errors
/// If `compressed` is not valid gzip data, or its content exceeds [`MAX_DECOMPRESSED_BYTES`].
pub fn decompress(compressed: &[u8]) -> io::Result<Vec<u8>> {
    decompress_with_limit(compressed, MAX_DECOMPRESSED_BYTES)
}

pub(crate) fn decompress_with_limit(compressed: &[u8], max_bytes: usize) -> io::Result<Vec<u8>> {
    let mut data = Vec::new();
    if compressed.is_empty() {
        return Ok(data);
    }
    let mut decoder = MultiGzDecoder::new(compressed).take(max_bytes as u64 + 1);
    let message = match decoder.read_to_end(&mut data) {
        Ok(size) if size <= max_bytes => return Ok(data),
        Ok(_) => format!("the gzip data expands to more than {max_bytes} bytes"),
        Err(error) => format!("expected gzip data: {error}"),
    };
    Err(io::Error::new(io::ErrorKind::InvalidData, message))
}
