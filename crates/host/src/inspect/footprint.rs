//! Everything by which a use of one volume can be recognised.

use std::collections::BTreeSet;
use std::path::Path;

use facts::device::{BlockDevice, DeviceNumber};
use model::storage::inspection::Subject;
use model::storage::mounts::{Mount, MountId, Storage};

use super::openers::Ways;
use super::references::Place;
use super::scan::Scan;
use crate::disks::{identity, layers};
use crate::{devices, mounts};

pub struct Footprint {
    /// Its devices, and their partitions. Of whole disks, also all that is stacked on them.
    pub inner: Vec<BlockDevice>,
    /// What those lie on.
    pub lower: Vec<BlockDevice>,
    /// A raw open of any of these reaches the volume.
    raw: BTreeSet<DeviceNumber>,
    generic: BTreeSet<DeviceNumber>,
    pub filesystems: BTreeSet<DeviceNumber>,
    mounts: BTreeSet<MountId>,
}

/// The devices that a volume is proven on.
pub fn devices_of(subject: &Subject) -> Vec<BlockDevice> {
    let Storage { devices, disks, .. } = &subject.storage;
    let mut own: Vec<BlockDevice> = Vec::new();
    for device in devices.iter().flat_map(|it| identity::instances(it, disks)) {
        let device = if subject.is_disks { device } else { devices::or_its_map(&device) };
        if !own.contains(&device) {
            own.push(device);
        }
    }
    own
}

impl Footprint {
    pub fn of(subject: &Subject, scan: &Scan) -> Self {
        // While it is mounted, whoever uses a twin is no reason for its unmount to fail.
        let Storage { devices: recorded, disks, .. } = &subject.storage;
        let ways = match subject.points.is_empty() {
            true => Ways::to(devices_of(subject), disks),
            false => Ways::to(recorded.iter().map(devices::or_its_map).collect(), &[]),
        };
        let mut inner = match subject.is_disks {
            true => layers::upwards(&ways.own),
            false => layers::closure(&ways.own, devices::partitions),
        };
        // A filesystem outlives its device, and keeps its number from being given to another.
        inner.extend(recorded.iter().filter(|it| !devices::sysfs(it.number).exists()).cloned());
        let outer = ways.lower.iter();
        let numbers = || inner.iter().map(|device| device.number);
        // An anonymous number is given to the next filesystem as soon as this one has ended.
        let witness = subject.storage.witness.as_ref();
        let lives = !subject.superblock_ended
            && witness.map_or(subject.watched, |it| it.as_path().exists());
        let anonymous = subject.storage.filesystem.filter(|_| lives || !subject.points.is_empty());
        Self {
            raw: numbers().chain(outer.map(|device| device.number)).collect(),
            generic: ways.generic_nodes().iter().map(|node| node.number).collect(),
            filesystems: numbers().chain(anonymous).chain(btrfs_numbers(&inner, scan)).collect(),
            mounts: subject.mounts.iter().copied().collect(),
            inner,
            lower: ways.lower,
        }
    }

    pub fn has_device(&self, place: &Place) -> bool {
        place.device.is_some_and(|device| self.raw.contains(&device))
            || place.generic.is_some_and(|node| self.generic.contains(&node))
    }

    pub fn has_file(&self, place: &Place) -> bool {
        self.filesystems.contains(&place.filesystem)
            || place.mount.is_some_and(|mount| self.mounts.contains(&mount))
    }

    pub fn has_mount(&self, mount: &Mount) -> bool {
        let on_member = || {
            let devices = mounts::identify(mount).map(|it| it.devices).unwrap_or_default();
            devices.iter().any(|device| self.inner.contains(device))
        };
        self.filesystems.contains(&mount.filesystem)
            || mount.fstype.as_str() == "btrfs" && on_member()
    }
}

/// btrfs gives each subvolume an anonymous number that no table lists. `statfs` ties one to its
/// filesystem: the first word of the id that it reports is folded from the filesystem's UUID.
fn btrfs_numbers(devices: &[BlockDevice], scan: &Scan) -> Vec<DeviceNumber> {
    if scan.found_references.is_empty() {
        return Vec::new();
    }
    let on_them =
        devices::live_btrfs().filter(|it| it.devices.iter().any(|it| devices.contains(it)));
    let folded: Vec<u32> = on_them
        .filter_map(|storage| {
            let uuid = hex::decode(storage.uuid?.as_str().replace('-', "")).ok()?;
            let word =
                |index: usize| uuid.as_chunks::<4>().0.get(index).copied().map(u32::from_be_bytes);
            Some(word(0)? ^ word(2)?)
        })
        .collect();
    // statfs would wait for the server of a network filesystem.
    let is_remote = |number: DeviceNumber| {
        Path::new(&format!("/sys/class/bdi/{number}")).exists()
            || scan.mounts().any(|it| it.filesystem == number && it.fstype.as_str() != "btrfs")
    };
    if folded.is_empty() {
        return Vec::new();
    }
    let mut seen = BTreeSet::new();
    let found_references = scan.found_references.iter().filter(|reference| {
        let number = reference.place.filesystem;
        number.major == 0 && seen.insert(number) && !is_remote(number)
    });
    let matches = |link: &Path| {
        nix::sys::statvfs::statvfs(link)
            .is_ok_and(|it| folded.contains(&(it.filesystem_id() as u32)))
    };
    found_references
        .filter(|reference| matches(&reference.link))
        .map(|reference| reference.place.filesystem)
        .collect()
}
