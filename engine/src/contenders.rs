//! All local contenders. This is the only code that changes their phases.

use std::collections::{BTreeSet, VecDeque};
use std::mem;
use std::ops::Index;

use rustc_hash::FxHashMap;
use zk_recipes_policies::Mode;

use crate::identities::{ContenderId, Identities};
use crate::local::{LocalContender, OwnedNode, Phase};
use crate::names::{Name, NodeName, is_exhausted};
use crate::protocol::{AcquireOptions, CallerId, Failure, Notification, Rejection};

/// The effect of a phase change on the coordinator's other components.
#[derive(Clone, Debug)]
pub(crate) enum Effect {
    Notify(CallerId, Notification),
    /// The contender has a node that may not be watched yet.
    NodeAssigned(ContenderId),
    /// No caller holds the lock through this node, so local waiters need not wait for its deletion.
    NodeReleased(Name),
    /// The contender has stopped blocking others.
    Withdrawn(ContenderId),
    Downgraded(ContenderId, Name),
    /// A new node showed that the lock path's sequence counter is exhausted.
    SequenceExhausted,
}

#[derive(Clone, Debug)]
pub(crate) struct Contenders {
    identities: Identities,
    /// Boxed, because even the smallest table allocates several entries.
    all: FxHashMap<ContenderId, Box<LocalContender>>,
    by_caller: FxHashMap<CallerId, ContenderId>,
    by_phase: BTreeSet<(Phase, i64, ContenderId)>,
    /// Contenders whose last write has an unknown outcome. The next listing resolves it.
    unconfirmed: BTreeSet<ContenderId>,
    latest_reader: Option<ContenderId>,
    effects: VecDeque<Effect>,
}

/// Orders unsent contenders by their first call, and queued contenders by sequence number.
fn get_sort_key(local: &LocalContender) -> (Phase, i64, ContenderId) {
    let order = match local.phase {
        Phase::Unsent => local.first_caller.0.cast_signed(),
        Phase::Queued => local.sequence().into(),
        _ => 0,
    };
    (local.phase, order, local.id)
}

impl Index<ContenderId> for Contenders {
    type Output = LocalContender;

    fn index(&self, id: ContenderId) -> &LocalContender {
        &self.all[&id]
    }
}

/// Queries.
impl Contenders {
    pub fn new(random: u128) -> Self {
        Self {
            identities: Identities::new(random),
            all: FxHashMap::default(),
            by_caller: FxHashMap::default(),
            by_phase: BTreeSet::new(),
            unconfirmed: BTreeSet::new(),
            latest_reader: None,
            effects: VecDeque::new(),
        }
    }

    pub fn get(&self, id: ContenderId) -> Option<&LocalContender> {
        self.all.get(&id).map(Box::as_ref)
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }

    pub fn get_by_caller(&self, caller: CallerId) -> Option<&LocalContender> {
        self.by_caller.get(&caller).map(|id| &self[*id])
    }

    /// Iterates in a deterministic order, so that a simulation can be replayed.
    pub fn iter(&self) -> impl Iterator<Item = &LocalContender> {
        self.by_phase.iter().map(|(.., id)| &self[*id])
    }

    pub fn iter_phase(&self, phase: Phase) -> impl Iterator<Item = &LocalContender> {
        let keys = self.by_phase.range((phase, i64::MIN, ContenderId::default())..);
        keys.take_while(move |(other, ..)| *other == phase).map(|(.., id)| &self[*id])
    }

    pub fn get_ids_in_phase(&self, phase: Phase) -> Vec<ContenderId> {
        self.iter_phase(phase).map(|local| local.id).collect()
    }

    pub fn first_queued(&self) -> Option<&LocalContender> {
        self.iter_phase(Phase::Queued).next()
    }

    /// Returns the number of contenders with a write in flight.
    pub fn count_writes_in_flight(&self) -> usize {
        let writing = [Phase::Enqueuing, Phase::Downgrading, Phase::Leaving, Phase::Deleting];
        writing.into_iter().flat_map(|phase| self.iter_phase(phase)).count() - self.unconfirmed.len()
    }

    pub fn identities(&self) -> &Identities {
        &self.identities
    }

    fn is_unconfirmed(&self, id: ContenderId) -> bool {
        self.unconfirmed.contains(&id)
    }

    pub fn has_unconfirmed(&self) -> bool {
        !self.unconfirmed.is_empty()
    }

