//! The inhibitor lock. The event loop owns it, so letting go never waits for D-Bus.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use tokio::sync::watch;

use crate::host::fdstore;

pub struct Hold {
    pub lock: Option<OwnedFd>,
    /// Tells the bus follower whether to fetch a lock.
    wanted: watch::Sender<bool>,
    /// logind's limit on the delay, as last read.
    pub limit: Option<Duration>,
}

impl Hold {
    pub fn new(inherited: Option<OwnedFd>) -> (Self, watch::Receiver<bool>) {
        let (wanted, follower) = watch::channel(false);
        (Self { lock: inherited, wanted, limit: None }, follower)
    }

    pub fn is_locked(&self) -> bool {
        self.lock.is_some()
    }

    /// Replaces the lock. The old one is closed only now, so there is no gap.
    pub fn keep(&mut self, lock: OwnedFd) -> io::Result<()> {
        let stored = fdstore::store(&lock);
        self.lock = Some(lock);
        stored
    }

    /// Returns whether this let go of a lock.
    pub fn want(&mut self, wanted: bool) -> io::Result<bool> {
        self.wanted.send_if_modified(|before| std::mem::replace(before, wanted) != wanted);
        if wanted || self.lock.is_none() {
            return Ok(false);
        }
        // Ours stays until systemd has been told to close its copy, so a failure is tried again.
        fdstore::remove()?;
        self.lock = None;
        Ok(true)
    }
}
