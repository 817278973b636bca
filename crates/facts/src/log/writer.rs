//! Signs facts and keeps the log, its key and its size in order.

use std::path::PathBuf;
use std::time::SystemTime;
use std::{fs, io};

use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::file::{self, Log, LogError};
use super::keys::{self, Keyring};
use super::{FactCache, compaction, files};
use crate::signing::Key;
use crate::statement::Statement;
use crate::text::{Text, one_line};
use crate::volume::VolumeReport;
use crate::{Fact, PreviousShutdown, Record};

const IN_USE: &str = "in-use.json";

/// What the next boot reports if this one ends now.
#[derive(Serialize, Deserialize)]
struct InUse {
    boot_id: String,
    volumes: Vec<VolumeReport>,
}

pub struct Writer {
    pub dir: PathBuf,
    pub node: Text,
    pub boot_id: String,
    pub machine: String,
    /// How many of the latest facts a compaction keeps.
    pub keep: usize,
    pub cache: watch::Sender<FactCache>,
    pub open: Option<(Log, Key)>,
}

impl Writer {
    /// Opens the log with its key, and sees that it tells of the previous boot and of this one.
    pub fn ensure_open(&mut self) -> Result<(), LogError> {
        if self.open.is_none() {
            self.open = Some(self.open_log()?);
        }
        let (previous, started) = {
            let facts = &self.cache.borrow().facts;
            match facts.last().filter(|fact| fact.boot_id == self.boot_id) {
                None => (PreviousShutdown::find(facts, &self.boot_id), false),
                Some(last) => (None, !matches!(last.statement, Statement::BootEnded { .. })),
            }
        };
        if let Some(PreviousShutdown { boot_id, outcome, .. }) = previous {
            let noted = super::files::load::<InUse>(&self.dir.join(IN_USE)).ok().flatten();
            let not_released = noted.filter(|it| it.boot_id == boot_id).map(|it| it.volumes);
            self.append(Statement::BootEnded { ended_boot_id: boot_id, outcome, not_released })?;
        }
        if !started {
            self.append(Statement::BootStarted)?;
        }
        Ok(())
    }

    /// Returns the number of the last.
    pub fn state_all(&mut self, statements: Vec<Statement>) -> Result<u64, LogError> {
        self.ensure_open()?;
        let seq = self.append_all(statements)?;
        // The facts are safe. If trimming fails, the log is only longer than it need be.
        if let Err(error) = self.compact() {
            tracing::warn!("The fact log cannot be trimmed: {}", one_line(error));
        }
        Ok(seq)
    }

    /// The new key is on disk before the log names it, and the old one until then.
    pub fn rotate_key(&mut self) -> Result<u64, LogError> {
        self.ensure_open()?;
        let keyring = Keyring::new(&self.dir, &self.machine);
        let new = Key::generate().map_err(self.failed())?;
        let old = self.open.iter().map(|(_, key)| key);
        keyring.store(&old.chain([&new]).collect::<Vec<&Key>>()).map_err(self.failed())?;
        let seq = self.append(Statement::KeyRotated { new_key: new.public() })?;
        let stored = keyring.store(&[&new]).map_err(self.failed());
        self.open = self.open.take().map(|(log, _)| (log, new));
        stored.map(|()| seq)
    }

    fn failed(&self) -> impl Fn(io::Error) -> LogError + use<> {
        let path = self.dir.clone();
        move |cause| LogError::Io { path: path.clone(), cause }
    }

