//! One simulated session: the real coordinator, and its messages in flight.

use std::collections::VecDeque;

use super::server::{Server, SessionId};
use crate::{
    Action, CallerId, Coordinator, Notification, ParentOptions, QueueConfig, Rejection, Request, Response, WatchEvent,
    count_batchable_writes,
};

/// Modifies the responses to a coordinator, to simulate a bug in the engine.
pub(super) type Mutation = fn(&Request, &mut Result<Response, Rejection>, &mut Vec<String>);

#[derive(Clone)]
pub(super) enum Message {
    Response { request: Request, response: Result<Response, Rejection>, served_at: u64 },
    Event(WatchEvent),
}

#[derive(Clone)]
pub(super) struct Client {
    pub config: QueueConfig,
    coordinator: Coordinator,
    /// True if the coordinator has had an input since it last advanced.
    has_input: bool,
    pub owner: SessionId,
    pub connected: bool,
    pub lease_live: bool,
    /// True if the server has expired the session, and the client has not detected it yet.
    pub expired: bool,
    /// True if the server will reject the next request with `NoAuth`.
    pub denies_next_request: bool,
    pub outbound: VecDeque<Request>,
    pub inbound: VecDeque<Message>,
    /// Undelivered notifications, each with the zxid of the listing that caused it.
    pub notifications: VecDeque<(CallerId, Notification, Option<u64>)>,
    /// True if an event has reached the client, and is deferred until the response that set its watch.
    has_deferred_event: bool,
    /// State that a [`Mutation`] retains between calls.
    mutation_state: Vec<String>,
}

impl Client {
    pub fn new(config: QueueConfig, owner: SessionId) -> Self {
        let mut client = Self {
            coordinator: Coordinator::new(config.clone(), 0, ParentOptions::default()),
            has_input: false,
            config,
            owner,
            connected: true,
            lease_live: true,
            expired: false,
            denies_next_request: false,
            outbound: VecDeque::new(),
            inbound: VecDeque::new(),
            notifications: VecDeque::new(),
            has_deferred_event: false,
            mutation_state: Vec::new(),
        };
        client.reset_coordinator(owner as u64);
        client
    }

    pub fn coordinator(&self) -> &Coordinator {
        &self.coordinator
    }

    /// Returns the coordinator, to pass it an input.
    pub fn coordinator_mut(&mut self) -> &mut Coordinator {
        self.has_input = true;
        &mut self.coordinator
    }

    /// Advances the coordinator if it has had an input, as the driver does.
    pub fn advance(&mut self) {
        if std::mem::take(&mut self.has_input) {
            self.coordinator.advance();
            self.take_actions(None);
            self.coordinator.shrink_to_fit();
        }
    }

    /// Replaces the coordinator, as the driver does when it is idle. `unique_id` must not repeat.
    pub fn reset_coordinator(&mut self, unique_id: u64) {
        let parent_options = ParentOptions {
            can_create_atomically: unique_id % 4 != 1,
            is_likely_missing: unique_id % 3 == 2,
            is_removable: unique_id % 5 != 4,
        };
        self.coordinator = Coordinator::new(self.config.clone(), u128::from(unique_id) << 64, parent_options);
        self.set_lease_live(self.lease_live);
        if self.connected {
            self.coordinator_mut().on_connected();
        }
        self.outbound.clear();
        self.inbound.clear();
    }

    /// Serves the next request, if any. The caller must post the events that it fired, then the response.
    pub fn serve(&mut self, server: &mut Server, mutation: Option<Mutation>) -> Option<Message> {
        if self.expired {
            return None;
        }
        let request = self.outbound.pop_front()?;
        let is_denied = std::mem::take(&mut self.denies_next_request);
        let mut response = if is_denied { Err(Rejection::NoAuth) } else { server.serve(self.owner, &request) };
        if let Some(mutation) = mutation {
            mutation(&request, &mut response, &mut self.mutation_state);
        }
        Some(Message::Response { request, response, served_at: server.zxid })
    }

    /// Serves the next requests that may share a transaction, all or none. If `is_aborted`, a request on another lock
    /// path fails that transaction. The caller must post the events that they fired, then the responses.
    pub fn serve_batch(&mut self, server: &mut Server, is_aborted: bool) -> Vec<Message> {
        let count = if self.expired { 0 } else { count_batchable_writes(self.outbound.make_contiguous()) };
        let requests: Vec<_> = self.outbound.drain(..count).collect();
        let responses = match is_aborted {
            true => vec![Err(Rejection::Aborted); count],
            false => server.serve_atomically(self.owner, &requests),
        };
        let to_message = |(request, response)| Message::Response { request, response, served_at: server.zxid };
        requests.into_iter().zip(responses).map(to_message).collect()
    }

    /// Delivers the next inbound message. Returns false if there is none.
    pub fn deliver(&mut self) -> bool {
        let mut listed_at = None;
        match self.inbound.pop_front() {
            Some(Message::Event(event)) => self.coordinator_mut().on_watch_event(event),
            Some(Message::Response { request, response, served_at }) => {
                listed_at = matches!(request, Request::List { .. } | Request::CreateFirst { .. }).then_some(served_at);
                self.coordinator_mut().on_response(response);
            }
            None => return false,
        }
        self.take_actions(listed_at);
        if self.has_deferred_event {
            self.deliver_events();
        }
        true
    }

    fn take_actions(&mut self, listed_at: Option<u64>) {
        while let Some(action) = self.coordinator.next_action() {
            match action {
                Action::Send(request) => self.outbound.push_back(request),
                Action::Notify(caller, notification) => self.notifications.push_back((caller, notification, listed_at)),
            }
        }
    }

    /// Delivers the pending events. Events use a separate channel, and can overtake every response except the one that
    /// set their watch. Such an event is delivered with that response, because the driver polls for events after each
    /// response.
    pub fn deliver_events(&mut self) {
        for message in std::mem::take(&mut self.inbound) {
            match message {
                Message::Event(event) if !self.inbound.iter().any(|earlier| sets_watch_for(earlier, &event)) => {
                    self.coordinator_mut().on_watch_event(event);
                }
                other => self.inbound.push_back(other),
            }
        }
        self.has_deferred_event = self.inbound.iter().any(|message| matches!(message, Message::Event(_)));
    }

    /// Delivers all responses and then all events, as the driver does with a backlog.
    pub fn deliver_responses_first(&mut self) {
        self.inbound.make_contiguous().sort_by_key(|message| matches!(message, Message::Event(_)));
        while self.deliver() {}
    }

    pub fn disconnect(&mut self, server: &mut Server) {
        self.connected = false;
        self.outbound.clear();
        self.inbound.clear();
        self.coordinator_mut().on_disconnected();
        server.unwatch(self.owner);
    }

    pub fn set_lease_live(&mut self, is_live: bool) {
        self.lease_live = is_live;
        self.coordinator_mut().set_lease_live(is_live);
    }
}

fn sets_watch_for(message: &Message, event: &WatchEvent) -> bool {
    match (message, event) {
        (
            Message::Response { request: Request::Watch(watched), .. },
            WatchEvent::Deleted(name) | WatchEvent::Modified(name),
        ) => watched == name,
        (Message::Response { request: Request::List { watch }, .. }, WatchEvent::Children) => *watch,
        _ => false,
    }
}
