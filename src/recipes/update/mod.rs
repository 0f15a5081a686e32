//! Optimistic read-modify-write of a node, with retries on conflict.

mod waiters;

use std::time::Duration;

use self::waiters::WaiterQueue;
use crate::time::{Instant, double_delay, sleep};
use crate::{BoxError, Error, Framework, Result, Stat, StepResult, Transaction, ZkPath};

const MIN_BACKOFF: Duration = Duration::from_millis(2);
const MAX_BACKOFF: Duration = Duration::from_millis(250);
/// An update registers as a waiter once it has conflicted repeatedly for this long.
const STARVATION_THRESHOLD: Duration = Duration::from_millis(25);
/// An update fails after this many conflicts, if they have also lasted for a session timeout.
const MIN_CONFLICTS_BEFORE_FAILURE: usize = 100;

/// A node's data, and its stat.
pub(super) type Revision = (Vec<u8>, Stat);

/// Applies `change` to the node at `path`. Starts from `cached_revision`, if present, instead of a read.
///
/// Returns the written value, and the new stat if the first attempt succeeded.
pub(super) async fn update_node<T: AsRef<[u8]>>(
    zk: &Framework,
    path: &ZkPath,
    cached_revision: Option<Revision>,
    change: impl FnMut(Option<&[u8]>) -> Result<T, BoxError>,
) -> Result<(T, Option<Stat>)> {
    let current = if cached_revision.is_some() { cached_revision } else { read_revision(zk, path).await? };
    let mut waiters = WaiterQueue::new(zk, path)?;
    let result = retry_update(zk, path, current, &mut waiters, change).await;
    waiters.leave().await;
    result
}

async fn retry_update<T: AsRef<[u8]>>(
    zk: &Framework,
    path: &ZkPath,
    mut current: Option<Revision>,
    waiters: &mut WaiterQueue<'_>,
    mut change: impl FnMut(Option<&[u8]>) -> Result<T, BoxError>,
) -> Result<(T, Option<Stat>)> {
    let mut conflicts = Conflicts::default();
    let mut is_synced = false;
    let mut has_waited = false;
    loop {
        let new = match change(current.as_ref().map(|(data, _)| &data[..])) {
            Ok(new) => new,
            Err(error) if is_synced => return Err(convert_change_error(path, error)),
            // `current` may be stale, because no versioned write has validated it. Any read after a `sync` shows a
            // state that the node had during this call.
            Err(error) => {
                zk.sync(path).await?;
                is_synced = true;
                let previous = std::mem::replace(&mut current, read_revision(zk, path).await?);
                if previous == current {
                    return Err(convert_change_error(path, error));
                }
                continue;
            }
        };
        let stat = current.as_ref().map(|(_, stat)| *stat);
        let may_have_waiters = stat.is_some_and(|stat| stat.num_children > 0);
        if may_have_waiters && !has_waited && waiters.wait_for_predecessor().await? {
            has_waited = true;
            current = read_revision(zk, path).await?;
            continue;
        }
        let version = stat.map(|stat| stat.version);
        let cause = match build_write(zk, path, version, new.as_ref()).exactly_once().await {
            Ok(results) => match results.first() {
                Some(StepResult::Set(stat)) if conflicts.count == 0 => return Ok((new, Some(*stat))),
                _ => return Ok((new, None)),
            },
            Err(Error::Transaction { cause, .. }) => *cause,
            Err(error) => return Err(error),
        };
        match cause {
            Error::NoNode { path: parent } if parent != *path => {
                zk.create(parent).with_parents().if_absent().await?;
            }
            Error::NoNode { .. } | Error::NodeExists { .. } | Error::BadVersion { .. } => {
                conflicts.wait_for_retry(zk, path, waiters).await?;
                has_waited = waiters.is_registered();
            }
            error => return Err(error),
        }
        current = read_revision(zk, path).await?;
    }
}

/// The writes of one update that another writer has preceded.
#[derive(Default)]
struct Conflicts {
    count: usize,
    first_at: Option<Instant>,
    backoff: Duration,
}

impl Conflicts {
    /// Records a conflict, and waits until the next attempt is due.
    async fn wait_for_retry(&mut self, zk: &Framework, path: &ZkPath, waiters: &mut WaiterQueue<'_>) -> Result<()> {
        self.count += 1;
        let elapsed = self.first_at.get_or_insert_with(Instant::now).elapsed();
        if self.count >= MIN_CONFLICTS_BEFORE_FAILURE && elapsed >= zk.session_timeout() {
            return Err(Error::WriteConflict { path: path.clone(), attempt_count: self.count });
        }
        waiters.record_conflict();
        if elapsed >= STARVATION_THRESHOLD {
            waiters.register().await?;
        }
        if waiters.is_registered() {
            return waiters.wait_for_predecessor().await.map(drop);
        }
        // Without a backoff, n writers would make n² requests.
        sleep(self.backoff.mul_f32(fastrand::f32())).await;
        self.backoff = double_delay(self.backoff, MIN_BACKOFF, MAX_BACKOFF);
        Ok(())
    }
}

fn convert_change_error(path: &ZkPath, error: BoxError) -> Error {
    match error.downcast() {
        Ok(crate_error) => *crate_error,
        Err(source) => Error::Aborted { path: path.clone(), source: source.into() },
    }
}

pub(super) async fn read_revision(zk: &Framework, path: &ZkPath) -> Result<Option<Revision>> {
    match zk.get(path).await {
        Err(Error::NoNode { .. }) => Ok(None),
        node => node.map(|node| Some((node.data, node.stat))),
    }
}

fn build_write(zk: &Framework, path: &ZkPath, version: Option<i32>, new: &[u8]) -> Transaction<'static> {
    match version {
        // The root of a namespace is created on demand, with empty data.
        None if path.is_root() => zk.transaction().set(path, new, 0),
        None => zk.transaction().create(path, new),
        // A version that has wrapped around to -1 would match any version. Only -1 is followed by 0, so check for that.
        Some(-1) => zk.transaction().set(path, new, None).check(path, 0),
        version => zk.transaction().set(path, new, version),
    }
}

#[cfg(feature = "json")]
pub(super) async fn update_json<T: serde::Serialize + serde::de::DeserializeOwned>(
    zk: &Framework,
    path: &ZkPath,
    mut change: impl FnMut(Option<T>) -> Result<T, BoxError>,
) -> Result<T> {
    struct Encoded<T> {
        value: T,
        bytes: Vec<u8>,
    }

    impl<T> AsRef<[u8]> for Encoded<T> {
        fn as_ref(&self) -> &[u8] {
            &self.bytes
        }
    }

    let change_json = |old: Option<&[u8]>| {
        // Windows editors prepend a byte order mark.
        let text = old.map(crate::json::strip_byte_order_mark).filter(|text| !text.is_empty());
        let parsed = text.map(serde_json::from_slice).transpose();
        let old_value = parsed.map_err(|error| Error::Malformed { path: path.clone(), reason: error.to_string() })?;
        let value = change(old_value)?;
        let bytes = serde_json::to_vec(&value)?;
        Ok(Encoded { value, bytes })
    };
    let (encoded, _) = update_node(zk, path, None, change_json).await?;
    Ok(encoded.value)
}
