//! Deletes, in the background, the containers that locks have created and could not delete with a claim. A server
//! deletes only 10,000 empty containers a minute.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{OptionFuture, join_all};
use tokio::sync::mpsc;

use crate::client::{NotEmpty, RequestResult, Requests, Server};
use crate::path::ZkPath;
use crate::session::Session;
use crate::time::{RuntimeInstant, RuntimeTimer, double_delay};

const LOCK_PATH_DELAY: Duration = Duration::from_millis(200);
/// An ancestor is likely to get another lock path.
const ANCESTOR_DELAY: Duration = Duration::from_secs(5);
const MAX_DELAY: Duration = Duration::from_secs(16);
/// A container that is still in use after this many checks is left to the server. Few locks are in use for that long.
const MAX_CHECKS: u32 = 12;
/// Further containers are left to the server, which bounds the memory during an outage.
const MAX_CONTAINERS: usize = 100_000;
const MAX_CONCURRENT_CHECKS: usize = 256;

/// A handle to the task, which ends when the session is closed.
#[derive(Clone)]
pub(super) struct ParentCleanup(mpsc::UnboundedSender<Container>);

struct Container {
    path: ZkPath,
    czxid: i64,
    /// The zxid of the last change of its children, as of the previous check.
    pzxid: Option<i64>,
    delay: Duration,
    check_count: u32,
}

/// The containers, by the time of their next check.
#[derive(Default)]
struct Schedule {
    containers: BTreeMap<(RuntimeInstant, ZkPath), Container>,
}

impl ParentCleanup {
    pub fn spawn(session: Arc<Session>) -> Self {
        let (sender, receiver) = mpsc::unbounded_channel();
        session.clone().spawn(async move {
            tokio::select! {
                _ = session.wait_for_close() => {}
                () = run_checks(&session, receiver) => {}
            }
        });
        Self(sender)
    }

    /// Adds the lock path `path`, which the transaction `czxid` has created.
    pub fn add_lock_path(&self, path: ZkPath, czxid: i64) {
        self.add(path, czxid, LOCK_PATH_DELAY);
    }

    pub fn add_ancestor(&self, path: ZkPath, czxid: i64) {
        self.add(path, czxid, ANCESTOR_DELAY);
    }

    fn add(&self, path: ZkPath, czxid: i64, delay: Duration) {
        let _ = self.0.send(Container { path, czxid, pzxid: None, delay, check_count: 0 });
    }
}

async fn run_checks(session: &Session, mut receiver: mpsc::UnboundedReceiver<Container>) {
    let mut schedule = Schedule::default();
    loop {
        let timer = schedule.get_next_delay().map(RuntimeTimer::after);
        tokio::select! {
            Some(container) = receiver.recv() => schedule.insert(container),
            Some(()) = OptionFuture::from(timer) => {
                let Ok(connection) = session.wait_for_connection().await else { return };
                let requests = &connection.lock_requests;
                let checks = schedule.take_due().into_iter().map(|container| container.check(requests));
                for container in join_all(checks).await.into_iter().flatten() {
                    schedule.insert(container);
                }
            }
            else => return,
        }
        while let Ok(container) = receiver.try_recv() {
            schedule.insert(container);
        }
    }
}

impl Schedule {
    fn insert(&mut self, container: Container) {
        if self.containers.len() < MAX_CONTAINERS {
            self.containers.insert((RuntimeInstant::now() + container.delay, container.path.clone()), container);
        }
    }

    fn get_next_delay(&self) -> Option<Duration> {
        let ((due, _), _) = self.containers.first_key_value()?;
        Some(due.saturating_duration_since(RuntimeInstant::now()))
    }

    fn take_due(&mut self) -> Vec<Container> {
        let now = RuntimeInstant::now();
        let pop_due = || self.containers.first_entry().filter(|entry| entry.key().0 <= now).map(|entry| entry.remove());
        std::iter::from_fn(pop_due).take(MAX_CONCURRENT_CHECKS).collect()
    }
}

impl Container {
    /// Returns the container if it must be checked again.
    async fn check(mut self, requests: &Requests) -> Option<Self> {
        let is_finished = match self.delete_if_unused(requests).await {
            Ok(is_finished) => is_finished,
            Err(Server(NotEmpty)) => false,
            Err(error) => error.is_rejection(),
        };
        self.check_count += 1;
        self.delay = double_delay(self.delay, LOCK_PATH_DELAY, MAX_DELAY);
        (!is_finished && self.check_count < MAX_CHECKS).then_some(self)
    }

    /// Deletes the container if it has been empty since the previous check. Returns false if it is still in use.
    ///
    /// A node that another client has recreated, or whose data or ACL it has set, is never deleted. The server cannot
    /// check the `czxid` in the delete, so that excludes a node that is deleted and recreated within this round trip.
    async fn delete_if_unused(&mut self, requests: &Requests) -> RequestResult<bool> {
        let stat = requests.check_stat(self.path.as_str()).await?;
        let Some(stat) = stat.filter(|stat| stat.czxid == self.czxid && stat.version == 0 && stat.aversion == 0) else {
            return Ok(true);
        };
        let previous_pzxid = self.pzxid.replace(stat.pzxid);
        if stat.num_children > 0 || previous_pzxid != Some(stat.pzxid) {
            return Ok(false);
        }
        requests.delete(self.path.as_str(), Some(0)).await?;
        Ok(true)
    }
}
