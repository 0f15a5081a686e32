//! Locks and guards without faults.

use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::Duration;

use futures::future::try_join_all;
use zk_recipes::{Contender, Error, Fairness, FairnessPolicy, FencingToken, GuardState, Mode, StepResult, StrictFifo};

use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn tasks_in_many_sessions_exclude_each_other_and_leave_no_nodes() {
    let context = TestContext::new().await;
    let sessions = [context.connect().await, context.connect().await, context.connect().await];
    let policy_sets = Fairness::ALL.iter().map(|policy| [*policy; 3]);
    for policies in policy_sets.chain([[Fairness::WriterPreferred, Fairness::ReaderPreferred, Fairness::PhaseFair]]) {
        let holder_weight = Arc::new(AtomicI32::new(0));
        let last_token = Arc::new(std::sync::Mutex::new(FencingToken::from(0)));
        let spawn_contender = |number: usize| {
            let lock = sessions[number % 3].rw_lock("/lock", policies[number % 3]).unwrap();
            let holder_weight = holder_weight.clone();
            let last_token = last_token.clone();
            tokio::spawn(async move {
                for round in 0..30 {
                    let (mode, weight) =
                        if (number + round).is_multiple_of(4) { (Mode::Write, -1000) } else { (Mode::Read, 1) };
                    let guard = acquire(&lock, mode).await.unwrap();
                    let previous_weight = holder_weight.fetch_add(weight, Ordering::SeqCst);
                    assert!(previous_weight == 0 || (previous_weight > 0 && mode == Mode::Read));
                    assert!(guard.token() > *last_token.lock().unwrap());
                    if mode == Mode::Write {
                        *last_token.lock().unwrap() = guard.token();
                    }
                    tokio::task::yield_now().await;
                    holder_weight.fetch_sub(weight, Ordering::SeqCst);
                    if round % 3 == 0 {
                        guard.release().await.unwrap();
                    }
                }
            })
        };
        soon(try_join_all((0..24).map(spawn_contender))).await.unwrap();
        context.wait_for_child_count("/lock", 0).await;
        context.wait_for_watch_count(0).await;
    }
}

#[tokio::test]
async fn tasks_in_one_session_exclude_each_other_and_guards_move_between_tasks() {
    let context = TestContext::new().await;
    for_each_policy(async |policy, path| {
        let lock = context.zk.rw_lock(path, policy).unwrap();
        for other in [lock.clone(), context.zk.rw_lock(path, policy).unwrap()] {
            let guard = lock.write().await.unwrap();
            let waiter = context.enqueue(path, &other, Mode::Write).await;
            // The lock is not reentrant: a second attempt by the holder fails.
            assert!(lock.try_write().await.unwrap().is_none());
            assert!(waiter.is_waiting());
            tokio::spawn(guard.release()).await.unwrap().unwrap();
            waiter.wait_for_grant().await.release().await.unwrap();
            context.wait_for_child_count(path, 0).await;
        }
    })
    .await;
}

#[tokio::test]
async fn try_acquire_succeeds_only_without_conflict() {
    let context = TestContext::new().await;
    let other = context.connect().await;
    for_each_policy(async |policy, path| {
        let lock = context.zk.rw_lock(path, policy).unwrap();
        let other_lock = other.rw_lock(path, policy).unwrap();
        for (held, requested) in
            [Mode::Read, Mode::Write].into_iter().flat_map(|mode| [(mode, Mode::Read), (mode, Mode::Write)])
        {
            let guard = try_acquire(&lock, held).await.unwrap().unwrap();
            assert_eq!(try_acquire(&other_lock, requested).await.unwrap().is_none(), held.conflicts_with(requested));
            drop(guard);
            context.wait_for_child_count(path, 0).await;
        }
        assert_eq!(lock.write_timeout(Duration::ZERO).await.unwrap().mode(), Mode::Write);
        assert_eq!(lock.read_timeout(Duration::MAX).await.unwrap().mode(), Mode::Read);
    })
    .await;
}

#[tokio::test]
async fn timed_out_acquire_leaves_no_node() {
    let context = TestContext::new().await;
    let other = context.connect().await;
    for_each_policy(async |policy, path| {
        let holder = context.zk.rw_lock(path, policy).unwrap();
        let lock = other.rw_lock(path, policy).unwrap();
        let guard = holder.write().await.unwrap();
        for attempt in 0..50 {
            let timeout = millis(attempt % 7);
            let outcome =
                if attempt % 2 == 0 { lock.write_timeout(timeout).await } else { lock.read_timeout(timeout).await };
            assert_matches!(outcome, Err(Error::Timeout { path: error_path }) if error_path == path);
        }
        context.wait_for_child_count(path, 1).await;
        drop(guard);
        drop(soon(lock.write()).await.unwrap());
    })
    .await;
}

#[tokio::test]
async fn mutex_is_granted_in_order_and_lists_participants() {
    let context = TestContext::new().await;
    let mutex = context.zk.mutex("/mutex").unwrap();
    let first = mutex.lock().await.unwrap();
    let second = context.connect().await.mutex("/mutex").unwrap().with_holder_data("second");
    assert!(second.try_lock().await.unwrap().is_none());
    assert_matches!(second.lock_timeout(millis(20)).await, Err(Error::Timeout { .. }));
    let second = Waiter(tokio::spawn(async move { second.lock().await }));
    eventually(async || {
        let queue = mutex.participants().await.unwrap();
        queue
            .iter()
            .map(|participant| (participant.holds, &participant.data[..] == b"second"))
            .eq([(true, false), (false, true)])
    })
    .await;
    let holder = mutex.participants().await.unwrap().remove(0);
    assert!(String::from_utf8(holder.data).unwrap().ends_with(&format!(" pid {}", std::process::id())));
    let token = first.token();
    drop(first);
    let mut second = second.wait_for_grant().await;
    assert!(second.token() > token);
    assert_matches!(second.downgrade().await, Err(Error::InvalidArgument(_)));
    assert_eq!(second.state(), GuardState::Held);
}

