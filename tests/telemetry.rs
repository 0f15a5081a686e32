//! Logs and metrics. This is a separate test binary, because the subscriber and the recorder are global.

use std::time::Duration;

use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tempfile::NamedTempFile;
use tracing_subscriber::fmt::format::FmtSpan;
use zk_recipes::{ConnectionState, Framework, RetryForever, Watch};
use zk_recipes_testkit::{Cluster, Fault, Op, eventually, soon};

struct Observer {
    log: NamedTempFile,
    recorder: PrometheusHandle,
}

impl Observer {
    fn install() -> Self {
        let log = NamedTempFile::new().unwrap();
        tracing_subscriber::fmt().with_span_events(FmtSpan::CLOSE).with_writer(log.reopen().unwrap()).init();
        Self { log, recorder: PrometheusBuilder::new().install_recorder().unwrap() }
    }

    fn count_lines(&self, substrings: &[&str]) -> usize {
        self.read_log().lines().filter(|line| substrings.iter().all(|substring| line.contains(substring))).count()
    }

    fn read_log(&self) -> String {
        std::fs::read_to_string(&self.log).unwrap()
    }

    fn get_metric(&self, name: &str) -> Option<f64> {
        self.recorder.render().lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
    }
}

/// The scenarios run sequentially, because they share the log and the counters.
#[tokio::test]
async fn logs_and_metrics_report_outages_and_shard_moves() {
    let observer = Observer::install();
    check_outage_logs_and_metrics(&observer).await;
    check_first_connect_failure_is_logged_once(&observer).await;
    check_shard_logs(&observer).await;
    check_invalid_values_are_logged_and_counted(&observer);
    check_work_queue_metrics(&observer).await;
}

