//! Generated schedules, replayed on both the model and a real server.

use std::collections::BTreeMap;

use futures::future::join_all;
use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::TestRunner;
use zk_recipes::{Fairness, Framework, Guard, Mode};
use zk_recipes_engine::check::{SESSIONS, Simulation, Step, schedules};

use crate::support::*;

struct Replay<'a> {
    sessions: &'a [(Framework, Proxy)],
    policy: Fairness,
    path: String,
    model: Simulation,
    waiters: BTreeMap<u64, Waiter>,
    holders: BTreeMap<u64, Guard>,
    last_task_id: u64,
}

fn select_task(candidates: Vec<u64>, pick: usize) -> Option<u64> {
    candidates.get(pick % candidates.len().max(1)).copied()
}

/// Returns the mode, the parked flag and the holding flag of each of `entries`, in order. The waiting writers are last
/// and count as parked, because an early claim depends on timers and on what a session has recently listed.
fn summarize_queue(entries: impl Iterator<Item = (Mode, bool, bool)>) -> Vec<(Mode, bool, bool)> {
    let (waiting_writers, mut others): (Vec<_>, Vec<_>) =
        entries.partition(|(mode, _, holds)| *mode == Mode::Write && !holds);
    others.extend(waiting_writers.iter().map(|_| (Mode::Write, true, false)));
    others
}

impl Replay<'_> {
    /// Applies `step` if its outcome is independent of timing once the model and the server are quiescent.
    async fn apply_step(&mut self, step: Step) {
        let mut attempt = None;
        match step {
            Step::Acquire { session, mode, priority, waits } => {
                let lock = self.sessions[session].0.rw_lock(&self.path, self.policy).unwrap().with_priority(priority);
                self.last_task_id += 1;
                if waits {
                    self.waiters.insert(self.last_task_id, Waiter::start(&lock, mode));
                } else {
                    attempt = Some(try_acquire(&lock, mode).await.unwrap());
                }
            }
            Step::Cancel { pick } => {
                if let Some(task) = select_task(self.model.waiters(), pick) {
                    self.waiters.remove(&task);
                }
            }
            Step::Release { pick } => {
                if let Some(task) = select_task(self.model.holders(), pick) {
                    self.holders.remove(&task);
                }
            }
            Step::Downgrade { .. } => {
                for guard in self.holders.values_mut().filter(|guard| guard.mode() == Mode::Write) {
                    guard.downgrade().await.unwrap();
                }
            }
            Step::Disconnect { session, .. } => {
                let (zk, proxy) = &self.sessions[session];
                disconnect(zk, proxy).await;
                proxy.heal();
                zk.exists("/").await.unwrap();
            }
            _ => return,
        }
        self.model.apply(step).and_then(|()| self.model.apply(Step::Settle)).unwrap();
        if let Some(guard) = attempt {
            assert_eq!(guard.is_some(), self.model.holders().contains(&self.last_task_id), "{step:?}");
            self.holders.extend(guard.map(|guard| (self.last_task_id, guard)));
        }
        self.assert_matches_model().await;
    }

    async fn assert_matches_model(&mut self) {
        for task in self.model.holders() {
            if let Some(waiter) = self.waiters.remove(&task) {
                self.holders.insert(task, waiter.wait_for_grant().await);
            }
        }
        let entries = self.model.get_queue_entries();
        let expected = summarize_queue(
            entries.iter().map(|entry| (entry.contender.mode(), entry.scheme.is_none(), entry.is_unblocked)),
        );
        let lock = self.sessions[0].0.rw_lock(&self.path, self.policy).unwrap();
        eventually(async || {
            let participants = lock.participants().await.unwrap();
            summarize_queue(participants.iter().map(|entry| (entry.mode, entry.parked, entry.holds))) == expected
        })
        .await;
        self.wait_until_quiescent().await;
        assert!(self.waiters.values().all(Waiter::is_waiting), "{}: {entries:?}", self.path);
    }

    /// Waits until the sessions have evaluated the last step. Whether a writer keeps an early claim depends on the
    /// order of its listing and the next step.
    async fn wait_until_quiescent(&self) {
        let is_quiescent = async |(zk, proxy): &(Framework, Proxy)| {
            zk.exists("/").await.unwrap();
            take_requests(proxy).iter().all(|request| request.op == Op::Exists)
        };
        let is_round_quiescent = async || !join_all(self.sessions.iter().map(is_quiescent)).await.contains(&false);
        // Nagle's algorithm can delay a request until just after the response to `exists`.
        eventually(async || is_round_quiescent().await && is_round_quiescent().await).await;
    }
}

#[tokio::test]
async fn model_and_real_server_agree() {
    let context = TestContext::new().await;
    for_each_policy(async |policy, path| {
        let sessions = &join_all((0..SESSIONS).map(|_| context.connect_via_proxy())).await;
        let mut runner = TestRunner::deterministic();
        for case in 0..40 {
            let path = format!("{path}/{case}");
            let model = Simulation::new(policy);
            let waiters = BTreeMap::new();
            let holders = BTreeMap::new();
            let mut replay = Replay { sessions, policy, path, model, waiters, holders, last_task_id: 0 };
            for step in schedules().new_tree(&mut runner).unwrap().current() {
                replay.apply_step(step).await;
            }
        }
    })
    .await;
}
