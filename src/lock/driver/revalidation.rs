//! Tracks the holders whose nodes have not been validated on a new connection yet. Servers that were restored from a
//! backup may not have those nodes.

use std::collections::HashMap;
use std::sync::Arc;

use zk_recipes_engine::Name;

use crate::lock::acquire_state::SharedAcquireState;
use crate::session::ConnectionId;

#[derive(Default)]
pub(super) struct UnvalidatedHolders {
    pub connection_id: ConnectionId,
    holders: HashMap<Name, Vec<Arc<SharedAcquireState>>>,
}

impl UnvalidatedHolders {
    pub fn new<'a>(
        connection_id: ConnectionId,
        shared_states: impl Iterator<Item = &'a Arc<SharedAcquireState>>,
    ) -> Self {
        let mut holders = HashMap::<_, Vec<_>>::new();
        for shared_state in shared_states {
            if let Some(grant) = shared_state.state.lock().grant() {
                holders.entry(grant.node.clone()).or_default().push(shared_state.clone());
            }
        }
        Self { connection_id, holders }
    }

    /// Marks the holders of the nodes `names` as validated on this connection.
    pub fn mark_validated<'a>(&mut self, names: impl Iterator<Item = &'a str>) {
        if self.holders.is_empty() {
            return;
        }
        for name in names {
            let Some(shared_states) = self.holders.remove(name) else { continue };
            for shared_state in shared_states {
                shared_state.state.lock().record_validation(self.connection_id);
            }
        }
    }
}
