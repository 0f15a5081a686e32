//! `status`: each server's response to the `srvr` command, which requires neither a session nor a quorum.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use futures::future::join_all;
use serde_json::json;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, crypto};

use crate::args::ConnectionArgs;
use crate::credentials::TlsConfig;
use crate::output::{Output, escape_line};

const QUERY_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_RESPONSE_BYTES: u64 = 1 << 16;

struct SrvrResponse {
    text: String,
    round_trip: Duration,
}

impl SrvrResponse {
    fn get_field(&self, name: &str) -> Option<&str> {
        self.text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    fn zxid(&self) -> Option<u64> {
        u64::from_str_radix(self.get_field("Zxid")?.strip_prefix("0x")?, 16).ok()
    }

    /// Returns the number of transactions by which this server is behind `leader`. The high 32 bits of a zxid are the
    /// epoch, so the lag is undefined across a leader change, unless the new epoch has no transactions yet.
    fn compute_lag(&self, leader: &Self) -> Option<u64> {
        let zxid = self.zxid()?;
        let leader_zxid = leader.zxid()?;
        if leader_zxid as u32 == 0 {
            return Some(0);
        }
        let is_same_epoch = zxid >> 32 == leader_zxid >> 32;
        is_same_epoch.then(|| leader_zxid.saturating_sub(zxid))
    }
}

pub async fn show_status(args: &ConnectionArgs, output: &mut Output) -> Result<()> {
    let connector = TlsConfig::from_args(args)?.map(build_tls_connector).transpose()?;
    let without_schemes = args.connect.replace("tcp+tls://", "").replace("tcp://", "");
    let without_chroot = without_schemes.split('/').next().unwrap_or_default();
    let servers: Vec<_> = without_chroot.split(',').map(str::trim).filter(|server| !server.is_empty()).collect();
    let query_with_timeout = async |server: &&str| {
        let is_plaintext = args.connect.contains(&format!("tcp://{server}"));
        let connector = if is_plaintext { None } else { connector.as_ref() };
        match tokio::time::timeout(QUERY_TIMEOUT, query_server(server, connector)).await {
            Ok(result) => result,
            Err(_) => bail!("no response within {QUERY_TIMEOUT:?}: the server may be hung, or expect TLS"),
        }
    };
    let results = join_all(servers.iter().map(query_with_timeout)).await;
    let leaders = results.iter().flatten().filter(|response| response.get_field("Mode") == Some("leader"));
    let leader = leaders.max_by_key(|response| response.zxid());

    let mut rows = Vec::new();
    for (server, result) in servers.iter().zip(&results) {
        let error_message = result.as_ref().err().map(|error| format!("{error:#}"));
        let response = result.as_ref().ok();
        let get_field = |name| response.and_then(|response| response.get_field(name));
        let get_number = |name| get_field(name).and_then(|text| text.parse::<u64>().ok());
        let lag = response.zip(leader).and_then(|(response, leader)| response.compute_lag(leader));
        let round_trip = response.map(|response| response.round_trip);
        let latency = get_field("Latency min/avg/max");
        let version = get_field("Zookeeper version").and_then(|text| text.split(['-', ',']).next());
        if output.is_json {
            output.write_json(&json!({
                "server": server,
                "role": get_field("Mode"),
                "round_trip_ms": round_trip.map(|time| time.as_secs_f64() * 1e3),
                "latency_ms": latency,
                "lag": lag,
                "zxid": get_field("Zxid"),
                "connections": get_number("Connections"),
                "outstanding": get_number("Outstanding"),
                "nodes": get_number("Node count"),
                "version": version,
                "problem": error_message,
            }))?;
        }
        let round_trip_text = round_trip.map(|time| format!("{time:.1?}"));
        let lag_text = lag.map(|lag| lag.to_string());
        let cells = [
            Some(*server),
            get_field("Mode"),
            round_trip_text.as_deref(),
            latency,
            lag_text.as_deref(),
            get_field("Connections"),
            get_field("Node count"),
            version.or(error_message.as_deref()),
        ];
        rows.push(cells.map(|cell| escape_line(cell.unwrap_or("-"))));
    }
    if !output.is_json {
        output.write_table(["SERVER", "ROLE", "PING", "LATENCY", "LAG", "CLIENTS", "NODES", "VERSION"], rows)?;
    }
    let failure_count = results.iter().filter(|result| result.is_err()).count();
    let server_count = servers.len();
    ensure!(
        failure_count == 0 && server_count > 0,
        "{failure_count} of {server_count} servers failed the status check"
    );
    Ok(())
}

async fn query_server(server: &str, connector: Option<&TlsConnector>) -> Result<SrvrResponse> {
    let (host, port) = match server.rsplit_once(':') {
        Some(host_and_port) if !server.ends_with(']') => host_and_port,
        _ => (server, "2181"),
    };
    let host = host.trim_matches(['[', ']']);
    let port = port.parse().with_context(|| format!("invalid port {port:?}"))?;
    let stream = TcpStream::connect((host, port)).await?;
    let response = match connector {
        Some(connector) => {
            let server_name = ServerName::try_from(host.to_owned())?;
            let stream = connector.connect(server_name, stream).await.context("TLS failed")?;
            send_srvr(stream).await?
        }
        None => send_srvr(stream).await?,
    };
    match response.get_field("Mode") {
        Some("read-only") => bail!("it has no quorum, and is read-only, since readonlymode.enabled is set"),
        Some(_) => Ok(response),
        None if response.text.contains("not currently serving") => bail!("it has no quorum"),
        None if response.text.contains("whitelist") => bail!("srvr is not in the server's 4lw.commands.whitelist"),
        None => bail!("connection closed: the server may expect TLS or a client certificate, or not be ZooKeeper"),
    }
}

async fn send_srvr(mut stream: impl AsyncRead + AsyncWrite + Unpin) -> Result<SrvrResponse> {
    let start = Instant::now();
    stream.write_all(b"srvr").await?;
    stream.flush().await?;
    let mut bytes = Vec::new();
    // Servers close the connection without `close_notify`, which rustls reports as an error.
    let _ = stream.take(MAX_RESPONSE_BYTES).read_to_end(&mut bytes).await;
    Ok(SrvrResponse { text: String::from_utf8_lossy(&bytes).into(), round_trip: start.elapsed() })
}

fn build_tls_connector(TlsConfig { ca, identity }: TlsConfig) -> Result<TlsConnector> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(ca.as_bytes()).flatten());
    let builder = ClientConfig::builder_with_provider(Arc::new(crypto::aws_lc_rs::default_provider()));
    let builder = builder.with_safe_default_protocol_versions()?.with_root_certificates(roots);
    let config = match identity {
        Some((certificate, key)) => {
            let chain = CertificateDer::pem_slice_iter(certificate.as_bytes()).collect::<Result<_, _>>()?;
            let key = PrivateKeyDer::from_pem_slice(key.as_bytes())?;
            builder.with_client_auth_cert(chain, key)?
        }
        None => builder.with_no_client_auth(),
    };
    Ok(Arc::new(config).into())
}
