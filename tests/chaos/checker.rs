//! Checks the history for violations of the locks' invariants.

use std::collections::{BTreeMap, HashSet};

use crate::history::{Event, Hold};
use crate::worker::{Recipe, Scenario, build_scenarios};

/// Returns a summary, or the first violation.
pub fn check_history(events: &[Event], scenarios: &[Scenario]) -> Result<String, String> {
    let mut rejected_count = 0;
    for (index, scenario) in scenarios.iter().enumerate() {
        let holds = collect_holds(events, index);
        let add_path = |violation| format!("{}: {violation}", scenario.path);
        if let Some(permits) = scenario.recipe.get_permits() {
            check_permits(&holds, permits).map_err(add_path)?;
        } else {
            check_exclusion_and_tokens(&holds, scenario).map_err(add_path)?;
            rejected_count += check_fencing(events, index).map_err(add_path)?;
        }
    }
    let mut counter_values = HashSet::new();
    for event in events {
        if let Event::CounterSet { scenario, value } = event
            && !counter_values.insert((scenario, value))
        {
            return Err(format!("{}: two holders counted {value}", scenarios[*scenario].path));
        }
    }
    let lost_count = events.iter().filter(|event| matches!(event, Event::Lost)).count();
    Ok(format!(
        "{lost_count} guards lost, {rejected_count} stale writes rejected, {} guarded updates",
        counter_values.len()
    ))
}

/// Returns the longest reported hold per guard and mode, ordered by grant time. The two holds of a downgraded guard
/// have the same start.
fn collect_holds(events: &[Event], scenario: usize) -> Vec<Hold> {
    let mut latest = BTreeMap::new();
    for event in events {
        if let Event::Granted(hold) | Event::StillHeld(hold) = event
            && hold.scenario == scenario
        {
            latest.insert((hold.from, hold.token, hold.exclusive), *hold);
        }
    }
    latest.into_values().collect()
}

fn check_exclusion_and_tokens(holds: &[Hold], scenario: &Scenario) -> Result<(), String> {
    // Guards granted from one cached lock node share its token.
    let min_token_increase = u64::from(!matches!(scenario.recipe, Recipe::CachedLock(_)));
    // The hold that ends last and the hold with the greatest token: at index 0 among all holds so far, and at index 1
    // among the exclusive ones.
    let mut extremes: [Option<(Hold, Hold)>; 2] = [None; 2];
    for guard in holds.chunk_by(|a, b| (a.from, a.token) == (b.from, b.token)) {
        for hold in guard {
            match extremes[usize::from(!hold.exclusive)] {
                Some((other, _)) if other.until >= hold.from => return Err(format!("{hold:?} overlaps {other:?}")),
                Some((_, other)) if other.token + min_token_increase > hold.token => {
                    return Err(format!("{hold:?} follows {other:?}"));
                }
                _ => {}
            }
        }
        for hold in guard {
            for extreme in &mut extremes[..=usize::from(hold.exclusive)] {
                let (last_ending, max_token) = extreme.get_or_insert((*hold, *hold));
                *last_ending = std::cmp::max_by_key(*last_ending, *hold, |hold| hold.until);
                *max_token = std::cmp::max_by_key(*max_token, *hold, |hold| hold.token);
            }
        }
    }
    Ok(())
}

fn check_permits(holds: &[Hold], permits: usize) -> Result<(), String> {
    let mut holders = Vec::<Hold>::new();
    for hold in holds {
        holders.retain(|other| other.until >= hold.from);
        holders.push(*hold);
        if holders.len() > permits {
            return Err(format!("{holders:?} hold together"));
        }
    }
    Ok(())
}

/// Simulates a resource that rejects tokens below the greatest that it has seen. Returns the number of rejected writes.
fn check_fencing(events: &[Event], scenario: usize) -> Result<usize, String> {
    let mut accepted = None::<Hold>;
    let mut rejected_count = 0;
    for event in events {
        match (event, accepted) {
            (Event::FencedWrite(write), _) if write.scenario != scenario => {}
            (Event::FencedWrite(write), Some(last)) if write.token < last.token => rejected_count += 1,
            (Event::FencedWrite(write), Some(last)) if write.from < last.from => {
                return Err(format!("the stale {write:?} was accepted after {last:?}"));
            }
            (Event::FencedWrite(write), _) => accepted = Some(*write),
            _ => {}
        }
    }
    Ok(rejected_count)
}

#[test]
fn check_history_detects_each_kind_of_violation() {
    let hold = |token, exclusive, from, until| Hold { scenario: 0, token, exclusive, from, until };
    let permit = |token| Event::Granted(Hold { scenario: build_scenarios().len() - 1, ..hold(token, false, token, 9) });
    let counted = Event::CounterSet { scenario: 0, value: 1 };
    for (events, expected_message) in [
        (vec![Event::Granted(hold(1, true, 0, 5)), Event::Granted(hold(2, false, 4, 6))], "overlaps"),
        (vec![Event::StillHeld(hold(1, false, 0, 5)), Event::Granted(hold(2, true, 4, 6))], "overlaps"),
        (vec![Event::Granted(hold(2, true, 0, 1)), Event::Granted(hold(1, true, 2, 3))], "follows"),
        (vec![Event::FencedWrite(hold(1, true, 2, 2)), Event::FencedWrite(hold(2, true, 0, 0))], "was accepted"),
        (vec![permit(1), permit(2), permit(3)], "hold together"),
        (vec![counted, counted], "two holders counted"),
    ] {
        assert!(
            check_history(&events, &build_scenarios()).is_err_and(|violation| violation.contains(expected_message)),
            "{expected_message}"
        );
    }
    let readers = [Event::Granted(hold(2, false, 0, 5)), Event::Granted(hold(1, false, 1, 6)), permit(1), permit(2)];
    assert!(check_history(&readers, &build_scenarios()).is_ok());
}