    fn open_log(&mut self) -> Result<(Log, Key), LogError> {
        let load = || {
            let mut cache = FactCache { dir: self.dir.clone(), ..FactCache::default() };
            let (log, contents) = Log::open(&self.dir, |fact| cache.push(fact, &self.boot_id))?;
            Ok((log, FactCache { damage: contents.damage(), ..cache }))
        };
        let (mut log, mut cache) = load()?;
        let keyring = Keyring::new(&self.dir, &self.machine);
        let in_force = cache.facts.last().map(|last| keyring.find(last.next_key()));
        let mut fresh_start = None;
        let key = match in_force.transpose().map_err(self.failed())?.flatten() {
            Some(key) => key,
            // Numbers begin again at 1, so they must not do so under a key that has used them.
            None => {
                if log.last_seq > 0 {
                    let aside = self.set_aside().map_err(self.failed())?;
                    fresh_start = Some(format!(
                        "the fact log's key is missing or is another machine's, so a new log has begun \
                         under a key that has yet to be enrolled; the old log is in {}",
                        aside.display()
                    ));
                    drop(log);
                    (log, cache) = load()?;
                }
                let key = Key::generate().map_err(self.failed())?;
                keyring.store(&[&key]).map_err(self.failed())?;
                let _ = fs::remove_file(self.dir.join(files::OUTBOX));
                key
            }
        };
        self.cache.send_replace(FactCache { fresh_start, ..cache });
        Ok((log, key))
    }

    fn set_aside(&self) -> io::Result<PathBuf> {
        let mut dirs = (1..).map(|number| self.dir.join(format!("earlier-{number}")));
        let aside = dirs.find(|dir| !dir.exists()).unwrap_or_default();
        fs::create_dir(&aside)?;
        fs::rename(self.dir.join(file::FILE), aside.join(file::FILE))?;
        let _ = fs::rename(self.dir.join(keys::FILE), aside.join(keys::FILE));
        Ok(aside)
    }

    fn append(&mut self, statement: Statement) -> Result<u64, LogError> {
        self.append_all(vec![statement])
    }

    fn append_all(&mut self, statements: Vec<Statement>) -> Result<u64, LogError> {
        let failed = self.failed();
        let (log, key) =
            self.open.as_mut().ok_or_else(|| failed(io::Error::other("it is not open")))?;
        let sign = |(seq, statement): (u64, Statement)| {
            let fact = Fact {
                seq,
                time: humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
                node: self.node.clone(),
                boot_id: self.boot_id.clone(),
                key: key.public(),
                statement,
            };
            Record::sign(fact, key).map_err(|error| failed(error.into()))
        };
        let records: Vec<Record> =
            (log.last_seq + 1..).zip(statements).map(sign).collect::<Result<_, _>>()?;
        log.append(&records)?;
        self.cache
            .send_modify(|cache| records.into_iter().for_each(|it| cache.push(it, &self.boot_id)));
        Ok(log.last_seq)
    }

    fn compact(&mut self) -> Result<(), LogError> {
        let (count, since_checkpoint) =
            (self.cache.borrow().count, self.cache.borrow().since_checkpoint);
        if count <= 2 * self.keep || since_checkpoint < self.keep {
            return Ok(());
        }
        let (mut older, mut through) = (0..count - self.keep, 0);
        let note = |fact: Record| through = older.next().map_or(through, |_| fact.seq);
        let damage = file::scan(&self.dir, note).map_err(self.failed())?.damage();
        // The cache has every fact that a checkpoint keeps.
        let checkpoint = compaction::checkpoint(&self.cache.borrow().facts, through, &self.boot_id);
        self.append(checkpoint.clone())?;
        if damage.is_some() {
            fs::copy(self.dir.join(file::FILE), self.dir.join("facts.damaged"))
                .map_err(self.failed())?;
        }
        // Whichever file is in place afterwards, the next fact opens it afresh.
        let replaced = file::rewrite(&self.dir, |fact| !compaction::trims(&checkpoint, fact.seq));
        self.open = None;
        let fresh_start = self.cache.borrow().fresh_start.clone();
        self.open = Some(self.open_log()?);
        self.cache.send_modify(|cache| cache.fresh_start = fresh_start);
        replaced
    }

    pub fn note_in_use(&mut self, volumes: Vec<VolumeReport>) {
        // The previous boot's list is needed until its `boot-ended` is in the log.
        if self.ensure_open().is_err() {
            return;
        }
        let path = self.dir.join(IN_USE);
        if super::files::store(&path, InUse { boot_id: self.boot_id.clone(), volumes }).is_err() {
            // A stale list would be believed. A missing one is reported as not known.
            let _ = fs::remove_file(path);
        }
    }
}
