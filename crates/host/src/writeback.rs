//! Whether what was written to a filesystem or to a device has reached the storage.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use facts::verdict::Writeback;
use model::storage::mounts::Mount;
use nix::errno::Errno;
use nix::libc;
use nix::sys::statfs;
use nix::sys::statvfs::FsFlags;
use rustix::fs::{Mode, OFlags};

use crate::ebpf::KernelReader;

/// Follows a filesystem through its unmount. An unmount that fails to write back still succeeds,
/// and `syncfs` reports an error to only one caller, so the superblock itself is asked.
pub struct Unmounting {
    /// A mount of it that is attached nowhere, and so makes no other mount busy.
    copy: Option<OwnedFd>,
    has_failed: bool,
    was_writable: bool,
}

impl Unmounting {
    /// `root` is the directory at the top of one of its mounts, and `mount` is that mount.
    pub fn begin(root: File, mount: &Mount) -> Self {
        let was_writable = mount.options.as_str().split(',').any(|it| it == "rw");
        let has_failed = nix::unistd::syncfs(&root).is_err();
        Self { copy: detached_copy(root.as_fd()).ok(), has_failed, was_writable }
    }

    /// After the unmount. If nothing else keeps the filesystem alive, it ends here.
    pub fn end(self, reader: Option<KernelReader>) -> Writeback {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let root = self
            .copy
            .as_ref()
            .and_then(|it| rustix::fs::openat(it, ".", flags, Mode::empty()).ok());
        let state = || reader?.superblock(root.as_ref()?.as_fd()).ok();
        // Once ours is the only mount, nobody can write after this sync.
        let is_last = state().is_some_and(|it| it.mounts == 1);
        let has_failed = root.as_ref().is_some_and(|it| nix::unistd::syncfs(it).is_err());
        match state() {
            _ if self.has_failed || has_failed => Writeback::Failed,
            Some(state) if state.has_failed => Writeback::Failed,
            Some(_)
                if is_last && root.is_some_and(|it| shows_every_error(&it, self.was_writable)) =>
            {
                Writeback::Succeeded
            }
            _ => Writeback::Unknown,
        }
    }
}

/// Other block filesystems than these can lose metadata and leave no trace in the superblock. One
/// that an error has made read-only is not synced at all.
fn shows_every_error(root: &OwnedFd, was_writable: bool) -> bool {
    let (Ok(kind), Ok(file)) = (statfs::fstatfs(root), rustix::fs::fstat(root)) else {
        return false;
    };
    let is_known =
        [statfs::EXT4_SUPER_MAGIC, statfs::XFS_SUPER_MAGIC].contains(&kind.filesystem_type());
    let is_stopped = was_writable && kind.flags().contains(FsFlags::ST_RDONLY);
    // btrfs and network filesystems have anonymous device numbers.
    (is_known || rustix::fs::major(file.st_dev) == 0) && !is_stopped
}

/// A mount of what is at `root`, attached nowhere.
pub fn detached_copy(root: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    use linux_raw_sys::general::{AT_EMPTY_PATH, OPEN_TREE_CLOEXEC, OPEN_TREE_CLONE};
    let flags = OPEN_TREE_CLONE | OPEN_TREE_CLOEXEC | AT_EMPTY_PATH;
    // SAFETY: the one pointer is to a string that ends in a zero, and is only read.
    let copy = unsafe { libc::syscall(libc::SYS_open_tree, root.as_raw_fd(), c"".as_ptr(), flags) };
    let copy = Errno::result(copy)?;
    // SAFETY: the kernel has just made this descriptor, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(copy as i32) })
}

/// Writes a device's dirty pages, and waits for them. Unlike `fsync`, it sends a clean device nothing.
pub fn write_pages(device: &File) -> io::Result<()> {
    let flags = libc::SYNC_FILE_RANGE_WAIT_BEFORE
        | libc::SYNC_FILE_RANGE_WRITE
        | libc::SYNC_FILE_RANGE_WAIT_AFTER;
    // SAFETY: it takes no pointer.
    Ok(Errno::result(unsafe { libc::sync_file_range(device.as_raw_fd(), 0, 0, flags) })
        .map(drop)?)
}
