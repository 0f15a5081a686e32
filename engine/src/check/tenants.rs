//! A model of the tenants' gates. Each is a FIFO read-write lock that a task holds until it is granted the real lock.

use std::collections::BTreeMap;

use zk_recipes_policies::Mode;

use super::task::Task;

/// Returns the ids of the tasks that wait at their tenant's gate, and that no earlier task of that tenant blocks.
pub(super) fn find_admitted_tasks(tasks: &BTreeMap<u64, Task>) -> Vec<u64> {
    let mut strongest_ahead = BTreeMap::<usize, Mode>::new();
    let mut admitted = Vec::new();
    for (task_id, task) in tasks.iter().filter(|(_, task)| !task.granted) {
        let Some(tenant) = task.tenant else { continue };
        let ahead = strongest_ahead.get(&tenant).copied();
        if task.is_at_gate && !ahead.is_some_and(|mode| mode.conflicts_with(task.mode)) {
            admitted.push(*task_id);
        }
        if ahead != Some(Mode::Write) {
            strongest_ahead.insert(tenant, task.mode);
        }
    }
    admitted
}
