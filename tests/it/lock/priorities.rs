//! Policies and priorities on mutexes, semaphores and elections.

use std::sync::atomic::{AtomicUsize, Ordering};

use futures::future::join_all;
use futures::{FutureExt, StreamExt};
use zk_recipes::{Contender, Error, FairnessPolicy, Mode, PriorityFirst, PriorityWithAging, RankPolicy};

use super::exclusive::{Recipe, Settings, take_next_result};
use crate::support::*;

/// Queues waiters with `priorities` behind a holder, each in its own session. Returns their indexes in grant order.
async fn get_grant_order(
    context: &TestContext,
    recipe: Recipe,
    policy: impl FairnessPolicy + Clone,
    priorities: &[i32],
) -> Vec<usize> {
    let get_settings = |priority| Settings { policy: policy.clone(), priority, tenant: None };
    let mut guard = soon(recipe.acquire(&context.zk, get_settings(0))).await.unwrap();
    recipe.wait_for_waiter_count(context, 0).await;
    let mut waiters = Vec::new();
    for (index, priority) in priorities.iter().enumerate() {
        waiters.push((index, recipe.start_waiter(&context.connect().await, get_settings(*priority))));
        recipe.wait_for_waiter_count(context, waiters.len()).await;
    }
    let mut order = Vec::new();
    while !waiters.is_empty() {
        drop(guard);
        let (index, result) = take_next_result(&mut waiters).await;
        guard = result.unwrap();
        order.push(index);
        recipe.wait_for_waiter_count(context, waiters.len()).await;
    }
    guard.release().await.unwrap();
    order
}

#[tokio::test]
async fn every_recipe_grants_in_policy_order() {
    let context = TestContext::new().await;
    join_all(Recipe::ALL.map(async |recipe| {
        let priorities = [1, 1, 9, -3, 5, 9];
        let order = get_grant_order(&context, recipe, PriorityFirst, &priorities).await;
        assert_eq!(order, [2, 5, 4, 0, 1, 3], "{recipe:?}");

        let earliest_deadline_first = RankPolicy::new("deadline", |contender: &Contender| contender.priority());
        let order = get_grant_order(&context, recipe, earliest_deadline_first, &priorities).await;
        assert_eq!(order, [3, 0, 1, 4, 2, 5], "{recipe:?}");
    }))
    .await;
}

#[tokio::test]
async fn aging_grants_an_old_waiter_before_late_higher_priorities() {
    let context = TestContext::new().await;
    join_all(Recipe::ALL.map(async |recipe| {
        let priorities = [[0].as_slice(), &[1; 10]].concat();
        let order = get_grant_order(&context, recipe, PriorityWithAging::new(8), &priorities).await;
        let bypass_count = order.iter().position(|index| *index == 0).unwrap();
        assert!((1..8).contains(&bypass_count), "{recipe:?}: {order:?}");
    }))
    .await;
}

#[tokio::test]
async fn forty_sessions_with_priorities_and_tenants_exclude_each_other() {
    let context = TestContext::new().await;
    let sessions = join_all((0..40).map(|_| context.connect())).await;
    for recipe in Recipe::ALL {
        let holder_count = AtomicUsize::new(0);
        let run_cycles = async |(index, zk)| {
            let tenant = ["a", "b", "c"].get(index % 4).copied();
            let settings = Settings { policy: PriorityWithAging::new(20), priority: index as i32 % 7, tenant };
            for _ in 0..3 {
                let guard = recipe.acquire(zk, settings).await.unwrap();
                assert_eq!(holder_count.fetch_add(1, Ordering::SeqCst), 0, "{recipe:?}");
                tokio::task::yield_now().await;
                holder_count.fetch_sub(1, Ordering::SeqCst);
                guard.release().await.unwrap();
            }
        };
        soon(join_all(sessions.iter().enumerate().map(run_cycles))).await;
    }
    eventually(async || context.cluster.ephemeral_count().await.unwrap() == 0).await;
}

#[tokio::test]
async fn leader_is_outranked_only_by_a_preferred_candidate_and_observers_see_only_leaders() {
    let context = TestContext::new().await;
    let campaign = async |id: &'static str, priority| {
        let election = context.connect().await.election("/leader").unwrap().with_policy(PriorityFirst);
        Waiter(tokio::spawn(async move { Ok(election.with_priority(priority).campaign(id).await?.into()) }))
    };
    let (zk, proxy) = context.connect_with_short_session().await;
    let leader =
        zk.election("/leader").unwrap().with_policy(PriorityFirst).with_priority(2).campaign("first").await.unwrap();
    let observer = context.zk.election("/leader").unwrap();
    let mut observed = observer.follow().await.unwrap().stream();
    let mut outranked = tokio::spawn(leader.outranked());

    let _lower = campaign("lower", 1).await;
    let _equal = campaign("equal", 2).await;
    context.wait_for_child_count("/leader", 3).await;
    proxy.take_requests();
    wait_for_heartbeats(&proxy, 2).await;
    assert!((&mut outranked).now_or_never().is_none());

    let _higher = campaign("higher", 3).await;
    soon(outranked).await.unwrap();
    let highest = campaign("highest", 4).await;
    context.wait_for_child_count("/leader", 5).await;
    soon(leader.outranked()).await;
    assert_eq!(observer.leader().await.unwrap().as_deref(), Some("first"));
    assert_eq!(observer.candidates().await.unwrap()[..2], ["first", "highest"]);

    leader.resign().await.unwrap();
    let _successor = highest.wait_for_grant().await;
    let mut ids = Vec::new();
    while ids.last().is_none_or(|id| id != "highest") {
        ids.push(soon(observed.next()).await.unwrap().id().unwrap().to_owned());
    }
    assert!(ids.iter().all(|id| id == "first" || id == "highest"), "{ids:?}");
}

