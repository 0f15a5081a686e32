//! A service's instances as tower's `Discover`.

use std::convert::Infallible;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt};
use rustc_hash::FxHashMap;
use tower::discover::Change;

use super::instance::ServiceInstance;
use super::marked_down::MarkedDown;
use super::service::{Instances, Service};
use crate::time::Timer;

/// A stream of the changes to a [`Service`], keyed by instance id. It implements tower's `Discover`, and never fails.
///
/// It has the instances that [`round_robin`](Service::round_robin) selects from: one that is disabled or marked down is
/// removed, and one whose data changes is inserted again. During an outage nothing changes. The stream ends when the
/// handle is closed.
#[must_use = "a stream does nothing until it is polled"]
pub struct ServiceChanges<S>(BoxStream<'static, Change<String, S>>);

/// The instances that a [`ServiceChanges`] has reported or skipped.
#[derive(Default)]
struct KnownInstances {
    by_id: FxHashMap<String, KnownInstance>,
    update_count: u64,
}

struct KnownInstance {
    instance: Arc<ServiceInstance>,
    /// False if `make_service` failed.
    is_inserted: bool,
    /// The number of the last update that had this instance.
    last_update: u64,
}

impl Service {
    /// Returns the instances as tower's `Discover`, for a balancer. `make_service` creates the client for each.
    pub fn discover<S: Send + 'static>(
        &self,
        mut make_service: impl FnMut(&ServiceInstance) -> S + Send + 'static,
    ) -> ServiceChanges<S> {
        self.try_discover(move |instance| Ok::<_, Infallible>(make_service(instance)))
    }

    /// As [`discover`](Self::discover), but logs and skips an instance for which `make_service` fails, such as one with
    /// an invalid address.
    ///
    /// ```
    /// # fn connect(service: zk_recipes::Service) {
    /// use tonic::transport::Endpoint;
    /// use tower::balance::p2c::Balance;
    /// use tower::load::{CompleteOnResponse, PendingRequestsDiscover};
    ///
    /// let channels = service.try_discover(|instance| {
    ///     let authority = instance.get_authority().ok_or("the instance has no address")?;
    ///     Ok::<_, zk_recipes::BoxError>(Endpoint::from_shared(format!("http://{authority}"))?.connect_lazy())
    /// });
    /// let balancer: Balance<_, tonic::codegen::http::Request<tonic::body::Body>> =
    ///     Balance::new(PendingRequestsDiscover::new(channels, CompleteOnResponse::default()));
    /// # }
    /// ```
    pub fn try_discover<S: Send + 'static, E: fmt::Display>(
        &self,
        mut make_service: impl FnMut(&ServiceInstance) -> Result<S, E> + Send + 'static,
    ) -> ServiceChanges<S> {
        let mut known = KnownInstances::default();
        let service = self.clone();
        let get_changes = move |candidates: Instances| {
            let mut changes = Vec::new();
            if !known.have_all_failed(&candidates) {
                changes = known.update(&candidates, &mut make_service);
            }
            // Every usable instance is marked down, if there is one.
            if known.have_all_failed(&candidates) {
                changes.extend(known.update(&service.all(), &mut make_service));
            }
            stream::iter(changes)
        };
        ServiceChanges(self.stream_candidates().flat_map(get_changes).fuse().boxed())
    }

    /// Returns a stream of the instances to select from, with an item whenever they may have changed.
    fn stream_candidates(&self) -> impl Stream<Item = Instances> + use<> {
        let state = (self.clone(), self.watch().stream(), None);
        stream::unfold(state, async |(service, mut updates, last_candidates): (Self, _, Option<Instances>)| {
            let candidates = loop {
                let marked_down = &service.marked_down;
                let inserted = marked_down.inserted.notified();
                let candidates = marked_down.select_candidates(service.all());
                if last_candidates.as_ref().is_none_or(|last| !Arc::ptr_eq(last, &candidates)) {
                    break candidates;
                }
                tokio::select! {
                    update = updates.next() => drop(update?),
                    () = inserted => {}
                    _ = create_expiry_timer(marked_down) => {}
                }
            };
            Some((candidates.clone(), (service, updates, Some(candidates))))
        })
    }
}

fn create_expiry_timer(marked_down: &MarkedDown) -> Timer {
    marked_down.get_next_expiry_time().map_or_else(Timer::never, Timer::at)
}

impl KnownInstances {
    /// Returns true if `make_service` has failed for each of `candidates`.
    fn have_all_failed(&self, candidates: &Instances) -> bool {
        let has_failed = |instance: &Arc<ServiceInstance>| {
            self.by_id.get(&instance.id).is_some_and(|known| known.instance == *instance && !known.is_inserted)
        };
        candidates.iter().all(has_failed)
    }

    /// Replaces the instances with `candidates`, and returns the changes. Insertions come first, so that a replacement
    /// never leaves a balancer empty.
    fn update<S, E: fmt::Display>(
        &mut self,
        candidates: &Instances,
        make_service: &mut impl FnMut(&ServiceInstance) -> Result<S, E>,
    ) -> Vec<Change<String, S>> {
        self.update_count += 1;
        let last_update = self.update_count;
        let mut changes = Vec::new();
        let mut removed_ids = Vec::new();
        for instance in candidates.iter() {
            let id = &instance.id;
            // Two nodes can state the same id. The first is used.
            if let Some(known) = self.by_id.get_mut(id)
                && (known.last_update == last_update || known.instance == *instance)
            {
                known.last_update = last_update;
                continue;
            }
            let log_error = |error: &E| tracing::warn!(service = instance.name, id, %error, "skipping an instance");
            let service = make_service(instance).inspect_err(log_error).ok();
            let known = KnownInstance { instance: instance.clone(), is_inserted: service.is_some(), last_update };
            let was_inserted = self.by_id.insert(id.clone(), known).is_some_and(|previous| previous.is_inserted);
            match service {
                Some(service) => changes.push(Change::Insert(id.clone(), service)),
                None if was_inserted => removed_ids.push(id.clone()),
                None => {}
            }
        }
        let absent = self.by_id.extract_if(|_, known| known.last_update != last_update);
        removed_ids.extend(absent.filter(|(_, known)| known.is_inserted).map(|(id, _)| id));
        changes.extend(removed_ids.into_iter().map(Change::Remove));
        changes
    }
}

impl<S> Stream for ServiceChanges<S> {
    type Item = Result<Change<String, S>, Infallible>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(cx).map(|change| change.map(Ok))
    }
}

impl<S> fmt::Debug for ServiceChanges<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServiceChanges").finish_non_exhaustive()
    }
}
