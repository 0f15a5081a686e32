//! The benchmark cases.

use std::fmt;

use zk_recipes::Fairness;

use crate::job::Job;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Network {
    Loopback,
    /// Through the proxy, which adds 1 ms each way.
    Delayed,
    Ensemble,
}

impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Driver {
    ZkRecipes,
    Curator,
    Kazoo,
}

/// The quantity that a row's ratio compares.
#[derive(Clone, Copy, PartialEq)]
pub enum Metric {
    Rate,
    P99,
    /// The percentage of the time during which the lock is held.
    Utilization,
    /// Peak resident set size of a fresh process.
    Memory,
}

/// One implementation in a [`Case`], and one row of the table.
pub struct Side {
    pub label: String,
    pub driver: Driver,
    pub job: Job,
}

/// A comparison of several sides. The first side is the baseline.
pub struct Case {
    pub name: String,
    pub metric: Metric,
    /// The number of shorter runs that each run is split into, each on a new connection.
    pub splits: u32,
    pub sides: Vec<Side>,
}

/// The name prefix of the seven lock shapes.
pub const SHAPE_PREFIX: &str = "lock ";
/// A tree in which each parent also has children of 900 KB and 90 KB.
pub const MIXED_TREE: &str = "mixed-tree";
pub const FIFO: &str = "fifo";
pub const FIFO_BY_DROP: &str = "fifo+drop";
const DEFAULT_LABELS: [&str; 2] = ["Curator", "zk-recipes"];

/// Sessions, tasks per session, and the percentage of tasks that read. A task never changes its mode.
const SHAPES: [(usize, usize, u8); 7] =
    [(1, 1, 0), (8, 1, 0), (64, 1, 0), (4, 16, 0), (4, 16, 90), (1, 100, 99), (10, 100, 0)];

impl Side {
    /// `label` is also the job's variant, except for the aliases of zk-recipes' FIFO variants.
    fn new(label: &str, job: &Job) -> Self {
        let (driver, variant) = match label {
            "Curator" | "NodeCache" | "CuratorCache" | "TreeCache" => (Driver::Curator, label),
            "kazoo" => (Driver::Kazoo, label),
            "zk-recipes" => (Driver::ZkRecipes, FIFO),
            "zk-recipes+drop" => (Driver::ZkRecipes, FIFO_BY_DROP),
            "cached" => (Driver::ZkRecipes, "fifo+cached"),
            _ => (Driver::ZkRecipes, label),
        };
        Self { label: label.to_owned(), driver, job: Job { variant: variant.into(), ..job.clone() } }
    }
}

impl Case {
    fn new(name: impl Into<String>, job: &Job, labels: &[&str]) -> Self {
        let sides = labels.iter().map(|label| Side::new(label, job)).collect();
        Self { name: name.into(), metric: Metric::Rate, splits: 1, sides }
    }
}

pub fn build_cases(network: Network) -> Vec<Case> {
    let mut cases = build_shape_cases(network);
    for workload in ["mutex", "election", "semaphore"] {
        for sessions in [1, 8] {
            let job = Job::new(workload, sessions, 1);
            cases.push(Case::new(
                format!("{workload} {sessions}x1"),
                &job,
                &["Curator", "zk-recipes", "zk-recipes+drop"],
            ));
        }
    }
    cases.extend(build_policy_cases());
    cases.extend(build_cached_lock_cases());
    cases.extend(build_key_cases());
    cases.extend(build_local_handover_cases());
    if network == Network::Ensemble {
        return cases;
    }
    cases.extend(build_preference_cases());
    cases.extend(build_recipe_cases());
    cases.push(Case::new("persistent node: start, close", &Job::new("register", 1, 1), &DEFAULT_LABELS));
    cases.push(Case::new("group: join, seen, leave, seen", &Job::new("group", 2, 1), &DEFAULT_LABELS));
    let cache_labels: &[&str] = match network {
        Network::Loopback => &["CuratorCache", "NodeCache", "zk-recipes"],
        // Curator's NodeCaches start sequentially, which takes a minute with network delay.
        _ => &["CuratorCache", "zk-recipes"],
    };
    cases.push(Case::new("cache: write to subscriber", &Job::new("notify", 2, 1), cache_labels));
    cases.push(Case::new("cache: start 10,000", &Job::with_nodes("caches", 10_000), cache_labels));
    cases.extend(build_tree_cases("tree: load"));
    let mixed_tree = Job::with_nodes(MIXED_TREE, 20_000);
    cases.push(Case::new("tree: load 20,000, 40 of them large", &mixed_tree, &["CuratorCache", "zk-recipes"]));
    if network == Network::Loopback {
        cases.push(Case::new("tree: delete 10,000", &Job::with_nodes("delete-tree", 10_000), &DEFAULT_LABELS));
        cases.extend(build_watch_cases());
        cases.extend(build_long_queue_cases());
        cases.extend(build_operation_cases());
        cases.extend(build_memory_cases());
    }
    cases
}

