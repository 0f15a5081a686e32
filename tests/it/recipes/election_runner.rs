//! `Election::run` and `run_periodic`.

use std::time::Duration;

use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use zk_recipes::{
    Acl, AuthId, BoxError, CancellationToken, Election, Error, GuardState, Leadership, Permission, PriorityFirst,
    RetryNTimes,
};

use crate::support::*;

/// One call of a handler, which returns what the test sends to `result`. It panics if that is dropped.
struct Call {
    leadership: Leadership,
    cancelled: CancellationToken,
    result: tokio::sync::oneshot::Sender<Result<(), BoxError>>,
}

struct Candidate {
    calls: mpsc::UnboundedReceiver<Call>,
    shutdown: CancellationToken,
    run: JoinHandle<Result<(), Error>>,
}

impl Candidate {
    fn spawn(election: Election, period: Option<Duration>) -> Self {
        let (sender, calls) = mpsc::unbounded_channel();
        let handler = move |leadership, cancelled| {
            let (result, receiver) = tokio::sync::oneshot::channel();
            let _ = sender.send(Call { leadership, cancelled, result });
            async { receiver.await.unwrap() }
        };
        let shutdown = CancellationToken::new();
        let token = shutdown.clone();
        let run = tokio::spawn(async move {
            match period {
                Some(period) => election.run_periodic("id", period, token, handler).await,
                None => election.run("id", token, handler).await,
            }
        });
        Self { calls, shutdown, run }
    }

    async fn wait_for_call(&mut self) -> Call {
        soon(self.calls.recv()).await.unwrap()
    }

    async fn stop(self) {
        self.shutdown.cancel();
        soon(self.run).await.unwrap().unwrap();
    }
}

#[tokio::test]
async fn run_continues_after_failures_and_an_outage_and_lets_the_handler_finish_on_shutdown() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_with_short_session().await;
    let zk = zk.with_retry_policy(RetryNTimes::new(0, Duration::ZERO));
    let mut candidate = Candidate::spawn(zk.election("/leader").unwrap(), None);
    let failed = candidate.wait_for_call().await;
    failed.result.send(Err("expected failure".into())).unwrap();
    drop(candidate.wait_for_call().await.result);
    let mut interrupted = candidate.wait_for_call().await;
    assert_eq!(failed.leadership.state(), GuardState::Lost);

    proxy.cut();
    soon(interrupted.result.closed()).await;
    soon(interrupted.cancelled.cancelled()).await;
    let successor = soon(context.zk.election("/leader").unwrap().campaign("other")).await.unwrap();
    proxy.heal();
    context.wait_for_child_count("/leader", 2).await;
    drop(successor);

    let Call { leadership, cancelled, result } = candidate.wait_for_call().await;
    drop(leadership);
    candidate.shutdown.cancel();
    soon(cancelled.cancelled()).await;
    assert_eq!(zk.election("/leader").unwrap().leader().await.unwrap().as_deref(), Some("id"));
    result.send(Ok(())).unwrap();
    candidate.stop().await;
    assert_eq!(context.get_children("/leader").await, [""; 0]);
}

#[tokio::test]
async fn outranked_leader_hands_over_once_its_handler_returns() {
    let context = TestContext::new().await;
    let election = context.zk.election("/leader").unwrap().with_policy(PriorityFirst);
    let mut fallback = Candidate::spawn(election.clone(), None);
    let call = fallback.wait_for_call().await;
    let mut preferred = Candidate::spawn(election.with_priority(5), None);
    soon(call.cancelled.cancelled()).await;
    call.leadership.transaction().create("/checkpoint", "").await.unwrap();
    call.result.send(Ok(())).unwrap();

    let mut call = preferred.wait_for_call().await;
    call.leadership.resign().await.unwrap();
    fallback.wait_for_call().await;
    assert!(
        futures::poll!(std::pin::pin!(call.result.closed())).is_pending(),
        "a resignation must not drop the handler"
    );
}

#[tokio::test]
async fn failover_neither_repeats_a_finished_run_nor_skips_a_due_one() {
    const PERIOD: Duration = Duration::from_hours(1);
    let context = TestContext::new().await;
    let election = context.zk.election("/leader").unwrap();
    let (crashing_zk, proxy) = context.connect_via_proxy().await;
    let mut crashing = Candidate::spawn(crashing_zk.election("/leader").unwrap(), Some(PERIOD));
    let _unfinished = crashing.wait_for_call().await;
    let mut second = Candidate::spawn(election.clone(), Some(PERIOD));
    context.wait_for_child_count("/leader", 2).await;
    take_requests(&proxy);
    proxy.expire_sessions().await.unwrap();
    second.wait_for_call().await.result.send(Ok(())).unwrap();
    second.stop().await;

    // The next leader reads the record, and then watches for a resignation request without a run.
    let read_record = async || String::from_utf8(context.zk.get("/leader/last-run").await.unwrap().data).unwrap();
    let first_time: u64 = read_record().await.parse().unwrap();
    eventually(async || take_requests(&proxy).iter().any(|request| request.path == "/leader/last-run")).await;
    crashing.shutdown.cancel();
    assert!(soon(crashing.calls.recv()).await.is_none());

    let missed_time = first_time - 3 * PERIOD.as_millis() as u64;
    context.zk.set("/leader/last-run", format!("{missed_time}\n")).await.unwrap();
    let mut third = Candidate::spawn(election, Some(PERIOD));
    third.wait_for_call().await.result.send(Ok(())).unwrap();
    third.stop().await;
    assert_eq!(read_record().await, first_time.to_string());
    eventually(async || context.get_children("/leader").await == ["last-run"]).await;
}

#[tokio::test]
async fn periodic_leader_keeps_its_leadership_and_permanent_errors_are_returned() {
    let context = TestContext::new().await;
    let election = context.zk.election("/leader").unwrap();
    let mut candidate = Candidate::spawn(election.clone(), Some(millis(20)));
    let mut tokens = Vec::new();
    for _ in 0..3 {
        let call = candidate.wait_for_call().await;
        tokens.push(call.leadership.token());
        if tokens.len() == 3 {
            context.zk.set("/leader/last-run", "yesterday").await.unwrap();
        }
        call.result.send(Ok(())).unwrap();
    }
    assert_eq!(tokens, [tokens[0]; 3]);
    assert_matches!(soon(candidate.run).await.unwrap(), Err(Error::Malformed { .. }));
    assert_matches!(
        Candidate::spawn(election, Some(Duration::ZERO)).run.await.unwrap(),
        Err(Error::InvalidArgument(_))
    );

    context.zk.create("/denied").acl([Acl::new(Permission::READ, AuthId::anyone())]).await.unwrap();
    let denied = Candidate::spawn(context.zk.election("/denied").unwrap(), None);
    assert_matches!(soon(denied.run).await.unwrap(), Err(Error::NoAuth { .. }));
}
