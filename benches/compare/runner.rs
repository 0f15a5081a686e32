//! Starts the server and the drivers, and runs the sides' jobs alternately.

use std::collections::{HashMap, HashSet};
use std::process::Command;
use std::time::Duration;

use futures::future::try_join_all;
use zk_recipes::Framework;
use zk_recipes_testkit::{Cluster, Proxy};

use crate::cases::{Case, Driver, MIXED_TREE, Metric, Network, Side};
use crate::job::{Job, Outcome};
use crate::peers::Peer;

/// The number of unmeasured runs before a driver's first job of each workload, for the JIT compilers of Curator and
/// the server.
const WARM_UP_RUNS: u32 = 4;

pub struct Run {
    pub outcome: Outcome,
    pub requests_per_cycle: f64,
    pub megabytes: f64,
}

pub struct CaseResult {
    pub network: Network,
    pub case: Case,
    /// The runs of each side.
    pub runs: Vec<Vec<Run>>,
}

pub struct Runner {
    network: Network,
    cluster: Cluster,
    proxy: Option<Proxy>,
    zk: Framework,
    drivers: HashMap<Driver, Peer>,
    warmed_up: HashSet<(Driver, String)>,
    run_count: usize,
    run_duration: Duration,
    job_count: usize,
}

impl Runner {
    pub async fn start(network: Network, run_count: usize, run_duration: Duration) -> Self {
        let members = if network == Network::Ensemble { 3 } else { 1 };
        let cluster = Cluster::builder().production().members(members).start().await.unwrap();
        let proxy = (network == Network::Delayed).then(|| cluster.proxy().unwrap());
        if let Some(proxy) = &proxy {
            proxy.delay(Duration::from_millis(1));
        }
        let zk = Framework::builder(cluster.connect_string()).connect().await.unwrap();
        Self {
            network,
            cluster,
            proxy,
            zk,
            drivers: HashMap::new(),
            warmed_up: HashSet::new(),
            run_count,
            run_duration,
            job_count: 0,
        }
    }

    pub async fn measure(&mut self, case: Case) -> CaseResult {
        for side in &case.sides {
            let is_first_job = self.warmed_up.insert((side.driver, side.job.workload.clone()));
            if is_first_job && side.driver != Driver::Kazoo {
                let (repeats, duration_factor) =
                    if side.job.node_count > 0 { (WARM_UP_RUNS, 1) } else { (1, WARM_UP_RUNS) };
                for _ in 0..repeats {
                    self.run_job(side, self.run_duration * duration_factor).await;
                }
            }
        }
        let mut runs: Vec<Vec<Run>> = case.sides.iter().map(|_| Vec::new()).collect();
        for _ in 0..self.run_count * case.splits as usize {
            for (side, runs) in case.sides.iter().zip(&mut runs) {
                if case.metric == Metric::Memory {
                    self.drivers.remove(&side.driver);
                }
                runs.push(self.run_job(side, self.run_duration / case.splits).await);
            }
        }
        CaseResult { network: self.network, case, runs }
    }

    async fn run_job(&mut self, side: &Side, run_duration: Duration) -> Run {
        self.job_count += 1;
        let job = Job {
            servers: self.proxy.as_ref().map_or_else(|| self.cluster.connect_string(), Proxy::connect_string),
            path: format!("/{}", self.job_count),
            ramp_millis: run_duration.as_millis() as u64 / 5,
            run_millis: run_duration.as_millis() as u64,
            ..side.job.clone()
        };
        self.create_nodes(&job).await;
        let requests_before = self.get_request_count().await;
        let peer = self.drivers.entry(side.driver).or_insert_with(|| spawn_driver(side.driver));
        let outcome = Outcome::parse(&peer.run_command(&job.to_string()).await);
        let megabytes = read_resident_megabytes(peer.process.child().id(), "VmHWM");
        let requests_per_cycle = (self.get_request_count().await - requests_before) as f64 / outcome.cycles;
        if let Some(proxy) = &self.proxy {
            // Clears the request log, which would otherwise grow without limit.
            proxy.take_requests();
        }
        self.zk.delete(&job.path).with_children().if_exists().await.unwrap();
        Run { outcome, requests_per_cycle, megabytes }
    }

    async fn create_nodes(&self, Job { path, node_count, workload, .. }: &Job) {
        self.zk.create(path).await.unwrap();
        let parent_count = node_count.div_ceil(1_000);
        let create_subtree = |parent: usize| {
            let mut transaction = self.zk.transaction().create(format!("{path}/{parent}"), "");
            for leaf in 0..(node_count - parent * 1_000).min(1_000) {
                transaction = transaction.create(format!("{path}/{parent}/{leaf}"), [7; 100]);
            }
            transaction.into_future()
        };
        try_join_all((0..parent_count).map(create_subtree)).await.unwrap();
        if workload != MIXED_TREE {
            return;
        }
        for parent in 0..parent_count {
            for (leaf, bytes) in [(250, 900_000), (750, 90_000)] {
                self.zk.set(format!("{path}/{parent}/{leaf}"), vec![7; bytes]).await.unwrap();
            }
        }
    }

    async fn get_request_count(&self) -> u64 {
        self.cluster.metric("zk_packets_received").await.unwrap().into_iter().sum()
    }
}

fn spawn_driver(driver: Driver) -> Peer {
    match driver {
        Driver::ZkRecipes => Peer::spawn(Command::new(std::env::current_exe().unwrap()).arg("--driver")),
        Driver::Curator => Peer::java("benches/peers/CuratorBench.java", &[], &[]),
        Driver::Kazoo => Peer::python("benches/peers/kazoo_bench.py", &[]),
    }
}

/// Returns `field` of `/proc/<pid>/status` in megabytes, or NaN on systems other than Linux.
pub fn read_resident_megabytes(pid: u32, field: &str) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let kilobytes =
        status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().nth(1)?.parse::<f64>().ok());
    kilobytes.unwrap_or(f64::NAN) / 1024.0
}
