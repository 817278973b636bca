//! Asks the kernel how many times a block device is open.
//!
//! The program has to run in the process that holds the device, which is a worker. A worker
//! inherits no descriptors, so it finds the program by its id.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use nix::libc;
use serde::{Deserialize, Serialize};

use crate::model::storage::DeviceNumber;

const PROG_TEST_RUN: libc::c_int = 10;
const PROG_GET_FD_BY_ID: libc::c_int = 13;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct OpenerCounter(u32);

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

impl OpenerCounter {
    pub(super) fn new(program_id: u32) -> Self {
        Self(program_id)
    }

    /// The count includes `device` itself.
    pub fn count(self, device: BorrowedFd<'_>, number: DeviceNumber) -> io::Result<u32> {
        // SAFETY: this command reads only the id, and follows no pointer.
        let program = unsafe { bpf(PROG_GET_FD_BY_ID, &mut [self.0])? };
        // SAFETY: the kernel has just made this descriptor, and nothing else owns it.
        let program = unsafe { OwnedFd::from_raw_fd(program) };
        let arguments = [device.as_raw_fd() as u64, u64::from(number.major << 20 | number.minor)];
        let mut run = TestRun {
            program: program.as_raw_fd() as u32,
            context_size: size_of_val(&arguments) as u32,
            context: arguments.as_ptr() as u64,
            ..TestRun::default()
        };
        // SAFETY: the one pointer in `run` is to `arguments`, which is alive and only read.
        unsafe { bpf(PROG_TEST_RUN, &mut run)? };
        match run.result {
            0 => Err(io::Error::other("the probe could not find the device")),
            count => Ok(count),
        }
    }
}

/// # Safety
/// `attributes` must be a prefix of what `command` expects, with valid pointers.
unsafe fn bpf<T>(command: libc::c_int, attributes: &mut T) -> io::Result<libc::c_int> {
    // SAFETY: the size is that of the buffer; the rest is the caller's promise.
    let result = unsafe {
        libc::syscall(libc::SYS_bpf, command, std::ptr::from_mut(attributes), size_of::<T>())
    };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as libc::c_int) }
}
