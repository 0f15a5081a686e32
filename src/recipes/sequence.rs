//! Prevents the exhaustion of a parent's sequence counter.

use crate::{Error, Framework, Result, Stat, ZkPath, next_sequence_number};

/// The number of sequence numbers reserved for the creates that other handles send before they next read the counter.
const RESERVED_SEQUENCE_COUNT: u32 = 1 << 16;

/// Resets the counter of `parent`, whose stat is `stat`, if it is nearly exhausted.
pub(super) async fn ensure_sequence_capacity(zk: &Framework, parent: &ZkPath, stat: &Stat) -> Result<()> {
    let has_capacity = |stat: &Stat| next_sequence_number(stat) < i32::MAX.cast_unsigned() - RESERVED_SEQUENCE_COUNT;
    if has_capacity(stat) {
        return Ok(());
    }
    // After any other error, another handle may have reset it first.
    if stat.num_children == 0
        && let Err(error @ (Error::ConnectionLoss { .. } | Error::Closed | Error::AuthFailed)) =
            zk.reset_sequence(parent).await
    {
        return Err(error);
    }
    let current = zk.exists(parent).await?;
    current.as_ref().is_none_or(has_capacity).ok_or_else(|| Error::SequenceExhausted { path: parent.clone() })
}
