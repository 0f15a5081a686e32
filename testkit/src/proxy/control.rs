//! The active faults, shared by a proxy's handle and its threads.

use std::collections::{HashMap, HashSet};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use tokio::sync::oneshot;

use super::wire::{Credentials, Request};

/// The direction of traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the client to the server.
    Requests,
    /// From the server to the client: replies and watch events.
    Replies,
    /// Both directions.
    Both,
}

/// What a [`Trap`](super::Trap) does to the request that it matches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The server never receives the request. The connection closes, and the client may reconnect.
    DropRequest,
    /// The server processes the request. The connection closes instead of the reply, and the client may reconnect.
    DropReply,
    /// Requests stall, starting with this one.
    StallRequest,
    /// The server processes the request. Replies stall, starting with its own.
    StallReply,
}

pub(super) struct PendingTrap {
    pub predicate: Box<dyn FnMut(&Request) -> bool + Send>,
    pub fault: Fault,
    pub triggered: oneshot::Sender<()>,
}

/// One client's connection through the proxy.
pub(super) struct Link {
    pub client: TcpStream,
    pub server: TcpStream,
    /// Traps that wait for the reply with this xid.
    pub reply_traps: Mutex<HashMap<i32, PendingTrap>>,
    /// The xids of the multi-reads whose responses are subject to `State::max_multi_read_bytes`.
    pub limited_reads: Mutex<HashSet<i32>>,
}

impl Link {
    pub fn close(&self) {
        let _ = self.client.shutdown(Shutdown::Both);
        let _ = self.server.shutdown(Shutdown::Both);
    }
}

#[derive(Default)]
pub(super) struct State {
    pub stopped: bool,
    pub refusing: bool,
    pub requests_stalled: bool,
    pub replies_stalled: bool,
    pub delay: Duration,
    /// In bytes per second.
    pub request_rate: Option<u64>,
    /// In bytes per second.
    pub reply_rate: Option<u64>,
    pub session_resumption_disabled: bool,
    pub max_multi_read_bytes: Option<usize>,
    pub links: Vec<Arc<Link>>,
    pub traps: Vec<PendingTrap>,
    pub requests: Vec<Request>,
    pub sessions: HashSet<Credentials>,
    pub connection_count: u64,
}

impl State {
    pub fn stall(&mut self, direction: Direction) {
        self.requests_stalled |= direction != Direction::Replies;
        self.replies_stalled |= direction != Direction::Requests;
    }

    pub fn cut(&mut self) {
        self.refusing = true;
        for link in self.links.drain(..) {
            link.close();
        }
    }

    pub fn is_open(&self, link: &Arc<Link>) -> bool {
        self.links.iter().any(|open| Arc::ptr_eq(open, link))
    }
}

#[derive(Default)]
pub(super) struct Control {
    pub state: Mutex<State>,
    changed: Condvar,
}

impl Control {
    pub fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.state.lock());
        self.changed.notify_all();
        result
    }

    pub fn wait_while_stalled(&self, link: &Arc<Link>, direction: Direction) {
        self.changed.wait_while(&mut self.state.lock(), |state| {
            let stalled = if direction == Direction::Requests { state.requests_stalled } else { state.replies_stalled };
            stalled && state.is_open(link)
        });
    }
}
