//! The order of grants under each policy.

use std::collections::BTreeMap;

use zk_recipes::{Error, Fairness, Guard, Mode, RwLock};

use crate::support::*;

/// Named contenders, such as `R2`, either each in its own session or all in one.
struct Scenario<'a> {
    context: &'a TestContext,
    policy: Fairness,
    path: String,
    shared_lock: Option<RwLock>,
    waiters: BTreeMap<&'static str, Waiter>,
}

impl<'a> Scenario<'a> {
    async fn new(context: &'a TestContext, policy: Fairness, shares_session: bool) -> Self {
        let path = format!("/{policy}-{shares_session}");
        let shared_lock =
            if shares_session { Some(context.connect().await.rw_lock(&path, policy).unwrap()) } else { None };
        Self { context, policy, path, shared_lock, waiters: BTreeMap::new() }
    }

    /// Starts the contender `name`, and waits until it is queued with `parked == expected_parked`.
    async fn add_contender(&mut self, name: &'static str, expected_parked: bool) {
        let lock = match &self.shared_lock {
            Some(lock) => lock.clone(),
            None => self.context.connect().await.rw_lock(&self.path, self.policy).unwrap(),
        };
        let mode = if name.starts_with('R') { Mode::Read } else { Mode::Write };
        self.waiters.insert(name, Waiter::start(&lock.clone().with_holder_data(name), mode));
        let is_queued = |participant: &zk_recipes::Participant| {
            participant.data == name.as_bytes() && participant.parked == expected_parked
        };
        eventually(async || lock.participants().await.unwrap().iter().any(is_queued)).await;
    }

    /// Waits until `names` are granted, and asserts that no other contender is.
    async fn expect_grants(&mut self, names: &[&str]) -> Vec<Guard> {
        let mut guards = Vec::new();
        for name in names {
            guards.push(self.waiters.remove(*name).unwrap().wait_for_grant().await);
        }
        let queue = self.context.zk.participants(&self.path).await.unwrap();
        assert!(self.waiters.values().all(Waiter::is_waiting), "{}: more than {names:?} in {queue:?}", self.path);
        guards
    }

    async fn enqueue_example(&mut self) -> Vec<Guard> {
        let readers_park = self.policy == Fairness::WriterPreferred;
        let writers_park = matches!(self.policy, Fairness::ReaderPreferred | Fairness::PhaseFair);
        self.add_contender("W1", false).await;
        let first = self.expect_grants(&["W1"]).await;
        for name in ["R2", "W3", "R4", "W5", "R6"] {
            self.add_contender(name, if name.starts_with('R') { readers_park } else { writers_park }).await;
        }
        first
    }

    async fn expect_grants_in_order(&mut self, grants: &[&[&str]]) {
        for names in grants {
            self.expect_grants(names).await;
        }
        self.context.wait_for_child_count(&self.path, 0).await;
    }
}

async fn check_example_queue(shares_session: bool) {
    let context = TestContext::new().await;
    let table: [(Fairness, &[&[&str]]); 4] = [
        (Fairness::StrictFifo, &[&["R2"], &["W3"], &["R4"], &["W5"], &["R6"]]),
        (Fairness::WriterPreferred, &[&["W3"], &["W5"], &["R2", "R4", "R6"]]),
        (Fairness::ReaderPreferred, &[&["R2", "R4", "R6"], &["W3"], &["W5"]]),
        (Fairness::PhaseFair, &[&["R2", "R4", "R6"], &["W3"], &["W5"]]),
    ];
    for (policy, grants) in table {
        let mut scenario = Scenario::new(&context, policy, shares_session).await;
        drop(scenario.enqueue_example().await);
        scenario.expect_grants_in_order(grants).await;
    }
}

#[tokio::test]
async fn example_queue_is_granted_in_policy_order_across_sessions() {
    check_example_queue(false).await;
}

#[tokio::test]
async fn example_queue_is_granted_in_policy_order_in_one_session() {
    check_example_queue(true).await;
}

