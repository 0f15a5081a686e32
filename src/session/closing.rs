//! Closes sessions on the server, so that their ephemeral nodes are deleted immediately.

use std::time::Duration;

use futures::future::{OptionFuture, join_all};

use super::connect::{CloseOutcome, DialError, DialMode, Dialer};
use super::connection::SessionRecord;
use crate::client::{ConnectionDriver, Handshake};
use crate::time::{BootInstant, sleep, with_timeout};

/// Older sessions have expired, unless the servers were down the whole time.
const MAX_ABANDONED_SESSIONS: usize = 4;

/// Sessions that the client has abandoned, and that may still exist on the servers.
#[derive(Default)]
pub(super) struct AbandonedSessions(Vec<SessionRecord>);

impl AbandonedSessions {
    pub fn push(&mut self, session: SessionRecord) {
        if self.0.len() == MAX_ABANDONED_SESSIONS {
            self.0.remove(0);
        }
        self.0.push(session);
    }

    /// Makes one attempt to close each session, through the last used server. A session is closed only if
    /// `before_close`, called with its id, returns true.
    pub async fn close_all<F: Future<Output = bool>>(&mut self, dialer: &Dialer, before_close: impl Fn(i64) -> F) {
        let end = |session| dialer.close_session(build_resume_handshake(session), before_close(session.id()));
        let outcomes = join_all(self.0.iter().map(end)).await;
        let mut outcomes = outcomes.into_iter();
        self.0.retain(|_| outcomes.next() == Some(CloseOutcome::Failed));
    }
}

pub(super) fn build_resume_handshake(session: &SessionRecord) -> Handshake {
    Handshake { resumed_session: Some(session.credentials.clone()), timeout: session.timeout }
}

/// Closes the session `current`, through `driver` if there is one, and those in `abandoned` that may own nodes. Returns
/// true if the servers have confirmed every close.
pub(super) async fn close(
    dialer: &mut Dialer,
    current: Option<&SessionRecord>,
    driver: Option<ConnectionDriver>,
    abandoned: &AbandonedSessions,
    session_timeout: Duration,
) -> bool {
    let timeout = (session_timeout / 3).clamp(Duration::from_secs(1), Duration::from_secs(5));
    let close_all = async {
        let mut is_closed = match current {
            Some(session) => close_current(dialer, session, driver, timeout / 2).await,
            None => true,
        };
        for session in abandoned.0.iter().filter(|session| !session.ephemerals.is_empty()) {
            is_closed &= close_by_dialing(dialer, session).await;
        }
        is_closed
    };
    let deadline = BootInstant::now() + timeout;
    let is_closed = with_timeout(timeout, close_all).await.unwrap_or(false);
    with_timeout(deadline.remaining(), dialer.wait_for_cleanup()).await;
    is_closed
}

async fn close_current(
    dialer: &mut Dialer,
    session: &SessionRecord,
    driver: Option<ConnectionDriver>,
    dial_delay: Duration,
) -> bool {
    let mut direct_close = std::pin::pin!(OptionFuture::from(driver.map(ConnectionDriver::close_session)));
    tokio::select! {
        outcome = &mut direct_close => outcome == Some(true) || close_by_dialing(dialer, session).await,
        () = sleep(dial_delay) => tokio::select! {
            Some(true) = direct_close => true,
            true = close_by_dialing(dialer, session) => true,
            else => false,
        },
    }
}

async fn close_by_dialing(dialer: &mut Dialer, session: &SessionRecord) -> bool {
    // A session without ephemeral nodes blocks no other client if it stays open until it expires.
    let mode = if session.ephemerals.is_empty() { DialMode::OneRound } else { DialMode::UntilConnected };
    loop {
        match dialer.dial(build_resume_handshake(session), mode).await {
            Ok(established) => {
                let is_resumed = established.raw.session_id().0 == session.id();
                if established.raw.close_session().await || !is_resumed {
                    return is_resumed;
                }
            }
            Err(DialError::Expired) => return true,
            Err(DialError::Fatal(_) | DialError::Unreachable) => return false,
        }
    }
}
