//! Atomic transactions of several operations (ZooKeeper's `multi`).

mod receipt;
mod step;

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::future::{BoxFuture, try_join_all};
use futures::stream::{FuturesUnordered, StreamExt};

pub use self::receipt::RECEIPT_CONTAINER;
use self::receipt::{Receipt, Resolution};
pub use self::step::StepResult;
use self::step::{TransactionStep, read_target_stat, recover_results};
use super::new_node::NewNode;
use super::parents::create_namespace;
use super::sequence::build_collision_error;
use super::size::WriteSize;
use crate::client::{BadVersion, NoNode, NodeExists, RequestError, Server, WriteOp, request_size};
use crate::error::{Error, Result};
use crate::path::ZkPath;
use crate::session::CallError::Failed;
use crate::session::{Call, RequestKind, ResolvedPath, Scope};
use crate::task::drive;

/// Applies all of its steps or none, and returns one result per step.
///
/// A failed step is reported as [`Error::Transaction`]. See [`Framework::transaction`](crate::Framework::transaction)
/// and [`Guard::transaction`](crate::Guard::transaction).
///
/// # After a lost response
/// The result is [`OutcomeUnknown`](Error::OutcomeUnknown), unless it is [`exactly_once`](Self::exactly_once) or
/// [`idempotent`](Self::idempotent).
#[must_use = "a builder does nothing until it is awaited"]
#[doc(alias = "CuratorMultiTransaction")]
pub struct Transaction<'guard> {
    scope: Scope,
    steps: Vec<Result<TransactionStep>>,
    fences: Vec<Fence>,
    guards: PhantomData<&'guard ()>,
    delivery: Delivery,
    recovers_results: bool,
}

/// How a transaction handles a lost response.
#[derive(Clone, Copy, PartialEq)]
enum Delivery {
    Single,
    Idempotent,
    ExactlyOnce,
}

/// Makes a transaction conditional on a guard still holding its lock.
pub(crate) struct Fence {
    /// The lock path, for errors.
    pub lock: ZkPath,
    /// The guard's node, which must exist for the transaction to commit.
    pub node: ResolvedPath,
    /// Completes when the guard loses the lock.
    pub lost: BoxFuture<'static, ()>,
}

impl<'guard> Transaction<'guard> {
    pub(crate) fn new(scope: Scope) -> Self {
        Self {
            scope,
            steps: Vec::new(),
            fences: Vec::new(),
            guards: PhantomData,
            delivery: Delivery::Single,
            recovers_results: true,
        }
    }

    pub(crate) fn with_fence(mut self, fence: Fence) -> Self {
        self.fences.push(fence);
        self
    }

    /// After a lost response, returns [`StepResult::Applied`] for each step, instead of reading its result.
    pub(crate) fn without_recovered_results(self) -> Self {
        Self { recovers_results: false, ..self }
    }

    pub(crate) fn step_count(&self) -> usize {
        self.steps.len()
    }

    /// Creates `node`, whose path is relative to `scope`, which must be on this transaction's session.
    pub(crate) fn create_node_in_scope(mut self, node: NewNode, scope: &Scope) -> Self {
        self.steps.push(node.validate(scope).map(TransactionStep::Create));
        self
    }

    /// Creates a persistent node.
    pub fn create(self, path: impl AsRef<str>, data: impl AsRef<[u8]>) -> Self {
        self.create_node(NewNode::new(path).data(data))
    }

    /// Creates `node`, in any create mode.
    pub fn create_node(mut self, node: NewNode) -> Self {
        self.steps.push(node.validate(&self.scope).map(TransactionStep::Create));
        self
    }

    /// Sets a node's data. `version` is the expected data version, or `None` to match any.
    pub fn set(self, path: impl AsRef<str>, data: impl AsRef<[u8]>, version: impl Into<Option<i32>>) -> Self {
        self.add_step(path, |target| TransactionStep::Set(target, data.as_ref().into(), version.into()))
    }

    /// Sets a node's data, or creates it as a persistent node if it is missing. Its parent must exist.
    ///
    /// ZooKeeper has no such step, so a transaction that finds a node missing takes two more round trips.
    pub fn set_or_create(mut self, path: impl AsRef<str>, data: impl AsRef<[u8]>) -> Self {
        if path.as_ref() == "/" {
            return self.set(path, data, None);
        }
        let node = NewNode::new(path).data(data).validate(&self.scope);
        self.steps.push(node.map(|node| TransactionStep::SetOrCreate(node, true)));
        self
    }

