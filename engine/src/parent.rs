//! What a coordinator knows of its lock path, and whether it may delete that.

use std::mem;

use crate::identities::ContenderId;
use crate::protocol::Rejection;

/// How a coordinator creates and deletes its lock path.
#[derive(Clone, Copy, Debug, Default)]
pub struct ParentOptions {
    /// True if one transaction may create the lock path and the first claim.
    pub can_create_atomically: bool,
    /// True if the first create should assume that the lock path is missing. A wrong prediction costs one request.
    pub is_likely_missing: bool,
    /// True if a lock path that was created with a claim may be deleted with that claim.
    pub is_removable: bool,
}

/// The request that creates the next claim.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum CreateMethod {
    #[default]
    Plain,
    /// One transaction with the lock path.
    Atomic { create_ancestors: bool },
    /// A plain create behind those of the lock path and its ancestors. Reports why the path cannot be created.
    AfterParent,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Parent {
    options: ParentOptions,
    next_method: CreateMethod,
    /// The contender that was created with the lock path. As long as it has a node, the lock path is still that one.
    creator: Option<ContenderId>,
    /// True if the lock path must be recreated before the next create, to reset its sequence counter.
    pub is_sequence_exhausted: bool,
}

impl Parent {
    pub fn new(options: ParentOptions) -> Self {
        let mut parent = Self { options, ..Self::default() };
        if options.is_likely_missing {
            parent.predict_missing();
        }
        parent
    }

    pub fn take_create_method(&mut self) -> CreateMethod {
        mem::take(&mut self.next_method)
    }

    /// Handles a create with `method` that failed with `error`.
    pub fn on_create_error(&mut self, method: CreateMethod, error: &Rejection) {
        self.next_method = match (method, error) {
            (CreateMethod::Atomic { .. }, Rejection::Aborted) => method,
            (CreateMethod::Atomic { create_ancestors: true }, _) => CreateMethod::AfterParent,
            // Keeps the fallback that an earlier response of the same round has selected.
            _ if self.next_method == CreateMethod::AfterParent => return,
            (_, Rejection::NoNode) if self.options.can_create_atomically => {
                CreateMethod::Atomic { create_ancestors: true }
            }
            (_, Rejection::NoNode) => CreateMethod::AfterParent,
            _ => return,
        };
    }

    /// Records that `creator` was created with the lock path. Only the first such path may be deleted, so that a lock
    /// in constant use keeps its path.
    pub fn on_created(&mut self, creator: ContenderId) {
        self.creator = mem::take(&mut self.options.is_removable).then_some(creator);
    }

    /// Returns true if deleting the nodes of `id`, the only local contender, should also delete the lock path.
    pub fn is_deleted_with(&self, id: ContenderId) -> bool {
        self.creator == Some(id)
    }

    /// Stops deleting the lock path with its creator's node, which is known or likely to fail.
    pub fn retain(&mut self) {
        self.creator = None;
    }

    pub fn forbid_atomic_create(&mut self) {
        self.options.can_create_atomically = false;
        self.next_method = CreateMethod::Plain;
    }

    pub fn predict_missing(&mut self) {
        if self.options.can_create_atomically {
            self.next_method = CreateMethod::Atomic { create_ancestors: false };
        }
    }
}
