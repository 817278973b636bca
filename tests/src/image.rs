//! The Debian images that guests boot: each is built once, cached, and copied for each guest.

use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

use crate::shell::{as_root, output, run, sbin};

#[derive(Clone, Copy, PartialEq)]
pub enum Debian {
    /// Cloud kernels, container runtimes and HAProxy.
    Twelve,
    /// The full kernel, systemd 257, and the storage tools of an ordinary server.
    Thirteen,
    /// The same with container runtimes, PostgreSQL and Samba. No core scenario needs it.
    ThirteenWithWorkloads,
    /// Debian 13 for arm64, with little more than systemd and rpm.
    Arm64,
}

impl Debian {
    fn further_packages(self) -> &'static str {
        match self {
            Self::Twelve | Self::Thirteen | Self::Arm64 => "",
            Self::ThirteenWithWorkloads => {
                "docker.io,docker-cli,containerd,runc,crun,podman,uidmap,dbus-user-session,busybox-static,postgresql,samba,cifs-utils"
            }
        }
    }
}

pub struct Image {
    pub debian: Debian,
    dir: PathBuf,
}

/// A file to put on a guest's root disk before it boots.
pub struct Payload {
    pub from: PathBuf,
    pub to: String,
}

impl Image {
    pub fn cached(checkout: &Path, cache: &Path, debian: Debian) -> Result<Self> {
        let recipe = checkout.join(match debian {
            Debian::Arm64 => "tests/guest/build-image-arm64",
            Debian::Twelve => "tests/guest/build-image",
            Debian::Thirteen | Debian::ThirteenWithWorkloads => "tests/guest/build-image-13",
        });
        let packages = debian.further_packages();
        let name =
            format!("image-{:.12x}", Sha256::digest(fs::read_to_string(&recipe)? + packages));
        let (dir, _lock) = (cache.join(&name), crate::CACHE.lock());
        if !dir.exists() {
            println!("Building a Debian guest image in {} (once; needs root)", dir.display());
            let partial = cache.join(format!("{name}.{}", std::process::id()));
            fs::create_dir_all(&partial)?;
            run(as_root("bash").arg(recipe).arg(&partial).arg(packages))?;
            fs::rename(&partial, &dir)?;
        }
        Ok(Self { debian, dir })
    }

    /// A kernel and its initrd. Debian 13 has only one, whatever `version` asks for.
    pub fn kernel(&self, version: &str) -> [PathBuf; 2] {
        let version = if self.debian == Debian::Twelve { version } else { "6.12" };
        ["vmlinuz", "initrd"].map(|file| self.dir.join(format!("{file}-{version}")))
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
