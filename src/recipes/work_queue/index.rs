//! The state of every item of a queue, and the order in which they are offered. It does no I/O, and reads no clock.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::SystemTime;

use super::item::Item;
use super::record::AttemptRecord;
use crate::time::Instant;

pub(super) type ItemName = Arc<str>;
pub(super) type ReservationId = u64;
/// The priority, the position, the due time and the sequence number.
type OrderKey = (i32, i64, Option<SystemTime>, i64, ItemName);

/// An item to lock, with the attempt record that it is expected to have.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Candidate {
    pub item: Item,
    pub record: Option<AttemptRecord>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    Ready,
    /// Its due time or the end of its backoff is in the future.
    Delayed,
    /// It is part of an offer.
    Reserved(ReservationId),
    Locked,
    /// Its lock and its record must be read, from this time on.
    Unverified(Instant),
}

struct Entry {
    item: Item,
    record: Option<AttemptRecord>,
    state: State,
    /// The sequence number by which it is ordered. An item with a due time has none until it is due, and then follows
    /// the undelayed items that have arrived so far. So neither kind can starve the other.
    position: Option<i64>,
}

#[derive(Default)]
pub(super) struct Index {
    entries: HashMap<ItemName, Entry>,
    ready: BTreeSet<OrderKey>,
    delayed: BTreeSet<(Option<SystemTime>, ItemName)>,
    unverified: BTreeSet<(Instant, ItemName)>,
    last_undelayed_sequence: Option<i64>,
}

/// The names of a queue's items, and of those that have a lock or a record.
#[derive(Default)]
pub(super) struct Listing {
    pub items: Vec<Item>,
    pub locked_names: HashSet<String>,
    pub recorded_names: HashSet<String>,
}

impl Entry {
    fn get_order_key(&self) -> OrderKey {
        let Item { priority, not_before, sequence, name } = &self.item;
        (priority.unwrap_or(0), self.position.unwrap_or(i64::MAX), *not_before, *sequence, name.clone())
    }

    fn get_due_time(&self) -> Option<SystemTime> {
        self.item.not_before.max(self.record.and_then(|record| record.get_retry_time()))
    }
}

/// Inputs. An input for an unknown item is ignored.
impl Index {
    /// Adds `item`, unless it is known. It is assumed to be unlocked, and to have no record.
    pub fn insert(&mut self, item: Item) {
        let name = item.name.clone();
        if self.entries.contains_key(&name) {
            return;
        }
        let position = item.not_before.is_none().then_some(item.sequence);
        self.last_undelayed_sequence =
            self.last_undelayed_sequence.max(position.filter(|position| *position < i64::MAX));
        self.entries.insert(name.clone(), Entry { item, record: None, state: State::Locked, position });
        self.set_state(&name, State::Delayed);
    }

    /// Returns true if the item was known.
    pub fn remove(&mut self, name: &str) -> bool {
        self.set_state(name, State::Locked);
        self.entries.remove(name).is_some()
    }

    pub fn mark_locked(&mut self, name: &str) {
        self.set_state(name, State::Locked);
    }

    /// Schedules the verification of the item `name` for `time`, unless it is due earlier.
    pub fn mark_unverified(&mut self, name: &str, time: Instant) {
        match self.entries.get(name).map(|entry| entry.state) {
            Some(State::Unverified(earlier_time)) if earlier_time <= time => {}
            _ => self.set_state(name, State::Unverified(time)),
        }
    }

    /// Verifies the item `name` at the time `now` if it is available, because its record has changed.
    pub fn invalidate_record(&mut self, name: &str, now: Instant) {
        if self.entries.get(name).is_some_and(|entry| matches!(entry.state, State::Ready | State::Delayed)) {
            self.mark_unverified(name, now);
        }
    }

    /// Orders the ready item `name` before the undelayed items of its priority.
    pub fn move_to_front(&mut self, name: &str) {
        self.set_state(name, State::Locked);
        if let Some(entry) = self.entries.get_mut(name) {
            entry.position = Some(-1);
        }
        self.set_state(name, State::Ready);
    }

    /// Records that the item `name` is unlocked, and has `record`.
    pub fn mark_verified(&mut self, name: &str, record: Option<AttemptRecord>) {
        self.set_state(name, State::Locked);
        if let Some(entry) = self.entries.get_mut(name) {
            entry.record = record;
        }
        self.set_state(name, State::Delayed);
    }

    /// Corrects the index where it differs from `listing`, at the time `now`.
    pub fn apply_listing(&mut self, listing: &Listing, now: Instant) {
        let listed_names: HashSet<_> = listing.items.iter().map(|item| &item.name).collect();
        let missing_names: Vec<_> = self.entries.keys().filter(|name| !listed_names.contains(name)).cloned().collect();
        for name in missing_names {
            self.remove(&name);
        }
        for item in &listing.items {
            self.insert(item.clone());
            let name = &*item.name;
            let entry = &self.entries[name];
            let has_record_changed = entry.record.is_some() != listing.recorded_names.contains(name);
            match entry.state {
                _ if listing.locked_names.contains(name) => self.mark_locked(name),
                State::Locked => self.mark_unverified(name, now),
                State::Ready | State::Delayed if has_record_changed => self.mark_unverified(name, now),
                _ => {}
            }
        }
    }

