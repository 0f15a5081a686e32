//! The reply to one of the engine's requests, and the buffer that restores the order of a queue's replies.

use std::collections::VecDeque;

use zk_recipes_engine::{Rejection, Response, WatchEvent};

use crate::client::{EventType, RequestError, RequestResult};
use crate::lock::failures::to_rejection;
use crate::session::{RegisteredWatch, WakeReason};

#[derive(Default)]
pub(super) struct Reply {
    /// `None` if the request was not answered, as after a disconnect or throttling.
    pub response: Option<Result<Response, Rejection>>,
    pub watch: Option<PendingWatch>,
    pub parent_event: Option<ParentEvent>,
}

/// What a reply shows about the lock path.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ParentEvent {
    /// It was created with a claim, by the transaction `czxid`.
    Created {
        czxid: i64,
    },
    /// It could not be created with a claim, although its parent exists.
    NotCreated,
    Deleted,
    /// An ACL does not permit its deletion.
    DeleteDenied,
}

/// A watch that a request has set.
pub(super) struct PendingWatch {
    /// The event to report when the watch triggers, unless the watched child was deleted.
    pub event: WatchEvent,
    pub watch: RegisteredWatch,
}

impl Reply {
    pub fn new(response: Response) -> Self {
        Self { response: Some(Ok(response)), ..Self::default() }
    }

    pub fn aborted() -> Self {
        Self { response: Some(Err(Rejection::Aborted)), ..Self::default() }
    }

    pub fn from_error(error: &RequestError) -> Self {
        Self { response: error.is_rejection().then(|| Err(to_rejection(error))), ..Self::default() }
    }

    pub fn from_result(result: RequestResult<Self>) -> Self {
        result.unwrap_or_else(|error| Self::from_error(&error))
    }
}

impl PendingWatch {
    /// Returns the event for a watch that has triggered for `reason`, or `None` if the connection has closed.
    pub fn convert_event(event: WatchEvent, reason: WakeReason) -> Option<WatchEvent> {
        match (reason, event) {
            (WakeReason::Disconnected, _) => None,
            (WakeReason::Event(EventType::NodeDeleted), WatchEvent::Modified(name)) => Some(WatchEvent::Deleted(name)),
            (_, event) => Some(event),
        }
    }
}

/// Numbers a queue's requests. A reply that needs a second request can complete after later ones.
#[derive(Default)]
pub(super) struct ReplyOrder {
    request_count: u64,
    next_index: u64,
    /// Sorted by index.
    early_replies: VecDeque<(u64, Reply)>,
}

impl ReplyOrder {
    /// Returns the index of the first of `count` new requests.
    pub fn add_requests(&mut self, count: usize) -> u64 {
        let first_index = self.request_count;
        self.request_count += count as u64;
        first_index
    }

    /// Returns `reply` if it is the next one. Otherwise buffers it, unless its request was abandoned.
    pub fn accept(&mut self, index: u64, reply: Reply) -> Option<Reply> {
        if index == self.next_index {
            self.next_index += 1;
            return Some(reply);
        }
        if index > self.next_index {
            let position = self.early_replies.partition_point(|(other_index, _)| *other_index < index);
            self.early_replies.insert(position, (index, reply));
        }
        None
    }

    /// Returns the next reply if it is buffered.
    pub fn pop_buffered(&mut self) -> Option<Reply> {
        let (_, reply) = self.early_replies.pop_front_if(|(index, _)| *index == self.next_index)?;
        self.next_index += 1;
        if self.early_replies.is_empty() {
            self.early_replies = VecDeque::new();
        }
        Some(reply)
    }

    pub fn abandon_requests(&mut self) {
        self.next_index = self.request_count;
        self.early_replies.clear();
    }
}
