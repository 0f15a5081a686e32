//! Round-robin between tenants.

use std::collections::BTreeSet;

use futures::future::join_all;
use zk_recipes::{Fairness, Mode};

use super::exclusive::{Recipe, Settings, take_next_result};
use crate::support::*;

#[tokio::test]
async fn tenants_are_served_round_robin_across_sessions() {
    let context = TestContext::new().await;
    let sessions = join_all((0..3).map(|_| context.connect())).await;
    join_all(Recipe::WITH_TENANTS.map(async |recipe| {
        let mut guard = soon(recipe.acquire(&context.zk, Settings::<Fairness>::default())).await.unwrap();
        recipe.wait_for_waiter_count(&context, 0).await;
        let mut waiters = Vec::new();
        for (index, (tenant, count)) in [("a", 30), ("b", 2), ("c", 3)].into_iter().enumerate() {
            for zk in sessions.iter().cycle().take(count) {
                let settings = Settings::<Fairness> { tenant: Some(tenant), ..Settings::default() };
                waiters.push((tenant, recipe.start_waiter(zk, settings)));
            }
            recipe.wait_for_waiter_count(&context, index + 1).await;
        }
        let mut order = String::new();
        for _ in 0..10 {
            // A local successor can be granted before the delete, and the old node would then count as a waiter.
            guard.release().await.unwrap();
            let (tenant, result) = take_next_result(&mut waiters).await;
            guard = result.unwrap();
            order += tenant;
            let tenant_count = BTreeSet::from_iter(waiters.iter().map(|(tenant, _)| tenant)).len();
            recipe.wait_for_waiter_count(&context, tenant_count).await;
        }
        assert_eq!(order, "abcabcacaa", "{recipe:?}");
    }))
    .await;
    // The remaining waiters were cancelled, most of them at their gate.
    eventually(async || context.cluster.ephemeral_count().await.unwrap() == 0).await;
}

#[tokio::test]
async fn priority_applies_within_a_tenant() {
    let context = TestContext::new().await;
    let recipe = Recipe::Mutex;
    let get_settings = |priority| Settings { policy: Fairness::PriorityFirst, priority, tenant: Some("a") };
    let mut guard = soon(recipe.acquire(&context.zk, get_settings(0))).await.unwrap();
    let gate_path = &format!("{}/tenants/a", recipe.get_path());
    let mut waiters = Vec::new();
    for priority in [1, 9, 5] {
        context.wait_for_child_count(gate_path, waiters.len()).await;
        waiters.push((priority, recipe.start_waiter(&context.connect().await, get_settings(priority))));
    }
    for expected in [9, 5, 1] {
        context.wait_for_child_count(gate_path, waiters.len()).await;
        drop(guard);
        let (priority, result) = take_next_result(&mut waiters).await;
        assert_eq!(priority, expected);
        guard = result.unwrap();
    }
}

#[tokio::test]
async fn readers_of_one_tenant_hold_concurrently() {
    let context = TestContext::new().await;
    let lock = context.zk.rw_lock("/lock", Fairness::StrictFifo).unwrap().with_tenant("a");
    let writer = lock.write().await.unwrap();
    let readers = [(); 5].map(|()| Waiter::start(&lock, Mode::Read));
    drop(writer);
    let guards = join_all(readers.map(Waiter::wait_for_grant)).await;
    assert!(lock.try_write().await.unwrap().is_none());
    assert_eq!(guards.len(), 5);
}

#[tokio::test]
async fn any_text_is_a_distinct_tenant() {
    let context = TestContext::new().await;
    let tenants = ["", "%", ".", "..", "%2E", "a/b", "a%2Fb", "é x", "line\r\n", "🦀", "x__WRIT__0000000001"];
    let mutex = context.zk.mutex("/lock").unwrap();
    let holder = mutex.lock().await.unwrap();
    let lock_once = async |tenant| mutex.clone().with_tenant(tenant).lock().await.map(drop);
    let check_names = async {
        eventually(async || mutex.participants().await.unwrap().len() == tenants.len() + 1).await;
        let names = context.get_children("/lock/tenants").await;
        assert!(
            ["%", "%25", "%2E%2E", "a%2Fb", "é x"].iter().all(|name| names.contains(&name.to_string())),
            "{names:?}"
        );
        drop(holder);
    };
    let (results, ()) = soon(async { tokio::join!(join_all(tenants.map(lock_once)), check_names) }).await;
    assert!(results.iter().all(Result::is_ok), "{results:?}");
}

#[tokio::test]
async fn tenant_proceeds_after_its_first_waiter_expires() {
    let context = TestContext::new().await;
    let recipe = Recipe::Mutex;
    let settings = Settings::<Fairness> { tenant: Some("a"), ..Settings::default() };
    let holder = soon(recipe.acquire(&context.zk, Settings::<Fairness>::default())).await.unwrap();
    let (zk, proxy) = context.connect_with_short_session().await;
    let _first = recipe.start_waiter(&zk, settings);
    recipe.wait_for_waiter_count(&context, 1).await;
    let second = recipe.start_waiter(&context.zk, settings);
    proxy.cut();
    drop(holder);
    second.wait_for_grant().await.release().await.unwrap();
}

#[tokio::test]
async fn tenant_leaves_no_node_except_the_persistent_path_of_a_kazoo_lock() {
    let context = TestContext::new().await;
    let kazoo_mutex = context.zk.mutex("/kazoo").unwrap().with_kazoo_names().with_tenant("a");
    kazoo_mutex.lock().await.unwrap().release().await.unwrap();
    context.wait_for_child_count("/kazoo", 0).await;
    context.zk.mutex("/lock").unwrap().with_tenant("a").lock().await.unwrap().release().await.unwrap();
    eventually(async || context.zk.exists("/lock").await.unwrap().is_none()).await;
    assert!(context.zk.exists("/kazoo").await.unwrap().is_some());
}
