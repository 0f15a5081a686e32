//! Leader election.

use zk_recipes::{ConnectionState, Election, Error, GuardState, Leader, Watch};

use crate::interop::locks::start_curator;
use crate::support::*;

async fn spawn_candidate(election: &Election, id: &'static str) -> Waiter {
    let candidate = election.clone();
    let waiter = Waiter(tokio::spawn(async move { Ok(candidate.campaign(id).await?.into()) }));
    eventually(async || election.candidates().await.unwrap().iter().any(|candidate| candidate == id)).await;
    waiter
}

#[track_caller]
fn wait_for_leader(leader_watch: &Watch<Leader>, id: Option<&str>) -> impl Future<Output = ()> {
    soon(async move { drop(leader_watch.wait_for(|leader| leader.id() == id && !leader.is_stale()).await.unwrap()) })
}

#[tokio::test]
async fn candidates_lead_in_order_and_observer_follows() {
    let context = TestContext::new().await;
    let (observer, proxy) = context.connect_via_proxy().await;
    let election = context.zk.election("/e").unwrap();
    let leader_watch = observer.election("/e").unwrap().follow().await.unwrap();
    assert_eq!((election.leader().await.unwrap(), leader_watch.get().id()), (None, None));
    let first = election.campaign("a").await.unwrap();
    wait_for_leader(&leader_watch, Some("a")).await;
    let withdrawn = spawn_candidate(&election, "b").await;
    let second = spawn_candidate(&context.connect().await.election("/e").unwrap(), "c").await;
    assert_eq!(election.candidates().await.unwrap(), ["a", "b", "c"]);
    drop(withdrawn);
    context.wait_for_child_count("/e", 2).await;

    first.transaction().create("/fenced-write", "").await.unwrap();
    let token = first.token();
    proxy.cut();
    soon(leader_watch.wait_for(Leader::is_stale)).await.unwrap();
    first.resign().await.unwrap();
    let second = second.wait_for_grant().await;
    assert!(second.token() > token);
    proxy.heal();
    wait_for_leader(&leader_watch, Some("c")).await;
    drop(second);
    wait_for_leader(&leader_watch, None).await;
}

#[tokio::test]
async fn leadership_survives_short_disconnect() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let leader = zk.election("/e").unwrap().campaign("a").await.unwrap();
    let competitor = spawn_candidate(&context.zk.election("/e").unwrap(), "b").await;
    disconnect(&zk, &proxy).await;
    proxy.heal();
    wait_for_state(&zk, ConnectionState::Reconnected).await;
    eventually(async || leader.state() != GuardState::Doubtful).await;
    assert_eq!((leader.state(), competitor.is_waiting()), (GuardState::Held, true));
}

#[tokio::test]
async fn restart_longer_than_session_timeout_never_yields_two_leaders() {
    let mut context = TestContext::new().await;
    let zk = context.builder().session_timeout(SHORT_SESSION_TIMEOUT).connect().await.unwrap();
    let election = zk.election("/e").unwrap();
    let old_leader = election.campaign("old").await.unwrap();
    context.cluster.stop(0).await.unwrap();
    wait_for_state(&zk, ConnectionState::Lost).await;
    assert_matches!(old_leader.resign().await, Err(Error::Lost { .. }));
    context.cluster.restart(0).await.unwrap();

    let competitor = spawn_candidate(&context.zk.election("/e").unwrap(), "competitor").await;
    let second_campaign = Waiter(tokio::spawn(async move { Ok(election.campaign("again").await?.into()) }));
    let competitor = competitor.wait_for_grant().await;
    eventually(async || context.zk.election("/e").unwrap().candidates().await.unwrap() == ["competitor", "again"])
        .await;
    assert!(second_campaign.is_waiting());
    drop(competitor);
    let _leader = second_campaign.wait_for_grant().await;
    let session_id = zk.with_client(async |client| client.session_id().0).await.unwrap();
    assert_eq!(
        context.zk.get(context.get_contender_path("/e", 0).await).await.unwrap().stat.ephemeral_owner,
        session_id
    );
}

#[tokio::test]
async fn election_interoperates_with_curator_leader_latch() {
    let context = TestContext::new().await;
    let mut peer = start_curator(&context);
    let election = context.zk.election("/e").unwrap();
    let leader = election.campaign("rust").await.unwrap();
    assert_eq!(soon(peer.run_command("leader /e")).await, "rust");
    assert_eq!(soon(peer.run_command("campaign /e 300")).await, "timeout");
    context.wait_for_child_count("/e", 1).await;
    peer.send_command("campaign /e 30000");
    eventually(async || election.candidates().await.unwrap() == ["rust", "curator"]).await;
    leader.resign().await.unwrap();
    assert_eq!(soon(peer.read_response()).await, "granted");
    let waiter = spawn_candidate(&election, "rust").await;
    assert_eq!((election.leader().await.unwrap().as_deref(), waiter.is_waiting()), (Some("curator"), true));
    soon(peer.run_command("release")).await;
    drop(waiter.wait_for_grant().await);
}

#[tokio::test]
async fn revoked_leader_retains_its_id() {
    let context = TestContext::new().await;
    let election = context.connect().await.election("/e").unwrap();
    let observer = context.zk.election("/e").unwrap();
    let leadership = election.campaign("a").await.unwrap();
    context.zk.revoke("/e", &context.zk.participants("/e").await.unwrap()[0]).await.unwrap();
    assert_eq!(observer.leader().await.unwrap().as_deref(), Some("a"));
    assert_eq!(observer.candidates().await.unwrap(), ["a"]);
    assert_eq!(observer.follow().await.unwrap().get().id(), Some("a"));
    soon(leadership.revoked()).await;
}
