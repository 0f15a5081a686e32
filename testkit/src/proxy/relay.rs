//! The threads that forward a proxy's traffic. They use no async runtime, so a blocked test does not delay them.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use super::control::{Control, Direction, Fault, Link, PendingTrap, State};
use super::wire::{self, Credentials, Op, Request};

/// A throttled link delivers packets in segments of this size.
const SEGMENT_BYTES: usize = 8 << 10;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Protocol {
    Client,
    Replication,
    Election,
}

pub(super) fn accept_connections(
    listener: &TcpListener,
    upstream: SocketAddr,
    protocol: Protocol,
    control: &Arc<Control>,
) {
    for client in listener.incoming().flatten() {
        let mut state = control.state.lock();
        if state.stopped {
            return;
        }
        state.connection_count += 1;
        if state.refusing {
            continue;
        }
        let Ok(server) = TcpStream::connect(upstream) else { continue };
        let _ = client.set_nodelay(true).and(server.set_nodelay(true));
        let link =
            Arc::new(Link { client, server, reply_traps: Default::default(), limited_reads: Default::default() });
        state.links.push(link.clone());
        for direction in [Direction::Requests, Direction::Replies] {
            let reader = Forwarder { link: link.clone(), control: control.clone(), direction, protocol };
            let (sender, receiver) = mpsc::channel();
            let writer = reader.clone();
            thread::spawn(move || reader.read_packets(&sender));
            thread::spawn(move || writer.write_packets(&receiver));
        }
    }
}

/// Forwards one direction of a link.
#[derive(Clone)]
struct Forwarder {
    link: Arc<Link>,
    control: Arc<Control>,
    direction: Direction,
    protocol: Protocol,
}

impl Forwarder {
    fn source(&self) -> &TcpStream {
        if self.direction == Direction::Requests { &self.link.client } else { &self.link.server }
    }

    fn destination(&self) -> &TcpStream {
        if self.direction == Direction::Requests { &self.link.server } else { &self.link.client }
    }

    fn read_packets(&self, sender: &mpsc::Sender<(Instant, Vec<u8>)>) {
        let mut source = BufReader::with_capacity(1 << 16, self.source());
        let mut is_handshake = true;
        while let Ok(mut packet) = self.read_packet(&mut source, is_handshake) {
            if self.protocol == Protocol::Client && !self.inspect_packet(&packet, is_handshake) {
                return;
            }
            if is_handshake
                && self.direction == Direction::Requests
                && self.control.state.lock().session_resumption_disabled
            {
                wire::clear_session_id(&mut packet);
            }
            if !is_handshake && self.direction == Direction::Replies {
                self.enforce_multi_read_limit(&mut packet);
            }
            is_handshake = false;
            let deliver_at = Instant::now() + self.control.state.lock().delay;
            if sender.send((deliver_at, packet)).is_err() {
                return;
            }
        }
    }

    fn read_packet(&self, source: &mut impl BufRead, is_handshake: bool) -> io::Result<Vec<u8>> {
        if self.protocol == Protocol::Client {
            return wire::read_frame(source);
        }
        if self.protocol == Protocol::Election && self.direction == Direction::Requests && is_handshake {
            return wire::read_election_handshake(source);
        }
        let bytes = source.fill_buf()?.to_vec();
        source.consume(bytes.len());
        if bytes.is_empty() { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(bytes) }
    }

    /// Records `packet` and triggers a matching trap. Returns true if the link stays open.
    fn inspect_packet(&self, packet: &[u8], is_handshake: bool) -> bool {
        let mut state = self.control.state.lock();
        let trap = match (self.direction, is_handshake) {
            (Direction::Requests, true) => None,
            (Direction::Requests, false) => self.record_request(&mut state, packet),
            (_, true) => {
                state.sessions.extend(Credentials::parse(packet));
                None
            }
            (_, false) => wire::parse_xid(packet).and_then(|xid| self.link.reply_traps.lock().remove(&xid)),
        };
        let Some(trap) = trap else { return true };
        let is_stall = matches!(trap.fault, Fault::StallRequest | Fault::StallReply);
        if is_stall {
            state.stall(self.direction);
        }
        let _ = trap.triggered.send(());
        is_stall
    }

    /// Returns the trap to trigger on the request in `packet`. A trap for its reply is stored in the link instead.
    fn record_request(&self, state: &mut State, packet: &[u8]) -> Option<PendingTrap> {
        let request = Request::parse(packet)?;
        let trap_index = state.traps.iter_mut().position(|trap| (trap.predicate)(&request));
        let xid = request.xid;
        if request.op == Op::MultiRead && state.max_multi_read_bytes.is_some() {
            self.link.limited_reads.lock().insert(xid);
        }
        state.requests.push(request);
        let trap = state.traps.remove(trap_index?);
        if matches!(trap.fault, Fault::DropRequest | Fault::StallRequest) {
            return Some(trap);
        }
        self.link.reply_traps.lock().insert(xid, trap);
        None
    }

    fn enforce_multi_read_limit(&self, response: &mut Vec<u8>) {
        let is_limited = wire::parse_xid(response).is_some_and(|xid| self.link.limited_reads.lock().remove(&xid));
        if is_limited && self.control.state.lock().max_multi_read_bytes.is_some_and(|limit| response.len() > limit) {
            wire::replace_with_bad_arguments(response);
        }
    }

    /// `busy_until` is the time at which a throttled link finishes transmitting all earlier packets.
    fn send_packet(&self, packet: &[u8], busy_until: &mut Instant) -> io::Result<()> {
        let rate = match self.direction {
            Direction::Replies => self.control.state.lock().reply_rate,
            _ => self.control.state.lock().request_rate,
        };
        let Some(rate) = rate else { return self.destination().write_all(packet) };
        for segment in packet.chunks(SEGMENT_BYTES) {
            *busy_until += Duration::from_secs_f64(segment.len() as f64 / rate as f64);
            thread::sleep(busy_until.saturating_duration_since(Instant::now()));
            self.destination().write_all(segment)?;
        }
        Ok(())
    }

    fn write_packets(&self, receiver: &mpsc::Receiver<(Instant, Vec<u8>)>) {
        let mut busy_until = Instant::now();
        for (deliver_at, packet) in receiver {
            busy_until = busy_until.max(deliver_at);
            thread::sleep(deliver_at.saturating_duration_since(Instant::now()));
            self.control.wait_while_stalled(&self.link, self.direction);
            if self.send_packet(&packet, &mut busy_until).is_err() {
                break;
            }
        }
        // A silent partition does not forward the end of the stream either.
        self.control.wait_while_stalled(&self.link, self.direction);
        self.link.close();
        self.control.update(|state| state.links.retain(|open| !Arc::ptr_eq(open, &self.link)));
    }
}
