//! Detects waiters behind a claim of this session, independently of the engine.

use std::collections::HashSet;
use std::sync::Arc;

use zk_recipes_engine::{Layout, Name, has_waiter};

use super::claim::Claim;
use super::incompatible::filter_out_persistent_children;
use crate::client::{RequestResult, Stat};
use crate::error::{Error, Result};
use crate::session::{Connection, RegisteredWatch, RequestKind, ResolvedPath, WakeReason};

pub(super) struct ContentionWatcher {
    lock_path: Arc<ResolvedPath>,
    node: Name,
    layout: Layout,
}

struct ChildListing {
    names: HashSet<String>,
    /// The lock path's `cversion`: the total number of child creations and deletions.
    cversion: i32,
}

impl ChildListing {
    fn get_names(&self) -> Vec<&str> {
        self.names.iter().map(String::as_str).collect()
    }
}

impl ContentionWatcher {
    pub fn new(claim: &Claim) -> Self {
        Self { lock_path: claim.lock_path.clone(), node: claim.grant.node.clone(), layout: claim.grant.layout }
    }

    /// Resolves when a listing shows a waiter, or when the server rejects the listing of an existing lock path.
    pub async fn wait_for_waiter(self) {
        self.wait_until(|names, _| self.contains_waiter(names)).await;
    }

    /// Resolves when `predicate` returns true for the lock path's children and the claim's name, or when the server
    /// rejects the listing of an existing lock path.
    pub async fn wait_until(&self, predicate: impl Fn(&[&str], &str) -> bool) {
        let mut call = self.lock_path.background_call();
        loop {
            match call.execute(RequestKind::Repeatable, |connection| self.list_children(connection)).await {
                Ok((listing, watch)) if !predicate(&listing.get_names(), &self.node) => {
                    watch.wait_until_triggered().await
                }
                // The claim's node is gone too, which the driver is about to report as a loss.
                Err(Error::NoNode { .. }) => return std::future::pending().await,
                _ => return,
            };
        }
    }

    /// Returns the result of `predicate`, as in [`wait_until`](Self::wait_until), for one new listing.
    pub async fn check_once(&self, predicate: impl Fn(&[&str], &str) -> bool) -> Result<bool> {
        let mut call = self.lock_path.call();
        let list_children = |connection: Arc<Connection>| async move {
            let (names, stat) = connection.lock_requests.get_children(self.lock_path.absolute.as_str()).await?;
            self.build_listing(&connection, names, stat).await
        };
        match call.execute(RequestKind::Repeatable, list_children).await {
            Ok(listing) => Ok(predicate(&listing.get_names(), &self.node)),
            Err(Error::NoNode { .. }) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Resolves as soon as contention cannot be ruled out: on a waiter, on a disconnect, and if a contender was created
    /// and deleted between two listings, as by a try-acquire.
    pub async fn wait_for_possible_contention(self) {
        let Ok(Some(connection)) = self.lock_path.session().connection() else { return };
        let mut previous = None::<ChildListing>;
        while let Ok((listing, watch)) = self.list_children(connection.clone()).await {
            let has_missed_contender = previous.is_some_and(|previous| {
                let observed_change_count = previous.names.symmetric_difference(&listing.names).count();
                listing.cversion.wrapping_sub(previous.cversion) as usize != observed_change_count
            });
            if has_missed_contender
                || self.contains_waiter(&listing.get_names())
                || watch.wait_until_triggered().await == WakeReason::Disconnected
            {
                return;
            }
            previous = Some(listing);
        }
    }

    fn contains_waiter(&self, names: &[&str]) -> bool {
        has_waiter(names.iter().copied(), &self.node, self.layout)
    }

    /// Lists and watches the lock path. Uses `lock_requests`, so that a backlog of other requests does not delay the
    /// detection of a waiter.
    async fn list_children(&self, connection: Arc<Connection>) -> RequestResult<(ChildListing, RegisteredWatch)> {
        let path = self.lock_path.absolute.as_str();
        let (names, stat, watcher) = connection.lock_requests.get_and_watch_children(path).await?;
        let listing = self.build_listing(&connection, names, stat).await?;
        Ok((listing, connection.register_watch(watcher)))
    }

    async fn build_listing(
        &self,
        connection: &Connection,
        mut names: Vec<String>,
        stat: Stat,
    ) -> RequestResult<ChildListing> {
        if !matches!(self.layout, Layout::Leases(_)) {
            filter_out_persistent_children(&connection.lock_requests, &self.lock_path.absolute, &mut names).await?;
        }
        Ok(ChildListing { names: names.into_iter().collect(), cversion: stat.cversion })
    }
}
