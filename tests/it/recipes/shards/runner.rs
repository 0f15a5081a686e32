//! `Shards::run`, with members that are weighted, restart, fail or hang, and with an operator's changes.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::future::join_all;
use tokio::task::JoinHandle;
use zk_recipes::{
    Acl, AuthId, CancellationToken, Error, GuardState, LossCause, Permission, RetryForever, Shard, Shards, ZkPath,
};

use crate::support::*;

#[derive(Clone, Copy, PartialEq)]
enum Behavior {
    Cooperate,
    Hang,
    Fail,
}

#[derive(Clone, Default)]
struct Calls {
    /// Every call of a handler so far: its member's id, and its shard.
    entries: Arc<Mutex<Vec<(String, Shard)>>>,
    has_overlap: Arc<AtomicBool>,
}

struct Member {
    shutdown: CancellationToken,
    run: JoinHandle<Result<(), Error>>,
}

impl Calls {
    fn spawn_member(&self, shards: &Shards, id: &str, behavior: Behavior) -> Member {
        let calls = self.clone();
        let member_id = id.to_owned();
        let handler = move |shard: Shard, cancelled: CancellationToken| {
            // `run` would catch a failed assertion here.
            if calls.get_owners().contains_key(&shard.index()) {
                calls.has_overlap.store(true, Ordering::SeqCst);
            }
            calls.entries.lock().unwrap().push((member_id.clone(), shard));
            async move {
                match behavior {
                    Behavior::Cooperate => cancelled.cancelled().await,
                    Behavior::Hang => std::future::pending().await,
                    Behavior::Fail => return Err("expected failure".into()),
                }
                Ok(())
            }
        };
        let shutdown = CancellationToken::new();
        let token = shutdown.clone();
        let shards = shards.clone();
        let id = id.to_owned();
        let run = tokio::spawn(async move { shards.run(id, token, handler).await });
        Member { shutdown, run }
    }

    fn get_owners(&self) -> BTreeMap<usize, String> {
        let calls = self.entries.lock().unwrap();
        let held = calls.iter().filter(|(_, shard)| shard.state() != GuardState::Lost);
        held.map(|(id, shard)| (shard.index(), id.clone())).collect()
    }

    fn get_call_count(&self) -> usize {
        self.entries.lock().unwrap().len()
    }

    /// Waits until the members in `expected` hold those numbers of shards, and others hold none.
    async fn wait_for_sizes(&self, expected: &[(&str, usize)]) {
        let expected: BTreeMap<_, _> = expected.iter().map(|(id, size)| ((*id).to_owned(), *size)).collect();
        let count_by_member = || {
            let mut sizes = BTreeMap::new();
            for id in self.get_owners().into_values() {
                *sizes.entry(id).or_default() += 1;
            }
            sizes
        };
        eventually(async || count_by_member() == expected).await;
        assert!(!self.has_overlap.load(Ordering::SeqCst), "a shard has had two owners");
    }
}

impl Member {
    async fn stop(self) {
        self.shutdown.cancel();
        soon(self.run).await.unwrap().unwrap();
    }
}

#[tokio::test]
async fn shares_follow_weights_drains_and_resizes() {
    let context = TestContext::new().await;
    let calls = Calls::default();
    let shards = context.zk.shards("/s", 12).unwrap();
    let light = calls.spawn_member(&shards, "light", Behavior::Cooperate);
    let heavy_shards = context.connect().await.shards("/s", 12).unwrap().with_weight(2);
    let heavy = calls.spawn_member(&heavy_shards, "heavy", Behavior::Cooperate);
    calls.wait_for_sizes(&[("light", 4), ("heavy", 8)]).await;

    soon(shards.drain("heavy")).await.unwrap();
    assert!(!calls.get_owners().values().any(|id| id == "heavy"));
    assert_matches!(shards.drain("light").await, Err(Error::InvalidArgument(_)));
    assert_matches!(shards.drain("").await, Err(Error::InvalidArgument(_)));
    assert_matches!(shards.drain("unknown").await, Err(Error::NoNode { .. }));
    shards.undrain("heavy").await.unwrap();
    for shard_count in [12, 30, 3] {
        shards.resize(shard_count).await.unwrap();
        calls.wait_for_sizes(&[("light", shard_count / 3), ("heavy", shard_count / 3 * 2)]).await;
        eventually(async || calls.get_owners().into_keys().eq(0..shard_count)).await;
    }

    heavy.stop().await;
    let restarted = calls.spawn_member(&shards, "restarted", Behavior::Cooperate);
    light.stop().await;
    calls.wait_for_sizes(&[("restarted", 3)]).await;
    restarted.stop().await;
    let status = shards.get_status().await.unwrap();
    assert!(status.members.is_empty() && status.shards.iter().all(|shard| shard.owner.is_none()), "{status:?}");
}

