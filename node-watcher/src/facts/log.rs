//! The file that holds the facts. An append returns only once it is on disk.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::Fact;
use super::format::{self, Contents, FormatError, HEADER};

const FILE: &str = "facts.log";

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

    pub fn append(&mut self, fact: &Fact) -> Result<(), LogError> {
        let written =
            format::encode(fact).map_err(io::Error::from).and_then(|line| self.write(&line));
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::fact::Statement;

    fn fact(seq: u64) -> Fact {
        Fact {
            seq,
            time: "2026-01-01T00:00:00.000Z".into(),
            node: "n".into(),
            boot_id: "0".repeat(32),
            statement: Statement::Retraction { reason: "line\nbreak".into() },
        }
    }

    fn three_facts() -> (tempfile::TempDir, Vec<u8>) {
        let dir = tempfile::tempdir().unwrap();
        let (mut log, _) = Log::open(dir.path()).unwrap();
        (1..=3).for_each(|seq| log.append(&fact(seq)).unwrap());
        let bytes = fs::read(dir.path().join(FILE)).unwrap();
        (dir, bytes)
    }

    #[test]
    fn cut_at_any_byte_it_keeps_every_whole_fact_and_takes_more() {
        let (dir, bytes) = three_facts();
        for cut in 0..bytes.len() {
            fs::write(dir.path().join(FILE), &bytes[..cut]).unwrap();
            let whole =
                bytes[..cut].iter().filter(|byte| **byte == b'\n').count().max(1) as u64 - 1;
            let (mut log, _) = Log::open(dir.path()).unwrap();
            log.append(&fact(log.last_seq + 1)).unwrap();
            let contents = read(dir.path()).unwrap();
            assert_eq!(
                contents.facts,
                (1..=whole + 1).map(fact).collect::<Vec<_>>(),
                "cut at {cut}"
            );
            assert!(contents.damaged_lines.is_empty());
        }
    }

    #[test]
    fn damage_at_any_byte_is_reported_kept_and_costs_no_sequence_number() {
        let (dir, bytes) = three_facts();
        for at in HEADER.len()..bytes.len() {
            let mut damaged = bytes.clone();
            damaged[at] ^= 0x01;
            fs::write(dir.path().join(FILE), &damaged).unwrap();
            let (log, contents) = Log::open(dir.path()).unwrap();
            assert!(!contents.damaged_lines.is_empty(), "byte {at}");
            assert!(contents.facts.iter().all(|found| *found == fact(found.seq)));
            assert!(log.last_seq >= 3);
            assert!(fs::read(dir.path().join(FILE)).unwrap().starts_with(&damaged));
        }
    }

    #[test]
    fn a_newer_format_is_refused_and_left_alone() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join(FILE), "node-watcher-facts 2\nfuture").unwrap();
        let error = Log::open(dir.path()).err().unwrap();
        assert!(error.to_string().contains("format 2"), "{error}");
        assert_eq!(fs::read(dir.path().join(FILE)).unwrap(), b"node-watcher-facts 2\nfuture");
    }

    #[test]
    fn only_one_daemon_writes() {
        let dir = tempfile::tempdir().unwrap();
        let _first = Log::open(dir.path()).unwrap();
        assert!(matches!(Log::open(dir.path()), Err(LogError::Locked { .. })));
    }
}
