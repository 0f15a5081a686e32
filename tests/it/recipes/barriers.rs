//! Barriers and double barriers.

use futures::future::{try_join, try_join_all};
use tokio::task::JoinHandle;
use zk_recipes::{DoubleBarrier, Framework, InsideBarrier, Result};

use crate::interop::locks::{start_curator, start_kazoo};
use crate::peers::Peer;
use crate::support::*;

fn spawn_enter(barrier: &DoubleBarrier) -> JoinHandle<Result<InsideBarrier>> {
    let barrier = barrier.clone();
    tokio::spawn(async move { barrier.enter().await })
}

#[tokio::test]
async fn barrier_interoperates_with_peers_and_survives_session_expiry() {
    let context = TestContext::new().await;
    for mut peer in [start_curator(&context), start_kazoo(&context)] {
        let (zk, proxy) = context.connect_via_proxy().await;
        let barrier = zk.barrier("/gates/a").unwrap();
        soon(peer.run_command("set-barrier /gates/a 0")).await;
        let waiter = tokio::spawn(async move { barrier.wait().await.map(|()| barrier) });
        context.zk.set("/gates/a", "a data change does not remove the barrier").await.unwrap();
        proxy.expire_sessions().await.unwrap();
        eventually(async || zk.exists("/").await.is_ok()).await;
        assert!(!waiter.is_finished());
        soon(peer.run_command("remove-barrier /gates/a 0")).await;
        let barrier = soon(waiter).await.unwrap().unwrap();

        barrier.set().await.unwrap();
        assert_eq!(soon(peer.run_command("await-barrier /gates/a 100")).await, "timeout");
        peer.send_command("await-barrier /gates/a 30000");
        barrier.remove().await.unwrap();
        assert_eq!((soon(peer.read_response()).await.as_str(), barrier.is_set().await.unwrap()), ("open", false));
    }
}

#[tokio::test]
async fn double_barrier_interoperates_with_curator_and_kazoo() {
    let context = TestContext::new().await;
    for (mut peer, path) in [(start_curator(&context), "/curator"), (start_kazoo(&context), "/kazoo")] {
        let barrier = context.zk.double_barrier(path, 3).unwrap();
        // Node names are random, so several rounds cover the peer sorting first and sorting later.
        for round in 0..6 {
            let first = spawn_enter(&barrier);
            context.wait_for_child_count(path, 1).await;
            let last = if round % 2 == 0 { None } else { Some(spawn_enter(&barrier)) };
            context.wait_for_child_count(path, 1 + round % 2).await;
            assert!(!first.is_finished());
            peer.send_command(&format!("enter {path} 3"));
            eventually(async || context.get_children(path).await.len() >= 2).await;
            let members = soon(try_join_all([first, last.unwrap_or_else(|| spawn_enter(&barrier))])).await.unwrap();
            assert_eq!(soon(peer.read_response()).await, "inside");

            let leave_tasks = members.into_iter().map(|member| tokio::spawn(member.unwrap().leave()));
            let leave_tasks: Vec<_> = leave_tasks.collect();
            eventually(async || context.get_children(path).await.len() < 4).await;
            assert!(!leave_tasks.iter().any(JoinHandle::is_finished));
            assert_eq!(soon(peer.run_command("leave - 0")).await, "left");
            for result in soon(try_join_all(leave_tasks)).await.unwrap() {
                result.unwrap();
            }
            context.wait_for_child_count(path, 0).await;
        }
    }
}

#[tokio::test]
async fn double_barrier_supports_consecutive_rounds_on_one_path() {
    let context = TestContext::new().await;
    let arrival_count = std::sync::atomic::AtomicUsize::new(0);
    let run_member = async |_| {
        let barrier = context.connect().await.double_barrier("/rounds", 4)?;
        for round in 1..=25 {
            arrival_count.fetch_add(1, std::sync::atomic::Ordering::SeqCst);
            let inside = barrier.enter().await?;
            assert_eq!(arrival_count.load(std::sync::atomic::Ordering::SeqCst), 4 * round);
            inside.leave().await?;
        }
        Ok::<_, zk_recipes::Error>(())
    };
    soon(try_join_all((0..4).map(run_member))).await.unwrap();
}

