//! Loopback ports that stay reserved while a server is down.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};

/// Below the kernel's ephemeral port range.
const PORT_RANGE: std::ops::Range<u16> = 10_000..32_000;
const MAX_RETRIES: usize = 200;

#[derive(Debug)]
pub(crate) struct Port {
    pub address: SocketAddr,
    /// The UDP port of the same number, as a lock that stops other test processes from using the TCP port.
    _reservation: UdpSocket,
}

impl Port {
    pub fn reserve_free() -> io::Result<Self> {
        for _ in 0..MAX_RETRIES {
            if let Ok(port) = Self::reserve(fastrand::u16(PORT_RANGE)) {
                return Ok(port);
            }
        }
        Self::reserve(fastrand::u16(PORT_RANGE))
    }

    pub fn reserve(number: u16) -> io::Result<Self> {
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, number));
        let add_context =
            |error: io::Error| io::Error::new(error.kind(), format!("cannot listen on {address}: {error}"));
        let reservation = UdpSocket::bind(address).map_err(add_context)?;
        TcpListener::bind(address).map_err(add_context)?;
        Ok(Self { address, _reservation: reservation })
    }
}
