//! Small files in the state directory, each replaced whole.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

/// Says how far facts have been delivered to the webhook. A new log removes it.
pub const OUTBOX: &str = "outbox.json";

/// A file's version is its first field.
#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    content: T,
}

/// Replaces a file so that a crash leaves the old one or the new one, whole.
pub fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    replace_with(path, |draft| draft.write_all(bytes))
}

pub fn replace_with(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let draft = path.with_extension("new");
    let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    let mut file = io::BufWriter::new(file);
    write(&mut file)?;
    file.into_inner()?.sync_all()?;
    fs::rename(&draft, path)?;
    File::open(path.parent().unwrap_or(Path::new("/")))?.sync_all()
}

pub fn store<T: Serialize>(path: &Path, content: T) -> io::Result<()> {
    replace(path, &serde_json::to_vec(&Versioned { version: 1, content })?)
}

pub fn load<T: serde::de::DeserializeOwned>(path: &Path) -> io::Result<Option<T>> {
    let unusable = |why: String| io::Error::other(format!("{}: {why}", path.display()));
    let stored: Versioned<T> = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        bytes => serde_json::from_slice(&bytes?).map_err(|error| unusable(error.to_string()))?,
    };
    match stored.version {
        1 => Ok(Some(stored.content)),
        version => Err(unusable(format!("format {version} is newer than this program"))),
    }
}

pub fn remove(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => File::open(path.parent().unwrap_or(Path::new("/")))?.sync_all(),
    }
}
