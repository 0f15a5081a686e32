//! The member list that an ensemble publishes.

use std::net::IpAddr;

use super::servers::Host;

/// The node in which servers publish the list.
pub(in crate::session) const CONFIG_NODE: &str = "/zookeeper/config";

/// The members of an ensemble. Empty for a standalone server.
#[derive(Clone, Debug, Default)]
pub(in crate::session) struct Ensemble {
    /// Each member's quorum address.
    members: Vec<String>,
    /// The plaintext client addresses. A member has one only if its `server.N` line includes the client port.
    pub(super) client_addresses: Vec<Host>,
}

impl Ensemble {
    /// Parses lines such as `server.1=zk1:2888:3888:participant;0.0.0.0:2181`.
    pub fn parse(config: &[u8]) -> Self {
        let mut ensemble = Self::default();
        let config = String::from_utf8_lossy(config);
        for (_, line) in config.lines().filter_map(|line| line.strip_prefix("server.")?.split_once('=')) {
            let mut parts = line.trim().split(';');
            let peer = parts.next().unwrap_or_default();
            ensemble.members.push(peer.trim_end_matches(":participant").trim_end_matches(":observer").into());
            ensemble.client_addresses.extend(parts.next().and_then(|client| parse_client_address(peer, client)));
        }
        ensemble
    }

    pub fn has_client_addresses(&self) -> bool {
        !self.client_addresses.is_empty()
    }

    pub(super) fn is_standalone(&self) -> bool {
        self.members.is_empty()
    }

    pub(super) fn shares_member_with(&self, other: &Self) -> bool {
        self.members.iter().any(|member| other.members.contains(member))
    }
}

fn parse_client_address(peer: &str, client: &str) -> Option<Host> {
    let host = Host::parse(client)?;
    if !host.name.parse::<IpAddr>().is_ok_and(|address| address.is_unspecified()) {
        return Some(host);
    }
    let end_of_name = peer.find(']').map(|bracket| bracket + 1).or_else(|| peer.find(':'))?;
    Host::parse(&format!("{}:{}", &peer[..end_of_name], host.port))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wildcard_client_address_uses_peer_host() {
        let ensemble = Ensemble::parse(
            b"server.1=zk1:2888:3888:participant;0.0.0.0:2181\n\
              server.2=[fd00::2]:2888:3888:observer;[0:0:0:0:0:0:0:0]:2182\n\
              server.3=zk3:2888:3888|zk3b:2888:3888:participant;10.0.0.3:2183;10.0.0.3:2283\n\
              server.4=zk4:2888:3888:participant\n\
              server.5=zk5:2888:3888:participant;;0.0.0.0:2285\n\
              version=100000000",
        );
        let addresses: Vec<_> = ensemble.client_addresses.iter().map(Host::to_string).collect();
        assert_eq!(addresses, ["zk1:2181", "[fd00::2]:2182", "10.0.0.3:2183"]);
        assert!(ensemble.shares_member_with(&Ensemble::parse(b"server.9=zk4:2888:3888:observer")));
        assert!(!ensemble.shares_member_with(&Ensemble::parse(b"\xff")));
    }
}
