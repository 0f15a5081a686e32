//! Validated ZooKeeper paths.

use std::borrow::Borrow;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

/// An absolute path that follows ZooKeeper's rules. Cheap to clone.
///
/// Every method that takes a path also accepts a string.
///
/// ```
/// # use zk_recipes::ZkPath;
/// let pupil = ZkPath::new("/school")?.join("pupils/tom")?;
/// assert_eq!(pupil.name(), "tom");
/// assert_eq!(pupil.parent().unwrap(), "/school/pupils");
/// # Ok::<(), zk_recipes::InvalidPath>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[doc(alias = "ZKPaths", alias = "makePath", alias = "ZPath")]
pub struct ZkPath(Arc<str>);

#[cfg(feature = "serde")]
impl serde::Serialize for ZkPath {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

/// Validates the text as [`ZkPath::new`] does.
#[cfg(feature = "serde")]
impl<'de> serde::Deserialize<'de> for ZkPath {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::new(String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}

/// The error for a string that is not a valid ZooKeeper path, with the reason.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("invalid path {text:?}: {reason}")]
pub struct InvalidPath {
    text: String,
    reason: String,
}

impl ZkPath {
    /// Validates `text` and converts it to a path.
    ///
    /// # Errors
    /// [`InvalidPath`] unless `text` starts with `/`, and has no empty, `.` or `..` segment and no character that
    /// ZooKeeper forbids (control characters, U+E000 to U+F8FF, and U+FFF0 and above).
    pub fn new(text: impl AsRef<str>) -> Result<Self, InvalidPath> {
        let text = text.as_ref();
        match validate_path(text) {
            Ok(()) => Ok(Self(text.into())),
            Err(reason) => Err(InvalidPath { text: text.to_owned(), reason }),
        }
    }

    /// Returns the path `/`.
    pub fn root() -> Self {
        Self("/".into())
    }

    /// Returns this path with `segments`, one or more, appended. A leading slash in `segments` is ignored.
    ///
    /// # Errors
    /// As [`new`](Self::new).
    pub fn join(&self, segments: impl AsRef<str>) -> Result<Self, InvalidPath> {
        let segments = segments.as_ref();
        match segments.strip_prefix('/').unwrap_or(segments) {
            "" => Ok(self.clone()),
            segments => Self::new([self.prefix(), "/", segments].concat()),
        }
    }

    /// Returns the path without its last segment, or `None` for the root.
    pub fn parent(&self) -> Option<Self> {
        self.parent_str().map(|parent| Self(parent.into()))
    }

    /// Returns the last segment, which is empty for the root.
    pub fn name(&self) -> &str {
        self.0.rsplit('/').next().unwrap_or_default()
    }

    /// Returns true if this is `/`.
    pub fn is_root(&self) -> bool {
        self.0.len() == 1
    }

    /// Returns the path as a string slice.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub(crate) fn parent_str(&self) -> Option<&str> {
        if self.is_root() {
            return None;
        }
        let slash_index = self.0.rfind('/')?;
        Some(&self.0[..slash_index.max(1)])
    }

    /// Returns the part of a child's path that precedes the last slash.
    pub(crate) fn prefix(&self) -> &str {
        if self.is_root() { "" } else { &self.0 }
    }

    /// Appends `name` without validation. It must come from the server or from this crate.
    pub(crate) fn child(&self, name: &str) -> Self {
        Self([self.prefix(), "/", name].concat().into())
    }

    /// Returns this path prefixed with `base`.
    pub(crate) fn with_base(&self, base: &Self) -> Self {
        match (base.is_root(), self.is_root()) {
            (true, _) => self.clone(),
            (_, true) => base.clone(),
            _ => Self([base.as_str(), self.as_str()].concat().into()),
        }
    }

    /// The inverse of [`with_base`](Self::with_base), for a path that the server sent.
    pub(crate) fn from_absolute(absolute: &str, base: &Self) -> Option<Self> {
        match absolute.strip_prefix(base.prefix())? {
            "" => Some(Self::root()),
            rest => rest.starts_with('/').then(|| Self(rest.into())),
        }
    }

    pub(crate) fn depth(&self) -> usize {
        self.prefix().matches('/').count()
    }

