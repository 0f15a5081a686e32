//! Counts cycles and records their latencies.

use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

use crate::job::{Job, Outcome};

pub struct Recorder {
    ramp_duration: Duration,
    window_duration: Duration,
    window_start: OnceLock<Instant>,
    statistics: Mutex<Statistics>,
}

struct Statistics {
    total_cycles: u64,
    window_cycles: u64,
    latency_micros: Histogram<u64>,
}

impl Recorder {
    pub fn new(job: &Job) -> Self {
        let statistics = Statistics { total_cycles: 0, window_cycles: 0, latency_micros: Histogram::new(3).unwrap() };
        Self {
            ramp_duration: Duration::from_millis(job.ramp_millis),
            window_duration: Duration::from_millis(job.run_millis),
            window_start: OnceLock::new(),
            statistics: Mutex::new(statistics),
        }
    }

    /// Starts the ramp-up, which is followed by the measurement window.
    pub fn start(&self) {
        self.window_start.get_or_init(|| Instant::now() + self.ramp_duration);
    }

    /// Returns the start time of the next cycle, or `None` if the measurement window has ended.
    pub fn start_cycle(&self) -> Option<Instant> {
        let now = Instant::now();
        let is_running = self.window_start.get().is_none_or(|start| now < *start + self.window_duration);
        is_running.then_some(now)
    }

    /// Records a cycle and, if `is_timed`, its latency since `start`. A latency that ends after the measurement window
    /// is recorded too, or starvation would be invisible.
    pub fn record(&self, start: Instant, is_timed: bool) {
        self.record_batch([(start, Instant::now())], is_timed);
    }

    /// Records the start and end times in `samples`, for tasks so fast that they would contend for the mutex.
    pub fn record_batch(&self, samples: impl IntoIterator<Item = (Instant, Instant)>, is_timed: bool) {
        let mut statistics = self.statistics.lock().unwrap();
        let window = self.window_start.get().map(|start| *start..*start + self.window_duration);
        for (start, end) in samples {
            statistics.total_cycles += 1;
            if let Some(window) = &window
                && end >= window.start
            {
                statistics.window_cycles += u64::from(end < window.end);
                if is_timed {
                    statistics.latency_micros.record((end - start).as_micros() as u64).unwrap();
                }
            }
        }
    }

    pub fn compute_outcome(&self) -> Outcome {
        let statistics = self.statistics.lock().unwrap();
        Outcome {
            per_second: statistics.window_cycles as f64 / self.window_duration.as_secs_f64(),
            p50_micros: statistics.latency_micros.value_at_quantile(0.5) as f64,
            p99_micros: statistics.latency_micros.value_at_quantile(0.99) as f64,
            cycles: statistics.total_cycles as f64,
        }
    }
}
