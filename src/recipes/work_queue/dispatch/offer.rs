//! The items that the dispatcher has reserved for one consumer, and their format in a request node.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;

use crate::recipes::work_queue::context::QueueContext;
use crate::recipes::work_queue::index::{Candidate, ReservationId};
use crate::recipes::work_queue::item::Item;
use crate::recipes::work_queue::record::AttemptRecord;
use crate::time::RuntimeTimer;
use crate::{Error, ZkPath};

/// How long a consumer in another handle may take to lock the items that it was offered.
pub(super) const OFFER_TIMEOUT: Duration = Duration::from_secs(2);

/// Dropping it ends the reservation.
pub(in crate::recipes::work_queue) struct Offer {
    pub candidates: Vec<Candidate>,
    pub(super) reservation: Reservation,
}

pub(super) enum Reservation {
    Local { _guard: LocalReservation },
    Remote(RequestNode),
}

pub(super) struct LocalReservation {
    pub id: ReservationId,
    pub ended_ids: mpsc::UnboundedSender<ReservationId>,
}

/// A consumer's request to a dispatcher in another handle. Dropping it deletes the node.
pub(super) struct RequestNode {
    pub queue: Arc<QueueContext>,
    pub path: ZkPath,
    pub may_exist: bool,
}

impl Offer {
    /// Returns the node that must be deleted with the creation of the locks. If it is missing, the offer has expired.
    pub fn request_path(&self) -> Option<&ZkPath> {
        match &self.reservation {
            Reservation::Local { .. } => None,
            Reservation::Remote(node) => Some(&node.path),
        }
    }

    pub fn mark_request_deleted(&mut self) {
        if let Reservation::Remote(node) = &mut self.reservation {
            node.may_exist = false;
        }
    }
}

impl Drop for LocalReservation {
    fn drop(&mut self) {
        let _ = self.ended_ids.send(self.id);
    }
}

impl Drop for RequestNode {
    fn drop(&mut self) {
        if self.may_exist {
            let zk = &self.queue.zk;
            zk.runtime().spawn(zk.delete(&self.path).guaranteed().into_future());
        }
    }
}

/// Writes `candidates` into the request `node_name`. If only another identity may write that, replaces it with a node
/// at [`get_replacement_path`]. After any other failure, the request is gone, or its deadline ends the reservation.
pub(super) async fn write_offer(queue: Arc<QueueContext>, node_name: Arc<str>, candidates: Vec<Candidate>) {
    let request_path = queue.locks.path.child(&node_name);
    let data = format_candidates(&candidates);
    let Err(Error::NoAuth { .. }) = queue.zk.set(&request_path, &data).version(0).await else { return };
    let replacement = RequestNode { queue: queue.clone(), path: get_replacement_path(&request_path), may_exist: true };
    let node = queue.build_consumer_node(&replacement.path).data(data).ephemeral();
    let _ = queue.zk.transaction().delete(&request_path, 0).create_node(node).await;
    RuntimeTimer::after(OFFER_TIMEOUT).await;
    drop(replacement);
}

pub(super) fn get_replacement_path(request_path: &ZkPath) -> ZkPath {
    let name = format!("{}-offer", request_path.name());
    request_path.parent().unwrap_or_else(ZkPath::root).child(&name)
}

/// Returns one line per candidate: its record's attempt count and version, or `- -` without a record, and its name.
fn format_candidates(candidates: &[Candidate]) -> String {
    let format_line = |Candidate { item, record }: &Candidate| match record {
        Some(record) => format!("{} {} {}\n", record.attempt_count, record.version, item.name),
        None => format!("- - {}\n", item.name),
    };
    candidates.iter().map(format_line).collect()
}

/// Skips invalid lines.
pub(super) fn parse_candidates(data: &[u8]) -> Vec<Candidate> {
    let parse_line = |line: &str| {
        let (attempt_count, rest) = line.split_once(' ')?;
        let (version, name) = rest.split_once(' ')?;
        let numbers = attempt_count.parse().ok().zip(version.parse().ok());
        let record = numbers.map(|(attempt_count, version)| AttemptRecord { attempt_count, retry_millis: 0, version });
        let is_segment = ZkPath::root().join(name).is_ok_and(|path| path.name() == name);
        Some(Candidate { item: Item::parse(name).filter(|_| is_segment)?, record })
    };
    String::from_utf8_lossy(data).lines().filter_map(parse_line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Consumers of different versions exchange this.
    #[test]
    fn offer_format_is_stable() {
        let text = "- - queue-0000000001\n2 3 queue-|an id|0000000002\n";
        let candidates = parse_candidates(format!("{text}invalid\n- - queue-/x\n").as_bytes());
        assert_eq!(candidates[1].record, Some(AttemptRecord { attempt_count: 2, retry_millis: 0, version: 3 }));
        assert_eq!(format_candidates(&candidates), text);
    }
}
