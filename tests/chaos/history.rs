//! The events that the workers report, and the fault counts.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

/// Returns the time in nanoseconds, on a monotonic clock that all processes of this machine share.
pub fn now_nanos() -> u64 {
    std::time::Duration::from(nix::time::ClockId::CLOCK_MONOTONIC.now().unwrap()).as_nanos() as u64
}

/// The interval during which a guard was observed to be valid. A long hold is reported repeatedly.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hold {
    pub scenario: usize,
    pub token: u64,
    pub exclusive: bool,
    /// A time after the grant.
    pub from: u64,
    /// A time before the last check that found the guard not lost.
    pub until: u64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Event {
    Granted(Hold),
    StillHeld(Hold),
    Lost,
    /// A write to the scenario's fenced resource, sent whether the guard was still valid or not.
    FencedWrite(Hold),
    /// A guarded transaction has set the scenario's counter.
    CounterSet {
        scenario: usize,
        value: u64,
    },
    Workload(WorkloadEvent),
    /// The worker has stopped acquiring, and its caches match the server.
    Quiesced,
}

/// An event of the counter, work queue or double barrier workload.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum WorkloadEvent {
    Adding,
    Added(i64),
    Put { job: u64 },
    PutForHandler { job: u64 },
    Taken { job: u64, item: u64, requested_at: u64 },
    Acked { job: u64, at: u64 },
    Entering { round: u64, at: u64 },
    Entered { round: u64, at: u64 },
}

#[derive(Clone, Default)]
pub struct History(Arc<Mutex<Records>>);

#[derive(Default)]
struct Records {
    events: Vec<Event>,
    grants: u64,
    last_grants: HashMap<(usize, usize), u64>,
    faults: BTreeMap<&'static str, u64>,
}

impl History {
    pub fn record(&self, worker: usize, event: Event) {
        let mut records = self.0.lock().unwrap();
        if let Event::Granted(hold) = event {
            records.grants += 1;
            records.last_grants.insert((worker, hold.scenario), hold.from);
        }
        records.events.push(event);
    }

    pub fn record_fault(&self, kind: &'static str) {
        *self.0.lock().unwrap().faults.entry(kind).or_default() += 1;
    }

    pub fn fault_count(&self) -> u64 {
        self.0.lock().unwrap().faults.values().sum()
    }

    pub fn grant_count(&self) -> u64 {
        self.0.lock().unwrap().grants
    }

    /// Returns true if there was a grant after `time` whose worker index and scenario index satisfy `predicate`.
    pub fn has_grant_since(&self, time: u64, predicate: impl Fn(usize, usize) -> bool) -> bool {
        let records = self.0.lock().unwrap();
        records.last_grants.iter().any(|((worker, scenario), last)| *last > time && predicate(*worker, *scenario))
    }

    pub fn format_totals(&self) -> String {
        let faults = self.fault_count();
        let grants = self.grant_count();
        format!("{faults} faults {:?} and {grants} grants", self.0.lock().unwrap().faults)
    }

    pub fn take_events(&self) -> Vec<Event> {
        std::mem::take(&mut self.0.lock().unwrap().events)
    }
}
