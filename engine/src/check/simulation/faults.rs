//! Fault injection and recovery.

use super::Simulation;
use crate::check::curator;
use crate::check::server::SessionId;

impl Simulation {
    pub(super) fn lapse_lease(&mut self, session: usize) {
        self.record_trace(format!("the lease of session {session} lapses"));
        self.state.clients[session].set_lease_live(false);
        let holders = self.state.tasks.values_mut().filter(|task| task.session == Some(session) && task.granted);
        for task in holders {
            task.lost = true;
        }
    }

    pub(super) fn replace_session(&mut self, session: usize) {
        self.lapse_lease(session);
        self.record_trace(format!("session {session} is replaced by a new one"));
        self.unique_id += 1;
        let client = &mut self.state.clients[session];
        client.disconnect(&mut self.state.server);
        client.coordinator_mut().on_session_ended();
        self.abandoned.push(client.owner);
        client.owner = self.unique_id as SessionId;
        client.expired = false;
    }

    pub(super) fn reconnect(&mut self, session: usize) {
        if self.state.clients[session].expired {
            self.replace_session(session);
        }
        let client = &mut self.state.clients[session];
        client.set_lease_live(true);
        if !client.connected {
            client.connected = true;
            client.coordinator_mut().on_connected();
            self.record_trace(format!("session {session} is connected"));
        }
    }

    /// Deletes one node. Skips Curator's nodes, because Curator would not detect the deletion.
    pub(super) fn delete_externally(&mut self, pick: usize) {
        let engine_nodes: Vec<_> =
            self.state.server.nodes.iter().filter(|(_, node)| node.owner != curator::SESSION_ID).collect();
        let Some(name) = engine_nodes.get(pick % engine_nodes.len().max(1)).map(|(name, _)| (*name).clone()) else {
            return;
        };
        self.record_trace(format!("an external client deletes a node of {}", self.state.get_task_name(&name)));
        self.safety.before_external_delete(&self.state, &name);
        self.state.server.delete(&name);
    }
}
