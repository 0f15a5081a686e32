//! The test kit itself.

use std::net::TcpStream;
use std::process::Command;
use std::time::Instant;

use crate::peers::Peer;
use crate::support::*;

#[tokio::test]
async fn ensemble_retains_data_across_stops_kills_and_restarts() {
    let mut context = TestContext::with_cluster(Cluster::ensemble().await.unwrap()).await;
    context.zk.create("/kept").data("1").await.unwrap();
    let leader = context.cluster.leader().await.unwrap();
    context.cluster.kill(leader);
    eventually(async || context.cluster.leader().await.is_some()).await;
    context.cluster.stop((leader + 1) % 3).await.unwrap();
    eventually(async || context.cluster.leader().await.is_none()).await;
    context.cluster.restart(leader).await.unwrap();
    assert_eq!(context.zk.get("/kept").await.unwrap().data, b"1");
}

#[tokio::test]
async fn expire_sessions_always_deletes_ephemeral_nodes() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    for round in 0..20 {
        zk.create(format!("/ephemeral-{round}")).ephemeral().await.unwrap();
        assert_eq!(context.cluster.ephemeral_count().await.unwrap(), 1);
        proxy.expire_sessions().await.unwrap();
        assert_eq!(context.cluster.ephemeral_count().await.unwrap(), 0);
        zk.exists("/").await.unwrap();
    }
}

#[tokio::test]
async fn proxy_delays_and_records_requests() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    proxy.delay(millis(50));
    let started = Instant::now();
    zk.exists("/a").await.unwrap();
    assert!(started.elapsed() >= millis(100));
    assert_matches!(&take_requests(&proxy)[..], [Request { op: Op::Exists, path, .. }] if path == "/a");
}

/// Returns a command that runs `test` of this binary in a child process, with `variable` set to `value`.
pub fn build_test_command(test: &str, variable: &str, value: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", test, "--nocapture"]).env(variable, value);
    command
}

/// Reads lines from `peer` until one contains `marker`, and returns the text after `marker`.
pub async fn read_after_marker(peer: &mut Peer, marker: &str) -> String {
    loop {
        if let Some((_, rest)) = soon(peer.read_response()).await.split_once(marker) {
            return rest.to_owned();
        }
    }
}

#[tokio::test]
async fn server_and_data_are_removed_when_test_process_is_killed() {
    if std::env::var_os("IS_CHILD_PROCESS").is_some() {
        let cluster = Cluster::single().await.unwrap();
        println!("serving {}", cluster.connect_string());
        std::future::pending::<()>().await;
    }
    let temp_directory = tempfile::tempdir().unwrap();
    let mut command =
        build_test_command("testkit::server_and_data_are_removed_when_test_process_is_killed", "IS_CHILD_PROCESS", "1");
    let mut child_test = Peer::spawn(command.env("TMPDIR", temp_directory.path()));
    let address = read_after_marker(&mut child_test, "serving ").await;
    assert!(TcpStream::connect(&address).is_ok());
    child_test.process.child().kill().unwrap();
    eventually(async || TcpStream::connect(&address).is_err()).await;
    eventually(async || temp_directory.path().read_dir().unwrap().next().is_none()).await;
}

#[test]
fn missing_server_installation_fails_with_explanation() {
    let output =
        build_test_command("testkit::proxy_delays_and_records_requests", "ZOOKEEPER_HOME", "/no/such/directory")
            .output()
            .unwrap();
    assert!(!output.status.success());
    assert!(String::from_utf8_lossy(&output.stderr).contains("no ZooKeeper jar is there"));
}
