//! Block devices as sysfs describes them. Nothing here opens a device.

use std::io::Read;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::{fs, io};

use facts::device::{BlockDevice, DeviceNumber};
use facts::text::Text;
use facts::volume::{StorageKind, VolumeId};
use model::storage::mounts::Storage;
use nix::sys::stat::{major, minor};

/// Filesystems that keep a directory in /sys/fs/TYPE, named for the device, while they live.
const LISTED_IN_SYSFS: [&str; 3] = ["ext4", "xfs", "f2fs"];

pub fn number(raw: u64) -> DeviceNumber {
    DeviceNumber { major: major(raw) as u32, minor: minor(raw) as u32 }
}

pub fn sysfs(number: DeviceNumber) -> PathBuf {
    PathBuf::from(format!("/sys/dev/block/{number}"))
}

pub fn attribute(dir: &Path, name: &str) -> Option<String> {
    // Through `take`, the file is not asked for its size, which sysfs does not know.
    let file = fs::File::open(dir.join(name)).ok()?.take(u64::MAX);
    Some(io::read_to_string(file).ok()?.trim().to_owned())
}

pub fn entries(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// The device whose directory in sysfs this is, or leads to.
pub fn at(dir: &Path) -> Option<BlockDevice> {
    // Most are links straight to the device, and `canonicalize` costs a call for each component.
    let dir = match fs::read_link(dir) {
        Ok(target) => dir.with_file_name(target),
        Err(_) => fs::canonicalize(dir).ok()?,
    };
    // sysfs writes "!" where the node's name has a "/".
    let name = dir.file_name()?.to_str()?.replace('!', "/");
    Some(BlockDevice {
        path: Text::new(format!("/dev/{name}")),
        number: DeviceNumber::parse(&attribute(&dir, "dev")?)?,
        diskseq: diskseq_in(&dir),
        ..BlockDevice::default()
    })
}

fn diskseq_in(dir: &Path) -> Option<u64> {
    attribute(dir, "diskseq").or_else(|| attribute(dir, "../diskseq"))?.parse().ok()
}

pub fn diskseq(number: DeviceNumber) -> Option<u64> {
    diskseq_in(&sysfs(number))
}

pub fn by_number(number: DeviceNumber) -> Option<BlockDevice> {
    at(&sysfs(number))
}

/// The device that a node, or a link to one, stands for.
pub fn by_node(path: &Path) -> Option<BlockDevice> {
    let node = fs::metadata(path).ok().filter(|node| node.file_type().is_block_device())?;
    by_number(number(node.rdev()))
}

/// Finds /dev/mapper/NAME where no udev has made the link.
pub fn by_mapper_path(path: &Text) -> Option<BlockDevice> {
    let name = path.as_str().strip_prefix("/dev/mapper/")?;
    at(&entries(Path::new("/sys/block"))
        .find(|dir| attribute(dir, "dm/name").as_deref() == Some(name))?)
}

/// Whether this instance of the device still exists. An unreadable sysfs is an error, not a no.
pub fn exists(device: &BlockDevice) -> io::Result<bool> {
    fs::metadata("/sys/dev/block")?;
    if !sysfs(device.number).try_exists()? {
        return Ok(false);
    }
    let unreadable = || io::Error::other(format!("cannot read {} in sysfs", device.path));
    let now = by_number(device.number).ok_or_else(unreadable)?;
    if now.diskseq.is_some() != device.diskseq.is_some() {
        return Err(unreadable());
    }
    // An array that has been stopped can stay in sysfs for a while.
    let is_stopped =
        attribute(&sysfs(device.number), "md/array_state").is_some_and(|it| it == "clear");
    Ok(now == *device && !is_stopped)
}

/// Every block device, partitions included.
pub fn all() -> impl Iterator<Item = BlockDevice> {
    entries(Path::new("/sys/class/block")).filter_map(|dir| at(&dir))
}

/// The files and devices that are in use as swap.
pub fn swaps() -> Vec<Text> {
    let table = fs::read("/proc/swaps").unwrap_or_default();
    let lines = table.split(|byte| *byte == b'\n').skip(1).filter(|line| !line.is_empty());
    lines
        .filter_map(|line| line.split(u8::is_ascii_whitespace).next())
        .map(crate::mountinfo::unescape)
        .collect()
}

/// The disk that a partition is on.
pub fn disk_of(device: &BlockDevice) -> Option<BlockDevice> {
    let dir = sysfs(device.number);
    dir.join("partition").exists().then(|| at(&dir.join("..")))?
}

pub fn partitions(disk: &BlockDevice) -> Vec<BlockDevice> {
    let dirs = entries(&sysfs(disk.number)).filter(|dir| dir.join("partition").exists());
    dirs.filter_map(|dir| at(&dir)).collect()
}

/// The device-mapper and md devices directly on top.
pub fn stacked_on(device: &BlockDevice) -> Vec<BlockDevice> {
    entries(&sysfs(device.number).join("holders")).filter_map(|dir| at(&dir)).collect()
}

/// The devices that a device-mapper or md device is directly on top of.
pub fn stacked_under(device: &BlockDevice) -> Vec<BlockDevice> {
    entries(&sysfs(device.number).join("slaves")).filter_map(|dir| at(&dir)).collect()
}

pub fn is_multipath(device: &BlockDevice) -> bool {
    attribute(&sysfs(device.number), "dm/uuid").is_some_and(|uuid| uuid.starts_with("mpath-"))
}

/// A multipath map is not something on a device but the device itself, so a path stands for it.
pub fn or_its_map(device: &BlockDevice) -> BlockDevice {
    stacked_on(device).into_iter().find(is_multipath).unwrap_or_else(|| device.clone())
}

/// Each loop device that is set up, with the path of what backs it.
pub fn loops() -> Vec<(BlockDevice, Text)> {
    let read = |dir: PathBuf| {
        let backing = fs::read(dir.join("loop/backing_file")).ok()?;
        Some((at(&dir)?, Text::new(backing.strip_suffix(b"\n").unwrap_or(&backing))))
    };
    entries(Path::new("/sys/block")).filter_map(read).collect()
}

pub fn filesystem_on(device: BlockDevice, fstype: &str) -> Storage {
    let driver = if matches!(fstype, "ext2" | "ext3") { "ext4" } else { fstype };
    let name = device.path.as_str().trim_start_matches("/dev/").replace('/', "!");
    let witness = Path::new("/sys/fs").join(driver).join(name);
    Storage {
        kind: StorageKind::Block,
        filesystem: Some(device.number),
        fstype: Some(fstype.into()),
        witness: witness.exists().then(|| witness.into()),
        ..Storage::raw(device)
    }
}

/// btrfs mounts carry an anonymous device number, so the way to its devices is the source.
pub fn btrfs_of(source: &Text) -> Option<Storage> {
    let member = by_node(Some(source.as_path()).filter(|path| path.starts_with("/dev"))?)?;
    live_btrfs().find(|storage| storage.devices.contains(&member))
}

pub fn live_btrfs() -> impl Iterator<Item = Storage> {
    entries(Path::new("/sys/fs/btrfs")).filter_map(|dir| {
        let mut devices: Vec<BlockDevice> =
            entries(&dir.join("devices")).filter_map(|member| at(&member)).collect();
        devices.sort_by_key(|device| device.number);
        Some(Storage {
            id: VolumeId(Text::new(format!("btrfs-{}", dir.file_name()?.to_str()?))),
            kind: StorageKind::Block,
            uuid: Some(Text::new(dir.file_name()?.to_str()?)),
            fstype: Some("btrfs".into()),
            source: devices.first()?.path.clone(),
            devices,
            witness: Some(dir.into()),
            ..Storage::default()
        })
    })
}

/// The filesystems that sysfs shows to be alive, whether or not they are mounted anywhere.
pub fn live_filesystems() -> Vec<Storage> {
    let of_type = |fstype: &'static str| {
        entries(&Path::new("/sys/fs").join(fstype)).filter_map(move |dir| {
            let device = at(&Path::new("/sys/class/block").join(dir.file_name()?))?;
            Some(filesystem_on(device, fstype))
        })
    };
    LISTED_IN_SYSFS.into_iter().flat_map(of_type).chain(live_btrfs()).collect()
}

/// Whether sysfs lists a filesystem on a removed device, or on one of its partitions.
pub fn has_orphaned_filesystem(device: &BlockDevice) -> bool {
    let name = device.path.as_str().trim_start_matches("/dev/");
    let btrfs = entries(Path::new("/sys/fs/btrfs")).map(|dir| dir.join("devices"));
    let dirs = LISTED_IN_SYSFS.iter().map(|fstype| Path::new("/sys/fs").join(fstype)).chain(btrfs);
    dirs.flat_map(|dir| entries(&dir))
        .filter_map(|entry| entry.file_name()?.to_str().map(str::to_owned))
        .any(|entry| entry.starts_with(name) && !Path::new("/sys/class/block").join(entry).exists())
}
