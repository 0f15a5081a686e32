//! Contention notifications and loss causes.

use futures::FutureExt;
use zk_recipes::{Fairness, Guard, LossCause, Mode};

use crate::interop::locks::start_curator;
use crate::support::*;

#[tokio::test]
async fn contended_resolves_only_for_blocked_waiters() {
    let context = TestContext::new().await;
    for_each_policy(async |policy, path| {
        let (zk, proxy) = context.connect_with_short_session().await;
        let lock = zk.rw_lock(path, policy).unwrap();
        let other = context.zk.rw_lock(path, policy).unwrap();
        let reader = lock.read().await.unwrap();
        wait_for_heartbeats(&proxy, 2).await;
        assert_eq!(wait_for_heartbeats(&proxy, 2).await, [], "no requests are expected before `contended` is called");

        let contended = tokio::spawn(reader.contended());
        let second = other.read().await.unwrap();
        drop(other.read().await.unwrap());
        wait_for_heartbeats(&proxy, 2).await;
        assert!(!contended.is_finished());
        let writer = Waiter::start(&other, Mode::Write);
        soon(contended).await.unwrap();
        soon(second.contended()).await;
        drop((reader, second));

        let writer = writer.wait_for_grant().await;
        let _reader = Waiter::start(&lock, Mode::Read);
        soon(writer.contended()).await;
    })
    .await;
}

#[tokio::test]
async fn contended_resolves_for_leaders_and_permits_after_reconnect() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_with_short_session().await;
    let leader = zk.election("/leader").unwrap().campaign("a").await.unwrap();
    let permit = zk.semaphore("/permits", 2).unwrap().acquire().await.unwrap();
    let contended_tasks = [leader.contended(), permit.contended()].map(tokio::spawn);
    let election = context.zk.election("/leader").unwrap();
    let semaphore = context.zk.semaphore("/permits", 2).unwrap();
    let _last_permit = semaphore.acquire().await.unwrap();
    disconnect(&zk, &proxy).await;
    proxy.heal();
    wait_for_heartbeats(&proxy, 2).await;
    assert!(!contended_tasks.iter().any(|task| task.is_finished()));

    let _waiters = [
        Waiter(tokio::spawn(async move { election.campaign("b").await.map(Guard::from) })),
        Waiter(tokio::spawn(async move { semaphore.acquire().await })),
    ];
    soon(futures::future::try_join_all(contended_tasks)).await.unwrap();
    assert_eq!((leader.loss(), permit.loss()), (None, None));
}

#[tokio::test]
async fn contended_resolves_for_curator_reader_blocked_by_downgraded_holder() {
    let context = TestContext::new().await;
    let mut peer = start_curator(&context);
    let lock = context.zk.rw_lock("/lock", Fairness::default()).unwrap();
    let mut guard = lock.write().await.unwrap();
    guard.downgrade().await.unwrap();
    peer.send_command("read /lock 30000");
    soon(guard.contended()).await;
    drop(guard);
    assert_eq!(soon(peer.read_response()).await, "granted");
}

#[tokio::test]
async fn guard_reports_loss_cause() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_with_short_session().await;
    let lock = async |path| zk.mutex(path).unwrap().lock().await.unwrap();
    let wait_for_loss = async |guard: &Guard| soon(guard.contended().map(|()| guard.loss())).await;

    let deleted = lock("/deleted").await;
    assert_eq!((deleted.path().as_str(), deleted.loss()), ("/deleted", None));
    context.zk.delete(deleted.node()).await.unwrap();
    assert_eq!(wait_for_loss(&deleted).await, Some(LossCause::NodeDeleted));

    let lapsed = lock("/lapsed").await;
    proxy.stall(Direction::Both);
    assert_eq!(wait_for_loss(&lapsed).await, Some(LossCause::LeaseLapsed));
    proxy.heal();

    let closed = lock("/closed").await;
    zk.close().await.unwrap();
    let causes = [&deleted, &lapsed, &closed].map(|guard| guard.loss().unwrap());
    assert_eq!(causes, [LossCause::NodeDeleted, LossCause::LeaseLapsed, LossCause::Closed]);
}
