//! The file that holds the facts. An append returns only once it is on disk.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, BufReader, Seek, SeekFrom, Write};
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

/// Hands each fact of the log to `visit`.
pub fn scan(dir: &Path, visit: impl FnMut(Record)) -> io::Result<Contents> {
    let log = BufReader::new(File::open(dir.join(FILE))?);
    format::scan(log, visit)?.map_err(io::Error::other)
}

/// The first `most` facts that have a higher number than `seq`. It finds them by bisection.
pub fn read_after(dir: &Path, seq: u64, most: usize) -> io::Result<Vec<Record>> {
    let mut file = File::open(dir.join(FILE))?;
    let (mut low, mut high) = (0, file.metadata()?.len());
    while high - low > 4096 {
        let middle = low.midpoint(high);
        match facts_from(&mut file, middle)?.next().transpose()? {
            Some(fact) if fact.seq <= seq => low = middle,
            _ => high = middle,
        }
    }
    let is_wanted = |fact: &io::Result<Record>| !fact.as_ref().is_ok_and(|it| it.seq <= seq);
    facts_from(&mut file, low)?.filter(is_wanted).take(most).collect()
}

/// A line that is cut or damaged fails its checksum, and is passed over.
fn facts_from(
    file: &mut File,
    offset: u64,
) -> io::Result<impl Iterator<Item = io::Result<Record>>> {
    file.seek(SeekFrom::Start(offset))?;
    let lines = BufReader::new(file).split(b'\n');
    Ok(lines.filter_map(|line| line.map(|it| format::decode_line(&it)).transpose()))
}

/// Replaces the log by the facts that it `keeps`, whole or not at all. A [`Log`] that is open goes
/// on with the old file.
pub fn rewrite(dir: &Path, keeps: impl Fn(&Record) -> bool) -> Result<(), LogError> {
    let path = dir.join(FILE);
    let copy = |draft: &mut dyn Write| {
        let mut written = draft.write_all(HEADER);
        scan(dir, |fact| {
            if written.is_ok() && keeps(&fact) {
                written = draft.write_all(&format::encode(&fact));
            }
        })?;
        written
    };
    super::files::replace_with(&path, copy).map_err(|cause| LogError::Io { path, cause })
}

impl Log {
    /// Hands each of its facts to `visit`.
    pub fn open(dir: &Path, visit: impl FnMut(Record)) -> Result<(Self, Contents), LogError> {
        let path = dir.join(FILE);
        let failed = |cause: io::Error| LogError::Io { path: path.clone(), cause };
        fs::DirBuilder::new().recursive(true).mode(0o700).create(dir).map_err(failed)?;
        let mut options = File::options();
        let file =
            options.read(true).write(true).create(true).mode(0o600).open(&path).map_err(failed)?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Err(LogError::Locked { path }),
            Err(TryLockError::Error(cause)) => return Err(failed(cause)),
        }
        let contents = format::scan(BufReader::new(&file), visit)
            .map_err(failed)?
            .map_err(|cause| LogError::Format { path: path.clone(), cause })?;

        let length = contents.length as u64;
        let mut log = Self { file, path: path.clone(), length, last_seq: contents.last_seq };
        let mut last_byte = [0];
        let repair = match length.checked_sub(1) {
            None => HEADER,
            Some(end) => {
                log.file.read_exact_at(&mut last_byte, end).map_err(failed)?;
                if last_byte == *b"\n" { &b""[..] } else { b"\n" }
            }
        };
        // This also syncs what a daemon that was killed had written, before anyone reads it.
        log.write(repair).map_err(failed)?;
        for dir in dir.ancestors().take(2) {
            File::open(dir).and_then(|dir| dir.sync_all()).map_err(failed)?;
        }
        Ok((log, contents))
    }

    /// One sync serves them all.
    pub fn append(&mut self, facts: &[Record]) -> Result<(), LogError> {
        let written = self.write(&facts.iter().flat_map(format::encode).collect::<Vec<u8>>());
        written.map_err(|cause| LogError::Io { path: self.path.clone(), cause })?;
        self.last_seq = facts.last().map_or(self.last_seq, |fact| fact.seq);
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