    /// Makes the items ready whose delay has ended by `now`.
    pub fn advance_time(&mut self, now: SystemTime) {
        while let Some((_, name)) = self.delayed.first().filter(|(due_time, _)| *due_time <= Some(now)).cloned() {
            if let Some(entry) = self.entries.get_mut(&name) {
                entry.position.get_or_insert(self.last_undelayed_sequence.unwrap_or(-1));
            }
            self.set_state(&name, State::Ready);
        }
    }

    /// Reserves the first ready items for the offer `id`: at most `max_count`, and at least one if any is ready. Their
    /// names have at most `max_name_bytes` in total.
    pub fn reserve(&mut self, id: ReservationId, max_count: usize, max_name_bytes: usize) -> Vec<Candidate> {
        let mut candidates = Vec::new();
        let mut name_bytes = 0;
        while let Some((.., name)) = self.ready.first().filter(|_| candidates.len() < max_count).cloned() {
            name_bytes += name.len();
            if name_bytes > max_name_bytes && !candidates.is_empty() {
                break;
            }
            self.set_state(&name, State::Reserved(id));
            let entry = &self.entries[&name];
            candidates.push(Candidate { item: entry.item.clone(), record: entry.record });
        }
        candidates
    }

    /// Ends the reservation `id` of the item `name`. If it has not been locked since, it is verified at `time`.
    pub fn end_reservation(&mut self, id: ReservationId, name: &str, time: Instant) {
        if self.entries.get(name).is_some_and(|entry| entry.state == State::Reserved(id)) {
            self.mark_unverified(name, time);
        }
    }

    fn set_state(&mut self, name: &str, state: State) {
        let Some(entry) = self.entries.get_mut(name) else { return };
        let name = &entry.item.name;
        match entry.state {
            State::Ready => _ = self.ready.remove(&entry.get_order_key()),
            State::Delayed => _ = self.delayed.remove(&(entry.get_due_time(), name.clone())),
            State::Unverified(time) => _ = self.unverified.remove(&(time, name.clone())),
            State::Reserved(_) | State::Locked => {}
        }
        match state {
            State::Ready => _ = self.ready.insert(entry.get_order_key()),
            State::Delayed => _ = self.delayed.insert((entry.get_due_time(), name.clone())),
            State::Unverified(time) => _ = self.unverified.insert((time, name.clone())),
            State::Reserved(_) | State::Locked => {}
        }
        entry.state = state;
    }
}

/// Queries.
impl Index {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn contains(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    pub fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    /// Returns the ready items in order, each with the time until which it was delayed.
    pub fn iter_ready(&self) -> impl ExactSizeIterator<Item = (&Item, Option<SystemTime>)> {
        self.ready.iter().map(|(.., name)| &self.entries[name]).map(|entry| (&entry.item, entry.get_due_time()))
    }

    /// Returns the delayed items, earliest first.
    pub fn iter_delayed(&self) -> impl ExactSizeIterator<Item = &Item> {
        self.delayed.iter().map(|(_, name)| &self.entries[name].item)
    }

    pub fn iter_locked(&self) -> impl Iterator<Item = &Item> {
        self.entries.values().filter(|entry| entry.state == State::Locked).map(|entry| &entry.item)
    }

    /// Returns the number of ready and delayed items that have had an attempt.
    pub fn count_retried(&self) -> usize {
        let waiting = self.entries.values().filter(|entry| matches!(entry.state, State::Ready | State::Delayed));
        waiting.filter(|entry| entry.record.is_some_and(|record| record.attempt_count > 0)).count()
    }

    pub fn get_next_due_time(&self) -> Option<SystemTime> {
        self.delayed.first().map(|(due_time, _)| due_time.unwrap_or(SystemTime::UNIX_EPOCH))
    }

    pub fn get_next_verification_time(&self) -> Option<Instant> {
        self.unverified.first().map(|(time, _)| *time)
    }

    /// Returns the items whose verification is due by `now`.
    pub fn list_unverified(&self, now: Instant) -> Vec<ItemName> {
        self.unverified.iter().take_while(|(time, _)| *time <= now).map(|(_, name)| name.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn get_time(seconds: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)
    }

    #[test]
    fn item_that_becomes_due_follows_earlier_items_and_precedes_later_ones() {
        let mut index = Index::default();
        let insert = |index: &mut Index, sequence: i64, due_seconds: Option<u64>| {
            let prefix = Item::format_prefix(None, due_seconds.map(get_time)).unwrap();
            index.insert(Item::parse(&format!("{prefix}{sequence:010}")).unwrap());
        };
        for (sequence, due_seconds) in [(0, Some(3)), (1, Some(1)), (2, None), (3, Some(2)), (4, Some(9))] {
            insert(&mut index, sequence, due_seconds);
        }
        index.advance_time(get_time(5));
        insert(&mut index, 5, None);
        index.advance_time(get_time(5));
        let sequences: Vec<_> = index.reserve(0, 10, 1_000).iter().map(|candidate| candidate.item.sequence).collect();
        assert_eq!(sequences, [2, 1, 3, 0, 5]);
        assert_eq!(index.get_next_due_time(), Some(get_time(9)));
    }
}
