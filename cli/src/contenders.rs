//! The holders and waiters of a lock, an election or a semaphore.

use std::time::{Duration, SystemTime};

use serde_json::{Value, json};
use zk_recipes::{Error, Fairness, Framework, Participant, ZkPath};

use crate::output::add_data_fields;

#[derive(Clone, PartialEq)]
pub struct Contender {
    /// The parent of the contender's node. A semaphore has two: `leases` and `locks`.
    pub parent: ZkPath,
    pub participant: Participant,
}

pub async fn read_contenders(zk: &Framework, path: &ZkPath) -> Result<Vec<Contender>, Error> {
    let leases_path = path.join("leases")?;
    let (lock_contenders, leases) = tokio::join!(read_children(zk, path), read_children(zk, &leases_path));
    let mut leases = leases.unwrap_or_default();
    leases.retain(|lease| is_lease(&lease.participant.node));
    if leases.is_empty() {
        return lock_contenders;
    }
    // The number of permits is not stored, but a lease waits only while its session holds the semaphore's mutex.
    let mut waiters = read_children(zk, &path.join("locks")?).await?;
    for lease in &mut leases {
        lease.participant.holds = true;
    }
    for waiter in &mut waiters {
        waiter.participant.holds = false;
    }
    if let Some(mutex_holder) = waiters.first() {
        let Participant { session_id, data, .. } = &mutex_holder.participant;
        // The first lease never waits.
        let newest_first = leases[1..].iter_mut().rev();
        let session_leases = newest_first.filter(|lease| lease.participant.session_id == *session_id);
        let waiting_leases: Vec<_> = session_leases.take(parse_permit_count(data).unwrap_or(1)).collect();
        if !waiting_leases.is_empty() {
            for lease in waiting_leases {
                lease.participant.holds = false;
            }
            waiters.remove(0);
        }
    }
    Ok([leases, waiters].concat())
}

async fn read_children(zk: &Framework, parent: &ZkPath) -> Result<Vec<Contender>, Error> {
    let participants = zk.participants(parent).await?;
    Ok(participants.into_iter().map(|participant| Contender { parent: parent.clone(), participant }).collect())
}

/// Parses the suffix `permits <count>`, which a waiter for several permits appends to the `data` of its mutex node.
fn parse_permit_count(data: &[u8]) -> Option<usize> {
    let text = str::from_utf8(data).ok()?;
    let (_, count) = text.rsplit_once(" permits ")?;
    count.parse().ok()
}

pub fn is_lease(name: &str) -> bool {
    name.trim_end_matches(|character: char| character.is_ascii_digit()).ends_with("lease-")
}

impl Contender {
    pub fn state(&self) -> &'static str {
        match (self.participant.holds, self.participant.parked) {
            (true, _) => "holds",
            (_, true) => "parked",
            _ => "waits",
        }
    }

    pub fn is_persistent(&self) -> bool {
        self.participant.session_id == Some(0)
    }

    pub fn policy(&self) -> Option<String> {
        let name = self.participant.policy.as_ref()?;
        Some(name.parse::<Fairness>().map_or(name.clone(), |policy| policy.to_string()))
    }

    fn age(&self) -> Option<Duration> {
        // The server's clock may be ahead of the local clock.
        self.participant.since.map(|since| SystemTime::now().duration_since(since).unwrap_or_default())
    }

    pub fn format_age(&self) -> String {
        let Some(age) = self.age() else { return "?".into() };
        humantime::format_duration(Duration::from_secs(age.as_secs())).to_string()
    }

    pub fn format_session(&self) -> String {
        self.session().unwrap_or("?".into())
    }

    fn session(&self) -> Option<String> {
        self.participant.session_id.map(|id| format!("{id:#x}"))
    }

    pub fn to_json(&self) -> Value {
        let Participant { mode, priority, kind, node, data, .. } = &self.participant;
        let fields = json!({
            "state": self.state(),
            "mode": mode.to_string(),
            "policy": self.policy(),
            "priority": priority,
            "kind": kind,
            "age_ms": self.age().map(|age| age.as_millis() as u64),
            "node": node,
            "session": self.session(),
        });
        add_data_fields(fields, data)
    }
}
