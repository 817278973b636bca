//! The kernel side. Rust has no CO-RE relocations, so every field is read at an offset that the
//! daemon takes from the running kernel's BTF and stores in a global before loading.

#![no_std]
#![no_main]
#![allow(unsafe_code)]

mod references;

use aya_ebpf::helpers::{bpf_get_current_task, bpf_ktime_get_boot_ns, bpf_probe_read_kernel};
use aya_ebpf::macros::{btf_tracepoint, fentry, fexit, map};
use aya_ebpf::maps::{PerCpuArray, RingBuf};
use aya_ebpf::programs::{BtfTracePointContext, FEntryContext, FExitContext};
use aya_ebpf::{EbpfContext, Global};
use aya_log_ebpf::warn;
use node_watcher_ebpf::{Event, FieldPath, TaskOffsets, kind};

/// The address of a kernel object. It is only ever read through `bpf_probe_read_kernel`.
type Address = u64;

#[unsafe(no_mangle)]
// SAFETY: a struct of integers, for which all zeros is a value.
static TASK: Global<TaskOffsets> = Global::new(unsafe { core::mem::zeroed() });

#[unsafe(no_mangle)]
static SUPERBLOCK_DEVICE: Global<u32> = Global::new(0);

#[unsafe(no_mangle)]
static MOUNT_SUPERBLOCK: Global<u32> = Global::new(0);

#[map]
static EVENTS: RingBuf = RingBuf::with_byte_size(1 << 20, 0);

/// Events that could not be delivered. A change tells the daemon to read /proc again.
#[map]
static LOST: PerCpuArray<u64> = PerCpuArray::with_max_entries(1, 0);

#[inline(always)]
fn read<T>(object: Address, offset: u32) -> Option<T> {
    // SAFETY: the helper checks the address, and every `T` used here is plain integers.
    unsafe { bpf_probe_read_kernel((object + u64::from(offset)) as *const T).ok() }
}

#[inline(always)]
fn count_loss() {
    if let Some(lost) = LOST.get_ptr_mut(0) {
        // SAFETY: the slot belongs to this CPU, and the verifier has checked the pointer.
        unsafe { *lost += 1 };
    }
}

#[inline(always)]
fn send(event: &Event) {
    if EVENTS.output::<Event>(event, 0).is_err() {
        count_loss();
    }
}

#[inline(always)]
fn finish<C: EbpfContext>(context: &C, result: Option<()>) -> i32 {
    if result.is_none() {
        count_loss();
        warn!(context, "a probe could not read kernel memory");
    }
    0
}

#[inline(always)]
fn describe(kind: u32, task: Address, at: &TaskOffsets) -> Option<Event> {
    let leader: Address = read(task, at.group_leader)?;
    Some(Event {
        kind,
        subject: read(task, at.tgid)?,
        time: read(leader, at.start_boottime)?,
        parent: 0,
        creator: 0,
        name: read(leader, at.comm)?,
    })
}

#[inline(always)]
fn leads(task: Address, at: &TaskOffsets) -> Option<bool> {
    Some(read::<u32>(task, at.pid)? == read::<u32>(task, at.tgid)?)
}

#[btf_tracepoint(function = "sched_process_fork")]
fn on_fork(context: BtfTracePointContext) -> i32 {
    finish(&context, fork(context.arg(0), context.arg(1)))
}

#[inline(always)]
fn fork(creator: Address, child: Address) -> Option<()> {
    let at = TASK.load();
    if leads(child, &at)? {
        let mut event = describe(kind::FORK, child, &at)?;
        if read::<Address>(child, at.cgroups)? != read::<Address>(creator, at.cgroups)? {
            event.kind = kind::FORK_INTO_CGROUP;
        }
        event.parent = read(read(child, at.real_parent)?, at.tgid)?;
        event.creator = read(creator, at.tgid)?;
        send(&event);
    }
    Some(())
}

#[btf_tracepoint(function = "sched_process_exec")]
fn on_exec(context: BtfTracePointContext) -> i32 {
    let event = describe(kind::EXEC, context.arg(0), &TASK.load());
    finish(&context, event.as_ref().map(send))
}

