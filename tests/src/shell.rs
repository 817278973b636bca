//! Running programs on the machine that hosts the lab.

use std::process::{Child, Command};

use anyhow::{Context, Result, ensure};

/// A child that ends with its owner.
pub struct Process(pub Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Runs a command with its output on ours, and fails if it does.
pub fn run(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| format!("starting {command:?}"))?;
    ensure!(status.success(), "{command:?} ended with {status}");
    Ok(())
}

/// Runs a command and returns its output, trimmed.
pub fn output(command: &mut Command) -> Result<String> {
    let done = command.output().with_context(|| format!("starting {command:?}"))?;
    let [stdout, stderr] = [&done.stdout, &done.stderr].map(|text| String::from_utf8_lossy(text));
    ensure!(done.status.success(), "{command:?} ended with {}:\n{stdout}{stderr}", done.status);
    Ok(stdout.trim().to_owned())
}

pub fn is_root() -> bool {
    nix::unistd::geteuid().is_root()
}

pub fn as_root(program: &str) -> Command {
    if is_root() {
        return Command::new(program);
    }
    let mut command = Command::new("sudo");
    command.arg(program);
    command
}

/// A program from /usr/sbin, which is not on an ordinary user's PATH.
pub fn sbin(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env("PATH", "/usr/sbin:/sbin:/usr/bin:/bin");
    command
}
