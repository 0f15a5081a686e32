//! The subset of ZooKeeper's wire format that the proxy needs.

use std::io::{self, Read};
use std::net::SocketAddr;

use tokio::io::{AsyncReadExt, AsyncWriteExt};

/// The kind of a [`Request`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Op {
    /// Any kind of create.
    Create,
    /// A delete.
    Delete,
    /// A read of a node's stat.
    Exists,
    /// A read of a node's data.
    GetData,
    /// A write of a node's data.
    SetData,
    /// A read of a node's children.
    Children,
    /// A transaction.
    Multi,
    /// A batch of reads.
    MultiRead,
    /// Anything else, by its opcode.
    Other(i32),
}

/// A request that passed the proxy. Excludes pings, handshakes, and the requests on `/zookeeper/config`
/// that a client sends to maintain its connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    /// The operation type.
    pub op: Op,
    /// The path on the server, of the first operation if there are several. Empty for [`Op::Other`].
    pub path: String,
    pub(super) xid: i32,
}

impl Request {
    pub(super) fn parse(frame: &[u8]) -> Option<Self> {
        let xid = parse_xid(frame).filter(|xid| *xid > 0)?;
        let (op, path_offset) = match parse_i32(frame, 8)? {
            1 | 15 | 19 | 21 => (Op::Create, 12),
            2 => (Op::Delete, 12),
            3 => (Op::Exists, 12),
            4 => (Op::GetData, 12),
            5 => (Op::SetData, 12),
            8 | 12 => (Op::Children, 12),
            14 => (Op::Multi, 21),
            22 => (Op::MultiRead, 21),
            code => (Op::Other(code), frame.len()),
        };
        let path = parse_buffer(frame, path_offset).unwrap_or_default();
        // A `sync` is an `Op::Other`, for which no path is reported.
        let is_maintenance = |path: &[u8]| op != Op::Multi && path.starts_with(b"/zookeeper/config");
        if is_maintenance(path) || parse_buffer(frame, 12).is_some_and(is_maintenance) {
            return None;
        }
        Some(Self { op, path: String::from_utf8_lossy(path).into(), xid })
    }
}

pub(super) fn parse_xid(frame: &[u8]) -> Option<i32> {
    parse_i32(frame, 4)
}

/// Rewrites `handshake` to request a new session.
pub(super) fn clear_session_id(handshake: &mut [u8]) {
    if let Some(session_id) = handshake.get_mut(20..28) {
        session_id.fill(0);
    }
}

/// Replaces `response` with the error `BadArguments`, for the same request.
pub(super) fn replace_with_bad_arguments(response: &mut Vec<u8>) {
    const BAD_ARGUMENTS: i32 = -8;
    /// The xid, the zxid and the error code.
    const HEADER_BYTES: u32 = 16;
    let xid_and_zxid = &response[4..16];
    *response = [&HEADER_BYTES.to_be_bytes(), xid_and_zxid, &BAD_ARGUMENTS.to_be_bytes()].concat();
}

/// Reads one packet, with its length prefix.
pub(super) fn read_frame(source: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut prefix = [0; 4];
    source.read_exact(&mut prefix)?;
    let length = u64::from(u32::from_be_bytes(prefix));
    let mut frame = prefix.to_vec();
    let bytes_read = source.take(length).read_to_end(&mut frame)?;
    if bytes_read as u64 == length { Ok(frame) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}

/// Reads the leader election handshake, and returns it in the legacy format: only the sender's id. The current format
/// also has an address, to which the other member would connect directly, bypassing the relay.
pub(super) fn read_election_handshake(source: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut version_and_id = [0; 16];
    source.read_exact(&mut version_and_id)?;
    let _address = read_frame(source)?;
    Ok(version_and_id[8..].to_vec())
}

fn parse_i32(frame: &[u8], offset: usize) -> Option<i32> {
    frame.get(offset..)?.first_chunk().copied().map(i32::from_be_bytes)
}

fn parse_buffer(frame: &[u8], offset: usize) -> Option<&[u8]> {
    frame.get(offset + 4..)?.get(..usize::try_from(parse_i32(frame, offset)?).ok()?)
}

/// The data needed to resume a session: its timeout, id and password, as the server sent them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Credentials(Vec<u8>);

impl Credentials {
    /// Returns `None` if the server rejected the session.
    pub fn parse(handshake_reply: &[u8]) -> Option<Self> {
        let end = 24 + parse_buffer(handshake_reply, 20)?.len();
        (parse_i32(handshake_reply, 8)? > 0).then(|| Self(handshake_reply[8..end].to_vec()))
    }

    /// Resumes the session on `server` and closes it.
    pub async fn close_session(&self, server: SocketAddr) -> io::Result<()> {
        const CLOSE_SESSION: i32 = -11;
        let mut stream = tokio::net::TcpStream::connect(server).await?;
        let protocol_and_last_zxid = [0; 12];
        let reply = send_request(&mut stream, &[&protocol_and_last_zxid[..], &self.0].concat()).await?;
        if Self::parse(&reply).is_some() {
            send_request(&mut stream, [1, CLOSE_SESSION].map(i32::to_be_bytes).as_flattened()).await?;
        }
        Ok(())
    }
}

async fn send_request(stream: &mut tokio::net::TcpStream, body: &[u8]) -> io::Result<Vec<u8>> {
    stream.write_all(&[&(body.len() as u32).to_be_bytes(), body].concat()).await?;
    let mut frame = vec![0; 4 + stream.read_u32().await? as usize];
    stream.read_exact(&mut frame[4..]).await?;
    Ok(frame)
}
