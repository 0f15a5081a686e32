//! Interoperability with Curator, kazoo and other clients.

mod curator_cases;
#[cfg(feature = "gzip")]
mod gzip;
pub mod locks;
mod peer_layouts;
mod policies;
