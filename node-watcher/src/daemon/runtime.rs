//! What lasts for one boot: the state that a daemon hands to the next, and the bypass mark.
//!
//! Both sit beside the socket, in /run, where a write cannot block or find the disk full.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use host::clock;
use model::SavedState;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;
const STATE: &str = "state.json";
const BYPASS: &str = "bypass.json";

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    version: u32,
    boot_id: String,
    content: T,
}

pub struct RuntimeDir {
    dir: PathBuf,
    pub boot_id: String,
    /// What the state file holds now.
    saved: Vec<u8>,
}

impl RuntimeDir {
    pub fn open(dir: &Path) -> Result<Self> {
        let made = fs::DirBuilder::new().recursive(true).mode(0o700).create(dir);
        made.with_context(|| format!("creating {}", dir.display()))?;
        Ok(Self { dir: dir.to_owned(), boot_id: clock::boot_id()?, saved: Vec::new() })
    }

    /// State that cannot be read is moved aside, not overwritten.
    pub fn recall(&self) -> Result<SavedState> {
        self.read(STATE).map(Option::unwrap_or_default).inspect_err(|_| {
            let _ = fs::rename(self.dir.join(STATE), self.dir.join("state.unreadable"));
        })
    }

    pub fn remember(&mut self, memory: &SavedState) -> Result<()> {
        let bytes = self.encode(memory)?;
        if bytes != self.saved {
            self.write(STATE, &bytes)?;
            self.saved = bytes;
        }
        Ok(())
    }

    /// The operator's reason, if the hold is disarmed.
    pub fn bypass(&self) -> Result<Option<String>> {
        self.read(BYPASS)
    }

    pub fn set_bypass(&self, reason: &str) -> Result<()> {
        self.write(BYPASS, &self.encode(&reason)?)
    }

    pub fn lift_bypass(&self) -> Result<()> {
        match fs::remove_file(self.dir.join(BYPASS)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error.into()),
            _ => Ok(()),
        }
    }

    fn encode(&self, content: &impl Serialize) -> Result<Vec<u8>> {
        Ok(serde_json::to_vec(&Stored {
            version: VERSION,
            boot_id: self.boot_id.clone(),
            content,
        })?)
    }

    fn write(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let draft = self.dir.join(format!("{name}.{}", std::process::id()));
        let _ = fs::remove_file(&draft);
        let file = File::options().write(true).create_new(true).mode(0o600).open(&draft);
        let written = file.and_then(|mut file| file.write_all(bytes));
        let placed = written.and_then(|()| fs::rename(&draft, self.dir.join(name)));
        placed.with_context(|| format!("writing {}", self.dir.join(name).display()))
    }

    fn read<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let path = self.dir.join(name);
        let read = || {
            let stored: Stored<serde_json::Value> = match fs::read(&path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
                bytes => serde_json::from_slice(&bytes?)?,
            };
            if stored.boot_id != self.boot_id {
                return Ok(None);
            }
            ensure!(
                stored.version == VERSION,
                "format {} is newer than this program",
                stored.version
            );
            Ok(Some(serde_json::from_value(stored.content)?))
        };
        read().with_context(|| format!("reading {}", path.display()))
    }
}
