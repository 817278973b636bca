//! The inhibitor lock. The event loop owns it, so letting go never waits for D-Bus.

use host::fdstore::Locks;
use sd_notify::NotifyState;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Duration;

use host::fdstore;
use tokio::sync::watch;

/// Less than systemd's start timeout, after which the next daemon would get the lock.
const LONGEST_START: Duration = Duration::from_secs(45);

/// The locks of an earlier daemon, while this one starts. A start that hangs, as on a dead state
/// disk, has no deadline to end a shutdown by, so the locks are given up instead.
pub struct Inheritance {
    started: mpsc::Sender<()>,
    keeper: JoinHandle<Locks>,
}

impl Inheritance {
    pub fn keep(locks: Locks) -> io::Result<Self> {
        let (started, start) = mpsc::channel();
        let keeper = std::thread::Builder::new().spawn(move || {
            for _ in 0..LONGEST_START.as_secs() {
                // After a reload the watchdog is running already, and the event loop is not yet.
                let _ = sd_notify::notify(&[NotifyState::Watchdog]);
                if start.recv_timeout(Duration::from_secs(1)) != Err(RecvTimeoutError::Timeout) {
                    return locks;
                }
            }
            if locks.shutdown.is_some() {
                let _ = fdstore::remove();
                tracing::error!(
                    "Start-up hangs, so the hold is dropped; does the state directory answer?"
                );
            }
            Locks::default()
        })?;
        Ok(Self { started, keeper })
    }

    pub fn take(self) -> Locks {
        drop(self.started);
        self.keeper.join().unwrap_or_default()
    }
}

pub struct Hold {
    pub lock: Option<OwnedFd>,
    /// Tells the bus follower whether to fetch a lock.
    wanted: watch::Sender<bool>,
    /// logind's limit on the delay, as last read.
    pub limit: Option<Duration>,
}

impl Hold {
    pub fn new(lock: Option<OwnedFd>) -> (Self, watch::Receiver<bool>) {
        let (wanted, follower) = watch::channel(false);
        (Self { lock, wanted, limit: None }, follower)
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
