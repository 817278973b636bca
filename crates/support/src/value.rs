//! Readers for the `deserialize_with` of a configuration key. Each says in a sentence what is
//! wrong with a value.

use std::fmt::{self, Display};
use std::net::SocketAddr;
use std::path::{Component, Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use facts::Word;
use facts::text::Text;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serializer};
use toml::Value;

/// Has `config show` print a type as it displays.
#[macro_export]
macro_rules! serialize_as_text {
    ($($name:ty),+) => {$(
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                to.collect_str(self)
            }
        }
    )+};
}

/// Where HTTP is served, or None for "off".
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Listen(pub Option<SocketAddr>);

serialize_as_text!(Listen);

/// The known word that `given` may be a misspelling of.
pub fn nearest<'a>(given: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let given = given.to_lowercase();
    let scored = known.map(|word| (strsim::jaro_winkler(&given, word), word));
    scored
        .filter(|(score, _)| *score > 0.8)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, word)| word)
}

pub fn mismatch(wanted: &str, value: &Value) -> String {
    format!("expected {wanted}, found {}", value.type_str())
}

pub fn string(value: &Value) -> Result<&str, String> {
    match value.as_str() {
        Some(text) if text.contains('\0') => Err("contains a NUL character".to_owned()),
        Some(text) => Ok(text),
        None => Err(mismatch("a string in quotes", value)),
    }
}

/// The readers below are this with a `parse` of their own.
pub fn read<'de, D: Deserializer<'de>, T>(
    from: D,
    parse: impl FnOnce(&Value) -> Result<T, String>,
) -> Result<T, D::Error> {
    parse(&Value::deserialize(from)?).map_err(D::Error::custom)
}

/// A list of strings.
pub fn read_list<'de, D: Deserializer<'de>, T>(
    from: D,
    parse: impl Fn(&str) -> Result<T, String>,
) -> Result<Vec<T>, D::Error> {
    read(from, |value| {
        let items =
            value.as_array().ok_or_else(|| mismatch("a list such as [\"a\", \"b\"]", value))?;
        items.iter().map(|item| parse(string(item)?)).collect()
    })
}

pub fn parsed<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(from: D) -> Result<T, D::Error> {
    read(from, |value| parse(string(value)?))
}

pub fn list<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(
    from: D,
) -> Result<Vec<T>, D::Error> {
    read_list(from, parse)
}

pub fn word<'de, D: Deserializer<'de>, T: Word>(from: D) -> Result<T, D::Error> {
    read(from, |value| choose(string(value)?))
}

pub fn words<'de, D: Deserializer<'de>, T: Word>(from: D) -> Result<Vec<T>, D::Error> {
    read_list(from, choose)
}

pub fn name<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    read(from, |value| trimmed(string(value)?))
}

pub fn names<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    read_list(from, trimmed)
}

pub fn path<'de, D: Deserializer<'de>>(from: D) -> Result<PathBuf, D::Error> {
    read(from, |value| absolute(string(value)?))
}

pub fn paths<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<PathBuf>, D::Error> {
    read_list(from, absolute)
}

pub fn flag<'de, D: Deserializer<'de>>(from: D) -> Result<bool, D::Error> {
    read(from, |value| {
        value.as_bool().ok_or_else(|| mismatch("true or false, without quotes", value))
    })
}

/// A program and its arguments.
pub fn command<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    let words: Vec<String> = list(from)?;
    match words.first() {
        Some(program) if program.trim().is_empty() => Err(D::Error::custom("the program is empty")),
        _ => Ok(words),
    }
}

pub fn count<'de, D: Deserializer<'de>>(
    from: D,
    least: usize,
    most: usize,
) -> Result<usize, D::Error> {
    read(from, |value| {
        let number = value.as_integer().ok_or_else(|| mismatch("a whole number", value))?;
        let number = usize::try_from(number).ok().filter(|it| (least..=most).contains(it));
        number.ok_or_else(|| format!("must be from {least} to {most}"))
    })
}

pub fn duration<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    let wanted = "a duration with its unit, like \"90s\"";
    read(from, |value| {
        model::time::duration(value.as_str().ok_or_else(|| mismatch(wanted, value))?)
    })
}

/// For `#[serde(with = "value::as_text")]` on a duration, which `config show` prints as "1m 30s".
pub mod as_text {
    use super::{Duration, Serializer};

    pub fn serialize<S: Serializer>(duration: &Duration, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(&humantime::format_duration(*duration))
    }
}

fn parse<T: FromStr<Err: Display>>(given: &str) -> Result<T, String> {
    given.parse().map_err(|error: T::Err| error.to_string())
}

fn choose<T: Word>(given: &str) -> Result<T, String> {
    let words: Vec<String> = T::CHOICES.iter().map(T::to_string).collect();
    if let Some(index) = words.iter().position(|word| word == given) {
        return Ok(T::CHOICES[index]);
    }
    let hint = nearest(given, words.iter().map(String::as_str));
    let hint = hint.map(|near| format!("; did you mean \"{near}\"?")).unwrap_or_default();
    Err(format!("{:?} is not one of {}{hint}", Text::from(given), words.join(", ")))
}

fn trimmed(given: &str) -> Result<String, String> {
    match given {
        "" => Err("is empty".to_owned()),
        _ if given.trim() != given => {
            Err(format!("{:?} has white space at an end", Text::from(given)))
        }
        _ => Ok(given.to_owned()),
    }
}

/// An absolute path, without doubled or trailing slashes.
fn absolute(given: &str) -> Result<PathBuf, String> {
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

impl FromStr for Listen {
    type Err = String;

    fn from_str(given: &str) -> Result<Self, String> {
        if given == "off" {
            return Ok(Self(None));
        }
        let (shown, example) = (Text::from(given), "\"127.0.0.1:9917\", or \"off\"");
        let address = given
            .parse()
            .map_err(|_| format!("{shown:?} is not an IP address and port such as {example}"))?;
        Ok(Self(Some(address)))
    }
}

impl Display for Listen {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Some(address) => address.fmt(out),
            None => out.write_str("off"),
        }
    }
}
