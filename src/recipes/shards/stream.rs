//! `ShardStream`: a membership, and the shards that it acquires.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures::channel::mpsc;
use futures::{Stream, StreamExt};
use tokio::task::JoinHandle;
use tokio_util::sync::DropGuard;

use super::holder::Offer;
use super::shard::Shard;
use crate::{Error, GuardState, Result};

/// The stream of the shards that one member acquires. It ends when the handle is closed.
///
/// Dropping it leaves the group. Shards that it has yielded stay held until they are dropped, or until the
/// [handover timeout](super::Shards::with_handover_timeout).
#[derive(Debug)]
#[must_use = "dropping it leaves the group"]
pub struct ShardStream {
    pub(super) offers: mpsc::UnboundedReceiver<Result<Offer>>,
    pub(super) stop_guard: DropGuard,
    pub(super) member_task: JoinHandle<Result<()>>,
}

impl ShardStream {
    /// Waits for the next shard. Returns `None` once the handle is closed.
    pub async fn next(&mut self) -> Option<Shard> {
        StreamExt::next(self).await
    }

    /// Leaves the group, and waits until the member's node is deleted.
    pub async fn leave(self) -> Result<()> {
        drop(self.stop_guard);
        self.member_task.await.map_err(|error| if error.is_panic() { Error::Panicked } else { Error::Closed })?
    }

    /// Returns the next shard, or the next permanent error of the member, which keeps retrying.
    pub(super) fn poll_result(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Shard>>> {
        while let Some(offer) = ready!(self.offers.poll_next_unpin(cx)) {
            let shard = offer?.upgrade().and_then(|offer| offer.lock().take());
            if let Some(shard) = shard.filter(|shard| shard.state() != GuardState::Lost) {
                return Poll::Ready(Some(Ok(shard)));
            }
        }
        Poll::Ready(None)
    }
}

impl Stream for ShardStream {
    type Item = Shard;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Shard>> {
        loop {
            if let Ok(shard) = ready!(self.poll_result(cx)).transpose() {
                return Poll::Ready(shard);
            }
        }
    }
}
