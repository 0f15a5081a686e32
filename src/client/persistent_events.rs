//! The events of a persistent watch on one connection.

use std::sync::Arc;

use futures::FutureExt;
use tokio::task::unconstrained;
use zookeeper_client as zk;

use super::captured_task::Liveness;
use super::requests::Requests;
use super::{RequestError, RequestResult};

/// An event, and the absolute path of its node.
pub(crate) type PathEvent = (String, zk::EventType);

/// The connection must have no watches of another mode.
pub(crate) struct PersistentEvents {
    liveness: Arc<Liveness>,
    watcher: zk::PersistentWatcher,
}

impl PersistentEvents {
    /// Sets the watch on `path`. `requests` and `liveness` must belong to the same connection.
    pub async fn register(
        requests: &Requests,
        liveness: Arc<Liveness>,
        path: &str,
        mode: zk::AddWatchMode,
    ) -> RequestResult<Self> {
        let watcher = requests.add_watch(path, mode).await?;
        Ok(Self { liveness, watcher })
    }

    /// Waits for the next event. Fails once the connection has ended. Cancel safe.
    pub async fn next(&mut self) -> RequestResult<PathEvent> {
        // The watcher panics if it is polled after its last event.
        if !self.liveness.is_live() {
            return Err(RequestError::CONNECTION_LOSS);
        }
        match self.liveness.while_live(self.watcher.changed()).await {
            Some(event) if event.event_type != zk::EventType::Session => Ok((event.path, event.event_type)),
            _ => Err(RequestError::CONNECTION_LOSS),
        }
    }

    /// Returns the next event, if it has been received.
    pub fn try_next(&mut self) -> RequestResult<Option<PathEvent>> {
        unconstrained(self.next()).now_or_never().transpose()
    }
}
