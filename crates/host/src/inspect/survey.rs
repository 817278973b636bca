//! Who uses each volume, and what is in use that the host's mount table does not show.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use facts::device::{BlockDevice, DeviceNumber};
use facts::text::Text;
use facts::verdict::Holder;
use facts::volume::{StorageKind, VolumeId};
use facts::workload::{WorkloadKind, allocation_id};
use model::storage::inspection::Subject;
use model::storage::mounts::Storage;
use model::survey::Survey;
use model::system_units::is_essential_workload;
use model::unit::Export;
use serde::{Deserialize, Serialize};

use super::binds::binds;
use super::containers::{self, Invocation, Sighting};
use super::holders::{holders, pins};
use super::providers::Evidence;
use super::scan::{Anchor, Namespace, Scan};
use crate::disks::generic;
use crate::ebpf::KernelReader;
use crate::{devices, fence, mounts, nfs_exports, procfs};

/// A survey as far as it can be made without systemd and the runtimes, and what to ask those about.
#[derive(Debug, Serialize, Deserialize)]
pub struct Findings {
    pub survey: Survey,
    /// The containers among the volumes' users and providers, by the name under which they are stopped.
    pub containers: BTreeMap<Text, Sighting>,
    pub clients: Vec<Invocation>,
    /// All that the NFS server exports, each with the volume that it lies on.
    pub exports: Vec<(Export, Option<VolumeId>)>,
}

/// Opens no device, so it can make nobody's mount fail.
pub fn survey(subjects: &[Subject], reader: Option<KernelReader>) -> io::Result<Findings> {
    let scan = Scan::for_subjects(subjects, reader)?;
    let strays = strays(subjects, &scan);
    let all: Vec<Subject> =
        subjects.iter().cloned().chain(strays.iter().cloned().map(Subject::unmounted)).collect();
    let for_each = |find: fn(&Subject, &Scan) -> Vec<Holder>,
                    is_wanted: fn(&Subject) -> bool|
     -> BTreeMap<VolumeId, Vec<Holder>> {
        all.iter()
            .filter(|it| it.managed && is_wanted(it))
            .map(|it| (it.storage.id.clone(), find(it, &scan)))
            .collect()
    };
    let mut survey = Survey {
        holders: for_each(holders, |_| true),
        binds: for_each(binds, |it| !it.is_disks),
        pins: for_each(pins, |it| !it.points.is_empty()),
        containers: scan.namespaces.values().filter_map(allocation_in).collect(),
        strays,
        ..Survey::default()
    };
    let exports = nfs_exports::active();
    let evidence = Evidence {
        subjects: &all,
        holders: &survey.holders,
        exports: &exports,
        scan: &scan,
        by_mount_point: Default::default(),
    };
    let providers = evidence.providers();
    let exports = exports
        .iter()
        .map(|it| {
            (it.clone(), evidence.volume_at(it.path.as_path()).map(|on| on.storage.id.clone()))
        })
        .collect();
    survey.providers = providers;
    let containers = containers_in(&survey);
    let clients = if containers.is_empty() { Vec::new() } else { containers::clients() };
    Ok(Findings { survey, containers, clients, exports })
}

/// The allocation of each container that is one of Nomad's tasks.
pub fn task_containers() -> io::Result<BTreeMap<Text, Text>> {
    Ok(Scan::run()?.namespaces.values().filter_map(allocation_in).collect())
}

/// Those of Nomad's allocations are left out.
fn containers_in(survey: &Survey) -> BTreeMap<Text, Sighting> {
    let holders = survey.holders.values().chain(survey.binds.values()).flatten();
    let providers = survey.providers.iter().map(|it| (it.process, &it.workload));
    let mut found = BTreeMap::new();
    for (process, workload) in holders.map(|it| (it.process(), &it.workload)).chain(providers) {
        if let Some(workload) = workload
            .as_ref()
            .filter(|it| it.is_container() && !survey.containers.contains_key(&it.name))
            && let Some(name) = workload.stop_name().filter(|it| !found.contains_key(it))
            && let Some(sighting) = process.and_then(|it| containers::around(it.pid))
        {
            found.insert(name, sighting);
        }
    }
    found
}

/// The holders of an unmounted volume, or None if it shows no sign of use. It proves nothing.
pub fn audit(subject: &Subject) -> io::Result<Option<Vec<Holder>>> {
    let lives = subject.storage.witness.as_ref().map(|witness| witness.as_path().exists());
    if lives == Some(false) {
        return Ok(None);
    }
    let holders = holders(subject, &Scan::run()?);
    Ok((lives == Some(true) || !holders.is_empty()).then_some(holders))
}

/// A container's cgroup does not name its allocation, but what Nomad has bound to its /alloc does.
fn allocation_in(namespace: &Namespace) -> Option<(Text, Text)> {
    let Anchor::Process(pid, _) = namespace.anchor else { return None };
    let shared = namespace.mounts.iter().find(|mount| mount.point.as_bytes() == b"/alloc")?;
    let id = allocation_id(shared.root.as_str().strip_suffix("/alloc")?.rsplit('/').next()?)?;
    let workload = procfs::sight(pid).ok()??.workload?;
    (workload.kind == WorkloadKind::Container).then(|| (workload.name, id.into()))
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

    for reference in &scan.found_references {
        let behind = || generic::disk_behind(reference.place.generic?);
        let Some(device) = reference.place.device.and_then(devices::by_number).or_else(behind)
        else {
            continue;
        };
        // udev and the storage daemons open devices that are nobody's volume.
        let workload = procfs::sight(reference.pid).ok().flatten().and_then(|it| it.workload);
        let fenced = fence::identify(reference.pid).is_some();
        if (fenced || !workload.is_some_and(|it| is_essential_workload(&it)))
            && stands_alone(&device, &known)
        {
            known.insert(device.number);
            strays.push(Storage::raw(device));
        }
    }
    strays
}

/// Whether a device is no part of some other volume, and carries none.
fn stands_alone(device: &BlockDevice, known: &BTreeSet<DeviceNumber>) -> bool {
    let mut family = devices::partitions(device).into_iter().chain([device.clone()]);
    family.all(|it| !known.contains(&it.number) && devices::stacked_on(&it).is_empty())
}
