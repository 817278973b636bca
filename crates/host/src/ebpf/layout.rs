//! What the probes and the daemon must agree on: the layout of an event, and the kernel
//! offsets that the daemon looks up for the probes.

use bytemuck::{Pod, Zeroable};

/// Values of [`Event::kind`].
pub mod kind {
    /// A new process. Threads are not reported.
    pub const FORK: u32 = 1;
    /// A new process that was born outside its parent's cgroup (`CLONE_INTO_CGROUP`).
    pub const FORK_INTO_CGROUP: u32 = 2;
    /// A process runs a new program.
    pub const EXEC: u32 = 3;
    /// The last thread of a process is exiting.
    pub const EXIT: u32 = 4;
    /// A process changed its name.
    pub const RENAME: u32 = 5;
    /// A process was moved to another cgroup.
    pub const MOVE: u32 = 6;
    /// A superblock has been shut down.
    pub const SUPERBLOCK_END: u32 = 7;
    /// A process has mounted a filesystem.
    pub const MOUNT: u32 = 8;
    /// A process is lazily unmounting a filesystem.
    pub const LAZY_UNMOUNT: u32 = 9;
}

/// One record in the ring buffer.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Event {
    /// One of [`kind`].
    pub kind: u32,
    /// The process id, or a superblock's device number in the kernel's encoding.
    pub subject: u32,
    /// Nanoseconds since boot: when the process started, or when the superblock's event was.
    pub time: u64,
    /// For a fork, the parent's process id.
    pub parent: u32,
    /// The process that mounted, unmounted or forked. It is not the parent under `CLONE_PARENT`.
    pub creator: u32,
    /// The process name, padded with zeros.
    pub name: [u8; 16],
}

/// Byte offsets into kernel structures for the process probes.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct TaskOffsets {
    pub pid: u32,
    pub tgid: u32,
    pub start_boottime: u32,
    pub real_parent: u32,
    pub group_leader: u32,
    pub comm: u32,
    pub cgroups: u32,
    pub signal: u32,
    /// `signal_struct.live`
    pub signal_live: u32,
}

/// The way from the running task to a 32-bit field, as byte offsets.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct FieldPath {
    /// Each is that of a pointer, within the object that the one before has led to.
    pub pointers: [i64; 7],
    pub field: i64,
}

impl FieldPath {
    /// Fills up `pointers`.
    pub const UNUSED: i64 = i64::MIN;
}

/// One record of the iterators: something that a process has open, mapped or under its feet.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Reference {
    pub process: u32,
    /// The device number of the file's superblock, in the kernel's encoding.
    pub filesystem: u32,
    pub mode: u32,
    /// What it stands for, if it is a device node.
    pub device: u32,
    /// If this is not zero, the record is about no file, and this tells its mount namespace from others.
    pub namespace: u64,
}

/// Byte offsets into kernel structures for the iterators.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct ReferenceOffsets {
    pub task_tgid: u32,
    pub task_fs: u32,
    pub task_memory: u32,
    pub task_namespaces: u32,
    pub mount_namespace: u32,
    pub fs_working_dentry: u32,
    pub fs_root_dentry: u32,
    pub dentry_inode: u32,
    pub memory_program: u32,
    pub mapping_file: u32,
    pub file_inode: u32,
    pub inode_superblock: u32,
    pub inode_mode: u32,
    pub inode_device: u32,
    pub superblock_device: u32,
}
