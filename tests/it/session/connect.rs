//! Server selection and connection diagnostics.

use std::net::{Ipv4Addr, TcpListener};
use std::sync::{Arc, Mutex};

use futures::future::join_all;
use zk_recipes::client::EnsembleUpdate;
use zk_recipes::{BoxError, ConnectionState, Framework, GuardState, RetryOneTime, ServerProvider, async_trait};

use crate::support::*;

#[derive(Clone)]
struct MutableProvider(Arc<Mutex<Option<String>>>);

#[async_trait]
impl ServerProvider for MutableProvider {
    async fn connect_string(&self) -> Result<String, BoxError> {
        self.0.lock().unwrap().clone().ok_or("the provider is unavailable".into())
    }
}

#[tokio::test]
async fn server_provider_is_queried_for_each_new_session() {
    let context = TestContext::new().await;
    let old = context.cluster.proxy().unwrap();
    let new = context.cluster.proxy().unwrap();
    let provider = MutableProvider(Arc::new(Mutex::new(Some(old.connect_string()))));
    let zk = Framework::builder_with(provider.clone()).connect().await.unwrap();
    *provider.0.lock().unwrap() = Some(new.connect_string());
    old.expire_sessions().await.unwrap();
    zk.exists("/").await.unwrap();
    assert_eq!((take_requests(&old).len() <= 1, take_requests(&new).len()), (true, 1));

    *provider.0.lock().unwrap() = None;
    new.expire_sessions().await.unwrap();
    zk.exists("/").await.unwrap();
}

#[tokio::test]
async fn server_provider_is_queried_during_outage() {
    let context = TestContext::new().await;
    let old = context.cluster.proxy().unwrap();
    let new = context.cluster.proxy().unwrap();
    let provider = MutableProvider(Arc::new(Mutex::new(Some(old.connect_string()))));
    let zk = Framework::builder_with(provider.clone()).connect().await.unwrap();
    let guard = zk.mutex("/lock").unwrap().lock().await.unwrap();
    let session_id = zk.session_id();
    disconnect(&zk, &old).await;
    *provider.0.lock().unwrap() = Some(new.connect_string());
    eventually(async || guard.state() != GuardState::Doubtful).await;
    assert_eq!((guard.state(), zk.session_id()), (GuardState::Held, session_id));

    // A working address is retained even if the provider omits it.
    *provider.0.lock().unwrap() = Some(old.connect_string());
    disconnect(&zk, &new).await;
    new.heal();
    eventually(async || guard.state() != GuardState::Doubtful).await;
    assert_eq!(guard.state(), GuardState::Held);
}

#[tokio::test]
async fn unresponsive_server_is_skipped() {
    let context = TestContext::new().await;
    let stalled = context.cluster.proxy().unwrap();
    stalled.stall(Direction::Both);
    let builder = Framework::builder(format!("{},{}", stalled.connect_string(), context.cluster.connect_string()));
    let builder = builder.connection_timeout(millis(500)).retry_policy(RetryOneTime::new(millis(1)));
    // The order of servers is random.
    while stalled.connection_count() == 0 {
        builder.clone().connect().await.unwrap();
    }
}

#[tokio::test]
async fn unresponsive_servers_do_not_exhaust_lease() {
    let context = TestContext::new().await;
    let new_proxy = |count| Proxy::new(vec![context.cluster.address(0); count]).unwrap();
    let stalled = new_proxy(2);
    let healthy = new_proxy(3);
    stalled.stall(Direction::Both);
    let builder = Framework::builder(format!("{},{}", stalled.connect_string(), healthy.connect_string()));
    let guards = join_all((0..30).map(async |number| {
        let zk = builder.clone().session_timeout(millis(6_000)).connect().await.unwrap();
        (zk.mutex(format!("/lock-{number}")).unwrap().lock().await.unwrap(), zk)
    }))
    .await;
    healthy.cut();
    healthy.heal();
    for (guard, zk) in &guards {
        eventually(async || zk.state() == ConnectionState::Reconnected && guard.state() != GuardState::Doubtful).await;
        assert_eq!(guard.state(), GuardState::Held);
    }
}

