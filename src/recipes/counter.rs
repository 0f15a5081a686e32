//! Distributed atomic counters.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::batcher::Batcher;
use super::update::{Revision, read_revision, update_node};
use crate::time::Instant;
use crate::{DecodeError, Error, Framework, Result, Watch, ZkPath};

/// An add that immediately follows another starts from the cached write, which saves a read. Only a node that was
/// recreated and written equally often in between could pass the version check wrongly, so the age must be low and the
/// version high.
const MAX_CACHED_WRITE_AGE: Duration = Duration::from_millis(2);
const MIN_CACHED_WRITE_VERSION: i32 = 101;

/// An integer stored in a node: an `i64` in the format of Curator's `DistributedAtomicLong`, or an `i32` in that of its
/// `DistributedAtomicInteger` and `SharedCount`. An absent or empty node reads as 0. Data of any other length is
/// [`Malformed`](Error::Malformed).
///
/// # Disconnects and expiry
/// Each change is applied [exactly once](crate::Transaction::exactly_once). The result is
/// [`OutcomeUnknown`](Error::OutcomeUnknown) only if the session ends while the write is in flight, or the handle
/// lacks permission to create a receipt.
///
/// # Contention
/// Sessions queue as for [`Framework::update`], so only writers that do not queue can cause an
/// [`Error::WriteConflict`].
///
/// # Cancel safety
/// A cancelled change is applied at most once, and does not affect other changes.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let server = zk_recipes_testkit::Cluster::single().await?;
/// # let zk = zk_recipes::Framework::builder(server.connect_string()).connect().await?;
/// let ids = zk.atomic_i64("/ids")?;
/// assert_eq!((ids.add(1).await?, ids.add(10).await?), (1, 11));
/// assert!(ids.compare_and_set(11, 0).await?);
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[doc(alias = "DistributedAtomicLong", alias = "DistributedAtomicInteger", alias = "SharedCount")]
pub struct Counter<T = i64> {
    zk: Framework,
    path: ZkPath,
    add_batcher: Arc<Batcher<T, T>>,
    last_write: Arc<Mutex<Option<(Revision, Instant)>>>,
}

/// The value types of a [`Counter`]: `i32` and `i64`.
pub trait CounterValue: Copy + Into<i64> + TryFrom<i64> + PartialEq + Send + Sync + 'static + sealed::Sealed {}

impl CounterValue for i32 {}
impl CounterValue for i64 {}

mod sealed {
    pub trait Sealed {}

    impl Sealed for i32 {}
    impl Sealed for i64 {}
}

impl<T: CounterValue> Counter<T> {
    pub(super) fn new(zk: &Framework, path: ZkPath) -> Self {
        let add_batcher = zk.shared_state(&path, Batcher::new());
        let last_write = zk.shared_state(&path, Mutex::default());
        Self { add_batcher, last_write, zk: zk.clone(), path }
    }

    /// Returns the value. Call [`Framework::sync`] first to observe the latest writes of other processes.
    pub async fn get(&self) -> Result<T> {
        let revision = read_revision(&self.zk, &self.path).await?;
        self.decode(revision.as_ref().map(|(data, _)| &data[..]))
    }

    /// Sets the counter to `value`, even if the stored data is malformed.
    pub async fn set(&self, value: T) -> Result<()> {
        update_node(&self.zk, &self.path, None, |_| Ok(encode_value(value))).await.map(drop)
    }

    /// Stores `initial_value` if the node is absent or empty, and returns true if it did. Every process can call this
    /// at startup, before it adds.
    #[doc(alias = "seedValue")]
    pub async fn initialize(&self, initial_value: T) -> Result<bool> {
        self.set_if(initial_value, |old| Ok(old.is_none_or(<[u8]>::is_empty))).await
    }

    /// Adds `delta`, which may be negative, and returns the new value. Concurrent calls on one handle are batched into
    /// one write.
    ///
    /// # Errors
    /// [`Error::Overflow`] if the sum does not fit in `T`. The value is then unchanged.
    #[doc(alias = "CachedAtomicLong", alias = "CachedAtomicInteger", alias = "PromotedToLock")]
    pub async fn add(&self, delta: T) -> Result<T> {
        let counter = self.clone();
        self.add_batcher.submit(&self.zk, &self.path, (delta, 0), move |deltas| counter.clone().add_batch(deltas)).await
    }

