//! Operations on znodes.

pub mod builders;
mod exactly_once;
mod lost_responses;
mod read_many;
mod sequence_exhaustion;
