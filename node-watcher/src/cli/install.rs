//! `install` and `uninstall`, and their halves that the packages use.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Command, Subcommand};
use facts::text::{Text, one_line};

use super::client::{Client, ClientError};
use super::output::Output;
use crate::daemon::protocol::Question;
use crate::install::{self, Layout, service};
use crate::report::status::DrainStatus;

#[derive(Subcommand)]
pub enum Step {
    /// Lay a package's files down below a directory
    Stage {
        root: PathBuf,
    },
    Installed,
    Upgraded,
    Removing,
}

/// `verbs` is the command line, from which the man pages and completions are made.
pub fn install(verbs: Command, out: Output) -> Result<()> {
    may_change()?;
    let program = std::env::current_exe()?;
    let is_fleeting = ["/tmp", "/run", "/dev/shm"].iter().any(|dir| program.starts_with(dir));
    ensure!(
        !is_fleeting,
        "this program would be gone after a boot; copy it to /usr/local/bin, and install from there"
    );
    let is_first = !Layout::LOCAL.is_installed();
    for file in local_files(&program, verbs)?.iter().filter(|it| !it.has_own_limit()) {
        match file.write(Path::new("/")) {
            Err(error) if !file.is_needed => {
                eprintln!("node-watcher: skipped: {}", one_line(error))
            }
            written => written?,
        }
    }
    let is_open =
        |path: &Path| path.metadata().is_ok_and(|it| it.uid() != 0 || it.mode() & 0o002 != 0);
    if let Some(path) = program.ancestors().find(|path| is_open(path)) {
        eprintln!(
            "node-watcher: warning: the daemon runs as root, and another user can change {}; \
             copy the program to /usr/local/bin, and install from there",
            Text::from(path)
        );
    }
    service::activate(is_first)?;
    out.done(&format!("Installed for {}. Now run `node-watcher doctor`", Text::from(program)))
}

pub fn uninstall(verbs: Command, client: &Client, out: Output) -> Result<()> {
    may_change()?;
    if Layout::LOCAL.is_installed() {
        retire(client)?;
    }
    local_files(Path::new(install::PACKAGED), verbs)?.iter().try_for_each(install::File::remove)?;
    crate::agent::forget_chart()?;
    service::reload_managers()?;
    out.done("Uninstalled. The program, the configuration and the facts are kept")
}

pub fn package(step: &Step, verbs: Command, client: &Client) -> Result<()> {
    match step {
        Step::Stage { root } => {
            let files = install::files(&Layout::PACKAGE, Path::new(install::PACKAGED), verbs)?;
            files.iter().try_for_each(|file| file.write(root))
        }
        Step::Installed => {
            // Those of `install` would hide the package's.
            if Layout::LOCAL.is_installed() {
                let files = local_files(Path::new(install::PACKAGED), verbs)?;
                files
                    .iter()
                    .filter(|it| !it.has_own_limit())
                    .try_for_each(install::File::remove)?;
            }
            service::activate(true)
        }
        Step::Upgraded => service::activate(false),
        Step::Removing => retire(client),
    }
}

fn local_files(program: &Path, verbs: Command) -> Result<Vec<install::File>> {
    install::files(&Layout::LOCAL, program, verbs)
}

fn may_change() -> Result<()> {
    ensure!(nix::unistd::geteuid().is_root(), "only root may do that");
    ensure!(
        !Layout::PACKAGE.is_installed(),
        "node-watcher is installed from a package; use the package manager"
    );
    Ok(())
}

/// A fence falls only once its fact is taken back, and only the daemon can do that.
fn retire(client: &Client) -> Result<()> {
    match client.status() {
        Ok(status) => {
            ensure!(
                !status.drain.as_ref().is_some_and(DrainStatus::is_under_way),
                "a drain is under way; let it end, or run `node-watcher resume`"
            );
            for volume in status.volumes.iter().filter(|it| it.fenced) {
                let unfenced = client.ask(Question::Unfence(volume.id.clone()));
                unfenced.with_context(|| format!("dropping the fence of {volume}"))?;
            }
            if status.drain.is_some() {
                eprintln!(
                    "node-watcher: warning: this node was drained, and stays so; nothing will lift its cordon"
                );
            }
        }
        Err(ClientError::NotRunning(_)) => {}
        Err(error) => eprintln!("node-watcher: warning: {error}"),
    }
    service::deactivate()?;
    let processes = host::procfs::pids(Path::new("/proc"))?;
    for fence in processes.into_iter().filter_map(host::fence::identify) {
        let pid = fence.pid;
        eprintln!(
            "node-watcher: warning: a volume is still fenced, and the fact log still says that it may be detached; once nobody will detach it, run `kill {pid}` to drop the fence"
        );
    }
    Ok(())
}
