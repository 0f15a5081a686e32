//! The state of a simulation: the server, the sessions and their tasks.

use std::collections::BTreeMap;

use super::client::Client;
use super::server::{Server, identity};
use super::task::Task;

#[derive(Clone)]
pub(super) struct SimulationState {
    pub server: Server,
    pub clients: Vec<Client>,
    /// The tasks that wait or hold the lock, by task id.
    pub tasks: BTreeMap<u64, Task>,
    /// The first task of each protection prefix.
    pub task_by_identity: BTreeMap<String, u64>,
}

impl SimulationState {
    pub fn find_tasks(&self, predicate: impl Fn(&Task) -> bool) -> Vec<u64> {
        self.tasks.iter().filter(|(_, task)| predicate(task)).map(|(task_id, _)| *task_id).collect()
    }

    /// Returns true if `task` holds the lock and its node exists. A holder cannot detect an external deletion
    /// immediately, so that is checked once the simulation has settled.
    pub fn is_valid_holder(&self, task: &Task) -> bool {
        task.granted && !task.lost && task.node.as_ref().is_some_and(|node| self.server.nodes.contains_key(node))
    }

    /// Returns the name under which traces show the contender of the node `name`.
    pub fn get_task_name(&self, name: &str) -> String {
        match self.task_by_identity.get(identity(name)) {
            Some(task_id) => format!("task {task_id}"),
            None => "a cancelled task".into(),
        }
    }

    /// Returns the permit count, if the simulated lock is a semaphore.
    pub fn permits(&self) -> Option<usize> {
        self.clients[0].config.permits()
    }
}
