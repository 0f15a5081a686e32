//! Connect strings.

use std::fmt;
use std::num::NonZeroU16;

use crate::error::{Error, Result};
use crate::path::ZkPath;

#[derive(Debug, PartialEq)]
pub(super) struct Servers {
    /// Never empty.
    pub hosts: Vec<Host>,
    pub chroot: ZkPath,
}

/// A server, by name or address.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Host {
    /// One of `SCHEMES`, or empty.
    pub scheme: &'static str,
    pub name: String,
    pub port: u16,
}

const PLAIN: &str = "tcp://";
const TLS: &str = "tcp+tls://";
const SCHEMES: &[&str] = if cfg!(feature = "tls") { &[PLAIN, TLS] } else { &[PLAIN] };

impl Servers {
    pub fn parse(text: &str) -> Result<Self> {
        let invalid = |reason: String| Error::invalid(format!("invalid connect string {text:?}: {reason}"));
        let is_chroot_start = |index: &usize| !text[..*index].ends_with(":/") && !text[*index..].starts_with("//");
        let mut slash_indices = text.match_indices('/').map(|(index, _)| index);
        let chroot_start = slash_indices.find(is_chroot_start).unwrap_or(text.len());
        let (hosts, chroot) = text.split_at(chroot_start);
        if chroot.contains(',') {
            return Err(invalid("the chroot goes once, after the last server".into()));
        }
        let malformed =
            |host| invalid(format!("{host:?} is not host[:port], with an optional {}", SCHEMES.join(" or ")));
        let hosts = hosts.split(',').map(str::trim).filter(|host| !host.is_empty());
        let hosts = hosts.map(|host| Host::parse(host).ok_or_else(|| malformed(host))).collect::<Result<Vec<_>>>()?;
        if hosts.is_empty() {
            return Err(invalid("it names no server".into()));
        }
        Ok(Self { hosts, chroot: ZkPath::root().join(chroot.trim().trim_end_matches('/'))? })
    }
}

impl Host {
    pub fn parse(text: &str) -> Option<Self> {
        let scheme = SCHEMES.iter().copied().find(|scheme| text.starts_with(scheme)).unwrap_or_default();
        let address = &text[scheme.len()..];
        let (host, port) = address.rsplit_once(':').filter(|_| !address.ends_with(']')).unwrap_or((address, "2181"));
        let is_name = !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        let ipv6 = host.strip_circumfix('[', ']').filter(|host| host.contains(':'));
        let name = if is_name { host } else { ipv6? };
        Some(Self { scheme, name: name.into(), port: port.parse::<NonZeroU16>().ok()?.get() })
    }

    pub fn uses_tls(&self, by_default: bool) -> bool {
        self.scheme == TLS || (by_default && self.scheme != PLAIN)
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { scheme, name, port } = self;
        if name.contains(':') { write!(f, "{scheme}[{name}]:{port}") } else { write!(f, "{scheme}{name}:{port}") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_ignores_whitespace_and_extra_separators() {
        let clean = Servers::parse("a:1,[::1]:2,tcp://c/app/x").unwrap();
        assert_eq!(clean.hosts.iter().map(Host::to_string).collect::<Vec<_>>(), ["a:1", "[::1]:2", "tcp://c:2181"]);
        assert_eq!(clean.chroot, "/app/x");
        assert_eq!(Servers::parse(" a:1 , [::1]:2,\ttcp://c, /app/x/\r\n").unwrap(), clean);
        assert!(Servers::parse("a/").unwrap().chroot.is_root());
    }

    #[test]
    fn parse_errors_name_the_cause() {
        for (text, cause) in [
            (" ", "no server"),
            ("/app", "no server"),
            ("a:1,b:port", "\"b:port\""),
            ("a:1 b:2", "\"a:1 b:2\""),
            ("a:70000", "\"a:70000\""),
            ("http://a:1", "\"http://a:1\""),
            ("a/app,b/app", "chroot goes once"),
            ("a/app/../b", "\"..\""),
        ] {
            let message = Servers::parse(text).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }
}
