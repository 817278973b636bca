//! Finds the configuration files, and reads each key with the line that it is on.

use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use facts::text::one_line;
use support::value::nearest;
use toml::de::{DeTable, DeValue};

use super::error::{ConfigError, Origin};
use super::keys::{KEYS, Key};
use super::sections::Sections;

pub const DEFAULT_FILE: &str = "/etc/node-watcher/config.toml";
const LARGEST_FILE: u64 = 1 << 20;

/// Some of the keys.
pub type Layer = <Sections as confique::Config>::Layer;

/// One key of one file.
pub struct Setting {
    pub key: &'static Key,
    pub origin: Origin,
    pub layer: Layer,
}

fn unreadable(file: &Path, problem: impl ToString) -> ConfigError {
    ConfigError::File { file: file.to_owned(), problem: problem.to_string() }
}

pub fn list(named: Option<&Path>) -> Result<Vec<PathBuf>, ConfigError> {
    let main = named.unwrap_or(Path::new(DEFAULT_FILE));
    let dir = main.with_file_name("config.d");
    let mut files = Vec::new();
    match fs::read_dir(&dir) {
        Ok(entries) => {
            for entry in entries {
                let entry = entry.map_err(|error| unreadable(&dir, error))?;
                let name = entry.file_name();
                let name = name.as_encoded_bytes();
                // Editors leave hidden files beside the one that is open.
                if name.ends_with(b".toml") && !name.starts_with(b".") {
                    files.push(entry.path());
                }
            }
        }
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        Err(error) => return Err(unreadable(&dir, error)),
    }
    files.sort();
    let absent = fs::symlink_metadata(main).is_err_and(|error| error.kind() == ErrorKind::NotFound);
    if named.is_some() || !absent {
        files.insert(0, main.to_owned());
    }
    Ok(files)
}

pub fn settings(file: &Path) -> Result<Vec<Setting>, ConfigError> {
    let text = read(file)?;
    let origin = |offset: usize| origin(file, text.as_bytes(), offset);
    let syntax = |error: toml::de::Error| {
        let at = origin(error.span().map_or(0, |span| span.start));
        let key = text.lines().nth(at.line - 1).and_then(|line| line.split_once('='));
        let problem = one_line(error.message());
        match key {
            Some((key, _)) => ConfigError::Key { at, key: key.trim().into(), problem },
            None => ConfigError::Syntax { at, problem },
        }
    };
    // Only the first knows where each key is.
    let document = DeTable::parse(&text).map_err(syntax)?;
    let (values, mut settings): (toml::Table, _) = (text.parse().map_err(syntax)?, Vec::new());
    for (section, content) in document.get_ref() {
        let refuse = |offset: usize, key: &str, problem: String| ConfigError::Key {
            at: origin(offset),
            key: key.into(),
            problem,
        };
        let (at, section) = (section.span().start, section.get_ref().as_ref());
        let known = KEYS.iter().any(|key| key.section == section);
        let table = match content.get_ref() {
            DeValue::Table(table) if known => table,
            _ if known => {
                return Err(refuse(at, section, format!("must be a section: [{section}]")));
            }
            DeValue::Table(_) => return Err(refuse(at, section, unknown_section(section))),
            _ => return Err(refuse(at, section, unknown_key("", section))),
        };
        for name in table.keys() {
            let (at, full) = (name.span().start, format!("{section}.{}", name.get_ref()));
            let Some(key) = KEYS.iter().find(|key| key.name == full) else {
                return Err(refuse(at, &full, unknown_key(section, name.get_ref())));
            };
            let alone =
                toml::Table::from_iter([(key.field.into(), values[section][key.field].clone())]);
            let layer = toml::Table::from_iter([(section.into(), alone.into())]).try_into();
            let layer = layer.map_err(|error| refuse(at, &full, one_line(error.message())))?;
            settings.push(Setting { key, origin: origin(at), layer });
        }
    }
    Ok(settings)
}

fn read(file: &Path) -> Result<String, ConfigError> {
    let mut bytes = Vec::new();
    let read = File::open(file).and_then(|it| it.take(LARGEST_FILE + 1).read_to_end(&mut bytes));
    if read.map_err(|error| unreadable(file, error))? as u64 > LARGEST_FILE {
        return Err(unreadable(file, "is larger than 1 MiB"));
    }
    str::from_utf8(&bytes).map(str::to_owned).map_err(|error| ConfigError::Syntax {
        at: origin(file, &bytes, error.valid_up_to()),
        problem: "is not UTF-8; save it as UTF-8".to_owned(),
    })
}

fn origin(file: &Path, text: &[u8], offset: usize) -> Origin {
    let line = 1 + text.iter().take(offset).filter(|byte| **byte == b'\n').count();
    Origin { file: file.to_owned(), line }
}

fn unknown_section(section: &str) -> String {
    let mut sections: Vec<&str> = KEYS.iter().map(|key| key.section).collect();
    sections.dedup();
    match nearest(section, sections.iter().copied()) {
        Some(near) => format!("unknown section; did you mean [{near}]?"),
        None => format!("unknown section; the sections are {}", sections.join(", ")),
    }
}

fn unknown_key(section: &str, name: &str) -> String {
    let here: Vec<&str> =
        KEYS.iter().filter(|key| key.section == section).map(|key| key.field).collect();
    if let Some(near) = nearest(name, here.iter().copied()) {
        return format!("unknown key; did you mean `{near}`?");
    }
    let elsewhere = nearest(name, KEYS.iter().map(|key| key.field));
    match KEYS.iter().find(|key| Some(key.field) == elsewhere) {
        Some(key) => {
            format!("unknown key; did you mean `{}` under [{}]?", key.field, key.section)
        }
        None if here.is_empty() => "unknown key; every key belongs under a [section]".to_owned(),
        None => format!("unknown key; [{section}] has {}", here.join(", ")),
    }
}
