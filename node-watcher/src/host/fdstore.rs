//! Keeps the inhibitor lock in systemd's fd store, so that it outlives the daemon.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, FromRawFd, OwnedFd};

use sd_notify::NotifyState::{Custom, FdName, FdStore, FdStoreRemove};

const NAME: &str = "inhibitor";

/// The lock that an earlier daemon stored. Call once, before anything else opens a file.
pub fn inherit() -> Option<OwnedFd> {
    let passed = sd_notify::listen_fds_with_names().ok()?.map(|(descriptor, name)| {
        // SAFETY: systemd passed these to this process, and only this call takes them.
        (unsafe { OwnedFd::from_raw_fd(descriptor) }, name)
    });
    passed.filter(|(_, name)| name == NAME).map(|(lock, _)| lock).last()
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
