//! Namespaces: the translation between a user's paths and the server's.

use std::sync::Arc;

use futures::TryFutureExt;
use futures::future::join_all;
use zk_recipes_policies::RetryPolicy;

use super::{Call, Session};
use crate::client::{Acl, CreateMode, CreateRequest, NoNode, NodeExists, RequestResult, Requests, Server};
use crate::error::{Error, Result};
use crate::path::ZkPath;

/// The size of a request's header and fixed-size fields.
const REQUEST_OVERHEAD: usize = 16;

/// A session, a namespace and a retry policy.
#[derive(Clone)]
pub(crate) struct Scope {
    pub session: Arc<Session>,
    /// The chroot and all namespaces together.
    pub root: ZkPath,
    /// `None` for the policy that the session was configured with.
    pub retry_policy: Option<Arc<dyn RetryPolicy>>,
}

/// A node, with its namespace-relative and its absolute path.
#[derive(Clone)]
pub(crate) struct ResolvedPath {
    pub scope: Scope,
    /// The path relative to the namespace.
    pub path: ZkPath,
    pub absolute: ZkPath,
}

impl Scope {
    pub fn new(session: Arc<Session>, root: ZkPath) -> Self {
        Self { session, root, retry_policy: None }
    }

    pub fn get_retry_policy(&self) -> &dyn RetryPolicy {
        self.retry_policy.as_deref().unwrap_or(&*self.session.config.retry_policy)
    }

    pub fn has_same_session_and_policy(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.session, &other.session)
            && std::ptr::addr_eq(self.get_retry_policy(), other.get_retry_policy())
    }

    pub fn target(&self, path: impl AsRef<str>) -> Result<ResolvedPath> {
        let target = self.resolve(ZkPath::new(path)?);
        target.check_size(REQUEST_OVERHEAD + target.absolute.as_str().len())?;
        Ok(target)
    }

    pub fn resolve(&self, path: ZkPath) -> ResolvedPath {
        ResolvedPath { scope: self.clone(), absolute: path.with_base(&self.root), path }
    }

    /// Returns the request that creates the ancestor `absolute`, with `mode` if it is inside the namespace. The
    /// namespace root is persistent, so that it keeps any data that is written to it.
    pub fn build_ancestor_request(&self, absolute: &str, mode: CreateMode) -> CreateRequest {
        let mode = if absolute.len() > self.root.prefix().len() { mode } else { CreateMode::Persistent };
        CreateRequest::new(absolute, Arc::default(), mode, &self.session.config.acls.get_node_acl(absolute))
    }

    /// Creates the node `absolute` and its missing ancestors, in one round trip.
    ///
    /// This call queues the requests. The future need only be kept, not awaited, while a dependent request is sent.
    pub fn create_with_ancestors(
        &self,
        requests: &Requests,
        absolute: &ZkPath,
        mode: CreateMode,
    ) -> impl Future<Output = RequestResult<()>> + use<> {
        self.create_and_list_containers(requests, absolute, mode).map_ok(drop)
    }

    /// Like [`create_with_ancestors`](Self::create_with_ancestors). Returns the path and the `czxid` of each container
    /// that it has created.
    pub fn create_and_list_containers(
        &self,
        requests: &Requests,
        absolute: &ZkPath,
        mode: CreateMode,
    ) -> impl Future<Output = RequestResult<Vec<(ZkPath, i64)>>> + use<> {
        let create = |ancestor| {
            let node = self.build_ancestor_request(ancestor, mode);
            let is_container = node.mode == CreateMode::Container;
            requests.create(node).map_ok(move |created| is_container.then_some(created))
        };
        let creates = join_all(absolute.ancestors_and_self().map(create));
        async {
            let outcomes = creates.await;
            // The server checks permissions first, so it may reject an ancestor that exists. A failure counts only if
            // no deeper node exists. `NoNode` alone means that a container was deleted meanwhile: the caller retries.
            for outcome in outcomes.iter().rev() {
                match outcome {
                    Ok(_) | Err(Server(NodeExists)) => break,
                    Err(Server(NoNode)) => {}
                    Err(error) => return Err(error.clone()),
                }
            }
            let containers = outcomes.into_iter().flatten().flatten();
            Ok(containers.filter_map(|(path, stat)| Some((ZkPath::new(path).ok()?, stat.czxid))).collect())
        }
    }
}

impl ResolvedPath {
    pub fn session(&self) -> &Session {
        &self.scope.session
    }

    pub fn call(&self) -> Call<'_> {
        Call::new(self)
    }

    pub fn background_call(&self) -> Call<'_> {
        Call::background(self)
    }

    /// Returns the ACL with which this node is created by default.
    pub fn get_acl(&self) -> Arc<[Acl]> {
        self.session().config.acls.get_node_acl(self.absolute.as_str())
    }

    /// Returns the ACL of the contenders under this lock path.
    pub fn get_contender_acl(&self) -> Arc<[Acl]> {
        self.session().config.acls.get_contender_acl(&self.absolute)
    }

    /// Returns a copy that does not keep the session open.
    pub fn detached(&self) -> Self {
        let scope = Scope { session: Arc::new(self.session().detached()), ..self.scope.clone() };
        Self { scope, path: self.path.clone(), absolute: self.absolute.clone() }
    }

    /// Returns the parent. The root is its own parent.
    pub fn parent(&self) -> Self {
        self.scope.resolve(self.path.parent().unwrap_or_else(ZkPath::root))
    }

    pub fn child(&self, name: &str) -> Self {
        self.scope.resolve(self.path.child(name))
    }

    /// Fails if `size` exceeds the packet limit. The server would close the connection, failing all later requests.
    pub fn check_size(&self, size: usize) -> Result<()> {
        let limit = self.session().config.packet_limit;
        if size > limit { Err(Error::TooLarge { path: self.path.clone(), size, limit }) } else { Ok(()) }
    }
}
