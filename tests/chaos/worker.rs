//! The code of a worker process.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures::StreamExt;
use futures::future::{Either, join_all, select};
use futures::stream::FuturesUnordered;
use tokio::io::AsyncReadExt;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use zk_recipes::{
    Error, Fairness, Framework, Guard, GuardState, Mode, MultiLock, RetryForever, RwLock, ServiceInstance, Shard, Tree,
    TreeCache,
};

use crate::history::{Event, Hold, now_nanos};
use crate::priorities;
use crate::process::{CRASH_COMMAND, EVENT_MARKER, FLOOD_COMMAND, HOLD_COMMAND};

pub const GROUP_PATH: &str = "/group";
pub const FLOOD_PATH: &str = "/flooded";
const FLOOD_SIZE: usize = 5_000;
const TASKS_PER_SCENARIO: usize = 2;
const SHARD_COUNT: usize = 3;
const KEY_COUNT: usize = 10;
const EXTENDED_HOLD_NANOS: u64 = 1_000_000_000;

static HOLD_DEADLINE: AtomicU64 = AtomicU64::new(0);

#[derive(Clone, Copy)]
pub enum Recipe {
    Lock(Fairness),
    /// Mostly used by one worker, which is therefore granted without listing the children. The others use it rarely.
    QuietLock(Fairness),
    /// Each worker uses a different policy.
    MixedLock,
    /// All workers but one cache the lock.
    CachedLock(Fairness),
    Shard,
    /// Each worker locks several keys at once, so that their requests are batched.
    Key,
    Election,
    Semaphore(usize),
    /// These have random priorities with aging. All but the election have tenants.
    PriorityLock,
    PriorityElection,
    PrioritySemaphore(usize),
    /// Random priorities under a policy with a cycle, so that some acquires fail.
    CyclicMutex,
}

impl Recipe {
    pub fn get_permits(self) -> Option<usize> {
        match self {
            Self::Semaphore(permits) | Self::PrioritySemaphore(permits) => Some(permits),
            _ => None,
        }
    }

    fn has_readers(self) -> bool {
        matches!(self, Self::Lock(_) | Self::QuietLock(_) | Self::MixedLock | Self::CachedLock(_) | Self::PriorityLock)
    }
}

/// A recipe, and the path on which all workers contend for it.
pub struct Scenario {
    pub path: String,
    pub recipe: Recipe,
}

impl Scenario {
    /// Returns true if no worker can starve while all of them acquire continuously.
    pub fn is_starvation_free(&self) -> bool {
        match self.recipe {
            Recipe::Lock(policy) | Recipe::QuietLock(policy) | Recipe::CachedLock(policy) => {
                matches!(policy, Fairness::StrictFifo | Fairness::PhaseFair)
            }
            Recipe::MixedLock | Recipe::Shard | Recipe::Key | Recipe::CyclicMutex => false,
            Recipe::Election | Recipe::Semaphore(_) => true,
            Recipe::PriorityLock | Recipe::PriorityElection | Recipe::PrioritySemaphore(_) => true,
        }
    }
}

pub fn build_scenarios() -> Vec<Scenario> {
    let mut scenarios = Vec::new();
    let mut add_scenario = |name: &str, recipe| scenarios.push(Scenario { path: format!("/{name}"), recipe });
    for policy in Fairness::ALL.iter().copied() {
        add_scenario(&policy.to_string(), Recipe::Lock(policy));
    }
    for policy in [Fairness::StrictFifo, Fairness::ReaderPreferred] {
        add_scenario(&format!("quiet-{policy}"), Recipe::QuietLock(policy));
    }
    for policy in [Fairness::StrictFifo, Fairness::WriterPreferred] {
        add_scenario(&format!("cached-{policy}"), Recipe::CachedLock(policy));
    }
    for shard in 0..SHARD_COUNT {
        add_scenario(&format!("shard-{shard}"), Recipe::Shard);
    }
    for key in 0..KEY_COUNT {
        add_scenario(&format!("key-{key}"), Recipe::Key);
    }
    add_scenario("mixed", Recipe::MixedLock);
    add_scenario("priority-lock", Recipe::PriorityLock);
    add_scenario("priority-election", Recipe::PriorityElection);
    add_scenario("priority-semaphore", Recipe::PrioritySemaphore(2));
    add_scenario("cyclic", Recipe::CyclicMutex);
    add_scenario("election", Recipe::Election);
    add_scenario("semaphore", Recipe::Semaphore(2));
    scenarios
}

/// No worker writes to it, so after a wipe it has the same version and the same zxid offset in its epoch.
pub const UNTOUCHED_COUNTER: &str = "/counters/untouched";

pub fn get_counter_path(scenario: &str) -> String {
    format!("/counters{scenario}")
}

