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
    let values: toml::Table = text.parse().map_err(syntax)?;
    settings_of("", document.get_ref(), &values, &origin)
}

/// `section` is empty for the whole file.
fn settings_of(
    section: &str,
    table: &DeTable<'_>,
    values: &toml::Table,
    origin: &dyn Fn(usize) -> Origin,
) -> Result<Vec<Setting>, ConfigError> {
    let mut settings = Vec::new();
    for (name, content) in table {
        let (at, name) = (origin(name.span().start), name.get_ref().as_ref());
        let full = if section.is_empty() { name.to_owned() } else { format!("{section}.{name}") };
        let refuse = |problem: String| ConfigError::Key {
            at: at.clone(),
            key: full.as_str().into(),
            problem,
        };
        let is_section = !name.contains('.') && KEYS.iter().any(|key| key.section == full);
        let key = KEYS.iter().find(|key| key.section == section && key.field == name);
        match (key, content.get_ref(), &values[name]) {
            (Some(key), _, value) => {
                let nest = |inner: toml::Value, name: &str| {
                    toml::Table::from_iter([(name.to_owned(), inner)]).into()
                };
                let layer = key.name.rsplit('.').fold(value.clone(), nest).try_into();
                let layer = layer.map_err(|error| refuse(one_line(error.message())))?;
                settings.push(Setting { key, origin: at, layer });
            }
            (_, DeValue::Table(table), toml::Value::Table(values)) if is_section => {
                settings.extend(settings_of(&full, table, values, origin)?);
            }
            _ if is_section => return Err(refuse(format!("must be a section: [{full}]"))),
            (_, DeValue::Table(_), _) if section.is_empty() => {
                return Err(refuse(unknown_section(name)));
            }
            _ => return Err(refuse(unknown_key(section, name))),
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
    let mut sections: Vec<&str> = KEYS.iter().map(|key| key.section.as_str()).collect();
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