#[tokio::test]
async fn downgrade_admits_readers_and_blocks_writers() {
    let context = TestContext::new().await;
    for_each_policy(async |policy, path| {
        let (zk, proxy) = context.connect_via_proxy().await;
        let lock = zk.rw_lock(path, policy).unwrap();
        let remote = context.zk.rw_lock(path, policy).unwrap();
        for fault in [None, Some(Fault::DropReply), Some(Fault::DropRequest)] {
            let mut guard = lock.write().await.unwrap();
            let readers =
                [context.enqueue(path, &lock, Mode::Read).await, context.enqueue(path, &remote, Mode::Read).await];
            let token = guard.token();
            let node = context.get_contender_path(path, 0).await;
            let trap =
                fault.map(|fault| proxy.trap(fault, move |request| request.op == Op::Multi && request.path == node));
            guard.downgrade().await.unwrap();
            if let Some(trap) = trap {
                soon(trap.sprung()).await;
            }
            assert_eq!((guard.mode(), guard.token()), (Mode::Read, token));
            for reader in readers {
                reader.wait_for_grant().await.release().await.unwrap();
            }
            let writer = context.enqueue(path, &remote, Mode::Write).await;
            assert!(context.zk.rw_lock(path, StrictFifo).unwrap().try_write().await.unwrap().is_none());
            assert!(writer.is_waiting());
            guard.release().await.unwrap();
            writer.wait_for_grant().await.release().await.unwrap();
            context.wait_for_child_count(path, 0).await;
        }
    })
    .await;
}

#[tokio::test]
async fn fenced_transaction_commits_only_while_lock_node_exists() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy_with(|builder| builder.namespace("app")).await;
    let guard = zk.mutex("/lock").unwrap().lock().await.unwrap();
    let results = guard.transaction().create("/value", "1").check("/value", 0).await.unwrap();
    assert_matches!(&results[..], [StepResult::Created(path), StepResult::Checked] if *path == "/value");
    assert_matches!(guard.transaction().set("/value", "2", 7).await, Err(Error::Transaction { step: 0, .. }));

    // The node is deleted after the write is sent, so the guard cannot detect the deletion first.
    let trap = proxy.trap(Fault::StallRequest, match_op(Op::Multi));
    let delete_externally = async {
        trap.sprung().await;
        context.zk.delete("/app/lock").with_children().await.unwrap();
        proxy.heal();
    };
    let (outcome, ()) = tokio::join!(guard.transaction().set("/value", "2", None), delete_externally);
    assert_matches!(outcome, Err(Error::Lost { path }) if path == "/lock");
    assert_eq!(zk.get("/value").await.unwrap().data, b"1");
    assert_matches!(guard.release().await, Err(Error::Lost { .. }));
}

#[tokio::test]
async fn guard_keeps_session_open_and_lost_future_outlives_guard() {
    let context = TestContext::new().await;
    let guard = context.connect().await.mutex("/lock").unwrap().lock().await.unwrap();
    guard.transaction().create("/written", "").await.unwrap();
    let lost = tokio::spawn(guard.lost());
    std::thread::spawn(move || drop(guard)).join().unwrap();
    soon(lost).await.unwrap();
    eventually(async || context.cluster.metric("zk_global_sessions").await.unwrap() == [1]).await;
}

struct PanickingPolicy(&'static str);

impl FairnessPolicy for PanickingPolicy {
    fn name(&self) -> &str {
        self.0
    }

    fn may_yield(&self, _: Mode) -> bool {
        true
    }

    fn yields_to(&self, _: &Contender, _: &Contender) -> bool {
        panic!("a bug in the policy")
    }
}

#[tokio::test]
async fn invalid_input_returns_error_and_leaves_no_node() {
    let context = TestContext::new().await;
    assert_matches!(context.zk.rw_lock("lock", StrictFifo), Err(Error::InvalidPath(_)));
    assert_matches!(context.zk.rw_lock("/lock", PanickingPolicy("Lock-")), Err(Error::InvalidArgument(_)));
    let huge = context.zk.mutex("/lock").unwrap().with_holder_data(vec![0; 1 << 20]);
    assert_matches!(huge.lock().await, Err(Error::TooLarge { .. }));
    context.zk.create("/ephemeral").ephemeral().await.unwrap();
    assert_matches!(soon(context.zk.mutex("/ephemeral/lock").unwrap().lock()).await, Err(Error::Refused { .. }));

    let lock = context.zk.rw_lock("/lock", PanickingPolicy("broken")).unwrap();
    let _guard = lock.read().await.unwrap();
    assert_matches!(lock.read().await, Err(Error::InvalidArgument(text)) if text.contains("panicked"));
    context.wait_for_child_count("/lock", 1).await;
}

#[tokio::test]
async fn cached_lock_fails_acquire_whose_policy_panics() {
    let context = TestContext::new().await;
    let lock = context.zk.rw_lock("/lock", PanickingPolicy("broken")).unwrap().with_caching(millis(60_000));
    let guard = soon(lock.read()).await.unwrap();
    assert_matches!(soon(lock.read()).await, Err(Error::InvalidArgument(text)) if text.contains("panicked"));
    drop(guard);
    drop(soon(lock.read()).await.unwrap());
}
