//! What backs each loop device. sysfs gives only a path, which a lazy unmount makes useless.

#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::AsRawFd;

use facts::device::{BlockDevice, DeviceNumber};

use crate::devices;

/// The kernel's `loop_info64`, of which only the device numbers matter here.
#[repr(C)]
struct Status {
    filesystem: u64,
    inode: u64,
    device: u64,
    rest: [u64; 26],
}

nix::ioctl_read_bad!(get_status, 0x4c05, Status);

/// The filesystem that the backing file is on, and the device that it stands for, if any.
pub fn backing(device: &BlockDevice) -> Option<(DeviceNumber, Option<DeviceNumber>)> {
    let file = File::open(device.path.as_path()).ok()?;
    let mut status = Status { filesystem: 0, inode: 0, device: 0, rest: [0; 26] };
    // SAFETY: LOOP_GET_STATUS64 writes 232 bytes, which is the size of `status`.
    unsafe { get_status(file.as_raw_fd(), &raw mut status) }.ok()?;
    let device = (status.device != 0).then(|| devices::number(status.device));
    Some((devices::number(status.filesystem), device))
}
