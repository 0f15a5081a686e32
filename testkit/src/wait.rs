//! Waiting on conditions, so that tests need no sleeps.

use std::panic::Location;
use std::time::Duration;

/// The timeout of [`soon`] and [`eventually`]. It is long, so that only a failing test reaches it.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(30);

/// Awaits `future`.
///
/// # Panics
/// If it takes longer than [`WAIT_TIMEOUT`]. The message names the calling line.
#[track_caller]
pub fn soon<F: IntoFuture>(future: F) -> impl Future<Output = F::Output> {
    let caller = Location::caller();
    let future = future.into_future();
    async move {
        let result = tokio::time::timeout(WAIT_TIMEOUT, future).await;
        result.unwrap_or_else(|_| panic!("timed out after {WAIT_TIMEOUT:?} at {caller}"))
    }
}

/// Polls `condition` until it returns true.
///
/// # Panics
/// If it takes longer than [`WAIT_TIMEOUT`], as [`soon`] does.
#[track_caller]
pub fn eventually(mut condition: impl AsyncFnMut() -> bool) -> impl Future<Output = ()> {
    soon(async move {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    })
}
