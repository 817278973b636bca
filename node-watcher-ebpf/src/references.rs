//! Iterators that write one record for each thing that a process refers to. They are attached to
//! nothing: a worker reads them.

use aya_ebpf::Global;
use aya_ebpf::helpers::generated::bpf_seq_write;
use node_watcher_ebpf::{Reference, ReferenceOffsets};

use crate::{Address, read};

#[unsafe(no_mangle)]
// SAFETY: a struct of integers, for which all zeros is a value.
static REFERENCE: Global<ReferenceOffsets> = Global::new(unsafe { core::mem::zeroed() });

/// What every iterator over tasks is called with. Null pointers end the walk.
#[repr(C)]
struct Context<Item> {
    /// Its first field is the file that is being read.
    meta: *const Address,
    task: Address,
    item: Item,
}

#[inline(always)]
fn pointer(object: Address, offset: u32) -> Option<Address> {
    read(object, offset).filter(|it| *it != 0)
}

#[inline(always)]
fn write<Item>(context: &Context<Item>, reference: &Reference) {
    // SAFETY: the verifier has checked `meta`, and the length is that of the record.
    unsafe {
        let size = size_of::<Reference>() as u32;
        bpf_seq_write(*context.meta as *mut _, core::ptr::from_ref(reference).cast(), size);
    }
}

/// What cannot be read is left zero, which is no filesystem that the reader knows.
#[inline(always)]
fn write_inode<Item>(
    context: &Context<Item>,
    process: u32,
    inode: Option<Address>,
    at: &ReferenceOffsets,
) {
    let Some(inode) = inode else { return };
    let superblock = pointer(inode, at.inode_superblock);
    let reference = Reference {
        process,
        filesystem: superblock.and_then(|it| read(it, at.superblock_device)).unwrap_or(0),
        mode: read::<u16>(inode, at.inode_mode).unwrap_or(0).into(),
        device: read(inode, at.inode_device).unwrap_or(0),
        namespace: 0,
    };
    write(context, &reference);
}

#[inline(always)]
fn process<Item>(context: &Context<Item>, at: &ReferenceOffsets) -> Option<u32> {
    let task = context.task;
    if task == 0 { None } else { read(task, at.task_tgid) }
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task")]
extern "C" fn each_task(context: &Context<()>) -> i32 {
    let (at, task) = (REFERENCE.load(), context.task);
    let Some(process) = process(context, &at) else { return 0 };
    if let Some(fs) = pointer(task, at.task_fs) {
        let inode = |dentry: u32| pointer(pointer(fs, dentry)?, at.dentry_inode);
        write_inode(context, process, inode(at.fs_working_dentry), &at);
        write_inode(context, process, inode(at.fs_root_dentry), &at);
    }
    let program = pointer(task, at.task_memory).and_then(|it| pointer(it, at.memory_program));
    write_inode(context, process, program.and_then(|it| pointer(it, at.file_inode)), &at);
    if let Some(namespace) =
        pointer(task, at.task_namespaces).and_then(|it| pointer(it, at.mount_namespace))
    {
        write(context, &Reference { process, filesystem: 0, mode: 0, device: 0, namespace });
    }
    0
}

/// Its item is the descriptor's number, and the file.
#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task_file")]
extern "C" fn each_file(context: &Context<[Address; 2]>) -> i32 {
    let (at, file) = (REFERENCE.load(), context.item[1]);
    if let Some(process) = process(context, &at).filter(|_| file != 0) {
        write_inode(context, process, pointer(file, at.file_inode), &at);
    }
    0
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task_vma")]
extern "C" fn each_mapping(context: &Context<Address>) -> i32 {
    let (at, mapping) = (REFERENCE.load(), context.item);
    if let Some(process) = process(context, &at).filter(|_| mapping != 0) {
        let file = pointer(mapping, at.mapping_file);
        write_inode(context, process, file.and_then(|it| pointer(it, at.file_inode)), &at);
    }
    0
}
