//! Reads the kernel's counters that no system call gives: the openers of a device, and the state
//! of a superblock. docs/holders.md states what each is assumed to mean.
//!
//! The program has to run in the process that holds the descriptor, which is a worker. A worker
//! inherits no descriptors, so it finds the program by its id.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};

use facts::device::{BlockDevice, DeviceNumber};
use facts::text::Text;
use nix::libc;
use serde::{Deserialize, Serialize};

use super::btf::{Btf, BtfError};
use super::iterators;
use super::layout::{FieldPath, Reference};
use crate::devices;

const PROG_TEST_RUN: libc::c_int = 10;
const PROG_GET_FD_BY_ID: libc::c_int = 13;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct KernelReader {
    program: u32,
    at: Offsets,
    iterators: Option<[u32; 3]>,
}

/// Byte offsets into the running kernel's structures.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Offsets {
    /// From a task to its array of open files.
    files: [i64; 3],
    file_inode: i64,
    block_device: BlockDevicePath,
    device_number: i64,
    device_openers: i64,
    counts_each_partition_open: bool,
    inode_cdev: i64,
    cdev_references: i64,
    inode_superblock: i64,
    superblock_active: i64,
    superblock_error: i64,
    superblock_frozen: i64,
}

/// From an open file to a `block_device`, which lies `shift` bytes from where `pointers` lead.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum BlockDevicePath {
    /// The file is its directory in sysfs, so the device itself is not opened.
    Sysfs { pointers: [i64; 3], shift: i64 },
    /// Before Linux 5.11, the file has to be the device.
    Node { pointers: [i64; 2], shift: i64 },
}

pub struct SuperblockState {
    /// How many mounts keep it alive.
    pub mounts: u32,
    /// Whether a write-back has failed since it was made, whoever has been told of that.
    pub has_failed: bool,
    pub is_frozen: bool,
}

/// The leading fields of the kernel's `bpf_attr.test`.
#[repr(C)]
#[derive(Default)]
struct TestRun {
    program: u32,
    result: u32,
    unused: [u32; 8],
    context_size: u32,
    context_size_out: u32,
    context: u64,
}

impl Offsets {
    pub(super) fn find(btf: &Btf) -> Result<Self, BtfError> {
        let at = |name: &'static str, field: &'static str| btf.offset(name, field).map(i64::from);
        let file_inode = at("file", "f_inode")?;
        let block_device = match at("block_device", "bd_device") {
            Ok(device) => BlockDevicePath::Sysfs {
                pointers: [file_inode, at("inode", "i_private")?, at("kernfs_node", "priv")?],
                shift: -device - at("device", "kobj")?,
            },
            Err(_) => BlockDevicePath::Node {
                pointers: [at("file", "f_mapping")?, at("address_space", "host")?],
                shift: at("bdev_inode", "bdev")? - at("bdev_inode", "vfs_inode")?,
            },
        };
        Ok(Self {
            files: [at("task_struct", "files")?, at("files_struct", "fdt")?, at("fdtable", "fd")?],
            file_inode,
            block_device,
            device_number: at("block_device", "bd_dev")?,
            device_openers: at("block_device", "bd_openers")?,
            // Both came with Linux 6.5.
            counts_each_partition_open: at("block_device", "bd_holder_ops").is_ok(),
            inode_cdev: at("inode", "i_cdev")?,
            cdev_references: at("cdev", "kobj")? + at("kobject", "kref")?,
            inode_superblock: at("inode", "i_sb")?,
            superblock_active: at("super_block", "s_active")?,
            superblock_error: at("super_block", "s_wb_err")?,
            superblock_frozen: at("super_block", "s_writers")? + at("sb_writers", "frozen")?,
        })
    }
}

impl KernelReader {
    pub(super) fn new(program: u32, at: Offsets, iterators: Option<[u32; 3]>) -> Self {
        Self { program, at, iterators }
    }

    pub fn has_iterators(&self) -> bool {
        self.iterators.is_some()
    }

    /// Lists what each process of the reader's PID namespace refers to. Like a scan of /proc, it
    /// can miss what changes meanwhile.
    pub fn each_reference(&self, mut visit: impl FnMut(&Reference)) -> io::Result<()> {
        let programs = self.iterators.ok_or(io::ErrorKind::Unsupported)?;
        programs.into_iter().try_for_each(|program| iterators::walk(program, &mut visit))
    }

