//! Requests an offer from a dispatcher in another handle.
//!
//! The consumer creates a request node and watches it. The dispatcher writes the offer into that node.

use std::sync::Arc;

use super::heartbeat::StallDetector;
use super::offer::{Offer, RequestNode, Reservation, get_replacement_path, parse_candidates};
use crate::recipes::work_queue::context::QueueContext;
use crate::{Error, NodeData, Result};

pub(super) enum RemoteOutcome {
    Offered(Offer),
    /// The request was deleted, or may not have been created.
    Withdrawn,
    /// There is no dispatcher, or its node has stayed at `stalled_version`.
    NoDispatcher {
        stalled_version: Option<i32>,
    },
}

pub(super) async fn request_remote_offer(
    queue: &Arc<QueueContext>,
    item_count: usize,
    stall_detector: &mut StallDetector,
) -> Result<RemoteOutcome> {
    let zk = &queue.background;
    let mut request =
        RequestNode { queue: queue.clone(), path: queue.generate_request_path(item_count), may_exist: true };
    let transaction = zk.transaction().check(queue.get_dispatcher_path(), None);
    let create = transaction.create_node(queue.build_consumer_node(&request.path).ephemeral());
    let (creation, first_read) = tokio::join!(biased; create.into_future(), zk.get(&request.path).watch());
    match creation {
        Ok(_) => {}
        Err(Error::OutcomeUnknown { .. }) => return Ok(RemoteOutcome::Withdrawn),
        Err(Error::Transaction { cause, .. }) => {
            request.may_exist = false;
            let is_missing = matches!(*cause, Error::NoNode { .. });
            return if is_missing { Ok(RemoteOutcome::NoDispatcher { stalled_version: None }) } else { Err(*cause) };
        }
        Err(error) => return Err(error),
    }
    let wait_for_response = async {
        let (node, watcher) = first_read?;
        if node.stat.version != 0 {
            return Ok(node);
        }
        watcher.await?;
        zk.get(&request.path).await
    };
    let mut response: Result<NodeData> = tokio::select! {
        response = wait_for_response => response,
        stalled_version = stall_detector.wait_until_stalled(queue) => {
            return Ok(RemoteOutcome::NoDispatcher { stalled_version: stalled_version? });
        }
    };
    if let Err(Error::NoNode { .. }) = response {
        request.path = get_replacement_path(&request.path);
        response = zk.get(&request.path).await;
        request.may_exist = response.is_ok();
    }
    match response {
        Ok(node) => {
            let candidates = parse_candidates(&node.data);
            Ok(RemoteOutcome::Offered(Offer { candidates, reservation: Reservation::Remote(request) }))
        }
        Err(Error::NoNode { .. }) => Ok(RemoteOutcome::Withdrawn),
        Err(error) => Err(error),
    }
}
