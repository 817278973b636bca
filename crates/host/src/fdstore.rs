//! Keeps the inhibitor locks open when the daemon is replaced: in systemd's fd store for a restart,
//! and across the exec of a reload.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::process::Command;

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use sd_notify::NotifyState::{Custom, FdName, FdStore, FdStoreRemove};

const NAME: &str = "inhibitor";
/// These hold `PID:DESCRIPTOR`, from a daemon that has executed itself again.
const SHUTDOWN_VARIABLE: &str = "NODE_WATCHER_LOCK";
const SLEEP_VARIABLE: &str = "NODE_WATCHER_SLEEP_LOCK";

#[derive(Default)]
pub struct Locks {
    pub shutdown: Option<OwnedFd>,
    pub sleep: Option<OwnedFd>,
}

/// The locks of an earlier daemon. Call once, before anything else opens a file.
pub fn inherit() -> Locks {
    Locks {
        shutdown: handed_on(SHUTDOWN_VARIABLE).or_else(stored),
        sleep: handed_on(SLEEP_VARIABLE),
    }
}

fn stored() -> Option<OwnedFd> {
    let passed = sd_notify::listen_fds_with_names().ok()?.map(|(descriptor, name)| {
        // SAFETY: systemd passed these to this process, and only this call takes them.
        (unsafe { OwnedFd::from_raw_fd(descriptor) }, name)
    });
    passed.filter(|(_, name)| name == NAME).map(|(lock, _)| lock).last()
}

fn handed_on(variable: &str) -> Option<OwnedFd> {
    let value = std::env::var(variable).ok()?;
    let descriptor: RawFd =
        value.strip_prefix(&format!("{}:", std::process::id()))?.parse().ok()?;
    // SAFETY: this very process left it open across its exec, and only this call takes it.
    let lock = unsafe { OwnedFd::from_raw_fd(descriptor) };
    fcntl(&lock, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC)).ok().map(|_| lock)
}

/// Prepares a command that this process is about to become.
pub fn hand_on(locks: &Locks, next: &mut Command) -> io::Result<()> {
    // What systemd passed to this pid has been taken already.
    for name in ["LISTEN_PID", "LISTEN_FDS", "LISTEN_FDNAMES"] {
        next.env_remove(name);
    }
    for (variable, lock) in [(SHUTDOWN_VARIABLE, &locks.shutdown), (SLEEP_VARIABLE, &locks.sleep)] {
        next.env_remove(variable);
        if let Some(lock) = lock {
            fcntl(lock, FcntlArg::F_SETFD(FdFlag::empty()))?;
            next.env(variable, format!("{}:{}", std::process::id(), lock.as_raw_fd()));
        }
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
