//! The fault run: worker processes use every recipe on a real ensemble while faults are injected into both.
//!
//! `CHAOS_FAULTS` and `CHAOS_GRANTS` set its minimum fault and grant counts, and `CHAOS_SEED` seeds the faults. A
//! further fifth of those counts runs under stock settings, where each fault takes longer.

mod checker;
mod expiry_race;
mod faults;
mod handlers;
mod history;
mod priorities;
mod process;
mod worker;
mod workloads;

use std::time::{Duration, Instant};

use futures::future::join_all;
use zk_recipes::Framework;
use zk_recipes_testkit::{Cluster, eventually, soon};

use history::{Event, History, now_nanos};
use process::Worker;
use worker::{FLOOD_PATH, GROUP_PATH, UNTOUCHED_COUNTER, build_scenarios, get_counter_path};

const WORKER_COUNT: usize = 4;
const FAULTS_PER_BURST: u64 = 25;

fn read_env_u64(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| {
        text.parse().unwrap_or_else(|_| panic!("{name} must be an unsigned integer, got {text:?}"))
    })
}

#[tokio::test(flavor = "multi_thread")]
async fn invariants_hold_under_faults() {
    if let Ok(config) = std::env::var(process::WORKER_ENV_VAR) {
        return worker::run(&config).await;
    }
    let fault_count = read_env_u64("CHAOS_FAULTS", 25);
    let grant_count = read_env_u64("CHAOS_GRANTS", 2_000);
    let session_timeout = Duration::from_secs(2);
    let cluster = Cluster::ensemble().await.unwrap();
    run_with_faults(cluster, None, session_timeout, fault_count, grant_count).await;

    let cluster = Cluster::builder().members(3).partitionable().stock().start().await.unwrap();
    let leader = cluster.leader().await;
    let session_timeout = Duration::from_secs(4);
    run_with_faults(cluster, leader, session_timeout, fault_count / 5, grant_count / 5).await;
}

/// Runs until there have been `faults` faults and `grants` grants. No worker connects to `excluded_member`.
async fn run_with_faults(
    mut cluster: Cluster,
    excluded_member: Option<usize>,
    session_timeout: Duration,
    faults: u64,
    grants: u64,
) {
    let seed = read_env_u64("CHAOS_SEED", fastrand::u32(..).into());
    let history = History::default();
    println!("seed {seed}, session timeout {session_timeout:?}");
    let empty_backup = cluster.back_up().unwrap();
    let zk = connect_and_initialize(&cluster, "before the wipe").await;
    for scenario in build_scenarios() {
        zk.create(get_counter_path(&scenario.path)).data("0").with_parents().await.unwrap();
    }
    zk.create(FLOOD_PATH).await.unwrap();
    let servers: Vec<_> =
        (0..3).filter(|member| Some(*member) != excluded_member).map(|member| cluster.address(member)).collect();
    let mut workers: Vec<_> =
        (0..WORKER_COUNT).map(|number| Worker::start(number, servers.clone(), session_timeout, &history)).collect();

    let started = Instant::now();
    let mut random = fastrand::Rng::with_seed(seed);
    while history.fault_count() < faults {
        let burst_end = faults.min(history.fault_count() + FAULTS_PER_BURST);
        let is_burst_active = || history.fault_count() < burst_end;
        tokio::join!(
            faults::inject_server_faults(&mut cluster, session_timeout, &history, random.fork(), is_burst_active),
            join_all(workers.iter_mut().map(|worker| faults::inject_client_faults(
                worker,
                &history,
                random.fork(),
                is_burst_active
            ))),
        );
        // During a burst of faults, the locks mostly wait for session expiries. Runs without faults until the grant
        // count has caught up.
        while history.grant_count() < grants * history.fault_count().min(faults) / faults {
            let previous_count = history.grant_count();
            eventually(async || history.grant_count() > previous_count).await;
        }
    }

    let healed_at = now_nanos();
    for (index, scenario) in build_scenarios().iter().enumerate() {
        for worker in 0..WORKER_COUNT {
            let is_expected = |grantee, scenario_index| {
                scenario_index == index && (grantee == worker || !scenario.is_starvation_free())
            };
            eventually(async || history.has_grant_since(healed_at, is_expected)).await;
        }
    }
    join_all(workers.iter_mut().map(|worker| soon(worker.quiesce()))).await;
    // The workers' sessions are still open, so nothing but their own clean-up has removed nodes.
    eventually(async || cluster.ephemeral_count().await.unwrap() == 2 * WORKER_COUNT as u64).await;
    eventually(async || zk.children(GROUP_PATH).await.unwrap().len() == WORKER_COUNT).await;
    for scenario in build_scenarios() {
        let counter = zk.get(get_counter_path(&scenario.path)).await.unwrap();
        assert_eq!(
            counter.data,
            counter.stat.version.to_string().as_bytes(),
            "an update of {} was lost",
            scenario.path
        );
    }
    let events = history.take_events();
    let workload_events =
        events.iter().filter_map(|event| if let Event::Workload(event) = event { Some(*event) } else { None });
    let lock_summary = checker::check_history(&events, &build_scenarios()).unwrap();
    let workload_events: Vec<_> = workload_events.collect();
    let handler_summary = handlers::drain_and_check(&zk, &workload_events).await.unwrap();
    let workload_summary = workloads::drain_and_check(&zk, workload_events).await.unwrap();

    for worker in &workers {
        worker.proxy.cut();
    }
    zk.close().await.unwrap();
    cluster.restore(&empty_backup).await.unwrap();
    connect_and_initialize(&cluster, "after the wipe").await;
    for worker in &workers {
        worker.proxy.heal();
    }
    join_all(workers.iter_mut().map(|worker| soon(worker.quiesce()))).await;
    println!(
        "{} in {:.0?}\n{lock_summary}\n{workload_summary}\n{handler_summary}",
        history.format_totals(),
        started.elapsed()
    );
}

async fn connect_and_initialize(cluster: &Cluster, value: &str) -> Framework {
    let zk = Framework::builder(cluster.connect_string()).connect().await.unwrap();
    zk.create(UNTOUCHED_COUNTER).data(value).with_parents().await.unwrap();
    zk
}
