//! Lending the raw client to user code.

use std::sync::{Arc, Weak};

use zookeeper_client as zk;

use super::captured_task::Liveness;
use super::ephemerals::Ephemerals;
use crate::error::{Error, Result};
use crate::path::ZkPath;

/// Access to the client of one connection. It does not keep the connection open.
pub(crate) struct ClientLender {
    pub(super) client: Weak<zk::Client>,
    pub(super) ephemerals: Arc<Ephemerals>,
    pub(super) liveness: Arc<Liveness>,
}

impl ClientLender {
    /// Runs `work` with a client whose chroot is `chroot`. Returns `None` once the connection has ended.
    pub async fn lend<T>(&self, chroot: &ZkPath, work: impl AsyncFnOnce(&zk::Client) -> T) -> Option<Result<T>> {
        let client = zk::Client::clone(self.client.upgrade().as_deref()?);
        let Ok(client) = client.chroot(chroot.as_str()) else {
            return Some(Err(Error::invalid(format!("the client rejects the chroot {chroot}"))));
        };
        let _guard = self.ephemerals.lend();
        self.liveness.while_live(work(&client)).await.map(Ok)
    }
}
