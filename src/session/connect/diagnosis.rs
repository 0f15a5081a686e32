//! Diagnoses why a server accepts no session. The client does not report the cause, so the server is probed.

use std::io;
use std::net::Shutdown;
use std::time::Duration;

use async_net::TcpStream;
use futures::future::join_all;
use futures::{AsyncReadExt, AsyncWriteExt};

use super::directory::Endpoint;
use super::servers::Host;
use crate::client::ConnectError;
use crate::time::with_timeout;

/// A TLS 1.2 ClientHello with one cipher suite. A TLS server responds to it, at least with an alert.
const TLS_HELLO: &[u8] = b"\x16\x03\x01\x00\x2d\x01\x00\x00\x29\x03\x03................................\
                           \x00\x00\x02\xc0\x2f\x01\x00";
const TLS_ALERT: u8 = 0x15;
const TLS_HANDSHAKE: u8 = 0x16;

/// Returns the cause of each of `failures`, separated by semicolons. `timeout` limits each probe.
pub(super) async fn diagnose_failures(
    failures: Vec<(Endpoint, ConnectError)>,
    tls_by_default: bool,
    timeout: Duration,
) -> String {
    let clauses = failures.into_iter().map(async |(endpoint, failure)| {
        let host = endpoint.get_dial_host();
        let cause = match failure {
            ConnectError::Rejected => with_timeout(timeout, probe(&host, host.uses_tls(tls_by_default))).await,
            _ => None,
        };
        match cause {
            Some(Ok(cause)) => format!("{endpoint}: {cause}"),
            Some(Err(error)) => format!("{endpoint}: {error}"),
            None => format!("{endpoint}: {failure}"),
        }
    });
    join_all(clauses).await.join("; ")
}

pub(super) fn log_failures(causes: &str) {
    tracing::warn!(causes, "ZooKeeper is unreachable");
}

async fn probe(host: &Host, uses_tls: bool) -> io::Result<&'static str> {
    // Every server responds to this command unless it is disabled.
    let status = String::from_utf8_lossy(&send_probe(host, b"srvr").await?).into_owned();
    if status.contains("not currently serving") {
        return Ok("it has no quorum");
    }
    if status.contains("Mode: read-only") {
        return Ok("it has no quorum, and serves only read-only clients, since readonlymode.enabled is set");
    }
    let supports_tls = matches!(send_probe(host, TLS_HELLO).await?.first(), Some(&(TLS_ALERT | TLS_HANDSHAKE)));
    Ok(match (uses_tls, supports_tls, status.contains("Mode: ")) {
        (true, true, _) => {
            "the TLS handshake failed (check the CA, the name in the server's certificate and the client certificate), \
             or it has no quorum"
        }
        (true, false, true) => "it does not speak TLS on this port",
        (false, true, false) => "it expects TLS on this port",
        (false, _, true) => "it is running, but rejected the session: it may require SASL, or be overloaded",
        (_, false, false) => "it closed the connection: it may be at its connection limit, or not be ZooKeeper",
    })
}

/// Sends `request` to `host`. Returns the start of the response, which is empty if the server closes the connection.
async fn send_probe(host: &Host, request: &[u8]) -> io::Result<Vec<u8>> {
    let mut stream = TcpStream::connect((host.name.as_str(), host.port)).await?;
    let mut response = Vec::new();
    if stream.write_all(request).await.is_ok() {
        // Otherwise a server that waits for more input would never respond.
        let _ = stream.shutdown(Shutdown::Write);
        let _ = stream.take(1024).read_to_end(&mut response).await;
    }
    Ok(response)
}
