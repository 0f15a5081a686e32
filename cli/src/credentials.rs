//! Passwords and certificates, from files and the environment.

use std::ffi::OsString;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use zk_recipes::client::TlsOptions;

use crate::args::ConnectionArgs;
use crate::text::strip_byte_order_mark;

/// Certificates and a key, in PEM.
pub struct TlsConfig {
    pub ca: String,
    /// The client certificate and its private key.
    pub identity: Option<(String, String)>,
}

/// Returns the name and the contents of `file`. An empty name, as from an empty variable, is treated as `None`.
fn read_optional_file(file: &Option<OsString>) -> Result<Option<(String, String)>> {
    let Some(file) = file.as_ref().filter(|file| !file.is_empty()) else { return Ok(None) };
    let text = fs::read_to_string(file).with_context(|| format!("cannot read {} as text", file.display()))?;
    Ok(Some((file.display().to_string(), strip_byte_order_mark(&text).into())))
}

/// Returns the user and the password from `file`, or else from the environment variable named `variable`.
pub fn read_credentials(file: &Option<OsString>, variable: &str) -> Result<Option<(String, String)>> {
    let (source, text) = match read_optional_file(file)? {
        Some(name_and_text) => name_and_text,
        None => {
            let Some(value) = env::var_os(variable).filter(|value| !value.is_empty()) else { return Ok(None) };
            let Ok(text) = value.into_string() else { bail!("{variable} is not valid UTF-8") };
            (variable.into(), text)
        }
    };
    let line = strip_byte_order_mark(&text).trim_matches(['\r', '\n']);
    match line.split_once(':') {
        Some((user, password)) if !line.contains('\n') => Ok(Some((user.trim().into(), password.into()))),
        _ => bail!("{source} must contain one line, user:password"),
    }
}

impl TlsConfig {
    /// Reads and validates the PEM files named in `args`. Returns `None` if TLS is disabled.
    pub fn from_args(args: &ConnectionArgs) -> Result<Option<Self>> {
        let ca = read_optional_file(&args.tls_ca)?;
        let certificate = read_optional_file(&args.tls_cert)?;
        let key = read_optional_file(&args.tls_key)?;
        let Some((ca_file, ca)) = ca else {
            ensure!(certificate.is_none() && key.is_none(), "TLS requires --tls-ca to verify the servers");
            return Ok(None);
        };
        ensure!(TlsOptions::new().with_pem_ca(&ca).is_ok(), "{ca_file} contains no certificate in PEM");
        let identity = match (certificate, key) {
            (None, None) => None,
            (None, Some(_)) => bail!("--tls-key requires --tls-cert"),
            (Some((certificate_file, certificate)), key) => {
                ensure!(certificate.contains("BEGIN CERTIFICATE"), "{certificate_file} contains no certificate in PEM");
                let (key_file, key) = key.unwrap_or((certificate_file, certificate.clone()));
                let is_valid = TlsOptions::new().with_pem_identity(&certificate, &key).is_ok();
                ensure!(is_valid, "{key_file} contains no private key in PEM, or the key is encrypted");
                Some((certificate, key))
            }
        };
        Ok(Some(Self { ca, identity }))
    }

    pub fn to_options(&self) -> Result<TlsOptions> {
        let mut options = TlsOptions::new().with_pem_ca(&self.ca)?;
        if let Some((certificate, key)) = &self.identity {
            options = options.with_pem_identity(certificate, key)?;
        }
        Ok(options)
    }
}
