//! Conversions from client errors to the engine's `Rejection`, and from the engine's `Failure` to [`Error`].

use zk_recipes_engine::{Failure, Rejection};

use crate::client::{
    InvalidAcl, NoAuth, NoChildrenForEphemerals, NoNode, NotEmpty, QuotaExceeded, RequestError, Server, Unimplemented,
};
use crate::error::Error;
use crate::path::ZkPath;

const REJECTIONS: [(Rejection, RequestError); 8] = [
    (Rejection::NoNode, Server(NoNode)),
    (Rejection::NoAuth, Server(NoAuth)),
    (Rejection::QuotaExceeded, Server(QuotaExceeded)),
    (Rejection::Unsupported, Server(Unimplemented)),
    (Rejection::TooManyNodes, RequestError::TooManyEphemerals),
    (Rejection::EphemeralParent, Server(NoChildrenForEphemerals)),
    (Rejection::NotEmpty, Server(NotEmpty)),
    (Rejection::InvalidAcl, Server(InvalidAcl)),
];

pub(super) fn to_rejection(error: &RequestError) -> Rejection {
    match REJECTIONS.into_iter().find(|(_, known)| known == error) {
        Some((rejection, _)) => rejection,
        None => Rejection::Other(error.to_string()),
    }
}

pub(super) fn convert_failure(path: &ZkPath, failure: Failure) -> Error {
    match failure {
        Failure::Busy => Error::Timeout { path: path.clone() },
        Failure::Lost => Error::Lost { path: path.clone() },
        Failure::Incompatible(node, scheme) => Error::incompatible(path, node.to_string(), scheme),
        Failure::SequenceExhausted => Error::SequenceExhausted { path: path.clone() },
        Failure::PolicyPanicked => Error::invalid(format!("the fairness policy of {path} panicked")),
        Failure::PolicyCycle(cycle) => Error::PolicyCycle { path: path.clone(), cycle },
        Failure::DriverPanicked => Error::Panicked,
        Failure::Server(Rejection::Other(reason)) => RequestError::unexpected(reason).into_error(path),
        Failure::Server(rejection) => {
            let error = match REJECTIONS.into_iter().find(|(known, _)| *known == rejection) {
                Some((_, error)) => error,
                None => RequestError::unexpected("a response did not match its request"),
            };
            error.into_error(path)
        }
    }
}