    /// Deletes a node. `version` is the expected data version, or `None` to match any.
    pub fn delete(mut self, path: impl AsRef<str>, version: impl Into<Option<i32>>) -> Self {
        if path.as_ref() == "/" {
            self.steps.push(Err(Error::invalid("the root cannot be deleted")));
            return self;
        }
        self.add_step(path, |target| TransactionStep::Delete(target, version.into()))
    }

    /// Requires that a node exists. `version` is the expected data version, or `None` to match any.
    pub fn check(self, path: impl AsRef<str>, version: impl Into<Option<i32>>) -> Self {
        self.add_step(path, |target| TransactionStep::Check(target, version.into()))
    }

    /// Resolves a lost response: the transaction commits once, or fails and never commits. The result is
    /// [`OutcomeUnknown`](Error::OutcomeUnknown) only if the session ends before a server can be queried. The call
    /// waits through any outage that the session survives, regardless of the retry policy.
    ///
    /// The outcome is recorded in a receipt: an ephemeral node in `zk-recipes-receipts`. That container is a child of
    /// the first of these where the handle may create children: the chroot, the namespace's root, and the nodes on the
    /// path of the first write, from the top down. Creating a receipt costs a round trip. It is reused, and deleted
    /// after a second without use. If the ACLs permit no receipt, the transaction is sent once, and a lost response is
    /// `OutcomeUnknown`.
    ///
    /// # Cancel safety
    /// If the future is dropped, the transaction commits once or not at all.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let server = zk_recipes_testkit::Cluster::single().await?;
    /// # let zk = zk_recipes::Framework::builder(server.connect_string()).connect().await?;
    /// let guard = zk.mutex("/locks/import")?.lock().await?;
    /// guard.transaction().set_or_create("/offset", "42").create("/batch-42", "").exactly_once().await?;
    /// # Ok(()) }
    /// ```
    pub fn exactly_once(self) -> Self {
        Self { delivery: Delivery::ExactlyOnce, ..self }
    }

    /// After a lost response, sends the transaction again for as long as the retry policy allows.
    ///
    /// Use it only if a repetition is safe. A step can then fail because of the transaction's own first attempt.
    pub fn idempotent(self) -> Self {
        Self { delivery: Delivery::Idempotent, ..self }
    }

    fn add_step(mut self, path: impl AsRef<str>, build_step: impl FnOnce(ResolvedPath) -> TransactionStep) -> Self {
        self.steps.push(self.scope.target(path).map(build_step));
        self
    }