    /// Returns true if `name` is a local node through which no caller holds or waits.
    pub fn is_released(&self, name: &str) -> bool {
        let is_released = |local: &LocalContender| local.phase.is_departed() || local.phase == Phase::Lost;
        self.identities.owner(name).is_some_and(|id| self.get(id).is_none_or(is_released))
    }

    pub fn shrink_to_fit(&mut self) {
        self.effects.shrink_to_fit();
    }

    pub fn next_effect(&mut self) -> Option<Effect> {
        self.effects.pop_front()
    }
}

/// Transitions caused by callers and by the coordinator.
impl Contenders {
    /// Adds `caller`. A reader shares the latest contender if that is still unsent. Sharing a claim that has been sent
    /// could bypass a remote writer, so it requires `may_join_late`. A granted claim is never shared with new callers,
    /// so that its hold ends.
    pub fn enter(&mut self, caller: CallerId, options: AcquireOptions, may_join_late: bool) {
        if let Some(previous) = options.resumes {
            return self.resume(previous, caller, options);
        }
        let last_unsent = self.by_phase.range(..(Phase::Enqueuing, i64::MIN, ContenderId::default())).next_back();
        let latest = if may_join_late { self.latest_reader } else { last_unsent.map(|(.., id)| *id) };
        let can_share =
            |other: &&LocalContender| options.is_shareable() && other.phase.is_waiting() && other.options == options;
        let id = match latest.and_then(|id| self.get(id)).filter(can_share) {
            Some(other) => other.id,
            None => self.add_contender(options, caller),
        };
        self.add_callers(id, [caller]);
    }

    /// If `previous` alone holds its claim, `caller` takes that claim over as a waiter. The contender is then never
    /// absent from the queue, so no waiter that yields to it can be granted in between.
    fn resume(&mut self, previous: CallerId, caller: CallerId, options: AcquireOptions) {
        let holder = self.get_by_caller(previous).filter(|local| local.phase == Phase::Holding);
        let resumed_ticket = holder.map(|local| local.node().ticket);
        let id = match holder.filter(|local| local.callers.len() == 1) {
            Some(&LocalContender { id, .. }) => {
                self.update(id, |local| {
                    local.phase = Phase::Queued;
                    local.has_held = false;
                });
                id
            }
            None => {
                let id = self.add_contender(options, caller);
                self.update(id, |local| local.resumed_ticket = resumed_ticket);
                id
            }
        };
        self.add_callers(id, [caller]);
        self.leave(previous);
    }

    pub fn leave(&mut self, caller: CallerId) {
        // A caller that was notified of a failure is already removed.
        let Some(id) = self.by_caller.remove(&caller) else { return };
        self.update(id, |local| _ = local.callers.remove(&caller));
        if self[id].callers.is_empty() {
            self.update(id, |local| local.leaving_caller = Some(caller));
            self.depart(id);
        } else {
            self.effects.push_back(Effect::Notify(caller, Notification::Left(Ok(()))));
        }
    }

    /// Does nothing if the hold has already ended. The caller is notified of that separately.
    pub fn downgrade(&mut self, caller: CallerId) {
        let is_writer = |local: &&LocalContender| local.phase == Phase::Holding && local.options.mode == Mode::Write;
        if let Some(id) = self.get_by_caller(caller).filter(is_writer).map(|local| local.id) {
            self.update(id, |local| local.phase = Phase::DowngradeDue);
        }
    }

    pub fn begin_write(&mut self, id: ContenderId) {
        self.update(id, |local| {
            local.phase = match local.phase {
                Phase::Unsent | Phase::Queued | Phase::Parked => Phase::Enqueuing,
                Phase::DowngradeDue => Phase::Downgrading,
                Phase::DeleteDue => Phase::Deleting,
                other => unreachable!("no write is due in phase {other:?}"),
            };
        });
    }

    /// Records whether the decision that was just applied to `id` is an early claim. If it has parked an earlier one,
    /// also records `holder_ticket`.
    pub fn update_early_claim(&mut self, id: ContenderId, is_early_claim: bool, holder_ticket: Option<i32>) {
        self.update(id, |local| {
            let was_early_claim = mem::replace(&mut local.is_early_claim, is_early_claim);
            if was_early_claim && local.phase == Phase::Enqueuing && local.node().sequence.is_some() {
                local.early_parked_behind = holder_ticket;
            }
        });
    }

