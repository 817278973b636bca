//! Exclusive claims on a volume's devices, by the proof itself or by a fence, and their flush.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Result, bail, ensure};
use facts::device::{BlockDevice, DeviceNumber};
use facts::process::{Pid, ProcessId};
use nix::errno::Errno;
use nix::fcntl::OFlag;

use super::references::open_devices;
use crate::{devices, fence, procfs, writeback};

pub struct Fence {
    pub process: ProcessId,
    pub devices: Vec<DeviceNumber>,
}

impl Fence {
    /// None if that process is no fence, or is one no more.
    pub fn of(pid: Pid) -> Option<Self> {
        let fence = Self { process: fence::identify(pid)?, devices: open_devices(pid) };
        Some(fence).filter(|it| !it.devices.is_empty())
    }

    pub fn over(device: &BlockDevice) -> Option<Self> {
        let pids = procfs::pids(Path::new("/proc")).ok()?;
        pids.into_iter().filter_map(Self::of).find(|fence| fence.covers(device))
    }

    /// A claim on a whole disk keeps its partitions from being claimed too.
    pub fn covers(&self, device: &BlockDevice) -> bool {
        self.devices.contains(&device.number)
            || devices::disk_of(device).is_some_and(|disk| self.devices.contains(&disk.number))
    }
}

/// What has come of an attempt to open a device.
pub enum Opened {
    File(File),
    /// A filesystem, a stacked device, swap or another exclusive opener has it.
    Busy,
    /// The device exists, and nobody can open it.
    Offline,
}

#[derive(Default)]
pub struct Claims {
    /// Kept to the end, so that nothing can mount the volume while it is looked at.
    pub files: Vec<File>,
    /// The device of each.
    pub claimed: Vec<BlockDevice>,
    /// The devices that fences have claimed for us.
    pub fenced: Vec<BlockDevice>,
    pub fences: Vec<Fence>,
    pub has_offline: bool,
}

/// What flushing a volume's devices has shown.
pub struct Flush {
    pub failed: bool,
    /// How many sectors have been written to them.
    pub sectors: Option<u64>,
}

impl Claims {
    /// Returns false if something else has one of the devices.
    pub fn take(&mut self, devices: &[BlockDevice]) -> Result<bool> {
        for device in devices {
            if !self.fences.iter().any(|fence| fence.covers(device)) {
                match open(device, OFlag::O_EXCL)? {
                    Opened::File(file) => {
                        self.files.push(file);
                        self.claimed.push(device.clone());
                        continue;
                    }
                    Opened::Offline => {
                        self.has_offline = true;
                        continue;
                    }
                    Opened::Busy => match Fence::over(device) {
                        Some(fence) => self.fences.push(fence),
                        None => return Ok(false),
                    },
                }
            }
            self.fenced.push(device.clone());
        }
        Ok(true)
    }

    /// A device for each open that is ours.
    pub fn ours(&self) -> Vec<DeviceNumber> {
        let fenced = self.fences.iter().flat_map(|fence| fence.devices.clone());
        self.claimed.iter().map(|device| device.number).chain(fenced).collect()
    }

    /// The fence that has all of the devices.
    pub fn existing_fence(&self) -> Option<ProcessId> {
        match self.fences.as_slice() {
            [fence] if self.claimed.is_empty() && !self.has_offline => Some(fence.process),
            _ => None,
        }
    }

    /// The kernel writes a device's pages back at its last close, and ours comes after anyone's.
    /// With `is_fencing` the disk's own cache is flushed too, unless nothing has been written
    /// since `before`.
    pub fn flush(&self, is_fencing: bool, before: Option<u64>) -> Result<Flush> {
        let mut others = Vec::new();
        for device in &self.fenced {
            match open(device, OFlag::empty())? {
                Opened::File(file) => others.push(file),
                // No write is known since its last flush, and it takes none now.
                Opened::Offline if before.is_some() => {}
                Opened::Offline => {
                    let error = anyhow::Error::new(io::Error::from(Errno::EIO));
                    return Err(
                        error.context(format!("{} is offline, and not flushed", device.path))
                    );
                }
                Opened::Busy => bail!("{} cannot be opened to be flushed", device.path),
            }
        }
        let files = || self.files.iter().chain(&others);
        let mut failed = files().filter(|file| writeback::write_pages(file).is_err()).count() > 0;
        let sectors = self.claimed.iter().chain(&self.fenced).map(sectors_written).sum();
        if !is_fencing {
            return Ok(Flush { failed, sectors: None });
        }
        if !self.files.is_empty() || sectors != before || before.is_none() {
            failed |= files().filter(|file| file.sync_all().is_err()).count() > 0;
        }
        Ok(Flush { failed, sectors })
    }
}

fn sectors_written(device: &BlockDevice) -> Option<u64> {
    devices::attribute(&devices::sysfs(device.number), "stat")?
        .split_whitespace()
        .nth(6)?
        .parse()
        .ok()
}

fn open(device: &BlockDevice, flags: OFlag) -> Result<Opened> {
    let flags = flags | OFlag::O_NONBLOCK | OFlag::O_NOCTTY;
    let path = &device.path;
    let file = match File::options().read(true).custom_flags(flags.bits()).open(path.as_path()) {
        Ok(file) => file,
        Err(error) if error.kind() == io::ErrorKind::ResourceBusy => return Ok(Opened::Busy),
        Err(error) if error.raw_os_error() == Some(Errno::ENXIO as i32) && is_offline(device) => {
            return Ok(Opened::Offline);
        }
        Err(error) => return Err(anyhow::Error::new(error).context(format!("cannot open {path}"))),
    };
    // While it is open its number cannot be reused, so sysfs now speaks of this descriptor.
    let node = file.metadata()?;
    let same = node.file_type().is_block_device() && devices::number(node.rdev()) == device.number;
    ensure!(same && devices::exists(device)?, "{path} is no longer the same device");
    Ok(Opened::File(file))
}

/// A device that is being removed refuses an open in the same way.
fn is_offline(device: &BlockDevice) -> bool {
    let disk = devices::disk_of(device).map_or(device.number, |it| it.number);
    devices::attribute(&devices::sysfs(disk), "device/state")
        .is_some_and(|it| it.ends_with("offline"))
}
