//! The known server addresses: those from the provider, and those discovered from the ensemble.

use std::net::{IpAddr, SocketAddr};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::{fmt, io};

use futures::FutureExt;

use super::ensemble::Ensemble;
use super::servers::{Host, Servers};
use crate::error::{BoxError, Result};
use crate::path::ZkPath;
use crate::session::config::Config;
use crate::time::with_timeout;

/// A server to resolve or, once it has an address, to dial.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::session) struct Endpoint {
    pub(super) host: Host,
    pub(super) address: Option<SocketAddr>,
    /// True if the provider does not list it, in which case it may belong to another ensemble.
    pub(super) is_discovered: bool,
}

#[derive(Default)]
pub(super) struct Directory {
    provided: Option<Servers>,
    ensemble: Ensemble,
    /// Kept in case its name stops resolving.
    pub last_used: Option<Endpoint>,
    /// Whether the provider has removed a host since the last connection, possibly to move to another ensemble.
    has_moved: bool,
    last_invalid_connect_string: String,
}

impl Endpoint {
    fn from_host(host: &Host, is_discovered: bool) -> Self {
        Self { host: host.clone(), address: None, is_discovered }
    }

    /// Returns the host to pass to the client.
    pub(super) fn get_dial_host(&self) -> Host {
        let by_address =
            |address: SocketAddr| Host { name: address.ip().to_string(), port: address.port(), ..self.host };
        self.address.map_or_else(|| self.host.clone(), by_address)
    }

    /// Returns one endpoint per address, unless the client needs the name. It then uses the first that accepts TCP.
    pub(super) async fn resolve(self, config: &Config) -> io::Result<Vec<Self>> {
        let needs_name = self.host.uses_tls(config.access.tls) || config.access.may_use_kerberos;
        if needs_name || self.address.is_some() || self.host.name.parse::<IpAddr>().is_ok() {
            return Ok(vec![self]);
        }
        let resolved = (config.resolve)(self.host.name.clone(), self.host.port).await?;
        // An address with a zone id cannot be written without it, so the client resolves that name too.
        let without_zone = |address: SocketAddr| match address {
            SocketAddr::V6(address) if address.scope_id() != 0 => None,
            _ => Some(address),
        };
        Ok(resolved.into_iter().map(|address| Self { address: without_zone(address), ..self.clone() }).collect())
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.address {
            Some(address) => write!(f, "{} ({})", self.host, address.ip()),
            None => self.host.fmt(f),
        }
    }
}

pub(super) async fn query_provider(config: Arc<Config>) -> Result<String, BoxError> {
    let response = AssertUnwindSafe(async { config.provider.connect_string().await }).catch_unwind();
    let response = with_timeout(config.session_timeout, response).await.ok_or("the server provider timed out")?;
    response.map_err(|_| "the server provider panicked")?
}

impl Directory {
    pub fn chroot(&self) -> ZkPath {
        self.provided.as_ref().map_or_else(ZkPath::root, |servers| servers.chroot.clone())
    }

    pub fn hosts(&self) -> &[Host] {
        self.provided.as_ref().map_or(&[], |servers| &servers.hosts)
    }

    /// Stores the provider's `connect_string`. Fails only if it is invalid and there is no earlier one.
    pub fn set_connect_string(&mut self, connect_string: &str) -> Result<()> {
        match (Servers::parse(connect_string), &self.provided) {
            (Ok(servers), None) => self.provided = Some(servers),
            (Err(invalid), None) => return Err(invalid),
            (Ok(servers), Some(known)) if known.chroot == servers.chroot => {
                self.has_moved |= !known.hosts.iter().all(|host| servers.hosts.contains(host));
                self.provided = Some(servers);
            }
            (_, Some(_)) if self.last_invalid_connect_string == connect_string => {}
            (parsed, Some(_)) => {
                tracing::warn!(connect_string = ?parsed, "ignoring a connect string that is invalid or changes the chroot");
                self.last_invalid_connect_string = connect_string.into();
            }
        }
        Ok(())
    }

    pub fn record_connected(&mut self, endpoint: Endpoint) {
        self.has_moved &= endpoint.is_discovered;
        self.last_used = Some(endpoint);
    }

    pub fn was_used_last(&self, endpoint: &Endpoint) -> bool {
        self.last_used.as_ref().is_some_and(|last_used| last_used.get_dial_host() == endpoint.get_dial_host())
    }

    pub fn set_ensemble(&mut self, ensemble: Ensemble) {
        self.ensemble = ensemble;
    }

    pub fn get_provided_endpoints(&self) -> Vec<Endpoint> {
        self.hosts().iter().map(|host| Endpoint::from_host(host, false)).collect()
    }

    /// Returns the ensemble's members and the last used server. The ensemble lists no TLS ports, so its members are
    /// omitted if TLS is in use.
    pub fn get_discovered_endpoints(&self, config: &Config) -> Vec<Endpoint> {
        let may_follow = config.follows_ensemble && !self.hosts().iter().any(|host| host.uses_tls(config.access.tls));
        let members = self.ensemble.client_addresses.iter().filter(|_| may_follow && !config.access.tls);
        let last_used = self.last_used.clone().map(|endpoint| Endpoint { is_discovered: true, ..endpoint });
        members.map(|host| Endpoint::from_host(host, true)).chain(last_used).collect()
    }

    /// Returns true if a discovered server that reports `ensemble` may host a new session. A resumed session needs no
    /// such check: no other ensemble would accept it.
    pub fn is_trusted_ensemble(&self, ensemble: &Ensemble) -> bool {
        !self.has_moved && self.ensemble.shares_member_with(ensemble)
    }

    pub fn may_trust_discovered(&self) -> bool {
        self.is_trusted_ensemble(&self.ensemble)
    }
}
