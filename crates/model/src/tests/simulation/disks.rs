//! The machine's block devices: each disk's paths, the mapping on it, and the fences.

use facts::device::{BlockDevice, DeviceNumber};
use facts::process::ProcessId;
use facts::text::Text;

use crate::storage::mounts::Storage;
use crate::storage::stack::{Mapping, MappingKind, Stack};
use crate::time::BootTime;

#[derive(Clone, Debug)]
pub struct Fence {
    pub process: ProcessId,
    pub devices: Vec<BlockDevice>,
}

#[derive(Clone, Debug, Default)]
pub struct Disk {
    number: u32,
    /// The last diskseq that one of its devices was given.
    diskseq: u64,
    pub serial: Text,
    /// One device, or twins.
    pub paths: Vec<BlockDevice>,
    /// Its filesystem is on a logical volume.
    pub is_stacked: bool,
    /// That volume, while it is active.
    pub mapping: Option<BlockDevice>,
    /// The device that is mounted, or last was.
    pub device: BlockDevice,
    pub is_mounted: bool,
    /// Since when something that no scan finds has had it open. No fence prevents that.
    pub pinned: Option<BootTime>,
    pub is_claimed: bool,
    pub fences: Vec<Fence>,
}

impl Disk {
    pub fn new(number: u32, is_stacked: bool) -> Self {
        let diskseq = 1000 * u64::from(number + 1);
        let mut disk = Self { number, diskseq, is_stacked, ..Self::default() };
        disk.attach(true);
        disk
    }

    fn new_device(&mut self, name: &str, major: u32) -> BlockDevice {
        self.diskseq += 1;
        let major = major + self.number;
        BlockDevice {
            path: Text::new(format!("/dev/{name}{major}")),
            number: DeviceNumber { major, minor: 0 },
            diskseq: Some(self.diskseq),
            ..BlockDevice::default()
        }
    }

    /// Its devices cease to exist, and it or another disk gets the same device number.
    pub fn attach(&mut self, is_another: bool) {
        self.paths = vec![self.new_device("d", 1)];
        if is_another {
            self.serial = Text::new(format!("serial{}", self.diskseq));
        }
        (self.mapping, self.fences) = (None, Vec::new());
        self.activate();
        self.device = self.mapping.clone().unwrap_or(self.paths[0].clone());
    }

    pub fn add_twin(&mut self) {
        if self.paths.len() == 1 {
            let twin = self.new_device("d", 3);
            self.paths.push(twin);
        }
    }

    pub fn fence_over(&self, device: &BlockDevice) -> Option<&Fence> {
        self.fences.iter().find(|fence| fence.devices.contains(device))
    }

    fn unfenced(&self, devices: &[BlockDevice]) -> Option<BlockDevice> {
        devices.iter().find(|it| self.fence_over(it).is_none()).cloned()
    }

    /// Returns whether the filesystem's device exists afterwards.
    pub fn activate(&mut self) -> bool {
        if self.is_stacked && self.mapping.is_none() && self.unfenced(&self.paths).is_some() {
            let wwid = Some(Text::new(format!("LVM-{}", self.serial)));
            self.mapping = Some(BlockDevice { wwid, ..self.new_device("dm-", 5) });
        }
        !self.is_stacked || self.mapping.is_some()
    }

    /// By any device that no fence has. Returns whether it is mounted afterwards.
    pub fn mount(&mut self) -> bool {
        let ways = if self.is_stacked { self.mapping.as_slice() } else { &self.paths };
        if let Some(device) = self.unfenced(ways).filter(|_| !self.is_mounted) {
            (self.device, self.is_mounted) = (device, true);
        }
        self.is_mounted
    }

    pub fn is_in_use(&self) -> bool {
        self.is_mounted || self.pinned.is_some()
    }

    pub fn devices(&self) -> impl Iterator<Item = &BlockDevice> {
        self.paths.iter().chain(&self.mapping)
    }

    /// By a device that still exists, or by the serial that was recorded.
    pub fn carries(&self, storage: &Storage) -> bool {
        self.devices().any(|it| storage.devices.contains(it))
            || storage.disks.iter().any(|it| it.serial.as_ref() == Some(&self.serial))
    }

    pub fn describe(&self) -> facts::disk::Disk {
        let (serial, paths) = (Some(self.serial.clone()), self.paths.clone());
        facts::disk::Disk { serial, paths, ..facts::disk::Disk::default() }
    }

    pub fn stack(&self) -> Stack {
        let mapping = |device: &BlockDevice| Mapping {
            device: device.clone(),
            beneath: self.paths[..1].to_vec(),
            kind: MappingKind::Lvm { volume: "group/data".into() },
            reopens: true,
        };
        Stack {
            disks: vec![self.describe()],
            members: self.devices().cloned().collect(),
            mappings: self.mapping.iter().map(mapping).collect(),
            has_swap: false,
        }
    }
}
