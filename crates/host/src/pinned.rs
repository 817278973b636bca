//! A path that is resolved once, without links. Whoever owns a directory on the way can rename it
//! and put a link in its place, between a check and the act.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;

/// It keeps its mount busy for as long as it lives.
pub struct Pinned(OwnedFd);

impl Pinned {
    pub fn open(path: &Path) -> io::Result<Self> {
        match openat2(
            CWD,
            path,
            OFlags::PATH | OFlags::CLOEXEC,
            Mode::empty(),
            ResolveFlags::NO_SYMLINKS,
        ) {
            Err(Errno::LOOP) => Err(io::Error::other("a symbolic link has been put in its path")),
            opened => Ok(Self(opened?)),
        }
    }

    /// It leads to what was opened, for a child too.
    pub fn path(&self) -> PathBuf {
        // /proc may be that of another PID namespace.
        let us = std::fs::read_link("/proc/self").unwrap_or("self".into());
        Path::new("/proc").join(us).join("fd").join(self.0.as_raw_fd().to_string())
    }
}

impl AsFd for Pinned {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
