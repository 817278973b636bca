//! Keeps the inhibitor lock in systemd's fd store, so that it outlives the daemon.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::process::Command;

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use sd_notify::NotifyState::{Custom, FdName, FdStore, FdStoreRemove};

const NAME: &str = "inhibitor";
/// `PID:DESCRIPTOR`, from a daemon that has executed itself again.
const HANDED_ON: &str = "NODE_WATCHER_LOCK";

/// The lock that an earlier daemon stored. Call once, before anything else opens a file.
pub fn inherit() -> Option<OwnedFd> {
    if let Some(descriptor) = handed_on() {
        // SAFETY: this very process left it open across its exec, and only this call takes it.
        let lock = unsafe { OwnedFd::from_raw_fd(descriptor) };
        return fcntl(&lock, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC)).ok().map(|_| lock);
    }
    let passed = sd_notify::listen_fds_with_names().ok()?.map(|(descriptor, name)| {
        // SAFETY: systemd passed these to this process, and only this call takes them.
        (unsafe { OwnedFd::from_raw_fd(descriptor) }, name)
    });
    passed.filter(|(_, name)| name == NAME).map(|(lock, _)| lock).last()
}

fn handed_on() -> Option<RawFd> {
    let value = std::env::var(HANDED_ON).ok()?;
    value.strip_prefix(&format!("{}:", std::process::id()))?.parse().ok()
}

/// Prepares a command that this process is about to become.
pub fn hand_on(lock: Option<&OwnedFd>, next: &mut Command) -> io::Result<()> {
    // What systemd passed to this pid has been taken already.
    for name in ["LISTEN_PID", "LISTEN_FDS", "LISTEN_FDNAMES", HANDED_ON] {
        next.env_remove(name);
    }
    if let Some(lock) = lock {
        fcntl(lock, FcntlArg::F_SETFD(FdFlag::empty()))?;
        next.env(HANDED_ON, format!("{}:{}", std::process::id(), lock.as_raw_fd()));
    }
    Ok(())
}

/// Does nothing when systemd did not start this process.
pub fn store(lock: &OwnedFd) -> io::Result<()> {
    remove()?;
    // systemd would otherwise drop it on the hang-up that a restart of logind causes.
    sd_notify::notify_with_fds(&[FdStore, FdName(NAME), Custom("FDPOLL=0")], &[lock.as_fd()])
}

pub fn remove() -> io::Result<()> {
    sd_notify::notify(&[FdStoreRemove, FdName(NAME)])
}
