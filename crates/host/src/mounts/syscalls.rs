//! `listmount`, `statmount` and fanotify's mount events, which no C library wraps yet.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};

use facts::device::DeviceNumber;
use facts::text::Text;
use linux_raw_sys::general as linux;
use model::storage::mounts::{Mount, MountId};
use nix::libc;

use crate::mountinfo;

pub const ATTACHED: u64 = 0x0100_0000;
pub const DETACHED: u64 = 0x0200_0000;
const REPORT_MOUNTS: u32 = 0x4000;
const MARK_NAMESPACE: u32 = 0x110;

const WANTED: u32 = linux::STATMOUNT_SB_BASIC
    | linux::STATMOUNT_MNT_BASIC
    | linux::STATMOUNT_MNT_ROOT
    | linux::STATMOUNT_MNT_POINT
    | linux::STATMOUNT_FS_TYPE
    | linux::STATMOUNT_FS_SUBTYPE
    | linux::STATMOUNT_SB_SOURCE
    | linux::STATMOUNT_MNT_OPTS;
const LARGEST_ANSWER: usize = 16 << 20;

/// Unlike a [`MountId`], it is never given to another mount. A later mount has a higher one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct UniqueId(pub u64);

/// A file from which this namespace's mount events can be read. Linux has them from 6.15 on.
pub fn subscribe() -> io::Result<File> {
    let flags = REPORT_MOUNTS | libc::FAN_CLOEXEC | libc::FAN_NONBLOCK;
    // SAFETY: it takes no pointer.
    let events = checked(unsafe { libc::fanotify_init(flags, 0) }.into())?;
    // SAFETY: the kernel has just made this descriptor, and nothing else owns it.
    let events = unsafe { File::from_raw_fd(events as i32) };
    let namespace = File::open("/proc/thread-self/ns/mnt")?;
    let (flags, mask) = (libc::FAN_MARK_ADD | MARK_NAMESPACE, ATTACHED | DETACHED);
    // SAFETY: a null path means the descriptor itself.
    let marked = unsafe {
        libc::fanotify_mark(
            events.as_raw_fd(),
            flags,
            mask,
            namespace.as_raw_fd(),
            std::ptr::null(),
        )
    };
    checked(marked.into()).map(|_| events)
}

pub fn list() -> io::Result<Vec<UniqueId>> {
    let (mut all, mut page) = (Vec::new(), vec![0_u64; 4096]);
    loop {
        let request = request(linux::LSMT_ROOT as u64, all.last().map_or(0, |UniqueId(id)| *id));
        // SAFETY: the kernel reads the request, and writes no more ids than the page has room for.
        let count = checked(unsafe {
            libc::syscall(linux::__NR_listmount.into(), &request, page.as_mut_ptr(), page.len(), 0)
        })?;
        if count == 0 {
            return Ok(all);
        }
        all.extend(page[..count].iter().copied().map(UniqueId));
    }
}

/// None if it has been unmounted, or lies outside our root. Its own options and its propagation
/// are left out: they change without an event.
pub fn stat(id: UniqueId) -> io::Result<Option<Mount>> {
    let request = request(id.0, WANTED.into());
    let mut answer = vec![0_u8; 2048];
    loop {
        // SAFETY: the kernel reads the request, and writes within the length that it is given.
        let result = unsafe {
            let buffer = answer.as_mut_ptr();
            libc::syscall(linux::__NR_statmount.into(), &request, buffer, answer.len(), 0)
        };
        match checked(result) {
            Ok(_) => return Ok(decode(&answer)),
            Err(error) => match error.raw_os_error() {
                Some(libc::ENOENT) => return Ok(None),
                Some(libc::EOVERFLOW) if answer.len() < LARGEST_ANSWER => {
                    answer.resize(4 * answer.len(), 0);
                }
                _ => return Err(error),
            },
        }
    }
}

fn decode(answer: &[u8]) -> Option<Mount> {
    let (head, strings) = answer.split_at_checked(size_of::<linux::statmount>())?;
    // SAFETY: `head` has the size of the struct, which is all integers.
    let head: linux::statmount = unsafe { std::ptr::read_unaligned(head.as_ptr().cast()) };
    // The kernel leaves an empty string out of the mask.
    let string = |field: u32, offset: u32| {
        let rest = strings.get(offset as usize..).filter(|_| head.mask & u64::from(field) != 0)?;
        rest.split(|byte| *byte == 0).next()
    };
    let mut fstype = string(linux::STATMOUNT_FS_TYPE, head.fs_type)?.to_vec();
    if let Some(subtype) = string(linux::STATMOUNT_FS_SUBTYPE, head.fs_subtype) {
        fstype.extend(b".".iter().chain(subtype));
    }
    let options = string(linux::STATMOUNT_MNT_OPTS, head.mnt_opts);
    Some(Mount {
        id: MountId(head.mnt_id_old.into()),
        parent: MountId(head.mnt_parent_id_old.into()),
        filesystem: DeviceNumber { major: head.sb_dev_major, minor: head.sb_dev_minor },
        root: Text::new(string(linux::STATMOUNT_MNT_ROOT, head.mnt_root).unwrap_or_default()),
        point: Text::new(string(linux::STATMOUNT_MNT_POINT, head.mnt_point)?),
        options: Text::default(),
        fstype: Text::new(fstype),
        source: Text::new(string(linux::STATMOUNT_SB_SOURCE, head.sb_source).unwrap_or(b"none")),
        filesystem_options: mountinfo::unescape(options.unwrap_or_default()),
        follows: false,
    })
}

fn request(mnt_id: u64, param: u64) -> linux::mnt_id_req {
    let size = size_of::<linux::mnt_id_req>() as u32;
    linux::mnt_id_req { size, spare: 0, mnt_id, param, mnt_ns_id: 0 }
}

fn checked(result: libc::c_long) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}
