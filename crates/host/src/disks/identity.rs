//! Which devices lead to the same storage: the paths of a disk, and a device that has come back.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use facts::device::{BlockDevice, DeviceNumber};
use facts::disk::Disk;
use facts::text::Text;
use model::storage::mounts::Storage;

use super::index::Index;
use super::layers;
use crate::devices::{self, attribute, entries};

pub fn is_present(device: &BlockDevice) -> bool {
    devices::exists(device).unwrap_or(false)
}

/// What udev has on record for a device, on the lines that begin with `prefix`.
pub fn udev(device: &BlockDevice, prefix: &str) -> Vec<Text> {
    let record = fs::read(format!("/run/udev/data/b{}", device.number)).unwrap_or_default();
    let lines = record.split(|byte| *byte == b'\n');
    let values = lines.filter_map(|line| line.strip_prefix(prefix.as_bytes()));
    values.filter(|value| !value.is_empty()).map(Text::new).collect()
}

/// The device, with all that names it. A partition has its disk's serial and WWID.
pub fn describe(device: &BlockDevice) -> BlockDevice {
    let own = devices::sysfs(device.number);
    let whole = devices::disk_of(device).map_or(own.clone(), |it| devices::sysfs(it.number));
    let first = |names: &[&str]| {
        let values = names.iter().filter_map(|name| fs::read(whole.join(name)).ok());
        values.map(|it| Text::new(it.trim_ascii())).find(|it| !it.as_bytes().is_empty())
    };
    // A backing device shows the UUID of its bcache device too.
    let is_bcache = device.path.as_str().starts_with("/dev/bcache");
    let uuid = if is_bcache { "bcache/backing_dev_uuid" } else { "md/uuid" };
    BlockDevice {
        serial: first(&["serial", "device/serial"]).or_else(|| udev(device, "E:ID_SERIAL=").pop()),
        wwid: first(&["wwid", "device/wwid", "dm/uuid", uuid]),
        partition: attribute(&own, "partition").and_then(|it| it.parse().ok()),
        name: attribute(&own, "dm/name").map(Text::new),
        ..device.clone()
    }
}

/// The disk that a whole-disk device leads to, as far as that device shows it.
fn disk_at(path: &BlockDevice) -> Disk {
    let page = fs::read(devices::sysfs(path.number).join("device/vpd_pg80")).unwrap_or_default();
    let unit = page.get(4..).unwrap_or_default().split(|byte| *byte == 0).next();
    let unit = unit.map(<[u8]>::trim_ascii).filter(|it| !it.is_empty()).map(Text::new);
    let disk = Disk::of(describe(path));
    Disk { serial: unit.or(disk.serial.clone()), ..disk }
}

/// What each of the devices shows of its disk, for those that lie on nothing.
fn each_disk_at(devices: impl Iterator<Item = BlockDevice>) -> Vec<Disk> {
    let mut bottom: Vec<BlockDevice> =
        devices.filter(|it| layers::beneath(it).is_empty()).collect();
    bottom.sort_by_key(|device| device.number);
    bottom.iter().map(disk_at).collect()
}

fn each_path() -> Vec<Disk> {
    each_disk_at(entries(Path::new("/sys/block")).filter_map(|dir| devices::at(&dir)))
}

/// Every disk that is attached now.
pub fn attached() -> Vec<Disk> {
    grouped(each_path())
}

fn names(disk: &Disk) -> impl Iterator<Item = &Text> {
    disk.serials().chain(&disk.wwid)
}

/// Finds disks among those that are attached, by one index however often it is asked.
#[derive(Default)]
pub struct Finder(OnceCell<Index>);

impl Finder {
    /// The disks that share a path, a serial or a WWID with one of these.
    fn like(&self, disks: &[Disk]) -> Vec<Disk> {
        let named = |disk: &Disk| -> Vec<(Text, DeviceNumber)> {
            let names: BTreeSet<&Text> = names(disk).collect();
            names.into_iter().map(|name| (name.clone(), disk.paths[0].number)).collect()
        };
        let list = || each_path().iter().flat_map(named).collect();
        let index = self.0.get_or_init(|| Index::current("disks", list));
        let paths = disks.iter().flat_map(|disk| &disk.paths).map(|path| path.number);
        let related = index.related(disks.iter().flat_map(names), paths.collect());
        grouped(each_disk_at(related.into_iter().filter_map(devices::by_number)))
    }

    /// The disks of which any of the devices is a path, each with all of its paths.
    pub fn at(&self, devices: &[BlockDevice]) -> Vec<Disk> {
        let mut disks = each_disk_at(devices.iter().filter(|it| is_present(it)).cloned());
        if disks.iter().any(Disk::has_identity) {
            disks = self.like(&disks);
        }
        disks.retain(|disk| disk.paths.iter().any(|path| devices.contains(path)));
        disks
    }
}

