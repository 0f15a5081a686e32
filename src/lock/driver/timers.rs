//! `Timers`: the deadlines of all queues, behind one runtime timer.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use crate::lock::acquire_state::QueueId;
use crate::time::{RuntimeInstant, RuntimeTimer};

/// A deadline cannot be cancelled. Its queue ignores it instead.
pub(super) struct Timers {
    deadlines: BinaryHeap<Reverse<(RuntimeInstant, QueueId)>>,
    timer: RuntimeTimer,
}

impl Timers {
    pub fn new() -> Self {
        Self { deadlines: BinaryHeap::new(), timer: RuntimeTimer::after(Duration::ZERO) }
    }

    pub fn insert(&mut self, deadline: RuntimeInstant, id: QueueId) {
        self.deadlines.push(Reverse((deadline, id)));
    }

    pub fn pop_due(&mut self, now: RuntimeInstant) -> Option<(RuntimeInstant, QueueId)> {
        self.deadlines.peek().filter(|Reverse((deadline, _))| *deadline <= now)?;
        self.deadlines.pop().map(|Reverse(entry)| entry)
    }

    pub async fn wait_until_due(&mut self) {
        let Some(&Reverse((deadline, _))) = self.deadlines.peek() else { return std::future::pending().await };
        self.timer.set_deadline(deadline);
        (&mut self.timer).await;
    }
}
