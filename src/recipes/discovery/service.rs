//! Watches a service, and selects among its instances.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use super::instance::ServiceInstance;
use super::marked_down::MarkedDown;
use crate::{Error, Member, Members, Result, Watch, ZkPath};

pub(super) type Instances = Arc<[Arc<ServiceInstance>]>;

/// A live view of the instances of one service. No method does I/O. Clones share the round-robin index and the set of
/// instances that are marked down.
///
/// A node that is not an instance in Curator's JSON format is logged and skipped, and does not affect the others.
#[derive(Clone, Debug)]
#[doc(alias = "ServiceProvider", alias = "ServiceCache")]
pub struct Service {
    members: Members,
    available: Watch<Instances>,
    next_index: Arc<AtomicUsize>,
    pub(super) marked_down: Arc<MarkedDown>,
}

/// Parses the instance in the node `path`. A missing name or id is taken from the path.
pub(super) fn parse_node(path: &ZkPath, data: &[u8]) -> Result<ServiceInstance> {
    let malformed =
        |error| Error::Malformed { path: path.clone(), reason: format!("invalid service instance: {error}") };
    let mut instance = ServiceInstance::parse(data).map_err(malformed)?;
    if instance.id.is_empty() {
        instance.id = path.name().into();
    }
    if instance.name.is_empty()
        && let Some(parent) = path.parent()
    {
        instance.name = parent.name().into();
    }
    Ok(instance)
}

pub(super) fn log_skipped_node(error: &Error) {
    tracing::warn!(%error, "skipping a node of a service");
}

/// The members that were last parsed, and the instance of each if it is available.
#[derive(Default)]
struct ParsedMembers {
    members: Arc<[Member]>,
    instances: Vec<Option<Arc<ServiceInstance>>>,
}

/// Parses the `members` that differ from those in `parsed`, and replaces that. Both are sorted by path.
fn select_available(members: Arc<[Member]>, parsed: &mut ParsedMembers) -> Instances {
    let ParsedMembers { members: previous_members, instances: previous_instances } = std::mem::take(parsed);
    let mut previous = previous_members.iter().zip(previous_instances).peekable();
    for member in members.iter() {
        while previous.next_if(|(other, _)| *other != member && other.path() <= member.path()).is_some() {}
        parsed.instances.push(match previous.next_if(|(other, _)| *other == member) {
            Some((_, instance)) => instance,
            None => {
                let instance = parse_node(member.path(), member.data()).inspect_err(log_skipped_node).ok();
                instance.filter(ServiceInstance::is_available).map(Arc::new)
            }
        });
    }
    parsed.members = members;
    parsed.instances.iter().flatten().cloned().collect()
}

impl Service {
    pub(super) fn new(members: Members) -> Self {
        let parsed = Mutex::default();
        let select = move |members: Arc<[Member]>| select_available(members, &mut parsed.lock());
        let available = members.watch().map(select).distinct();
        let next_index = Arc::new(AtomicUsize::new(fastrand::usize(..1 << 16)));
        Self { members, available, next_index, marked_down: Arc::default() }
    }

    /// Returns the [available](ServiceInstance::is_available) instances, including those marked down, in a stable
    /// order.
    #[doc(alias = "getAllInstances")]
    pub fn all(&self) -> Arc<[Arc<ServiceInstance>]> {
        self.available.get()
    }

    /// Returns the next instance in round-robin order that is not marked down, or `None` if the service has none. If
    /// all are marked down, any can be returned.
    pub fn round_robin(&self) -> Option<Arc<ServiceInstance>> {
        self.select_instance(self.next_index.fetch_add(1, Ordering::Relaxed))
    }

    /// Returns a random instance, among the same as [`round_robin`](Self::round_robin).
    pub fn random(&self) -> Option<Arc<ServiceInstance>> {
        self.select_instance(fastrand::usize(..))
    }

    /// Excludes `instance` from selection in this process for `duration`, for example after a failed call. While
    /// every instance is marked down, all are selected, because the fault is then more likely in this process.
    #[doc(alias = "noteError")]
    pub fn mark_down(&self, instance: &ServiceInstance, duration: Duration) {
        self.marked_down.insert(&instance.id, duration);
    }

    /// Returns the names of the nodes that are skipped because they are malformed or unreadable.
    pub fn get_malformed_nodes(&self) -> Vec<String> {
        let is_malformed = |member: &&Member| ServiceInstance::parse(member.data()).is_err();
        self.members.all().iter().filter(is_malformed).map(|member| member.id().into()).collect()
    }

    /// Returns true if changes may have been missed, because the connection is down or the handle is closed.
    pub fn is_stale(&self) -> bool {
        self.members.is_stale()
    }

    /// Returns [`all`](Self::all) as a [`Watch`], to wait on, stream or combine.
    pub fn watch(&self) -> &Watch<Arc<[Arc<ServiceInstance>]>> {
        &self.available
    }

    /// Returns the instance at `index`, modulo their count, among the candidates for selection.
    fn select_instance(&self, index: usize) -> Option<Arc<ServiceInstance>> {
        let candidates = self.marked_down.select_candidates(self.all());
        candidates.get(index.checked_rem(candidates.len())?).cloned()
    }
}
