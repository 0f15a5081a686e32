//! Locks shared with real Curator and kazoo processes.

use zk_recipes::{Error, Fairness, Mode, RwLock};

use crate::peers::Peer;
use crate::support::*;

pub fn start_curator(context: &TestContext) -> Peer {
    Peer::java("tests/peers/CuratorPeer.java", &["-XX:TieredStopAtLevel=1"], &[&context.cluster.connect_string()])
}

pub fn start_kazoo(context: &TestContext) -> Peer {
    Peer::python("tests/peers/kazoo_peer.py", &[&context.cluster.connect_string()])
}

async fn check_all_mode_pairs(context: &TestContext, peer: &mut Peer, path: &str, lock: &RwLock) {
    for (ours, theirs) in [Mode::Read, Mode::Write].into_iter().flat_map(|a| [(a, Mode::Read), (a, Mode::Write)]) {
        let conflict = ours.conflicts_with(theirs);
        assert_eq!(soon(peer.run_command(&format!("{theirs} {path} 30000"))).await, "granted");
        assert_eq!(try_acquire(lock, ours).await.unwrap().is_none(), conflict);
        context.wait_for_child_count(path, 1).await;
        let waiter = context.enqueue(path, lock, ours).await;
        assert!(waiter.is_waiting() || !conflict);
        assert_eq!(soon(peer.run_command("release")).await, "released");

        let guard = waiter.wait_for_grant().await;
        if conflict {
            assert_eq!(soon(peer.run_command(&format!("{theirs} {path} 100"))).await, "timeout");
        }
        peer.send_command(&format!("{theirs} {path} 30000"));
        context.wait_for_child_count(path, 2).await;
        // A conflicting guard is dropped here, so that the peer is granted.
        let _shared_guard = (!conflict).then_some(guard);
        assert_eq!(soon(peer.read_response()).await, "granted");
        assert_eq!(soon(peer.run_command("release")).await, "released");
    }
}

#[tokio::test]
async fn rw_lock_and_curator_rw_lock_exclude_each_other() {
    let context = TestContext::new().await;
    let mut peer = start_curator(&context);
    for policy in Fairness::ALL {
        let path = &format!("/{policy}");
        check_all_mode_pairs(&context, &mut peer, path, &context.zk.rw_lock(path, *policy).unwrap()).await;
    }
}

#[tokio::test]
async fn rw_lock_and_kazoo_rw_lock_exclude_each_other() {
    let context = TestContext::new().await;
    let mut peer = start_kazoo(&context);
    for policy in Fairness::ALL {
        let path = &format!("/{policy}");
        let lock = context.zk.rw_lock(path, *policy).unwrap().with_kazoo_names();
        check_all_mode_pairs(&context, &mut peer, path, &lock).await;
    }
}

#[tokio::test]
async fn mutex_and_peer_mutexes_exclude_each_other() {
    let context = TestContext::new().await;
    let mutex = context.zk.mutex("/mutex").unwrap();
    for (mut peer, mutex) in
        [(start_curator(&context), mutex.clone()), (start_kazoo(&context), mutex.with_kazoo_names())]
    {
        let guard = soon(mutex.lock()).await.unwrap();
        assert_eq!(soon(peer.run_command("mutex /mutex 100")).await, "timeout");
        peer.send_command("mutex /mutex 30000");
        context.wait_for_child_count("/mutex", 2).await;
        drop(guard);
        assert_eq!(soon(peer.read_response()).await, "granted");
        assert!(mutex.try_lock().await.unwrap().is_none());
        let (guard, _) = soon(async { tokio::join!(mutex.lock(), peer.run_command("release")) }).await;
        guard.unwrap().release().await.unwrap();
    }
}

#[tokio::test]
async fn peers_stay_blocked_by_downgraded_holder_with_parked_waiters() {
    let context = TestContext::new().await;
    for (mut peer, is_kazoo) in [(start_curator(&context), false), (start_kazoo(&context), true)] {
        for policy in Fairness::ALL {
            let path = &format!("/{policy}-{is_kazoo}");
            let lock = context.zk.rw_lock(path, *policy).unwrap();
            let lock = if is_kazoo { lock.with_kazoo_names() } else { lock };
            let mut guard = lock.write().await.unwrap();
            peer.send_command(&format!("write {path} 30000"));
            context.wait_for_child_count(path, 2).await;
            let waiters =
                [context.enqueue(path, &lock, Mode::Read).await, context.enqueue(path, &lock, Mode::Write).await];
            guard.downgrade().await.unwrap();
            assert!(tokio::time::timeout(millis(200), peer.read_response()).await.is_err());
            drop(guard);
            assert_eq!(soon(peer.read_response()).await, "granted");
            assert!(waiters.iter().all(Waiter::is_waiting));
            assert_eq!(soon(peer.run_command("release")).await, "released");
            futures::future::join_all(waiters.map(async |waiter| drop(waiter.wait_for_grant().await))).await;
        }
    }
}

