//! Who uses each volume, and what is in use that the host's mount table does not show.

use std::collections::BTreeSet;
use std::io;

use super::holders::holders;
use super::scan::Scan;
use crate::host::{devices, fence, mounts, procfs};
use crate::model::storage::{BlockDevice, DeviceNumber, Storage, StorageKind};
use crate::model::task::{Subject, Survey};

/// Opens no device, so it can make nobody's mount fail.
pub fn survey(subjects: &[Subject]) -> io::Result<Survey> {
    let scan = Scan::run()?;
    let strays = strays(subjects, &scan);
    let as_subject = |storage: &Storage| Subject::unmounted(storage.clone());
    let found: Vec<Subject> = strays.iter().map(as_subject).collect();
    let managed = subjects.iter().chain(&found).filter(|subject| subject.managed);
    let holders = managed.map(|it| (it.storage.id.clone(), holders(it, &scan))).collect();
    Ok(Survey { holders, strays, ..Survey::default() })
}

fn strays(subjects: &[Subject], scan: &Scan) -> Vec<Storage> {
    let mut known: BTreeSet<DeviceNumber> =
        subjects.iter().flat_map(|it| &it.storage.devices).map(|device| device.number).collect();
    let anonymous: BTreeSet<DeviceNumber> =
        subjects.iter().filter_map(|it| it.storage.filesystem).collect();
    // A mounted btrfs whose devices are not known would be mistaken for a stray.
    let unresolved = subjects
        .iter()
        .any(|it| it.storage.fstype == Some("btrfs".into()) && it.storage.devices.is_empty());

    let foreign = scan.namespaces.values().flat_map(|namespace| &namespace.mounts);
    let mut seen = anonymous;
    let foreign =
        foreign.filter(|mount| seen.insert(mount.filesystem)).filter_map(mounts::identify);
    let filesystems = foreign.chain(devices::live_filesystems()).filter(|storage| {
        storage.kind == StorageKind::Block
            && !(unresolved && storage.fstype == Some("btrfs".into()))
    });
    let mut strays: Vec<Storage> = Vec::new();
    for storage in filesystems {
        let numbers = || storage.devices.iter().map(|device| device.number);
        if !storage.devices.is_empty() && !numbers().any(|number| known.contains(&number)) {
            known.extend(numbers());
            strays.push(storage);
        }
    }

    for touch in &scan.touches {
        let Some(device) = touch.place.device.and_then(devices::by_number) else { continue };
        // udev and the storage daemons open devices that are nobody's volume.
        let workload = procfs::sight(touch.pid).ok().flatten().and_then(|it| it.workload);
        let fenced = fence::identify(touch.pid).is_some();
        if (fenced || !workload.is_some_and(|it| it.is_essential()))
            && stands_alone(&device, &known)
        {
            known.insert(device.number);
            strays.push(devices::raw(device));
        }
    }
    strays
}

/// Whether a device is no part of some other volume, and carries none.
fn stands_alone(device: &BlockDevice, known: &BTreeSet<DeviceNumber>) -> bool {
    let mut family = devices::partitions(device).into_iter().chain([device.clone()]);
    family.all(|it| !known.contains(&it.number) && devices::stacked_on(&it).is_empty())
}
