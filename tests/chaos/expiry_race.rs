//! Reproduces the worst-case timing for a lease, which random faults would rarely hit.
//!
//! A waiter on a follower is frozen, the lock is released, and the waiter resumes just before the leader expires its
//! session. Its writes succeed, but the follower has not reported the session's activity to the leader, so they do not
//! prove that the session was renewed.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Duration;

use futures::future::join_all;
use tokio::time::sleep;
use zk_recipes::{Framework, GuardState};
use zk_recipes_testkit::{Cluster, Direction, Op, Proxy, Tethered, eventually, soon};

use crate::history::now_nanos;
use crate::read_env_u64;

const WAITER_ENV_VAR: &str = "CHAOS_SLEEPER";
const MARKER: &str = "valid at ";
const TICK: Duration = Duration::from_secs(2);
const SESSION_TIMEOUT: Duration = Duration::from_secs(6);
const CONCURRENT_TRIALS: u32 = 6;

#[tokio::test(flavor = "multi_thread")]
async fn waiter_resumed_just_before_expiry_never_overlaps_next_holder() {
    if let Ok(config) = std::env::var(WAITER_ENV_VAR) {
        return hold_until_lost(&config).await;
    }
    let rounds = read_env_u64("CHAOS_FAULTS", 25).div_ceil(100);
    let mut granted = 0;
    for _ in 0..rounds {
        // A ping just before the expiry renews the session, and each new leader pings at another phase of the tick.
        let cluster = Cluster::builder().members(3).stock().start().await.unwrap();
        let leader = cluster.leader().await.unwrap();
        let zk = Framework::builder(cluster.address(leader).to_string()).connect().await.unwrap();
        let trials = (0..CONCURRENT_TRIALS).map(async |index| {
            let proxy = Proxy::new([cluster.address((leader + 1 + index as usize % 2) % 3)]).unwrap();
            let margin = Duration::from_millis(100) + Duration::from_millis(500) * index / (CONCURRENT_TRIALS - 1);
            run_trial(&zk, &proxy, &format!("/lock-{index}"), margin).await
        });
        granted += join_all(trials).await.into_iter().filter(|was_granted| *was_granted).count();
    }
    println!(
        "{} waiters resumed just before expiry, and {granted} were granted",
        rounds * u64::from(CONCURRENT_TRIALS)
    );
}

/// Resumes the frozen waiter `margin` before its session expires. Returns true if it was granted the lock.
async fn run_trial(zk: &Framework, proxy: &Proxy, path: &str, margin: Duration) -> bool {
    let first_guard = zk.mutex(path).unwrap().lock().await.unwrap();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["expiry_race::", "--nocapture"]).env(WAITER_ENV_VAR, format!("{path} {}", proxy.connect_string()));
    let mut waiter = Tethered::spawn(command.stdout(Stdio::piped())).unwrap();
    let output = BufReader::new(waiter.child().stdout.take().unwrap()).lines().map_while(Result::ok);
    let read_last_time = move || output.filter_map(|line| line.split_once(MARKER)?.1.parse::<u64>().ok()).last();
    let last_valid_at = tokio::task::spawn_blocking(read_last_time);
    eventually(async || proxy.take_requests().iter().any(|request| request.op == Op::GetData)).await;
    let mutex = zk.mutex(path).unwrap();
    let next_holder = tokio::spawn(async move { (mutex.lock().await.unwrap(), now_nanos()) });

    // Sessions expire on multiples of the tick, by the monotonic clock. The leader last renews this session
    // within a second of the freeze, so in the same tick.
    let tick = TICK.as_nanos() as u64;
    let tick_start = (now_nanos() / tick + 1) * tick;
    let duration_until = |time: u64| Duration::from_nanos(time.saturating_sub(now_nanos()));
    sleep(duration_until(tick_start) + TICK * 2 / 5).await;
    waiter.freeze().unwrap();
    first_guard.release().await.unwrap();
    sleep((duration_until(tick_start + tick) + SESSION_TIMEOUT).saturating_sub(margin)).await;
    waiter.thaw().unwrap();
    sleep(margin * 3 / 4).await;
    proxy.stall(Direction::Both);

    let (_guard, granted_at) = soon(next_holder).await.unwrap();
    sleep(Duration::from_millis(100)).await;
    drop(waiter);
    let last_valid_at = last_valid_at.await.unwrap();
    assert!(last_valid_at < Some(granted_at), "two holders of {path}, resumed {margin:?} before the expiry");
    last_valid_at.is_some()
}

async fn hold_until_lost(config: &str) {
    let (path, server) = config.split_once(' ').unwrap();
    let zk = Framework::builder(server).session_timeout(SESSION_TIMEOUT).connect().await.unwrap();
    let guard = zk.mutex(path).unwrap().lock().await.unwrap();
    loop {
        let time = now_nanos();
        if guard.state() == GuardState::Lost {
            return;
        }
        println!("{MARKER}{time}");
        sleep(Duration::from_millis(5)).await;
    }
}
