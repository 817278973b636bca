//! Waiting for a descriptor that tokio has no type of its own for.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub struct Readiness {
    descriptor: AsyncFd<OwnedFd>,
    interest: Interest,
}

impl Readiness {
    pub fn new(source: impl AsFd, interest: Interest) -> io::Result<Self> {
        let copy = source.as_fd().try_clone_to_owned()?;
        // SAFETY: the copy is owned by the `AsyncFd`, and is never handed out to be replaced.
        let descriptor = unsafe { AsyncFd::register_with_interest(copy, interest) };
        Ok(Self { descriptor: descriptor?, interest })
    }

    /// Returns once for each wake-up, so the caller must take all that is waiting.
    pub async fn wait(&self) {
        match self.descriptor.ready(self.interest).await {
            Ok(mut ready) => ready.clear_ready(),
            // The runtime is shutting down.
            Err(_) => std::future::pending().await,
        }
    }
}
