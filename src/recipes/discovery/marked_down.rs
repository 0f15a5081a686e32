//! The instances that this process has temporarily excluded from selection.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::service::Instances;
use crate::time::Instant;

/// Longer marks are shortened to this, which an `Instant` can represent.
const MAX_DURATION: Duration = Duration::from_hours(24 * 365 * 100);

#[derive(Debug, Default)]
pub(super) struct MarkedDown {
    state: Mutex<State>,
    pub inserted: Notify,
}

#[derive(Debug, Default)]
struct State {
    /// By instance id.
    expiry_times: HashMap<String, Instant>,
    /// No later than any of `expiry_times`.
    next_expiry_time: Option<Instant>,
    /// The last argument and result of `select_candidates`, while the marks are unchanged.
    last_selection: Option<(Instances, Instances)>,
}

impl MarkedDown {
    pub fn insert(&self, id: &str, duration: Duration) {
        let expiry_time = Instant::now() + duration.min(MAX_DURATION);
        let mut state = self.state.lock();
        state.expiry_times.insert(id.to_owned(), expiry_time);
        state.next_expiry_time = state.next_expiry_time.into_iter().chain([expiry_time]).min();
        state.last_selection = None;
        self.inserted.notify_waiters();
    }

    /// Returns the `instances` that are not marked down, or all of them if that would leave none.
    pub fn select_candidates(&self, instances: Instances) -> Instances {
        let mut state = self.state.lock();
        state.remove_expired();
        if state.expiry_times.is_empty() {
            return instances;
        }
        if let Some((last_instances, candidates)) = &state.last_selection
            && Arc::ptr_eq(last_instances, &instances)
        {
            return candidates.clone();
        }
        let unmarked = instances.iter().filter(|instance| !state.expiry_times.contains_key(&instance.id));
        let mut candidates: Instances = unmarked.cloned().collect();
        if candidates.is_empty() {
            candidates = instances.clone();
        }
        state.last_selection = Some((instances, candidates.clone()));
        candidates
    }

    /// Returns a time that is no later than the next expiry of a mark.
    #[cfg(feature = "tower")]
    pub fn get_next_expiry_time(&self) -> Option<Instant> {
        self.state.lock().next_expiry_time
    }
}

impl State {
    fn remove_expired(&mut self) {
        let Some(next_expiry_time) = self.next_expiry_time else { return };
        let now = Instant::now();
        if next_expiry_time <= now {
            self.expiry_times.retain(|_, expiry_time| *expiry_time > now);
            self.next_expiry_time = self.expiry_times.values().min().copied();
            self.last_selection = None;
        }
    }
}