fn build_shape_cases(network: Network) -> Vec<Case> {
    let other_policies: Vec<_> = Fairness::ALL[1..].iter().map(Fairness::to_string).collect();
    let mut labels = vec!["Curator", FIFO, FIFO_BY_DROP];
    if network != Network::Ensemble {
        labels.extend(other_policies.iter().map(String::as_str));
    }
    if network == Network::Loopback {
        labels.push("kazoo");
    }
    let build_case = |(sessions, tasks, read_percent)| {
        let name = format!("{SHAPE_PREFIX}{sessions}x{tasks}, {read_percent}% reads");
        Case::new(name, &Job { read_percent, ..Job::new("lock", sessions, tasks) }, &labels)
    };
    SHAPES.map(build_case).into()
}

/// The paths of `own-keys` exist before the run. The other workloads include our clean-up, and not Curator's.
fn build_key_cases() -> [Case; 4] {
    let existing_paths = Job { node_count: 1_000, ..Job::new("own-keys", 1, 1_000) };
    [
        Case::new("keys: a new key 1x1", &Job::new("new-keys", 1, 1), &DEFAULT_LABELS),
        Case::new("keys: a new key 1x1000", &Job::new("new-keys", 1, 1_000), &DEFAULT_LABELS),
        Case::new("keys: an existing path each 1x1000", &existing_paths, &DEFAULT_LABELS),
        Case::new("keys: random of 10,000 4x250", &Job::new("random-keys", 4, 250), &DEFAULT_LABELS),
    ]
}

/// One session. In `random-modes`, each call is a read with the probability `read_percent`.
fn build_local_handover_cases() -> [Case; 2] {
    let labels = ["Curator", FIFO, FIFO_BY_DROP];
    let random_modes = Job { read_percent: 98, ..Job::new("random-modes", 1, 150) };
    [
        Case::new("local: 1x20 writers", &Job::new("lock", 1, 20), &labels),
        Case::new("local: 1x150, 2% of calls write", &random_modes, &labels),
    ]
}

fn build_recipe_cases() -> Vec<Case> {
    let rows = [
        ("counter: add", "add", 1, 1),
        ("counter: add", "add", 1, 64),
        ("counter: add", "add", 4, 16),
        ("work queue: put", "put", 1, 1),
        ("work queue: put", "put", 1, 64),
        ("multi-lock of three", "multi-lock", 1, 1),
        ("three permits at once", "permits", 1, 1),
        ("barrier: set, remove, wait", "barrier", 1, 1),
        ("double barrier: a round", "meet", 4, 1),
        ("lock, revoke, release", "revoke", 1, 1),
        ("discovery: register, query, remove", "discovery", 1, 1),
    ];
    let mut cases = Vec::new();
    for (name, workload, sessions, tasks) in rows {
        let job = Job::new(workload, sessions, tasks);
        cases.push(Case::new(format!("recipe {name} {sessions}x{tasks}"), &job, &DEFAULT_LABELS));
    }
    // For these, `tasks` is the number of items.
    for item_count in [500, 20_000] {
        for sessions in [1, 4, 40] {
            let name = format!("recipe work queue: drain {item_count}, {sessions} sessions");
            let job = Job::new("drain", sessions, item_count);
            cases.push(Case::new(name, &job, &["Curator", "take_many", "run", "take"]));
        }
    }
    cases.push(Case::new("recipe shards: 256 move as 4 join", &Job::new("rebalance", 4, 1), &["zk-recipes"]));
    cases
}

/// Writers only, under the policies that park them. All priorities are equal, so that every task is served.
fn build_policy_cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for (sessions, tasks) in [(5, 1), (3, 10)] {
        let labels = ["Curator", "reader-preferred", "phase-fair", "priority-first", "fifo+tenants"];
        cases.push(Case::new(
            format!("policies: writers {sessions}x{tasks}"),
            &Job::new("lock", sessions, tasks),
            &labels,
        ));
    }
    for (workload, labels) in [
        ("mutex", &["Curator", "priority-first", "fifo+tenants"][..]),
        ("election", &["Curator", "priority-first"]),
        ("semaphore", &["Curator", "priority-first", "fifo+tenants"]),
    ] {
        cases.push(Case::new(format!("policies: {workload} 8x1"), &Job::new(workload, 8, 1), labels));
    }
    cases
}