    /// How many times a block device is open, in the kernel or out of it.
    pub fn openers(&self, device: &BlockDevice) -> io::Result<u32> {
        let (file, pointers, shift, ours) = match &self.at.block_device {
            BlockDevicePath::Sysfs { pointers, shift } => {
                (File::open(devices::sysfs(device.number))?, &pointers[..], shift, 0)
            }
            BlockDevicePath::Node { pointers, shift } => {
                (open(&device.path, libc::O_NONBLOCK)?, &pointers[..], shift, 1)
            }
        };
        let field = |offset: i64| self.read(file.as_fd(), pointers, shift + offset);
        if field(self.at.device_number)? != device.number.major << 20 | device.number.minor {
            return Err(io::Error::other("the probe has found another device"));
        }
        Ok(field(self.at.device_openers)?.saturating_sub(ours))
    }

    /// How much of a whole disk's count is owed to a partition that has this many openers.
    pub fn share_of_partition(&self, openers: u32) -> u32 {
        if self.at.counts_each_partition_open { openers } else { openers.min(1) }
    }

    /// How many times a character device is open, through any node.
    pub fn character_openers(&self, node: &Text, number: DeviceNumber) -> io::Result<u32> {
        let path = open(node, libc::O_PATH)?;
        let found = path.metadata()?;
        if !found.file_type().is_char_device() || devices::number(found.rdev()) != number {
            return Err(io::Error::other("its node stands for another device"));
        }
        let pointers = [self.at.file_inode, self.at.inode_cdev];
        let read = || self.read(path.as_fd(), &pointers, self.at.cdev_references);
        let references = read().or_else(|_| {
            // A node is tied to its device by the first attempt to open it, even one that fails.
            drop(open(node, libc::O_NONBLOCK));
            read()
        })?;
        // One is the driver's own.
        Ok(references.saturating_sub(1))
    }

    /// Of the filesystem that `file` is on.
    pub fn superblock(&self, file: BorrowedFd<'_>) -> io::Result<SuperblockState> {
        let field = |at: i64| self.read(file, &[self.at.file_inode, self.at.inode_superblock], at);
        Ok(SuperblockState {
            mounts: field(self.at.superblock_active)?,
            has_failed: field(self.at.superblock_error)? != 0,
            // From Linux 6.6 the field is a short, with padding behind it.
            is_frozen: field(self.at.superblock_frozen)? != 0,
        })
    }

    /// Follows `pointers` from the kernel's `struct file`, and reads a field where they end.
    fn read(&self, file: BorrowedFd<'_>, pointers: &[i64], field: i64) -> io::Result<u32> {
        let slot = i64::from(file.as_raw_fd()) * size_of::<u64>() as i64;
        let mut steps = self.at.files.into_iter().chain([slot]).chain(pointers.iter().copied());
        let pointers = std::array::from_fn(|_| steps.next().unwrap_or(FieldPath::UNUSED));
        let path = FieldPath { pointers, field };
        let program = program_by_id(self.program)?;
        let mut run = TestRun {
            program: program.as_raw_fd() as u32,
            context_size: size_of_val(&path) as u32,
            context: &raw const path as u64,
            ..TestRun::default()
        };
        // SAFETY: the one pointer in `run` is to `path`, which is alive and only read.
        unsafe { bpf(PROG_TEST_RUN, &mut run)? };
        run.result.checked_sub(1).ok_or_else(|| io::Error::other("the probe could not read it"))
    }
}

pub(super) fn program_by_id(id: u32) -> io::Result<OwnedFd> {
    // SAFETY: this command reads only the id, and follows no pointer.
    let program = unsafe { bpf(PROG_GET_FD_BY_ID, &mut [id])? };
    // SAFETY: the kernel has just made this descriptor, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(program) })
}

fn open(node: &Text, flags: libc::c_int) -> io::Result<File> {
    File::options().read(true).custom_flags(flags | libc::O_NOCTTY).open(node.as_path())
}

/// # Safety
/// `attributes` must be a prefix of what `command` expects, with valid pointers.
pub(super) unsafe fn bpf<T>(command: libc::c_int, attributes: &mut T) -> io::Result<libc::c_int> {
    // SAFETY: the size is that of the buffer; the rest is the caller's promise.
    let result = unsafe {
        libc::syscall(libc::SYS_bpf, command, std::ptr::from_mut(attributes), size_of::<T>())
    };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as libc::c_int) }
}