    /// Only [`Grants`](crate::grant::Grants) may call this.
    pub fn mark_holding(&mut self, id: ContenderId, token: u64) {
        assert_eq!(self[id].phase, Phase::Queued);
        self.update(id, |local| {
            local.phase = Phase::Holding;
            local.has_held = true;
        });
        self.notify(id, &Notification::Granted { node: self[id].node().name.clone(), token });
    }

    pub fn fail(&mut self, id: ContenderId, failure: Failure) {
        if !self[id].phase.is_departed() {
            self.notify(id, &Notification::Failed(failure));
            self.take_callers(id);
            self.depart(id);
        }
    }

    pub fn fail_waiters(&mut self, failure: &Failure) {
        let waiting: Vec<_> = self.iter().filter(|local| local.phase.is_waiting()).map(|local| local.id).collect();
        for id in waiting {
            self.fail(id, failure.clone());
        }
    }

    /// Removes the departed contenders that have no node left to delete.
    pub fn remove_departed(&mut self) {
        for id in self.get_ids_in_phase(Phase::DeleteDue) {
            if let LocalContender { node: None, read_node: None, leaving_caller, has_held, was_evicted, .. } = self[id]
            {
                let result = if has_held && was_evicted { Err(Failure::Lost) } else { Ok(()) };
                if let Some(caller) = leaving_caller {
                    self.effects.push_back(Effect::Notify(caller, Notification::Left(result)));
                }
                self.by_phase.remove(&get_sort_key(&self[id]));
                self.all.remove(&id);
            }
        }
    }
}

/// Transitions caused by responses and watch events.
impl Contenders {
    /// Handles the response to a create, a park or an unpark.
    pub fn on_enqueue_response(&mut self, id: ContenderId, result: Result<OwnedNode, Rejection>) {
        match result {
            Ok(node) => self.assign_nodes(id, Some(node), None),
            Err(error) => self.on_write_error(id, error),
        }
    }

    pub fn on_downgrade_response(&mut self, id: ContenderId, read_node: Result<Name, Rejection>) {
        match read_node {
            Ok(read_node) => self.assign_nodes(id, self[id].node.clone(), Some(read_node)),
            Err(error) => self.on_write_error(id, error),
        }
    }

    /// Handles the response to a delete. An error applies to the whole batch, so only a listing shows which nodes
    /// remain.
    pub fn on_delete_response(&mut self, id: ContenderId, error: Option<&Rejection>) {
        let Some(error) = error else { return self.assign_nodes(id, None, None) };
        if *error == Rejection::Aborted {
            return self.retry_write(id);
        }
        self.unconfirmed.insert(id);
        if *error == Rejection::NoNode {
            self.update(id, |local| local.was_evicted = true);
        } else if let Some(leaving_caller) = self.update(id, |local| local.leaving_caller.take()) {
            self.effects
                .push_back(Effect::Notify(leaving_caller, Notification::Left(Err(Failure::Server(error.clone())))));
        }
    }

    /// Fails the waiters, which cannot proceed without a listing. The outcome of unconfirmed deletes also stays
    /// unknown, so they are sent again.
    pub fn on_listing_error(&mut self, error: Rejection) {
        let failure = Failure::Server(error);
        self.fail_waiters(&failure);
        for id in self.unconfirmed.clone() {
            let leaving_caller = self.update(id, |local| local.leaving_caller.take());
            if let Some(caller) = leaving_caller {
                self.effects.push_back(Effect::Notify(caller, Notification::Left(Err(failure.clone()))));
            }
            if self[id].phase == Phase::Deleting && !self[id].was_evicted {
                self.retry_write(id);
            }
        }
    }

    /// Handles the deletion of contender `id`'s node `name`. During a write it is ignored: that write's response or the
    /// next watch detects it.
    pub fn on_node_deleted(&mut self, id: ContenderId, name: &Name) {
        if self.get(id).is_some_and(|local| !local.phase.is_writing() && local.name() == Some(name)) {
            self.update(id, |local| local.was_evicted = true);
            self.assign_nodes(id, None, self[id].read_node.clone());
        }
    }

    /// Stores `zxid` as the token of the claim `name` if the token was unknown, and returns true in that case.
    pub fn record_token(&mut self, id: ContenderId, name: &Name, zxid: u64) -> bool {
        let Some(node) = self.all.get_mut(&id).and_then(|local| local.node.as_mut()) else { return false };
        let is_token_missing = node.name == *name && node.token.is_none() && node.sequence.is_some();
        if is_token_missing {
            node.token = Some(zxid);
        }
        is_token_missing
    }