async fn check_work_queue_metrics(observer: &Observer) {
    let cluster = Cluster::single().await.unwrap();
    let zk = Framework::builder(cluster.connect_string()).connect().await.unwrap();
    let queue = zk.work_queue("/jobs").unwrap().with_dead_letter_queue("/dead", 2).unwrap();
    queue.put("failing").await.unwrap();
    queue.put("waiting").priority(1).await.unwrap();
    queue.take().await.unwrap().retry_after(Duration::ZERO).await.unwrap();
    eventually(async || queue.stats().await.unwrap().ready_count == 2).await;
    soon(queue.try_take()).await.unwrap().unwrap().retry_after(Duration::ZERO).await.unwrap();
    let get_metric = |name: &str| observer.get_metric(&format!(r#"zk_queue_{name}{{queue="/jobs"}}"#));
    assert_eq!((get_metric("retries_total"), get_metric("dead_letters_total")), (Some(1.0), Some(1.0)));
    let get_ready_count = || observer.get_metric(r#"zk_queue_items{queue="/jobs",state="ready"}"#);
    eventually(async || get_ready_count() == Some(1.0) && get_metric("oldest_ready_seconds") > Some(0.0)).await;
    drop(queue);
    eventually(async || get_ready_count() == Some(0.0)).await;
}

fn check_invalid_values_are_logged_and_counted(observer: &Observer) {
    let (sender, parsed) = Watch::channel("16".parse::<u32>());
    let threads = parsed.last_good().unwrap();
    sender.send("sixteen".parse());
    assert_eq!(observer.count_lines(&["WARN", "ignoring an invalid value", "invalid digit"]), 1);
    assert_eq!((threads.get(), observer.get_metric("zk_invalid_values_total")), (16, Some(1.0)));
}

async fn check_outage_logs_and_metrics(observer: &Observer) {
    let count_lines = |substrings: &[&str]| observer.count_lines(substrings);
    let get_metric = |name: &str| observer.get_metric(name);
    let cluster = Cluster::single().await.unwrap();
    let proxy = cluster.proxy().unwrap();
    let builder = Framework::builder(proxy.connect_string()).session_timeout(Duration::from_secs(3));
    let zk = builder.name("app").connect().await.unwrap();
    assert_eq!(get_metric(r#"zk_locks_lost_total{cause="lease_lapsed"}"#), Some(0.0));
    let session = &format!("session={:#x}", zk.session_id().unwrap());
    let server = &proxy.connect_string();
    let lock = zk.mutex("/lock").unwrap().with_holder_data("web-1\n\x1b[31m");
    let guard = lock.lock().await.unwrap();
    let _cache = zk.node_cache("/node").await.unwrap();
    let waiters = [(); 5].map(|()| {
        let lock = lock.clone();
        tokio::spawn(async move { drop(lock.lock().await.unwrap()) })
    });
    eventually(async || {
        count_lines(&["slow lock acquire in progress", session, "/lock", r"web-1\n\u{1b}", "contenders=6"]) == 1
    })
    .await;
    assert_eq!(get_metric(r#"zk_locks_waiting{recipe="mutex",mode="write"}"#), Some(5.0));
    assert!(get_metric(r#"zk_lease_left_seconds{handle="app"}"#).is_some_and(|left| left > 0.0 && left < 3.0));

    let _trap = proxy.trap(Fault::DropReply, |request| request.op == Op::Create);
    zk.create("/item-").sequential().await.unwrap_err();
    eventually(async || zk.state().is_connected()).await;
    proxy.cut();
    // The loss is logged although the test never polls the guard.
    eventually(async || count_lines(&["WARN", "lock lost", session, "/lock", "no server confirmed"]) == 1).await;
    eventually(async || zk.state() == ConnectionState::Lost).await;
    assert_eq!((get_metric(r#"zk_connections{state="lost"}"#), get_metric("zk_stale_caches")), (Some(1.0), Some(1.0)));
    proxy.heal();
    drop(guard);
    soon(futures::future::try_join_all(waiters)).await.unwrap();
    zk.close().await.unwrap();

    for (count, substrings) in [
        (2, &["connected in a new session", server][..]),
        (1, &["reconnected in the same session", session, server]),
        (2, &["connection lost", session, server]),
        (1, &["the session is lost", session, "no server responded"]),
        (1, &["lock lost"]),
        (1, &["slow lock acquire in progress"]),
        (1, &["slow lock acquire finished", "is_granted=true"]),
        (6, &["lock_wait{", "close"]),
        (6, &["lock_hold{", "token=", "close"]),
        (0, &["zookeeper_client"]),
    ] {
        assert_eq!(count_lines(substrings), count, "{substrings:?} in\n{}", observer.read_log());
    }
    assert!((1..=2).contains(&count_lines(&["is unreachable", server])));
    for (name, value) in [
        ("zk_sessions_lost_total", 1),
        ("zk_unknown_outcomes_total", 1),
        ("zk_requests_in_flight", 0),
        (r#"zk_connections{state="connected"}"#, 0),
        (r#"zk_locks_lost_total{cause="lease_lapsed"}"#, 1),
        (r#"zk_locks_held{recipe="mutex",mode="write"}"#, 0),
        (r#"zk_lock_wait_seconds_count{recipe="mutex",mode="write"}"#, 6),
        (r#"zk_lock_hold_seconds_count{recipe="mutex",mode="write"}"#, 6),
    ] {
        assert_eq!(get_metric(name), Some(value.into()), "{name}");
    }
    assert!(get_metric("zk_retries_total").is_some_and(|retries| retries > 0.0));
}

async fn check_first_connect_failure_is_logged_once(observer: &Observer) {
    let cluster = Cluster::single().await.unwrap();
    let proxy = cluster.proxy().unwrap();
    proxy.cut();
    let builder = Framework::builder(proxy.connect_string()).session_timeout(Duration::from_secs(3));
    let builder = builder.retry_policy(RetryForever::new(Duration::from_millis(20)));
    let count_warnings =
        || observer.count_lines(&["WARN", "is unreachable", &proxy.connect_string(), "it closed the connection"]);
    let check_warning = async {
        eventually(async || count_warnings() == 1).await;
        let retries = observer.get_metric("zk_retries_total").unwrap();
        eventually(async || observer.get_metric("zk_retries_total").unwrap() > retries + 5.0).await;
        assert_eq!((count_warnings(), observer.get_metric(r#"zk_connections{state="suspended"}"#)), (1, Some(1.0)));
        proxy.heal();
    };
    let (zk, ()) = tokio::join!(builder.connect(), check_warning);
    assert_eq!(observer.get_metric(r#"zk_connections{state="suspended"}"#), Some(0.0));
    zk.unwrap().close().await.unwrap();
}

async fn check_shard_logs(observer: &Observer) {
    let cluster = Cluster::single().await.unwrap();
    let proxy = cluster.proxy().unwrap();
    let builder = Framework::builder(proxy.connect_string()).session_timeout(Duration::from_secs(3));
    let zk = builder.connect().await.unwrap();
    let other = Framework::builder(cluster.connect_string());
    let other = other.connect().await.unwrap();
    let count_member_lines =
        |substrings: &[&str]| observer.count_lines(&[substrings, &["INFO", r#"member="a""#]].concat());
    let count_full_share_lines = || count_member_lines(&["holding all assigned shards", "shards=[0, 1, 2, 3]"]);

    let _a = zk.shards("/work", 4).unwrap().join("a").await.unwrap();
    eventually(async || count_full_share_lines() >= 1).await;
    let b = other.shards("/work", 4).unwrap().join("b").await.unwrap();
    eventually(async || count_member_lines(&["new plan", r#"joined=["b"]"#, "releasing=[2, 3]"]) == 1).await;
    eventually(async || count_member_lines(&["holding all assigned shards", "shards=[0, 1]"]) == 1).await;
    assert!(observer.get_metric(r#"zk_locks_held{recipe="shard",mode="write"}"#).is_some_and(|count| count >= 2.0));
    let metrics = observer.recorder.render();
    assert_eq!(metrics.matches("# HELP zk_").count(), metrics.matches("# TYPE zk_").count(), "{metrics}");
    b.leave().await.unwrap();
    eventually(async || {
        count_member_lines(&["new plan", r#"left=["b"]"#, "gaining=[2, 3]"]) == 1 && count_full_share_lines() >= 2
    })
    .await;

    let duplicate = other.shards("/work", 4).unwrap();
    tokio::select! {
        joined = duplicate.join("a") => panic!("{joined:?}"),
        () = eventually(async || observer.count_lines(&["another session has this node", "/work/members/a"]) == 1) => {}
    }

    let sessions_lost = observer.get_metric("zk_sessions_lost_total").unwrap();
    let previous_count = count_full_share_lines();
    proxy.cut();
    eventually(async || observer.count_lines(&["tree_cache_session", "the session is lost"]) == 1).await;
    eventually(async || zk.state() == ConnectionState::Lost).await;
    proxy.heal();
    eventually(async || count_full_share_lines() > previous_count).await;
    assert_eq!(observer.get_metric("zk_sessions_lost_total"), Some(sessions_lost + 1.0));
}
