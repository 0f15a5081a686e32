//! Selects the requests that a driver may merge with those of other lock paths.

use crate::protocol::Request;

/// Returns how many of the first `requests` may join one transaction with the writes of other lock paths: at most a
/// delete and a create. If that transaction fails, the others than the failed one get [`Aborted`].
///
/// A transaction must not create two claims on one lock path, which would have equal fencing tokens. The first of
/// several creates is not batched either: if it were aborted, the others would overtake it.
///
/// [`Aborted`]: crate::Rejection::Aborted
pub fn count_batchable_writes(requests: &[Request]) -> usize {
    let delete_count = usize::from(matches!(requests, [Request::Delete(_) | Request::DeleteLast(_), ..]));
    let has_batchable_create = match &requests[delete_count..] {
        [first, rest @ ..] => is_single_create(first) && !rest.iter().any(is_create),
        [] => false,
    };
    delete_count + usize::from(has_batchable_create)
}

fn is_single_create(request: &Request) -> bool {
    matches!(
        request,
        Request::Create { create_parent: false, .. }
            | Request::CreateFirst { create_ancestors: false, .. }
            | Request::CreateBehind { .. }
    )
}

fn is_create(request: &Request) -> bool {
    matches!(
        request,
        Request::Create { .. } | Request::CreateFirst { .. } | Request::CreateBehind { .. } | Request::Replace { .. }
    )
}
