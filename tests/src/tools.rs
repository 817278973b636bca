//! Orchestrators' programs: those on PATH if they are the right version, else conda-forge's.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::shell::{output, run};

pub struct Tool {
    pub program: &'static str,
    pub package: &'static str,
    /// Major and minor.
    pub version: &'static str,
    /// The arguments that have it print its version.
    pub ask: &'static [&'static str],
}

impl Tool {
    pub fn find(&self, cache: &Path) -> Result<PathBuf> {
        let Self { program, package, version, ask } = self;
        let fits = |path: &PathBuf| {
            let said = output(Command::new(path).args(*ask));
            said.is_ok_and(|said| said.contains(&format!("{version}.")))
        };
        let path = std::env::var_os("PATH").unwrap_or_default();
        if let Some(found) = std::env::split_paths(&path).map(|dir| dir.join(program)).find(fits) {
            return Ok(found);
        }
        let prefix = cache.join(format!("{package}-{version}"));
        let installed = prefix.join("bin").join(program);
        if !installed.exists() {
            println!("Installing {package} {version} from conda-forge in {}", prefix.display());
            run(Command::new("micromamba")
                .args(["create", "-qy", "-c", "conda-forge", "--no-deps", "-p"])
                .arg(&prefix)
                .arg(format!("{package}={version}")))
            .with_context(|| format!("put {program} {version} or micromamba on PATH"))?;
        }
        Ok(installed)
    }
}
