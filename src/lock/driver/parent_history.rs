//! `ParentHistory`: predicts whether a lock path exists, and whether it will be used again soon.

use std::collections::HashMap;
use std::mem;
use std::time::Duration;

use zk_recipes_engine::ParentOptions;

use super::reply::ParentEvent;
use super::requests::QueueContext;
use crate::client::CreateMode;
use crate::path::ZkPath;
use crate::time::RuntimeInstant;

/// A lock path is remembered for one to two generations, each of which ends at either limit.
const GENERATION_DURATION: Duration = Duration::from_secs(1);
const GENERATION_SIZE: usize = 3_500;
/// The number of consecutive wrong predictions after which new lock paths are expected to exist.
const MAX_MISPREDICTIONS: u8 = 2;
const DENIAL_DURATION: Duration = Duration::from_secs(10);

pub(super) struct ParentHistory {
    /// For each recently used lock path, whether it was deleted. The current generation is first.
    generations: [HashMap<ZkPath, bool>; 2],
    generation_start: RuntimeInstant,
    /// Positive while new lock paths are likely to be missing, as with one lock per key.
    missing_score: u8,
    /// The last lock path that an ACL has kept from being deleted. Each attempt on a sibling would abort a batch.
    last_denial: Option<(ZkPath, RuntimeInstant)>,
}

impl ParentHistory {
    pub fn new() -> Self {
        Self {
            generations: Default::default(),
            generation_start: RuntimeInstant::now(),
            missing_score: 0,
            last_denial: None,
        }
    }

    /// A lock path that is used again soon is not deleted with its claim. Curator creates a missing one in a separate
    /// request, and would exhaust its retries if that path kept disappearing.
    pub fn get_options(&mut self, context: &QueueContext) -> ParentOptions {
        let now = RuntimeInstant::now();
        self.expire_generations(now);
        let was_deleted = self.generations.iter().find_map(|paths| paths.get(&context.lock_path.absolute));
        ParentOptions {
            can_create_atomically: true,
            is_likely_missing: was_deleted.copied().unwrap_or(self.missing_score > 0),
            is_removable: was_deleted.is_none() && self.may_delete(context, now),
        }
    }

    /// Returns true if the lock path is created as a container, and no sibling's deletion was recently denied.
    pub fn may_delete(&self, context: &QueueContext, now: RuntimeInstant) -> bool {
        let is_denied = self.last_denial.as_ref().is_some_and(|(path, denied_at)| {
            now < *denied_at + DENIAL_DURATION && path.parent_str() == context.lock_path.absolute.parent_str()
        });
        !is_denied && context.get_parent_mode() == CreateMode::Container
    }

    pub fn record_event(&mut self, event: ParentEvent) {
        match event {
            ParentEvent::Created { .. } => self.missing_score = MAX_MISPREDICTIONS,
            ParentEvent::NotCreated => self.missing_score = self.missing_score.saturating_sub(1),
            ParentEvent::Deleted | ParentEvent::DeleteDenied => {}
        }
    }

    /// Records that the queue of `path` has retired, after `last_event`.
    pub fn record_use(&mut self, path: &ZkPath, last_event: Option<ParentEvent>, now: RuntimeInstant) {
        self.expire_generations(now);
        if last_event == Some(ParentEvent::DeleteDenied) {
            self.last_denial = Some((path.clone(), now));
        }
        self.generations[0].insert(path.clone(), last_event == Some(ParentEvent::Deleted));
    }

    fn expire_generations(&mut self, now: RuntimeInstant) {
        let age = now.saturating_duration_since(self.generation_start);
        if age >= GENERATION_DURATION || self.generations[0].len() >= GENERATION_SIZE {
            let current = mem::take(&mut self.generations[0]);
            self.generations[1] = if age < 2 * GENERATION_DURATION { current } else { HashMap::new() };
            self.generation_start = now;
        }
    }
}