#[tokio::test]
async fn late_reader_bypasses_writer_under_reader_preferred_but_not_phase_fair() {
    let context = TestContext::new().await;
    for shares_session in [false, true] {
        let mut scenario = Scenario::new(&context, Fairness::ReaderPreferred, shares_session).await;
        drop(scenario.enqueue_example().await);
        let readers = scenario.expect_grants(&["R2", "R4", "R6"]).await;
        scenario.add_contender("R7", false).await;
        scenario.expect_grants(&["R7"]).await;
        drop(readers);
        scenario.expect_grants_in_order(&[&["W3"], &["W5"]]).await;

        let mut scenario = Scenario::new(&context, Fairness::PhaseFair, shares_session).await;
        drop(scenario.enqueue_example().await);
        let readers = scenario.expect_grants(&["R2", "R4", "R6"]).await;
        eventually(async || {
            context.get_children(&scenario.path).await.iter().filter(|name| name.contains("parked")).count() == 1
        })
        .await;
        scenario.add_contender("R7", false).await;
        scenario.expect_grants(&[]).await;
        drop(readers);
        scenario.expect_grants_in_order(&[&["W3"], &["R7"], &["W5"]]).await;
    }
}

#[tokio::test]
async fn readers_are_granted_when_preceding_writer_leaves() {
    let context = TestContext::new().await;
    for_each_policy(async |policy, path| {
        let (writers, proxy) = context.connect_via_proxy().await;
        let lock = context.zk.rw_lock(path, policy).unwrap();
        let writers = writers.rw_lock(path, policy).unwrap();
        let _holder = lock.read().await.unwrap();
        for departure in ["times out", "is dropped", "loses its session"] {
            let timeout = millis(if departure == "times out" { 500 } else { 600_000 });
            let writers = writers.clone();
            let writer = Waiter(tokio::spawn(async move { writers.write_timeout(timeout).await }));
            eventually(async || !writer.is_waiting() || context.get_children(path).await.len() == 2).await;
            let reader = Waiter::start(&context.connect().await.rw_lock(path, policy).unwrap(), Mode::Read);
            eventually(async || !writer.is_waiting() || context.get_children(path).await.len() == 3).await;
            match departure {
                "times out" => assert_matches!(writer.wait_for_result().await, Err(Error::Timeout { .. })),
                "is dropped" => drop(writer),
                _ => {
                    proxy.cut();
                    proxy.expire_sessions().await.unwrap();
                }
            }
            reader.wait_for_grant().await.release().await.unwrap();
            context.wait_for_child_count(path, 1).await;
        }
    })
    .await;
}

#[tokio::test]
async fn overlapping_readers_starve_writer_only_under_reader_preferred() {
    let context = TestContext::new().await;
    for_each_policy(async |policy, path| {
        let readers = context.connect().await;
        let writers = context.connect().await;
        let readers = readers.rw_lock(path, policy).unwrap();
        let writers = writers.rw_lock(path, policy).unwrap();
        let mut read_guard = readers.read().await.unwrap();
        // Each reader releases only after the next one is granted or found to be blocked.
        let overlap_readers = async {
            loop {
                match readers.try_read().await.unwrap() {
                    Some(next) => read_guard = next,
                    None if policy == Fairness::ReaderPreferred => {}
                    None => break drop(read_guard),
                }
            }
            std::future::pending().await
        };
        let timeout = millis(if policy == Fairness::ReaderPreferred { 500 } else { 30_000 });
        let outcome =
            tokio::select! { outcome = writers.write_timeout(timeout) => outcome, never = overlap_readers => never };
        assert_eq!(outcome.is_ok(), policy != Fairness::ReaderPreferred, "{policy}: {outcome:?}");
        assert_matches!(outcome, Ok(_) | Err(Error::Timeout { .. }));
    })
    .await;
}

#[tokio::test]
async fn parked_writer_sends_no_writes_while_readers_overlap() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let [readers, writers] = [&context.zk, &zk].map(|zk| zk.rw_lock("/lock", Fairness::ReaderPreferred).unwrap());
    let mut reader = readers.read().await.unwrap();
    let writer = context.enqueue("/lock", &writers, Mode::Write).await;
    eventually(async || readers.participants().await.unwrap()[1].parked).await;
    proxy.take_requests();
    for _ in 0..20 {
        let next_reader = readers.read().await.unwrap();
        reader.release().await.unwrap();
        reader = next_reader;
    }
    assert!(writer.is_waiting() && take_requests(&proxy).iter().all(|request| request.op != Op::Multi));
    drop(reader);
    drop(writer.wait_for_grant().await);
}