fn report_event(event: Event) {
    println!("{EVENT_MARKER}{}", serde_json::to_string(&event).unwrap());
}

pub async fn run(config: &str) {
    let [worker_id, timeout_millis, servers] = config.split(' ').collect::<Vec<_>>()[..] else {
        panic!("expected `<index> <timeout_millis> <servers>`, got {config:?}")
    };
    let builder = Framework::builder(servers).session_timeout(Duration::from_millis(timeout_millis.parse().unwrap()));
    let zk = builder.retry_policy(RetryForever::new(Duration::from_millis(50))).connect().await.unwrap();
    let mut tasks = JoinSet::new();
    for (index, _) in build_scenarios()
        .iter()
        .enumerate()
        .filter(|(_, scenario)| !matches!(scenario.recipe, Recipe::Shard | Recipe::Key))
    {
        for _ in 0..TASKS_PER_SCENARIO {
            tasks.spawn(run_contender(zk.clone(), worker_id.parse().unwrap(), index));
        }
    }
    tasks.spawn(run_shard_member(zk.clone(), worker_id.to_owned()));
    tasks.spawn(run_keyed_locks(zk.clone()));
    tasks.spawn(run_multi_lock(zk.clone(), worker_id.parse().unwrap()));
    tasks.spawn(crate::handlers::run(zk.clone(), |event| report_event(Event::Workload(event))));
    tasks.spawn(crate::workloads::run(zk.clone(), |event| report_event(Event::Workload(event))));

    let group = zk.group(GROUP_PATH).unwrap();
    let discovery = zk.discovery("/services").unwrap();
    let members = group.members().await.unwrap();
    let counters = zk.tree_cache("/counters").await.unwrap();
    let _membership = retry_join(|| group.join(worker_id, "")).await;
    let instance = ServiceInstance::new("worker", "localhost", 1).with_id(worker_id);
    let _registration = retry_join(|| discovery.register(instance.clone())).await;
    let service = discovery.service("worker").await.unwrap();
    let mut input = tokio::io::stdin();
    let handle_commands = async {
        loop {
            match input.read_u8().await {
                Ok(HOLD_COMMAND) => HOLD_DEADLINE.store(now_nanos() + EXTENDED_HOLD_NANOS, Ordering::Relaxed),
                Ok(CRASH_COMMAND) => crate::handlers::request_crash(),
                Ok(FLOOD_COMMAND) => {
                    tokio::spawn(send_flood(zk.clone()));
                }
                _ => break,
            }
        }
    };
    tokio::select! {
        () = handle_commands => tasks.shutdown().await,
        result = tasks.join_next() => {
            eprintln!("a task exited: {result:?}");
            std::process::exit(1);
        }
    }

    members.watch().wait_for(|all| all.len() == crate::WORKER_COUNT).await.unwrap();
    service.watch().wait_for(|all| all.len() == crate::WORKER_COUNT).await.unwrap();
    loop {
        wait_until_cache_matches(&counters, &zk).await;
        report_event(Event::Quiesced);
        if input.read_u8().await.is_err() {
            return;
        }
    }
}

async fn retry_join<T, F: Future<Output = Result<T, Error>>>(join: impl Fn() -> F) -> T {
    loop {
        match join().await {
            // A restart of the ensemble has renewed a killed predecessor's session, or this session has ended.
            Err(Error::NodeExists { .. } | Error::OutcomeUnknown { .. }) => {}
            result => return result.unwrap(),
        }
    }
}

/// Leaves and joins again every few seconds, as in a rolling deploy, and sometimes removes a shard meanwhile.
async fn run_shard_member(zk: Framework, id: String) {
    let shards = zk.shards("/shards", SHARD_COUNT).unwrap().with_rebalance_delay(Duration::from_millis(200));
    let shards = shards.with_handover_timeout(Duration::from_millis(200));
    let resize = async |shard_count| match shards.resize(shard_count).await {
        // No member has joined yet, or the ensemble was wiped.
        Err(Error::NoNode { .. }) => {}
        outcome => outcome.unwrap(),
    };
    let mut shard_tasks = JoinSet::new();
    loop {
        resize(SHARD_COUNT).await;
        let mut assigned_shards = match shards.join(&id).await {
            // As in `retry_join`, or the ensemble was wiped during the call.
            Err(Error::NodeExists { .. } | Error::OutcomeUnknown { .. } | Error::NoNode { .. }) => continue,
            result => result.unwrap(),
        };
        let mut restart_timer = Box::pin(sleep(Duration::from_millis(fastrand::u64(1_000..6_000))));
        while let Either::Left((Some(shard), _)) = select(Box::pin(assigned_shards.next()), &mut restart_timer).await {
            shard_tasks.spawn(use_shard(zk.clone(), shard));
            while let Some(result) = shard_tasks.try_join_next() {
                result.unwrap();
            }
        }
        assigned_shards.leave().await.unwrap();
        if fastrand::u8(..3) == 0 {
            resize(SHARD_COUNT - 1).await;
            sleep(Duration::from_millis(fastrand::u64(..300))).await;
        }
    }
}

