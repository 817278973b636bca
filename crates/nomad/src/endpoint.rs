//! Where the agent is and how to prove ourselves: the configuration, or else the variables that
//! Nomad's own command line reads.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use facts::text::Text;
use hyper::header::{AUTHORIZATION, HeaderMap, HeaderValue};

use crate::address::Address;
use crate::config::NomadConfig;
use crate::tls::Tls;

#[derive(Clone)]
pub struct Endpoint {
    pub address: Address,
    pub tls: Tls,
    pub credentials: HeaderMap,
    pub region: Option<String>,
    /// Where our Variables are. Allocations are followed in every namespace.
    pub namespace: String,
}

impl Endpoint {
    pub fn resolve(
        config: &NomadConfig,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Self> {
        let variable = |name: &str| variable(name).filter(|value| !value.is_empty());
        let text = |key: &Option<String>, name: &str| key.clone().or_else(|| variable(name));
        let file = |key: &Option<PathBuf>, name: &str| {
            key.clone().or_else(|| Some(variable(name)?.into()))
        };
        let tls = Tls {
            ca_file: file(&config.ca_file, "NOMAD_CACERT"),
            ca_dir: file(&None, "NOMAD_CAPATH"),
            cert_file: file(&config.cert_file, "NOMAD_CLIENT_CERT"),
            key_file: file(&config.key_file, "NOMAD_CLIENT_KEY"),
            server_name: text(&config.tls_server_name, "NOMAD_TLS_SERVER_NAME"),
            skip_verify: variable("NOMAD_SKIP_VERIFY")
                .is_some_and(|it| ["1", "t", "true"].contains(&it.to_lowercase().as_str())),
        };
        let secure = tls.ca_file.is_some() || tls.ca_dir.is_some() || tls.cert_file.is_some();
        let address = match (&config.address, variable("NOMAD_ADDR")) {
            (Some(address), _) => address.clone(),
            (None, Some(given)) => Address::from_str(&given).context("NOMAD_ADDR")?,
            (None, None) => Address::Tcp { host: "127.0.0.1".into(), port: 4646, secure },
        };
        let mut credentials = HeaderMap::new();
        let token = config.token_file.as_deref().map(token_in).transpose()?;
        if let Some(token) = token.or_else(|| variable("NOMAD_TOKEN")) {
            credentials.insert("x-nomad-token", secret(token.trim())?);
        }
        if let Some(login) = variable("NOMAD_HTTP_AUTH") {
            let login = if login.contains(':') { login } else { login + ":" };
            credentials.insert(
                AUTHORIZATION,
                secret(&format!("Basic {}", BASE64_STANDARD.encode(login)))?,
            );
        }
        Ok(Self {
            address,
            tls,
            credentials,
            region: text(&config.region, "NOMAD_REGION"),
            // "*" is a usual setting for people, and no place to write to.
            namespace: text(&config.namespace, "NOMAD_NAMESPACE")
                .filter(|it| it != "*")
                .unwrap_or("default".into()),
        })
    }
}

fn token_in(file: &Path) -> Result<String> {
    let name = Text::from(file);
    let text = std::fs::read_to_string(file).with_context(|| format!("reading {name}"))?;
    let token = text.trim_start_matches('\u{feff}').trim();
    ensure!(!token.is_empty(), "{name} is empty");
    ensure!(!token.contains(char::is_whitespace), "{name} has more in it than the token's secret");
    Ok(token.to_owned())
}

fn secret(value: &str) -> Result<HeaderValue> {
    let mut value =
        HeaderValue::from_str(value).ok().context("the token has a control character")?;
    value.set_sensitive(true);
    Ok(value)
}