    /// Returns the ancestors from the top down, then this path. The root is excluded.
    pub(crate) fn ancestors_and_self(&self) -> impl Iterator<Item = &str> {
        let ends = self.prefix().match_indices('/').map(|(slash, _)| slash).chain([self.prefix().len()]);
        ends.filter(|end| *end > 0).map(|end| &self.0[..end])
    }
}

/// Returns the path segment for the lock key or tenant `text`. Distinct texts have distinct segments.
///
/// It percent-encodes only `/`, `%`, the characters that ZooKeeper forbids, and the names `.` and `..`. The empty text
/// is `%`.
///
/// ```
/// assert_eq!(zk_recipes::escape_key("order 42"), "order 42");
/// assert_eq!(zk_recipes::escape_key("EU/42"), "EU%2F42");
/// assert_eq!(zk_recipes::unescape_key("EU%2F42").as_deref(), Some("EU/42"));
/// ```
pub fn escape_key(text: &str) -> String {
    if text.is_empty() {
        return "%".into();
    }
    let is_relative = matches!(text, "." | "..");
    let mut segment = String::with_capacity(text.len());
    for c in text.chars() {
        if is_relative || is_forbidden(c) || matches!(c, '/' | '%') {
            segment.extend(utf8_percent_encode(c.encode_utf8(&mut [0; 4]), NON_ALPHANUMERIC));
        } else {
            segment.push(c);
        }
    }
    segment
}

/// Returns the text for which [`escape_key`] returns `segment`, or `None` if there is none.
pub fn unescape_key(segment: &str) -> Option<String> {
    let text = if segment == "%" { "".into() } else { percent_decode_str(segment).decode_utf8().ok()? };
    (escape_key(&text) == segment).then(|| text.into_owned())
}

fn is_forbidden(c: char) -> bool {
    c.is_control() || matches!(c, '\u{e000}'..='\u{f8ff}' | '\u{fff0}'..)
}

fn validate_path(text: &str) -> Result<(), String> {
    let Some(segments) = text.strip_prefix('/') else { return Err("it must start with '/'".into()) };
    if let Some(c) = text.chars().find(|c| is_forbidden(*c)) {
        return Err(format!("ZooKeeper forbids the character {c:?} (U+{:04X})", u32::from(c)));
    }
    if segments.is_empty() {
        return Ok(());
    }
    match segments.split('/').find(|segment| matches!(*segment, "" | "." | "..")) {
        None => Ok(()),
        Some("") if text.ends_with('/') => Err("it must not end with '/'".into()),
        Some("") => Err("it has an empty segment (\"//\")".into()),
        Some(segment) => Err(format!("the relative segment {segment:?} is not allowed")),
    }
}

impl FromStr for ZkPath {
    type Err = InvalidPath;

    fn from_str(text: &str) -> Result<Self, InvalidPath> {
        Self::new(text)
    }
}

impl AsRef<str> for ZkPath {
    fn as_ref(&self) -> &str {
        &self.0
    }
}

impl Borrow<str> for ZkPath {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl PartialEq<str> for ZkPath {
    fn eq(&self, other: &str) -> bool {
        *self.0 == *other
    }
}

impl PartialEq<&str> for ZkPath {
    fn eq(&self, other: &&str) -> bool {
        *self.0 == **other
    }
}

impl fmt::Display for ZkPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl fmt::Debug for ZkPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.0, f)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn invalid_path_error_names_the_cause() {
        for (text, cause) in [
            ("", "start with '/'"),
            ("a/b", "start with '/'"),
            ("/a/", "end with '/'"),
            ("/a//b", "empty segment"),
            ("/a/..", "\"..\""),
            ("/./a", "\".\""),
            ("/a\n", "U+000A"),
            ("/a/😀", "U+1F600"),
            ("/\u{e000}", "U+E000"),
        ] {
            let message = ZkPath::new(text).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }

    #[test]
    fn root_has_no_parent_name_or_ancestors() {
        let root = ZkPath::root();
        assert_eq!((root.parent(), root.name(), root.ancestors_and_self().count(), root.depth()), (None, "", 0, 0));
        assert_eq!(root.join("/a/.b").unwrap().ancestors_and_self().collect::<Vec<_>>(), ["/a", "/a/.b"]);
        assert_eq!(ZkPath::from_absolute("/app2/x", &root.child("app")), None);
    }

    proptest! {
        #[test]
        fn escaped_key_is_one_reversible_segment(key in prop_oneof![any::<String>(), "[./%2Fa\\x00]{0,4}"]) {
            let segment = escape_key(&key);
            let path = ZkPath::new(format!("/{segment}")).unwrap();
            prop_assert_eq!(path.name(), &segment);
            prop_assert_eq!(unescape_key(&segment), Some(key));
        }

        #[test]
        fn joined_path_is_under_its_base(base in "/|(/[a-zé ]{1,3}){1,3}", tail in "[a/.é]{0,8}") {
            let base = ZkPath::new(base).unwrap();
            if let Ok(joined) = base.join(&tail) {
                let relative = ZkPath::from_absolute(joined.as_str(), &base).unwrap();
                prop_assert_eq!(&relative.with_base(&base), &joined);
                prop_assert_eq!(joined.parent().map_or(joined.clone(), |parent| parent.child(joined.name())), joined);
            }
        }
    }
}
