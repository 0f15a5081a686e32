//! Passes the requests of [`Watch::sync`](super::Watch::sync) to a cache's task, and its results back.

use std::sync::Arc;

use futures::future::try_join_all;
use tokio::sync::watch;

use crate::error::{Error, Result};
use crate::session::{RequestKind, ResolvedPath};

pub(in crate::cache) struct Synchronizer {
    pub target: ResolvedPath,
    progress: watch::Sender<Progress>,
}

/// Requests are counted, so one read completes any number of them, and a cancelled one leaves nothing.
struct Progress {
    request_count: u64,
    completed_count: u64,
    last_outcome: Result<()>,
}

/// The side of the cache's task. Dropping it fails all pending and later requests.
pub(in crate::cache) struct SyncRequests(pub Arc<Synchronizer>);

impl Synchronizer {
    pub fn new(target: ResolvedPath) -> Arc<Self> {
        let progress = Progress { request_count: 0, completed_count: 0, last_outcome: Ok(()) };
        Arc::new(Self { target, progress: watch::Sender::new(progress) })
    }

    /// Waits until each of `synchronizers` has completed a read that reflects all commits before this call.
    pub async fn sync_all(synchronizers: &[Arc<Self>]) -> Result<()> {
        let mut targets: Vec<&ResolvedPath> = Vec::new();
        for Self { target, .. } in synchronizers.iter().map(Arc::as_ref) {
            if !targets.iter().any(|other| other.scope.has_same_session_and_policy(&target.scope)) {
                targets.push(target);
            }
        }
        try_join_all(targets.into_iter().map(wait_for_commits)).await?;
        try_join_all(synchronizers.iter().map(|synchronizer| synchronizer.request_read())).await?;
        Ok(())
    }

    async fn request_read(&self) -> Result<()> {
        let mut request_number = 0;
        self.progress.send_modify(|progress| {
            progress.request_count += 1;
            request_number = progress.request_count;
        });
        let mut receiver = self.progress.subscribe();
        let completion = async {
            let progress = receiver.wait_for(|progress| progress.completed_count >= request_number).await;
            progress.map_or(Err(Error::Closed), |progress| progress.last_outcome.clone())
        };
        self.target.run_unless_unreachable(completion).await?
    }
}

/// Returns once the session's server has applied all earlier commits, and has sent their events. Any later connection
/// starts with such a write too.
async fn wait_for_commits(target: &ResolvedPath) -> Result<()> {
    target.call().execute(RequestKind::Repeatable, |connection| connection.requests.empty_write()).await
}

impl SyncRequests {
    /// Returns the number of the latest request, if it is pending.
    pub fn get_pending(&self) -> Option<u64> {
        let progress = self.0.progress.borrow();
        (progress.request_count > progress.completed_count).then_some(progress.request_count)
    }

    pub async fn wait_until_pending(&self) {
        let mut receiver = self.0.progress.subscribe();
        let _ = receiver.wait_for(|progress| progress.request_count > progress.completed_count).await;
    }

    /// Completes the requests up to `request_number`.
    pub fn complete(&self, request_number: u64, outcome: Result<()>) {
        self.0.progress.send_modify(|progress| {
            progress.completed_count = request_number;
            progress.last_outcome = outcome;
        });
    }
}

impl Drop for SyncRequests {
    fn drop(&mut self) {
        self.complete(u64::MAX, Err(Error::Closed));
    }
}
