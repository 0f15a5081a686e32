//! One interface to the four recipes that have a policy, each used as an exclusive lock.

use futures::future::{BoxFuture, select_all};
use zk_recipes::{Fairness, FairnessPolicy, Framework, Guard, Result};

use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Recipe {
    Mutex,
    RwLock,
    Semaphore,
    Election,
}

/// The settings of one contender.
#[derive(Clone, Copy, Default)]
pub struct Settings<'a, P = Fairness> {
    pub policy: P,
    pub priority: i32,
    /// An election has no tenants.
    pub tenant: Option<&'a str>,
}

impl Recipe {
    pub const ALL: [Self; 4] = [Self::Mutex, Self::RwLock, Self::Semaphore, Self::Election];
    pub const WITH_TENANTS: [Self; 3] = [Self::Mutex, Self::RwLock, Self::Semaphore];

    pub fn get_path(self) -> String {
        format!("/{self:?}")
    }

    /// Returns the parent of the waiters' nodes.
    pub fn get_queue_path(self) -> String {
        if self == Self::Semaphore { format!("{}/locks", self.get_path()) } else { self.get_path() }
    }

    pub fn acquire(self, zk: &Framework, settings: Settings<impl FairnessPolicy>) -> BoxFuture<'static, Result<Guard>> {
        let Settings { policy, priority, tenant } = settings;
        let path = self.get_path();
        match self {
            Self::Mutex => {
                let mutex = zk.mutex(path).unwrap().with_policy(policy).with_priority(priority);
                let mutex = tenant.into_iter().fold(mutex, |mutex, tenant| mutex.with_tenant(tenant));
                Box::pin(async move { mutex.lock().await })
            }
            Self::RwLock => {
                let lock = zk.rw_lock(path, policy).unwrap().with_priority(priority);
                let lock = tenant.into_iter().fold(lock, |lock, tenant| lock.with_tenant(tenant));
                Box::pin(async move { lock.write().await })
            }
            Self::Semaphore => {
                let semaphore = zk.semaphore(path, 1).unwrap().with_policy(policy).with_priority(priority);
                let semaphore = tenant.into_iter().fold(semaphore, |semaphore, tenant| semaphore.with_tenant(tenant));
                Box::pin(async move { semaphore.acquire().await })
            }
            Self::Election => {
                let election = zk.election(path).unwrap().with_policy(policy).with_priority(priority);
                Box::pin(async move { Ok(election.campaign("candidate").await?.into()) })
            }
        }
    }

    pub fn start_waiter(self, zk: &Framework, settings: Settings<impl FairnessPolicy>) -> Waiter {
        Waiter(tokio::spawn(self.acquire(zk, settings)))
    }

    /// Returns the number of waiters that are queued behind the holder, without those at a tenant's gate.
    pub async fn count_waiters(self, context: &TestContext) -> usize {
        let names = context.get_children(&self.get_queue_path()).await;
        let node_count = names.iter().filter(|name| *name != "tenants").count();
        node_count.saturating_sub(usize::from(self != Self::Semaphore))
    }

    pub async fn wait_for_waiter_count(self, context: &TestContext, count: usize) {
        eventually(async || self.count_waiters(context).await == count).await;
    }
}

/// Removes the first of `waiters` that finishes, and returns its label and its result.
pub async fn take_next_result<T>(waiters: &mut Vec<(T, Waiter)>) -> (T, Result<Guard>) {
    let (result, index, _) = soon(select_all(waiters.iter_mut().map(|(_, waiter)| &mut waiter.0))).await;
    (waiters.remove(index).0, result.unwrap())
}
