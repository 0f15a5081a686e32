//! `Gate`: a lock that a caller holds only while it waits for another. A semaphore's turnstile and a tenant's lock are
//! gates.

use futures::future::OptionFuture;
use zk_recipes_engine::is_outranked;
use zk_recipes_policies::Mode;

use super::acquire::LockQueue;
use super::claim::Claim;
use super::contention::ContentionWatcher;
use crate::error::Result;

/// One caller's attempts to pass a gate.
///
/// The holder of a gate is still a waiter, so the policy must apply to it. If a preferred contender arrives, the holder
/// abandons its wait and queues for the gate again, with its original ticket.
pub(super) struct Gate {
    queue: LockQueue,
    mode: Mode,
    /// The last claim, if it was outranked or the acquire under it failed.
    retained_claim: Option<Claim>,
}

impl Gate {
    pub fn new(queue: LockQueue, mode: Mode) -> Self {
        Self { queue, mode, retained_claim: None }
    }

    pub async fn acquire_claim(&mut self) -> Result<Claim> {
        let retained_claim = self.retained_claim.take();
        self.queue.acquire_claim_directly(self.mode, retained_claim.as_ref()).await
    }

    /// Unlike a drop, waits until the retained claim's node is deleted.
    pub async fn release(self) -> Result<()> {
        OptionFuture::from(self.retained_claim.as_ref().map(Claim::release)).await.unwrap_or(Ok(()))
    }

    /// Awaits `acquire` under the gate's `claim`. Returns `None` if `claim` is lost or outranked first. The caller must
    /// then acquire another.
    pub async fn run_while_holding<T>(
        &mut self,
        claim: Claim,
        acquire: impl Future<Output = Result<T>>,
    ) -> Result<Option<T>> {
        let config = &self.queue.config;
        let watcher = config.may_yield(self.mode).then(|| ContentionWatcher::new(&claim));
        let is_claim_outranked = |names: &[&str], held: &str| is_outranked(names.iter().copied(), held, config);
        let outranked = OptionFuture::from(watcher.as_ref().map(|watcher| watcher.wait_until(is_claim_outranked)));
        let acquired = tokio::select! {
            biased;
            () = claim.wait_until_ended() => return Ok(None),
            Some(()) = outranked => None,
            acquired = acquire => Some(acquired),
        };
        let acquired = match acquired.transpose() {
            Ok(acquired) => acquired,
            Err(error) => {
                self.retained_claim = Some(claim);
                return Err(error);
            }
        };
        // The watch may not have reported a contender that arrived just before the grant.
        let is_preempted = match &watcher {
            Some(watcher) => acquired.is_none() || watcher.check_once(is_claim_outranked).await?,
            None => false,
        };
        if is_preempted {
            self.retained_claim = Some(claim);
            return Ok(None);
        }
        Ok(acquired)
    }
}
