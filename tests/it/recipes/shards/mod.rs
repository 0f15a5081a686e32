//! Shards.

mod runner;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use tokio::task::JoinSet;
use zk_recipes::{Error, Framework, GuardState};

use crate::support::*;

const SHARD_COUNT: usize = 12;

#[derive(Default)]
struct Ownership {
    owners: BTreeMap<usize, (&'static str, Arc<zk_recipes::Shard>)>,
    grant_count: usize,
}

/// Joins as `id`, and holds each shard until it is contended. Dropping the result stops the member.
async fn spawn_member(zk: &Framework, id: &'static str, ownership: &Arc<Mutex<Ownership>>) -> JoinSet<()> {
    let mut shard_stream = zk.shards("/s", SHARD_COUNT).unwrap().join(id).await.unwrap();
    let ownership = ownership.clone();
    let mut task = JoinSet::new();
    task.spawn(async move {
        while let Some(shard) = shard_stream.next().await {
            let index = shard.index();
            let token = shard.token();
            let contended = shard.contended();
            let ownership = ownership.clone();
            let mut state = ownership.lock().unwrap();
            state.grant_count += 1;
            if let Some((_, previous)) = state.owners.insert(index, (id, Arc::new(shard))) {
                assert!(previous.state() == GuardState::Lost && previous.token() < token, "{previous:?}");
            }
            drop(state);
            tokio::spawn(async move {
                contended.await;
                ownership
                    .lock()
                    .unwrap()
                    .owners
                    .retain(|_, (_, shard)| (shard.index(), shard.token()) != (index, token));
            });
        }
    });
    task
}

#[tokio::test]
async fn shards_are_balanced_with_minimal_moves() {
    let context = TestContext::new().await;
    let ownership = Arc::<Mutex<Ownership>>::default();
    let wait_for_balance = async |members: &[&str], expected_grant_count: usize| {
        let count_shards = |id| ownership.lock().unwrap().owners.values().filter(|(owner, _)| owner == id).count();
        eventually(async || members.iter().all(|id| count_shards(id) == SHARD_COUNT / members.len())).await;
        assert_eq!(std::mem::take(&mut ownership.lock().unwrap().grant_count), expected_grant_count, "{members:?}");
    };
    let b = context.connect().await;
    let (c, proxy) = context.connect_with_short_session().await;
    let _b = spawn_member(&b, "b", &ownership).await;
    wait_for_balance(&["b"], 12).await;
    let _c = spawn_member(&c, "c", &ownership).await;
    wait_for_balance(&["b", "c"], 6).await;
    let a = spawn_member(&context.zk, "a", &ownership).await;
    wait_for_balance(&["a", "b", "c"], 4).await;
    assert_matches!(context.zk.shards("/s", 5).unwrap().join("d").await, Err(Error::InvalidArgument(_)));

    drop(a);
    wait_for_balance(&["b", "c"], 4).await;
    proxy.cut();
    wait_for_balance(&["b"], 6).await;
    proxy.heal();
    wait_for_balance(&["b", "c"], 6).await;
}

#[tokio::test]
async fn shard_moves_after_owner_releases_it_or_if_still_in_stream() {
    let context = TestContext::new().await;
    let shards = context.zk.shards("/s", 4).unwrap();
    let mut old = shards.join("old").await.unwrap();
    let mut held = BTreeMap::new();
    while held.len() < 4 {
        held.extend(soon(old.next()).await.map(|shard| (shard.index(), shard)));
    }
    // Shard 2 is granted again, and remains in the stream.
    held.remove(&2).unwrap().release().await.unwrap();
    context.wait_for_child_count("/s/locks/2", 1).await;

    let zk = context.connect().await;
    let mut new = zk.shards("/s", 4).unwrap().join("new").await.unwrap();
    let first = soon(new.next()).await.unwrap();
    soon(held[&3].contended()).await;
    held[&3].transaction().create("/checkpoint", "").await.unwrap();
    held.remove(&3);
    assert_eq!((first.index(), soon(new.next()).await.unwrap().index()), (2, 3));

    zk.close().await.unwrap();
    eventually(async || new.next().await.is_none()).await;
    drop(held);
    old.leave().await.unwrap();
    assert_matches!(context.zk.shards("/s", 1).unwrap().join("old").await, Err(Error::InvalidArgument(_)));
    context.zk.delete("/s/plan").await.unwrap();
    let mut rejoined = context.zk.shards("/s", 1).unwrap().join("old").await.unwrap();
    assert_eq!(soon(rejoined.next()).await.unwrap().index(), 0);
}
