//! A loopback proxy that injects faults and counts requests.

mod control;
mod relay;
mod wire;

use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io, mem, thread};

use tokio::sync::oneshot;

use control::{Control, PendingTrap};
pub use control::{Direction, Fault};
pub(crate) use relay::Protocol;
use wire::Credentials;
pub use wire::{Op, Request};

/// A TCP proxy between clients and servers. It parses the plaintext client protocol, so it cannot carry TLS.
pub struct Proxy {
    routes: Vec<Route>,
    control: Arc<Control>,
}

#[derive(Debug)]
struct Route {
    listen_address: SocketAddr,
    server: SocketAddr,
}

/// A handle to a fault that triggers on a matching request. See [`Proxy::trap`].
#[derive(Debug)]
pub struct Trap(oneshot::Receiver<()>);

impl Trap {
    /// Waits until the fault has triggered.
    ///
    /// # Panics
    /// If the request's connection or the proxy closed first.
    pub async fn sprung(self) {
        self.0.await.expect("the connection closed before the trap triggered");
    }
}

impl Proxy {
    /// Listens on one free port for each server.
    pub fn new(servers: impl IntoIterator<Item = SocketAddr>) -> io::Result<Self> {
        Self::start(servers, Protocol::Client)
    }

    pub(crate) fn start(servers: impl IntoIterator<Item = SocketAddr>, protocol: Protocol) -> io::Result<Self> {
        let mut proxy = Self { routes: Vec::new(), control: Arc::default() };
        for server in servers {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
            proxy.routes.push(Route { listen_address: listener.local_addr()?, server });
            let control = proxy.control.clone();
            thread::spawn(move || relay::accept_connections(&listener, server, protocol, &control));
        }
        Ok(proxy)
    }

    /// Returns the connect string that reaches all servers through this proxy.
    pub fn connect_string(&self) -> String {
        self.routes.iter().map(|route| route.listen_address.to_string()).collect::<Vec<_>>().join(",")
    }

    /// Returns the address that reaches `member` through this proxy.
    pub fn address(&self, member: usize) -> SocketAddr {
        self.routes[member].listen_address
    }

    /// Closes all connections, and closes new ones at once, until [`heal`](Self::heal).
    pub fn cut(&self) {
        self.control.update(|state| state.cut());
    }

    /// Closes new connections at once, until [`heal`](Self::heal). Existing connections stay open.
    pub fn refuse_connections(&self) {
        self.control.update(|state| state.refusing = true);
    }

    /// Buffers traffic in `direction` without closing connections, until [`heal`](Self::heal): a silent partition.
    pub fn stall(&self, direction: Direction) {
        self.control.update(|state| state.stall(direction));
    }

    /// Ends cuts and stalls. Stalled traffic is delivered.
    pub fn heal(&self) {
        self.control.update(|state| {
            state.refusing = false;
            state.requests_stalled = false;
            state.replies_stalled = false;
        });
    }

    /// Delays each packet by `one_way`, in both directions.
    pub fn delay(&self, one_way: Duration) {
        self.control.update(|state| state.delay = one_way);
    }

    /// Limits each connection to `bytes_per_second` in `direction`.
    pub fn throttle(&self, direction: Direction, bytes_per_second: u64) {
        self.control.update(|state| {
            let rate = Some(bytes_per_second.max(1));
            if direction != Direction::Replies {
                state.request_rate = rate;
            }
            if direction != Direction::Requests {
                state.reply_rate = rate;
            }
        });
    }

    /// Makes every later attempt to resume a session create a new session, as ClickHouse Keeper does.
    pub fn resume_no_sessions(&self) {
        self.control.update(|state| state.session_resumption_disabled = true);
    }

    /// Makes every later multi-read whose response exceeds `max_response_bytes` fail with `BadArguments`, as
    /// on ZooKeeper 3.10 with `multiRead.maxResponseBytes`.
    pub fn limit_multi_read(&self, max_response_bytes: usize) {
        self.control.update(|state| state.max_multi_read_bytes = Some(max_response_bytes));
    }

    /// Applies `fault` to the next request for which `matches` returns true.
    pub fn trap(&self, fault: Fault, matches: impl FnMut(&Request) -> bool + Send + 'static) -> Trap {
        let (triggered, receiver) = oneshot::channel();
        self.control.update(|state| state.traps.push(PendingTrap { predicate: Box::new(matches), fault, triggered }));
        Trap(receiver)
    }

    /// Returns the requests that clients have sent since the last call.
    pub fn take_requests(&self) -> Vec<Request> {
        self.control.update(|state| mem::take(&mut state.requests))
    }

    /// Returns the number of connections that clients have opened, refused ones included.
    pub fn connection_count(&self) -> u64 {
        self.control.state.lock().connection_count
    }

    /// Closes every session established through this proxy. When it returns, their ephemeral nodes are deleted, and
    /// the clients receive "session expired" when they reconnect.
    ///
    /// This is earlier than a server would expire them, so a lock may be granted before its holder's lease expires.
    /// To test that a holder is notified first, [`stall`](Self::stall) it instead.
    ///
    /// # Errors
    /// If no server accepts the request.
    #[doc(alias = "KillSession")]
    pub async fn expire_sessions(&self) -> io::Result<()> {
        // Refuses connections meanwhile, or the client would resume its session.
        let (was_refusing, sessions) = self.control.update(|state| {
            let was_refusing = state.refusing;
            state.cut();
            (was_refusing, state.sessions.clone())
        });
        let mut result = Ok(());
        for session in sessions {
            let close_result = self.close_session(&session).await;
            result = result.and(close_result);
        }
        self.control.update(|state| state.refusing = was_refusing);
        result
    }

    async fn close_session(&self, session: &Credentials) -> io::Result<()> {
        let mut last_error = io::Error::other("the proxy has no server");
        // Several rounds: a handshake that the client sent before the cut can still win the first.
        for route in self.routes.iter().cycle().take(3 * self.routes.len()) {
            match tokio::time::timeout(Duration::from_secs(2), session.close_session(route.server)).await {
                Ok(Ok(())) => {
                    self.control.state.lock().sessions.remove(session);
                    return Ok(());
                }
                Ok(Err(error)) => last_error = error,
                Err(elapsed) => last_error = elapsed.into(),
            }
        }
        Err(last_error)
    }
}

impl fmt::Debug for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Proxy").field(&self.routes).finish()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.control.update(|state| {
            state.stopped = true;
            state.cut();
        });
        // Wakes the threads that are blocked in `accept`.
        for route in &self.routes {
            let _ = TcpStream::connect(route.listen_address);
        }
    }
}
