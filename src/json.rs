//! Preparing stored JSON for parsing.

/// Returns `data` without the UTF-8 byte order mark that some editors write first.
pub(crate) fn strip_byte_order_mark(data: &[u8]) -> &[u8] {
    data.strip_prefix("\u{feff}".as_bytes()).unwrap_or(data)
}
