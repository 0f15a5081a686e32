//! Reconciles an ephemeral node with its desired data.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use crate::client::{BadVersion, CreateMode, CreateRequest, NoAuth, NoNode, NodeExists, RequestResult, Server};
use crate::session::{Connection, NodeReading, RegisteredWatch, ResolvedPath};

const FIRST_CHECK_DELAY: Duration = Duration::from_millis(25);

/// Computes the data to store from the owner's data and, if another client has just written the node, from that data.
pub(crate) type MergeFn = Arc<dyn Fn(&[u8], Option<&[u8]>) -> Vec<u8> + Send + Sync>;

pub(super) struct EphemeralNode {
    merge: Option<MergeFn>,
    merge_state: Mutex<MergeState>,
    is_first_attempt: AtomicBool,
}

#[derive(Default)]
struct MergeState {
    /// The owner's data in the last call of `merge`.
    input: Option<Arc<[u8]>>,
    /// The result of that call.
    output: Arc<[u8]>,
    /// The data that the node can have as a result of our own writes.
    own_values: Vec<Arc<[u8]>>,
}

impl EphemeralNode {
    pub fn new(merge: Option<MergeFn>) -> Self {
        Self { merge, merge_state: Mutex::default(), is_first_attempt: AtomicBool::new(true) }
    }

    /// Writes until a read shows the desired data, or another session as the owner. Returns a watch on the node, and
    /// whether this session owns it.
    pub async fn reconcile(
        &self,
        connection: Arc<Connection>,
        target: &ResolvedPath,
        data: &Arc<[u8]>,
    ) -> RequestResult<(RegisteredWatch, bool)> {
        let requests = &connection.requests;
        let path = target.absolute.as_str();
        let create = || {
            let data = self.resolve_data(data, None);
            requests.create(CreateRequest::new(path, data, CreateMode::Ephemeral, &target.get_acl()))
        };
        // The caller need not wait for the watch.
        if self.is_first_attempt.swap(false, Ordering::Relaxed) && create().await.is_ok() {
            return Ok((connection.recheck_after(FIRST_CHECK_DELAY), true));
        }
        loop {
            let (reading, watch) = connection.clone().watch_node(path).await?;
            let write_result = match reading {
                NodeReading::Unreadable => Err(Server(NoAuth)),
                NodeReading::Present(_, stat) if stat.ephemeral_owner == 0 => return Err(Server(NodeExists)),
                NodeReading::Present(_, stat) if stat.ephemeral_owner != connection.session_id => {
                    return Ok((watch, false));
                }
                NodeReading::Present(actual, stat) => {
                    let expected = self.resolve_data(data, Some(&actual));
                    if *actual == *expected {
                        return Ok((watch, true));
                    }
                    requests.set_data(path, expected, Some(stat.version)).await.map(drop)
                }
                NodeReading::Absent => create().await.map(drop),
            };
            match (write_result, target.absolute.parent()) {
                (Err(Server(NoNode)), Some(parent)) => {
                    target.scope.create_with_ancestors(requests, &parent, CreateMode::Container).await?;
                }
                (Ok(()) | Err(Server(NodeExists | BadVersion)), _) => {}
                (Err(error), _) => return Err(error),
            }
        }
    }

    /// Returns the data that the node should have, given the owner's `data` and the node's `actual` data.
    fn resolve_data(&self, data: &Arc<[u8]>, actual: Option<&[u8]>) -> Arc<[u8]> {
        let Some(merge) = &self.merge else { return data.clone() };
        let MergeState { input, output, own_values } = &mut *self.merge_state.lock();
        let external = actual.filter(|actual| !own_values.iter().any(|own| **own == **actual));
        if external.is_some() || input.as_ref().is_none_or(|input| !Arc::ptr_eq(input, data)) {
            *output = merge(data, external).into();
            *input = Some(data.clone());
        }
        if actual == Some(output) {
            own_values.clear();
        }
        if !own_values.contains(output) {
            own_values.push(output.clone());
        }
        output.clone()
    }
}

/// Deletes the node if this session owns it. `is_owned` skips the read that establishes that.
pub(super) async fn delete_if_owned(
    connection: Arc<Connection>,
    target: &ResolvedPath,
    is_owned: bool,
) -> RequestResult<()> {
    let requests = &connection.requests;
    let path = target.absolute.as_str();
    if !is_owned && requests.check_stat(path).await?.is_none_or(|stat| stat.ephemeral_owner != connection.session_id) {
        return Ok(());
    }
    match requests.delete(path, None).await {
        Err(Server(NoNode)) => Ok(()),
        result => result,
    }
}
