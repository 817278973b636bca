//! Installs what a fresh machine lacks.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, bail};
use lab::shell::{as_root, output, run};

pub use lab::shell::is_root;

/// Where images and tools are kept: outside the checkout, so that a fresh clone reuses them.
pub fn cache_dir() -> Result<PathBuf> {
    let variable = |name: &str| std::env::var_os(name).map(PathBuf::from);
    let dir = variable("NODE_WATCHER_CACHE")
        .or_else(|| Some(variable("XDG_CACHE_HOME")?.join("node-watcher")))
        .or_else(|| Some(variable("HOME")?.join(".cache/node-watcher")))
        .context("set HOME or NODE_WATCHER_CACHE to say where caches may go")?;
    std::fs::create_dir_all(&dir).with_context(|| format!("creating {}", dir.display()))?;
    Ok(dir)
}

/// Installs those of the given Debian packages that are missing.
pub fn packages(wanted: &[&str]) -> Result<()> {
    if output(Command::new("dpkg-query").arg("--version")).is_err() {
        bail!("set-up needs Debian or Ubuntu, to install: {}", wanted.join(" "));
    }
    let missing: Vec<&str> = wanted.iter().copied().filter(|name| !installed(name)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    println!("Installing with apt-get: {}", missing.join(" "));
    // One unreachable third-party source fails the update; the install below is the real test.
    if let Err(error) = run(as_root("apt-get").args(["update", "-qq"])) {
        eprintln!("warning: {error:#}");
    }
    install(&missing)?;
    // apt removes what conflicts with a new package, as a backported qemu-utils does with QEMU.
    let removed: Vec<&str> = wanted.iter().copied().filter(|name| !installed(name)).collect();
    if removed.is_empty() { Ok(()) } else { install(&removed) }
}

fn install(packages: &[&str]) -> Result<()> {
    run(as_root("env")
        .args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "install", "-qqy"])
        .arg("--no-install-recommends")
        .args(packages))
}

fn installed(package: &str) -> bool {
    output(Command::new("dpkg-query").args(["-W", "-f=${db:Status-Status}", package]))
        .is_ok_and(|status| status == "installed")
}
