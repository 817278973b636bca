//! Mounts, and the storage that a volume is made of.

use std::collections::BTreeSet;
use std::net::IpAddr;

use facts::device::{BlockDevice, DeviceNumber};
use facts::disk::Disk;
use facts::process::ProcessId;
use facts::text::Text;
use facts::volume::{StorageKind, VolumeId};
use serde::{Deserialize, Serialize};

use crate::time::BootTime;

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

/// A mount that another namespace has only because it began as a copy of the host's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MountCopy {
    /// The namespace's inode number, and a file by which it can be entered.
    pub namespace: u64,
    pub file: Text,
    pub mount: Mount,
    /// Where the host has the original.
    pub origin: Text,
}

impl Mount {
    /// The value of an option of its filesystem.
    pub fn option(&self, name: &str) -> Option<&str> {
        let mut options = self.filesystem_options.as_str().split(',');
        options.find_map(|it| it.strip_prefix(name)?.strip_prefix('='))
    }

    /// Whether mounting it takes a password or a key, which no mount table shows.
    pub fn needs_secret(&self) -> bool {
        match self.fstype.as_str() {
            "cifs" | "smb3" => {
                !self.option("sec").is_some_and(|it| it == "none" || it.starts_with("krb5"))
            }
            _ => self.option("secret").is_some(),
        }
    }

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
