//! A progress counter on standard error, for long-running operations.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

const TERMINAL_UPDATE_INTERVAL: Duration = Duration::from_millis(100);
const LOG_UPDATE_INTERVAL: Duration = Duration::from_secs(1);

pub struct Progress {
    verb: &'static str,
    is_terminal: bool,
    last_update: Instant,
}

impl Progress {
    /// `verb` is a past participle, as in "12 deleted so far".
    pub fn new(verb: &'static str) -> Self {
        Self { verb, is_terminal: io::stderr().is_terminal(), last_update: Instant::now() }
    }

    pub fn report_count(&mut self, count: usize) {
        let interval = if self.is_terminal { TERMINAL_UPDATE_INTERVAL } else { LOG_UPDATE_INTERVAL };
        if self.last_update.elapsed() > interval {
            self.last_update = Instant::now();
            let terminator = if self.is_terminal { '\r' } else { '\n' };
            let _ = write!(io::stderr(), "{count} {} so far{terminator}", self.verb);
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.is_terminal {
            let _ = write!(io::stderr(), "\x1b[K");
        }
    }
}
