//! Reads all that lies on a volume's disks, and what kind of mapping each layer is.

use std::path::Path;

use facts::device::BlockDevice;
use facts::text::Text;
use model::storage::mounts::Storage;
use model::storage::stack::{Mapping, MappingKind, Stack};

use super::identity::{self, describe};
use super::layers::{self, Loops};
use super::{crypttab, mappings};
use crate::devices::{self, attribute};
use crate::systemd;

/// LVM keeps these parts of a name for the volumes that it makes for itself: see lvm(8).
const LVM_RESERVED: [&str; 17] = [
    "_cdata", "_cmeta", "_corig", "_cpool", "_cvol", "_imeta", "_iorig", "_mimage", "_mlog",
    "_pmspare", "_rimage", "_rmeta", "_tdata", "_tmeta", "_vdata", "_vorigin", "_wcorig",
];

/// The device-mapper targets whose table holds no secret, and is all that it takes to make them again.
const PLAIN_TARGETS: [&str; 13] = [
    "cache",
    "delay",
    "era",
    "error",
    "flakey",
    "linear",
    "multipath",
    "raid",
    "striped",
    "thin",
    "thin-pool",
    "writecache",
    "zero",
];

/// The stack of each volume, each stack once.
pub fn stacks(volumes: &[Storage]) -> Vec<Stack> {
    let mut stacks: Vec<Stack> = Vec::new();
    for storage in volumes {
        if !stacks.iter().any(|stack| stack.carries(storage)) {
            stacks.push(stack_of(storage));
        }
    }
    stacks
}

fn stack_of(storage: &Storage) -> Stack {
    let (loops, own) = (Loops::read(), identity::disks_of(storage));
    let finder = identity::Finder::default();
    let neighbours = |device: &BlockDevice| {
        let disks = finder.at(std::slice::from_ref(device));
        let twins = disks.into_iter().flat_map(|it| it.paths);
        twins.chain(layers::beneath(device)).chain(loops.above(device)).collect()
    };
    let members = layers::closure(&identity::present_paths(&own), neighbours);
    let mut disks = finder.at(&members);
    disks.extend(own.into_iter().filter(|it| !it.paths.iter().any(identity::is_present)));
    let mut mappings: Vec<Mapping> = members.iter().filter_map(mapping).collect();
    mappings.sort_by_cached_key(|it| std::cmp::Reverse(height(&it.device)));
    let is_member = |path: &Text| {
        let node = Some(path.as_path()).filter(|it| it.starts_with("/dev"));
        node.and_then(devices::by_node).is_some_and(|it| members.contains(&it))
    };
    Stack { disks, has_swap: devices::swaps().iter().any(is_member), members, mappings }
}

fn height(device: &BlockDevice) -> usize {
    layers::beneath(device).iter().map(|it| 1 + height(it)).max().unwrap_or(0)
}

/// None for a disk or a partition.
fn mapping(device: &BlockDevice) -> Option<Mapping> {
    let (beneath, dir) = (layers::beneath(device), devices::sysfs(device.number));
    if beneath.is_empty() || devices::disk_of(device).is_some() {
        return None;
    }
    let device = describe(device);
    let (kind, reopens) = if let Some(name) = &device.name {
        device_mapper(name, &device, &dir)
    } else if let Some(metadata) = attribute(&dir, "md/metadata_version") {
        // A firmware RAID's container is mdmon's, and an array without metadata has only its builder.
        let is_external = metadata.starts_with("external:");
        (if is_external { MappingKind::Unknown } else { MappingKind::Md }, metadata != "none")
    } else if dir.join("loop").exists() {
        (MappingKind::Loop { options: loop_options(&dir) }, true)
    } else if device.path.as_str().starts_with("/dev/bcache") {
        (MappingKind::Bcache, true)
    } else {
        (MappingKind::Unknown, false)
    };
    Some(Mapping { device, beneath: beneath.iter().map(describe).collect(), kind, reopens })
}

fn device_mapper(name: &Text, device: &BlockDevice, dir: &Path) -> (MappingKind, bool) {
    let uuid = device.wwid.as_ref().map(Text::as_str).unwrap_or_default();
    if uuid.starts_with("LVM-") {
        let volume = logical_volume(name.as_str()).map(Text::new);
        return (volume.map_or(MappingKind::Internal, |volume| MappingKind::Lvm { volume }), true);
    } else if uuid.starts_with("CRYPT-SUBDEV-") {
        return (MappingKind::Internal, true);
    } else if device.is_crypt() {
        let unattended = crypttab::opens_unattended(name.as_str());
        let unit = format!("systemd-cryptsetup@{}.service", systemd::escape(name.as_bytes()));
        let unit = unattended.map(|_| Text::new(unit));
        return (MappingKind::Crypt { unit }, unattended == Some(true));
    } else if uuid.starts_with("mpath-") && mappings::has_multipathd() {
        return (MappingKind::Multipath, true);
    }
    let Ok(table) = mappings::table_of(name) else { return (MappingKind::Unknown, false) };
    let is_plain =
        |line: &str| line.split(' ').nth(2).is_some_and(|it| PLAIN_TARGETS.contains(&it));
    let reopens = table.lines().all(is_plain);
    let read_only = attribute(dir, "ro").is_some_and(|it| it == "1");
    (MappingKind::Table { table: if reopens { table } else { String::new() }, read_only }, reopens)
}

/// `GROUP/NAME`, from a device's name of `GROUP-NAME` with each hyphen doubled. None for a part
/// of another volume, which has a reserved name or a third field.
fn logical_volume(name: &str) -> Option<String> {
    let fields: Vec<String> =
        name.replace("--", "/").split('-').map(|field| field.replace('/', "-")).collect();
    let [group, volume] = fields.as_slice() else { return None };
    let is_reserved =
        volume.starts_with("pvmove") || LVM_RESERVED.iter().any(|it| volume.contains(it));
    (!is_reserved).then(|| format!("{group}/{volume}"))
}

fn loop_options(dir: &Path) -> Vec<String> {
    let set = |name: &str| attribute(dir, name).filter(|value| value != "0");
    let values = [
        ("loop/offset", "offset"),
        ("loop/sizelimit", "sizelimit"),
        ("queue/logical_block_size", "sector-size"),
    ];
    let flags = [("ro", "read-only"), ("loop/partscan", "partscan"), ("loop/dio", "direct-io=on")];
    let values =
        values.iter().filter_map(|(name, option)| Some(format!("--{option}={}", set(name)?)));
    values
        .chain(flags.iter().filter_map(|(name, option)| set(name).map(|_| format!("--{option}"))))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_logical_volume_is_told_from_the_parts_of_one() {
        assert_eq!(logical_volume("my--vg-my--lv").as_deref(), Some("my-vg/my-lv"));
        assert_eq!(logical_volume("vg---lv").as_deref(), Some("vg-/lv"));
        for part in ["vg-pool-tpool", "vg-pool_tdata", "vg-origin-real", "vg-r_rimage_0"] {
            assert_eq!(logical_volume(part), None, "{part}");
        }
    }
}
