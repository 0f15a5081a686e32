//! Sessions: connecting, retrying, limits and closing.

mod closing;
mod connect;
mod flow_control;
mod limits;
mod own_thread;
mod restore;
mod retry;
mod security;
mod server_settings;
mod states;
mod watch_checks;
