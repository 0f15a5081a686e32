//! A worker's acquires with random priorities and tenants.

use std::time::Duration;

use tokio::time::timeout;
use zk_recipes::{Contender, Error, FairnessPolicy, Framework, Guard, Mode, PriorityWithAging};

const PRIORITY_COUNT: i32 = 3;
const TICKETS_PER_PRIORITY: u32 = 10;
/// How long a leader waits to be outranked before its hold is recorded.
const OUTRANKED_TIMEOUT: Duration = Duration::from_millis(30);

/// Priority 0 yields to 1, 1 to 2, and 2 to 0.
struct CyclicPolicy;

impl FairnessPolicy for CyclicPolicy {
    fn name(&self) -> &str {
        "cyclic"
    }

    fn may_yield(&self, _: Mode) -> bool {
        true
    }

    fn yields_to(&self, waiter: &Contender, other: &Contender) -> bool {
        (waiter.priority() + 1) % PRIORITY_COUNT == other.priority()
    }
}

fn pick_priority() -> i32 {
    fastrand::i32(0..PRIORITY_COUNT)
}

fn pick_tenant() -> String {
    fastrand::u8(..3).to_string()
}

pub async fn acquire_lock(zk: &Framework, path: &str) -> Result<Guard, Error> {
    let lock = zk.rw_lock(path, PriorityWithAging::new(TICKETS_PER_PRIORITY))?;
    let lock = lock.with_priority(pick_priority()).with_tenant(pick_tenant());
    if fastrand::u8(..4) == 0 { lock.read().await } else { lock.write().await }
}

pub async fn acquire_permit(zk: &Framework, path: &str, permits: usize) -> Result<Guard, Error> {
    let semaphore = zk.semaphore(path, permits)?.with_policy(PriorityWithAging::new(TICKETS_PER_PRIORITY));
    semaphore.with_priority(pick_priority()).with_tenant(pick_tenant()).acquire().await
}

pub async fn campaign(zk: &Framework, path: &str, worker: usize) -> Result<Guard, Error> {
    let election = zk.election(path)?.with_policy(PriorityWithAging::new(TICKETS_PER_PRIORITY));
    let leadership = election.with_priority(pick_priority()).campaign(worker.to_string()).await?;
    let _ = timeout(OUTRANKED_TIMEOUT, leadership.outranked()).await;
    Ok(leadership.into())
}

pub async fn acquire_cyclic_mutex(zk: &Framework, path: &str) -> Result<Guard, Error> {
    loop {
        match zk.mutex(path)?.with_policy(CyclicPolicy).with_priority(pick_priority()).lock().await {
            Err(Error::PolicyCycle { .. }) => {}
            result => return result,
        }
    }
}
