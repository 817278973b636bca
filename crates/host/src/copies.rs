//! Unmounts a volume's copy in another mount namespace, and puts it back. Only a worker does this.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use linux_raw_sys::general as kernel;
use model::storage::mounts::MountCopy;
use nix::errno::Errno;
use nix::libc;
use nix::mount::{MntFlags, umount2};
use nix::sched::CloneFlags;
use rustix::fs::AtFlags;

use crate::inspect::locate_with;
use crate::pinned::Pinned;
use crate::writeback::detached_copy;
use crate::{mounting, namespaces};

/// Returns the namespaces in which a copy is left.
pub fn unmount(copies: &[MountCopy]) -> Vec<u64> {
    copies.iter().filter(|it| unmount_one(it).is_err()).map(|it| it.namespace).collect()
}

fn unmount_one(copy: &MountCopy) -> Result<()> {
    let Some(namespace) = open_namespace(copy) else { return Ok(()) };
    let point = copy.mount.point.as_path();
    let (parent, name) = point.parent().zip(point.file_name()).context("it is a root")?;
    namespaces::inside_open(&namespace, CloneFlags::CLONE_NEWNS, || {
        // That namespace may have no /proc to name a descriptor by.
        rustix::process::fchdir(Pinned::open(parent)?)?;
        ensure!(
            mounting::leads_to(Path::new(name), AtFlags::SYMLINK_NOFOLLOW, &copy.mount),
            "it is covered"
        );
        Ok(umount2(name, MntFlags::UMOUNT_NOFOLLOW)?)
    })
}

/// Mounts what the host now has at the copy's origin, with the copy's own flags.
pub fn restore(copy: &MountCopy) -> Result<()> {
    let Some(namespace) = open_namespace(copy) else { return Ok(()) };
    // A copy there was locked, so it was not unmounted. In a new one its user could lift `nosuid`.
    if is_of_another_user_namespace(&namespace)? {
        return Ok(());
    }
    let origin = Pinned::open(copy.origin.as_path())?;
    let filesystem =
        |it: &Pinned| locate_with(it, c"", AtFlags::EMPTY_PATH).map(|at| at.filesystem);
    let (wanted, clone) = (filesystem(&origin)?, detached_copy(origin.as_fd())?);
    restrict(&clone, copy.mount.options.as_str())?;
    namespaces::inside_open(&namespace, CloneFlags::CLONE_NEWNS, || {
        let target = Pinned::open(copy.mount.point.as_path())?;
        if filesystem(&target)? == wanted {
            return Ok(());
        }
        let flags = kernel::MOVE_MOUNT_F_EMPTY_PATH | kernel::MOVE_MOUNT_T_EMPTY_PATH;
        let (from, to) = (clone.as_raw_fd(), target.as_fd().as_raw_fd());
        // SAFETY: both pointers are to a string that ends in a zero, and are only read.
        let moved = unsafe {
            libc::syscall(libc::SYS_move_mount, from, EMPTY.as_ptr(), to, EMPTY.as_ptr(), flags)
        };
        Ok(Errno::result(moved).map(drop)?)
    })
}

const EMPTY: &CStr = c"";

fn is_of_another_user_namespace(namespace: &File) -> Result<bool> {
    // SAFETY: the request takes no argument, and returns a new descriptor that nothing else owns.
    let owner = unsafe {
        File::from_raw_fd(Errno::result(libc::ioctl(namespace.as_raw_fd(), libc::NS_GET_USERNS))?)
    };
    Ok(owner.metadata()?.ino() != std::fs::metadata("/proc/self/ns/user")?.ino())
}

/// None if the namespace has ended, or its file now stands for another.
fn open_namespace(copy: &MountCopy) -> Option<File> {
    let is_it =
        |it: std::io::Result<std::fs::Metadata>| it.is_ok_and(|it| it.ino() == copy.namespace);
    // The path may now be that of a descriptor which it would harm to open.
    let file =
        is_it(copy.file.as_path().metadata()).then(|| File::open(copy.file.as_path()).ok())??;
    is_it(file.metadata()).then_some(file)
}

/// The copy was private, and may have allowed less than the host's mount does.
fn restrict(clone: &OwnedFd, options: &str) -> Result<()> {
    let flag = |option: &str| match option {
        "ro" => kernel::MOUNT_ATTR_RDONLY,
        "nosuid" => kernel::MOUNT_ATTR_NOSUID,
        "nodev" => kernel::MOUNT_ATTR_NODEV,
        "noexec" => kernel::MOUNT_ATTR_NOEXEC,
        _ => 0,
    };
    let attr_set = options.split(',').map(flag).fold(0, |all, it| all | u64::from(it));
    let attributes = kernel::mount_attr {
        attr_set,
        attr_clr: 0,
        propagation: kernel::MS_PRIVATE.into(),
        userns_fd: 0,
    };
    // SAFETY: the pointers are to a string that ends in a zero and to a struct of the given size,
    // and both are only read.
    let set = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            clone.as_raw_fd(),
            EMPTY.as_ptr(),
            kernel::AT_EMPTY_PATH,
            &raw const attributes,
            size_of_val(&attributes),
        )
    };
    match Errno::result(set) {
        // Linux 5.12 brought the call.
        Err(Errno::ENOSYS) if attr_set == 0 => Ok(()),
        result => result.map(drop).context("setting its flags"),
    }
}
