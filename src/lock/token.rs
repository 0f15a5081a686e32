//! Fencing tokens.

use std::fmt;

/// A number that lets a resource reject the requests of a stale holder.
///
/// It increases strictly from each writer or leader to the next, even if the lock path is deleted and recreated. A
/// reader's token lies between those of the writers before and after it. Readers are not ordered among themselves. It
/// is the zxid of the transaction that created the holder's node, so tokens have gaps. Guards under one claim of a
/// [cached lock](crate::RwLock::with_caching) share a token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(transparent))]
pub struct FencingToken(u64);

impl From<u64> for FencingToken {
    fn from(number: u64) -> Self {
        Self(number)
    }
}

impl From<FencingToken> for u64 {
    fn from(token: FencingToken) -> Self {
        token.0
    }
}

impl fmt::Display for FencingToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