#[btf_tracepoint(function = "sched_process_exit")]
fn on_exit(context: BtfTracePointContext) -> i32 {
    finish(&context, exit(context.arg(0)))
}

#[inline(always)]
fn exit(task: Address) -> Option<()> {
    let at = TASK.load();
    // The leader may exit long before its threads do; the process ends with the last of them.
    if read::<u32>(read(task, at.signal)?, at.signal_live)? == 0 {
        send(&describe(kind::EXIT, task, &at)?);
    }
    Some(())
}

#[btf_tracepoint(function = "task_rename")]
fn on_rename(context: BtfTracePointContext) -> i32 {
    finish(&context, rename(context.arg(0), context.arg(1)))
}

#[inline(always)]
fn rename(task: Address, name: Address) -> Option<()> {
    let at = TASK.load();
    if leads(task, &at)? {
        let mut event = describe(kind::RENAME, task, &at)?;
        event.name = [0; 16];
        // SAFETY: the helper checks the address and writes within the buffer.
        unsafe {
            aya_ebpf::helpers::bpf_probe_read_kernel_str_bytes(name as *const u8, &mut event.name)
                .ok()?;
        }
        send(&event);
    }
    Some(())
}

#[btf_tracepoint(function = "cgroup_attach_task")]
fn on_move(context: BtfTracePointContext) -> i32 {
    let event = describe(kind::MOVE, context.arg(2), &TASK.load());
    finish(&context, event.as_ref().map(send))
}

/// The daemon never loads it. The benchmark attaches it to the same hooks, as a baseline.
#[btf_tracepoint(function = "sched_process_fork")]
fn on_nothing(_: BtfTracePointContext) -> i32 {
    0
}

#[fexit(function = "generic_shutdown_super")]
fn on_superblock_end(context: FExitContext) -> i32 {
    finish(&context, superblock(kind::SUPERBLOCK_END, context.arg(0)))
}

#[fentry(function = "security_sb_kern_mount")]
fn on_mount(context: FEntryContext) -> i32 {
    finish(&context, superblock(kind::MOUNT, context.arg(0)))
}

#[fentry(function = "security_sb_umount")]
fn on_unmount(context: FEntryContext) -> i32 {
    const MNT_DETACH: u32 = 2;
    if context.arg::<u32>(1) & MNT_DETACH == 0 {
        return 0;
    }
    let detached = read(context.arg(0), MOUNT_SUPERBLOCK.load());
    finish(&context, detached.and_then(|it| superblock(kind::LAZY_UNMOUNT, it)))
}

#[inline(always)]
fn superblock(kind: u32, superblock: Address) -> Option<()> {
    send(&Event {
        kind,
        subject: read(superblock, SUPERBLOCK_DEVICE.load())?,
        // SAFETY: the helper takes no arguments.
        time: unsafe { bpf_ktime_get_boot_ns() },
        parent: 0,
        creator: (aya_ebpf::helpers::bpf_get_current_pid_tgid() >> 32) as u32,
        name: [0; 16],
    });
    Some(())
}

/// Never attached: a worker runs this with `BPF_PROG_TEST_RUN`, to read a counter of an object
/// that it has open. Returns the field's value plus one, or 0 when it cannot be read.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
extern "C" fn read_field(path: &FieldPath) -> u32 {
    follow(path).map_or(0, |value| value.wrapping_add(1))
}

#[inline(always)]
fn follow(path: &FieldPath) -> Option<u32> {
    // SAFETY: the helper takes no arguments.
    let mut object: Address = unsafe { bpf_get_current_task() };
    // The verifier lets a program read its arguments only at constant offsets.
    let [a, b, c, d, e, f, g] = path.pointers;
    for offset in [a, b, c, d, e, f, g] {
        if offset != FieldPath::UNUSED {
            object = read(object.wrapping_add_signed(offset), 0)?;
        }
    }
    read(object.wrapping_add_signed(path.field), 0)
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "license")]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
