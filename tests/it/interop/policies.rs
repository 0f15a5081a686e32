//! Priorities, tenants and keys on paths that are shared with a real Curator process.

use zk_recipes::{Error, Fairness, PriorityFirst};

use super::locks::start_curator;
use crate::lock::exclusive::{Recipe, Settings, take_next_result};
use crate::support::*;

fn format_acquire_command(recipe: Recipe, timeout_millis: u64) -> String {
    let path = recipe.get_path();
    match recipe {
        Recipe::Mutex => format!("mutex {path} {timeout_millis}"),
        Recipe::RwLock => format!("write {path} {timeout_millis}"),
        Recipe::Semaphore => format!("permit {path} {timeout_millis} 1"),
        Recipe::Election => format!("campaign {path} {timeout_millis}"),
    }
}

#[tokio::test]
async fn priorities_and_tenants_stay_exclusive_beside_curator() {
    let context = TestContext::new().await;
    let mut peer = start_curator(&context);
    for recipe in Recipe::ALL {
        assert_eq!(soon(peer.run_command(&format_acquire_command(recipe, 30_000))).await, "granted");
        let mut waiters = Vec::new();
        for (priority, tenant) in [(1, Some("a")), (9, None), (5, Some("b"))] {
            let settings = Settings { policy: Fairness::PriorityFirst, priority, tenant };
            waiters.push((priority, recipe.start_waiter(&context.zk, settings)));
            recipe.wait_for_waiter_count(&context, waiters.len()).await;
        }
        assert!(waiters.iter().all(|(_, waiter)| waiter.is_waiting()), "{recipe:?}");
        assert_eq!(soon(peer.run_command("release")).await, "released");

        let mut guard = None;
        for expected in [9, 5, 1] {
            drop(guard.take());
            let (priority, result) = take_next_result(&mut waiters).await;
            assert_eq!(priority, expected, "{recipe:?}");
            guard = Some(result.unwrap());
            assert_eq!(soon(peer.run_command(&format_acquire_command(recipe, 100))).await, "timeout");
            recipe.wait_for_waiter_count(&context, waiters.len()).await;
        }
        peer.send_command(&format_acquire_command(recipe, 30_000));
        recipe.wait_for_waiter_count(&context, 1).await;
        drop(guard);
        assert_eq!(soon(peer.read_response()).await, "granted");
        assert_eq!(soon(peer.run_command("release")).await, "released");
    }
}

#[tokio::test]
async fn curator_candidate_outranks_a_leader_with_a_negative_priority() {
    let context = TestContext::new().await;
    let mut peer = start_curator(&context);
    let election = context.zk.election("/leader").unwrap().with_policy(PriorityFirst).with_priority(-1);
    let leader = election.campaign("fallback").await.unwrap();
    assert_eq!(soon(peer.run_command("leader /leader")).await, "fallback");
    peer.send_command("campaign /leader 30000");
    soon(leader.outranked()).await;
    leader.resign().await.unwrap();
    assert_eq!(soon(peer.read_response()).await, "granted");
}

/// A write to the leader's node would consume the watch of Curator's candidate, which does not set it again.
#[tokio::test]
async fn revoking_a_leader_is_rejected_while_a_curator_candidate_watches_it() {
    let context = TestContext::new().await;
    let mut peer = start_curator(&context);
    let leader = context.zk.election("/leader").unwrap().campaign("ours").await.unwrap();
    peer.send_command("campaign /leader 30000");
    context.wait_for_child_count("/leader", 2).await;
    let participants = context.zk.participants("/leader").await.unwrap();
    let result = context.zk.revoke("/leader", &participants[0]).await;
    leader.resign().await.unwrap();
    assert_eq!(soon(peer.read_response()).await, "granted");
    assert_matches!(result, Err(Error::InvalidArgument(reason)) if reason.contains("LeaderLatch"));
}

#[tokio::test]
async fn plain_key_shares_its_lock_with_curator() {
    let context = TestContext::new().await;
    let mut peer = start_curator(&context);
    let locks = context.zk.keyed_mutex("/orders").unwrap();
    let guard = locks.lock("order-42").await.unwrap();
    assert_eq!(soon(peer.run_command("mutex /orders/order-42 100")).await, "timeout");
    guard.release().await.unwrap();
    assert_eq!(soon(peer.run_command("mutex /orders/order-42 30000")).await, "granted");
    assert!(locks.try_lock("order-42").await.unwrap().is_none());
    assert_eq!(soon(peer.run_command("release")).await, "released");
    soon(locks.lock("order-42")).await.unwrap().release().await.unwrap();
}