/// Sometimes hangs, which only the handover timeout or another loss ends.
async fn use_shard(zk: Framework, shard: Shard) {
    let scenarios = build_scenarios();
    let index = scenarios.iter().position(|scenario| matches!(scenario.recipe, Recipe::Shard)).unwrap() + shard.index();
    let hold = record_hold(&shard, index).await;
    increment_counter(&zk, &shard, &scenarios[index], index).await;
    let is_hanging = fastrand::u8(..30) == 0;
    while is_hanging && shard.state() != GuardState::Lost {
        monitor_guard(&shard, hold).await;
    }
    let _ = timeout(Duration::from_millis(100), shard.contended()).await;
    monitor_guard(&shard, hold).await;
}

/// Some lock paths exist and some do not, so batches also fail in part.
async fn run_keyed_locks(zk: Framework) {
    let locks = zk.keyed_mutex("/").unwrap();
    let scenarios = build_scenarios();
    let lock_key = async |index: usize| {
        let guard = locks.lock(&scenarios[index].path[1..]).await.unwrap();
        record_hold(&guard, index).await;
        guard.release().await.or_else(ignore_loss).unwrap();
    };
    loop {
        let indexes = (0..scenarios.len()).filter(|index| matches!(scenarios[*index].recipe, Recipe::Key));
        let selected_indexes: Vec<_> = indexes.filter(|_| fastrand::u8(..4) > 0).collect();
        join_all(selected_indexes.into_iter().map(lock_key)).await;
        // After a long pause, the lock paths are deleted with their claims again.
        let max_pause_millis = if fastrand::u8(..8) == 0 { 4_000 } else { 50 };
        sleep(Duration::from_millis(fastrand::u64(..max_pause_millis))).await;
    }
}

/// Half of the workers list the two locks in reverse order.
async fn run_multi_lock(zk: Framework, worker: usize) {
    let indexes = if worker.is_multiple_of(2) { [0, 3] } else { [3, 0] };
    let [first, second] = indexes.map(|index| create_lock(&zk, &build_scenarios()[index], worker));
    let multi_lock = MultiLock::new().write(&first).write(&second);
    loop {
        let guard = multi_lock.lock().await.unwrap();
        join_all(guard.guards().iter().zip(indexes).map(|(part, index)| record_hold(part, index))).await;
        drop(guard);
        sleep(Duration::from_millis(fastrand::u64(..200))).await;
    }
}

async fn wait_until_cache_matches(counters: &TreeCache, zk: &Framework) {
    let mut expected = Vec::new();
    for name in zk.children("/counters").await.unwrap() {
        expected.push((zk.get(format!("/counters/{name}")).await.unwrap().data, name));
    }
    let get_cached = |tree: &Tree| -> Vec<_> {
        tree.children("/counters").map(|(path, node)| (node.data().unwrap().to_vec(), path.name().to_owned())).collect()
    };
    counters.wait_for(|tree| !tree.is_stale() && get_cached(tree) == expected).await.unwrap();
}

async fn send_flood(zk: Framework) {
    let data = vec![0; 1 << fastrand::usize(..10)];
    let mut writes: FuturesUnordered<_> = (0..FLOOD_SIZE).map(|_| zk.set(FLOOD_PATH, &data).into_future()).collect();
    while writes.next().await.is_some() {}
}

async fn run_contender(zk: Framework, worker: usize, index: usize) {
    let scenario = build_scenarios().swap_remove(index);
    let _cache_handle = create_lock(&zk, &scenario, worker);
    loop {
        // Some acquires are cancelled at whatever point they have reached.
        let acquire_timeout =
            if fastrand::u8(..10) == 0 { Duration::from_millis(fastrand::u64(..10)) } else { Duration::MAX };
        let Ok(guard) = timeout(acquire_timeout, acquire_guard(&zk, &scenario, worker)).await else { continue };
        let mut guard = guard.unwrap();
        let hold = record_hold(&guard, index).await;
        if hold.exclusive {
            increment_counter(&zk, &guard, &scenario, index).await;
            report_event(Event::FencedWrite(hold));
        }
        if scenario.recipe.has_readers() && fastrand::u8(..10) == 0 {
            guard.downgrade().await.or_else(ignore_loss).unwrap();
            monitor_guard(&guard, Hold { exclusive: false, ..hold }).await;
        }
        if fastrand::u8(..50) == 0 {
            revoke_own_guard(&zk, &guard).await;
        }
        if fastrand::bool() {
            guard.release().await.or_else(ignore_loss).unwrap();
        }
        // Sleeps, so that the preferred mode does not starve the other.
        sleep(Duration::from_millis(fastrand::u64(..30))).await;
        if matches!(scenario.recipe, Recipe::QuietLock(_)) && worker != index % crate::WORKER_COUNT {
            sleep(Duration::from_secs(2).mul_f64(fastrand::f64())).await;
            // Succeeds only if the lock path has no children. Its sequence numbers then restart.
            let _ = zk.delete(&scenario.path).await;
        }
    }
}