#[tokio::test]
async fn rolling_restart_moves_no_shard_until_the_rebalance_delay_ends() {
    let context = TestContext::new().await;
    let calls = Calls::default();
    let shards = context.zk.shards("/s", 60).unwrap().with_rebalance_delay(Duration::from_hours(1));
    let members = ["a", "b", "c"].map(|id| (id, calls.spawn_member(&shards, id, Behavior::Cooperate)));
    calls.wait_for_sizes(&[("a", 20), ("b", 20), ("c", 20)]).await;
    let owners = calls.get_owners();
    let call_count = calls.get_call_count();
    let mut restarted = Vec::new();
    for (id, member) in members {
        member.stop().await;
        restarted.push(calls.spawn_member(&shards, id, Behavior::Cooperate));
        eventually(async || calls.get_owners() == owners).await;
    }
    assert_eq!(calls.get_call_count(), call_count + 60);

    join_all(restarted.into_iter().map(Member::stop)).await;
    let _new = calls.spawn_member(&shards.with_rebalance_delay(millis(300)), "new", Behavior::Cooperate);
    calls.wait_for_sizes(&[("new", 60)]).await;
}

#[tokio::test]
async fn member_whose_handlers_hang_or_fail_or_whose_lock_is_broken_loses_its_shards() {
    let context = TestContext::new().await;
    let check_behavior = async |path: &str, behavior| {
        let calls = Calls::default();
        let timeout = if behavior == Behavior::Hang { millis(200) } else { Duration::MAX };
        let shards = context.zk.shards(path, 4).unwrap().with_handover_timeout(timeout);
        let faulty = calls.spawn_member(&shards, "faulty", behavior);
        eventually(async || calls.get_call_count() >= 4).await;
        let healthy = calls.spawn_member(&shards, "healthy", Behavior::Cooperate);
        if behavior == Behavior::Cooperate {
            calls.wait_for_sizes(&[("faulty", 2), ("healthy", 2)]).await;
            let get_node = |(_, shard): &(String, Shard)| (shard.index() == 0).then(|| shard.node());
            let node = calls.entries.lock().unwrap().iter().find_map(get_node).unwrap();
            context.zk.delete(&node).await.unwrap();
        }
        calls.wait_for_sizes(&[("healthy", 4)]).await;
        eventually(async || shards.get_status().await.unwrap().members[0].is_unhealthy).await;
        let first_loss = calls.entries.lock().unwrap()[0].1.loss();
        assert_eq!(first_loss == Some(LossCause::HandoverTimeout), behavior == Behavior::Hang);
        faulty.stop().await;
        healthy.stop().await;
    };
    tokio::join!(
        check_behavior("/hanging", Behavior::Hang),
        check_behavior("/failing", Behavior::Fail),
        check_behavior("/broken", Behavior::Cooperate),
    );
}

#[tokio::test]
async fn forty_members_rebalance_although_the_first_member_is_partitioned() {
    let context = TestContext::new().await;
    let calls = Calls::default();
    let long_session = |builder: zk_recipes::FrameworkBuilder| builder.session_timeout(Duration::from_mins(5));
    let (first_zk, proxy) = context.connect_via_proxy_with(long_session).await;
    let _first = calls.spawn_member(&first_zk.shards("/s", 80).unwrap(), "00", Behavior::Cooperate);
    let ids: Vec<_> = (0..40).map(|number| format!("{number:02}")).collect();
    // Each handle has two connections, and a stock server permits 60 per host.
    let sessions = join_all((0..20).map(|_| context.connect())).await;
    let spawn_member = |(id, zk): (&String, &zk_recipes::Framework)| {
        calls.spawn_member(&zk.shards("/s", 80).unwrap(), id, Behavior::Cooperate)
    };
    let mut members: Vec<_> = ids[1..].iter().zip(sessions.iter().cycle()).map(spawn_member).collect();
    calls.wait_for_sizes(&ids.iter().map(|id| (id.as_str(), 2)).collect::<Vec<_>>()).await;

    proxy.stall(Direction::Both);
    members.pop().unwrap().stop().await;
    // The plan may give one of the two shards to the partitioned member.
    eventually(async || calls.get_owners().len() >= 79).await;
    proxy.heal();
    eventually(async || calls.get_owners().len() == 80).await;
}

