//! Async callbacks.

use async_trait::async_trait;
use futures::StreamExt;
use futures::stream::BoxStream;
use tokio_util::task::AbortOnDropHandle;

/// Receives each value, one call at a time. For a closure, use `listen` instead of `add_listener`.
///
/// Each listener runs in its own task, so a slow listener delays nothing else.
#[async_trait]
#[doc(alias = "ConnectionStateListener", alias = "NodeCacheListener", alias = "CuratorCacheListener")]
pub trait Listener<T>: Send + 'static {
    /// Handles the next `value`.
    async fn on_change(&mut self, value: T);
}

/// Adapts a closure to [`Listener`]. With a blanket impl, the compiler could not infer the closure's argument type.
pub(crate) struct Callback<F>(pub F);

#[async_trait]
impl<T, F, Fut> Listener<T> for Callback<F>
where
    T: Send + 'static,
    F: FnMut(T) -> Fut + Send + 'static,
    Fut: Future<Output = ()> + Send,
{
    async fn on_change(&mut self, value: T) {
        (self.0)(value).await;
    }
}

/// Keeps a [`Listener`] running. Dropping it stops the listener.
#[derive(Debug)]
#[must_use = "dropping a subscription stops its listener"]
pub struct Subscription {
    _task: AbortOnDropHandle<()>,
}

pub(crate) fn spawn_listener<T: Send + 'static>(
    mut values: BoxStream<'static, T>,
    mut listener: impl Listener<T>,
) -> Subscription {
    let task = tokio::spawn(async move {
        while let Some(value) = values.next().await {
            listener.on_change(value).await;
        }
    });
    Subscription { _task: AbortOnDropHandle::new(task) }
}