/// The third case records only the writer's latency.
fn build_cached_lock_cases() -> [Case; 4] {
    let labels = ["Curator", "cached"];
    let readers = Job { read_percent: 100, ..Job::new("lock", 5, 20) };
    let with_writer =
        Job { workload: "rare-writer".into(), sessions: 6, timed_mode: "write".into(), ..readers.clone() };
    let writers = Job { hold_micros: 100, ..Job::new("lock", 4, 16) };
    [
        Case::new("cached: 1x1", &Job::new("lock", 1, 1), &labels),
        Case::new("cached: 5x20 readers", &readers, &labels),
        Case::new("cached: 5x20 readers, a plain writer every 100 ms", &with_writer, &labels),
        Case { metric: Metric::Utilization, ..Case::new("cached: 4x16 writers, 100 µs holds", &writers, &labels) },
    ]
}

/// Each row has a small and a large size. A multi-node cache takes at most 1,000 nodes.
fn build_watch_cases() -> Vec<Case> {
    let only_ours = &DEFAULT_LABELS[1..];
    let rows = [
        ("tree without data: nodes loaded", "watch-stats", 10_000, &DEFAULT_LABELS[..]),
        ("tree with a filter for a tenth: nodes listed", "watch-filtered", 10_000, &DEFAULT_LABELS),
        ("persistent watch: events", "watch-events", 10_000, &DEFAULT_LABELS),
        ("discovery: update to balancer", "watch-discover", 10_000, &DEFAULT_LABELS),
        ("gzip: set and get of so many numbers", "watch-gzip", 10_000, &DEFAULT_LABELS),
        ("layers: write to merged value", "watch-layers", 1_000, only_ours),
        ("node views: write to tokio receiver", "watch-views", 10_000, only_ours),
        ("sync of a tree", "watch-sync-tree", 10_000, only_ours),
        ("sync of node caches", "watch-sync-nodes", 10_000, only_ours),
        ("get of a pipeline so deep", "watch-get", 10_000, only_ours),
    ];
    let mut cases = Vec::new();
    for (name, workload, large_count, labels) in rows {
        for node_count in [10, large_count] {
            let job = Job { sessions: 2, ..Job::with_nodes(workload, node_count) };
            cases.push(Case::new(format!("watches: {name}, {node_count}"), &job, labels));
        }
    }
    cases
}

/// The waiters are interleaved over ten sessions, so that every handoff is between two sessions.
fn build_long_queue_cases() -> [Case; 3] {
    let build_case = |name: &str, label, task_counts: &[usize]| {
        let build_side = |&tasks: &usize| Side {
            label: format!("{} waiting", 10 * tasks),
            ..Side::new(label, &Job::new("queue", 10, tasks))
        };
        Case { name: name.into(), metric: Metric::Rate, splits: 1, sides: task_counts.iter().map(build_side).collect() }
    };
    [
        build_case("queue: zk-recipes", FIFO, &[1, 100, 1_000]),
        build_case("queue: phase-fair", "phase-fair", &[40, 400]),
        build_case("queue: Curator", "Curator", &[1, 100]),
    ]
}

fn build_preference_cases() -> [Case; 3] {
    [("read", "reader-preferred"), ("read", "phase-fair"), ("write", "writer-preferred")].map(|(mode, policy)| {
        let job = Job { read_percent: 90, hold_micros: 1_000, timed_mode: mode.into(), ..Job::new("lock", 8, 4) };
        let case = Case::new(format!("p99 {mode} wait 8x4, 1 ms holds, {policy}"), &job, &["Curator", FIFO, policy]);
        Case { metric: Metric::P99, ..case }
    })
}

/// The client coalesces a burst into one write on some connections and not on others, so these take many samples.
fn build_operation_cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for workload in ["create", "get", "set", "exists"] {
        for tasks in [1, 1_000] {
            let job = Job::new(workload, 1, tasks);
            let case = Case::new(format!("op {workload} x{tasks}"), &job, &["bare", "zk-recipes", "with-lock"]);
            cases.push(Case { splits: 5, ..case });
        }
    }
    cases
}

/// The `CuratorCache` of Curator 5.4 stops loading at 65,535 nodes, so larger trees use its older `TreeCache`.
fn build_tree_cases(name: &str) -> [Case; 3] {
    [(1, "CuratorCache"), (60, "CuratorCache"), (100, "TreeCache")].map(|(thousands, baseline)| {
        let job = Job::with_nodes("tree", thousands * 1_000);
        Case::new(format!("{name} {thousands},000"), &job, &[baseline, "zk-recipes"])
    })
}

fn build_memory_cases() -> Vec<Case> {
    let lock_job = Job { read_percent: 90, ..Job::new("lock", 4, 16) };
    let mut cases = vec![Case::new("memory: lock 4x16", &lock_job, &DEFAULT_LABELS)];
    for lock_count in [1_000, 11_000] {
        let job = Job::with_nodes("hold", lock_count);
        cases.push(Case::new(format!("memory: {lock_count} locks held"), &job, &DEFAULT_LABELS));
    }
    cases.extend(build_tree_cases("memory: tree of").into_iter().skip(1));
    for case in &mut cases {
        case.metric = Metric::Memory;
    }
    cases
}