fn create_lock(zk: &Framework, scenario: &Scenario, worker: usize) -> RwLock {
    let lock = |policy| zk.rw_lock(&scenario.path, policy).unwrap();
    match scenario.recipe {
        Recipe::CachedLock(policy) if worker > 0 => lock(policy).with_caching(Duration::from_secs(1)),
        Recipe::Lock(policy) | Recipe::QuietLock(policy) | Recipe::CachedLock(policy) => lock(policy),
        _ => lock(Fairness::ALL[worker % Fairness::ALL.len()]),
    }
}

async fn acquire_guard(zk: &Framework, scenario: &Scenario, worker: usize) -> Result<Guard, Error> {
    match scenario.recipe {
        Recipe::Election => Ok(zk.election(&scenario.path)?.campaign(worker.to_string()).await?.into()),
        Recipe::Semaphore(permits) if fastrand::u8(..10) == 0 => {
            let mut all = zk.semaphore(&scenario.path, permits)?.acquire_many(permits).await?;
            join_all(all[1..].iter().map(|permit| record_hold(permit, build_scenarios().len() - 1))).await;
            Ok(all.swap_remove(0))
        }
        Recipe::Semaphore(permits) => zk.semaphore(&scenario.path, permits)?.acquire().await,
        Recipe::PriorityLock => priorities::acquire_lock(zk, &scenario.path).await,
        Recipe::PriorityElection => priorities::campaign(zk, &scenario.path, worker).await,
        Recipe::PrioritySemaphore(permits) => priorities::acquire_permit(zk, &scenario.path, permits).await,
        Recipe::CyclicMutex => priorities::acquire_cyclic_mutex(zk, &scenario.path).await,
        _ if fastrand::u8(..3) == 0 => create_lock(zk, scenario, worker).write().await,
        _ => create_lock(zk, scenario, worker).read().await,
    }
}

async fn record_hold(guard: &Guard, scenario: usize) -> Hold {
    let exclusive = guard.mode() == Mode::Write && build_scenarios()[scenario].recipe.get_permits().is_none();
    let from = now_nanos();
    let hold = Hold { scenario, token: guard.token().into(), exclusive, from, until: from };
    if guard.state() == GuardState::Lost {
        return Hold { exclusive: false, ..hold };
    }
    report_event(Event::Granted(hold));
    monitor_guard(guard, hold).await;
    hold
}

/// Holds `guard` for at least 1 ms, and until its state is certain, so that it is observed valid right up to its loss.
async fn monitor_guard(guard: &Guard, hold: Hold) {
    loop {
        sleep(Duration::from_millis(1)).await;
        let until = now_nanos();
        let state = guard.state();
        if state == GuardState::Lost {
            return report_event(Event::Lost);
        }
        report_event(Event::StillHeld(Hold { until, ..hold }));
        if state == GuardState::Held && until > HOLD_DEADLINE.load(Ordering::Relaxed) {
            return;
        }
    }
}

/// Passes no expected version, so that the guard alone protects the counter.
async fn increment_counter(zk: &Framework, guard: &Guard, scenario: &Scenario, index: usize) {
    let path = get_counter_path(&scenario.path);
    let value = String::from_utf8(zk.get(&path).await.unwrap().data).unwrap().parse::<u64>().unwrap() + 1;
    let write = guard.transaction().set(&path, value.to_string(), None);
    let write = if fastrand::bool() { write.exactly_once() } else { write };
    match write.await {
        Ok(_) => report_event(Event::CounterSet { scenario: index, value }),
        Err(Error::Lost { .. } | Error::OutcomeUnknown { .. }) => {}
        Err(error) => panic!("{error}"),
    }
}

/// The revocation request must reach `guard`, and must neither invalidate it nor wake a waiter too early.
async fn revoke_own_guard(zk: &Framework, guard: &Guard) {
    let queue = zk.participants(guard.path()).await.unwrap();
    if let Some(holder) = queue.iter().find(|participant| participant.node == guard.node().name())
        && zk.revoke(guard.path(), holder).await.is_ok()
    {
        guard.revoked().await;
    }
}

fn ignore_loss(error: Error) -> Result<(), Error> {
    if matches!(error, Error::Lost { .. }) { Ok(()) } else { Err(error) }
}
