//! The queue that keeps optimistic writers from starving each other.
//!
//! An update that keeps conflicting registers as a waiter, in a container below the node. Other updates see that child
//! in the stat that they read anyway, and wait for the earlier waiters. The queue only orders attempts: the version
//! check of each write keeps updates correct, so any failure here falls back to attempts with backoff.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::sync::{Mutex, OwnedMutexGuard};

use crate::recipes::barrier::wait_until_deleted;
use crate::recipes::listing::list_children;
use crate::time::sleep;
use crate::{Error, Framework, RECEIPT_CONTAINER, Result, ZkPath};

/// How long the first waiter may block the others. Its process may be paused, or its future not polled.
const STALL_TIMEOUT: Duration = Duration::from_secs(1);
const SEQUENCE_DIGITS: usize = 10;

/// One update's view of the queue.
pub(super) struct WaiterQueue<'a> {
    zk: &'a Framework,
    container: ZkPath,
    entry: Option<Entry>,
    /// Whether the node's ACL or kind rules the queue out.
    is_unavailable: bool,
}

/// Lets one update of a handle at a time register, so that the queue has at most one node per session.
#[derive(Default)]
struct LocalGate {
    mutex: Arc<Mutex<()>>,
    acquire_count: AtomicU64,
}

/// A registration. Dropping it deletes its node in the background.
struct Entry {
    zk: Framework,
    container: ZkPath,
    node: Option<ZkPath>,
    is_first: bool,
    is_removed: bool,
    _gate: (Arc<LocalGate>, OwnedMutexGuard<()>),
}

impl<'a> WaiterQueue<'a> {
    pub fn new(zk: &'a Framework, path: &ZkPath) -> Result<Self> {
        let container = path.join(format!("{RECEIPT_CONTAINER}-waiters"))?;
        Ok(Self { zk, container, entry: None, is_unavailable: false })
    }

    pub fn is_registered(&self) -> bool {
        self.entry.is_some()
    }

    /// Registers this update, if it is not registered and that is possible now.
    pub async fn register(&mut self) -> Result<()> {
        if self.is_registered() || self.is_unavailable {
            return Ok(());
        }
        let gate = self.zk.shared_state(&self.container, LocalGate::default());
        let Some(guard) = gate.acquire().await else { return Ok(()) };
        let mut entry = Entry {
            zk: self.zk.clone(),
            container: self.container.clone(),
            node: None,
            is_first: false,
            is_removed: false,
            _gate: (gate, guard),
        };
        match self.create_node().await {
            Ok(node) => {
                entry.node = Some(node);
                self.entry = Some(entry);
            }
            Err(error) => self.fall_back(error)?,
        }
        Ok(())
    }

    /// Records a conflict. A waiter that was first may have been evicted, and so must list the queue again.
    pub fn record_conflict(&mut self) {
        if let Some(entry) = &mut self.entry {
            entry.is_first = false;
        }
    }

    /// Waits for the last of the waiters that are ahead of this update now. Returns whether there was one.
    pub async fn wait_for_predecessor(&mut self) -> Result<bool> {
        if self.is_unavailable || self.entry.as_ref().is_some_and(|entry| entry.is_first) {
            return Ok(false);
        }
        match self.try_wait_for_predecessor().await {
            Err(error) => self.fall_back(error).map(|()| true),
            result => result,
        }
    }

    /// Removes the registration, so that the caller can delete the node next.
    pub async fn leave(self) {
        let Some(mut entry) = self.entry else { return };
        tokio::select! {
            _ = entry.spawn_removal() => {}
            () = sleep(STALL_TIMEOUT) => {}
        }
    }

    async fn create_node(&self) -> Result<ZkPath> {
        let prefix = self.container.join("waiter-")?;
        loop {
            match self.zk.create(&prefix).ephemeral().sequential().protected().await {
                Err(Error::NoNode { .. }) => self.zk.create(&self.container).container().if_absent().await?,
                result => return result.map(|created| created.path),
            };
        }
    }

    async fn try_wait_for_predecessor(&mut self) -> Result<bool> {
        let mut waiters = self.list_waiters().await?;
        if let Some(entry) = &mut self.entry {
            match waiters.iter().position(|waiter| Some(waiter) == entry.node.as_ref()) {
                Some(index) => {
                    waiters.truncate(index);
                    entry.is_first = index == 0;
                }
                None => self.entry = None,
            }
        }
        let Some(predecessor) = waiters.last() else { return Ok(false) };
        let mut deleted = pin!(wait_until_deleted(self.zk, predecessor));
        let mut first = waiters.first().cloned();
        loop {
            tokio::select! {
                result = &mut deleted => return result.map(|()| true),
                () = sleep(STALL_TIMEOUT) => {}
            }
            let previous_first = std::mem::replace(&mut first, self.list_waiters().await?.into_iter().next());
            if let Some(stalled) = previous_first.filter(|previous| Some(previous) == first.as_ref()) {
                self.zk.delete(stalled).if_exists().await?;
            }
        }
    }

    /// Returns the waiters' nodes in order of arrival.
    async fn list_waiters(&self) -> Result<Vec<ZkPath>> {
        let mut names = list_children(self.zk, &self.container).await?;
        names.sort_by_key(|name| name.as_bytes().last_chunk::<SEQUENCE_DIGITS>().copied());
        names.iter().map(|name| Ok(self.container.join(name)?)).collect()
    }

    /// Continues without the queue, unless the update itself would fail with `error` too.
    fn fall_back(&mut self, error: Error) -> Result<()> {
        match error {
            Error::ConnectionLoss { .. } | Error::Closed | Error::AuthFailed => return Err(error),
            Error::NoNode { .. } | Error::OutcomeUnknown { .. } => {}
            _ => self.is_unavailable = true,
        }
        Ok(())
    }
}

impl LocalGate {
    /// Returns `None` if no update has acquired the gate for `STALL_TIMEOUT`.
    async fn acquire(&self) -> Option<OwnedMutexGuard<()>> {
        let mut locked = pin!(self.mutex.clone().lock_owned());
        loop {
            let previous_count = self.acquire_count.load(Ordering::Relaxed);
            tokio::select! {
                biased;
                guard = &mut locked => {
                    self.acquire_count.fetch_add(1, Ordering::Relaxed);
                    return Some(guard);
                }
                () = sleep(STALL_TIMEOUT) => {}
            }
            if self.acquire_count.load(Ordering::Relaxed) == previous_count {
                return None;
            }
        }
    }
}

impl Entry {
    fn spawn_removal(&mut self) -> tokio::task::JoinHandle<()> {
        self.is_removed = true;
        let zk = self.zk.clone();
        let container = self.container.clone();
        let node = self.node.take();
        self.zk.runtime().spawn(async move {
            if let Some(node) = node
                && zk.delete(&node).if_exists().await.is_err()
            {
                let _ = zk.delete(&node).guaranteed().await;
            }
            // Fails if others are waiting. The last of them deletes it.
            let _ = zk.delete(container).await;
        })
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        if !self.is_removed {
            drop(self.spawn_removal());
        }
    }
}
