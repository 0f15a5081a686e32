//! A service with layered configuration, a lock per order, and gRPC calls that are balanced over discovered backends.
//!
//! The backends implement gRPC's standard health service, so that the example needs no generated code.

use std::time::Duration;

use futures::future::try_join_all;
use serde::Deserialize;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Endpoint, Server};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use tower::balance::p2c::Balance;
use tower::buffer::Buffer;
use tower::load::{CompleteOnResponse, PendingRequestsDiscover};
use tower::util::BoxCloneSyncService;
use zk_recipes::{BoxError, Framework, KeyedMutex, RetryOneTime, ServiceInstance, Watch};
use zk_recipes_testkit::Cluster;

/// How long a draining backend keeps serving, so that every client has seen its removal.
const GRACE_PERIOD: Duration = Duration::from_millis(500);

type Request = tonic::codegen::http::Request<tonic::body::Body>;
type Response = tonic::codegen::http::Response<tonic::body::Body>;

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {
    lock_timeout_millis: u64,
    call_timeout_millis: u64,
}

struct OrderService {
    config: Watch<Config>,
    locks: KeyedMutex,
    payments: HealthClient<BoxCloneSyncService<Request, Response, BoxError>>,
}

fn check_config(config: &Config) -> Result<(), &'static str> {
    (config.call_timeout_millis > 0).ok_or("`call_timeout_millis` must be positive")
}

fn connect_instance(instance: &ServiceInstance) -> Result<Channel, BoxError> {
    let authority = instance.get_authority().ok_or("the instance has no address or no port")?;
    Ok(Endpoint::from_shared(format!("http://{authority}"))?.connect_lazy())
}

impl OrderService {
    async fn start(zk: &Framework, host: &str) -> Result<Self, BoxError> {
        let layers = zk.multi_node_cache(["/config/defaults", &format!("/config/hosts/{host}")]).await?;
        let config = layers.merge_json::<Config>().validate(check_config).last_good()?;

        // During an outage of ZooKeeper, a request fails at once instead of waiting.
        let fail_fast = zk.with_retry_policy(RetryOneTime::new(Duration::from_millis(100)));
        let locks = fail_fast.keyed_mutex("/locks/orders")?;

        let channels = zk.discovery("/services")?.service("payments").await?.try_discover(connect_instance);
        let balancer = Balance::new(PendingRequestsDiscover::new(channels, CompleteOnResponse::default()));
        let payments = HealthClient::new(BoxCloneSyncService::new(Buffer::new(balancer, 1_024)));
        Ok(Self { config, locks, payments })
    }

    async fn handle_order(&self, order_id: String) -> Result<(), BoxError> {
        let config = self.config.get();
        let guard = self.locks.lock_timeout(&order_id, Duration::from_millis(config.lock_timeout_millis)).await?;
        let mut payments = self.payments.clone();
        let call = payments.check(HealthCheckRequest::default());
        guard.run(tokio::time::timeout(Duration::from_millis(config.call_timeout_millis), call)).await???;
        Ok(guard.release().await?)
    }

    async fn handle_orders(&self, count: usize) -> Result<(), BoxError> {
        try_join_all((0..count).map(|number| self.handle_order(format!("order/{}", number % 20)))).await?;
        println!("handled {count} requests with a call timeout of {} ms", self.config.get().call_timeout_millis);
        Ok(())
    }
}

/// Starts a backend, which drains once `shutdown` is cancelled.
async fn start_backend(zk: &Framework, shutdown: CancellationToken) -> Result<JoinHandle<()>, BoxError> {
    let incoming = TcpIncoming::bind("127.0.0.1:0".parse()?)?.with_nodelay(Some(true));
    let instance = ServiceInstance::new("payments", "127.0.0.1", incoming.local_addr()?.port());
    let registration = zk.discovery("/services")?.register(instance).await?;
    let drain = async move {
        shutdown.cancelled().await;
        drop(registration);
        tokio::time::sleep(GRACE_PERIOD).await;
    };
    let (_, health_service) = tonic_health::server::health_reporter();
    Ok(tokio::spawn(async {
        match Server::builder().serve_with_incoming_shutdown(health_service, incoming, drain).await {
            Ok(()) => println!("a backend has drained"),
            Err(error) => eprintln!("a backend has failed: {error}"),
        }
    }))
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let server = Cluster::single().await?;
    let zk = Framework::builder(server.connect_string()).namespace("shop").connect().await?;
    let defaults = r#"{"lock_timeout_millis": 30000, "call_timeout_millis": 20000}"#;
    zk.create("/config/defaults").data(defaults).with_parents().await?;

    let old_shutdown = CancellationToken::new();
    let old_backend = start_backend(&zk, old_shutdown.clone()).await?;
    let service = OrderService::start(&zk, "web-1").await?;
    service.handle_orders(100).await?;

    zk.create("/config/hosts/web-1").data(r#"{"call_timeout_millis": 10000}"#).with_parents().await?;
    service.config.sync().await?;

    // A rolling deploy, during which no call fails.
    let _new_backend = start_backend(&zk, CancellationToken::new()).await?;
    old_shutdown.cancel();
    while !old_backend.is_finished() {
        service.handle_orders(100).await?;
    }
    Ok(zk.close().await?)
}
