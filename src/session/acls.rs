//! The ACLs of the nodes that a handle creates.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use crate::client::{Acl, AuthId, Permission};
use crate::path::ZkPath;

/// Returns the ACL for a server path, or `None` for the default.
pub(crate) type AclProvider = Arc<dyn Fn(&ZkPath) -> Option<Vec<Acl>> + Send + Sync>;

pub(crate) struct NodeAcls {
    provider: Option<AclProvider>,
    default_acl: Arc<[Acl]>,
    default_contender_acl: Arc<[Acl]>,
    pub receipt_acl: Arc<[Acl]>,
}

impl NodeAcls {
    pub fn new(configured_acl: Option<Arc<[Acl]>>, provider: Option<AclProvider>, has_credentials: bool) -> Self {
        let everyone = |permission| Acl::new(permission, AuthId::anyone());
        let creator = Acl::new(Permission::ALL, AuthId::authed());
        let (default_acl, default_contender_acl) = match configured_acl {
            Some(acl) => (acl.clone(), acl),
            None if has_credentials => ([creator.clone()].into(), [creator, everyone(Permission::READ)].into()),
            None => ([everyone(Permission::ALL)].into(), [everyone(Permission::ALL)].into()),
        };
        let receipt_acl = derive_receipt_acl(&default_acl, has_credentials);
        Self { provider, default_acl, default_contender_acl, receipt_acl }
    }

    /// Returns the ACL of a new node at the server path `absolute`.
    pub fn get_node_acl(&self, absolute: &str) -> Arc<[Acl]> {
        self.call_provider(absolute).unwrap_or_else(|| self.default_acl.clone())
    }

    /// Returns the ACL of the contenders under the server path `lock_path`.
    pub fn get_contender_acl(&self, lock_path: &ZkPath) -> Arc<[Acl]> {
        self.call_provider(lock_path.as_str()).unwrap_or_else(|| self.default_contender_acl.clone())
    }

    /// After a panic, returns an empty ACL. That fails one create, and not the background task that sends it.
    fn call_provider(&self, absolute: &str) -> Option<Arc<[Acl]>> {
        let provider = self.provider.as_ref()?;
        let path = ZkPath::new(absolute).ok()?;
        match catch_unwind(AssertUnwindSafe(|| provider(&path))) {
            Ok(acl) => acl.map(Arc::from),
            Err(_) => Some(Arc::default()),
        }
    }
}

/// The handle creates, reads, writes and deletes receipts, which `default_acl` need not permit.
fn derive_receipt_acl(default_acl: &[Acl], has_credentials: bool) -> Arc<[Acl]> {
    let required = Permission::CREATE | Permission::READ | Permission::WRITE | Permission::DELETE;
    let mut entries: Vec<_> = default_acl.iter().filter(|entry| entry.permission().has(required)).cloned().collect();
    let requires_credentials = |entry: &Acl| matches!(entry.scheme(), "digest" | "sasl");
    if has_credentials {
        entries.push(Acl::new(Permission::ALL, AuthId::authed()));
    } else if entries.iter().all(requires_credentials) {
        entries.push(Acl::new(required, AuthId::anyone()));
    }
    entries.into()
}
