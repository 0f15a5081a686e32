//! Normalization of text input.

/// Returns `text` without leading byte order marks, which some editors write at the start of a file.
pub fn strip_byte_order_mark(text: &str) -> &str {
    text.trim_start_matches('\u{feff}')
}
