//! A standalone server or an ensemble.

use std::net::SocketAddr;
use std::path::Path;
use std::{fs, io};

use crate::backup::Backup;
use crate::config::{ClusterBuilder, TLS_FILES};
use crate::member::Member;
use crate::port::Port;
use crate::process::CleanupGuard;
use crate::proxy::{Direction, Protocol, Proxy};

/// Real ZooKeeper servers on loopback ports, with their data in a temporary directory.
///
/// Members are indexed from 0, and methods panic if `member` is out of range. The servers are killed and the directory
/// is deleted when the cluster is dropped, and also when this process is killed.
#[derive(Debug)]
#[doc(alias = "TestingServer", alias = "TestingCluster")]
pub struct Cluster {
    members: Vec<Member>,
    relays: Vec<Relay>,
    secure_ports: Vec<Port>,
    _ports: Vec<Port>,
    _directory: CleanupGuard,
}

/// Proxies the connections from member `from` to member `to`.
#[derive(Debug)]
struct Relay {
    from: usize,
    to: usize,
    proxy: Proxy,
}

impl ClusterBuilder {
    /// Starts the servers and waits until all of them serve clients.
    ///
    /// # Errors
    /// If Java or ZooKeeper is missing, a requested port is in use, or a server fails to start.
    pub async fn start(self) -> io::Result<Cluster> {
        if self.member_count == 0 {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "`members` must be at least 1, got 0"));
        }
        let root = tempfile::Builder::new().prefix("zookeeper-").tempdir()?.keep();
        let directory_cleanup = CleanupGuard::remove_directory(&root)?;
        let primary_ports = (0..self.member_count).map(|index| self.reserve_client_port(index));
        let primary_ports = primary_ports.collect::<io::Result<Vec<_>>>()?;
        let (client_ports, secure_ports) = match self.tls {
            Some(_) => (reserve_free_ports(self.member_count)?, primary_ports),
            None => (primary_ports, Vec::new()),
        };
        let peer_ports = reserve_free_ports(2 * self.member_count)?;
        let client_addresses: Vec<_> = client_ports.iter().map(|port| port.address).collect();
        let mut members = Vec::new();
        let mut relays = Vec::new();
        for (index, &address) in client_addresses.iter().enumerate() {
            let mut peers: Vec<_> = peer_ports.chunks(2).map(|pair| (pair[0].address, pair[1].address)).collect();
            if self.partitionable {
                relays.extend(start_relays(index, &mut peers)?);
            }
            let mut config = self.format_zoo_cfg(index, &client_addresses, &peers);
            if let Some(Port { address, .. }) = secure_ports.get(index) {
                config += &format!("secureClientPortAddress={}\nsecureClientPort={}\n", address.ip(), address.port());
            }
            let directory = root.join(index.to_string());
            self.write_member_files(&directory, index, &config)?;
            members.push(Member { address, directory, jvm_arguments: self.build_jvm_arguments(), process: None });
        }
        let ports = client_ports.into_iter().chain(peer_ports).collect();
        let mut cluster = Cluster { members, relays, secure_ports, _ports: ports, _directory: directory_cleanup };
        cluster.spawn_members()?;
        cluster.wait_until_serving().await?;
        Ok(cluster)
    }

    fn reserve_client_port(&self, index: usize) -> io::Result<Port> {
        match self.first_port {
            Some(first) => Port::reserve(u16::try_from(usize::from(first) + index).map_err(io::Error::other)?),
            None => Port::reserve_free(),
        }
    }

    fn write_member_files(&self, directory: &Path, index: usize, config: &str) -> io::Result<()> {
        fs::create_dir_all(directory.join("data/version-2"))?;
        fs::write(directory.join("data/myid"), (index + 1).to_string())?;
        fs::write(directory.join("zoo.cfg"), config)?;
        for (file, name) in self.tls.iter().flatten().zip(TLS_FILES) {
            fs::copy(file, directory.join(name))
                .map_err(|error| io::Error::new(error.kind(), format!("cannot read {}: {error}", file.display())))?;
        }
        if let Some(snapshot) = &self.snapshot {
            fs::copy(snapshot, directory.join("data/version-2/snapshot.0"))?;
        }
        Ok(())
    }
}

fn reserve_free_ports(count: usize) -> io::Result<Vec<Port>> {
    (0..count).map(|_| Port::reserve_free()).collect()
}

/// Starts the relays from member `from` to every other member, and writes the relays' addresses to `peers`.
fn start_relays(from: usize, peers: &mut [(SocketAddr, SocketAddr)]) -> io::Result<Vec<Relay>> {
    let mut relays = Vec::new();
    for (to, (quorum, election)) in peers.iter_mut().enumerate() {
        if to == from {
            continue;
        }
        for (address, protocol) in [(quorum, Protocol::Replication), (election, Protocol::Election)] {
            let proxy = Proxy::start([*address], protocol)?;
            *address = proxy.address(0);
            relays.push(Relay { from, to, proxy });
        }
    }
    Ok(relays)
}