#[tokio::test]
async fn outranked_resolves_when_a_fifo_leader_is_lost() {
    let context = TestContext::new().await;
    let leader = context.zk.election("/leader").unwrap().campaign("first").await.unwrap();
    let mut outranked = Box::pin(leader.outranked());
    assert!((&mut outranked).now_or_never().is_none());
    context.zk.delete(leader.node()).await.unwrap();
    soon(outranked).await;
}

#[tokio::test]
async fn invalid_policy_name_fails_the_acquire() {
    let context = TestContext::new().await;
    for recipe in [Recipe::Mutex, Recipe::Semaphore, Recipe::Election] {
        let policy = RankPolicy::new("Earliest/First", Contender::priority);
        let result = recipe.acquire(&context.zk, Settings { policy, priority: 0, tenant: None }).await;
        assert_matches!(result, Err(Error::InvalidArgument(reason)) if reason.contains("\"Earliest/First\""));
    }
}

/// Higher priority first, except that a contender that is 50 tickets older always has precedence.
#[derive(Clone, Copy)]
struct CyclicPolicy;

impl FairnessPolicy for CyclicPolicy {
    fn name(&self) -> &str {
        "cyclic"
    }

    fn may_yield(&self, _: Mode) -> bool {
        true
    }

    fn yields_to(&self, waiter: &Contender, other: &Contender) -> bool {
        let is_by_arrival = waiter.ticket().abs_diff(other.ticket()) >= 50 || waiter.priority() == other.priority();
        if is_by_arrival { other.arrived_before(waiter) } else { other.priority() > waiter.priority() }
    }
}

#[tokio::test]
async fn cyclic_policy_fails_an_acquire_and_grants_the_others() {
    let context = TestContext::new().await;
    for has_separate_sessions in [true, false] {
        join_all(Recipe::ALL.map(async |recipe| {
            let get_settings = |priority| Settings { policy: CyclicPolicy, priority, tenant: None };
            let holder = soon(recipe.acquire(&context.zk, get_settings(9))).await.unwrap();
            recipe.wait_for_waiter_count(&context, 0).await;
            let mut waiters = Vec::new();
            for priority in 0..3 {
                recipe.wait_for_waiter_count(&context, waiters.len()).await;
                for _ in 0..30 {
                    let filler = format!("{}/filler", recipe.get_queue_path());
                    context.zk.create(&filler).with_parents().await.unwrap();
                    context.zk.delete(&filler).await.unwrap();
                }
                let zk = if has_separate_sessions { context.connect().await } else { context.zk.clone() };
                waiters.push((priority, recipe.start_waiter(&zk, get_settings(priority))));
            }
            let has_failed = || waiters.iter().any(|(_, waiter)| !waiter.is_waiting());
            eventually(async || has_failed() || recipe.count_waiters(&context).await == 3).await;

            drop(holder);
            let mut errors = Vec::new();
            while !waiters.is_empty() {
                errors.extend(take_next_result(&mut waiters).await.1.err());
            }
            // Several sessions may find the cycle at the same time.
            assert!(errors.len() == 1 || (has_separate_sessions && errors.len() > 1), "{recipe:?}: {errors:?}");
            for error in errors {
                assert_matches!(&error, Error::PolicyCycle { cycle, .. } if cycle.len() == 3);
                assert_eq!(error.to_string().matches("yields to (write, ticket ").count(), 3, "{error}");
            }
            soon(recipe.acquire(&context.zk, get_settings(0))).await.unwrap().release().await.unwrap();
        }))
        .await;
    }
}

#[tokio::test]
async fn cyclic_policy_fails_a_local_caller_of_a_cached_lock() {
    struct EachYields;

    impl FairnessPolicy for EachYields {
        fn name(&self) -> &str {
            "eachyields"
        }

        fn may_yield(&self, _: Mode) -> bool {
            true
        }

        fn yields_to(&self, _: &Contender, _: &Contender) -> bool {
            true
        }
    }

    let context = TestContext::new().await;
    let mutex = context.zk.mutex("/lock").unwrap().with_policy(EachYields).with_caching(millis(60_000));
    let results = soon(join_all([(); 2].map(async |()| mutex.lock().await.map(drop)))).await;
    assert_matches!(&results[..], [Ok(()), Err(Error::PolicyCycle { .. })] | [Err(Error::PolicyCycle { .. }), Ok(())]);
}
