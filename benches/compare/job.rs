//! The drivers' line protocol: a [`Job`] per request and an [`Outcome`] per response, with fields in declaration order.

use std::fmt;
use std::str::FromStr;

#[derive(Clone, Debug, Default)]
pub struct Job {
    pub servers: String,
    pub workload: String,
    /// A policy, a Curator class, `bare` or `with-lock`. A policy may end in `+drop`, `+cached` or `+tenants`.
    pub variant: String,
    pub path: String,
    pub sessions: usize,
    /// Per session.
    pub tasks: usize,
    pub read_percent: u8,
    pub hold_micros: u64,
    /// The lock mode whose latencies are recorded: `all`, `read` or `write`.
    pub timed_mode: String,
    /// The number of nodes created for the job, 1,000 per parent.
    pub node_count: usize,
    /// The ramp-up time before the measurement window.
    pub ramp_millis: u64,
    pub run_millis: u64,
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { servers, workload, variant, path, sessions, tasks, read_percent, hold_micros, .. } = self;
        write!(f, "{servers} {workload} {variant} {path} {sessions} {tasks} {read_percent} {hold_micros} ")?;
        write!(f, "{} {} {} {}", self.timed_mode, self.node_count, self.ramp_millis, self.run_millis)
    }
}

fn parse_field<T: FromStr>(fields: &mut std::str::Split<'_, char>) -> T {
    let text = fields.next().expect("the line has too few fields");
    text.parse().unwrap_or_else(|_| panic!("cannot parse field {text:?} as {}", std::any::type_name::<T>()))
}

impl Job {
    pub fn new(workload: &str, sessions: usize, tasks: usize) -> Self {
        Self { workload: workload.into(), sessions, tasks, timed_mode: "all".into(), ..Self::default() }
    }

    /// Returns a job for one task, on a tree of `node_count` nodes.
    pub fn with_nodes(workload: &str, node_count: usize) -> Self {
        Self { node_count, ..Self::new(workload, 1, 1) }
    }

    pub fn parse(line: &str) -> Self {
        let fields = &mut line.split(' ');
        Self {
            servers: parse_field(fields),
            workload: parse_field(fields),
            variant: parse_field(fields),
            path: parse_field(fields),
            sessions: parse_field(fields),
            tasks: parse_field(fields),
            read_percent: parse_field(fields),
            hold_micros: parse_field(fields),
            timed_mode: parse_field(fields),
            node_count: parse_field(fields),
            ramp_millis: parse_field(fields),
            run_millis: parse_field(fields),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Outcome {
    pub per_second: f64,
    pub p50_micros: f64,
    pub p99_micros: f64,
    /// The total cycle count, including cycles outside the measurement window.
    pub cycles: f64,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {} {}", self.per_second, self.p50_micros, self.p99_micros, self.cycles)
    }
}

impl Outcome {
    pub fn parse(line: &str) -> Self {
        let fields = &mut line.split(' ');
        Self {
            per_second: parse_field(fields),
            p50_micros: parse_field(fields),
            p99_micros: parse_field(fields),
            cycles: parse_field(fields),
        }
    }
}
