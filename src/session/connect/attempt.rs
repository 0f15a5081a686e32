//! One attempt to connect to one server: the handshake, and then a write.

use super::directory::Endpoint;
use super::ensemble::Ensemble;
use crate::client::{ConnectError, Handshake, RawConnection};
use crate::session::config::Config;
use crate::time::BootInstant;

/// A connection on which a write has committed.
pub(in crate::session) struct Established {
    pub raw: RawConnection,
    pub write_sent: BootInstant,
    pub ensemble: Ensemble,
}

pub(super) async fn open(
    config: &Config,
    endpoint: &Endpoint,
    handshake: &Handshake,
) -> Result<RawConnection, ConnectError> {
    let connection = open_once(config, endpoint, handshake).await?;
    let granted_timeout = connection.session_timeout();
    if granted_timeout.as_millis() == handshake.timeout.as_millis() {
        return Ok(connection);
    }
    // The client derived its read timeout from the requested session timeout, which the server did not grant.
    let adjusted = Handshake { resumed_session: Some(connection.session().clone()), timeout: granted_timeout };
    drop(connection);
    open_once(config, endpoint, &adjusted).await
}

async fn open_once(config: &Config, endpoint: &Endpoint, handshake: &Handshake) -> Result<RawConnection, ConnectError> {
    let host = endpoint.get_dial_host();
    let uses_tls = host.uses_tls(config.access.tls);
    let timeout = config.connection_timeout(handshake.timeout);
    RawConnection::open(&config.access, &host.to_string(), uses_tls, handshake, timeout).await
}

pub(super) async fn confirm(config: &Config, raw: RawConnection) -> Result<Established, ConnectError> {
    let timeout = config.connection_timeout(raw.session_timeout());
    let (write_sent, ensemble_config) = raw.confirm(&config.empty_writer, timeout).await?;
    let ensemble = ensemble_config.map(|text| Ensemble::parse(&text)).unwrap_or_default();
    Ok(Established { raw, write_sent, ensemble })
}
