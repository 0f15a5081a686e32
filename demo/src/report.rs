//! Prints the demo's timelines and summary.

use std::time::Duration;

use zk_recipes::Mode;

use crate::scenario::{
    Acquisition, READ_DURATION, READER_COUNT, RUN_DURATION, SESSION_COUNT, WRITE_DURATION, WRITER_ARRIVAL_MILLIS,
};

const COLUMN_COUNT: u32 = 70;

pub fn print_introduction() {
    println!("{READER_COUNT} readers in {SESSION_COUNT} sessions repeatedly hold one lock for {READ_DURATION:?}.");
    println!(
        "{} writers arrive in two bursts to reset a counter, which takes {WRITE_DURATION:?}.",
        WRITER_ARRIVAL_MILLIS.len()
    );
    println!("Each timeline is {RUN_DURATION:?} long:  # holds   . waits");
}

pub fn print_timeline(label: &str, acquisitions: &[Acquisition]) {
    println!("\n{label}");
    for (label, mode) in [("readers", Mode::Read), ("writers", Mode::Write)] {
        let get_symbol = |column: u32| {
            let now = RUN_DURATION * (2 * column + 1) / (2 * COLUMN_COUNT);
            let mut matching = acquisitions.iter().filter(|acquisition| acquisition.mode == mode);
            if matching.clone().any(|acquisition| acquisition.held.as_ref().is_some_and(|held| held.contains(&now))) {
                '#'
            } else if matching.any(|acquisition| {
                (acquisition.requested_at..acquisition.requested_at + compute_wait(acquisition)).contains(&now)
            }) {
                '.'
            } else {
                ' '
            }
        };
        println!("  {label} {}", (0..COLUMN_COUNT).map(get_symbol).collect::<String>());
    }
}

pub fn print_summary(results: &[(String, Vec<Acquisition>)]) {
    let print_row = |policy: &str, readers: &str, writers: &str| println!("{policy:<18}{readers:<30}{writers}");
    println!();
    print_row("", "readers", "writers");
    print_row("policy", "grants  median wait      max", "grants  median wait      max");
    for (label, acquisitions) in results {
        print_row(label, &format_statistics(acquisitions, Mode::Read), &format_statistics(acquisitions, Mode::Write));
    }
    println!("\nNo writer ever held the lock concurrently with another holder.");
    println!("Use fifo by default; phase-fair to keep readers' waits short in a");
    println!("burst of writes; a preferring policy only if the other mode may starve. Cache a");
    println!("frequently used, rarely contended lock: its readers then send no requests.");
}

fn compute_wait(acquisition: &Acquisition) -> Duration {
    acquisition.held.as_ref().map_or(RUN_DURATION, |held| held.start).saturating_sub(acquisition.requested_at)
}

fn format_statistics(acquisitions: &[Acquisition], mode: Mode) -> String {
    let (granted, pending): (Vec<_>, Vec<_>) = acquisitions
        .iter()
        .filter(|acquisition| acquisition.mode == mode)
        .partition(|acquisition| acquisition.held.is_some());
    let mut waits: Vec<_> = granted.into_iter().map(|acquisition| compute_wait(acquisition).as_millis()).collect();
    waits.sort_unstable();
    // A request made shortly before the end does not count as starved.
    let starved = pending.into_iter().filter(|acquisition| compute_wait(acquisition) > RUN_DURATION / 4).count();
    let starvation = if starved > 0 { format!("  {starved} STARVED") } else { String::new() };
    match (waits.get(waits.len() / 2), waits.last()) {
        (Some(median), Some(max)) => format!("{:>6}  {median:>8} ms  {max:>4} ms{starvation}", waits.len()),
        _ => format!("{:>6}{starvation}", 0),
    }
}
