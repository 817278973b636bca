//! Mounts, block devices, and the identity of what a volume is made of.

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::disk::Disk;
use super::process::ProcessId;
use super::time::BootTime;
use super::word::words;
use crate::text::Text;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DeviceNumber {
    pub major: u32,
    pub minor: u32,
}

impl DeviceNumber {
    /// Reads `MAJOR:MINOR`.
    pub fn parse(text: &str) -> Option<Self> {
        let (major, minor) = text.split_once(':')?;
        Some(Self { major: major.parse().ok()?, minor: minor.parse().ok()? })
    }
}

impl fmt::Display for DeviceNumber {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{}", self.major, self.minor)
    }
}

/// One instance of a block device.
#[derive(Clone, Debug, Default, Eq, Serialize, Deserialize)]
pub struct BlockDevice {
    /// Its node in /dev, by the kernel's name.
    pub path: Text,
    #[serde(flatten)]
    pub number: DeviceNumber,
    /// The kernel's never-reused number for the disk (Linux 5.15 and later).
    pub diskseq: Option<u64>,
    /// The serial number of its disk.
    pub serial: Option<Text>,
    pub wwid: Option<Text>,
    /// How it is mapped from another machine. Being free does not unmap it.
    pub mapped: Option<Transport>,
    /// Its number in its disk's partition table.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partition: Option<u32>,
    /// Its name in /dev/mapper.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<Text>,
}

impl BlockDevice {
    /// Such as `vdb@12`: a name that no other device has in this boot.
    pub fn instance(&self) -> Text {
        let name = self.path.as_str().trim_start_matches("/dev/");
        Text::new(self.diskseq.map_or_else(|| name.to_owned(), |it| format!("{name}@{it}")))
    }

    /// Whether it is that whole device, or one of its partitions.
    pub fn is_part_of(&self, whole: &Self) -> bool {
        let Some(suffix) = self.path.as_str().strip_prefix(whole.path.as_str()) else {
            return false;
        };
        let ends_in_digit = whole.path.as_str().ends_with(|it: char| it.is_ascii_digit());
        let number = if ends_in_digit { suffix.strip_prefix('p') } else { Some(suffix) };
        self.diskseq == whole.diskseq
            && (suffix.is_empty() || number.is_some_and(|it| it.parse::<u32>().is_ok()))
    }

    pub fn is_crypt(&self) -> bool {
        self.wwid.as_ref().is_some_and(|uuid| uuid.as_bytes().starts_with(b"CRYPT-"))
    }

    /// Whether it is a device-mapper or md device. The kernel removes neither while it is open.
    pub fn is_dm_or_md(&self) -> bool {
        ["/dev/dm-", "/dev/md"].iter().any(|prefix| self.path.as_str().starts_with(prefix))
    }
}

/// The same instance, however much has been learnt about it.
impl PartialEq for BlockDevice {
    fn eq(&self, other: &Self) -> bool {
        (&self.path, self.number, self.diskseq) == (&other.path, other.number, other.diskseq)
    }
}

words! {
    Transport {
        Iscsi = "iscsi",
        Nbd = "nbd",
        Rbd = "rbd",
        NvmeFabric = "nvme-of",
    }
}

/// A FUSE server.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Server {
    pub process: ProcessId,
    /// A checksum of its command line.
    pub command: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct MountId(pub u64);

/// A line of mountinfo.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    pub id: MountId,
    pub parent: MountId,
    pub filesystem: DeviceNumber,
    /// The directory of the filesystem that is mounted: `/` unless it is a bind or a subvolume.
    pub root: Text,
    pub point: Text,
    pub options: Text,
    pub fstype: Text,
    pub source: Text,
    pub filesystem_options: Text,
    /// It is a peer or a slave of other mounts, and so may go when they do.
    #[serde(default)]
    pub follows: bool,
}

