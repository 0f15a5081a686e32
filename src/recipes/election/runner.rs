//! Runs a handler whenever a candidate is the leader.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::schedule::{DueRun, Schedule};
use super::{Election, Leadership};
use crate::recipes::supervision::{
    Backoff, CallOutcome, HandlerResult, Job, retry_through_outages, run_guarded, supervise_jobs,
};
use crate::time::{Instant, sleep};
use crate::{BoxError, Result};

/// The state of one call of `run` or `run_periodic`.
struct Candidate {
    election: Election,
    id: String,
    schedule: Option<Schedule>,
    stop: CancellationToken,
    backoff: Mutex<Backoff>,
    /// The leadership between two periodic runs.
    idle_leadership: Mutex<Option<Leadership>>,
}

struct LeaderJob {
    candidate: Arc<Candidate>,
    leadership: Leadership,
    due_run: Option<DueRun>,
}

impl Election {
    /// Campaigns as `id` until `shutdown` is cancelled, and calls `handler` whenever it is elected. Each call runs in a
    /// task of its own, on the caller's runtime. It continues through any outage.
    ///
    /// | Event | Effect |
    /// |---|---|
    /// | the handler returns `Ok` | it resigns, and campaigns again |
    /// | the handler returns an error, or panics | that is logged. It resigns, and backs off for 100 ms, doubling up to 30 s |
    /// | the leadership is [lost](crate::Guard::lost) | the handler's token is cancelled, and its future is dropped |
    /// | shutdown; the leader is [outranked](Leadership::outranked) or [revoked](crate::Guard::revoked) | the handler's token is cancelled. It resigns once the handler has returned |
    ///
    /// The leadership is held until the handler returns, even if that drops its argument.
    ///
    /// # Errors
    /// A permanent error, such as [`NoAuth`](crate::Error::NoAuth) or [`Closed`](crate::Error::Closed).
    /// [`InvalidArgument`](crate::Error::InvalidArgument) outside a tokio runtime.
    #[doc(alias = "takeLeadership", alias = "autoRequeue")]
    pub async fn run<Work>(
        &self,
        id: impl AsRef<str>,
        shutdown: CancellationToken,
        handler: impl FnMut(Leadership, CancellationToken) -> Work,
    ) -> Result<()>
    where
        Work: Future<Output = Result<(), BoxError>> + Send + 'static,
    {
        Candidate::new(self, id.as_ref(), None, &shutdown).run(handler).await
    }

    /// As [`run`](Self::run), but calls `handler` once per `period` among all candidates. The first run is due at once,
    /// and later ones at multiples of `period` after it, by the candidates' clocks.
    ///
    /// A run is finished when the handler returns `Ok`, which is stored in the election's child `last-run`. Any other
    /// run is repeated by the next leader, so a handler that stops early must return an error. Periods in which no run
    /// could start are merged into one run. The leader stays the leader between runs.
    ///
    /// If a leader crashes or is disconnected after a run and before it has stored that, the run is repeated.
    ///
    /// # Errors
    /// As [`run`](Self::run). Also [`InvalidArgument`](crate::Error::InvalidArgument) if `period` is under 1 ms, and
    /// [`Malformed`](crate::Error::Malformed) if `last-run` is not a number.
    pub async fn run_periodic<Work>(
        &self,
        id: impl AsRef<str>,
        period: Duration,
        shutdown: CancellationToken,
        handler: impl FnMut(Leadership, CancellationToken) -> Work,
    ) -> Result<()>
    where
        Work: Future<Output = Result<(), BoxError>> + Send + 'static,
    {
        let schedule = Schedule::new(&self.zk, &self.lock.lock_path().path, period)?;
        Candidate::new(self, id.as_ref(), Some(schedule), &shutdown).run(handler).await
    }
}

impl Candidate {
    fn new(election: &Election, id: &str, schedule: Option<Schedule>, shutdown: &CancellationToken) -> Arc<Self> {
        Arc::new(Self {
            election: election.clone(),
            id: id.into(),
            schedule,
            stop: shutdown.child_token(),
            backoff: Mutex::default(),
            idle_leadership: Mutex::default(),
        })
    }

    async fn run<Work>(self: Arc<Self>, handler: impl FnMut(Leadership, CancellationToken) -> Work) -> Result<()>
    where
        Work: Future<Output = HandlerResult> + Send + 'static,
    {
        let outcome = supervise_jobs(1, &self.stop, |_| self.clone().take_job(), handler).await;
        self.resign_if_idle().await;
        outcome
    }

    /// Waits until this candidate is the leader, and a run is due.
    async fn take_job(self: Arc<Self>) -> Result<Vec<LeaderJob>> {
        loop {
            let idle_leadership = self.idle_leadership.lock().as_ref().map(Leadership::share);
            let leadership = match idle_leadership {
                Some(leadership) => leadership,
                None => retry_through_outages(|| self.election.campaign(&self.id)).await?,
            };
            let Some(schedule) = &self.schedule else {
                return Ok(vec![LeaderJob { candidate: self, leadership, due_run: None }]);
            };
            *self.idle_leadership.lock() = Some(leadership.share());
            let due_run = tokio::select! {
                biased;
                () = wait_for_resignation_request(&leadership) => None,
                due_run = schedule.wait_until_due() => Some(due_run?),
            };
            if due_run.is_some() {
                self.idle_leadership.lock().take();
                return Ok(vec![LeaderJob { candidate: self, leadership, due_run }]);
            }
            self.resign_if_idle().await;
        }
    }

    async fn resign_if_idle(&self) {
        let leadership = self.idle_leadership.lock().take();
        if let Some(leadership) = leadership {
            leadership.release_all_handles().await;
        }
    }
}

impl Job for LeaderJob {
    type Argument = Leadership;

    fn create_argument(&self) -> Leadership {
        self.leadership.share()
    }

    async fn run(self, token: CancellationToken, work: impl Future<Output = HandlerResult> + Send) -> Result<()> {
        let Self { candidate, leadership, due_run } = self;
        let start_time = Instant::now();
        let mut must_resign = due_run.is_none();
        let stop_request = async {
            wait_for_resignation_request(&leadership).await;
            must_resign = true;
        };
        let outcome = run_guarded(&leadership, &token, stop_request, work).await;
        let delay = candidate.backoff.lock().record_call(outcome, start_time.elapsed());
        let mut record_result = Ok(());
        if let Some(due_run) = due_run.filter(|_| outcome == CallOutcome::Succeeded) {
            record_result = due_run.record_completion(&candidate.stop).await;
            if !must_resign {
                *candidate.idle_leadership.lock() = Some(leadership);
                return record_result;
            }
        }
        leadership.release_all_handles().await;
        candidate.stop.run_until_cancelled(sleep(delay)).await;
        record_result
    }
}

/// Also resolves when `leadership` is lost or released.
async fn wait_for_resignation_request(leadership: &Leadership) {
    tokio::select! {
        () = leadership.outranked() => {}
        () = leadership.revoked() => {}
    }
}
