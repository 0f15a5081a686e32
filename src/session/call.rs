//! The retry loop that all operations share.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::connection::Connection;
use super::retry_budget::{MIN_STABLE_DURATION, RetryBudget};
use super::scope::ResolvedPath;
use crate::client::{RequestError, RequestResult};
use crate::error::{Error, Result};
use crate::telemetry;
use crate::time::{Instant, sleep, with_timeout};

/// The delay between attempts of background work on a live connection.
const BACKGROUND_RETRY_DELAY: Duration = Duration::from_millis(500);

/// How to handle a request whose reply was lost.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum RequestKind {
    /// Resend it: the caller's outcome does not depend on whether it was applied.
    Repeatable,
    /// Resend it. If the retry policy is then exhausted, the outcome is unknown.
    Idempotent,
    /// Record that it may have been applied, and return the error.
    NonIdempotent,
}

/// The error of one request of a [`Call`].
pub(crate) enum CallError {
    /// The server rejected the request, or the response to a [`RequestKind::NonIdempotent`] request was lost. The call
    /// may continue.
    Failed(RequestError),
    /// The call cannot continue, for example because the handle is closed or the retry policy is exhausted.
    Fatal(Error),
}

impl From<RequestError> for CallError {
    fn from(error: RequestError) -> Self {
        Self::Failed(error)
    }
}

impl From<Error> for CallError {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

/// One call by the user, with one retry budget for all its requests.
pub(crate) struct Call<'a> {
    target: &'a ResolvedPath,
    /// `None` for background work, which retries indefinitely.
    budget: Option<RetryBudget>,
    unconfirmed_write: Option<UnconfirmedWrite>,
    is_partially_applied: bool,
    /// Whether the response to a [`RequestKind::Idempotent`] request was lost.
    has_lost_idempotent_reply: bool,
}

/// A write whose reply was lost, and that may have been applied.
#[derive(Clone)]
pub(crate) struct UnconfirmedWrite {
    cause: RequestError,
    /// The session that sent it.
    pub session: i64,
    /// Every change with this zxid or a smaller one happened before the write was sent.
    pub sent_after: i64,
    abandoned_handshake_count: usize,
}

impl<'a> Call<'a> {
    pub fn new(target: &'a ResolvedPath) -> Self {
        Self {
            target,
            budget: Some(RetryBudget::default()),
            unconfirmed_write: None,
            is_partially_applied: false,
            has_lost_idempotent_reply: false,
        }
    }

    pub fn background(target: &'a ResolvedPath) -> Self {
        Self { budget: None, ..Self::new(target) }
    }

    /// Runs `send`, and resends it after a connection loss as `kind` and the retry policy permit.
    pub async fn request<T, F>(
        &mut self,
        kind: RequestKind,
        mut send: impl FnMut(Arc<Connection>) -> F,
    ) -> Result<T, CallError>
    where
        F: Future<Output = RequestResult<T>>,
    {
        loop {
            let connection = self.connection().await?;
            let sent_after = connection.last_zxid();
            let abandoned_handshake_count = self.abandoned_handshake_count();
            match send(connection.clone()).await {
                Err(RequestError::NotSent) => {}
                Err(error) if !error.is_rejection() && kind == RequestKind::NonIdempotent => {
                    let cause = error.clone();
                    let session = connection.session_id;
                    self.unconfirmed_write =
                        Some(UnconfirmedWrite { cause, session, sent_after, abandoned_handshake_count });
                    return Err(CallError::Failed(error));
                }
                Err(error) if !error.is_rejection() => {
                    self.has_lost_idempotent_reply |= kind == RequestKind::Idempotent
                }
                outcome => return outcome.map_err(CallError::Failed),
            }
            // Boxed, to keep the future small for the common case of a single attempt.
            Box::pin(self.wait_for_retry()).await?;
        }
    }

    /// Like [`request`](Self::request), but converts a rejection to the public error.
    pub async fn execute<T, F>(&mut self, kind: RequestKind, send: impl FnMut(Arc<Connection>) -> F) -> Result<T>
    where
        F: Future<Output = RequestResult<T>>,
    {
        self.request(kind, send).await.map_err(|error| self.convert_error(error))
    }

    pub async fn connection(&mut self) -> Result<Arc<Connection>> {
        loop {
            match self.target.session().shared.connection().map_err(|closed| self.unless_unconfirmed(closed))? {
                Some(connection) => return Ok(connection),
                None => Box::pin(self.wait_for_retry()).await?,
            }
        }
    }

    /// Records a failed attempt, and waits for the retry delay. The wait ends early if a connection is established.
    pub async fn wait_for_retry(&mut self) -> Result<()> {
        let shared = &self.target.session().shared;
        let is_connected = shared.connection().map_err(|closed| self.unless_unconfirmed(closed))?.is_some();
        let delay = self.record_failed_attempt()?;
        if is_connected {
            tokio::select! {
                () = sleep(delay.min(BACKGROUND_RETRY_DELAY)) => {}
                () = shared.wait_until_disconnected() => {}
            }
        } else {
            with_timeout(delay, shared.wait_until_connected()).await;
        }
        Ok(())
    }

