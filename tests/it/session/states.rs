//! Connection states, renewal and closing.

use futures::StreamExt;
use zk_recipes::ConnectionState::{Closed, Connected, Lost, Reconnected, Suspended};
use zk_recipes::{Error, Fairness, Framework, GuardState, Mode, RetryForever};

use crate::support::*;

#[tokio::test]
async fn handle_recovers_with_credentials_after_each_expiry() {
    let context = TestContext::new().await;
    let configure = |builder: zk_recipes::FrameworkBuilder| builder.digest_auth("app", "secret").namespace("app");
    let (zk, proxy) = context.connect_via_proxy_with(|builder| configure(builder).session_timeout(millis(1_500))).await;
    let old_clone = zk.clone();
    let mut states = zk.states();
    let _blocked_listener = zk.listen(|_| std::future::pending());
    let (sender, mut receiver) = tokio::sync::mpsc::unbounded_channel();
    let _listener = zk.listen(move |state| {
        sender.send(state).unwrap();
        async {}
    });
    let mut expect_state = async |state| {
        assert_eq!((soon(states.next()).await, soon(receiver.recv()).await), (Some(state), Some(state)));
    };
    expect_state(Connected).await;
    zk.create("/private").data("1").await.unwrap();
    for _ in 0..3 {
        proxy.cut();
        expect_state(Suspended).await;
        expect_state(Lost).await;
        proxy.heal();
        expect_state(Reconnected).await;
        assert_eq!(old_clone.get("/private").await.unwrap().data, b"1");
    }
    zk.close().await.unwrap();
    expect_state(Closed).await;
    assert_eq!(states.next().await, None);
    assert_eq!(zk.states().collect::<Vec<_>>().await, [Closed]);
}

#[tokio::test]
async fn resume_that_returns_another_session_loses_old_session() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_with_short_session().await;
    let holder = zk.rw_lock("/lock", Fairness::default()).unwrap().write().await.unwrap();
    let waiter =
        context.enqueue("/lock", &context.zk.rw_lock("/lock", Fairness::default()).unwrap(), Mode::Write).await;
    let states = zk.states();
    let old_session_id = zk.session_id();
    proxy.resume_no_sessions();
    disconnect(&zk, &proxy).await;
    proxy.heal();
    assert_eq!(soon(states.take(4).collect::<Vec<_>>()).await, [Connected, Suspended, Lost, Reconnected]);
    assert_eq!(holder.state(), GuardState::Lost);
    assert!(zk.session_id().is_some() && zk.session_id() != old_session_id);
    drop(waiter.wait_for_grant().await);
}

#[tokio::test]
async fn negotiated_session_timeout_overrides_requested_timeout() {
    let context = TestContext::with_cluster(Cluster::builder().stock().start().await.unwrap()).await;
    for (requested, negotiated) in [(300, 4_000), (600_000, 40_000)] {
        let zk = context.builder().session_timeout(millis(requested)).connect().await.unwrap();
        assert_eq!(zk.session_timeout(), millis(negotiated));
    }
    let (zk, proxy) = context.connect_via_proxy_with(|builder| builder.session_timeout(millis(300))).await;
    let guard = zk.mutex("/lock").unwrap().lock().await.unwrap();
    let connection_count = proxy.connection_count();
    proxy.delay(millis(100));
    wait_for_heartbeats(&proxy, 4).await;
    assert_eq!((guard.state(), proxy.connection_count()), (GuardState::Held, connection_count));
}

#[tokio::test]
async fn invalid_settings_are_rejected_without_retries() {
    let builder = || Framework::builder("127.0.0.1:1").retry_policy(RetryForever::new(millis(10)));
    for invalid in [
        Framework::builder("127.0.0.1:port"),
        builder().session_timeout(millis(0)),
        builder().session_timeout(std::time::Duration::MAX),
        builder().namespace("a//b"),
        builder().digest_auth("a:b", "c"),
        builder().default_acl([]),
    ] {
        assert_matches!(soon(invalid.connect()).await, Err(Error::InvalidArgument(_) | Error::InvalidPath(_)));
    }
}

#[tokio::test]
async fn states_and_retries_are_traced_and_secrets_are_not() {
    // Runs in a child process, because `tracing` caches for all threads whether a subscriber is interested.
    if std::env::var_os("TRACED").is_some() {
        tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE).init();
        let context = TestContext::new().await;
        let (zk, proxy) = context.connect_via_proxy_with(|builder| builder.digest_auth("app", "hunter2")).await;
        let guard = zk.mutex("/lock").unwrap().lock().await.unwrap();
        let _trap = proxy.trap(Fault::DropReply, match_op(Op::Exists));
        zk.exists("/").await.unwrap();
        return println!("{zk:?} {guard:?} {:?}", context.builder().digest_auth("app", "hunter2"));
    }
    let test = "session::states::states_and_retries_are_traced_and_secrets_are_not";
    let text =
        String::from_utf8(crate::testkit::build_test_command(test, "TRACED", "1").output().unwrap().stdout).unwrap();
    for expected in ["connection lost", "reconnected", "retrying", "zookeeper_client", "Guard"] {
        assert!(text.contains(expected), "{expected} is not in {text}");
    }
    for secret in ["hunter2", "104, 117, 110", "password"] {
        assert!(!text.contains(secret), "{secret} is in {text}");
    }
}