    /// Updates the recorded nodes from `children`. Responses are ordered, so a listing reflects every write that is not
    /// still in flight.
    pub fn reconcile(&mut self, children: &[String]) {
        let mut names_by_id = FxHashMap::<ContenderId, Vec<&str>>::default();
        for name in children {
            let Some(id) = self.identities.owner(name) else { continue };
            names_by_id.entry(id).or_default().push(name);
            if self.get(id).is_none() {
                self.adopt_late_node(id);
            }
        }
        let can_reconcile = |local: &&LocalContender| !local.phase.is_writing() || self.is_unconfirmed(local.id);
        for id in self.iter().filter(can_reconcile).map(|local| local.id).collect::<Vec<_>>() {
            self.reconcile_contender(id, names_by_id.remove(&id).unwrap_or_default());
        }
    }

    pub fn on_disconnected(&mut self) {
        self.unconfirmed = self.iter().filter(|local| local.phase.is_writing()).map(|local| local.id).collect();
    }

    /// Holders lose the lock, and waiters queue again.
    pub fn on_session_ended(&mut self) {
        self.identities.disown_all();
        let ids: Vec<_> = self.iter().map(|local| local.id).collect();
        for id in ids {
            self.assign_nodes(id, None, None);
        }
    }
}

impl Contenders {
    fn update<T>(&mut self, id: ContenderId, modify: impl FnOnce(&mut LocalContender) -> T) -> T {
        let local = self.all.get_mut(&id).expect("a contender exists until its last write has a response");
        let old_key = get_sort_key(local);
        let result = modify(local);
        if get_sort_key(local) != old_key {
            self.by_phase.remove(&old_key);
            self.by_phase.insert(get_sort_key(local));
        }
        result
    }

    fn insert(&mut self, local: LocalContender) {
        self.by_phase.insert(get_sort_key(&local));
        self.all.insert(local.id, Box::new(local));
    }

    fn add_contender(&mut self, options: AcquireOptions, first_caller: CallerId) -> ContenderId {
        let (id, identity) = self.identities.allocate();
        if options.is_shareable() {
            self.latest_reader = Some(id);
        }
        self.insert(LocalContender::new(id, identity, options, first_caller));
        id
    }

    /// Adds a contender for the node of an abandoned create that was applied late, so that the node is deleted.
    fn adopt_late_node(&mut self, id: ContenderId) {
        let options = AcquireOptions {
            mode: Mode::Write,
            priority: 0,
            resumes: None,
            data: [].into(),
            waits: false,
            replaces: None,
        };
        self.insert(LocalContender {
            phase: Phase::Leaving,
            ..LocalContender::new(id, String::new(), options, CallerId(0))
        });
        self.unconfirmed.insert(id);
    }

    fn add_callers(&mut self, id: ContenderId, callers: impl IntoIterator<Item = CallerId>) {
        for caller in callers {
            self.by_caller.insert(caller, id);
            self.update(id, |local| local.callers.insert(caller));
        }
    }

    fn take_callers(&mut self, id: ContenderId) -> BTreeSet<CallerId> {
        let callers = self.update(id, |local| mem::take(&mut local.callers));
        for caller in &callers {
            self.by_caller.remove(caller);
        }
        callers
    }

    fn notify(&mut self, id: ContenderId, notification: &Notification) {
        self.effects.extend(self.all[&id].callers.iter().map(|caller| Effect::Notify(*caller, notification.clone())));
    }

    fn depart(&mut self, id: ContenderId) {
        self.update(id, |local| local.phase = if local.phase.is_writing() { Phase::Leaving } else { Phase::DeleteDue });
        if let Some(name) = self[id].name().cloned() {
            self.effects.push_back(Effect::NodeReleased(name));
        }
        self.effects.push_back(Effect::Withdrawn(id));
    }

    /// Handles a failed write, which has changed nothing. `NoNode` means that the contender's node was deleted.
    fn on_write_error(&mut self, id: ContenderId, error: Rejection) {
        if error == Rejection::NoNode {
            return self.assign_nodes(id, None, None);
        }
        if error != Rejection::Aborted {
            self.fail(id, Failure::Server(error));
        }
        self.retry_write(id);
    }

    /// Returns `id` to the phase in which its create or its delete is due, since its last write has changed nothing.
    fn retry_write(&mut self, id: ContenderId) {
        if self[id].phase == Phase::Enqueuing && self[id].node.is_none() {
            self.update(id, |local| local.phase = Phase::Unsent);
        } else {
            self.assign_nodes(id, self[id].node.clone(), self[id].read_node.clone());
        }
    }

