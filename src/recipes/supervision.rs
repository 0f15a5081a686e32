//! The loop behind the `run` methods of elections, shards and work queues.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::pin;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{Fuse, FusedFuture};
use tokio::runtime::Handle;
use tokio::task::{JoinError, JoinSet};
use tokio_util::sync::CancellationToken;

use crate::time::{double_delay, sleep};
use crate::{BoxError, Error, Guard, Result};

pub(super) const MIN_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
const RETRY_DELAY: Duration = Duration::from_millis(250);

pub(super) type HandlerResult = Result<(), BoxError>;

/// Something that is held during one call of a handler: a leadership, a shard or a message.
pub(super) trait Job: Send + 'static {
    type Argument;

    /// Returns the handler's argument. The job stays held if the handler drops that.
    fn create_argument(&self) -> Self::Argument;

    /// Runs `work`, which is the handler's call and has `token`, and then releases what is held. An error ends the
    /// loop.
    fn run(
        self,
        token: CancellationToken,
        work: impl Future<Output = HandlerResult> + Send,
    ) -> impl Future<Output = Result<()>> + Send;
}

/// Calls `handler` for the jobs of `take_jobs`, which gets their maximum number, for up to `concurrency` at a time.
///
/// Once `stop` is cancelled, which an error also does, this takes no more jobs and waits for the running ones.
pub(super) async fn supervise_jobs<J: Job, Take, Work>(
    concurrency: usize,
    stop: &CancellationToken,
    mut take_jobs: impl FnMut(usize) -> Take,
    mut handler: impl FnMut(J::Argument, CancellationToken) -> Work,
) -> Result<()>
where
    Take: Future<Output = Result<Vec<J>>>,
    Work: Future<Output = HandlerResult> + Send + 'static,
{
    let runtime = Handle::try_current().map_err(|_| Error::invalid("`run` requires a tokio runtime"))?;
    let mut running = JoinSet::new();
    let mut take = pin!(Fuse::terminated());
    let mut outcome = Ok(());
    while outcome.is_ok() {
        while let Some(result) = running.try_join_next() {
            outcome = outcome.and(unwrap_join_result(result));
        }
        if take.is_terminated() && running.len() < concurrency {
            take.set(take_jobs(concurrency - running.len()).fuse());
        }
        let jobs = tokio::select! {
            biased;
            () = stop.cancelled() => break,
            () = std::future::ready(()), if outcome.is_err() => break,
            jobs = &mut take => jobs,
            Some(result) = running.join_next() => unwrap_join_result(result).map(|()| Vec::new()),
        };
        let Ok(jobs) = jobs else {
            outcome = jobs.map(drop);
            break;
        };
        for job in jobs {
            let token = stop.child_token();
            let call = catch_unwind(AssertUnwindSafe(|| handler(job.create_argument(), token.clone())));
            let work = convert_panic(call.ok());
            running.spawn_on(job.run(token, work), &runtime);
        }
    }
    take.set(Fuse::terminated());
    stop.cancel();
    while let Some(result) = running.join_next().await {
        outcome = outcome.and(unwrap_join_result(result));
    }
    outcome
}

/// A handler's panic is caught earlier, so one that arrives here is this crate's.
fn unwrap_join_result(result: Result<Result<()>, JoinError>) -> Result<()> {
    result.unwrap_or_else(|error| error.try_into_panic().map_or(Err(Error::Closed), |panic| resume_unwind(panic)))
}

/// Runs `work`, which is `None` if the handler has already panicked, and returns a panic as an error.
async fn convert_panic(work: Option<impl Future<Output = HandlerResult>>) -> HandlerResult {
    let result = async { AssertUnwindSafe(work?).catch_unwind().await.ok() }.await;
    result.unwrap_or_else(|| Err("the handler panicked".into()))
}

/// How a handler's call under a guard has ended.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum CallOutcome {
    Succeeded,
    Failed,
    Lost,
}

/// Runs `work`, and drops it if `guard` is lost. Cancels `token` once `stop_request` resolves, and at the end.
pub(super) async fn run_guarded(
    guard: &Guard,
    token: &CancellationToken,
    stop_request: impl Future<Output = ()>,
    work: impl Future<Output = HandlerResult>,
) -> CallOutcome {
    let _token_guard = token.drop_guard_ref();
    let forward_stop_request = async {
        stop_request.await;
        token.cancel();
        std::future::pending().await
    };
    let result = tokio::select! {
        result = guard.run_until_loss(work) => result,
        never = forward_stop_request => never,
    };
    match result {
        Some(Ok(())) => CallOutcome::Succeeded,
        Some(Err(error)) if guard.loss().is_none() => {
            tracing::warn!(path = %guard.path(), %error, "a handler failed");
            CallOutcome::Failed
        }
        // The loss is logged where it is detected.
        _ => CallOutcome::Lost,
    }
}

/// The delay between consecutive calls of a handler.
#[derive(Default)]
pub(super) struct Backoff {
    delay: Duration,
    pub failure_count: usize,
}

impl Backoff {
    /// Records a call that has lasted for `run_time`, and returns the delay before the next one.
    pub fn record_call(&mut self, outcome: CallOutcome, run_time: Duration) -> Duration {
        if outcome == CallOutcome::Succeeded || run_time >= MAX_BACKOFF {
            *self = Self::default();
        }
        if outcome != CallOutcome::Failed {
            return MIN_BACKOFF.saturating_sub(run_time);
        }
        self.failure_count += 1;
        self.delay = double_delay(self.delay, MIN_BACKOFF, MAX_BACKOFF);
        self.delay
    }
}

/// Returns true if an idempotent call that has failed with `error` may succeed after an outage.
pub(super) fn is_transient(error: &Error) -> bool {
    error.is_retryable() || matches!(error, Error::OutcomeUnknown { .. })
}

/// Repeats `call`, which must be idempotent, until it succeeds or fails permanently.
pub(super) async fn retry_through_outages<T, Call>(mut call: impl FnMut() -> Call) -> Result<T>
where
    Call: Future<Output = Result<T>>,
{
    loop {
        match call().await {
            Err(error) if is_transient(&error) => {}
            outcome => return outcome,
        }
        sleep(RETRY_DELAY).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn backoff_doubles_up_to_its_limit_and_resets_after_a_success_or_a_long_call() {
        let mut backoff = Backoff::default();
        let delays: Vec<_> = (0..11).map(|_| backoff.record_call(CallOutcome::Failed, Duration::ZERO)).collect();
        assert_eq!([delays[0], delays[1], delays[10]], [MIN_BACKOFF, 2 * MIN_BACKOFF, MAX_BACKOFF]);
        assert_eq!(backoff.record_call(CallOutcome::Failed, MAX_BACKOFF), MIN_BACKOFF);
        assert_eq!(backoff.record_call(CallOutcome::Succeeded, MIN_BACKOFF), Duration::ZERO);
        assert_eq!(backoff.failure_count, 0);
    }
}