#[tokio::test]
async fn reconfiguration_is_followed_unless_disabled() {
    let context =
        TestContext::with_cluster(Cluster::builder().members(3).reconfigurable().start().await.unwrap()).await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let (static_zk, static_proxy) = context.connect_via_proxy_with(|builder| builder.follow_ensemble(false)).await;
    let guard = zk.mutex("/lock").unwrap().lock().await.unwrap();
    let session_id = zk.session_id();
    disconnect(&static_zk, &static_proxy).await;

    let config = String::from_utf8(context.zk.get("/zookeeper/config").await.unwrap().data).unwrap();
    let listeners: Vec<_> = (0..3).map(|_| TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap()).collect();
    let replace_client_address = |(line, listener): (&str, TcpListener)| {
        format!("{};{}", line.split_once(';').unwrap().0, listener.local_addr().unwrap())
    };
    let members: Vec<_> =
        config.lines().filter(|line| line.starts_with("server.")).zip(listeners).map(replace_client_address).collect();
    let update = EnsembleUpdate::New { ensemble: members.iter().map(String::as_str) };
    let (new_config, _) =
        zk.with_client(async |client| client.update_ensemble(update, None).await).await.unwrap().unwrap();
    // The responses to a lock's requests arrive after the new server list.
    assert_eq!(zk.get("/zookeeper/config").await.unwrap().data, new_config);
    zk.mutex("/other").unwrap().lock().await.unwrap().release().await.unwrap();

    proxy.cut();
    wait_for_state(&zk, ConnectionState::Reconnected).await;
    eventually(async || guard.state() == GuardState::Held).await;
    assert_eq!((zk.session_id(), static_zk.state()), (session_id, ConnectionState::Suspended));
}

#[tokio::test]
async fn connect_error_names_cause_for_each_server() {
    let mut cluster = Cluster::builder().members(3).start().await.unwrap();
    let stalled = Proxy::new([cluster.address(0)]).unwrap();
    let closing = Proxy::new([cluster.address(0)]).unwrap();
    stalled.stall(Direction::Both);
    closing.cut();
    cluster.kill(1);
    cluster.kill(2);
    eventually(async || cluster.metric("zk_watch_count").await.is_err()).await;
    let servers = [
        (cluster.address(0), "it has no quorum"),
        (cluster.address(1), "Connection refused"),
        (stalled.address(0), "no response within 1s"),
        (closing.address(0), "it closed the connection"),
    ];
    let builder = Framework::builder(servers.map(|(address, _)| address.to_string()).join(","));
    let causes = get_connect_failure(builder.connection_timeout(millis(1_000))).await;
    for (address, cause) in servers {
        assert!(causes.contains(&format!("{address}: {cause}")), "{causes}");
    }
}

#[tokio::test]
async fn later_attempt_does_not_take_session_from_slow_attempt() {
    let context = TestContext::new().await;
    let one = context.cluster.proxy().unwrap();
    let other = context.cluster.proxy().unwrap();
    let zk =
        Framework::builder(format!("{},{}", one.connect_string(), other.connect_string())).connect().await.unwrap();
    let (old, new) = if one.connection_count() > 0 { (one, other) } else { (other, one) };
    let guard = zk.mutex("/lock").unwrap().lock().await.unwrap();
    let old_connection_count = old.connection_count();
    // The first write on `new` is slow, so `old` is attempted too, and that handshake is still in flight.
    let slow_write = new.trap(Fault::StallReply, is_heartbeat);
    old.cut();
    old.heal();
    old.stall(Direction::Requests);
    soon(slow_write.sprung()).await;
    wait_for_reconnect_attempt(&old, old_connection_count).await;
    let new_connection_count = new.connection_count();
    new.heal();
    eventually(async || zk.state() == ConnectionState::Reconnected && guard.state() == GuardState::Held).await;
    assert_eq!(new.connection_count(), new_connection_count + 1);
}
