//! Sends the requests that create, replace and delete the nodes of local contenders.

use zk_recipes_policies::Mode;

use crate::config::QueueConfig;
use crate::contenders::Contenders;
use crate::grant::is_decided_by_listing;
use crate::identities::ContenderId;
use crate::local::{LocalContender, Phase};
use crate::names::{Name, NodeMetadata};
use crate::parent::{CreateMethod, Parent};
use crate::parking::Parking;
use crate::protocol::Request;
use crate::requests::{ListingReason, PendingRequest, Requests};

/// Sends the deletes, downgrades and first creates that are due.
pub(crate) fn send_due_writes(
    contenders: &mut Contenders,
    requests: &mut Requests,
    parking: &mut Parking,
    parent: &mut Parent,
    config: &QueueConfig,
) {
    // A downgraded holder has two nodes.
    for batch in contenders.get_ids_in_phase(Phase::DeleteDue).chunks((config.deletes_per_request / 2).max(1)) {
        let names = batch.iter().flat_map(|id| contenders[*id].names()).cloned().collect();
        match *batch {
            [id] if contenders.len() == 1 && parent.is_deleted_with(id) => {
                send(Request::DeleteLast(names), PendingRequest::DeleteLast(id), contenders, requests);
                parent.predict_missing();
            }
            _ => send(Request::Delete(names), PendingRequest::Delete(batch.to_vec()), contenders, requests),
        }
    }
    for id in contenders.get_ids_in_phase(Phase::DowngradeDue) {
        send_downgrade(id, contenders, requests, config);
    }
    // Only one batch of creates is in flight, so that readers that call in the meantime share a claim.
    if requests.is_creating() || contenders.has_unconfirmed() {
        return;
    }
    if !parent.is_sequence_exhausted {
        for id in contenders.get_ids_in_phase(Phase::Unsent) {
            let yield_target = parking.predict_yield_target(&contenders[id].options, config);
            send_create(id, yield_target, contenders, requests, parent, config);
        }
        parking.set_prediction_failed(false);
    } else if requests.is_idle() {
        requests.send(Request::RecreateParent, PendingRequest::RecreateParent);
    }
}

pub(crate) fn send_park(id: ContenderId, contenders: &mut Contenders, requests: &mut Requests, config: &QueueConfig) {
    let local = &contenders[id];
    let parked: Name = build_metadata(local, config, Some(local.node().ticket))
        .format_parked_name(config.layout, local.options.mode)
        .into();
    let request =
        Request::Park { claim: local.node().name.clone(), parked: parked.clone(), data: local.options.data.clone() };
    send(request, PendingRequest::Park(id, parked), contenders, requests);
}

pub(crate) fn send_unpark(id: ContenderId, contenders: &mut Contenders, requests: &mut Requests, config: &QueueConfig) {
    let local = &contenders[id];
    let prefix =
        build_metadata(local, config, Some(local.node().ticket)).format_claim_prefix(config.layout, local.options.mode);
    let request = Request::Unpark { parked: local.node().name.clone(), prefix, data: local.options.data.clone() };
    send(request, PendingRequest::Unpark(id), contenders, requests);
    requests.request_listing(ListingReason::NewNode);
}

/// Creates the contender's first node: a parked node if `yield_target` is set, and otherwise a claim.
fn send_create(
    id: ContenderId,
    yield_target: Option<Name>,
    contenders: &mut Contenders,
    requests: &mut Requests,
    parent: &mut Parent,
    config: &QueueConfig,
) {
    let local = &contenders[id];
    let metadata = build_metadata(local, config, local.resumed_ticket);
    let mode = local.options.mode;
    let data = local.options.data.clone();
    let prefix = metadata.format_claim_prefix(config.layout, mode);
    let (request, pending) = match (local.options.replaces.clone(), yield_target) {
        // The listing is sent after the response, so that it follows the watch request that may have to return the
        // token.
        (Some(path), _) => {
            let pending = PendingRequest::Create(id, CreateMethod::Plain);
            return send(Request::Replace { path, prefix, data }, pending, contenders, requests);
        }
        (None, Some(yield_target)) => (
            Request::CreateBehind { yield_target, prefix: metadata.format_parked_name(config.layout, mode), data },
            PendingRequest::CreateParked(id),
        ),
        (None, None) => match parent.take_create_method() {
            // The response replaces a listing.
            method @ CreateMethod::Atomic { create_ancestors } => {
                let request = Request::CreateFirst { prefix, data, create_ancestors };
                return send(request, PendingRequest::Create(id, method), contenders, requests);
            }
            method => (
                Request::Create { prefix, data, create_parent: method == CreateMethod::AfterParent },
                PendingRequest::Create(id, method),
            ),
        },
    };
    // Behind other local waiters, a claim needs no listing until it is the first.
    if contenders.first_queued().is_none() || is_decided_by_listing(local, config) {
        requests.request_listing(ListingReason::NewNode);
    }
    send(request, pending, contenders, requests);
}

/// Adds a read node and keeps the write node. Later writers watch the write node, and would miss a replacement.
fn send_downgrade(id: ContenderId, contenders: &mut Contenders, requests: &mut Requests, config: &QueueConfig) {
    let local = &contenders[id];
    let node = local.node();
    let sequence = local.sequence();
    let ticket = (node.ticket != sequence).then_some(node.ticket);
    let prefix = build_metadata(local, config, ticket).format_claim_prefix(config.layout, Mode::Read);
    let read_node: Name = format!("{prefix}{sequence:010}").into();
    let request =
        Request::Downgrade { claim: node.name.clone(), read_node: read_node.clone(), data: local.options.data.clone() };
    send(request, PendingRequest::Downgrade(id, read_node), contenders, requests);
}

fn send(request: Request, pending: PendingRequest, contenders: &mut Contenders, requests: &mut Requests) {
    for id in pending.written_ids() {
        contenders.begin_write(*id);
    }
    requests.send(request, pending);
}

fn build_metadata<'a>(local: &'a LocalContender, config: &'a QueueConfig, ticket: Option<i32>) -> NodeMetadata<'a> {
    NodeMetadata {
        identity: &local.identity,
        policy: config.policy_name(),
        yields: config.ever_yields() && local.options.waits,
        priority: local.options.priority,
        ticket,
    }
}
