//! End-to-end tests of the `zkr` binary, against a real ZooKeeper.

mod admin;
mod import_export;
mod jobs;
mod locking;
mod nodes;
mod security;
mod shards;
mod support;
mod terminal;
