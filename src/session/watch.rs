//! Watches on one connection, each with its background check.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures::future::{BoxFuture, FutureExt};

use super::connection::Connection;
use crate::client::{
    AddWatchMode, EventType, NoAuth, NoNode, OneshotWatch, PendingEvent, PersistentEvents, RequestResult, Server, Stat,
};
use crate::path::ZkPath;
use crate::time::sleep;

/// A watch that is set on one connection, with its background check.
pub(crate) struct RegisteredWatch {
    connection: Arc<Connection>,
    watcher: Option<PendingEvent>,
    recheck: BoxFuture<'static, ()>,
}

/// The reason to read a watched node again.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum WakeReason {
    Event(EventType),
    /// The node may have changed without an event.
    Recheck,
    /// Changes may be missed until there is a watch on another connection.
    Disconnected,
}

impl RegisteredWatch {
    pub async fn wait_until_triggered(mut self) -> WakeReason {
        let wake = poll_fn(|cx| match self.watcher.as_mut().map(|watcher| watcher.poll_unpin(cx)) {
            Some(Poll::Ready(event)) => Poll::Ready(WakeReason::Event(event)),
            _ => self.recheck.poll_unpin(cx).map(|()| WakeReason::Recheck),
        });
        let wake = self.connection.liveness.while_live(wake).await;
        wake.filter(|wake| *wake != WakeReason::Event(EventType::Session)).unwrap_or(WakeReason::Disconnected)
    }

    pub fn session_timeout(&self) -> Duration {
        self.connection.session_timeout
    }
}

type ChildListing = (Vec<String>, Stat);

pub(crate) enum NodeReading {
    Present(Vec<u8>, Stat),
    Absent,
    Unreadable,
}

impl Connection {
    /// Makes `watch` awaitable. It also fires when a background check finds the node or its ACL changed.
    pub fn register_watch(self: &Arc<Self>, watch: OneshotWatch) -> RegisteredWatch {
        let recheck = self.watch_checks.register(watch.node).boxed();
        RegisteredWatch { connection: self.clone(), watcher: Some(watch.event), recheck }
    }

    /// Returns a substitute for a watch, which fires unconditionally after `delay`.
    pub fn recheck_after(self: &Arc<Self>, delay: Duration) -> RegisteredWatch {
        RegisteredWatch { connection: self.clone(), watcher: None, recheck: sleep(delay).boxed() }
    }

    pub async fn watch_persistently(&self, path: &ZkPath, mode: AddWatchMode) -> RequestResult<PersistentEvents> {
        PersistentEvents::register(&self.requests, self.liveness.clone(), path.as_str(), mode).await
    }

    /// Returns a substitute for the watch on an unreadable node, which fires when the node should be read again.
    pub fn recheck_unreadable(self: &Arc<Self>) -> RegisteredWatch {
        let recheck = self.watch_checks.register_unreadable().boxed();
        RegisteredWatch { connection: self.clone(), watcher: None, recheck }
    }

    /// Reads a node and watches it, whether it exists or not.
    pub async fn watch_node(self: Arc<Self>, path: &str) -> RequestResult<(NodeReading, RegisteredWatch)> {
        loop {
            let outcome = match self.requests.get_and_watch_data(path).await {
                Ok((data, stat, watcher)) => {
                    return Ok((NodeReading::Present(data, stat), self.register_watch(watcher)));
                }
                Err(Server(NoNode)) => self.requests.check_and_watch_stat(path).await,
                Err(error) => Err(error),
            };
            match outcome {
                Ok((None, watcher)) => {
                    return Ok((NodeReading::Absent, self.register_watch(watcher)));
                }
                Ok((Some(_), _)) => {}
                Err(Server(NoAuth)) => return Ok((NodeReading::Unreadable, self.recheck_unreadable())),
                Err(error) => return Err(error),
            }
        }
    }

    /// Lists a node's children and watches them or, if it does not exist, watches for its creation.
    pub async fn watch_children(self: Arc<Self>, path: &str) -> RequestResult<(Option<ChildListing>, RegisteredWatch)> {
        loop {
            match self.requests.get_and_watch_children(path).await {
                Ok((names, stat, watcher)) => {
                    return Ok((Some((names, stat)), self.register_watch(watcher)));
                }
                Err(Server(NoNode)) => {}
                Err(error) => return Err(error),
            }
            if let (None, watcher) = self.requests.check_and_watch_stat(path).await? {
                return Ok((None, self.register_watch(watcher)));
            }
        }
    }
}
