//! Overlapping connection attempts to several servers, so that an unresponsive server delays nothing.
//!
//! This file performs the I/O. The [`Schedule`] decides what to start, and when.

use std::sync::Arc;
use std::{io, mem};

use futures::future::{BoxFuture, FutureExt};
use futures::stream::{FuturesUnordered, StreamExt};

use super::attempt::{Established, open};
use super::diagnosis::{self, diagnose_failures};
use super::dialer_state::DialerState;
use super::directory::{Endpoint, query_provider};
use super::schedule::{DialAction, DialMode, Schedule};
use crate::client::{ConnectError, Handshake, RawConnection};
use crate::error::{BoxError, Error};
use crate::time::{BootInstant, sleep, with_timeout};

pub(in crate::session) enum DialError {
    Expired,
    /// No retry can succeed.
    Fatal(Error),
    Unreachable,
}

enum Event {
    Provided(Result<String, BoxError>),
    Resolved(Endpoint, io::Result<Vec<Endpoint>>),
    Opened(Endpoint, Result<RawConnection, ConnectError>),
    Confirmed(Endpoint, Result<Established, ConnectError>),
    Diagnosed(String),
}

pub(super) struct Race<'a> {
    state: &'a mut DialerState,
    handshake: Handshake,
    schedule: Schedule,
    events: FuturesUnordered<BoxFuture<'static, Event>>,
    /// When to log the causes of the failures so far.
    diagnose_at: Option<BootInstant>,
}

impl<'a> Race<'a> {
    pub fn new(state: &'a mut DialerState, handshake: Handshake, mode: DialMode) -> Self {
        let now = BootInstant::now();
        state.failures.clear();
        Self {
            diagnose_at: Some(now + state.config.connection_timeout(handshake.timeout)),
            schedule: Schedule::new(mode, handshake.timeout, state.handshake_time, now),
            state,
            handshake,
            events: FuturesUnordered::new(),
        }
    }

    pub async fn run(mut self) -> Result<Established, DialError> {
        loop {
            tokio::select! {
                biased;
                Some(event) = self.events.next() => if let Some(winner) = self.handle_event(event, BootInstant::now())? {
                    return Ok(winner);
                },
                () = sleep(self.schedule.next_step().remaining()) => self.advance(BootInstant::now())?,
            }
        }
    }

    fn advance(&mut self, now: BootInstant) -> Result<(), DialError> {
        let is_resuming = self.handshake.resumed_session.is_some();
        match self.schedule.advance(&self.state.directory, now) {
            DialAction::StartAttempt(endpoint) => self.open_connection(endpoint),
            DialAction::StartRound { queries_provider } => {
                if queries_provider {
                    self.events.push(query_provider(self.state.config.clone()).map(Event::Provided).boxed());
                }
                // A new session waits for the provider, which may direct it to other servers.
                if is_resuming {
                    self.start_lookups(self.state.directory.get_provided_endpoints());
                }
            }
            DialAction::LookUpDiscovered if is_resuming || self.state.directory.may_trust_discovered() => {
                self.start_lookups(self.state.directory.get_discovered_endpoints(&self.state.config));
            }
            DialAction::EndRound => self.diagnose_if_due(now),
            DialAction::GiveUpIfIdle if self.events.is_empty() => return Err(DialError::Unreachable),
            DialAction::LookUpDiscovered | DialAction::GiveUpIfIdle | DialAction::Wait => {}
        }
        Ok(())
    }

    fn diagnose_if_due(&mut self, now: BootInstant) {
        if self.diagnose_at.take_if(|deadline| *deadline <= now && !self.state.failures.is_empty()).is_some() {
            let config = &self.state.config;
            let timeout = config.connection_timeout(self.handshake.timeout);
            let causes = diagnose_failures(self.state.failures.clone(), config.access.tls, timeout);
            self.events.push(causes.map(Event::Diagnosed).boxed());
        }
    }

    fn start_lookups(&mut self, mut endpoints: Vec<Endpoint>) {
        fastrand::shuffle(&mut endpoints);
        for endpoint in endpoints {
            if self.schedule.start_lookup(&endpoint) {
                let config = self.state.config.clone();
                self.events.push(Box::pin(async move {
                    let resolved = with_timeout(config.session_timeout, endpoint.clone().resolve(&config)).await;
                    Event::Resolved(endpoint, resolved.unwrap_or_else(|| Err(io::ErrorKind::TimedOut.into())))
                }));
            }
        }
    }

    fn open_connection(&mut self, endpoint: Endpoint) {
        let config = self.state.config.clone();
        let handshake = self.handshake.clone();
        self.events.push(Box::pin(async move {
            let opened = open(&config, &endpoint, &handshake).await;
            Event::Opened(endpoint, opened)
        }));
    }

