//! Write requests, and their effects on the lease and on the session's tracked ephemeral nodes.

use std::sync::Arc;
use std::time::Duration;

use zookeeper_client as zk;

use super::capabilities::OptionalOperation;
use super::ephemerals::Reservation;
use super::request_size::get_acl_size;
use super::requests::{Reply, Requests};
use super::send_queue::ConnectionContext;
use super::window::{OVERHEAD, Size};
use crate::client::{RequestError, RequestResult};
use crate::time::BootInstant;

/// A node to create.
#[derive(Clone)]
pub(crate) struct CreateRequest {
    /// For a sequential node, the part before the number.
    pub path: String,
    pub data: Arc<[u8]>,
    pub mode: zk::CreateMode,
    pub acl: Arc<[zk::Acl]>,
    pub ttl: Option<Duration>,
}

/// A step of a transaction, with the data version that it requires.
pub(crate) enum WriteOp {
    Create(CreateRequest),
    Set(String, Arc<[u8]>, Option<i32>),
    Delete(String, Option<i32>),
    Check(String, Option<i32>),
}

/// A transaction's results, or the index and the error of the step that the server rejected.
pub(crate) type Committed = Result<Vec<zk::MultiWriteResult>, (usize, RequestError)>;

impl CreateRequest {
    pub fn new(path: impl Into<String>, data: Arc<[u8]>, mode: zk::CreateMode, acl: &Arc<[zk::Acl]>) -> Self {
        Self { path: path.into(), data, mode, acl: acl.clone(), ttl: None }
    }

    fn options(&self) -> zk::CreateOptions<'_> {
        let options = self.mode.with_acls(zk::Acls::new(&self.acl));
        match self.ttl {
            Some(ttl) => options.with_ttl(ttl),
            None => options,
        }
    }

    fn is_ephemeral(&self) -> bool {
        matches!(self.mode, zk::CreateMode::Ephemeral | zk::CreateMode::EphemeralSequential)
    }

    fn operation(&self) -> OptionalOperation {
        match (self.mode, self.ttl) {
            (zk::CreateMode::Container, _) => OptionalOperation::CreateContainer,
            (_, Some(_)) => OptionalOperation::CreateTtl,
            _ => OptionalOperation::Create2,
        }
    }

    fn estimate_size(&self) -> usize {
        OVERHEAD + self.path.len() + self.data.len() + get_acl_size(&self.acl)
    }
}

impl WriteOp {
    pub fn estimate_size(&self) -> usize {
        match self {
            Self::Create(node) => node.estimate_size(),
            Self::Set(path, data, _) => OVERHEAD + path.len() + data.len(),
            Self::Delete(path, _) | Self::Check(path, _) => OVERHEAD + path.len(),
        }
    }
}

impl Requests {
    /// Creates `node`, and returns its path and stat.
    pub fn create(&self, node: CreateRequest) -> impl Reply<(String, zk::Stat)> + use<> {
        self.write(node.estimate_size(), Some(node.operation()), async move |client, context| {
            let reservation = if node.is_ephemeral() {
                Some(context.ephemerals.reserve(vec![node.path.clone()], [].into_iter())?)
            } else {
                None
            };
            let outcome = client.create(&node.path, &node.data, &node.options()).await.map_err(RequestError::from);
            resolve_reservation_if_outcome_known(reservation, outcome.as_ref().err());
            let (stat, sequence) = outcome?;
            let path = match node.mode {
                zk::CreateMode::PersistentSequential | zk::CreateMode::EphemeralSequential => {
                    format!("{}{sequence}", node.path)
                }
                _ => node.path.clone(),
            };
            if node.is_ephemeral() {
                context.ephemerals.record_created(path.clone());
            }
            Ok((path, context.record_zxid(stat)))
        })
    }

    pub fn set_data(&self, path: &str, data: Arc<[u8]>, version: Option<i32>) -> impl Reply<zk::Stat> + use<> {
        let path = path.to_owned();
        self.write(OVERHEAD + path.len() + data.len(), None, async move |client, context| {
            Ok(context.record_zxid(client.set_data(&path, &data, version).await?))
        })
    }

    pub fn set_acl(&self, path: &str, acl: Arc<[zk::Acl]>, version: Option<i32>) -> impl Reply<zk::Stat> + use<> {
        let path = path.to_owned();
        self.write(OVERHEAD + path.len() + get_acl_size(&acl), None, async move |client, context| {
            Ok(context.record_zxid(client.set_acl(&path, &acl, version).await?))
        })
    }