#[tokio::test]
async fn peers_ignore_parked_node_with_sequence_suffix() {
    let context = TestContext::new().await;
    let parked = "/lock/_c_0f8fad5b-d9cb-469f-a165-70867728950e-r1.phasefair.y.0..parked-w";
    context.zk.create(parked).sequential().with_parents().await.unwrap();
    assert!(context.zk.participants("/lock").await.unwrap()[0].parked);
    for mut peer in [start_curator(&context), start_kazoo(&context)] {
        for mode in [Mode::Read, Mode::Write] {
            assert_eq!(soon(peer.run_command(&format!("{mode} /lock 30000"))).await, "granted");
            assert_eq!(soon(peer.run_command("release")).await, "released");
        }
    }
}

#[tokio::test]
async fn incompatible_contender_is_named_in_error() {
    let context = TestContext::new().await;
    let mut curator = start_curator(&context);
    let mut kazoo = start_kazoo(&context);
    assert_eq!(soon(curator.run_command("read /curator-rw 30000")).await, "granted");
    assert_eq!(soon(curator.run_command("mutex /curator-mutex 30000")).await, "granted");
    assert_eq!(soon(kazoo.run_command("write /kazoo 30000")).await, "granted");
    for policy in Fairness::ALL {
        let lock = |path| context.zk.rw_lock(path, *policy).unwrap();
        for (outcome, path, expected) in [
            (lock("/kazoo").read().await, "/kazoo", "kazoo lock"),
            (lock("/curator-mutex").write().await, "/curator-mutex", "Curator mutex"),
            (lock("/curator-rw").with_kazoo_names().read().await, "/curator-rw", "Curator read-write lock"),
            (context.zk.mutex("/curator-rw").unwrap().lock().await, "/curator-rw", "Curator read-write lock"),
        ] {
            context.wait_for_child_count(path, 1).await;
            let peer_node = context.get_children(path).await.remove(0);
            assert_matches!(
                outcome,
                Err(Error::IncompatibleContender { node, kind, .. }) if kind == expected && node == peer_node
            );
        }
    }
}

#[tokio::test]
async fn curator_semaphore_mutex_and_leader_selector_errors_suggest_recipe() {
    let context = TestContext::new().await;
    let mut curator = start_curator(&context);
    assert_eq!(soon(curator.run_command("semaphore-mutex /lock 30000")).await, "granted");
    let message = context.zk.mutex("/lock").unwrap().lock().await.unwrap_err().to_string();
    assert!(message.contains("Use a semaphore there"), "{message}");
    assert!(context.zk.semaphore("/lock", 1).unwrap().try_acquire().await.unwrap().is_none());

    assert_eq!(soon(curator.run_command("select /leader")).await, "granted");
    let message = context.zk.election("/leader").unwrap().leader().await.unwrap_err().to_string();
    assert!(message.contains("Use a mutex there"), "{message}");
    assert!(context.zk.mutex("/leader").unwrap().try_lock().await.unwrap().is_none());
}

#[tokio::test]
async fn kazoo_lock_path_is_not_a_container() {
    let context = TestContext::new().await;
    let mut kazoo = start_kazoo(&context);
    let mutex = context.zk.mutex("/kazoo/lock").unwrap().with_kazoo_names();
    mutex.lock().await.unwrap().release().await.unwrap();
    for _ in 0..2 {
        assert_eq!(soon(kazoo.run_command("mutex /kazoo/lock 30000")).await, "granted");
        assert_eq!(soon(kazoo.run_command("release")).await, "released");
        // The deletion of another lock path shows that the server's container cleanup has run.
        context.zk.mutex("/swept").unwrap().lock().await.unwrap().release().await.unwrap();
        eventually(async || context.zk.exists("/swept").await.unwrap().is_none()).await;
        assert!(context.zk.exists("/kazoo/lock").await.unwrap().is_some());
    }
}
