//! TLS and authentication settings for connections.

use zookeeper_client as zk;

use super::identity_size::{ASSUMED_IDENTITY_BYTES, get_entry_size};

/// Does not implement `Debug`, because it contains secrets.
#[derive(Clone)]
pub(crate) struct Access {
    pub(super) connector: zk::Connector,
    pub has_credentials: bool,
    pub tls: bool,
    uses_sasl: bool,
    /// Kerberos derives the server's principal from the host name that is dialed.
    pub may_use_kerberos: bool,
    /// The maximum size of the ACL entries for the identities of `with_auth`.
    auth_entry_bytes: usize,
}

impl Access {
    pub fn anonymous() -> Self {
        Self {
            connector: zk::Client::connector(),
            has_credentials: false,
            tls: false,
            uses_sasl: false,
            may_use_kerberos: false,
            auth_entry_bytes: 0,
        }
    }

    pub fn with_auth(mut self, scheme: &str, credentials: &[u8]) -> Self {
        self.connector = self.connector.with_auth(scheme, credentials);
        // A server does not count these as authenticated, and so would reject an `auth` ACL.
        if matches!(scheme, "ip" | "ensemble") {
            return self;
        }
        self.has_credentials = true;
        self.auth_entry_bytes += match String::from_utf8_lossy(credentials).split_once(':') {
            Some((user, _)) if scheme == "digest" => get_entry_size(scheme, user),
            _ => ASSUMED_IDENTITY_BYTES + credentials.len(),
        };
        self
    }

    /// Returns an upper estimate of the size to which the server expands an `auth` ACL entry. It allows for one
    /// identity besides those of `with_auth` if SASL, TLS or the raw client may have added one.
    pub fn estimate_auth_expansion(&self, has_exposed_raw_client: bool) -> usize {
        let may_have_other_identity = self.uses_sasl || self.tls || has_exposed_raw_client;
        self.auth_entry_bytes + if may_have_other_identity { ASSUMED_IDENTITY_BYTES } else { 0 }
    }

    #[cfg(any(feature = "sasl-digest-md5", feature = "sasl-gssapi"))]
    pub fn with_sasl(self, options: zk::SaslOptions) -> Self {
        let may_use_kerberos = cfg!(feature = "sasl-gssapi");
        Self {
            connector: self.connector.with_sasl(options),
            has_credentials: true,
            uses_sasl: true,
            may_use_kerberos,
            ..self
        }
    }

    #[cfg(feature = "tls")]
    pub fn with_tls(self, options: zk::TlsOptions) -> Self {
        Self { connector: self.connector.with_tls(options), tls: true, ..self }
    }
}
