//! Picks one volume's holders out of a scan.

use std::collections::BTreeSet;
use std::fs;

use rustix::fs::AtFlags;

use super::scan::{Place, Scan, locate};
use crate::host::{devices, mountinfo, mounts, procfs};
use crate::model::process::Pid;
use crate::model::storage::{BlockDevice, DeviceNumber, Mount, MountId};
use crate::model::task::Subject;
use crate::model::verdict::{Grip, Holder};
use crate::text::Text;

/// Everything by which a use of the volume can be recognised.
struct Footprint {
    /// Its devices, and their partitions.
    inner: Vec<BlockDevice>,
    /// Those, and the disks that they are partitions of: a raw open of one reaches the volume.
    raw: BTreeSet<DeviceNumber>,
    filesystems: BTreeSet<DeviceNumber>,
    mounts: BTreeSet<MountId>,
}

impl Footprint {
    fn of(subject: &Subject) -> Self {
        let own = &subject.storage.devices;
        let inner: Vec<BlockDevice> =
            own.iter().cloned().chain(own.iter().flat_map(devices::partitions)).collect();
        let numbers = || inner.iter().map(|device| device.number);
        let disks = own.iter().filter_map(devices::disk_of).map(|disk| disk.number);
        // An anonymous number is given to the next filesystem as soon as this one has ended.
        let lives = !subject.superblock_ended
            && subject.storage.witness.as_ref().map_or(subject.watched, |it| it.as_path().exists());
        let anonymous = subject.storage.filesystem.filter(|_| lives || !subject.points.is_empty());
        Self {
            raw: numbers().chain(disks).collect(),
            filesystems: numbers().chain(anonymous).collect(),
            mounts: subject.mounts.iter().copied().collect(),
            inner,
        }
    }

    fn has_device(&self, place: &Place) -> bool {
        place.device.is_some_and(|device| self.raw.contains(&device))
    }

    fn has_file(&self, place: &Place) -> bool {
        self.filesystems.contains(&place.filesystem)
            || place.mount.is_some_and(|mount| self.mounts.contains(&mount))
    }

    fn has_mount(&self, mount: &Mount) -> bool {
        let on_member = || {
            let devices = mounts::identify(mount).map(|it| it.devices).unwrap_or_default();
            devices.iter().any(|device| self.inner.contains(device))
        };
        self.filesystems.contains(&mount.filesystem)
            || mount.fstype.as_str() == "btrfs" && on_member()
    }
}

pub fn holders(subject: &Subject, scan: &Scan) -> Vec<Holder> {
    let footprint = Footprint::of(subject);
    let mut holders = Vec::new();
    let mut named = BTreeSet::new();
    for touch in &scan.touches {
        let raw = footprint.has_device(&touch.place);
        if (raw || footprint.has_file(&touch.place)) && named.insert((touch.pid, raw)) {
            let how = if raw { Grip::RawDevice } else { touch.how };
            let what = fs::read_link(&touch.link).map(Text::from).unwrap_or_default();
            holders.extend(process(touch.pid, how, what));
        }
    }
    // While the host has it mounted, most copies are ones that go when the host's mount does.
    if subject.points.is_empty() {
        for (pid, mounts) in scan.namespaces.values() {
            let mount = mounts.iter().find(|mount| footprint.has_mount(mount));
            holders.extend(mount.and_then(|it| process(*pid, Grip::Namespace, it.point.clone())));
        }
    }

    let kernel =
        |how: Grip, what: Text| Holder { how, what, pid: None, name: None, workload: None };
    let reaches = |path: &Text| {
        let place = locate(path.as_path(), AtFlags::empty());
        place.is_ok_and(|place| footprint.has_device(&place) || footprint.has_file(&place))
    };
    let stacked = footprint.inner.iter().flat_map(devices::stacked_on);
    holders.extend(stacked.map(|device| kernel(Grip::StackedDevice, device.path)));
    let loops = devices::loops().into_iter().filter(|(_, backing)| reaches(backing));
    holders.extend(loops.map(|(device, _)| kernel(Grip::LoopDevice, device.path)));
    holders.extend(swaps().into_iter().filter(reaches).map(|path| kernel(Grip::Swap, path)));
    holders
}

/// None if the process has gone since the scan.
fn process(pid: Pid, how: Grip, what: Text) -> Option<Holder> {
    let (name, workload) = match procfs::sight(pid) {
        Ok(sighting) => sighting.map(|it| (it.name, it.workload))?,
        Err(_) => ("?".into(), None),
    };
    Some(Holder { how, what, pid: Some(pid), name: Some(name), workload })
}

fn swaps() -> Vec<Text> {
    let table = fs::read("/proc/swaps").unwrap_or_default();
    let lines = table.split(|byte| *byte == b'\n').skip(1).filter(|line| !line.is_empty());
    lines
        .filter_map(|line| line.split(u8::is_ascii_whitespace).next())
        .map(mountinfo::unescape)
        .collect()
}
