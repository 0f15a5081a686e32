//! A transaction that commits with the acknowledgement of a message.

use std::fmt;
use std::sync::Arc;

use futures::future::BoxFuture;

use super::delivery::Delivery;
use super::put::{Put, check_capacity};
use super::settlement::add_settlement_steps;
use crate::ops::Fence;
use crate::{Error, Guard, NewNode, Result, StepResult, Transaction, WorkQueue};

/// Applies writes and puts together with the acknowledgement of a [`Task`](super::Task), or applies nothing. Since a
/// message is acknowledged once, they happen [exactly once](Transaction::exactly_once), however often it is delivered.
///
/// The steps and results are those of a [`Transaction`], with paths in the namespace of the task's queue. After a lost
/// response, each result is [`Applied`](StepResult::Applied).
///
/// # Errors
/// As [`Task::ack`](super::Task::ack). After [`Error::Transaction`] or [`Error::QueueFull`], the task is still held.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let server = zk_recipes_testkit::Cluster::single().await?;
/// # let zk = zk_recipes::Framework::builder(server.connect_string()).connect().await?;
/// let orders = zk.work_queue("/orders")?;
/// let invoices = zk.work_queue("/invoices")?;
/// orders.put("17").await?;
///
/// let task = orders.take().await?;
/// task.transaction().set_or_create("/last-order", task.data()).put(&invoices, task.data()).await?;
/// assert_eq!((orders.count().await?, invoices.count().await?), (0, 1));
/// # Ok(()) }
/// ```
#[must_use = "a builder does nothing until it is awaited"]
pub struct TaskTransaction<'a> {
    delivery: &'a Delivery,
    transaction: Transaction<'a>,
    /// The puts among the steps, without their data.
    puts: Vec<Put>,
    put_error: Option<Error>,
}

impl<'a> TaskTransaction<'a> {
    pub(super) fn new(delivery: &'a Delivery) -> Self {
        let lock = &delivery.lock;
        let node = lock.queue.locks.scope.resolve(lock.marker.path.clone());
        let fence = Fence { lock: lock.path.clone(), node, lost: Box::pin(delivery.ended.clone().cancelled_owned()) };
        Self { delivery, transaction: lock.queue.zk.transaction().with_fence(fence), puts: Vec::new(), put_error: None }
    }

    /// As [`Transaction::create`].
    pub fn create(self, path: impl AsRef<str>, data: impl AsRef<[u8]>) -> Self {
        Self { transaction: self.transaction.create(path, data), ..self }
    }

    /// As [`Transaction::create_node`].
    pub fn create_node(self, node: NewNode) -> Self {
        Self { transaction: self.transaction.create_node(node), ..self }
    }

    /// As [`Transaction::set`].
    pub fn set(self, path: impl AsRef<str>, data: impl AsRef<[u8]>, version: impl Into<Option<i32>>) -> Self {
        Self { transaction: self.transaction.set(path, data, version), ..self }
    }

    /// As [`Transaction::set_or_create`].
    pub fn set_or_create(self, path: impl AsRef<str>, data: impl AsRef<[u8]>) -> Self {
        Self { transaction: self.transaction.set_or_create(path, data), ..self }
    }

    /// As [`Transaction::delete`].
    pub fn delete(self, path: impl AsRef<str>, version: impl Into<Option<i32>>) -> Self {
        Self { transaction: self.transaction.delete(path, version), ..self }
    }

    /// As [`Transaction::check`].
    pub fn check(self, path: impl AsRef<str>, version: impl Into<Option<i32>>) -> Self {
        Self { transaction: self.transaction.check(path, version), ..self }
    }

    /// As [`Transaction::guarded_by`].
    pub fn guarded_by(self, guard: &'a Guard) -> Self {
        Self { transaction: self.transaction.guarded_by(guard), ..self }
    }

    /// Puts a message with `data` into `queue`, which must be of the same handle, in any namespace.
    pub fn put(self, queue: &WorkQueue, data: impl AsRef<[u8]>) -> Self {
        self.add_put(queue.put(data))
    }

    /// As [`put`](Self::put), for a message with options, such as `queue.put(data).priority(1)`.
    pub fn add_put(mut self, mut put: Put) -> Self {
        let scope = put.queue().items.scope.clone();
        let item = if Arc::ptr_eq(&scope.session, &self.delivery.lock.queue.items.scope.session) {
            put.take_item()
        } else {
            Err(Error::invalid(format!("the queue {} belongs to another handle than the task", put.queue().path())))
        };
        match item {
            Ok(item) => self.transaction = self.transaction.create_node_in_scope(item, &scope),
            Err(error) => _ = self.put_error.get_or_insert(error),
        }
        self.puts.push(put);
        self
    }

    async fn run(self) -> Result<Vec<StepResult>> {
        let Self { delivery, transaction, puts, put_error } = self;
        let lock = &delivery.lock;
        put_error.map_or(Ok(()), Err)?;
        delivery.run(check_capacity(&puts, &lock.queue)).await??;
        let step_count = transaction.step_count();
        let action = delivery.build_ack_action();
        let transaction = add_settlement_steps(transaction, lock, &action).exactly_once().without_recovered_results();
        let commit = async {
            if lock.is_item_deleted() {
                return Err(lock.build_lost_error());
            }
            match transaction.await {
                Err(Error::Transaction { step, cause }) if step >= step_count => match *cause {
                    Error::NoNode { .. } | Error::BadVersion { .. } => Err(lock.build_lost_error()),
                    cause => Err(cause),
                },
                // The caller's step may have failed because a successor has already applied it.
                Err(error @ Error::Transaction { .. }) => {
                    let is_held = lock.is_own(lock.queue.zk.exists(lock.get_lock_path()).await?);
                    Err(if is_held { error } else { lock.build_lost_error() })
                }
                outcome => outcome,
            }
        };
        let mut results = delivery.run_settlement(commit).await?;
        if action.retains_item() {
            lock.queue.notify_peers().await;
        }
        results.truncate(step_count);
        Ok(results)
    }
}

impl<'a> IntoFuture for TaskTransaction<'a> {
    type Output = Result<Vec<StepResult>>;
    type IntoFuture = BoxFuture<'a, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.run())
    }
}

impl fmt::Debug for TaskTransaction<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TaskTransaction").field(&self.delivery.lock.path).finish()
    }
}
