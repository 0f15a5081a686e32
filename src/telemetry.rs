//! Every metric that the crate reports. Without the `metrics` feature, all of this compiles to nothing.
//!
//! No label contains a session id, or a path other than a work queue's, so cardinality is bounded.

#![cfg_attr(not(feature = "metrics"), expect(unused_variables, reason = "without `metrics` there is no recorder"))]

use std::time::Duration;

pub(crate) const IS_ENABLED: bool = cfg!(feature = "metrics");

type Labels<'a> = &'a [(&'static str, &'static str)];

#[derive(Clone, Copy)]
pub(crate) struct Metric(#[cfg_attr(not(feature = "metrics"), expect(dead_code))] &'static str);

pub(crate) const CONNECTIONS: Metric = Metric("zk_connections");
pub(crate) const SESSIONS_LOST: Metric = Metric("zk_sessions_lost_total");
pub(crate) const LEASE_LEFT: Metric = Metric("zk_lease_left_seconds");
pub(crate) const IN_FLIGHT: Metric = Metric("zk_requests_in_flight");
pub(crate) const RETRIES: Metric = Metric("zk_retries_total");
pub(crate) const UNKNOWN_OUTCOMES: Metric = Metric("zk_unknown_outcomes_total");
pub(crate) const WAITING: Metric = Metric("zk_locks_waiting");
pub(crate) const HELD: Metric = Metric("zk_locks_held");
pub(crate) const WAITS: Metric = Metric("zk_lock_wait_seconds");
pub(crate) const HOLDS: Metric = Metric("zk_lock_hold_seconds");
pub(crate) const LOSSES: Metric = Metric("zk_locks_lost_total");
pub(crate) const STALE_CACHES: Metric = Metric("zk_stale_caches");
pub(crate) const INVALID_VALUES: Metric = Metric("zk_invalid_values_total");
pub(crate) const QUEUE_ITEMS: Metric = Metric("zk_queue_items");
pub(crate) const QUEUE_AGE: Metric = Metric("zk_queue_oldest_ready_seconds");
pub(crate) const QUEUE_RETRIES: Metric = Metric("zk_queue_retries_total");
pub(crate) const QUEUE_DEAD_LETTERS: Metric = Metric("zk_queue_dead_letters_total");

#[cfg(feature = "metrics")]
fn describe_metrics() {
    for (counter, description) in [
        (SESSIONS_LOST, "Sessions that expired or were abandoned"),
        (RETRIES, "Retries that the retry policy allowed"),
        (UNKNOWN_OUTCOMES, "Writes whose outcome could not be determined"),
        (LOSSES, "Guards that were lost, by cause"),
        (INVALID_VALUES, "Invalid values that last_good has ignored"),
        (QUEUE_RETRIES, "Failed attempts at a message that were retried"),
        (QUEUE_DEAD_LETTERS, "Messages that were moved to a dead-letter queue"),
    ] {
        metrics::describe_counter!(counter.0, description);
    }
    for (gauge, description) in [
        (CONNECTIONS, "Handles, by the state of their connection"),
        (LEASE_LEFT, "How long guards would outlast an outage that began now"),
        (IN_FLIGHT, "Requests that await a response"),
        (WAITING, "Pending acquires"),
        (HELD, "Guards that are not yet dropped"),
        (STALE_CACHES, "Caches that may be stale"),
        (QUEUE_ITEMS, "Items of a work queue, by state"),
        (QUEUE_AGE, "How long the first ready item of a work queue has waited"),
    ] {
        metrics::describe_gauge!(gauge.0, description);
    }
    metrics::describe_histogram!(WAITS.0, "How long acquires waited");
    metrics::describe_histogram!(HOLDS.0, "How long guards were held");
}

/// Describes the metrics, and registers the counters at zero. Otherwise, an alert on a counter's increase would miss
/// the first event.
pub(crate) fn register_metrics(loss_causes: [&'static str; 5]) {
    #[cfg(feature = "metrics")]
    describe_metrics();
    for counter in [SESSIONS_LOST, RETRIES, UNKNOWN_OUTCOMES, INVALID_VALUES] {
        counter.add(&[], 0);
    }
    for cause in loss_causes {
        LOSSES.add(&[("cause", cause)], 0);
    }
}

impl Metric {
    pub fn increment(self, labels: Labels) {
        self.add(labels, 1);
    }

    fn add(self, labels: Labels, amount: u64) {
        #[cfg(feature = "metrics")]
        metrics::counter!(self.0, to_labels(labels)).increment(amount);
    }

    /// Sets a gauge that cannot be summed over handles, labeled with `handle_name`. `None` is reported as NaN.
    pub fn set(self, handle_name: &str, value: Option<Duration>) {
        #[cfg(feature = "metrics")]
        metrics::gauge!(self.0, "handle" => handle_name.to_owned())
            .set(value.map_or(f64::NAN, |value| value.as_secs_f64()));
    }

    /// Adds `amount` to this counter of the work queue at `path`.
    pub fn add_for_queue(self, path: &str, amount: u64) {
        #[cfg(feature = "metrics")]
        metrics::counter!(self.0, "queue" => path.to_owned()).increment(amount);
    }

    /// Sets this gauge of the work queue at `path`.
    pub fn set_for_queue(self, path: &str, labels: Labels, value: f64) {
        #[cfg(feature = "metrics")]
        metrics::gauge!(self.0, [vec![metrics::Label::new("queue", path.to_owned())], to_labels(labels)].concat())
            .set(value);
    }

    /// Adds `amount` to this gauge until the result is dropped.
    pub fn add_to_gauge(self, labels: Labels, amount: usize) -> GaugeGuard {
        let level = GaugeGuard {
            #[cfg(feature = "metrics")]
            gauge: metrics::gauge!(self.0, to_labels(labels)),
            #[cfg(feature = "metrics")]
            amount: 0.into(),
        };
        level.set(amount);
        level
    }

    /// Adds 1 to `gauge` until the result is dropped, then records the elapsed time in this histogram.
    pub fn stopwatch(self, gauge: Self, labels: Labels) -> Stopwatch {
        Stopwatch {
            _level: gauge.add_to_gauge(labels, 1),
            #[cfg(feature = "metrics")]
            histogram: metrics::histogram!(self.0, to_labels(labels)),
            #[cfg(feature = "metrics")]
            start_time: std::time::Instant::now(),
        }
    }
}

#[cfg(feature = "metrics")]
fn to_labels(labels: Labels) -> Vec<metrics::Label> {
    labels.iter().map(|(key, value)| metrics::Label::from_static_parts(key, value)).collect()
}

/// One owner's contribution to a gauge. It is subtracted on drop.
pub(crate) struct GaugeGuard {
    #[cfg(feature = "metrics")]
    gauge: metrics::Gauge,
    #[cfg(feature = "metrics")]
    amount: std::sync::atomic::AtomicUsize,
}

impl GaugeGuard {
    pub fn set(&self, amount: usize) {
        #[cfg(feature = "metrics")]
        {
            let previous = self.amount.swap(amount, std::sync::atomic::Ordering::Relaxed);
            self.gauge.increment(amount as f64 - previous as f64);
        }
    }
}

impl Drop for GaugeGuard {
    fn drop(&mut self) {
        self.set(0);
    }
}

pub(crate) struct Stopwatch {
    _level: GaugeGuard,
    #[cfg(feature = "metrics")]
    histogram: metrics::Histogram,
    #[cfg(feature = "metrics")]
    start_time: std::time::Instant,
}

#[cfg(feature = "metrics")]
impl Drop for Stopwatch {
    fn drop(&mut self) {
        self.histogram.record(self.start_time.elapsed());
    }
}
