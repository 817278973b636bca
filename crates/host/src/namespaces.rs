//! Visits to other namespaces. A visit pins the namespace, so only a worker makes one.

use std::fs::File;
use std::path::Path;

use anyhow::{Result, anyhow};
use model::storage::mounts::Mount;
use nix::fcntl::{OFlag, openat};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::stat::Mode;

/// Runs `visit` on a thread that has entered the namespace which the file stands for.
pub fn inside<T: Send>(
    namespace: &Path,
    kind: CloneFlags,
    visit: impl FnOnce() -> Result<T> + Send,
) -> Result<T> {
    inside_open(&File::open(namespace)?, kind, visit)
}

pub fn inside_open<T: Send>(
    namespace: &File,
    kind: CloneFlags,
    visit: impl FnOnce() -> Result<T> + Send,
) -> Result<T> {
    let enter = || {
        // Threads share their root directory, and the kernel moves only one that has its own.
        unshare(CloneFlags::CLONE_FS)?;
        setns(namespace, kind)?;
        visit()
    };
    std::thread::scope(|scope| scope.spawn(enter).join())
        .map_err(|_| anyhow!("a visit panicked"))?
}

/// The mount table of a namespace, which need have no process in it.
pub fn mounts(namespace: &Path) -> Result<Vec<Mount>> {
    // That namespace may have no /proc of its own.
    let proc = File::open("/proc")?;
    inside(namespace, CloneFlags::CLONE_NEWNS, || {
        let table = openat(&proc, "thread-self/mountinfo", OFlag::O_CLOEXEC, Mode::empty())?;
        Ok(crate::mountinfo::read_from(File::from(table))?)
    })
}
