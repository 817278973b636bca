//! The last release, which the current program has to stay compatible with.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::Lab;
use crate::guest::Guest;
use crate::shell::Process;
use crate::site::Site;

pub const COMMIT: &str = "e576d2cec0e1cfa001b04eb50345785b3c974240";
/// The names of the release's files in [`dir`].
pub const PROGRAM: &str = "node-watcher";
pub const PACKAGE: &str = "release.deb";

/// Where `cargo xtask lab` keeps its build of the release.
pub fn dir(cache: &Path) -> PathBuf {
    cache.join(format!("release-{COMMIT:.7}"))
}

/// Which node-watcher a node or an operator runs.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Version {
    Release,
    Current,
}

/// The versions in a cluster.
#[derive(Clone, Copy)]
pub(crate) struct Versions {
    pub nodes: Version,
    /// That of the controller and of `roll`.
    pub operator: Version,
}

impl Versions {
    pub const CURRENT: Self = Self { nodes: Version::Current, operator: Version::Current };
    pub const OLD_NODES: Self = Self { nodes: Version::Release, operator: Version::Current };
    pub const NEW_NODES: Self = Self { nodes: Version::Current, operator: Version::Release };
}

impl Version {
    pub fn program(self, lab: &Lab) -> Result<PathBuf> {
        self.file(lab, PROGRAM, "node-watcher")
    }

    pub fn package(self, lab: &Lab) -> Result<PathBuf> {
        self.file(lab, PACKAGE, "node-watcher.deb")
    }

    fn file(self, lab: &Lab, released: &str, current: &str) -> Result<PathBuf> {
        let file = match self {
            Self::Release => dir(&lab.cache).join(released),
            Self::Current => lab.programs.join(current),
        };
        ensure!(file.exists(), "{} is missing; `cargo xtask lab` builds it", file.display());
        Ok(file)
    }

    /// Starts a guest that runs this version and has `programs`. The release comes as its package,
    /// so that the units and the drop-ins are its own too.
    pub fn guest(self, site: &Site, name: &str, programs: &[PathBuf]) -> Result<Guest> {
        if self == Self::Current {
            return site.guest(name, programs);
        }
        let mut guest = site.guest(name, &[programs, &[self.package(site.lab)?]].concat())?;
        guest.sh(&format!(
            "systemctl start node-watcher multi-user.target; node-watcher uninstall
             rm -r /usr/bin/node-watcher /var/lib/node-watcher /run/node-watcher
             dpkg -i /usr/local/bin/{PACKAGE}; systemctl is-active node-watcher"
        ))?;
        Ok(guest)
    }

    /// Starts this version's `node-watcher controller`. Its log is NAME.log.
    pub fn controller(
        self,
        site: &Site,
        name: &str,
        config: &str,
        flags: &[&str],
    ) -> Result<Process> {
        let (program, file) =
            (self.program(site.lab)?.display().to_string(), format!("{name}.toml"));
        site.write(&file, config)?;
        site.serve(name, &[&[&program, "--config", &file, "controller"], flags].concat())
    }
}
