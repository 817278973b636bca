//! The host, from a privileged pod that shares its PID namespace.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use facts::text::{Text, one_line};
use host::namespaces;
use nix::sched::CloneFlags;

const PATH: &str =
    "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/run/current-system/sw/bin";
const TIMEOUT: Duration = Duration::from_secs(8);

/// Runs `visit` with the host's filesystem, which the programs that it starts have too.
pub fn visit<T: Send>(visit: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let namespace = std::fs::File::open("/proc/1/ns/mnt")
        .context("the pod has to be privileged, and to have hostPID")?;
    namespaces::inside_open(&namespace, CloneFlags::CLONE_NEWNS, visit)
}

/// For use inside [`visit`]. It has nothing of the pod's environment.
pub fn command(program: impl AsRef<Path>) -> Command {
    let mut command = Command::new(program.as_ref());
    command.env_clear().env("PATH", PATH).stdin(Stdio::null());
    command
}

/// Returns its standard output. If it fails, the error is what it has complained of.
pub fn run(command: &mut Command) -> Result<String> {
    let done = command
        .output()
        .with_context(|| format!("running {}", Text::from(Path::new(command.get_program()))))?;
    let complaint = String::from_utf8_lossy(&done.stderr);
    ensure!(
        done.status.success(),
        "{}",
        one_line(complaint.trim().trim_start_matches("node-watcher: "))
    );
    Ok(String::from_utf8_lossy(&done.stdout).into_owned())
}

/// Copies the daemon's journal to our output, for as long as we run.
pub fn follow_journal() {
    let mut earlier = "50";
    loop {
        let arguments = [
            "--follow",
            "--output=cat",
            "--unit=node-watcher",
            "--unit=node-watcher-stop",
            "--lines",
            earlier,
        ];
        let _ = visit(|| Ok(command("journalctl").args(arguments).status()?));
        earlier = "0";
        std::thread::sleep(Duration::from_secs(30));
    }
}

/// A GET in the host's network namespace.
pub fn fetch(mut address: SocketAddr, path: &str) -> Result<String> {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() {
            Ipv4Addr::LOCALHOST.into()
        } else {
            Ipv6Addr::LOCALHOST.into()
        });
    }
    namespaces::inside(Path::new("/proc/1/ns/net"), CloneFlags::CLONE_NEWNET, || {
        let agent: ureq::Agent =
            ureq::Agent::config_builder().proxy(None).timeout_global(Some(TIMEOUT)).build().into();
        Ok(agent.get(format!("http://{address}{path}")).call()?.body_mut().read_to_string()?)
    })
}
