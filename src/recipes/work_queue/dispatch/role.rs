//! Acquires the role of the dispatcher, and resigns it.

use std::sync::Arc;

use futures::future::join_all;
use tokio::sync::{mpsc, oneshot};

use super::dispatcher::Dispatcher;
use super::heartbeat::HeartbeatDemand;
use super::offer::Offer;
use super::requests::LocalRequest;
use crate::recipes::work_queue::context::{ConsumerNode, QueueContext};
use crate::{Error, Result, host_and_pid};

/// A task that tries to become the dispatcher. It resigns when this is dropped.
pub(super) struct DispatcherHandle(mpsc::UnboundedSender<LocalRequest>);

impl DispatcherHandle {
    /// With `stalled_version`, the task replaces the dispatcher whose node still has that version.
    pub fn spawn(queue: Arc<QueueContext>, stalled_version: Option<i32>) -> Self {
        let (sender, requests) = mpsc::unbounded_channel();
        queue.zk.runtime().clone().spawn(run_role(queue, stalled_version, requests));
        Self(sender)
    }

    /// Returns `None` if the task is not the dispatcher, or no longer.
    pub async fn request_offer(&self, item_count: usize) -> Option<Result<Offer>> {
        let (response, receiver) = oneshot::channel();
        self.0.send(LocalRequest { item_count, response }).ok()?;
        receiver.await.ok()
    }
}

async fn run_role(
    queue: Arc<QueueContext>,
    stalled_version: Option<i32>,
    mut requests: mpsc::UnboundedReceiver<LocalRequest>,
) {
    let czxid = match create_node(&queue, stalled_version).await {
        Ok(Some(czxid)) => czxid,
        Ok(None) => return,
        Err(error) => return fail_requests(None, &mut requests, &error),
    };
    let heartbeat_demand = HeartbeatDemand::default();
    let mut dispatcher = Dispatcher::new(&queue, czxid, &mut requests, &heartbeat_demand);
    let outcome = tokio::select! {
        outcome = dispatcher.run() => outcome,
        never = heartbeat_demand.send_heartbeats(&queue) => match never {},
    };
    let accepted_request = dispatcher.take_local_request();
    drop(dispatcher);
    let _ = resign_role(&queue, czxid).await;
    if let Err(error) = outcome {
        fail_requests(accepted_request, &mut requests, &error);
    }
}

/// Passes `error` to the requests that wait now. A later one starts a new task, and so gets no obsolete error.
fn fail_requests(accepted: Option<LocalRequest>, queued: &mut mpsc::UnboundedReceiver<LocalRequest>, error: &Error) {
    for request in accepted.into_iter().chain(std::iter::from_fn(|| queued.try_recv().ok())) {
        let _ = request.response.send(Err(error.clone()));
    }
}

/// Returns the `czxid` of the dispatcher's new node, or `None` if another consumer has the role.
async fn create_node(queue: &QueueContext, stalled_version: Option<i32>) -> Result<Option<i64>> {
    let zk = &queue.background;
    let path = queue.get_dispatcher_path();
    loop {
        let mut transaction = zk.transaction();
        if let Some(version) = stalled_version {
            transaction = transaction.delete(&path, version);
        }
        let node = queue.build_consumer_node(&path).data(host_and_pid()).ephemeral();
        match transaction.create_node(node).exactly_once().await {
            Ok(_) => break,
            Err(Error::OutcomeUnknown { .. }) => return Ok(None),
            Err(Error::Transaction { cause, .. }) => match *cause {
                Error::NoNode { .. } if stalled_version.is_none() => queue.create_lock_path().await?,
                Error::NoNode { .. } | Error::NodeExists { .. } | Error::BadVersion { .. } => return Ok(None),
                error => return Err(error),
            },
            Err(error) => return Err(error),
        }
    }
    if stalled_version.is_some() {
        tracing::warn!(queue = %queue.path(), "replaced a dispatcher that had stopped sending heartbeats");
    }
    let stat = zk.exists(&path).await?;
    Ok(stat.filter(|stat| Some(stat.ephemeral_owner) == zk.session_id()).map(|stat| stat.czxid))
}

/// Deletes the dispatcher's node if it is still the one with `czxid`. Then deletes the requests, so that one of their
/// consumers takes the role at once.
async fn resign_role(queue: &QueueContext, czxid: i64) -> Result<()> {
    let zk = &queue.background;
    let path = queue.get_dispatcher_path();
    if zk.exists(&path).await?.is_none_or(|stat| stat.czxid != czxid) {
        return Ok(());
    }
    zk.delete(&path).idempotent().await?;
    let mut names = zk.children(&queue.locks.path).await?;
    names.retain(|name| matches!(queue.parse_consumer_node(name), Some(ConsumerNode::Request(_))));
    join_all(names.iter().map(|name| zk.delete(queue.locks.path.child(name)).version(0).into_future())).await;
    Ok(())
}
