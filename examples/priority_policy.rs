//! A custom fairness policy, verified with `check_policy` and then used for a lock.

use zk_recipes::check::check_policy;
use zk_recipes::{BoxError, Contender, FairnessPolicy, Framework, Mode};
use zk_recipes_testkit::{Cluster, eventually};

/// Higher priority first, and equal priorities in order of arrival. Low priorities may starve.
struct Priority;

impl FairnessPolicy for Priority {
    fn name(&self) -> &str {
        "priority"
    }

    fn may_yield(&self, _: Mode) -> bool {
        true
    }

    fn yields_to(&self, waiter: &Contender, other: &Contender) -> bool {
        let has_precedence = other.priority() > waiter.priority()
            || (other.priority() == waiter.priority() && other.arrived_before(waiter));
        has_precedence && waiter.mode().conflicts_with(other.mode())
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    check_policy(Priority)?;

    let server = Cluster::single().await?;
    let zk = Framework::builder(server.connect_string()).connect().await?;
    let lock = zk.rw_lock("/printer", Priority)?;
    let holder = lock.write().await?;

    let mut jobs = tokio::task::JoinSet::new();
    for priority in [1, 9, 5] {
        let lock = lock.clone().with_priority(priority);
        jobs.spawn(async move { lock.write().await.map(|guard| (priority, guard)) });
    }
    eventually(async || lock.participants().await.is_ok_and(|queue| queue.len() == 4)).await;
    drop(holder);

    let mut order = Vec::new();
    while let Some(job) = jobs.join_next().await {
        let (priority, _guard) = job??;
        order.push(priority);
    }
    println!("granted by priority: {order:?}");
    assert_eq!(order, [9, 5, 1]);
    Ok(())
}
