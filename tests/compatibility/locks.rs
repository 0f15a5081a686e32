//! Earlier releases and this build on one lock.

use std::collections::BTreeMap;

use futures::FutureExt;
use zk_recipes::{Fairness, Mode};

use crate::peers::Peer;
use crate::support::*;
use crate::{LOCKS_RELEASE, RECIPES_RELEASE, build_released_command};

enum Contender {
    Current(Waiter),
    Released(Peer),
}

impl Contender {
    fn is_waiting(&mut self) -> bool {
        match self {
            Self::Current(waiter) => waiter.is_waiting(),
            Self::Released(peer) => peer.read_response().now_or_never().is_none(),
        }
    }
}

/// Returns the grant order and the parked count for the manual's example queue. Odd numbers are writers, and 1 is
/// granted first.
fn get_expected_order(policy: Fairness) -> (&'static [&'static [usize]], usize) {
    match policy {
        Fairness::StrictFifo => (&[&[1], &[2], &[3], &[4], &[5], &[6]], 0),
        Fairness::WriterPreferred => (&[&[1], &[3], &[5], &[2, 4, 6]], 3),
        _ => (&[&[1], &[2, 4, 6], &[3], &[5]], 2),
    }
}

#[tokio::test]
async fn both_builds_exclude_each_other_and_keep_each_policys_order() {
    for commit in [LOCKS_RELEASE, RECIPES_RELEASE] {
        check_order_beside_release(commit).await;
    }
}

async fn check_order_beside_release(commit: &str) {
    let context = TestContext::new().await;
    for_each_policy(async |policy, path| {
        let lock = context.zk.rw_lock(path, policy).unwrap();
        let (grant_order, parked_count) = get_expected_order(policy);
        for released in [[1, 2, 5], [3, 4, 6]] {
            let mut queue = BTreeMap::new();
            for number in 1..=6 {
                let mode = if number % 2 == 1 { Mode::Write } else { Mode::Read };
                let contender = if released.contains(&number) {
                    let mut command = build_released_command(commit, "zkr", &context);
                    command
                        .args(["lock", "--policy", &policy.to_string()])
                        .args((mode == Mode::Read).then_some("--read"));
                    Contender::Released(Peer::spawn(command.args([path, "--", "sh", "-c", "echo granted; read line"])))
                } else {
                    Contender::Current(Waiter::start(&context.connect().await.rw_lock(path, policy).unwrap(), mode))
                };
                queue.insert(number, contender);
                context.wait_for_child_count(path, number).await;
                if number == 1 {
                    eventually(async || !queue.get_mut(&1).unwrap().is_waiting()).await;
                }
            }
            eventually(async || {
                lock.participants().await.unwrap().iter().filter(|participant| participant.parked).count()
                    == parked_count
            })
            .await;

            for group in grant_order {
                let mut holders: Vec<_> = group.iter().map(|number| (*number, queue.remove(number).unwrap())).collect();
                for (_, holder) in holders.iter_mut().filter(|(number, _)| *number > 1) {
                    eventually(async || !holder.is_waiting()).await;
                }
                assert!(queue.values_mut().all(Contender::is_waiting), "{policy}: beside {group:?}");
                for (_, holder) in holders {
                    match holder {
                        Contender::Current(waiter) => waiter.wait_for_grant().await.release().await.unwrap(),
                        Contender::Released(mut peer) => {
                            peer.send_command("");
                            eventually(async || peer.process.child().try_wait().unwrap().is_some()).await;
                        }
                    }
                }
            }
            context.wait_for_child_count(path, 0).await;
        }
    })
    .await;
}

#[tokio::test]
async fn earlier_releases_are_excluded_by_contenders_with_priorities_and_tenants() {
    let context = TestContext::new().await;
    for commit in [LOCKS_RELEASE, RECIPES_RELEASE] {
        let path = &format!("/{commit}");
        let lock = context.zk.rw_lock(path, Fairness::PriorityFirst).unwrap();
        let holder = lock.clone().with_tenant("a").write().await.unwrap();
        // The tenant's gate is deleted in the background.
        context.wait_for_child_count(path, 1).await;
        let mut waiters = Vec::new();
        for priority in [3, 2, 1] {
            waiters.push(context.enqueue(path, &lock.clone().with_priority(priority), Mode::Write).await);
        }
        let mut command = build_released_command(commit, "zkr", &context);
        let status = command.args(["lock", "--timeout", "0s", path, "--", "true"]).status().unwrap();
        assert_eq!(status.code(), Some(124));
        drop(holder);
        for waiter in waiters {
            waiter.wait_for_grant().await.release().await.unwrap();
        }
        assert!(command.status().unwrap().success());
    }
}

#[tokio::test]
async fn earlier_release_campaigns_and_observes_beside_parked_candidates() {
    let context = TestContext::new().await;
    let election = context.zk.election("/leader").unwrap().with_policy(Fairness::PriorityFirst);
    let leader = election.campaign("first").await.unwrap();
    let _candidates = [3, 2, 1].map(|priority| {
        let election = election.clone().with_priority(priority);
        Waiter(tokio::spawn(async move { Ok(election.campaign("candidate").await?.into()) }))
    });
    eventually(async || election.participants().await.unwrap().iter().filter(|each| each.parked).count() == 2).await;

    let mut peer = Peer::spawn(&mut build_released_command(RECIPES_RELEASE, "released_peer", &context));
    assert_eq!(soon(peer.run_command("leader /leader")).await, "first");
    let mut command = build_released_command(RECIPES_RELEASE, "zkr", &context);
    let status = command.args(["elect", "--timeout", "0s", "/leader", "--", "true"]).status().unwrap();
    assert_eq!(status.code(), Some(124));
    leader.resign().await.unwrap();
}
