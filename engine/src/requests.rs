//! Tracks the requests in flight, the driver's pending actions, and whether a new listing is needed.

use std::collections::VecDeque;

use crate::identities::ContenderId;
use crate::names::Name;
use crate::parent::CreateMethod;
use crate::protocol::{Action, CallerId, Notification, Request};

/// A request in flight, with the context needed to handle its response.
#[derive(Clone, Debug)]
pub(crate) enum PendingRequest {
    Create(ContenderId, CreateMethod),
    CreateParked(ContenderId),
    /// Contains the name of the parked node.
    Park(ContenderId, Name),
    Unpark(ContenderId),
    Downgrade(ContenderId, Name),
    Delete(Vec<ContenderId>),
    DeleteLast(ContenderId),
    /// A listing or a probe.
    Read,
    Watch(Name),
    RecreateParent,
}

impl PendingRequest {
    fn is_create(&self) -> bool {
        matches!(self, Self::Create(..) | Self::CreateParked(_))
    }

    /// Returns the contenders whose nodes the request changes.
    pub fn written_ids(&self) -> &[ContenderId] {
        match self {
            Self::CreateParked(id) | Self::Unpark(id) | Self::DeleteLast(id) => std::slice::from_ref(id),
            Self::Create(id, _) | Self::Park(id, _) | Self::Downgrade(id, _) => std::slice::from_ref(id),
            Self::Delete(ids) => ids,
            Self::Read | Self::Watch(_) | Self::RecreateParent => &[],
        }
    }
}

/// The reason why a new listing is needed.
#[derive(Clone, Copy, Debug)]
pub(crate) enum ListingReason {
    /// The local contenders' nodes may have changed during the disconnect.
    Reconnected,
    UnconfirmedWrite,
    /// A contender has a new node, which must be evaluated.
    NewNode,
    /// The yield target of a parked contender was deleted or modified.
    YieldTargetChanged,
    /// An earlier writer may have downgraded.
    BlockerChanged,
    /// The next writer has waited for a full tick, and needs a children watch.
    NextWriterWaiting,
    /// A claim was unblocked, but had no token or no live lease.
    GrantDeferred,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Requests {
    actions: VecDeque<Action>,
    in_flight: VecDeque<PendingRequest>,
    creates_in_flight: usize,
    is_reading: bool,
    listing_due: Option<ListingReason>,
    /// True during the delay before a rejected request is retried.
    pub is_paused: bool,
}

impl Requests {
    pub fn send(&mut self, request: Request, pending: PendingRequest) {
        self.creates_in_flight += usize::from(pending.is_create());
        self.is_reading |= matches!(pending, PendingRequest::Read);
        if matches!(request, Request::List { .. }) {
            self.listing_due = None;
        }
        self.actions.push_back(Action::Send(request));
        self.in_flight.push_back(pending);
    }

    pub fn notify(&mut self, caller: CallerId, notification: Notification) {
        self.actions.push_back(Action::Notify(caller, notification));
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// Removes and returns the oldest request in flight.
    pub fn on_response(&mut self) -> PendingRequest {
        let pending = self.in_flight.pop_front().expect("received a response with no request in flight");
        self.creates_in_flight -= usize::from(pending.is_create());
        self.is_reading &= !matches!(pending, PendingRequest::Read);
        pending
    }

    pub fn on_disconnected(&mut self) {
        let mut actions = std::mem::take(&mut self.actions);
        actions.retain(|action| matches!(action, Action::Notify(..)));
        *self = Self { actions, ..Self::default() };
    }

    /// Records that a listing is needed. [`QueueHead::process`](crate::queue_head::QueueHead::process) sends every
    /// listing.
    pub fn request_listing(&mut self, reason: ListingReason) {
        self.listing_due.get_or_insert(reason);
    }

    pub fn is_listing_due(&self) -> bool {
        self.listing_due.is_some()
    }

    pub fn is_reading(&self) -> bool {
        self.is_reading
    }

    pub fn is_creating(&self) -> bool {
        self.creates_in_flight > 0
    }

    pub fn is_idle(&self) -> bool {
        self.in_flight.is_empty()
    }

    /// Returns the number of contenders with a write in flight.
    pub fn count_written_contenders(&self) -> usize {
        self.in_flight.iter().map(|pending| pending.written_ids().len()).sum()
    }

    pub fn shrink_to_fit(&mut self) {
        self.actions.shrink_to_fit();
        self.in_flight.shrink_to_fit();
    }

    pub fn has_actions(&self) -> bool {
        !self.actions.is_empty()
    }
}
