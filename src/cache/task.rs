//! The task behind every cache, which reads a value again after each change, disconnect or sync request.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;

use super::watch::{Publisher, Staleness, SyncRequests, Synchronizer, Watch};
use crate::client::RequestResult;
use crate::error::Result;
use crate::session::CallError::{self, Failed};
use crate::session::{Call, Connection, RegisteredWatch, ResolvedPath, WakeReason};
use crate::time::{double_delay, sleep};

/// The delays after a read that was rejected, as for its size.
const MIN_RETRY_DELAY: Duration = Duration::from_millis(500);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(8);

/// Reads a value, and owns the watches on it.
pub(crate) trait Reader: Send + 'static {
    type Value: Staleness + Clone + PartialEq + Send + Sync + 'static;

    /// Returns the current value, and sets the watches that `connection` lacks.
    fn read(
        &mut self,
        connection: Arc<Connection>,
        target: &ResolvedPath,
    ) -> impl Future<Output = Result<Self::Value, CallError>> + Send;

    /// Waits until the value may differ from the last one that was read. Cancel safe.
    fn wait_for_change(&mut self) -> impl Future<Output = WakeReason> + Send;
}

/// Resolves to a value, and the watch that is triggered when the value changes.
pub(crate) type ReadFuture<'a, T> = BoxFuture<'a, RequestResult<(T, RegisteredWatch)>>;

/// Reads a value that one watch covers.
pub(crate) struct OneshotReader<T> {
    read: fn(Arc<Connection>, &ResolvedPath) -> ReadFuture<'_, T>,
    trigger: BoxFuture<'static, WakeReason>,
}

impl<T> OneshotReader<T> {
    pub fn new(read: fn(Arc<Connection>, &ResolvedPath) -> ReadFuture<'_, T>) -> Self {
        Self { read, trigger: std::future::pending().boxed() }
    }
}

impl<T: Staleness + Clone + PartialEq + Send + Sync + 'static> Reader for OneshotReader<T> {
    type Value = T;

    async fn read(&mut self, connection: Arc<Connection>, target: &ResolvedPath) -> Result<T, CallError> {
        let (value, watch) = (self.read)(connection, target).await?;
        self.trigger = watch.wait_until_triggered().boxed();
        Ok(value)
    }

    fn wait_for_change(&mut self) -> impl Future<Output = WakeReason> + Send {
        &mut self.trigger
    }
}

/// Loads the first value with `reader`, within the retry policy of `target`, and spawns the task for later values.
pub(crate) async fn spawn_cache_task<R: Reader>(target: ResolvedPath, mut reader: R) -> Result<Watch<R::Value>> {
    let initial = read_with_retries(&mut reader, target.call(), &target, || {}).await?;
    let synchronizer = Synchronizer::new(target);
    let sync_requests = SyncRequests(synchronizer.clone());
    Ok(Watch::spawn(synchronizer, initial, |publisher| run_task(reader, publisher, sync_requests)))
}

/// Runs until the handle is closed.
async fn run_task<R: Reader>(mut reader: R, publisher: Publisher<R::Value>, sync_requests: SyncRequests) {
    loop {
        tokio::select! {
            reason = reader.wait_for_change() => if reason == WakeReason::Disconnected {
                publisher.mark_stale();
            },
            () = sync_requests.wait_until_pending() => {}
        }
        // Boxed, to keep the task of an idle cache small.
        if Box::pin(publish_next_value(&mut reader, &publisher, &sync_requests)).await.is_err() {
            return;
        }
    }
}

/// Retries until a read succeeds. Fails only if the handle is closed.
async fn publish_next_value<R: Reader>(
    reader: &mut R,
    publisher: &Publisher<R::Value>,
    sync_requests: &SyncRequests,
) -> Result<()> {
    let target = &sync_requests.0.target;
    let mut logged_message = None;
    let mut retry_delay = Duration::ZERO;
    loop {
        let sync_request = sync_requests.get_pending();
        let call = target.background_call();
        let read = read_with_retries(reader, call, target, || publisher.mark_stale());
        let outcome = read.await.map(|value| publisher.publish_if_changed(value));
        if outcome.is_err() {
            publisher.mark_stale();
        }
        if let Some(request_number) = sync_request {
            sync_requests.complete(request_number, outcome.clone());
        }
        let Err(error) = outcome else { return Ok(()) };
        target.session().connection()?;
        let message = Some(error.to_string());
        if logged_message != message {
            tracing::warn!(path = %target.path, %error, "a cache's read failed; retrying");
            logged_message = message;
        }
        retry_delay = double_delay(retry_delay, MIN_RETRY_DELAY, MAX_RETRY_DELAY);
        tokio::select! {
            () = sleep(retry_delay) => {}
            () = sync_requests.wait_until_pending() => {}
            error = target.session().wait_for_close() => return Err(error),
        }
    }
}

/// Reads again after a connection loss, as far as `call` permits. Calls `on_disconnect` before each such wait.
async fn read_with_retries<R: Reader>(
    reader: &mut R,
    mut call: Call<'_>,
    target: &ResolvedPath,
    on_disconnect: impl Fn(),
) -> Result<R::Value> {
    loop {
        if let Some(connection) = target.session().connection()? {
            match reader.read(connection, target).await {
                Err(Failed(error)) if !error.is_rejection() => {}
                outcome => return outcome.map_err(|error| call.convert_error(error)),
            }
        }
        on_disconnect();
        call.wait_for_retry().await?;
    }
}
