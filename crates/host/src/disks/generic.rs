//! The character devices through which commands reach a disk past its block device.

use std::fs;
use std::path::{Path, PathBuf};

use facts::device::{BlockDevice, DeviceNumber};
use facts::text::Text;

use crate::devices::{self, attribute, entries};

#[derive(Clone, Debug, PartialEq)]
pub struct GenericNode {
    pub path: Text,
    pub number: DeviceNumber,
}

/// The sg and bsg nodes of a SCSI disk, or the ng node of an NVMe namespace.
pub fn own_nodes(disk: &BlockDevice) -> Vec<GenericNode> {
    let device = devices::sysfs(disk.number).join("device");
    let scsi = ["scsi_generic", "bsg"].into_iter().flat_map(|class| entries(&device.join(class)));
    // The two names agree only in their last number: nvme0n2 can have ng1n2.
    let number = disk.path.as_str().strip_prefix("/dev/nvme").and_then(|it| it.split_once('n'));
    let is_own = |dir: &PathBuf| {
        let name = dir.file_name().and_then(|it| it.to_str()?.strip_prefix("ng")?.split_once('n'));
        name.zip(number).is_some_and(|(ours, theirs)| ours.1 == theirs.1)
    };
    let nvme = number.into_iter().flat_map(|_| entries(&device)).filter(is_own);
    scsi.chain(nvme).filter_map(|dir| node(&dir)).collect()
}

/// Those, and each NVMe controller that has no other namespace: only then does the kernel take
/// I/O commands through a controller's node.
pub fn nodes(disk: &BlockDevice) -> Vec<GenericNode> {
    let is_alone = |dir: &PathBuf| entries(dir).filter(|it| it.join("nsid").exists()).count() == 1;
    let controllers = nvme_controllers(disk).into_iter().filter(is_alone);
    own_nodes(disk).into_iter().chain(controllers.filter_map(|dir| node(&dir))).collect()
}

/// Their directories in sysfs. With native multipath, a namespace's `device` is their subsystem.
pub fn nvme_controllers(disk: &BlockDevice) -> Vec<PathBuf> {
    let device = devices::sysfs(disk.number).join("device");
    let is_controller = |dir: &PathBuf| dir.join("cntlid").exists();
    match disk.path.as_str().starts_with("/dev/nvme") {
        true if is_controller(&device) => vec![device],
        true => entries(&device).filter(is_controller).collect(),
        false => Vec::new(),
    }
}

/// The subsystem as which this machine's own NVMe target exports one of the disk's controllers.
/// The target keeps no node open.
pub fn passthrough_export(disk: &BlockDevice) -> Option<Text> {
    let controllers: Vec<GenericNode> =
        nvme_controllers(disk).iter().filter_map(|dir| node(dir)).collect();
    let exports_it = |dir: &PathBuf| {
        let path = attribute(dir, "passthru/device_path").and_then(|it| fs::canonicalize(it).ok());
        attribute(dir, "passthru/enable").is_some_and(|it| it == "1")
            && controllers.iter().any(|it| Some(it.path.as_path()) == path.as_deref())
    };
    controllers.first()?;
    entries(Path::new("/sys/kernel/config/nvmet/subsystems")).find(exports_it).map(Text::from)
}

/// The disk that has this sg, bsg or ng node.
pub fn disk_behind(number: DeviceNumber) -> Option<BlockDevice> {
    let dir = PathBuf::from(format!("/sys/dev/char/{number}"));
    let beside = entries(&dir.join("device/block")).chain(entries(&dir.join("device")));
    let disks = beside.filter(|it| it.join("holders").exists()).filter_map(|it| devices::at(&it));
    disks.into_iter().find(|disk| own_nodes(disk).iter().any(|node| node.number == number))
}

fn node(dir: &Path) -> Option<GenericNode> {
    let event = attribute(dir, "uevent")?;
    let name = event.lines().find_map(|line| line.strip_prefix("DEVNAME="))?;
    let number = DeviceNumber::parse(&attribute(dir, "dev")?)?;
    Some(GenericNode { path: Text::new(format!("/dev/{name}")), number })
}
