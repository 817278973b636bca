//! Signals and waits that cannot reach the wrong process.

use std::io;

use facts::process::ProcessId;
use rustix::process::{PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use tokio::io::Interest;

use crate::procfs;
use crate::readiness::Readiness;

/// Sends SIGTERM or SIGKILL. A process that has gone already is no error.
pub fn send(process: ProcessId, kill: bool) -> io::Result<()> {
    let pid = rustix::process::Pid::from_raw(process.pid.0 as i32).filter(|pid| !pid.is_init());
    let pid = pid.ok_or_else(|| io::Error::other("that process is never signalled"))?;
    let sent = pidfd_open(pid, PidfdFlags::empty()).map_err(io::Error::from).and_then(|handle| {
        // Checked after the handle is made: from then on the pid cannot come to mean another.
        if procfs::sight(process.pid)?.is_some_and(|now| now.id == process) {
            pidfd_send_signal(handle, if kill { Signal::KILL } else { Signal::TERM })?;
        }
        Ok(())
    });
    sent.or_else(|error| if procfs::has_vanished(&error) { Ok(()) } else { Err(error) })
}

/// Returns once it has closed all that it had open, which is later than the probes tell of its exit.
pub async fn exited(process: ProcessId) -> io::Result<()> {
    let pid =
        rustix::process::Pid::from_raw(process.pid.0 as i32).ok_or(io::ErrorKind::InvalidInput)?;
    let handle = Readiness::new(pidfd_open(pid, PidfdFlags::empty())?, Interest::READABLE)?;
    if procfs::started(process.pid)? == process.started {
        handle.wait().await;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;
    use facts::process::Pid;

    #[test]
    fn a_reused_pid_is_left_alone() {
        let mut child = std::process::Command::new("sleep").arg("60").spawn().unwrap();
        let id = procfs::sight(Pid(child.id())).unwrap().unwrap().id;
        send(ProcessId { started: id.started - 1, ..id }, true).unwrap();
        send(id, false).unwrap();
        assert_eq!(child.wait().unwrap().signal(), Some(15));
    }
}
