//! Which block devices lie on which: partitions, device-mapper, md, bcache and loop devices.

use std::path::Path;

use facts::device::BlockDevice;

use crate::devices::{self, attribute};

/// The block device behind a loop device. One that is named outside /dev, as kubelet names a raw
/// volume, belongs to whoever set it up: such a loop device is a holder and no layer.
fn behind_loop(device: &BlockDevice) -> Option<BlockDevice> {
    let file = attribute(&devices::sysfs(device.number), "loop/backing_file")?;
    devices::by_node(Some(Path::new(&file)).filter(|path| path.starts_with("/dev"))?)
}

/// What a device lies directly on.
pub fn beneath(device: &BlockDevice) -> Vec<BlockDevice> {
    let one = devices::disk_of(device).or_else(|| behind_loop(device));
    one.into_iter().chain(devices::stacked_under(device)).collect()
}

/// The devices, and all that they lie on.
pub fn downwards(devices: &[BlockDevice]) -> Vec<BlockDevice> {
    closure(devices, beneath)
}

/// The devices, and all that lies on them.
pub fn upwards(devices: &[BlockDevice]) -> Vec<BlockDevice> {
    let loops = Loops::read();
    closure(devices, |device| loops.above(device))
}

/// Whether the device is a whole disk with no multipath map, so that a claim on it is one on the disk.
pub fn is_plain_disk(device: &BlockDevice) -> bool {
    beneath(device).is_empty() && devices::or_its_map(device) == *device
}

/// `start`, and all that `next` leads to from there, each once.
pub fn closure(
    start: &[BlockDevice],
    next: impl Fn(&BlockDevice) -> Vec<BlockDevice>,
) -> Vec<BlockDevice> {
    let mut found: Vec<BlockDevice> = Vec::new();
    let mut waiting = std::collections::VecDeque::from(start.to_vec());
    while let Some(device) = waiting.pop_front() {
        if !found.contains(&device) {
            waiting.extend(next(&device));
            found.push(device);
        }
    }
    found
}

/// Whether two loop devices on one device may have bytes in common.
pub fn loops_overlap(one: &BlockDevice, other: &BlockDevice) -> bool {
    let range = |device: &BlockDevice| {
        let read = |name| attribute(&devices::sysfs(device.number), name)?.parse::<u64>().ok();
        let start = read("loop/offset")?;
        Some(start..start + 512 * read("size")?)
    };
    range(one).zip(range(other)).is_none_or(|(a, b)| a.start < b.end && b.start < a.end)
}

/// The loop devices on block devices, which sysfs does not list among a device's holders.
#[derive(Default)]
pub struct Loops(Vec<(BlockDevice, BlockDevice)>);

impl Loops {
    pub fn read() -> Self {
        let loops = devices::loops().into_iter();
        Self(loops.filter_map(|(it, _)| Some((behind_loop(&it)?, it))).collect())
    }

    pub fn on<'a>(&'a self, device: &'a BlockDevice) -> impl Iterator<Item = &'a BlockDevice> {
        self.0.iter().filter(move |(behind, _)| behind == device).map(|(_, it)| it)
    }

    /// What lies directly on a device.
    pub fn above(&self, device: &BlockDevice) -> Vec<BlockDevice> {
        let stacked = devices::partitions(device).into_iter().chain(devices::stacked_on(device));
        stacked.chain(self.on(device).cloned()).collect()
    }
}
