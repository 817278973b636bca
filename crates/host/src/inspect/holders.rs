//! Picks one volume's holders out of a scan, each with the command that would free it.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::{fs, io};

use facts::device::BlockDevice;
use facts::process::Pid;
use facts::text::Text;
use facts::verdict::{HoldKind, Holder};
use facts::workload::{Workload, WorkloadKind};
use model::process::ProcessInfo;
use model::storage::inspection::Subject;
use model::storage::mounts::Mount;
use model::storage::overlays::Overlays;
use model::system_units::is_essential_workload;
use model::unit::{Container, Runtime};

use super::containers;
use super::footprint::Footprint;
use super::openers::MONITORS;
use super::references::{Place, locate};
use super::scan::{Anchor, Namespace, Scan};
use crate::ebpf::KernelReader;
use crate::{devices, fence, loops, procfs};

/// For each of these volumes, which are known to be held: its holders, or else the suspects.
pub fn of_held(subjects: &[Subject], reader: Option<KernelReader>) -> io::Result<Vec<Vec<Holder>>> {
    let scan = Scan::for_subjects(subjects, reader)?;
    let explain = |subject: &Subject| {
        Some(holders(subject, &scan))
            .filter(|it| !it.is_empty())
            .unwrap_or_else(|| suspects(subject, &scan))
    };
    Ok(subjects.iter().map(explain).collect())
}

pub fn holders(subject: &Subject, scan: &Scan) -> Vec<Holder> {
    let footprint = Footprint::of(subject, scan);
    let mut holders = Vec::new();
    let mut named = BTreeSet::new();
    for reference in &scan.found_references {
        let raw = footprint.has_device(&reference.place);
        if (raw || footprint.has_file(&reference.place)) && named.insert((reference.pid, raw)) {
            let what = fs::read_link(&reference.link).map(Text::from).unwrap_or_default();
            let how = match fence::identify(reference.pid) {
                Some(_) if raw => HoldKind::Fence,
                _ if raw => HoldKind::RawDevice,
                _ => reference.how,
            };
            holders.extend(process(reference.pid, how, what, scan));
        }
    }
    let is_monitor =
        |it: &Holder| it.name.as_ref().is_some_and(|it| MONITORS.contains(&it.as_str()));
    holders.retain(|it| it.how != HoldKind::RawDevice || !is_monitor(it));
    // While the host has it mounted, most copies are ones that go when the host's mount does.
    if subject.points.is_empty() {
        // The host has a twin mounted, or a volume that lies on these disks. Its copies follow it.
        let is_hosts = scan.own.mounts.iter().any(|mount| footprint.has_mount(mount));
        for namespace in [&scan.own].into_iter().chain(scan.namespaces.values()) {
            let counts =
                |it: &&Mount| !is_hosts || !it.follows || namespace.inode == scan.own.inode;
            let mount =
                namespace.mounts.iter().filter(counts).find(|mount| footprint.has_mount(mount));
            holders
                .extend(mount.and_then(|it| mounted_in(namespace, HoldKind::Namespace, it, scan)));
        }
    }
    holders.extend(overlays(scan, |it| it.below(&subject.known_at)));

    let reaches = |place: Place| footprint.has_device(&place) || footprint.has_file(&place);
    let at = |path: &Text| locate(path.as_path()).is_ok_and(reaches);
    holders.extend(footprint.inner.iter().flat_map(devices::stacked_on).map(|it| stacked(&it)));
    let is_layer = |device: &BlockDevice| {
        footprint.lower.contains(device) || !subject.is_disks && footprint.inner.contains(device)
    };
    for other in scan.loops().iter().filter(|it| !is_layer(&it.device)) {
        if other.places().iter().copied().any(reaches) {
            holders.push(loop_device(other.device.clone()));
        }
    }
    holders.extend(scan.swaps().iter().filter(|it| at(it)).cloned().map(swap));
    holders.extend(scan.kernel_servers().iter().filter(|it| at(&it.what)).cloned().map(|holder| {
        let is_raw = holder.what.as_path().starts_with("/dev");
        Holder { how: if is_raw { HoldKind::RawDevice } else { holder.how }, ..holder }
    }));
    holders
}

/// Copies of a mounted volume that no unmount on the host will reach.
pub fn pins(subject: &Subject, scan: &Scan) -> Vec<Holder> {
    let is_pin =
        |mount: &&Mount| Some(mount.filesystem) == subject.storage.filesystem && !mount.follows;
    let pin =
        |it: &Namespace| mounted_in(it, HoldKind::Namespace, it.mounts.iter().find(is_pin)?, scan);
    scan.namespaces.values().filter_map(pin).collect()
}

