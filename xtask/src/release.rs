//! Builds the last release from git history, for the lab's compatibility scenarios.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use lab::release::{COMMIT, PACKAGE, PROGRAM};
use lab::shell::{output, run};

use crate::{cargo, checkout, dist, target_dir};

/// Puts the release's static program and .deb in the cache, unless they are there.
///
/// Cargo links each build to `lab/node-watcher` in the target directory, so this has to come before
/// the build of the current program.
pub fn build(cache: &Path) -> Result<()> {
    let dir = lab::release::dir(cache);
    if dir.join(PACKAGE).exists() {
        return Ok(());
    }
    println!("Building the release {COMMIT:.7} in {} (once)", dir.display());
    fs::create_dir_all(&dir)?;
    // Each file gets its name only when it is whole.
    let work = tempfile::tempdir_in(&dir)?;
    let (source, draft) = (work.path().join("source"), work.path().join("draft"));
    extract(&source)?;
    if !dir.join(PROGRAM).exists() {
        compile(&source, &draft)?;
        fs::rename(&draft, dir.join(PROGRAM))?;
    }
    dist::lab_package(&source, &dir.join(PROGRAM), &draft)?;
    Ok(fs::rename(&draft, dir.join(PACKAGE))?)
}

fn extract(source: &Path) -> Result<()> {
    let archive = source.with_extension("tar");
    output(
        Command::new("git").current_dir(checkout()).args(["archive", COMMIT, "-o"]).arg(&archive),
    )
    .with_context(|| {
        format!(
            "the lab needs the released commit {COMMIT} in this checkout's git history; \
                 in a shallow clone, run `git fetch --unshallow`"
        )
    })?;
    fs::create_dir(source)?;
    run(Command::new("tar").arg("-xmf").arg(&archive).arg("-C").arg(source))
}

/// The target directory is shared, so that the dependencies are compiled only once.
fn compile(source: &Path, program: &Path) -> Result<()> {
    run(cargo()
        .current_dir(source)
        .env("CARGO_TARGET_DIR", target_dir())
        .args(["rustc", "--locked", "--profile", "lab", "-p", PROGRAM, "--bin", PROGRAM])
        // Cargo tells two builds of a workspace member apart by profile, not by directory. With the
        // same profile, it could take the release's output for the current program's.
        .args(["--config", "profile.lab.package.node-watcher.codegen-units=15"])
        .args(["--config", "profile.lab.package.node-watcher.incremental=false"])
        .args(["--", "-Ctarget-feature=+crt-static"]))?;
    let built = target_dir().join("lab").join(PROGRAM);
    fs::copy(&built, program)?;
    Ok(fs::remove_file(built)?)
}
