//! The UUIDs of the filesystems on disks. Clones share theirs.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use facts::device::BlockDevice;
use facts::text::Text;
use model::storage::mounts::Storage;
use model::storage::stack::AttachedDisk;

use super::index::Index;
use super::{identity, layers};
use crate::devices;

/// What a device's own superblock says.
pub struct Superblock {
    pub uuid: Text,
    /// The filesystem was not shut down cleanly, or has recorded errors. Known only for ext4.
    pub damaged: bool,
}

pub fn superblock(device: &File) -> Option<Superblock> {
    let mut start = vec![0; 0x1_0050];
    device.read_exact_at(&mut start, 0).ok()?;
    let (uuid, damaged) = if start.starts_with(b"XFSB") {
        (32, false)
    } else if start[0x1_0040..].starts_with(b"_BHRfS_M") {
        (0x1_0020, false)
    } else if start[0x438..].starts_with(&[0x53, 0xef]) {
        let (state, needs_recovery) = (start[0x43a], start[0x460] & 0x4 != 0);
        (0x468, state & 0x3 != 0x1 || needs_recovery)
    } else {
        return None;
    };
    let groups = [0..4, 4..6, 6..8, 8..10, 10..16].map(|group| hex::encode(&start[uuid..][group]));
    Some(Superblock { uuid: Text::new(groups.join("-")), damaged })
}

pub fn recorded(device: &BlockDevice) -> Option<Text> {
    identity::udev(device, "E:ID_FS_UUID=").pop()
}

fn has_udev() -> bool {
    Path::new("/run/udev/data").exists()
}

/// Each device that has a UUID. Where udev keeps no record, only live filesystems are looked at:
/// opening an idle device could spoil someone's proof.
fn all() -> Vec<(BlockDevice, Text)> {
    if has_udev() {
        return devices::all().filter_map(|it| recorded(&it).map(|uuid| (it, uuid))).collect();
    }
    let read = |device: BlockDevice| {
        let uuid = superblock(&File::open(device.path.as_path()).ok()?)?.uuid;
        Some((device, uuid))
    };
    devices::live_filesystems().into_iter().flat_map(|it| it.devices).filter_map(read).collect()
}

fn carriers_of(uuid: &Text) -> Vec<BlockDevice> {
    // Only udev's records show when a UUID has changed, which an index needs.
    if !has_udev() {
        return all().into_iter().filter(|(_, other)| other == uuid).map(|(it, _)| it).collect();
    }
    let list = || all().into_iter().map(|(device, uuid)| (uuid, device.number)).collect();
    let numbers = Index::current("uuids", list).related([uuid], BTreeSet::new());
    let devices = numbers.into_iter().filter_map(devices::by_number);
    devices.filter(|it| recorded(it).as_ref() == Some(uuid)).collect()
}

fn whole_disks_beneath(device: BlockDevice) -> impl Iterator<Item = BlockDevice> {
    layers::downwards(&[device]).into_iter().filter(|it| layers::beneath(it).is_empty())
}

/// The instance names of other disks that carry a filesystem with the volume's UUID.
pub fn clones_of(storage: &Storage) -> Vec<Text> {
    let Some(uuid) = &storage.uuid else { return Vec::new() };
    let paths = carriers_of(uuid).into_iter().flat_map(whole_disks_beneath);
    let others = paths.filter(|path| !storage.disks.iter().any(|disk| disk.has(path)));
    let names: BTreeSet<Text> = others.map(|it| it.instance()).collect();
    names.into_iter().collect()
}

/// Every disk that is attached now, with the UUIDs on it.
pub fn attached() -> Vec<AttachedDisk> {
    let mut disks: Vec<AttachedDisk> = identity::attached()
        .into_iter()
        .map(|disk| AttachedDisk { disk, uuids: Vec::new() })
        .collect();
    for (device, uuid) in all() {
        for path in whole_disks_beneath(device) {
            let carrier = disks.iter_mut().find(|it| it.disk.paths.contains(&path));
            carrier.into_iter().for_each(|it| it.uuids.push(uuid.clone()));
        }
    }
    disks
}
