//! The test's handle to a worker process.

use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use zk_recipes_testkit::{Proxy, Tethered, eventually};

use crate::history::{Event, History, now_nanos};

/// Set in a worker process, to its index, its session timeout in milliseconds, and its connect string.
pub const WORKER_ENV_VAR: &str = "CHAOS_WORKER";
pub const EVENT_MARKER: &str = "event ";
pub const HOLD_COMMAND: u8 = b'c';
pub const FLOOD_COMMAND: u8 = b'f';
pub const CRASH_COMMAND: u8 = b'k';
const QUIESCE_COMMAND: u8 = b'r';

pub struct Worker {
    pub proxy: Proxy,
    pub process: Tethered,
    pub session_timeout: Duration,
    index: usize,
    config: String,
    history: History,
    quiesced: Arc<Notify>,
}

impl Worker {
    pub fn start(index: usize, servers: Vec<SocketAddr>, session_timeout: Duration, history: &History) -> Self {
        let proxy = Proxy::new(servers).unwrap();
        let quiesced = Arc::default();
        let config = format!("{index} {} {}", session_timeout.as_millis(), proxy.connect_string());
        let process = spawn_worker(index, &config, history, &quiesced);
        Self { proxy, process, session_timeout, index, config, history: history.clone(), quiesced }
    }

    /// Kills the process, and spawns a new one with the same configuration.
    pub fn restart(&mut self) {
        self.assert_running();
        self.process.child().kill().unwrap();
        self.process = spawn_worker(self.index, &self.config, &self.history, &self.quiesced);
    }

    pub fn assert_running(&mut self) {
        assert_eq!(self.process.child().try_wait().unwrap(), None, "worker {} has exited", self.index);
    }

    /// Makes the worker hold its guards for up to a second, and waits for its next grant.
    pub async fn extend_holds(&mut self) {
        let requested_at = now_nanos();
        self.send_command(HOLD_COMMAND);
        eventually(async || self.history.has_grant_since(requested_at, |worker, _| worker == self.index)).await;
    }

    pub fn send_command(&mut self, code: u8) {
        self.process.child().stdin.as_ref().unwrap().write_all(&[code]).unwrap();
    }

    /// Waits until the worker has stopped acquiring, and its caches match the server.
    pub async fn quiesce(&mut self) {
        self.send_command(QUIESCE_COMMAND);
        self.quiesced.notified().await;
    }
}

fn spawn_worker(index: usize, config: &str, history: &History, quiesced: &Arc<Notify>) -> Tethered {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", "invariants_hold_under_faults", "--nocapture"]);
    command.env(WORKER_ENV_VAR, config).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut process = Tethered::spawn(&mut command).unwrap();
    let output = BufReader::new(process.child().stdout.take().unwrap());
    let history = history.clone();
    let quiesced = quiesced.clone();
    std::thread::spawn(move || {
        for line in output.lines().map_while(Result::ok) {
            match line.split_once(EVENT_MARKER).map(|(_, json)| serde_json::from_str(json).unwrap()) {
                Some(Event::Quiesced) => quiesced.notify_one(),
                Some(event) => history.record(index, event),
                None => {}
            }
        }
    });
    process
}