    /// `may_have_committed` is set while a request is outstanding, and after a commit.
    async fn run(mut self, may_have_committed: Arc<AtomicBool>) -> Result<Vec<StepResult>> {
        let indexed_steps = self.steps.into_iter().enumerate();
        let mut steps = indexed_steps
            .map(|(index, step)| step.map_err(|error| build_step_error(index, error)))
            .collect::<Result<Vec<_>>>()?;
        let fence_node = self.fences.first().map(|fence| &fence.node);
        let Some(first_target) = &steps.first().map(TransactionStep::target).or(fence_node).cloned() else {
            return Ok(Vec::new());
        };
        let receipt_base = (self.delivery == Delivery::ExactlyOnce).then(|| find_receipt_base(&steps, first_target));
        get_write_size(&steps, &self.fences, receipt_base.as_ref()).check_limits(first_target).await?;

        let kind =
            if self.delivery == Delivery::Idempotent { RequestKind::Idempotent } else { RequestKind::NonIdempotent };
        let mut call = first_target.call();
        let mut receipt = None;
        let mut has_created_namespace = false;
        let mut has_read_existence = false;
        loop {
            if let Some(base) = &receipt_base
                && receipt.is_none()
            {
                let acquire = Box::pin(Receipt::acquire(&mut call, first_target, base));
                receipt = run_unless_lost(&mut self.fences, acquire).await?;
            }
            let connected = run_unless_lost(&mut self.fences, call.connection()).await;
            connected.map_err(|error| call.unless_unconfirmed(error))?;
            let fence_paths: Vec<_> = self.fences.iter().map(|fence| fence.node.absolute.clone()).collect();
            may_have_committed.store(true, Ordering::SeqCst);
            let attempt = attempt_commit(&mut call, kind, receipt.as_mut(), &fence_paths, &steps).await?;
            may_have_committed
                .store(matches!(attempt, Attempt::Committed(_) | Attempt::CommittedAt(_)), Ordering::SeqCst);
            let (index, rejection) = match attempt {
                Attempt::Committed(results) => return Ok(results),
                Attempt::CommittedAt(zxid) if self.recovers_results => return Ok(recover_results(&steps, zxid).await),
                Attempt::CommittedAt(_) => return Ok(vec![StepResult::Applied; steps.len()]),
                Attempt::Aborted => continue,
                Attempt::ReceiptInvalid => {
                    receipt = None;
                    continue;
                }
                Attempt::Rejected(index, rejection) => (index, rejection),
            };
            if let Some(Fence { lock, node, .. }) = self.fences.get(index) {
                let is_lost = rejection == Server(NoNode);
                let error = if is_lost { Error::Lost { path: lock.clone() } } else { rejection.into_error(&node.path) };
                return Err(call.unless_unconfirmed(error));
            }
            let index = index - fence_paths.len();
            match (steps.get_mut(index), rejection) {
                (Some(TransactionStep::SetOrCreate(_, true)), Server(NoNode)) if !has_read_existence => {
                    has_read_existence = true;
                    Box::pin(refresh_existence(&mut steps)).await?;
                }
                (Some(TransactionStep::SetOrCreate(_, exists @ true)), Server(NoNode)) => *exists = false,
                (Some(TransactionStep::SetOrCreate(_, exists @ false)), Server(NodeExists)) => *exists = true,
                (Some(step), Server(NoNode)) if step.needs_namespace() && !has_created_namespace => {
                    create_namespace(&mut call, first_target).await?;
                    has_created_namespace = true;
                }
                (Some(TransactionStep::Create(node)), Server(NodeExists)) if node.sequential => {
                    return Err(build_step_error(index, Box::pin(build_collision_error(&node.target)).await));
                }
                (Some(step), rejection) => return Err(build_step_error(index, step.convert_error(rejection))),
                (None, rejection) => return Err(rejection.into_error(&first_target.path)),
            }
        }
    }
}

/// Returns the deepest node below which the receipt may be stored: the parent of the first node that is created or
/// deleted, or the first node that is set.
fn find_receipt_base(steps: &[TransactionStep], fallback: &ResolvedPath) -> ResolvedPath {
    match steps.iter().find(|step| !matches!(step, TransactionStep::Check(..))) {
        Some(TransactionStep::Set(target, ..)) => target.clone(),
        Some(step) => step.target().parent(),
        None => fallback.parent(),
    }
}

fn get_write_size(steps: &[TransactionStep], fences: &[Fence], receipt_base: Option<&ResolvedPath>) -> WriteSize {
    let mut step_sizes: Vec<_> = steps.iter().map(TransactionStep::get_size).collect();
    step_sizes.extend(fences.iter().map(|fence| request_size::get_path_and_version_size(&fence.node.absolute)));
    step_sizes.extend(receipt_base.map(Receipt::get_max_size));
    let step_count = step_sizes.len();
    WriteSize {
        request_bytes: request_size::HEADER_SIZE
            + step_sizes.iter().sum::<usize>()
            + (step_count + 1) * request_size::STEP_HEADER_SIZE,
        step_count,
        auth_entry_count: steps.iter().map(TransactionStep::count_auth_entries).sum(),
    }
}

/// The outcome of sending a transaction once.
enum Attempt {
    Committed(Vec<StepResult>),
    /// The response was lost, and the transaction committed with this zxid.
    CommittedAt(i64),
    /// The server rejected the operation at this index, counted from the first fence check.
    Rejected(usize, RequestError),
    /// The response was lost, and the transaction provably did not commit.
    Aborted,
    /// The server rejected the receipt's step: the receipt was deleted with its session, or modified externally.
    ReceiptInvalid,
}