#[tokio::test]
async fn member_that_cannot_join_gets_an_error() {
    let context = TestContext::new().await;
    let zk = &context.zk;
    let long_path = format!("/{}", "x".repeat(100));
    assert_matches!(zk.shards(&long_path, 10_000).unwrap().join("a").await, Err(Error::InvalidArgument(_)));
    assert_eq!(zk.exists(&long_path).await.unwrap(), None);
    let shards = zk.shards("/s", 2).unwrap();
    assert_matches!(shards.clone().with_weight(0).join("a").await, Err(Error::InvalidArgument(_)));
    assert_matches!(shards.resize(4).await, Err(Error::NoNode { .. }));

    let read_only = [Acl::new(Permission::READ, AuthId::anyone())];
    for (path, data) in [("/s/plan", "shards 2\n"), ("/s/locks", ""), ("/s/locks/1", "")] {
        zk.create("/s").if_absent().await.unwrap();
        zk.create(ZkPath::new(path).unwrap().parent().unwrap()).if_absent().await.unwrap();
        zk.create(path).data(data).acl(read_only.clone()).await.unwrap();
        let member = Calls::default().spawn_member(&shards, "a", Behavior::Cooperate);
        assert_matches!(soon(member.run).await.unwrap(), Err(Error::NoAuth { .. }));
        assert_eq!(context.get_children("/s/members").await, [""; 0]);
        zk.delete(path).await.unwrap();
    }
}

#[tokio::test]
async fn handler_that_releases_its_shard_and_hangs_is_dropped_before_its_next_call() {
    let context = TestContext::new().await;
    let shards = context.zk.shards("/s", 1).unwrap().with_handover_timeout(millis(300));
    let shutdown = CancellationToken::new();
    let mut previous_call = std::sync::Weak::new();
    let mut overlaps = Vec::new();
    let run = shards.run("a", shutdown.clone(), |shard, _| {
        overlaps.push(previous_call.strong_count());
        if overlaps.len() == 2 {
            shutdown.cancel();
        }
        let call = Arc::new(());
        previous_call = Arc::downgrade(&call);
        async move {
            let _call = call;
            shard.release().await?;
            std::future::pending().await
        }
    });
    soon(run).await.unwrap();
    assert_eq!(overlaps, [0, 0]);
}

#[tokio::test]
async fn wait_for_a_predecessor_does_not_time_out_during_an_outage() {
    let context = TestContext::new().await;
    context.zk.create("/s/members/a").ephemeral().with_parents().await.unwrap();
    let short_session = |builder: zk_recipes::FrameworkBuilder| builder.session_timeout(Duration::from_secs(2));
    let (zk, proxy) = context.connect_via_proxy_with(short_session).await;
    let zk = zk.with_retry_policy(RetryForever::new(millis(50)));
    let calls = Calls::default();
    let mut member = calls.spawn_member(&zk.shards("/s", 1).unwrap(), "a", Behavior::Cooperate);
    let is_node_read = |request: &Request| request.path == "/s/members/a" && request.op != Op::MultiRead;
    eventually(async || take_requests(&proxy).iter().any(is_node_read)).await;
    zk.sync("/").await.unwrap();
    proxy.cut();
    let outcome = tokio::time::timeout(zk.session_timeout() * 5 / 2, &mut member.run).await;
    assert_matches!(outcome, Err(_));
    context.zk.delete("/s/members/a").await.unwrap();
    proxy.heal();
    calls.wait_for_sizes(&[("a", 1)]).await;
}
