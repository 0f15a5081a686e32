//! Discovery as tower's `Discover`, with real gRPC calls.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures::future::join_all;
use futures::{FutureExt, StreamExt};
use tokio::runtime::Runtime;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Endpoint, Server, channel};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use tower::discover::Change;
use zk_recipes::{BoxError, FrameworkBuilder, Registration, Service, ServiceChanges, ServiceInstance};

use crate::support::*;

/// A registered gRPC server. It has its own runtime, so that it can be killed as a process is.
struct Backend {
    runtime: Option<Runtime>,
    registration: Registration,
    call_count: Arc<AtomicUsize>,
    shutdown: Option<oneshot::Sender<()>>,
    server: JoinHandle<()>,
}

impl Backend {
    async fn start(builder: FrameworkBuilder) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let call_count = Arc::<AtomicUsize>::default();
        let counter = call_count.clone();
        let count_call = move |request| {
            counter.fetch_add(1, Ordering::SeqCst);
            Ok(request)
        };
        let (shutdown, shutdown_signal) = oneshot::channel();
        let start = runtime.spawn(async move {
            let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap().with_nodelay(Some(true));
            let instance = ServiceInstance::new("grpc", "127.0.0.1", incoming.local_addr().unwrap().port());
            let service = InterceptedService::new(tonic_health::server::health_reporter().1, count_call);
            let serve = Server::builder().serve_with_incoming_shutdown(service, incoming, shutdown_signal.map(drop));
            let server = tokio::spawn(serve.map(Result::unwrap));
            let zk = builder.session_timeout(SHORT_SESSION_TIMEOUT).connect().await.unwrap();
            (zk.discovery("/services").unwrap().register(instance).await.unwrap(), server)
        });
        let (registration, server) = start.await.unwrap();
        Self { runtime: Some(runtime), registration, call_count, shutdown: Some(shutdown), server }
    }

    fn get_call_count(&self) -> usize {
        self.call_count.load(Ordering::SeqCst)
    }
}

impl Drop for Backend {
    fn drop(&mut self) {
        self.runtime.take().unwrap().shutdown_background();
    }
}

fn build_endpoint(instance: &ServiceInstance) -> Result<Endpoint, BoxError> {
    Ok(Endpoint::from_shared(format!("http://{}", instance.get_authority().ok_or("no address")?))?)
}

/// Returns a client on tonic's own balancer.
fn connect_balanced(service: &Service) -> HealthClient<Channel> {
    let (channel, sender) = Channel::balance_channel(16);
    let mut changes = service.try_discover(build_endpoint);
    tokio::spawn(async move {
        while let Some(Ok(change)) = changes.next().await {
            let change = match change {
                Change::Insert(id, endpoint) => channel::Change::Insert(id, endpoint),
                Change::Remove(id) => channel::Change::Remove(id),
            };
            sender.send(change).await.unwrap();
        }
    });
    HealthClient::new(channel)
}

/// Makes concurrent calls, and returns the number that failed.
async fn count_failed_calls(client: &HealthClient<Channel>) -> usize {
    let calls = (0..16).map(async |_| client.clone().check(HealthCheckRequest::default()).await);
    soon(join_all(calls)).await.iter().filter(|result| result.is_err()).count()
}

/// Makes calls until `work` completes, and asserts that none fails.
async fn call_during<T>(client: &HealthClient<Channel>, work: impl Future<Output = T>) -> T {
    let is_done = std::cell::Cell::new(false);
    let call = async {
        while !is_done.get() {
            assert_eq!(count_failed_calls(client).await, 0);
        }
    };
    tokio::join!(work.inspect(|_| is_done.set(true)), call).0
}

/// Waits until `backend` has served `count` more calls.
async fn wait_for_calls(backend: &Backend, count: usize) {
    let initial_count = backend.get_call_count();
    eventually(async || backend.get_call_count() >= initial_count + count).await;
}

#[tokio::test]
async fn tonic_calls_follow_instances_that_join_drain_and_die() {
    let context = TestContext::new().await;
    let service = context.zk.discovery("/services").unwrap().service("grpc").await.unwrap();
    let client = connect_balanced(&service);
    let survivor = Backend::start(context.builder()).await;

    let replace_backend = async {
        let mut draining = Backend::start(context.builder()).await;
        wait_for_calls(&draining, 20).await;
        draining.registration.set_enabled(false).await.unwrap();
        // In place of a grace period: the client has seen the change, and completed the calls that it had assigned.
        service.watch().sync().await.unwrap();
        wait_for_calls(&survivor, 50).await;
        draining.shutdown.take().unwrap().send(()).unwrap();
        soon(&mut draining.server).await.unwrap();
        wait_for_calls(&survivor, 50).await;

        let joined = Backend::start(context.builder()).await;
        wait_for_calls(&joined, 20).await;
        joined
    };
    let killed = call_during(&client, replace_backend).await;

    drop(killed);
    soon(service.watch().wait_for(|instances| instances.len() == 1)).await.unwrap();
    context.zk.sync("/").await.unwrap();
    call_during(&client, wait_for_calls(&survivor, 100)).await;
}

async fn take_changes(changes: &mut ServiceChanges<u16>, count: usize) -> Vec<String> {
    let format_change = |change| match change {
        Ok(Change::Insert(id, port)) => format!("+{id}:{port}"),
        Ok(Change::Remove(id)) => format!("-{id}"),
    };
    soon(changes.take(count).map(format_change).collect()).await
}

#[tokio::test]
async fn changes_follow_updates_marks_and_failures_of_make_service() {
    let context = TestContext::new().await;
    let discovery = context.zk.discovery("/services").unwrap();
    let build_instance = |id, port| ServiceInstance::new("web", "host", port).with_id(id);
    let mut a = discovery.register(build_instance("a", 1)).await.unwrap();
    let service = discovery.service("web").await.unwrap();
    let changes = &mut service.try_discover(|instance| instance.port.filter(|port| *port != 9).ok_or("invalid port"));
    assert_eq!(take_changes(changes, 1).await, ["+a:1"]);
    let mut b = discovery.register(build_instance("b", 2)).await.unwrap();
    assert_eq!(take_changes(changes, 1).await, ["+b:2"]);
    for (port, expected) in [(3, "+a:3"), (9, "-a"), (4, "+a:4")] {
        a.update(build_instance("a", port)).await.unwrap();
        assert_eq!(take_changes(changes, 1).await, [expected]);
    }

    service.mark_down(a.instance(), Duration::MAX);
    assert_eq!(take_changes(changes, 1).await, ["-a"]);
    service.mark_down(b.instance(), Duration::MAX);
    assert_eq!(take_changes(changes, 1).await, ["+a:4"]);
    service.mark_down(b.instance(), Duration::ZERO);
    assert_eq!(take_changes(changes, 1).await, ["-a"]);
    service.mark_down(a.instance(), millis(20));
    assert_eq!(take_changes(changes, 1).await, ["+a:4"]);
    b.update(build_instance("b", 9)).await.unwrap();
    assert_eq!(take_changes(changes, 1).await, ["-b"]);
    service.mark_down(a.instance(), Duration::MAX);
    assert!(changes.next().now_or_never().is_none(), "the only usable instance must remain");
    b.close().await.unwrap();
    context.zk.close().await.unwrap();
    // Closing deletes the node of `a`, which the cache may still observe.
    assert!(take_changes(changes, 2).await.iter().all(|change| change == "-a"));
}
