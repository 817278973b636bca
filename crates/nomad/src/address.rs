//! Where a Nomad agent listens.

use anyhow::{bail, ensure};
use facts::text::Text;
use hyper::Uri;
use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;

#[derive(Clone, Debug, PartialEq)]
pub enum Address {
    Tcp { host: String, port: u16, secure: bool },
    Unix(PathBuf),
}

impl Address {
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

support::serialize_as_text!(Address);

impl std::str::FromStr for Address {
    type Err = anyhow::Error;

    fn from_str(given: &str) -> Result<Self, Self::Err> {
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
