//! The Debian image that guests boot: built once, cached, and copied for each guest.

use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

use crate::shell::{as_root, output, run, sbin};

const RECIPE: &str = include_str!("../guest/build-image");

pub struct Image {
    dir: PathBuf,
}

/// A file to put on a guest's root disk before it boots.
pub struct Payload {
    pub from: PathBuf,
    pub to: String,
}

impl Image {
    pub fn cached(checkout: &Path, cache: &Path) -> Result<Self> {
        let name = format!("image-{:.12x}", Sha256::digest(RECIPE));
        let dir = cache.join(&name);
        if !dir.exists() {
            println!("Building a Debian guest image in {} (once; needs root)", dir.display());
            let partial = cache.join(format!("{name}.{}", std::process::id()));
            fs::create_dir_all(&partial)?;
            run(as_root("bash").arg(checkout.join("tests/guest/build-image")).arg(&partial))?;
            fs::rename(&partial, &dir)?;
        }
        Ok(Self { dir })
    }

    pub fn kernel(&self, version: &str) -> PathBuf {
        self.dir.join(format!("vmlinuz-{version}"))
    }

    /// Makes a root disk with `files` in place and `units` enabled.
    pub fn instantiate(&self, disk: &Path, files: &[Payload], units: &[&str]) -> Result<()> {
        run(Command::new("cp")
            .args(["--reflink=auto", "--sparse=always"])
            .args([&self.dir.join("root.img"), disk]))?;
        let mut script = String::new();
        for Payload { from, to } in files {
            let (directory, name) = to.rsplit_once('/').context("a payload needs a full path")?;
            writeln!(script, "cd {directory}\nwrite \"{}\" {name}", from.display())?;
        }
        writeln!(script, "cd /etc/systemd/system/multi-user.target.wants")?;
        for unit in units {
            writeln!(script, "symlink {unit} /etc/systemd/system/{unit}")?;
        }
        let script_file = disk.with_extension("debugfs");
        fs::write(&script_file, script)?;
        output(sbin("debugfs").args(["-w", "-f"]).args([&script_file, disk])).map(drop)
    }
}
