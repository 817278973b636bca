//! The character devices through which commands reach a disk past its block device.

use std::path::{Path, PathBuf};

use crate::host::devices::{self, attribute, entries};
use crate::model::storage::{BlockDevice, DeviceNumber};
use crate::text::Text;

#[derive(Clone, Debug, PartialEq)]
pub struct GenericNode {
    pub path: Text,
    pub number: DeviceNumber,
}

/// The sg and bsg nodes of a SCSI disk, or the ng node of an NVMe namespace.
pub fn own_nodes(disk: &BlockDevice) -> Vec<GenericNode> {
    let device = devices::sysfs(disk.number).join("device");
    let scsi = ["scsi_generic", "bsg"].into_iter().flat_map(|class| entries(&device.join(class)));
    let name = disk.path.as_str().strip_prefix("/dev/nvme");
    let nvme = name.map(|name| PathBuf::from(format!("/sys/class/nvme-generic/ng{name}")));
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
