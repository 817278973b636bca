//! The file that holds the facts. An append returns only once it is on disk.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use crate::Record;
use crate::format::{self, Contents, FormatError, HEADER};

pub const FILE: &str = "facts.log";

#[derive(Debug, thiserror::Error)]
pub enum LogError {
    #[error("cannot use the fact log {}: {cause}", path.display())]
    Io { path: PathBuf, cause: io::Error },
    #[error("cannot use the fact log {}: {cause}", path.display())]
    Format { path: PathBuf, cause: FormatError },
    #[error("another node-watcher is running: it has locked {}", path.display())]
    Locked { path: PathBuf },
}

pub struct Log {
    file: File,
    path: PathBuf,
    length: u64,
    pub last_seq: u64,
}

/// Reads the log of a daemon that is not running.
pub fn read(dir: &Path) -> Result<Contents, LogError> {
    let path = dir.join(FILE);
    let bytes = fs::read(&path).map_err(|cause| LogError::Io { path: path.clone(), cause })?;
    format::decode(&bytes).map_err(|cause| LogError::Format { path, cause })
}

/// Replaces the log, whole or not at all. A [`Log`] that is open goes on with the old file.
pub fn rewrite(dir: &Path, facts: &[Record]) -> Result<(), LogError> {
    let path = dir.join(FILE);
    let bytes: Vec<u8> =
        HEADER.iter().copied().chain(facts.iter().flat_map(format::encode)).collect();
    super::files::replace(&path, &bytes).map_err(|cause| LogError::Io { path, cause })
}

impl Log {
    pub fn open(dir: &Path) -> Result<(Self, Contents), LogError> {
        let path = dir.join(FILE);
        let failed = |cause: io::Error| LogError::Io { path: path.clone(), cause };
        fs::DirBuilder::new().recursive(true).mode(0o700).create(dir).map_err(failed)?;
        let mut options = File::options();
        let mut file =
            options.read(true).write(true).create(true).mode(0o600).open(&path).map_err(failed)?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Err(LogError::Locked { path }),
            Err(TryLockError::Error(cause)) => return Err(failed(cause)),
        }
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).map_err(failed)?;
        let contents = format::decode(&bytes)
            .map_err(|cause| LogError::Format { path: path.clone(), cause })?;

        let length = contents.length as u64;
        let mut log = Self { file, path: path.clone(), length, last_seq: contents.last_seq };
        let repair = match bytes[..contents.length].last() {
            None => HEADER,
            Some(b'\n') => b"",
            Some(_) => b"\n",
        };
        // This also syncs what a daemon that was killed had written, before anyone reads it.
        log.write(repair).map_err(failed)?;
        for dir in dir.ancestors().take(2) {
            File::open(dir).and_then(|dir| dir.sync_all()).map_err(failed)?;
        }
        Ok((log, contents))
    }

    pub fn append(&mut self, fact: &Record) -> Result<(), LogError> {
        let written = self.write(&format::encode(fact));
        written.map_err(|cause| LogError::Io { path: self.path.clone(), cause })?;
        self.last_seq = fact.seq;
        Ok(())
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        let end = self.length + bytes.len() as u64;
        let written = (self.file.write_all_at(bytes, self.length))
            .and_then(|()| self.file.set_len(end))
            .and_then(|()| self.file.sync_data());
        match written {
            Ok(()) => self.length = end,
            // Nobody is told of this fact, so nobody should find it later.
            Err(_) => drop(self.file.set_len(self.length)),
        }
        written
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        // Closing is not enough: a child that has just been forked shares the lock.
        let _ = self.file.unlock();
    }
}