/// Joins the paths of each disk.
fn grouped(paths: Vec<Disk>) -> Vec<Disk> {
    let size = |disk: &Disk| attribute(&devices::sysfs(disk.paths.first()?.number), "size");
    let mut disks: Vec<Disk> = Vec::new();
    for found in paths {
        // One path may know of a resize before the other, so a size cannot overrule a WWID.
        let has_wwid = |disk: &Disk| disk.wwid.is_some() && found.wwid.is_some();
        let is_same =
            |disk: &&mut Disk| disk.is(&found) && (has_wwid(disk) || size(disk) == size(&found));
        match disks.iter_mut().find(is_same) {
            Some(disk) => disk.paths.extend(found.paths),
            None => disks.push(found),
        }
    }
    let namesakes = |disk: &Disk| -> Vec<Text> {
        let others = disks.iter().filter(|it| disk.shares_serial(it) && !it.shares_path(disk));
        others.flat_map(|it| &it.paths).map(BlockDevice::instance).collect()
    };
    disks.iter().map(|disk| Disk { same_serial: namesakes(disk), ..disk.clone() }).collect()
}

/// The disks beneath a volume, with every path that leads to them now. If a device of the volume
/// has ceased to exist, the paths that were recorded stay listed too.
pub fn disks_of(storage: &Storage) -> Vec<Disk> {
    let present: Vec<BlockDevice> =
        storage.devices.iter().filter(|it| is_present(it)).cloned().collect();
    let is_whole = present.len() == storage.devices.len();
    let recorded = if is_whole { Vec::new() } else { storage.disks_or_devices() };
    let bottom =
        layers::downwards(&present).into_iter().filter(|it| layers::beneath(it).is_empty());
    let own: Vec<Disk> = recorded.into_iter().chain(bottom.map(|it| disk_at(&it))).collect();
    let attached =
        if own.iter().any(Disk::has_identity) { Finder::default().like(&own) } else { Vec::new() };
    let mut disks: Vec<Disk> = Vec::new();
    for disk in own {
        let by_path = attached.iter().find(|it| it.shares_path(&disk));
        let disk = match by_path.or_else(|| attached.iter().find(|it| it.is(&disk))) {
            Some(now) => joined(now.clone(), disk),
            None => {
                let namesakes = attached.iter().filter(|it| it.shares_serial(&disk));
                let names = namesakes.flat_map(|it| &it.paths).map(BlockDevice::instance);
                Disk { same_serial: names.collect(), free: false, ..disk }
            }
        };
        match disks.iter_mut().find(|it| it.shares_path(&disk)) {
            Some(known) => *known = joined(known.clone(), disk),
            None => disks.push(disk),
        }
    }
    disks
}

fn joined(mut disk: Disk, mut other: Disk) -> Disk {
    other.paths.retain(|path| !disk.paths.contains(path));
    disk.paths.extend(other.paths);
    disk
}

/// The paths of the disks that exist now.
pub fn present_paths(disks: &[Disk]) -> Vec<BlockDevice> {
    disks.iter().flat_map(|disk| &disk.paths).filter(|it| is_present(it)).cloned().collect()
}

/// The devices that lead to the same bytes as this one does or did: itself, the same part of its
/// disk by each other path, and a mapping that has been opened again.
pub fn instances(device: &BlockDevice, disks: &[Disk]) -> Vec<BlockDevice> {
    let Some(disk) = disks.iter().find(|disk| disk.has(device)) else {
        return successor(device, disks).into_iter().collect();
    };
    let paths = present_paths(std::slice::from_ref(disk));
    if disk.paths.contains(device) {
        return paths;
    }
    let is_same = |it: &BlockDevice| it == device || it.partition == device.partition;
    paths.iter().flat_map(devices::partitions).map(|it| describe(&it)).filter(is_same).collect()
}

/// A mapping, or the one that has been opened in its place on the same disks.
pub fn successor(device: &BlockDevice, disks: &[Disk]) -> Option<BlockDevice> {
    if is_present(device) {
        return Some(device.clone());
    }
    if disks.iter().any(|disk| disk.has(device)) {
        return None;
    }
    let candidates: Vec<BlockDevice> = match disks {
        // Version 0.1.0 recorded no disks.
        [] if device.is_dm_or_md() && device.wwid.is_some() => devices::all().collect(),
        _ => layers::upwards(&present_paths(disks)),
    };
    let is_same = |it: &BlockDevice| match (&device.wwid, &device.name) {
        _ if it.partition != device.partition => false,
        (Some(_), _) => it.wwid == device.wwid,
        (None, Some(_)) => it.name == device.name,
        (None, None) => it.path == device.path,
    };
    candidates.iter().map(describe).find(is_same)
}
