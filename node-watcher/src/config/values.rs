//! Reads one value, or says in a sentence what is wrong with it.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::net::SocketAddr;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use toml::de::DeValue;
use ureq::http::Uri;

use crate::model::time::duration;
use crate::model::traffic::Terms;
use crate::model::workload::is_vital;
use crate::orchestrator::kubernetes::Selector;
use crate::orchestrator::nomad::Address;
use crate::text::Text;
use crate::traffic::Proxy;

pub fn nearest<'a>(given: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let given = given.to_lowercase();
    let scored = known.map(|word| (strsim::jaro_winkler(&given, word), word));
    scored
        .filter(|(score, _)| *score > 0.8)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, word)| word)
}

fn mismatch(wanted: &str, value: &DeValue<'_>) -> String {
    format!("expected {wanted}, found {}", value.type_str())
}

pub fn string<'a>(value: &'a DeValue<'_>) -> Result<&'a str, String> {
    match value.as_str() {
        Some(text) if text.contains('\0') => Err("contains a NUL character".to_owned()),
        Some(text) => Ok(text),
        None => Err(mismatch("a string in quotes", value)),
    }
}

pub fn name(value: &DeValue<'_>) -> Result<String, String> {
    match string(value)? {
        "" => Err("is empty".to_owned()),
        given if given.trim() != given => {
            Err(format!("{:?} has white space at an end", Text::from(given)))
        }
        given => Ok(given.to_owned()),
    }
}

/// A program and its arguments.
pub fn command(value: &DeValue<'_>) -> Result<Vec<String>, String> {
    let words = list(value, |item| string(item).map(str::to_owned))?;
    match words.first() {
        Some(program) if program.trim().is_empty() => Err("the program is empty".into()),
        _ => Ok(words),
    }
}

pub fn nomad_address(value: &DeValue<'_>) -> Result<Address, String> {
    Address::parse(string(value)?).map_err(|error| error.to_string())
}

pub fn proxy(value: &DeValue<'_>) -> Result<Proxy, String> {
    Proxy::parse(string(value)?)
}

pub fn terms_by_unit(value: &DeValue<'_>) -> Result<BTreeMap<Text, Terms>, String> {
    let wanted = "a table such as { web = { timeout = \"2m\" } }";
    let mut units = BTreeMap::new();
    for (given, table) in value.as_table().ok_or_else(|| mismatch(wanted, value))? {
        let (unit, table) = (unit_named(given.get_ref())?, table.get_ref());
        let mut terms = Terms::default();
        for (name, value) in table.as_table().ok_or_else(|| mismatch(wanted, table))? {
            let (name, value) = (name.get_ref(), value.get_ref());
            if value.is_table() {
                return Err(format!(
                    "put \"{}\" in quotes",
                    Text::new(format!("{}.{name}", given.get_ref()))
                ));
            }
            let set = string(value).and_then(|it| terms.set(name, it));
            set.map_err(|problem| format!("{unit}: {}: {problem}", Text::new(name.as_bytes())))?;
        }
        if units.insert(unit.clone(), terms).is_some() {
            return Err(format!("names {unit} twice"));
        }
    }
    Ok(units)
}

pub fn selector(value: &DeValue<'_>) -> Result<Selector, String> {
    Selector::parse(string(value)?)
}

pub fn flag(value: &DeValue<'_>) -> Result<bool, String> {
    value.as_bool().ok_or_else(|| mismatch("true or false, without quotes", value))
}

pub fn list<T>(
    value: &DeValue<'_>,
    item: impl Fn(&DeValue<'_>) -> Result<T, String>,
) -> Result<Vec<T>, String> {
    let items = value.as_array().ok_or_else(|| mismatch("a list such as [\"a\", \"b\"]", value))?;
    items.iter().map(|it| item(it.get_ref())).collect()
}

pub fn word<T: Copy + Display>(value: &DeValue<'_>, choices: &[T]) -> Result<T, String> {
    let given = string(value)?;
    let words: Vec<String> = choices.iter().map(T::to_string).collect();
    if let Some(index) = words.iter().position(|word| word == given) {
        return Ok(choices[index]);
    }
    let hint = nearest(given, words.iter().map(String::as_str));
    let hint = hint.map(|near| format!("; did you mean \"{near}\"?")).unwrap_or_default();
    Err(format!("{:?} is not one of {}{hint}", Text::from(given), words.join(", ")))
}

/// An absolute path, without doubled or trailing slashes.
pub fn path(value: &DeValue<'_>) -> Result<PathBuf, String> {
    let given = string(value)?;
    let (path, shown) = (Path::new(given), Text::from(given));
    if !path.is_absolute() {
        Err(format!("{shown:?} is not an absolute path"))
    } else if path.components().any(|part| part == Component::ParentDir) {
        Err(format!("{shown:?} has a \"..\" in it; write the path out"))
    } else if given.contains('*') {
        Err(format!("{shown:?} is a pattern; name the directory, which covers all below it"))
    } else if given.ends_with(char::is_whitespace) {
        Err(format!("{shown:?} ends in white space"))
    } else {
        Ok(path.components().collect())
    }
}

pub fn socket(value: &DeValue<'_>) -> Result<PathBuf, String> {
    let path = path(value)?;
    match path.as_os_str().len() {
        1 => Err("needs a file name".to_owned()),
        108.. => Err("is longer than the 107 bytes that a socket's path may have".to_owned()),
        _ => Ok(path),
    }
}

pub fn address(value: &DeValue<'_>) -> Result<Option<SocketAddr>, String> {
    match string(value)? {
        "off" => Ok(None),
        given => given.parse().map(Some).map_err(|_| {
            let given = Text::from(given);
            format!(
                "{given:?} is not an IP address and port such as \"127.0.0.1:9917\", or \"off\""
            )
        }),
    }
}

pub fn span(value: &DeValue<'_>) -> Result<Duration, String> {
    duration(
        value.as_str().ok_or_else(|| mismatch("a duration with its unit, like \"90s\"", value))?,
    )
}

pub fn unit(value: &DeValue<'_>) -> Result<Text, String> {
    unit_named(string(value)?)
}

/// As with systemctl, a name without a type is a service.
fn unit_named(given: &str) -> Result<Text, String> {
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
    Ok(name)
}

pub fn url(value: &DeValue<'_>) -> Result<Uri, String> {
    let usable = |url: &Uri| {
        matches!(url.scheme_str(), Some("http" | "https"))
            && url.host().is_some_and(|it| !it.is_empty())
    };
    let url = string(value)?.parse().ok().filter(usable);
    url.ok_or_else(|| "is not an http:// or https:// URL".to_owned())
}

/// Facts name a node's disks and processes, so they leave it only encrypted.
pub fn secure_url(value: &DeValue<'_>) -> Result<Uri, String> {
    let url = url(value)?;
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
    let local =
        host == "localhost" || host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback());
    if url.scheme_str() == Some("https") || local {
        Ok(url)
    } else {
        Err("must be https://, unless it is on this machine".to_owned())
    }
}

pub fn count(
    value: &DeValue<'_>,
    allowed: std::ops::RangeInclusive<usize>,
) -> Result<usize, String> {
    let number = value.as_integer().ok_or_else(|| mismatch("a whole number", value))?;
    let number = usize::from_str_radix(number.as_str(), number.radix())
        .ok()
        .filter(|it| allowed.contains(it));
    number.ok_or_else(|| format!("must be from {} to {}", allowed.start(), allowed.end()))
}
