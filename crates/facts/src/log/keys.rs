//! Where the node's signing key is kept. One key chain belongs to one machine and one log.

use std::path::{Path, PathBuf};
use std::{fs, io};

use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use crate::signing::Key;

pub const FILE: &str = "key.json";

#[derive(Serialize, Deserialize)]
struct Stored {
    machine: String,
    /// Two during a rotation. The log says which is in force.
    seeds: Vec<String>,
}

pub struct Keyring {
    path: PathBuf,
    machine: String,
}

/// A cloned image often keeps its machine id, but not its firmware's UUID.
pub fn machine_identity() -> String {
    let parts = ["/etc/machine-id", "/sys/class/dmi/id/product_uuid"]
        .map(|it| fs::read(it).unwrap_or_default());
    hex::encode(digest(&SHA256, &parts.join(&0)))
}

impl Keyring {
    pub fn new(dir: &Path, machine: &str) -> Self {
        Self { path: dir.join(FILE), machine: machine.to_owned() }
    }

    /// The stored key with this public half, if it was made on this machine.
    pub fn find(&self, public: &str) -> io::Result<Option<Key>> {
        let stored =
            super::files::load::<Stored>(&self.path)?.filter(|it| it.machine == self.machine);
        let mut keys =
            stored.iter().flat_map(|it| &it.seeds).filter_map(|seed| Key::from_seed(seed));
        Ok(keys.find(|key| key.public() == public))
    }

    pub fn store(&self, keys: &[&Key]) -> io::Result<()> {
        let seeds = keys.iter().map(|key| key.seed.clone()).collect();
        super::files::store(&self.path, Stored { machine: self.machine.clone(), seeds })
    }
}