/// Sends one `multi` request: the step of `receipt`, an existence check for each of `fence_paths`, and then `steps`.
async fn attempt_commit(
    call: &mut Call<'_>,
    kind: RequestKind,
    mut receipt: Option<&mut Receipt<'_>>,
    fence_paths: &[ZkPath],
    steps: &[TransactionStep],
) -> Result<Attempt> {
    let receipt_step = receipt.as_mut().map(|receipt| receipt.begin_attempt());
    let build_operations = || {
        let receipt_operation = receipt_step.iter().map(|build_operation| build_operation());
        let fence_checks = fence_paths.iter().map(|path| WriteOp::Check(path.to_string(), None));
        let step_operations = steps.iter().map(TransactionStep::to_write_op);
        receipt_operation.chain(fence_checks).chain(step_operations).collect()
    };
    let receipt_step_count = usize::from(receipt.is_some());
    let response = call.request(kind, |connection| connection.requests.commit(build_operations())).await;
    match (response, receipt) {
        (Ok(Ok(results)), receipt) => {
            if let Some(receipt) = receipt {
                receipt.record_outcome(true);
            }
            let results = results.into_iter().skip(receipt_step_count + fence_paths.len());
            let step_results = steps.iter().zip(results).map(|(step, result)| step.convert_result(result));
            Ok(Attempt::Committed(step_results.collect()))
        }
        (Ok(Err((0, Server(NoNode | BadVersion)))), Some(_)) => Ok(Attempt::ReceiptInvalid),
        (Ok(Err((0, rejection))), Some(_)) => Err(call.convert_error(rejection)),
        (Ok(Err((index, rejection))), receipt) => {
            if let Some(receipt) = receipt {
                receipt.record_outcome(false);
            }
            Ok(Attempt::Rejected(index - receipt_step_count, rejection))
        }
        (Err(Failed(error)), Some(receipt)) if !error.is_rejection() => match Box::pin(receipt.resolve_outcome()).await
        {
            Resolution::Committed(zxid) => Ok(Attempt::CommittedAt(zxid)),
            Resolution::Aborted => {
                call.allow_resend_if(true)?;
                call.record_failed_attempt()?;
                Ok(Attempt::Aborted)
            }
            Resolution::Unknown => Err(call.build_outcome_unknown()),
        },
        (Err(error), _) => Err(call.convert_error(error)),
    }
}

/// Runs `operation`, or fails with [`Error::Lost`] as soon as one of `fences` loses its lock.
async fn run_unless_lost<T>(fences: &mut [Fence], operation: impl Future<Output = Result<T>>) -> Result<T> {
    let losses = fences.iter_mut().map(|Fence { lock, lost, .. }| async move {
        lost.await;
        lock.clone()
    });
    let mut losses: FuturesUnordered<_> = losses.collect();
    tokio::select! {
        biased;
        Some(path) = losses.next() => Err(Error::Lost { path }),
        outcome = operation => outcome,
    }
}

/// Reads concurrently whether the node of each `SetOrCreate` step exists. This saves a round trip per missing node.
async fn refresh_existence(steps: &mut [TransactionStep]) -> Result<()> {
    let reads = steps.iter_mut().filter_map(|step| match step {
        TransactionStep::SetOrCreate(node, exists) => Some(async {
            *exists = read_target_stat(&node.target).await?.is_some();
            Ok::<_, Error>(())
        }),
        _ => None,
    });
    try_join_all(reads).await?;
    Ok(())
}

fn build_step_error(step: usize, cause: Error) -> Error {
    Error::Transaction { step, cause: Box::new(cause) }
}

impl<'guard> IntoFuture for Transaction<'guard> {
    type Output = Result<Vec<StepResult>>;
    type IntoFuture = BoxFuture<'guard, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { scope, steps, fences, delivery, recovers_results, .. } = self;
        let runtime = (delivery == Delivery::ExactlyOnce).then(|| scope.session.runtime().clone());
        let first_path = steps.iter().flatten().next().map(|step| step.target().path.clone());
        let may_have_committed = Arc::<AtomicBool>::default();
        let transaction =
            Transaction::<'static> { scope, steps, fences, guards: PhantomData, delivery, recovers_results };
        let operation = transaction.run(may_have_committed.clone());
        let Some(runtime) = runtime else { return Box::pin(operation) };
        Box::pin(async move {
            // The number of receipts is limited, so a future that is not polled must not retain one.
            match (drive(&runtime, operation).await, first_path) {
                (Err(_), Some(path)) if may_have_committed.load(Ordering::SeqCst) => {
                    Err(RequestError::CLIENT_CLOSED.into_outcome_unknown(&path))
                }
                (outcome, _) => outcome?,
            }
        })
    }
}

impl fmt::Debug for Transaction<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transaction").field("steps", &self.steps.len()).finish_non_exhaustive()
    }
}
