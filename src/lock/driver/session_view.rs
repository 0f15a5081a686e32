//! `SessionView`: the connection and the lease, as the driver has last observed them.

use std::sync::Arc;

use futures::future::BoxFuture;

use crate::session::{Connection, Lease, Term};

#[derive(Default)]
pub(super) struct SessionView {
    pub connection: Option<Arc<Connection>>,
    pub lease: Option<Arc<Lease>>,
    /// The last term in which the lease was observed live.
    pub term: Term,
    pub is_lease_live: bool,
}

impl SessionView {
    /// Reads the lease's state. Returns true if its liveness or its term has changed.
    pub fn refresh_lease(&mut self) -> bool {
        let previous_term = self.is_lease_live.then_some(self.term);
        let live_term = self.lease.as_ref().and_then(|lease| lease.live_term());
        self.term = live_term.unwrap_or(self.term);
        self.is_lease_live = live_term.is_some();
        live_term != previous_term
    }

    /// Returns a future for the next change of the lease's liveness. Waits for expiry only while disconnected, so that
    /// a held lock needs no timer.
    pub fn watch_lease(&self) -> Option<BoxFuture<'static, ()>> {
        let lease = self.lease.clone()?;
        let term = self.term;
        match (self.is_lease_live, &self.connection) {
            (false, _) => Some(Box::pin(async move { lease.wait_until_live().await })),
            (true, None) => Some(Box::pin(async move { lease.wait_until_expired(term).await })),
            (true, Some(_)) => None,
        }
    }
}
