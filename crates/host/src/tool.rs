//! Runs another program's command line beside the event loop.

use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use facts::text::{Text, one_line};
use tokio::process::Command;

/// Returns what it has printed. Its error is what it has complained of.
pub async fn output(command: &mut Command) -> Result<String> {
    let program = Text::new(command.as_std().get_program().as_encoded_bytes());
    command.stdin(Stdio::null()).env_remove("NOTIFY_SOCKET").current_dir("/").kill_on_drop(true);
    let done = command.output().await.with_context(|| format!("running {program}"))?;
    ensure!(
        done.status.success(),
        "{program} failed: {}",
        one_line(String::from_utf8_lossy(&done.stderr))
    );
    Ok(String::from_utf8_lossy(&done.stdout).into_owned())
}

/// A command line that systemd runs for us, outside the daemon's own limits and cgroup. What it
/// leaves running stays.
pub fn outside_our_unit(uid: u32) -> Command {
    let mut command = Command::new("systemd-run");
    command.args(["--quiet", "--pipe", "--wait", "--collect", "--service-type=exec"]);
    command.args(["-p", "KillMode=process", "-p", "DefaultDependencies=no"]);
    if uid != 0 {
        command.args([format!("--uid={uid}"), format!("--setenv=XDG_RUNTIME_DIR=/run/user/{uid}")]);
    }
    // Where this is set, Podman leaves a container's monitor in the unit that started it.
    command.args(["--", "env", "--unset=INVOCATION_ID"]);
    command
}