    /// Records a failed attempt, and returns the delay before the next. Fails if the retry policy is exhausted.
    pub fn record_failed_attempt(&mut self) -> Result<Duration> {
        let delay = match &mut self.budget {
            Some(budget) => budget.next_delay(self.target.scope.get_retry_policy()),
            None => Some(BACKGROUND_RETRY_DELAY),
        };
        delay.ok_or_else(|| self.build_exhausted_error())
    }

    /// After a lost reply, records a failed attempt and waits until the write has been applied or never will be.
    ///
    /// That holds once its session has permanently moved to a new connection. Otherwise the call fails. The end of the
    /// session proves nothing: with `localSessionsEnabled`, the leader accepts writes of sessions that it does not
    /// know.
    pub async fn resolve_unconfirmed_write(&mut self) -> Result<UnconfirmedWrite> {
        let write = self.resolve_unconfirmed_write_in_current_session().await?;
        let current_session = self.connection().await?.session_id;
        if write.session != current_session {
            return Err(self.build_outcome_unknown());
        }
        Ok(write)
    }

    /// Like [`resolve_unconfirmed_write`](Self::resolve_unconfirmed_write), for a write that is safe to apply late in
    /// an abandoned session.
    pub async fn resolve_unconfirmed_write_in_current_session(&mut self) -> Result<UnconfirmedWrite> {
        self.wait_for_retry().await?;
        let current_session = self.connection().await?.session_id;
        let may_still_apply = |write: &UnconfirmedWrite| {
            write.session == current_session && write.abandoned_handshake_count != self.abandoned_handshake_count()
        };
        match &self.unconfirmed_write {
            Some(write) if !may_still_apply(write) => Ok(write.clone()),
            _ => Err(self.build_outcome_unknown()),
        }
    }

    /// Allows resending the write if `is_known_unapplied` is true. Otherwise fails with an unknown outcome.
    pub fn allow_resend_if(&mut self, is_known_unapplied: bool) -> Result<()> {
        if !is_known_unapplied {
            return Err(self.build_outcome_unknown());
        }
        self.unconfirmed_write = None;
        Ok(())
    }

    /// Records that part of the call has been applied, so that any later failure is an unknown outcome.
    pub fn mark_partially_applied(&mut self) {
        self.is_partially_applied = true;
    }

    /// Converts `error` to the public error. After a lost reply, the call's own first attempt may have caused it.
    pub fn convert_error(&self, error: impl Into<CallError>) -> Error {
        match error.into() {
            CallError::Failed(error) => self.unless_outcome_unknown(error.into_error(&self.target.path)),
            CallError::Fatal(error) => error,
        }
    }

    pub fn build_outcome_unknown(&self) -> Error {
        telemetry::UNKNOWN_OUTCOMES.increment(&[]);
        let source = match (
            self.target.session().shared.handle.capabilities.get_unsupported_operation(),
            &self.unconfirmed_write,
        ) {
            (Some(operation), _) => {
                RequestError::unexpected(format!("the server closes the connection on every {operation}"))
            }
            (None, Some(write)) => write.cause.clone(),
            (None, None) => RequestError::CONNECTION_LOSS,
        };
        source.into_outcome_unknown(&self.target.path)
    }

    fn abandoned_handshake_count(&self) -> usize {
        self.target.session().shared.abandoned_handshake_count.load(Ordering::Relaxed)
    }

    fn build_exhausted_error(&self) -> Error {
        let path = self.target.path.clone();
        self.unless_unconfirmed(match self.target.session().shared.handle.capabilities.get_unsupported_operation() {
            Some(operation) => Error::Unsupported { path, operation: operation.name() },
            None => Error::ConnectionLoss { path },
        })
    }

    /// Returns `error`, which implies that nothing was written, unless one of the call's writes may have been applied.
    pub fn unless_unconfirmed(&self, error: Error) -> Error {
        if self.has_lost_idempotent_reply { self.build_outcome_unknown() } else { self.unless_outcome_unknown(error) }
    }

    fn unless_outcome_unknown(&self, error: Error) -> Error {
        if self.unconfirmed_write.is_some() || self.is_partially_applied { self.build_outcome_unknown() } else { error }
    }
}

impl ResolvedPath {
    /// Awaits `work`, unless the handle is closed or one outage outlasts the retry policy.
    pub async fn run_unless_unreachable<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        let retries_exhausted = async {
            self.session().shared.wait_until_disconnected().await;
            // Boxed, because every lock acquire contains this future.
            Box::pin(self.wait_until_unreachable()).await
        };
        tokio::select! {
            biased;
            outcome = work => Ok(outcome),
            error = retries_exhausted => Err(error),
        }
    }

    /// Returns the error once this or a later outage has outlasted the retry policy.
    async fn wait_until_unreachable(&self) -> Error {
        let mut call = self.call();
        loop {
            if let Err(error) = call.connection().await {
                return error;
            }
            let connected_at = Instant::now();
            self.session().shared.wait_until_disconnected().await;
            if connected_at.elapsed() >= MIN_STABLE_DURATION
                && self.session().shared.handle.capabilities.get_unsupported_operation().is_none()
            {
                call = self.call();
            }
        }
    }
}
