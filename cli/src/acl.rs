//! `getacl` and `setacl`, in zkCli's notation: `scheme:id:permissions`, separated by commas.

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures::future::join_all;
use futures::{StreamExt, stream};
use serde_json::json;
use zk_recipes::{Acl, AuthId, Error, Permission, ZkPath};

use crate::args::{GetAclArgs, SetAclArgs};
use crate::connection::Connection;
use crate::output::{Output, escape_line};
use crate::progress::Progress;
use crate::walk::{MAX_IN_FLIGHT, collect_subtree, list_nodes, retain_user_children, walk_subtree};

/// The hash lengths in bytes of SHA-1, which is the server's default, and of the other configurable algorithms.
const HASH_LENGTHS: [usize; 5] = [20, 28, 32, 48, 64];
const PERMISSION_LETTERS: [(char, Permission); 5] = [
    ('c', Permission::CREATE),
    ('d', Permission::DELETE),
    ('r', Permission::READ),
    ('w', Permission::WRITE),
    ('a', Permission::ADMIN),
];

pub fn format_entries(acl: &[Acl]) -> Vec<String> {
    acl.iter()
        .map(|entry| format!("{}:{}:{}", entry.scheme(), entry.id(), format_permission(entry.permission())))
        .collect()
}

fn format_permission(permission: Permission) -> String {
    PERMISSION_LETTERS.iter().filter(|(_, flag)| permission.has(*flag)).map(|(letter, _)| letter).collect()
}

fn parse_permission(letters: &str) -> Result<Permission> {
    let mut permission = Permission::NONE;
    for letter in letters.chars() {
        let Some((_, flag)) = PERMISSION_LETTERS.iter().find(|(known, _)| *known == letter.to_ascii_lowercase()) else {
            bail!("invalid permission {letter:?}: expected c, d, r, w or a");
        };
        permission = permission | *flag;
    }
    Ok(permission)
}

/// Returns true if the server has masked the password hash in `entry`, as it does for clients without ADMIN.
pub fn is_masked(entry: &Acl) -> bool {
    entry.scheme() == "digest" && entry.id().ends_with(":x")
}

fn parse_entry(text: &str) -> Result<Acl> {
    let describe_error = || format!("invalid ACL entry {text:?}: expected scheme:id:permissions, as in world:anyone:r");
    let (scheme, rest) = text.trim().split_once(':').with_context(describe_error)?;
    let (id, letters) = rest.rsplit_once(':').with_context(describe_error)?;
    let entry = Acl::new(parse_permission(letters)?, AuthId::new(scheme, id));
    ensure!(!is_masked(&entry), "the password hash of {id} was masked by the server, so no client could match it");
    Ok(entry)
}

fn has_password_hash(entry: &Acl) -> bool {
    let Some((_, hash)) = entry.id().split_once(':') else { return false };
    let is_hexadecimal = hash.bytes().all(|byte| byte.is_ascii_hexdigit());
    !is_hexadecimal && BASE64_STANDARD.decode(hash).is_ok_and(|bytes| HASH_LENGTHS.contains(&bytes.len()))
}

/// The server accepts any text as the hash, and an entry with a plaintext password would match no client.
fn check_digest_hash(entry: &Acl) -> Result<()> {
    ensure!(
        entry.scheme() != "digest" || has_password_hash(entry),
        "a digest entry requires user:hash, not a password; use auth::{} for the authenticated user",
        format_permission(entry.permission())
    );
    Ok(())
}

/// Parses one entry of an export, whose id may contain commas.
pub fn parse_exported_entry(text: &str) -> Result<Acl> {
    parse_entry(text.trim_end().trim_end_matches(','))
}

/// Parses comma-separated entries. An `x509` id can contain commas, so its entry ends only after the permissions.
fn parse_acl(text: &str) -> Result<Vec<Acl>> {
    let text = text.trim_end_matches(|character: char| character == ',' || character.is_whitespace());
    let mut acl = Vec::new();
    let mut entry_start = 0;
    for (comma_index, _) in text.match_indices(',') {
        let entry = &text[entry_start..comma_index];
        if !entry.trim_start().starts_with("x509:") || entry.matches(':').count() >= 2 {
            acl.push(parse_entry(entry)?);
            entry_start = comma_index + 1;
        }
    }
    acl.push(parse_entry(&text[entry_start..])?);
    for entry in &acl {
        check_digest_hash(entry)?;
    }
    Ok(acl)
}

pub async fn get_acl(connection: &mut Connection, args: GetAclArgs, output: &mut Output) -> Result<()> {
    let GetAclArgs { recursive, path } = args;
    let zk = connection.open().await?;
    let read_node = async |path: &ZkPath| {
        let (acl, stat) = zk.get_acl(path).await?;
        let children = if recursive && stat.num_children > 0 { zk.children(path).await? } else { Vec::new() };
        Ok((format_entries(&acl), children))
    };
    let print_acl = |path: ZkPath, entries: Option<Vec<String>>| {
        let Some(entries) = entries else { return Ok(()) };
        let text = if recursive { format!("{path} {}", entries.join(",")) } else { entries.join(",") };
        output.write_record(&escape_line(text), || json!({"path": path.as_str(), "acl": entries}))
    };
    let read_nodes = async |paths: &[ZkPath]| Ok(join_all(paths.iter().map(&read_node)).await);
    let auth_error = walk_subtree(&path, read_nodes, print_acl).await?;
    auth_error.map_or(Ok(()), |error| Err(error.into()))
}

pub async fn set_acl(connection: &mut Connection, args: SetAclArgs) -> Result<()> {
    let SetAclArgs { recursive, if_version, path, acl } = args;
    let acl = parse_acl(&acl)?;
    let zk = connection.open().await?;
    if !recursive {
        zk.set_acl(path, acl).version(if_version.unwrap_or(-1)).await?;
        return Ok(());
    }
    let mut progress = Progress::new("changed");
    // List the whole subtree first, because the new ACL may deny READ.
    let read_nodes = async |paths: &[ZkPath]| {
        list_nodes(&zk, paths, |path, children| retain_user_children(&zk, path, children)).await
    };
    let (nodes, auth_error) = collect_subtree(&path, read_nodes).await?;
    if let Some(error) = auth_error {
        return Err(error).context("nothing was changed, because some nodes cannot be listed");
    }
    let update_node = |(path, _): &(ZkPath, _)| zk.set_acl(path, acl.clone()).into_future();
    let mut results = stream::iter(nodes.iter().rev()).map(update_node).buffered(MAX_IN_FLIGHT).enumerate();
    while let Some((index, result)) = results.next().await {
        match result {
            Ok(_) | Err(Error::NoNode { .. }) => progress.report_count(index + 1),
            Err(error) => {
                bail!("stopped after about {index} of {} nodes: {:#}", nodes.len(), anyhow::Error::from(error))
            }
        }
    }
    Ok(())
}

#[test]
fn parse_acl_accepts_commas_and_colons_in_ids() {
    let entries = ["x509:CN=ops,O=Example:cd", "ip:fd00::1:r", "auth::cdrwa"];
    assert_eq!(format_entries(&parse_acl(&entries.join(",")).unwrap()), entries);
}
