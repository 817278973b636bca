//! Where the agent is and how to prove ourselves: the configuration, or else the variables that
//! Nomad's own command line reads.

use std::fmt;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::Uri;
use hyper::header::{AUTHORIZATION, HeaderMap, HeaderValue};

use super::tls::Tls;
use crate::config::NomadConfig;
use crate::text::Text;

#[derive(Clone, Debug, PartialEq)]
pub enum Address {
    Tcp { host: String, port: u16, secure: bool },
    Unix(PathBuf),
}

#[derive(Clone)]
pub struct Endpoint {
    pub address: Address,
    pub tls: Tls,
    pub credentials: HeaderMap,
    pub region: Option<String>,
    /// Where our Variables are. Allocations are followed in every namespace.
    pub namespace: String,
}

impl Address {
    pub fn parse(given: &str) -> Result<Self> {
        if let Some(path) = given.strip_prefix("unix://") {
            ensure!(path.starts_with('/'), "a unix:// address needs an absolute path");
            return Ok(Self::Unix(path.into()));
        }
        let url: Uri = given.parse().unwrap_or_default();
        let (Some(scheme @ ("http" | "https")), Some(host)) = (url.scheme_str(), url.host()) else {
            bail!("is not an address such as \"http://127.0.0.1:4646\"");
        };
        ensure!(url.path() == "/" && url.query().is_none(), "has more than a host and a port");
        ensure!(!given.contains('@'), "has a user in it; NOMAD_HTTP_AUTH is the place for that");
        let secure = scheme == "https";
        let port = url.port_u16().unwrap_or(if secure { 443 } else { 80 });
        Ok(Self::Tcp { host: host.trim_matches(['[', ']']).to_owned(), port, secure })
    }

    pub fn is_local(&self) -> bool {
        let Self::Tcp { host, .. } = self else { return true };
        host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    }

    pub fn authority(&self) -> String {
        match self {
            Self::Tcp { host, port, .. } if host.contains(':') => format!("[{host}]:{port}"),
            Self::Tcp { host, port, .. } => format!("{host}:{port}"),
            Self::Unix(_) => "localhost".to_owned(),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp { secure: true, .. } => write!(out, "https://{}", self.authority()),
            Self::Tcp { .. } => write!(out, "http://{}", self.authority()),
            Self::Unix(path) => write!(out, "unix://{}", Text::from(path.as_path())),
        }
    }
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
            (None, Some(given)) => Address::parse(&given).context("NOMAD_ADDR")?,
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