    pub fn delete(&self, path: &str, version: Option<i32>) -> impl Reply<()> + use<> {
        let path = path.to_owned();
        self.write(OVERHEAD + path.len(), None, async move |client, context| {
            client.delete(&path, version).await?;
            context.ephemerals.record_deleted(&path);
            Ok(())
        })
    }

    /// Applies `steps` atomically. `steps` must not be empty.
    pub fn commit(&self, steps: Vec<WriteOp>) -> impl Reply<Committed> + use<> {
        let size = Size::with_small_reply(steps.iter().map(WriteOp::estimate_size).sum());
        let has_create = steps.iter().any(|step| matches!(step, WriteOp::Create(_)));
        self.submit(size, has_create.then_some(OptionalOperation::MultiWithCreate2), async move |client, context| {
            let sent = BootInstant::now();
            let mut transaction = client.new_multi_writer();
            for step in &steps {
                match step {
                    WriteOp::Create(node) => transaction.add_create(&node.path, &node.data, &node.options())?,
                    WriteOp::Set(path, data, version) => transaction.add_set_data(path, data, *version)?,
                    WriteOp::Delete(path, version) => transaction.add_delete(path, *version)?,
                    WriteOp::Check(path, version) => transaction.add_check_version(path, version.unwrap_or(-1))?,
                }
            }
            let reservation = reserve_ephemerals(&context, &steps)?;
            let outcome = match transaction.commit().await {
                Ok(results) => Ok(Ok(results)),
                Err(zk::MultiWriteError::OperationFailed { index, source }) => match RequestError::from(source) {
                    error if error.is_rejection() => Ok(Err((index, error))),
                    error => Err(error),
                },
                Err(error) => Err(RequestError::from(zk::Error::from(error))),
            };
            resolve_reservation_if_outcome_known(reservation, outcome.as_ref().err());
            if let Ok(Ok(results)) = &outcome {
                context.lease.record_commit(sent);
                for (step, result) in steps.iter().zip(results) {
                    record_result(&context, step, result);
                }
            }
            Ok((outcome?, OVERHEAD * steps.len()))
        })
    }

    /// Like [`commit`](Self::commit), without the index of the rejected step.
    pub fn commit_all(&self, steps: Vec<WriteOp>) -> impl Reply<Vec<zk::MultiWriteResult>> + use<> {
        let committed = self.commit(steps);
        async { committed.await?.map_err(|(_, error)| error) }
    }

    pub(crate) fn empty_write(&self) -> impl Reply<()> + use<> {
        self.write(OVERHEAD, None, async |client, context| Ok(context.empty_writer.write(&client).await?))
    }

    fn write<
        T: Send + 'static,
        F: Reply<T> + 'static,
        W: FnOnce(Arc<zk::Client>, Arc<ConnectionContext>) -> F + Send + 'static,
    >(
        &self,
        bytes: usize,
        operation: Option<OptionalOperation>,
        write: W,
    ) -> impl Reply<T> + use<T, F, W> {
        self.submit(Size::with_small_reply(bytes), operation, async move |client, context| {
            let sent = BootInstant::now();
            let outcome = write(client, context.clone()).await?;
            context.lease.record_commit(sent);
            Ok((outcome, OVERHEAD))
        })
    }
}

fn reserve_ephemerals(context: &ConnectionContext, steps: &[WriteOp]) -> RequestResult<Option<Reservation>> {
    let mut created = Vec::new();
    let mut deleted = Vec::new();
    for step in steps {
        match step {
            WriteOp::Create(node) if node.is_ephemeral() => created.push(node.path.clone()),
            WriteOp::Delete(path, _) => deleted.push(path.as_str()),
            _ => {}
        }
    }
    if created.is_empty() {
        return Ok(None);
    }
    context.ephemerals.reserve(created, deleted.into_iter()).map(Some)
}

/// Settles `reservation`, unless `error` leaves open whether the nodes exist.
fn resolve_reservation_if_outcome_known(reservation: Option<Reservation>, error: Option<&RequestError>) {
    if let Some(reservation) = reservation
        && error.is_none_or(RequestError::is_rejection)
    {
        reservation.settle();
    }
}

fn record_result(context: &ConnectionContext, step: &WriteOp, result: &zk::MultiWriteResult) {
    match (step, result) {
        (WriteOp::Create(node), zk::MultiWriteResult::Create { path, .. }) if node.is_ephemeral() => {
            context.ephemerals.record_created(path.clone());
        }
        (WriteOp::Delete(path, _), _) => context.ephemerals.record_deleted(path),
        (_, zk::MultiWriteResult::SetData { stat }) => _ = context.record_zxid(*stat),
        _ => {}
    }
}
