//! The crate's clocks and timers.
//!
//! `Timer`, like the client's sockets, is independent of any runtime, so calls can be awaited, and a session closed, on
//! any executor.

use std::ops::{Add, Sub};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;
pub(crate) use std::time::Instant;

pub(crate) use async_io::Timer;
/// Follows the clock of the current tokio runtime, which a test can pause.
pub(crate) use tokio::time::Instant as RuntimeInstant;

/// A reading of a clock that keeps counting while the machine is suspended, where the platform has one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct BootInstant(Duration);

impl BootInstant {
    #[cfg(unix)]
    pub fn now() -> Self {
        #[cfg(any(target_os = "linux", target_os = "android"))]
        let clock = nix::time::ClockId::CLOCK_BOOTTIME;
        #[cfg(not(any(target_os = "linux", target_os = "android")))]
        let clock = nix::time::ClockId::CLOCK_MONOTONIC;
        // `now` fails only if the system does not support the clock. `Duration::MAX` then makes every lease expired.
        Self(clock.now().map_or(Duration::MAX, Duration::from))
    }

    #[cfg(not(unix))]
    pub fn now() -> Self {
        static START: std::sync::LazyLock<std::time::Instant> = std::sync::LazyLock::new(std::time::Instant::now);
        Self(START.elapsed())
    }

    /// Returns the time until this instant, or zero if it has passed.
    pub fn remaining(self) -> Duration {
        self - Self::now()
    }
}

impl Add<Duration> for BootInstant {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration))
    }
}

impl Sub<Duration> for BootInstant {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(duration))
    }
}

/// Saturates at zero.
impl Sub for BootInstant {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        self.0.saturating_sub(earlier.0)
    }
}

pub(crate) async fn sleep(delay: Duration) {
    if !delay.is_zero() {
        Timer::after(delay).await;
    }
}

/// Returns `None` if `work` takes longer than `timeout`.
pub(crate) async fn with_timeout<T>(timeout: Duration, work: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        biased;
        outcome = work => Some(outcome),
        () = sleep(timeout) => None,
    }
}

/// Returns the delay that follows `delay` in an exponential backoff from `min` to `max`. `min` takes precedence.
pub(crate) fn double_delay(delay: Duration, min: Duration, max: Duration) -> Duration {
    delay.saturating_mul(2).min(max).max(min)
}

/// A timer of the current tokio runtime, for tasks that set one per acquire. A reset wakes no other thread.
pub(crate) struct RuntimeTimer(Pin<Box<tokio::time::Sleep>>);

impl RuntimeTimer {
    pub fn after(delay: Duration) -> Self {
        Self(Box::pin(tokio::time::sleep(delay)))
    }

    pub fn set_deadline(&mut self, deadline: RuntimeInstant) {
        if self.0.deadline() != deadline {
            self.0.as_mut().reset(deadline);
        }
    }
}

impl Future for RuntimeTimer {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        self.0.as_mut().poll(cx)
    }
}
