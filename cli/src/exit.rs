//! Exit codes and single-line error reports.

use std::process::ExitCode;
use std::{fmt, io};

use clap::error::ErrorKind;
use zk_recipes::Error;

use crate::output::print_diagnostic;

const EXIT_USAGE: u8 = 2;
const EXIT_LOST: u8 = 123;
const EXIT_TIMEOUT: u8 = 124;
/// Replaces 1 for `lock` and `elect`, where 1 could be the child's exit code.
const EXIT_ZKR_FAILED: u8 = 125;
pub const EXIT_CANNOT_RUN: u8 = 126;
pub const EXIT_NOT_FOUND: u8 = 127;

/// An error with a specific exit code.
#[derive(Debug)]
pub struct ExitError {
    pub exit_code: u8,
    pub message: String,
}

impl fmt::Display for ExitError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for ExitError {}

pub fn from_signal(signal_number: i32) -> ExitCode {
    ExitCode::from(128 + signal_number as u8)
}

pub fn report_usage_error(error: &clap::Error) -> ExitCode {
    if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        error.exit();
    }
    let text = error.render().to_string();
    let is_cause = |line: &&str| !line.starts_with("Usage:") && !line.starts_with("For more");
    let lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
    let cause = lines.take_while(is_cause).collect::<Vec<_>>().join(" ");
    print_diagnostic(format_args!("{} (see zkr --help)", cause.trim_start_matches("error: ")));
    ExitCode::from(EXIT_USAGE)
}

pub fn report_error(error: &anyhow::Error, spawns_child: bool) -> ExitCode {
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    print_diagnostic(format_args!("{error:#}"));
    if let Some(ExitError { exit_code, .. }) = error.downcast_ref() {
        return ExitCode::from(*exit_code);
    }
    ExitCode::from(match error.downcast_ref() {
        Some(Error::Lost { .. }) => EXIT_LOST,
        Some(Error::Timeout { .. }) => EXIT_TIMEOUT,
        _ if spawns_child => EXIT_ZKR_FAILED,
        _ => 1,
    })
}
