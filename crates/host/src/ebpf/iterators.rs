//! Reads the iterators that list what every process refers to. Linux has all three from 5.12 on.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use bytemuck::Zeroable;
use nix::libc;

use super::btf::{Btf, BtfError};
use super::layout::{Reference, ReferenceOffsets};
use super::reader::{bpf, program_by_id};

const LINK_CREATE: libc::c_int = 28;
const ITER_CREATE: libc::c_int = 33;
const TRACE_ITER: u32 = 28;

/// Each program, with what it walks.
pub(super) const PROGRAMS: [(&str, &str); 3] =
    [("each_task", "task"), ("each_file", "task_file"), ("each_mapping", "task_vma")];

pub(super) fn offsets(btf: &Btf) -> Result<ReferenceOffsets, BtfError> {
    // A kernel without this field (before 6.1.8) crashes if a task exits while its mappings are walked.
    btf.offset("bpf_iter_seq_task_vma_info", "mm")?;
    let dentry = btf.offset("path", "dentry")?;
    Ok(ReferenceOffsets {
        task_tgid: btf.offset("task_struct", "tgid")?,
        task_fs: btf.offset("task_struct", "fs")?,
        task_memory: btf.offset("task_struct", "mm")?,
        task_namespaces: btf.offset("task_struct", "nsproxy")?,
        mount_namespace: btf.offset("nsproxy", "mnt_ns")?,
        fs_working_dentry: btf.offset("fs_struct", "pwd")? + dentry,
        fs_root_dentry: btf.offset("fs_struct", "root")? + dentry,
        dentry_inode: btf.offset("dentry", "d_inode")?,
        memory_program: btf.offset("mm_struct", "exe_file")?,
        mapping_file: btf.offset("vm_area_struct", "vm_file")?,
        file_inode: btf.offset("file", "f_inode")?,
        inode_superblock: btf.offset("inode", "i_sb")?,
        inode_mode: btf.offset("inode", "i_mode")?,
        inode_device: btf.offset("inode", "i_rdev")?,
        superblock_device: btf.offset("super_block", "s_dev")?,
    })
}

/// Runs the iterator whose program has this id.
pub(super) fn walk(program: u32, mut visit: impl FnMut(&Reference)) -> io::Result<()> {
    let program = program_by_id(program)?;
    // SAFETY: these commands read descriptors and flags, and follow no pointer. The kernel has just
    // made each descriptor that they return, and nothing else owns it.
    let iterator = unsafe {
        let link = bpf(LINK_CREATE, &mut [program.as_raw_fd() as u32, 0, TRACE_ITER, 0])?;
        let link = OwnedFd::from_raw_fd(link);
        File::from_raw_fd(bpf(ITER_CREATE, &mut [link.as_raw_fd() as u32, 0])?)
    };
    let (mut records, mut reference) =
        (BufReader::with_capacity(1 << 16, iterator), Reference::zeroed());
    loop {
        match records.read_exact(bytemuck::bytes_of_mut(&mut reference)) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(()),
            read => read?,
        }
        visit(&reference);
    }
}