    fn reconcile_contender(&mut self, id: ContenderId, mut names: Vec<&str>) {
        let local = &self[id];
        let was_unconfirmed = self.is_unconfirmed(id);
        if !was_unconfirmed
            && local.names().count() == names.len()
            && local.names().all(|name| names.contains(&&**name))
        {
            return;
        }
        let known_node = local.node.clone().filter(|node| names.contains(&&*node.name));
        let is_read_node = |name: &&str| {
            let is_read_claim =
                NodeName::parse(name).is_some_and(|node| node.mode == Mode::Read && node.claim.is_some());
            local.has_held && is_read_claim && local.name().is_none_or(|own| **own != **name)
        };
        let mut read_node = None;
        if let Some(index) = names.iter().position(is_read_node) {
            read_node = Some(Name::from(names.swap_remove(index)));
        }
        let has_unconfirmed_park =
            local.phase == Phase::Enqueuing && known_node.as_ref().is_some_and(|node| node.sequence.is_some());
        self.update(id, |local| local.has_unconfirmed_park |= has_unconfirmed_park);
        // A node that is missing without an unconfirmed write was deleted externally.
        self.update(id, |local| local.was_evicted = known_node.is_none() && (local.was_evicted || !was_unconfirmed));
        let node = known_node.or_else(|| OwnedNode::parse((*names.first()?).into(), None));
        self.assign_nodes(id, node, read_node);
    }

    /// Records `node` and `read_node` as the contender's nodes on the server, and sets the resulting phase.
    fn assign_nodes(&mut self, id: ContenderId, node: Option<OwnedNode>, read_node: Option<Name>) {
        let previous_phase = self[id].phase;
        let old_name = self[id].name().cloned();
        let is_exhausted = node.as_ref().is_some_and(|node| is_exhausted(node.sequence.unwrap_or(node.ticket)));
        let is_same_node = node.as_ref().map(|node| &node.name) == old_name.as_ref();
        let must_queue_again = previous_phase.is_waiting() && (node.is_none() || is_exhausted);
        let next_phase = match (previous_phase, &node) {
            _ if previous_phase.is_departed() || must_queue_again => Phase::DeleteDue,
            (Phase::Lost, _) | (_, None) => Phase::Lost,
            _ if previous_phase.is_holding() && !is_same_node => Phase::Lost,
            (Phase::DowngradeDue | Phase::Downgrading, _) if read_node.is_none() => Phase::DowngradeDue,
            _ if previous_phase.is_holding() => Phase::Holding,
            (_, Some(OwnedNode { sequence: Some(_), .. })) => Phase::Queued,
            (_, Some(OwnedNode { sequence: None, .. })) => Phase::Parked,
        };
        self.unconfirmed.remove(&id);
        self.update(id, |local| {
            local.phase = next_phase;
            local.node = node;
            local.read_node = read_node;
            local.has_unconfirmed_park &= is_same_node;
        });

        let is_withdrawn = matches!(next_phase, Phase::DeleteDue | Phase::Lost);
        if let Some(old_name) = old_name
            && (is_withdrawn || !is_same_node)
        {
            self.effects.push_back(Effect::NodeReleased(old_name));
        }
        self.effects.push_back(if is_withdrawn { Effect::Withdrawn(id) } else { Effect::NodeAssigned(id) });
        if must_queue_again && is_exhausted {
            self.effects.push_back(Effect::SequenceExhausted);
        }
        if must_queue_again && self[id].options.replaces.is_some() {
            self.notify(id, &Notification::Failed(Failure::Lost));
            self.take_callers(id);
        } else if must_queue_again {
            // The successor has a new identity, so that a late node of the old identity is not attributed to it.
            let callers = self.take_callers(id);
            let successor = self.add_contender(self[id].options.clone(), self[id].first_caller);
            self.add_callers(successor, callers);
        } else if next_phase == Phase::Lost && previous_phase != Phase::Lost {
            self.notify(id, &Notification::Lost);
        } else if next_phase == Phase::Holding && previous_phase != Phase::Holding {
            self.update(id, |local| local.options.mode = Mode::Read);
            self.effects.push_back(Effect::Downgraded(id, self[id].node().name.clone()));
            self.notify(id, &Notification::Downgraded);
        }
    }
}
