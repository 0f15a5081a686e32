//! The settings of a cluster, and the configuration file generated from them.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

/// The file names of the key store and the trust store in each member's directory.
pub(crate) const TLS_FILES: [&str; 2] = ["identity.pem", "trusted.pem"];

/// Settings for a [`Cluster`](crate::Cluster).
///
/// The defaults suit tests: one member, no fsync, a JVM that starts quickly, session timeouts from 200 ms to ten
/// minutes, TTL nodes, and a sweep of empty containers every 200 ms.
#[derive(Clone, Debug)]
#[must_use]
pub struct ClusterBuilder {
    pub(crate) member_count: usize,
    pub(crate) first_port: Option<u16>,
    pub(crate) partitionable: bool,
    pub(crate) snapshot: Option<PathBuf>,
    /// The servers' key and certificate, and the certificates that they trust.
    pub(crate) tls: Option<[PathBuf; 2]>,
    production: bool,
    reconfigurable: bool,
    settings: Vec<(String, String)>,
    jvm_options: Vec<String>,
}

impl Default for ClusterBuilder {
    fn default() -> Self {
        Self {
            member_count: 1,
            first_port: None,
            partitionable: false,
            snapshot: None,
            tls: None,
            production: false,
            reconfigurable: false,
            settings: Vec::new(),
            jvm_options: Vec::new(),
        }
    }
}

impl ClusterBuilder {
    /// Sets the number of servers.
    pub fn members(self, members: usize) -> Self {
        Self { member_count: members, ..self }
    }

    /// Serves clients on `port`, `port + 1` and so on, instead of on free ports.
    pub fn port(self, port: u16) -> Self {
        Self { first_port: Some(port), ..self }
    }

    /// Routes the traffic between members through relays, so that [`Cluster::isolate`](crate::Cluster::isolate) works.
    pub fn partitionable(self) -> Self {
        Self { partitionable: true, ..self }
    }

    /// Uses production settings, for benchmarks: fsync, the full JIT compiler, a sweep once a minute.
    pub fn production(self) -> Self {
        Self { production: true, ..self }
    }

    /// Uses the timing, limits and heap of ZooKeeper's sample configuration: a tick of two seconds, session timeouts
    /// from 4 to 40 seconds, 60 connections per address, and 1000 MB.
    pub fn stock(self) -> Self {
        let settings = [
            ("tickTime", 2000),
            ("initLimit", 10),
            ("syncLimit", 5),
            ("maxSessionTimeout", -1),
            ("maxClientCnxns", 60),
        ];
        self.jvm_option("-Xmx1000m").with_settings(settings)
    }

    /// Enables dynamic reconfiguration by any client, and lists the members' client addresses in `/zookeeper/config`.
    /// The ensemble checks no ACLs, and cannot also be [partitionable](Self::partitionable).
    pub fn reconfigurable(self) -> Self {
        Self { reconfigurable: true, ..self }.setting("reconfigEnabled", true).setting("skipACL", "yes")
    }

    /// Starts every member from a copy of the ZooKeeper snapshot `file`.
    pub fn snapshot(self, file: impl Into<PathBuf>) -> Self {
        Self { snapshot: Some(file.into()), ..self }
    }

    /// Opens a [TLS port](crate::Cluster::secure_connect_string) on each member, which requires a client certificate
    /// issued by `trusted`. `identity` contains the servers' key and their certificate, which must name `127.0.0.1`.
    /// Both files are in PEM format. [`port`](Self::port) then sets the TLS port.
    pub fn tls(self, identity: impl Into<PathBuf>, trusted: impl Into<PathBuf>) -> Self {
        let settings = [
            ("serverCnxnFactory", "org.apache.zookeeper.server.NettyServerCnxnFactory"),
            ("ssl.hostnameVerification", "false"),
            ("ssl.keyStore.type", "PEM"),
            ("ssl.keyStore.location", TLS_FILES[0]),
            ("ssl.trustStore.type", "PEM"),
            ("ssl.trustStore.location", TLS_FILES[1]),
        ];
        Self { tls: Some([identity.into(), trusted.into()]), ..self }.with_settings(settings)
    }

    /// Sets `key` to `value` in `zoo.cfg`, overriding the test kit's default.
    pub fn setting(mut self, key: &str, value: impl ToString) -> Self {
        self.settings.push((key.to_owned(), value.to_string()));
        self
    }

    /// Adds an argument for the JVM, such as `-Dname=value`.
    pub fn jvm_option(mut self, option: impl Into<String>) -> Self {
        self.jvm_options.push(option.into());
        self
    }

    fn with_settings(mut self, settings: impl IntoIterator<Item = (&'static str, impl ToString)>) -> Self {
        for (key, value) in settings {
            self = self.setting(key, value);
        }
        self
    }

    pub(crate) fn build_jvm_arguments(&self) -> Vec<String> {
        let mut arguments = vec!["-XX:-UsePerfData", "-Dzookeeper.extendedTypesEnabled=true"];
        if !self.production {
            arguments.extend(["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Dznode.container.checkIntervalMs=200"]);
        }
        arguments.extend(self.jvm_options.iter().map(String::as_str));
        arguments.into_iter().map(String::from).collect()
    }

    /// `peers` holds each member's replication and election address, as `member` reaches them.
    pub(crate) fn format_zoo_cfg(
        &self,
        member: usize,
        clients: &[SocketAddr],
        peers: &[(SocketAddr, SocketAddr)],
    ) -> String {
        let client = clients[member];
        let tick = Duration::from_millis(if self.production { 500 } else { 100 });
        let mut lines = vec![
            format!("tickTime={}\ninitLimit=50\nsyncLimit=20\nmaxSessionTimeout=600000", tick.as_millis()),
            format!("clientPortAddress={}\nclientPort={}", client.ip(), client.port()),
            "dataDir=data\nmaxClientCnxns=0\nadmin.enableServer=false\n4lw.commands.whitelist=*".to_owned(),
        ];
        if !self.production {
            lines.push("forceSync=no\npreAllocSize=1024".to_owned());
        }
        if peers.len() > 1 {
            for (id, ((quorum, election), client)) in (1..).zip(peers.iter().zip(clients)) {
                let client_suffix = if self.reconfigurable { format!(";{client}") } else { String::new() };
                lines.push(format!("server.{id}={quorum}:{}{client_suffix}", election.port()));
            }
        }
        lines.extend(self.settings.iter().map(|(key, value)| format!("{key}={value}")));
        lines.join("\n") + "\n"
    }
}
