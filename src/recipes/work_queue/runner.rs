//! Consumes a queue with a handler.

use tokio_util::sync::CancellationToken;

use super::{Task, WorkQueue};
use crate::recipes::supervision::{HandlerResult, Job, supervise_jobs};
use crate::{BoxError, Error, Result};

impl WorkQueue {
    /// Calls `handler` for each message until `shutdown` is cancelled, for up to `concurrency` messages at a time. Each
    /// call runs in a task of its own, on the caller's runtime. It continues through any outage.
    ///
    /// | The handler | The message is |
    /// |---|---|
    /// | returns `Ok` | acknowledged |
    /// | returns an error, or panics | retried after a backoff, or moved to the dead-letter queue; the error is logged |
    /// | calls [`retry_after`](Task::retry_after), or commits the task's [transaction](Task::transaction) | as that call decides |
    /// | is still running when its task is [lost](Task::lost) | retried or moved; the handler's future is dropped |
    ///
    /// The handler's token is cancelled on shutdown, on a permanent error, and when its call ends. On shutdown, this
    /// takes no more messages, and returns once the running handlers have finished.
    ///
    /// # Errors
    /// A permanent error of a take, such as [`Error::NoAuth`] or [`Error::Closed`], once the running handlers have
    /// finished. [`Error::InvalidArgument`] if `concurrency` is 0, or outside a tokio runtime.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let server = zk_recipes_testkit::Cluster::single().await?;
    /// # let zk = zk_recipes::Framework::builder(server.connect_string()).connect().await?;
    /// let jobs = zk.work_queue("/jobs")?.with_dead_letter_queue("/jobs-dead", 5)?;
    /// jobs.put("17").await?;
    ///
    /// let shutdown = zk_recipes::CancellationToken::new();
    /// let run = jobs.run(8, shutdown.clone(), |task, _cancelled| {
    ///     let shutdown = shutdown.clone();
    ///     async move {
    ///         let order_id: u64 = str::from_utf8(task.data())?.parse()?;
    ///         println!("attempt {} at order {order_id}", task.attempt_count());
    ///         shutdown.cancel(); // a service does this on SIGTERM
    ///         Ok(())
    ///     }
    /// });
    /// run.await?;
    /// assert_eq!(jobs.count().await?, 0);
    /// # Ok(()) }
    /// ```
    #[doc(alias = "QueueConsumer")]
    pub async fn run<Work>(
        &self,
        concurrency: usize,
        shutdown: CancellationToken,
        handler: impl FnMut(Task, CancellationToken) -> Work,
    ) -> Result<()>
    where
        Work: Future<Output = Result<(), BoxError>> + Send + 'static,
    {
        if concurrency == 0 {
            return Err(Error::invalid("`concurrency` must be at least 1, got 0"));
        }
        let take_jobs = |max_count| async move {
            let tasks = self.consumer.take_tasks(max_count, &self.policy).await?;
            Ok(tasks.into_iter().map(TaskJob).collect())
        };
        let outcome = supervise_jobs(concurrency, &shutdown.child_token(), take_jobs, handler).await;
        self.consumer.wait_for_releases().await;
        outcome
    }
}

struct TaskJob(Task);

impl Job for TaskJob {
    type Argument = Task;

    fn create_argument(&self) -> Task {
        self.0.share()
    }

    async fn run(self, token: CancellationToken, work: impl Future<Output = HandlerResult> + Send) -> Result<()> {
        let Self(task) = self;
        let token_guard = token.drop_guard();
        let result = task.run(work).await;
        drop(token_guard);
        // The loss of a task is logged where it is detected.
        let Ok(result) = result else { return Ok(()) };
        let item = task.path().clone();
        let settlement = match result {
            Ok(()) => task.ack().await,
            Err(error) => {
                tracing::warn!(%item, attempt_count = task.attempt_count(), %error, "a work queue's handler failed");
                task.fail().await
            }
        };
        if let Err(error) = settlement {
            tracing::warn!(%item, %error, "cannot record a handler's result, so its message may be delivered again");
        }
        Ok(())
    }
}
