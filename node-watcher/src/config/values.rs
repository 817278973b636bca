//! The kinds of value that only the daemon's own sections have.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::str::FromStr;

use facts::text::Text;
use model::system_units::is_vital;
use model::traffic::TrafficPolicy;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use support::value::{self, mismatch, string};
use ureq::http::Uri;

use crate::webhook::redacted;

/// A unit that a drain may stop. As with systemctl, a name without a type is a service.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct UnitName(String);

/// A webhook's address. Its path is often its secret, and is never shown.
#[derive(Clone, Debug, PartialEq)]
pub struct Url(pub Uri);

support::serialize_as_text!(Url);

impl UnitName {
    pub fn text(&self) -> Text {
        Text::new(&self.0)
    }
}

impl FromStr for UnitName {
    type Err = String;

    fn from_str(given: &str) -> Result<Self, String> {
        const TYPES: [&str; 7] = ["service", "scope", "socket", "target", "timer", "path", "slice"];
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b":-_.\\@".contains(&byte);
        if given.is_empty() || given.len() > 247 || !given.bytes().all(allowed) {
            return Err(format!("{:?} is not the name of a systemd unit", Text::from(given)));
        }
        let name = match given.rsplit_once('.') {
            Some((_, "mount" | "automount" | "swap" | "device")) => {
                return Err(format!("{given} is no workload; volumes are chosen under [volumes]"));
            }
            Some((_, kind)) if TYPES.contains(&kind) => Text::from(given),
            _ => Text::new(format!("{given}.service")),
        };
        if is_vital(&name) {
            return Err(format!("a drain cannot stop {name}, which the hold itself depends on"));
        }
        Ok(Self(name.as_str().to_owned()))
    }
}

impl FromStr for Url {
    type Err = &'static str;

    fn from_str(given: &str) -> Result<Self, Self::Err> {
        let is_usable = |url: &Uri| {
            matches!(url.scheme_str(), Some("http" | "https"))
                && url.host().is_some_and(|it| !it.is_empty())
        };
        given.parse().ok().filter(is_usable).map(Self).ok_or("is not an http:// or https:// URL")
    }
}

impl fmt::Display for Url {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        redacted(&self.0).fmt(out)
    }
}

/// Facts name a node's disks and processes, so they leave it only encrypted.
pub fn secure_url<'de, D: Deserializer<'de>>(from: D) -> Result<Url, D::Error> {
    let Url(url) = value::parsed(from)?;
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
    let is_local = host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    match url.scheme_str() == Some("https") || is_local {
        true => Ok(Url(url)),
        false => Err(D::Error::custom("must be https://, unless it is on this machine")),
    }
}

pub fn socket<'de, D: Deserializer<'de>>(from: D) -> Result<PathBuf, D::Error> {
    let path = value::path(from)?;
    match path.as_os_str().len() {
        1 => Err(D::Error::custom("needs a file name")),
        108.. => {
            Err(D::Error::custom("is longer than the 107 bytes that a socket's path may have"))
        }
        _ => Ok(path),
    }
}

pub fn fact_count<'de, D: Deserializer<'de>>(from: D) -> Result<usize, D::Error> {
    value::count(from, 10, 1_000_000)
}

pub fn unit_policies<'de, D: Deserializer<'de>>(
    from: D,
) -> Result<BTreeMap<Text, TrafficPolicy>, D::Error> {
    let wanted = "a table such as { web = { timeout = \"2m\" } }";
    value::read(from, |value| {
        let mut units = BTreeMap::new();
        for (given, table) in value.as_table().ok_or_else(|| mismatch(wanted, value))? {
            let (unit, mut policy) = (given.parse::<UnitName>()?.text(), TrafficPolicy::default());
            for (name, value) in table.as_table().ok_or_else(|| mismatch(wanted, table))? {
                if value.is_table() {
                    return Err(format!(
                        "put \"{}\" in quotes",
                        Text::new(format!("{given}.{name}"))
                    ));
                }
                let set = string(value).and_then(|it| policy.set(name, it));
                set.map_err(|problem| format!("{unit}: {}: {problem}", Text::new(name)))?;
            }
            if units.insert(unit.clone(), policy).is_some() {
                return Err(format!("names {unit} twice"));
            }
        }
        Ok(units)
    })
}

pub fn show_unit_policies<S: Serializer>(
    units: &BTreeMap<Text, TrafficPolicy>,
    to: S,
) -> Result<S::Ok, S::Error> {
    let keys = |TrafficPolicy { timeout, quiet, done }: &TrafficPolicy| -> BTreeMap<&str, String> {
        let [timeout, quiet] =
            [timeout, quiet].map(|it| it.map(|it| humantime::format_duration(it).to_string()));
        let all = [
            ("timeout", timeout),
            ("quiet", quiet),
            ("done", done.as_ref().map(ToString::to_string)),
        ];
        all.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    };
    to.collect_map(units.iter().map(|(unit, policy)| (unit.as_str(), keys(policy))))
}

pub fn show_proxies<S: Serializer>(proxies: &[Proxy], to: S) -> Result<S::Ok, S::Error> {
    to.collect_seq(proxies.iter().map(Proxy::to_string))
}

/// The address of a HAProxy's runtime API. The traffic ledger stores it too.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Proxy {
    Unix(PathBuf),
    /// A host and a port.
    Tcp(String),
}
