//! Queues the same waiters for a mutex under several settings, and prints the order in which they are granted.

use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::sleep;
use zk_recipes::{BoxError, Framework, Mutex, PriorityFirst, PriorityWithAging};
use zk_recipes_testkit::eventually;

/// The tenant and the priority of each waiter, in order of arrival.
const WAITERS: [(&str, i32); 9] =
    [("a", 0), ("a", 0), ("a", 1), ("a", 0), ("a", 0), ("b", 2), ("b", 0), ("c", 1), ("c", 2)];
const TICKETS_PER_PRIORITY: u32 = 4;
/// Long enough for the holder's tenant to queue its next waiter.
const HOLD_DURATION: Duration = Duration::from_millis(30);

/// Applies a waiter's tenant or priority to its mutex.
type Configure = fn(Mutex, &str, i32) -> Mutex;

pub async fn print_grant_orders(servers: &str) -> Result<(), BoxError> {
    let zk = Framework::builder(servers).connect().await?;
    let variants: [(&str, Configure); 4] = [
        ("fifo", |mutex, _, _| mutex),
        ("priority-first", |mutex, _, priority| mutex.with_policy(PriorityFirst).with_priority(priority)),
        ("priority-with-aging", |mutex, _, priority| {
            mutex.with_policy(PriorityWithAging::new(TICKETS_PER_PRIORITY)).with_priority(priority)
        }),
        ("tenants", |mutex, tenant, _| mutex.with_tenant(tenant)),
    ];
    println!(
        "\n{} waiters queue for a mutex. b2 is one of tenant b, with priority 2. They are granted:\n",
        WAITERS.len()
    );
    for (label, configure) in variants {
        let order = collect_grant_order(&zk, &format!("/order/{label}"), configure).await?;
        println!("{label:<21}{}", order.join(" "));
    }
    Ok(zk.close().await?)
}

async fn collect_grant_order(zk: &Framework, path: &str, configure: Configure) -> Result<Vec<String>, BoxError> {
    let holder = zk.mutex(path)?.lock().await?;
    let mut tasks = JoinSet::new();
    for (index, (tenant, priority)) in WAITERS.into_iter().enumerate() {
        let id = index.to_string();
        let mutex = configure(zk.mutex(path)?, tenant, priority).with_holder_data(&id);
        tasks.spawn(async move { mutex.lock().await.map(|guard| (format!("{tenant}{priority}"), guard)) });
        let gate_path = format!("{path}/tenants/{tenant}");
        eventually(async || is_queued(zk, path, &id).await || is_queued(zk, &gate_path, &id).await).await;
    }
    drop(holder);
    let mut order = Vec::new();
    while let Some(result) = tasks.join_next().await {
        let (label, _guard) = result??;
        order.push(label);
        sleep(HOLD_DURATION).await;
    }
    Ok(order)
}

async fn is_queued(zk: &Framework, path: &str, id: &str) -> bool {
    zk.participants(path).await.is_ok_and(|queue| queue.iter().any(|participant| participant.data == id.as_bytes()))
}
