//! A model of Curator's `InterProcessReadWriteLock`, 5.5 and later, that shares no code with our engine.

use super::server::{Server, SessionId};
use crate::{Name, Request, Response};
use zk_recipes_policies::Mode;

pub(super) const SESSION_ID: SessionId = usize::MAX;

pub(super) fn create_claim(server: &mut Server, mode: Mode) -> Option<Name> {
    let marker = if mode == Mode::Read { "__READ__" } else { "__WRIT__" };
    let request =
        Request::Create { prefix: format!("{}{marker}", format_prefix(server)), data: [].into(), create_parent: true };
    match server.serve(SESSION_ID, &request) {
        Ok(Response::Created(name, _)) => Some(name),
        _ => None,
    }
}

pub(super) fn is_holder(server: &Server, name: &str, mode: Mode) -> bool {
    let mut ahead = server.nodes.keys().filter(|other| get_sort_key(other) < get_sort_key(name));
    server.nodes.contains_key(name) && !ahead.any(|other| mode == Mode::Write || other.contains("__WRIT__"))
}

/// Creates a read node with `writer`'s sequence number, and then deletes `writer`.
pub(super) fn downgrade(server: &mut Server, writer: &Name) -> Name {
    server.zxid += 1;
    let reader: Name = format!("{}__READ__{}", format_prefix(server), get_sort_key(writer)).into();
    server.create(SESSION_ID, reader.clone());
    server.delete(writer);
    reader
}

fn format_prefix(server: &Server) -> String {
    format!("_c_cccccccc-cccc-cccc-cccc-{:012x}-", server.zxid + 1)
}

fn get_sort_key(name: &str) -> &str {
    ["__READ__", "__WRIT__"].iter().fold(name, |key, marker| key.rsplit(marker).next().unwrap_or(key))
}