#[tokio::test]
async fn double_barrier_ignores_closed_sessions() {
    let context = TestContext::new().await;
    let closing_zk = context.connect().await;
    let barrier = context.zk.double_barrier("/b", 2).unwrap();
    let cancelled = spawn_enter(&barrier);
    context.wait_for_child_count("/b", 1).await;
    cancelled.abort();
    context.wait_for_child_count("/b", 0).await;

    let closing_barrier = closing_zk.double_barrier("/b", 2).unwrap();
    let (member, _closing_member) = soon(try_join(barrier.enter(), closing_barrier.enter())).await.unwrap();
    let leave_task = tokio::spawn(member.leave());
    closing_zk.close().await.unwrap();
    soon(leave_task).await.unwrap().unwrap();

    // All members are dropped without calling `leave`, so the `ready` node remains.
    drop(soon(try_join_all([barrier.enter(), barrier.enter()])).await.unwrap());
    eventually(async || context.get_children("/b").await == ["ready"]).await;
    let only_member = spawn_enter(&barrier);
    eventually(async || matches!(&context.get_children("/b").await[..], [name] if name != "ready")).await;
    assert!(!only_member.is_finished());
    drop(soon(barrier.enter()).await.unwrap());
    drop(soon(only_member).await.unwrap().unwrap());
}

#[tokio::test]
async fn double_barrier_ignores_expired_member_in_next_round() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let expiring = zk.double_barrier("/b", 2).unwrap();
    let healthy = context.zk.double_barrier("/b", 2).unwrap();
    let (expired_member, healthy_member) = soon(try_join(expiring.enter(), healthy.enter())).await.unwrap();
    proxy.expire_sessions().await.unwrap();
    soon(healthy_member.leave()).await.unwrap();
    zk.exists("/b").await.unwrap();

    let next_round = spawn_enter(&healthy);
    context.wait_for_child_count("/b", 1).await;
    soon(expired_member.leave()).await.unwrap();
    assert_eq!((context.get_children("/b").await.len(), next_round.is_finished()), (1, false));
    let _inside = soon(expiring.enter()).await.unwrap();
    drop(soon(next_round).await.unwrap().unwrap());
}

#[tokio::test]
async fn double_barrier_enter_survives_server_stall_during_ready_create() {
    let context = TestContext::with_cluster(Cluster::ensemble().await.unwrap()).await;
    for fault in [Fault::StallRequest, Fault::StallReply] {
        let path = format!("/{fault:?}");
        let first = spawn_enter(&context.zk.double_barrier(&path, 2).unwrap());
        context.wait_for_child_count(&path, 1).await;
        let [stalled, healthy] = [0, 1].map(|index| Proxy::new([context.cluster.address(index)]).unwrap());
        healthy.cut();
        let builder = Framework::builder(format!("{},{}", stalled.connect_string(), healthy.connect_string()));
        let zk = builder.session_timeout(millis(6_000)).connect().await.unwrap();
        healthy.heal();
        let trap = stalled.trap(fault, match_op(Op::Multi));
        let last = soon(zk.double_barrier(&path, 2).unwrap().enter()).await.unwrap();
        soon(trap.sprung()).await;
        let first = soon(first).await.unwrap().unwrap();
        soon(try_join(first.leave(), last.leave())).await.unwrap();
    }
}

#[tokio::test]
async fn double_barrier_tolerates_kazoo_member_leaving_before_ready_is_created() {
    let context = TestContext::new().await;
    let mut peer = start_kazoo(&context);
    soon(peer.run_command("set-barrier /started 0")).await;
    let (zk, proxy) = context.connect_via_proxy().await;
    proxy.delay(millis(50));
    // Names are random, and the order of leaving depends on them.
    for round in 0..6 {
        let path = format!("/round-{round}");
        let member = spawn_enter(&zk.double_barrier(&path, 2).unwrap());
        context.wait_for_child_count(&path, 1).await;
        peer.send_command(&format!("enter {path} 2\nleave - 0"));
        soon(soon(member).await.unwrap().unwrap().leave()).await.unwrap();
        assert_eq!(soon(peer.read_response()).await, "inside");
        assert_eq!(soon(peer.read_response()).await, "left");
    }
}

#[tokio::test]
async fn double_barrier_admits_more_members_than_required() {
    let context = TestContext::new().await;
    let barrier = context.zk.double_barrier("/b", 3).unwrap();
    let members = soon(try_join_all((0..5).map(|_| barrier.enter()))).await.unwrap();
    soon(try_join_all(members.into_iter().map(InsideBarrier::leave))).await.unwrap();
    context.wait_for_child_count("/b", 0).await;
}

#[tokio::test]
async fn double_barrier_admits_kazoo_member_that_watches_after_leave_starts() {
    let context = TestContext::new().await;
    let proxy = context.cluster.proxy().unwrap();
    proxy.delay(millis(50));
    let mut peer = Peer::python("tests/peers/kazoo_peer.py", &[&proxy.connect_string()]);
    for round in 0..6 {
        let path = format!("/round-{round}");
        peer.send_command(&format!("enter {path} 2\nleave - 0"));
        context.wait_for_child_count(&path, 1).await;
        let member = soon(context.zk.double_barrier(&path, 2).unwrap().enter()).await.unwrap();
        soon(member.leave()).await.unwrap();
        assert_eq!(soon(peer.read_response()).await, "inside");
        assert_eq!(soon(peer.read_response()).await, "left");
    }
}
