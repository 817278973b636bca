//! The fence: a small process that keeps a proof's exclusive claims, so that nothing can mount
//! the devices again.
//!
//! As a process it outlives any restart or stop of the daemon, with or without systemd, and the
//! daemon never has to close a device, which can block.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use facts::device::BlockDevice;
use facts::process::{Pid, ProcessId};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};

use crate::{devices, procfs, signals};

const NAME: &std::ffi::CStr = c"nw-fence";

/// Hands the claims on without ever letting go of them.
pub fn raise(claims: &[File], devices: &[BlockDevice]) -> Result<ProcessId> {
    for claim in claims {
        fcntl(claim, FcntlArg::F_SETFD(FdFlag::empty()))?;
    }
    let mut command = Command::new("/proc/self/exe");
    command.arg0("node-watcher").arg("fence").arg(serde_json::to_string(devices)?).process_group(0);
    let mut fence =
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    fence
        .stdout
        .take()
        .context("no pipe")?
        .read_exact(&mut [0])
        .context("the fence did not start")?;
    Ok(procfs::sight(Pid(fence.id()))?.context("the fence did not stay")?.id)
}

/// The fence's own side. It stays until it is killed or its devices have been detached.
pub fn stand(devices: &str) -> Result<()> {
    let devices: Vec<BlockDevice> = serde_json::from_str(devices)?;
    nix::sys::prctl::set_name(NAME)?;
    io::stdout().write_all(b"\n")?;
    while devices.iter().any(|device| devices::exists(device).unwrap_or(true)) {
        std::thread::sleep(Duration::from_secs(1));
    }
    Ok(())
}

pub fn identify(pid: Pid) -> Option<ProcessId> {
    let is_fence = procfs::is_roots_and_named(pid, &[NAME.to_str().ok()?]);
    Some(is_fence.then(|| procfs::sight(pid))?.ok()??.id)
}

/// Returns once the claims are closed.
pub fn lower(fence: ProcessId) -> Result<()> {
    signals::send(fence, true)?;
    for _ in 0..2000 {
        if procfs::has_finished(fence)? {
            return Ok(());
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    ensure!(procfs::has_finished(fence)?, "the fence, process {}, does not exit", fence.pid);
    Ok(())
}
