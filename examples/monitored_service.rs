//! A service that logs, and serves `/metrics` for Prometheus and `/health` for a readiness probe.
//!
//! With `SERVERS ADDRESS` as arguments it runs indefinitely. With none, it starts a ZooKeeper server, disconnects from
//! it until the session is lost, and prints what an operator would see.

use std::time::Duration;

use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use zk_recipes::{BoxError, Error, Framework};
use zk_recipes_testkit::{Cluster, eventually};

async fn run_service(servers: String, listener: TcpListener) -> Result<(), BoxError> {
    // Install the recorder before connecting, or the first metrics are discarded.
    let metrics = PrometheusBuilder::new().install_recorder()?;
    let zk = Framework::builder(servers).session_timeout(Duration::from_secs(2)).connect().await?;
    tokio::spawn(run_election(zk.clone()));
    let mut maintenance_interval = tokio::time::interval(Duration::from_secs(5));
    loop {
        tokio::select! {
            accepted = listener.accept() => {
                let (stream, _) = accepted?;
                tokio::spawn(handle_request(stream, zk.clone(), metrics.clone()));
            }
            _ = maintenance_interval.tick() => metrics.run_upkeep(),
        }
    }
}

async fn run_election(zk: Framework) -> Result<(), Error> {
    loop {
        match zk.election("/leader")?.campaign(zk_recipes::host_and_pid()).await {
            Ok(leadership) => leadership.lost().await,
            Err(Error::ConnectionLoss { .. }) => {}
            Err(error) => return Err(error),
        }
    }
}

/// A minimal HTTP handler. A real service would use a web framework.
async fn handle_request(mut stream: TcpStream, zk: Framework, metrics: PrometheusHandle) -> std::io::Result<()> {
    let mut lines = BufReader::new((&mut stream).take(8_192)).lines();
    let request = lines.next_line().await?.unwrap_or_default();
    while lines.next_line().await?.is_some_and(|header| !header.is_empty()) {}
    let (status, body) = match request.split(' ').nth(1) {
        Some("/metrics") => ("200 OK", metrics.render()),
        Some("/health") if zk.state().is_connected() => ("200 OK", format!("{}\n", zk.state())),
        Some("/health") => ("503 Service Unavailable", format!("{}\n", zk.state())),
        _ => ("404 Not Found", String::new()),
    };
    let response = format!("HTTP/1.0 {status}\r\nContent-Type: text/plain; version=0.0.4\r\n\r\n{body}");
    stream.write_all(response.as_bytes()).await
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    tracing_subscriber::fmt().with_writer(std::io::stdout).init();
    if let [_, servers, address] = &std::env::args().collect::<Vec<_>>()[..] {
        return run_service(servers.clone(), TcpListener::bind(address).await?).await;
    }
    let cluster = Cluster::single().await?;
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let proxy = cluster.proxy()?;
    let address = listener.local_addr()?;
    tokio::spawn(run_service(proxy.connect_string(), listener));
    let http_get = async |path: &str| {
        let mut stream = TcpStream::connect(address).await?;
        stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await?;
        let mut response = String::new();
        stream.read_to_string(&mut response).await.map(|_| response)
    };
    let wait_for_text = async |path, text| {
        eventually(async || http_get(path).await.is_ok_and(|response| response.contains(text))).await
    };
    let leader_metric = "zk_locks_held{recipe=\"election\",mode=\"write\"} 1";
    wait_for_text("/metrics", leader_metric).await;
    proxy.cut();
    wait_for_text("/health", "lost").await;
    proxy.heal();
    wait_for_text("/metrics", leader_metric).await;
    for line in http_get("/metrics").await?.lines() {
        if line.starts_with("zk_") && !line.contains("quantile") {
            println!("{line}");
        }
    }
    Ok(())
}
