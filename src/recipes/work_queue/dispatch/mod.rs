//! Decides which consumer gets which items.
//!
//! One consumer of a queue is its dispatcher. It alone watches the items, and it offers the first ones to the consumers
//! that ask. So no two of them compete for an item, and the cost of an item does not depend on their number. An offer
//! is only a hint: an item's lock decides who has it, so a stale or duplicate dispatcher causes no wrong result.

mod dispatcher;
mod heartbeat;
mod offer;
mod remote;
mod requests;
mod role;
mod view;

use std::sync::Arc;

use self::heartbeat::StallDetector;
pub(super) use self::offer::Offer;
use self::remote::{RemoteOutcome, request_remote_offer};
use self::role::DispatcherHandle;
use super::context::QueueContext;
use crate::Result;

/// Gets one consumer's offers from the dispatcher, and becomes that if there is none.
pub(super) struct OfferSource {
    queue: Arc<QueueContext>,
    own_dispatcher: Option<DispatcherHandle>,
    stall_detector: StallDetector,
}

impl OfferSource {
    pub fn new(queue: Arc<QueueContext>) -> Self {
        Self { queue, own_dispatcher: None, stall_detector: StallDetector::default() }
    }

    /// Waits for an offer of at most `item_count` items. Cancel safe.
    pub async fn request_offer(&mut self, item_count: usize) -> Result<Offer> {
        loop {
            if let Some(dispatcher) = &self.own_dispatcher
                && let Some(outcome) = dispatcher.request_offer(item_count).await
            {
                return outcome;
            }
            self.own_dispatcher = None;
            let outcome = request_remote_offer(&self.queue, item_count, &mut self.stall_detector).await;
            self.stall_detector = StallDetector::default();
            match outcome? {
                RemoteOutcome::Offered(offer) => return Ok(offer),
                RemoteOutcome::Withdrawn => {}
                RemoteOutcome::NoDispatcher { stalled_version } => {
                    self.own_dispatcher = Some(DispatcherHandle::spawn(self.queue.clone(), stalled_version));
                }
            }
        }
    }
}
