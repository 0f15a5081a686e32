//! Cleanup after a panic in one queue of the driver. Of the coordinator's state, it relies only on the node names that
//! were issued.

use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use futures::future::join_all;
use zk_recipes_engine::Failure;

use crate::client::{NoNode, Server};
use crate::lock::acquire_state::SharedAcquireState;
use crate::session::{Connection, RequestKind, ResolvedPath};

/// Fails all callers and deletes their nodes. A holder's node remains until its guard is dropped, as for any lost
/// guard.
pub(super) async fn clean_up(
    lock_path: &ResolvedPath,
    shared_states: Vec<Arc<SharedAcquireState>>,
    is_own_node: impl Fn(&str) -> bool + Sync,
) {
    tracing::error!(path = %lock_path.path, "lock driver task panicked");
    for shared_state in &shared_states {
        // The panic may have come from a caller's waker.
        let fail = || shared_state.update(|state| state.record_failure(Failure::DriverPanicked));
        let _ = catch_unwind(AssertUnwindSafe(fail));
    }
    let get_held_node = |shared_state: &Arc<SharedAcquireState>| Some(shared_state.state.lock().grant()?.node.clone());
    let held_nodes: HashSet<_> = shared_states.iter().filter_map(get_held_node).collect();
    delete_children(lock_path, |name| is_own_node(name) && !held_nodes.contains(name)).await;

    let all_released = async {
        for shared_state in &shared_states {
            shared_state.wait_until(|state| (state.grant().is_none() || state.is_released()).then_some(())).await;
        }
    };
    tokio::select! {
        () = all_released => delete_children(lock_path, is_own_node).await,
        _ = lock_path.session().wait_for_close() => {}
    }
}

async fn delete_children(lock_path: &ResolvedPath, should_delete: impl Fn(&str) -> bool + Sync) {
    let should_delete = &should_delete;
    let list_and_delete = |connection: Arc<Connection>| async move {
        let (names, _) = connection.lock_requests.get_children(lock_path.absolute.as_str()).await?;
        let paths = names.iter().filter(|name| should_delete(name)).map(|name| lock_path.absolute.child(name));
        let results = join_all(paths.map(|path| connection.lock_requests.delete(path.as_str(), None))).await;
        let first_error =
            results.into_iter().find(|result| result.as_ref().is_err_and(|error| *error != Server(NoNode)));
        first_error.transpose()
    };
    let _ = lock_path.background_call().request(RequestKind::Repeatable, list_and_delete).await;
}
