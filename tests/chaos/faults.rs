//! Fault injection. Each fault is reverted before the end of its loop iteration.

use std::time::Duration;

use fastrand::Rng;
use tokio::time::{sleep, timeout};
use zk_recipes_testkit::{Cluster, Direction, Fault, Op};

use crate::handlers::CRASH_WINDOW;
use crate::history::History;
use crate::process::{CRASH_COMMAND, FLOOD_COMMAND, Worker};

/// Sleeps for a random duration of up to `max_factor` times `session_timeout`.
async fn sleep_randomly(random: &mut Rng, session_timeout: Duration, max_factor: f64) {
    sleep(session_timeout.mul_f64(random.f64() * max_factor)).await;
}

pub async fn inject_server_faults(
    cluster: &mut Cluster,
    session_timeout: Duration,
    history: &History,
    mut random: Rng,
    should_continue: impl Fn() -> bool,
) {
    let kinds = ["leader killed", "follower isolated", "leader isolated", "follower killed"];
    for kind in kinds.into_iter().cycle().skip(random.usize(..4)).take_while(|_| should_continue()) {
        sleep_randomly(&mut random, session_timeout, 2.0).await;
        let Some(leader) = cluster.leader().await else { continue };
        let member = if kind.starts_with("leader") { leader } else { (leader + random.usize(1..3)) % 3 };
        history.record_fault(kind);
        if kind.ends_with("killed") {
            cluster.kill(member);
            sleep_randomly(&mut random, session_timeout, 1.0).await;
            cluster.restart(member).await.unwrap();
        } else {
            cluster.isolate(member);
            sleep_randomly(&mut random, session_timeout, 2.5).await;
            cluster.heal();
        }
        cluster.wait_until_serving().await.unwrap();
    }
}

pub async fn inject_client_faults(
    worker: &mut Worker,
    history: &History,
    mut random: Rng,
    should_continue: impl Fn() -> bool,
) {
    while should_continue() {
        sleep_randomly(&mut random, worker.session_timeout, 1.5).await;
        worker.assert_running();
        // Most faults then hit a lock holder.
        let _ = timeout(worker.session_timeout, worker.extend_holds()).await;
        worker.proxy.take_requests();
        let kind = match random.u8(..15) {
            0 => inject_partition(worker, &mut random, None).await,
            1 => inject_partition(worker, &mut random, Some(Direction::Both)).await,
            2 => inject_partition(worker, &mut random, Some(Direction::Requests)).await,
            3 => inject_partition(worker, &mut random, Some(Direction::Replies)).await,
            4 => {
                // A server would not expire the session before the lease has expired.
                worker.proxy.cut();
                sleep(worker.session_timeout.mul_f64(0.7)).await;
                let expired = worker.proxy.expire_sessions().await;
                worker.proxy.heal();
                if expired.is_ok() { "session expired" } else { "connection cut" }
            }
            5 => {
                worker.process.freeze().unwrap();
                sleep_randomly(&mut random, worker.session_timeout, 1.8).await;
                worker.process.thaw().unwrap();
                "client frozen"
            }
            6 => {
                worker.restart();
                "client killed"
            }
            7 => {
                worker.process.freeze().unwrap();
                sleep(worker.session_timeout.mul_f64(0.9 + random.f64() * 0.4)).await;
                worker.process.thaw().unwrap();
                "client frozen"
            }
            8 => {
                worker.send_command(FLOOD_COMMAND);
                "flood"
            }
            14 => {
                worker.send_command(CRASH_COMMAND);
                // A later command could be lost with the process.
                sleep(3 * CRASH_WINDOW).await;
                "handler asked to crash"
            }
            choice => {
                let (fault, kind) = if choice < 12 {
                    (Fault::DropReply, "reply dropped")
                } else {
                    (Fault::DropRequest, "request dropped")
                };
                let op = [Op::Create, Op::Multi, Op::Multi, Op::Children, Op::GetData][random.usize(..5)];
                let _ = worker.proxy.trap(fault, move |request| request.op == op);
                kind
            }
        };
        history.record_fault(kind);
    }
}

async fn inject_partition(worker: &Worker, random: &mut Rng, stalled: Option<Direction>) -> &'static str {
    match stalled {
        Some(direction) => worker.proxy.stall(direction),
        None => worker.proxy.cut(),
    }
    sleep_randomly(random, worker.session_timeout, 1.8).await;
    worker.proxy.heal();
    match stalled {
        None => "connection cut",
        Some(Direction::Both) => "silent partition",
        Some(_) => "one-way partition",
    }
}
