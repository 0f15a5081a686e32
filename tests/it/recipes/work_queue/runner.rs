//! `WorkQueue::run`.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use zk_recipes::{Acl, AuthId, CancellationToken, Error, Permission, RetryNTimes};

use super::put_numbers;
use crate::support::*;

#[tokio::test]
async fn handlers_that_fail_panic_or_hang_end_in_the_dead_letter_queue_while_others_are_acknowledged() {
    let context = TestContext::new().await;
    let queue = context.zk.work_queue("/jobs").unwrap().with_backoff(millis(1), millis(1));
    let queue = queue.with_dead_letter_queue("/dead", 2).unwrap();
    let queue_with_timeout = queue.clone().with_processing_timeout(millis(1_500));
    for message in ["error", "panic", "early panic", "hang", "ok", "commit", "second attempt"] {
        queue.put(message).await.unwrap();
    }
    let attempts = Arc::new(Mutex::new(Vec::new()));
    let shutdown = CancellationToken::new();
    let run = queue_with_timeout.run(3, shutdown.clone(), |task, _| {
        let message = String::from_utf8_lossy(task.data()).into_owned();
        attempts.lock().unwrap().push(format!("{message} {}", task.attempt_count()));
        assert_ne!(message, "early panic");
        async move {
            match (message.as_str(), task.attempt_count()) {
                ("error", _) | ("second attempt", 1) => return Err("expected failure".into()),
                ("panic", _) => panic!("expected panic"),
                ("hang", _) => std::future::pending().await,
                ("commit", _) => drop(task.transaction().create("/committed", "").await?),
                _ => {}
            }
            Ok(())
        }
    });
    let stop_when_empty = async {
        eventually(async || queue.count().await.unwrap() == 0).await;
        shutdown.cancel();
    };
    tokio::join!(soon(run), stop_when_empty).0.unwrap();

    let dead_letters = context.zk.work_queue("/dead").unwrap().peek(9).await.unwrap();
    let mut messages: Vec<_> = dead_letters.iter().map(|item| String::from_utf8_lossy(&item.data)).collect();
    messages.sort();
    assert_eq!(messages, ["early panic", "error", "hang", "panic"]);
    assert_eq!(attempts.lock().unwrap().len(), 12, "{attempts:?}");
    assert!(context.zk.exists("/committed").await.unwrap().is_some());
}

#[tokio::test]
async fn run_bounds_concurrency_outlasts_an_outage_and_finishes_its_handlers_on_shutdown() {
    let context = TestContext::new().await;
    let (zk, proxy) =
        context.connect_via_proxy_with(|builder| builder.retry_policy(RetryNTimes::new(0, millis(1)))).await;
    let producer = context.zk.work_queue("/jobs").unwrap();
    let queue = zk.work_queue("/jobs").unwrap();
    let shutdown = CancellationToken::new();
    let call_count = AtomicUsize::new(0);
    disconnect(&zk, &proxy).await;
    let run = queue.run(4, shutdown.clone(), |_, cancelled| {
        call_count.fetch_add(1, Ordering::SeqCst);
        async move {
            cancelled.cancelled().await;
            Ok(())
        }
    });
    let control = async {
        put_numbers(&producer, 0..10).await;
        proxy.expire_sessions().await.unwrap();
        proxy.heal();
        eventually(async || call_count.load(Ordering::SeqCst) == 4).await;
        assert_eq!(producer.stats().await.unwrap().taken_count, 4);
        shutdown.cancel();
    };
    tokio::join!(soon(run), control).0.unwrap();
    let stats = producer.stats().await.unwrap();
    assert_eq!((call_count.into_inner(), stats.ready_count, stats.taken_count, stats.retrying_count), (4, 6, 0, 0));
}

#[tokio::test]
async fn run_returns_permanent_errors() {
    let context = TestContext::new().await;
    let run = async |path: &str, concurrency| {
        let queue = context.zk.work_queue(path).unwrap();
        soon(queue.run(concurrency, CancellationToken::new(), async |_, _| Ok(()))).await
    };
    for (path, permission) in [("/a-locks", Permission::READ), ("/b", Permission::CREATE)] {
        context.zk.create(path).acl([Acl::new(permission, AuthId::anyone())]).await.unwrap();
    }
    assert_matches!(run("/a", 0).await, Err(Error::InvalidArgument(_)));
    assert_matches!(run("/a", 1).await, Err(Error::NoAuth { .. }));
    assert_matches!(run("/b", 1).await, Err(Error::NoAuth { .. }));
    let close_once_waiting = async {
        context.wait_for_child_count("/c-locks", 1).await;
        context.zk.close().await.unwrap();
    };
    assert_matches!(tokio::join!(run("/c", 1), close_once_waiting).0, Err(Error::Closed));
}

#[tokio::test]
async fn shutdown_during_a_take_counts_no_attempt() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let queue = zk.work_queue("/jobs").unwrap();
    put_numbers(&queue, 0..2).await;
    queue.take().await.unwrap().ack().await.unwrap();
    let shutdown = CancellationToken::new();
    let trap = proxy.trap(Fault::StallRequest, match_op(Op::Multi));
    let cancel_during_take = async {
        trap.sprung().await;
        shutdown.cancel();
        proxy.heal();
    };
    let run = queue.run(1, shutdown.clone(), async |_, _| Err("the handler was called".into()));
    soon(async { tokio::join!(run, cancel_during_take) }).await.0.unwrap();
    zk.close().await.unwrap();
    assert_eq!(context.zk.work_queue("/jobs").unwrap().take().await.unwrap().attempt_count(), 1);
}