impl Cluster {
    /// Returns a builder, for a cluster other than [`single`](Self::single) and [`ensemble`](Self::ensemble).
    pub fn builder() -> ClusterBuilder {
        ClusterBuilder::default()
    }

    /// Starts one standalone server.
    pub async fn single() -> io::Result<Self> {
        Self::builder().start().await
    }

    /// Starts three servers that can be partitioned from each other.
    pub async fn ensemble() -> io::Result<Self> {
        Self::builder().members(3).partitionable().start().await
    }

    /// Returns the client addresses of all members, separated by commas.
    pub fn connect_string(&self) -> String {
        self.members.iter().map(|member| member.address.to_string()).collect::<Vec<_>>().join(",")
    }

    /// Returns the connect string of the [TLS](ClusterBuilder::tls) ports, or an empty string if TLS is disabled.
    pub fn secure_connect_string(&self) -> String {
        self.secure_ports.iter().map(|port| port.address.to_string()).collect::<Vec<_>>().join(",")
    }

    /// Returns the client address of `member`.
    pub fn address(&self, member: usize) -> SocketAddr {
        self.members[member].address
    }

    /// Starts a proxy in front of all members. Use one proxy per client to inject faults independently.
    pub fn proxy(&self) -> io::Result<Proxy> {
        Proxy::new(self.members.iter().map(|member| member.address))
    }

    /// Sends `SIGTERM` to `member` and waits until it exits.
    pub async fn stop(&mut self, member: usize) -> io::Result<()> {
        self.members[member].stop().await
    }

    /// Kills `member` with `SIGKILL`.
    pub fn kill(&mut self, member: usize) {
        self.members[member].process = None;
    }

    /// Restarts `member` with the same ports and data, killing it first if it is running.
    ///
    /// If a majority is then running, waits until the member serves clients.
    pub async fn restart(&mut self, member: usize) -> io::Result<()> {
        self.members[member].spawn()?;
        if self.running_members().count() * 2 > self.members.len() {
            self.members[member].wait_until_serving().await?;
        }
        Ok(())
    }

    /// Copies the data of all members without stopping them.
    pub fn back_up(&self) -> io::Result<Backup> {
        Backup::from_directories(self.members.iter().map(Member::data_directory))
    }

    /// Kills all members, and restarts them with the data in `backup`. Waits until they serve clients.
    pub async fn restore(&mut self, backup: &Backup) -> io::Result<()> {
        for member in &mut self.members {
            member.process = None;
        }
        backup.restore_files()?;
        self.spawn_members()?;
        self.wait_until_serving().await
    }

    /// Waits until every running member serves clients.
    pub async fn wait_until_serving(&mut self) -> io::Result<()> {
        for member in &mut self.members {
            member.wait_until_serving().await?;
        }
        Ok(())
    }

    /// Returns the index of the first member that reports itself as the leader. An isolated leader keeps doing so for
    /// up to two seconds.
    pub async fn leader(&self) -> Option<usize> {
        for (index, member) in self.members.iter().enumerate() {
            if member.query_mode().await.is_some_and(|mode| mode != "follower") {
                return Some(index);
            }
        }
        None
    }

    /// Stalls all traffic between `member` and the others, without closing connections.
    /// Its clients still reach it.
    ///
    /// # Panics
    /// If the cluster is not [partitionable](ClusterBuilder::partitionable).
    pub fn isolate(&self, member: usize) {
        assert!(!self.relays.is_empty(), "cannot isolate member {member}: the cluster is not a partitionable ensemble");
        for relay in self.relays.iter().filter(|relay| relay.from == member || relay.to == member) {
            relay.proxy.stall(Direction::Both);
        }
    }

    /// Reverts [`isolate`](Self::isolate) for all members.
    pub fn heal(&self) {
        for relay in &self.relays {
            relay.proxy.heal();
        }
    }

    /// Returns the total number of watches on all running members.
    pub async fn watch_count(&self) -> io::Result<u64> {
        Ok(self.metric("zk_watch_count").await?.into_iter().sum())
    }

    /// Returns the number of ephemeral nodes: the maximum over all running members.
    pub async fn ephemeral_count(&self) -> io::Result<u64> {
        Ok(self.metric("zk_ephemerals_count").await?.into_iter().max().unwrap_or(0))
    }

    /// Returns the integer metric `name` of the `mntr` command, from each running member.
    pub async fn metric(&self, name: &str) -> io::Result<Vec<u64>> {
        let mut values = Vec::new();
        for member in self.running_members() {
            let report = member.send_command("mntr").await?;
            let value =
                report.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('\t')?.parse::<u64>().ok());
            let Some(value) = value else {
                return Err(io::Error::other(format!("`mntr` on {} has no integer metric {name}", member.address)));
            };
            values.push(value);
        }
        Ok(values)
    }

    fn spawn_members(&mut self) -> io::Result<()> {
        for member in &mut self.members {
            member.spawn()?;
        }
        Ok(())
    }

    fn running_members(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| member.process.is_some())
    }
}