    /// Sets the counter to `new` if it equals `expected`. Returns true if it did.
    pub async fn compare_and_set(&self, expected: T, new: T) -> Result<bool> {
        self.set_if(new, |old| Ok(self.decode(old)? == expected)).await
    }

    /// Returns a watch of the value, backed by a [`NodeCache`](crate::NodeCache).
    pub async fn watch(&self) -> Result<Watch<Result<T, DecodeError>>> {
        let values = self.zk.node_cache(&self.path).await?.decode(parse_value::<T>);
        let zero = self.decode(None)?;
        Ok(values.map(move |value| Ok(value?.unwrap_or(zero))).distinct())
    }

    /// Sets the counter to `new` if `condition` holds for the stored data. Returns true if it did.
    async fn set_if(&self, new: T, condition: impl Fn(Option<&[u8]>) -> Result<bool>) -> Result<bool> {
        let swap = |old: Option<&[u8]>| {
            if !condition(old)? {
                return Err("the condition does not hold".into());
            }
            Ok(encode_value(new))
        };
        match update_node(&self.zk, &self.path, None, swap).await {
            Err(Error::Aborted { .. }) => Ok(false),
            result => result.map(|_| true),
        }
    }

    /// Applies `deltas` in one write, and returns the value after each. Skips a delta that would overflow.
    async fn add_batch(self, deltas: Vec<T>) -> Vec<Result<T>> {
        let Self { zk, path, last_write, .. } = &self;
        let mut sums = vec![None; deltas.len()];
        let overflow_error = || Error::Overflow { path: path.clone() };
        let change = |old: Option<&[u8]>| {
            let mut value = self.decode(old)?;
            for (sum, delta) in sums.iter_mut().zip(&deltas) {
                *sum = checked_add(value, *delta);
                value = sum.unwrap_or(value);
            }
            if sums.iter().all(Option::is_none) {
                return Err(overflow_error().into());
            }
            Ok(encode_value(value))
        };
        let cached_write = last_write.lock().take();
        let cached_revision = cached_write
            .filter(|((_, stat), written_at)| {
                stat.version >= MIN_CACHED_WRITE_VERSION && written_at.elapsed() < MAX_CACHED_WRITE_AGE
            })
            .map(|(revision, _)| revision);
        match update_node(zk, path, cached_revision, change).await {
            Ok((data, stat)) => {
                *last_write.lock() = stat.map(|stat| ((data, stat), Instant::now()));
                sums.into_iter().map(|sum| sum.ok_or_else(overflow_error)).collect()
            }
            Err(error) => vec![Err(error); deltas.len()],
        }
    }

    fn decode(&self, data: Option<&[u8]>) -> Result<T> {
        parse_value(data.unwrap_or_default()).map_err(|reason| Error::Malformed { path: self.path.clone(), reason })
    }
}

fn checked_add<T: CounterValue>(value: T, delta: T) -> Option<T> {
    let sum = value.into().checked_add(delta.into())?;
    sum.try_into().ok()
}

fn encode_value<T: CounterValue>(value: T) -> Vec<u8> {
    value.into().to_be_bytes()[size_of::<i64>() - size_of::<T>()..].to_vec()
}

fn parse_value<T: CounterValue>(data: &[u8]) -> Result<T, String> {
    let value = match (data.try_into(), data.try_into()) {
        _ if data.is_empty() => Some(0),
        _ if data.len() != size_of::<T>() => None,
        (Ok(i64_bytes), _) => Some(i64::from_be_bytes(i64_bytes)),
        (_, Ok(i32_bytes)) => Some(i32::from_be_bytes(i32_bytes).into()),
        _ => None,
    };
    let reason = || format!("expected a big-endian integer of {} bytes, got {} bytes", size_of::<T>(), data.len());
    value.and_then(|value| value.try_into().ok()).ok_or_else(reason)
}

impl<T> fmt::Debug for Counter<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Counter").field(&self.path).finish()
    }
}
