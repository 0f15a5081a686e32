//! The background check of watches. A server drops the event of a node that the client may not read.

use futures::future::try_join_all;
use zk_recipes::{Acl, AuthId, Fairness, Framework, LossCause, Mode, Permission};

use crate::support::*;

async fn delete_without_event(zk: &Framework, path: impl AsRef<str>) {
    zk.set_acl(&path, [Acl::new(Permission::ADMIN, AuthId::anyone())]).await.unwrap();
    zk.delete(&path).await.unwrap();
}

#[tokio::test]
async fn holders_detect_a_deletion_without_an_event_before_caches_are_checked() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_with_short_session().await;
    // Checking these caches alone takes longer than the timeout of `soon`.
    let _caches = try_join_all((0..2_000).map(|index| zk.node_cache(format!("/cached-{index}")))).await.unwrap();
    let guards = [
        zk.mutex("/mutex").unwrap().lock().await.unwrap(),
        zk.rw_lock("/rw-lock", Fairness::PhaseFair).unwrap().read().await.unwrap(),
        zk.semaphore("/semaphore", 2).unwrap().acquire().await.unwrap(),
        zk.election("/election").unwrap().campaign("a").await.unwrap().into(),
    ];
    wait_for_heartbeats(&proxy, 5).await;
    for guard in &guards {
        delete_without_event(&context.zk, guard.node()).await;
    }
    for guard in &guards {
        soon(guard.lost()).await;
        assert_eq!(guard.loss(), Some(LossCause::NodeDeleted));
    }
}

#[tokio::test]
async fn waiters_detect_a_deletion_without_an_event() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_with_short_session().await;
    let blocker = context.zk.create("/lock/a-__WRIT__").ephemeral().sequential().with_parents().await.unwrap();
    let waiter = context.enqueue("/lock", &zk.rw_lock("/lock", Fairness::StrictFifo).unwrap(), Mode::Write).await;
    let barrier = zk.barrier("/barrier").unwrap();
    barrier.set().await.unwrap();
    let barrier_wait = tokio::spawn(async move { barrier.wait().await });
    let _node = zk.persistent_node("/kept", "data").await.unwrap();
    let leadership = context.zk.election("/election").unwrap().campaign("a").await.unwrap();
    let leader = zk.election("/election").unwrap().follow().await.unwrap();
    wait_for_heartbeats(&proxy, 5).await;

    for path in [blocker.path.as_str(), "/barrier", "/kept", leadership.node().as_str()] {
        delete_without_event(&context.zk, path).await;
    }
    drop(waiter.wait_for_grant().await);
    soon(barrier_wait).await.unwrap().unwrap();
    eventually(async || context.zk.exists("/kept").await.unwrap().is_some()).await;
    soon(leader.wait_for(|leader| leader.id().is_none())).await.unwrap();
}