/// For a volume that is in use by nothing that can be tied to it: the kernel's users of files
/// whose paths now lead nowhere, as they do once their filesystem has been unmounted.
pub fn suspects(subject: &Subject, scan: &Scan) -> Vec<Holder> {
    let dangles = |path: &Text| {
        let error = locate(path.as_path()).err();
        path.as_path().is_absolute() && error.is_some_and(|it| procfs::has_vanished(&it))
    };
    let mut suspects = overlays(scan, |it| it.with(|layer| dangles(&layer.into())));
    // A loop device on a block filesystem would have been recognised by its number.
    let anonymous =
        |device: &BlockDevice| loops::backing(device).is_some_and(|(on, _)| on.major == 0);
    let orphans =
        devices::loops().into_iter().filter(|(device, path)| dangles(path) && anonymous(device));
    suspects.extend(orphans.map(|(device, _)| loop_device(device)));
    suspects.extend(devices::swaps().into_iter().filter(dangles).map(|path| {
        // swapoff takes only a path, so the volume has to be mounted once more to give it one.
        let (source, file) = (subject.storage.source.quoted(), path.quoted());
        let remedy =
            format!("d=$(mktemp -d) && mount {source} $d && swapoff $d/{file} && umount $d");
        Holder::new(HoldKind::Swap, path, remedy)
    }));
    suspects.into_iter().map(|holder| Holder { suspected: true, ..holder }).collect()
}

/// None if the process has gone since the scan.
pub fn process(pid: Pid, how: HoldKind, what: Text, scan: &Scan) -> Option<Holder> {
    let ProcessInfo { id, parent, name, workload } = procfs::sight(pid).ok()??;
    // The cgroup of a container that `ctr` has started says nothing.
    let workload = workload.or_else(|| {
        let Container { runtime, id, .. } = containers::around(pid)?.container;
        (runtime == Runtime::Containerd).then(|| Workload::new(WorkloadKind::Container, id, None))
    });
    let remedy = match &workload {
        _ if how == HoldKind::Fence => format!("node-watcher unfence {}", what.quoted()),
        Some(it) if it.kind == WorkloadKind::Unit && !is_essential_workload(it) => {
            format!("systemctl stop {}", it.name.quoted())
        }
        _ => format!("kill {pid}"),
    };
    Some(Holder {
        pid: Some(pid),
        started: Some(id.started),
        name: Some(name),
        workload,
        ancestry: scan.ancestry(parent),
        namespace: fs::metadata(procfs::dir(pid).join("ns/mnt")).ok().map(|it| it.ino()),
        ..Holder::new(how, what, remedy)
    })
}

pub fn mounted_in(
    namespace: &Namespace,
    how: HoldKind,
    mount: &Mount,
    scan: &Scan,
) -> Option<Holder> {
    let point = mount.point.clone();
    let unmount =
        |file: Text| format!("nsenter --mount={} umount -R {}", file.quoted(), point.quoted());
    let (holder, remedy) = match &namespace.anchor {
        Anchor::Ours => (None, format!("umount {}", point.quoted())),
        Anchor::Process(pid, file) => {
            (Some(process(*pid, how, point.clone(), scan)?), unmount(file.as_path().into()))
        }
        Anchor::Pinned(file) => (None, unmount(file.as_path().into())),
    };
    let holder = holder.unwrap_or_else(|| Holder::new(how, point, String::new()));
    Some(Holder { remedy, namespace: Some(namespace.inode), ..holder })
}

/// An overlay keeps private copies of its layers' mounts, which no table shows.
fn overlays(scan: &Scan, choose: impl Fn(&Overlays) -> Vec<usize>) -> Vec<Holder> {
    let mut seen = BTreeSet::new();
    let mut holders = Vec::new();
    for namespace in [&scan.own].into_iter().chain(scan.namespaces.values()) {
        for mount in choose(namespace.overlays()).into_iter().map(|at| &namespace.mounts[at]) {
            if seen.insert(mount.filesystem) {
                holders.extend(mounted_in(namespace, HoldKind::Overlay, mount, scan));
            }
        }
    }
    holders
}

fn stacked(device: &BlockDevice) -> Holder {
    let read = |name: &str| devices::attribute(&devices::sysfs(device.number), name);
    let Some(name) = read("dm/name").map(Text::new) else {
        let remedy = match device.path.as_str().strip_prefix("/dev/bcache") {
            Some(number) => format!("echo 1 >/sys/block/bcache{number}/bcache/stop"),
            None => format!("mdadm --stop {}", device.path.quoted()),
        };
        return Holder::new(HoldKind::StackedDevice, device.path.clone(), remedy);
    };
    let path = Text::new([b"/dev/mapper/", name.as_bytes()].concat());
    let command = match read("dm/uuid").unwrap_or_default().split('-').next() {
        Some("CRYPT") => "cryptsetup close",
        Some("LVM") => "lvchange --activate n",
        _ => "dmsetup remove",
    };
    Holder::new(HoldKind::StackedDevice, path.clone(), format!("{command} {}", path.quoted()))
}

fn loop_device(device: BlockDevice) -> Holder {
    let remedy = format!("losetup --detach {}", device.path.quoted());
    Holder::new(HoldKind::LoopDevice, device.path, remedy)
}

fn swap(path: Text) -> Holder {
    let remedy = format!("swapoff {}", path.quoted());
    Holder::new(HoldKind::Swap, path, remedy)
}