    fn handle_event(&mut self, event: Event, now: BootInstant) -> Result<Option<Established>, DialError> {
        match event {
            Event::Provided(response) => self.on_provided(response, now)?,
            Event::Resolved(name, Ok(addresses)) => self.schedule.on_resolved(&name, addresses, now),
            Event::Resolved(name, Err(error)) => {
                self.schedule.on_resolved(&name, Vec::new(), now);
                self.state.record_failure(name, ConnectError::Other(error.to_string()));
            }
            Event::Opened(endpoint, Ok(opened)) => {
                self.state.handshake_time = now - opened.handshake_sent;
                self.schedule.on_opened(&endpoint, self.state.handshake_time, now);
                let config = Arc::clone(&self.state.config);
                self.events.push(Box::pin(async move {
                    Event::Confirmed(endpoint, super::attempt::confirm(&config, opened).await)
                }));
            }
            Event::Confirmed(endpoint, Ok(established)) => return self.on_confirmed(endpoint, established, now),
            Event::Opened(endpoint, Err(failure)) | Event::Confirmed(endpoint, Err(failure)) => {
                self.on_failed(endpoint, failure, now)?;
            }
            Event::Diagnosed(causes) => diagnosis::log_failures(&causes),
        }
        Ok(None)
    }

    fn on_provided(&mut self, response: Result<String, BoxError>, now: BootInstant) -> Result<(), DialError> {
        self.schedule.on_provided(now);
        match response {
            Ok(connect_string) => self.state.directory.set_connect_string(&connect_string).map_err(DialError::Fatal)?,
            Err(error) => {
                if self.state.provider_failure.is_none() {
                    tracing::warn!(%error, "the server provider failed");
                }
                self.state.provider_failure = Some(error);
            }
        }
        self.start_lookups(self.state.directory.get_provided_endpoints());
        Ok(())
    }

    fn on_confirmed(
        &mut self,
        endpoint: Endpoint,
        established: Established,
        now: BootInstant,
    ) -> Result<Option<Established>, DialError> {
        let is_resumed =
            self.handshake.resumed_session.as_ref().is_some_and(|session| session.id() == established.raw.session_id());
        if endpoint.is_discovered && !is_resumed && !self.state.directory.is_trusted_ensemble(&established.ensemble) {
            self.state.close_in_background(established.raw.close_session().map(drop));
            self.on_failed(endpoint, ConnectError::Other("it belongs to another ensemble".into()), now)?;
            return Ok(None);
        }
        let started = self.schedule.on_confirmed(&endpoint).unwrap_or(established.raw.handshake_sent);
        if is_resumed && self.schedule.has_attempt_after(started) {
            // The later attempt's handshake would take the session from this one.
            self.abandon_attempts(false);
            self.schedule.restart_attempt(endpoint.clone(), started, now);
            self.open_connection(endpoint);
            return Ok(None);
        }
        self.abandon_attempts(!is_resumed);
        // One slow handshake must not use up the lease in the next outage. On a slow link it takes three round trips.
        let max_handshake_time = (established.raw.session_timeout() / 16).max(3 * (now - established.write_sent));
        self.state.handshake_time = self.state.handshake_time.min(max_handshake_time);
        self.state.provider_failure = None;
        // On a standalone server, the committed write proves that older writes are settled. In an ensemble, this
        // address may have reached another member.
        self.state.has_abandoned_handshake &= !established.ensemble.is_standalone();
        self.state.directory.set_ensemble(established.ensemble.clone());
        self.state.directory.record_connected(endpoint);
        Ok(Some(established))
    }

    fn on_failed(&mut self, endpoint: Endpoint, failure: ConnectError, now: BootInstant) -> Result<(), DialError> {
        self.schedule.on_failed(&endpoint, now);
        self.state.has_abandoned_handshake |=
            matches!(failure, ConnectError::Timeout(_)) && self.state.directory.was_used_last(&endpoint);
        match failure {
            ConnectError::Expired if !endpoint.is_discovered && self.handshake.resumed_session.is_some() => {
                return Err(DialError::Expired);
            }
            ConnectError::Fatal(error) if !endpoint.is_discovered => return Err(DialError::Fatal(error)),
            failure => self.state.record_failure(endpoint, failure),
        }
        Ok(())
    }

    fn abandon_attempts(&mut self, creates_sessions: bool) {
        let events = mem::take(&mut self.events);
        let endpoints = self.schedule.abandon_all();
        self.state.has_abandoned_handshake |=
            endpoints.iter().any(|endpoint| self.state.directory.was_used_last(endpoint));
        if creates_sessions && !endpoints.is_empty() {
            self.state.close_in_background(close_surplus_sessions(events));
        }
    }
}

impl Drop for Race<'_> {
    fn drop(&mut self) {
        self.abandon_attempts(self.handshake.resumed_session.is_none());
    }
}

/// Closes the sessions that the losing attempts create, which the servers would otherwise keep until they expire.
async fn close_surplus_sessions(events: FuturesUnordered<BoxFuture<'static, Event>>) {
    let close = async |event| match event {
        Event::Opened(_, Ok(opened)) => _ = opened.close_session().await,
        Event::Confirmed(_, Ok(established)) => _ = established.raw.close_session().await,
        _ => {}
    };
    events.for_each_concurrent(None, close).await;
}