impl Mount {
    /// An overlay's directories, as they were given when it was mounted.
    pub fn layers(&self) -> Vec<Text> {
        if self.fstype.as_bytes() != b"overlay" {
            return Vec::new();
        }
        let options = self.filesystem_options.as_bytes().split(|byte| *byte == b',');
        let names: [&[u8]; 4] = [b"lowerdir=", b"lowerdir+=", b"datadir+=", b"upperdir="];
        let lists =
            options.filter_map(|option| names.iter().find_map(|name| option.strip_prefix(*name)));
        lists.flat_map(|list| list.split(|byte| *byte == b':')).map(Text::new).collect()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct VolumeId(pub Text);

impl fmt::Display for VolumeId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(out)
    }
}

words! {
    #[derive(Default)]
    StorageKind {
        /// A filesystem on block devices.
        #[default]
        Block = "block",
        /// A block device that is used without a filesystem.
        Raw = "raw",
        Network = "network",
        /// A filesystem that a FUSE server provides.
        Fuse = "fuse",
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Storage {
    pub id: VolumeId,
    pub kind: StorageKind,
    /// The superblock's device number.
    pub filesystem: Option<DeviceNumber>,
    pub fstype: Option<Text>,
    pub source: Text,
    pub devices: Vec<BlockDevice>,
    /// A sysfs entry that was there while it was mounted, and that ends with the superblock.
    pub witness: Option<Text>,
    pub uuid: Option<Text>,
    /// The servers that its data is on.
    pub peers: Vec<IpAddr>,
    pub servers: Vec<Server>,
    /// The disks at the bottom of its devices.
    #[serde(default)]
    pub disks: Vec<Disk>,
    /// The instance names of other disks that have a filesystem with its UUID.
    #[serde(default)]
    pub same_uuid: Vec<Text>,
    /// The links in /dev to a mapping, which go when it is closed.
    #[serde(default)]
    pub aliases: Vec<Text>,
}

impl Storage {
    /// A block device that is used without a filesystem.
    pub fn raw(device: BlockDevice) -> Self {
        Self {
            id: VolumeId(device.instance()),
            kind: StorageKind::Raw,
            source: device.path.clone(),
            devices: vec![device],
            ..Self::default()
        }
    }

    /// Whether it is on a partition or a mapping, so that proving it does not prove its disks.
    pub fn is_layered(&self) -> bool {
        let is_path = |device| self.disks.iter().any(|disk| disk.paths.contains(device));
        !self.disks.is_empty() && !self.devices.iter().all(is_path)
    }

    pub fn lies_on(&self, disks: &[Disk]) -> bool {
        disks.iter().any(|disk| {
            self.disks.iter().any(|it| it.shares_path(disk))
                || self.devices.iter().any(|it| disk.has(it))
        })
    }

    /// Where its disks were never read, each device has to stand for one.
    pub fn disks_or_devices(&self) -> Vec<Disk> {
        let devices = self.devices.iter().filter(|it| self.disks.is_empty() && !it.is_dm_or_md());
        self.disks.iter().cloned().chain(devices.cloned().map(Disk::of)).collect()
    }
}

#[derive(Clone, Debug, Default)]
pub struct MountTable {
    pub mounts: Vec<Mount>,
    /// The block-backed and network filesystems among them.
    pub storage: Vec<Storage>,
    /// Block devices whose nodes are bound to other paths, as raw volumes are published.
    pub bound: Vec<(Text, Storage)>,
    /// When the read ended.
    pub read_at: BootTime,
    /// False if the table changed during the read, which may then have skipped a mount.
    pub complete: bool,
    /// If set, only these filesystems are listed. The other volumes are mounted as they were.
    pub scope: Option<BTreeSet<DeviceNumber>>,
}

impl MountTable {
    /// Whether a volume that it does not list is not mounted. A raw one has no filesystem.
    pub fn covers(&self, filesystem: Option<DeviceNumber>) -> bool {
        self.scope.as_ref().is_none_or(|scope| filesystem.is_some_and(|it| scope.contains(&it)))
    }
}
