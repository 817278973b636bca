//! The mappings that are stacked on disks.

use std::fmt;

use facts::device::BlockDevice;
use facts::disk::Disk;
use facts::text::{Text, listed};
use facts::volume::VolumeId;
use serde::{Deserialize, Serialize};

use super::mounts::Storage;

/// A disk that is attached now, with the UUIDs of the filesystems on it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct AttachedDisk {
    pub disk: Disk,
    pub uuids: Vec<Text>,
}

/// Disks that mappings or a filesystem tie together, with all that lies on them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Stack {
    pub disks: Vec<Disk>,
    /// Every path, partition and mapping.
    pub members: Vec<BlockDevice>,
    /// Each comes before those that it lies on.
    pub mappings: Vec<Mapping>,
    pub has_swap: bool,
}

/// A block device that is made of others, with what it takes to close it and to open it again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mapping {
    pub device: BlockDevice,
    pub beneath: Vec<BlockDevice>,
    pub kind: MappingKind,
    /// False if opening it takes something that only an operator has, such as a passphrase.
    pub reopens: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "kebab-case")]
pub enum MappingKind {
    /// `volume` is `GROUP/NAME`.
    Lvm {
        volume: Text,
    },
    /// `unit` is the systemd-cryptsetup service that crypttab gives it.
    Crypt {
        unit: Option<Text>,
    },
    /// A map that multipathd looks after.
    Multipath,
    /// Any other device-mapper device.
    Table {
        table: String,
        read_only: bool,
    },
    Md,
    Bcache,
    /// `options` are those of losetup.
    Loop {
        options: Vec<String>,
    },
    /// It comes and goes with the mapping above it, as the parts of a thin pool do.
    Internal,
    /// No tool for it is known.
    Unknown,
}

/// Why a stack is not closed.
#[derive(Clone, Debug)]
pub(crate) enum Obstacle {
    /// A volume or a device that stays in use.
    Carries(Text),
    Swap,
    NoTool(Vec<Text>),
    MayLoseData(Vec<Text>),
    NoWayBack(Vec<Text>),
}

impl fmt::Display for Obstacle {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mappings, why) = match self {
            Self::Carries(name) => return write!(out, "it also carries {name}"),
            Self::Swap => return write!(out, "it also carries swap"),
            Self::NoTool(mappings) => (mappings, "no tool is known that closes it"),
            Self::MayLoseData(mappings) => (mappings, "its data may not outlast it"),
            Self::NoWayBack(mappings) => (mappings, "`resume` could not open it again"),
        };
        write!(out, "{} stays open, since {why}", listed(mappings))
    }
}

impl Stack {
    pub fn paths(&self) -> impl Iterator<Item = &BlockDevice> {
        self.disks.iter().flat_map(|disk| &disk.paths)
    }

    /// The id of the volume that stands for its disks: that of the first path.
    pub fn volume_id(&self) -> Option<VolumeId> {
        self.paths().next().map(|path| VolumeId(path.instance()))
    }

    /// The mappings that nothing can close.
    pub(crate) fn unclosable(&self) -> Option<Obstacle> {
        self.names(|it| it.kind == MappingKind::Unknown).map(Obstacle::NoTool)
    }

    /// Those that only a shutdown may close.
    pub(crate) fn perishable(&self) -> Option<Obstacle> {
        self.names(Mapping::may_lose_data).map(Obstacle::MayLoseData)
    }

    /// Those that `resume` could not open again.
    pub(crate) fn irreversible(&self) -> Option<Obstacle> {
        self.names(|it| !it.reopens).map(Obstacle::NoWayBack)
    }

    fn names(&self, which: impl Fn(&Mapping) -> bool) -> Option<Vec<Text>> {
        let names: Vec<Text> =
            self.mappings.iter().filter(|it| which(it)).map(Mapping::name).collect();
        Some(names).filter(|names| !names.is_empty())
    }

    pub fn carries(&self, storage: &Storage) -> bool {
        storage.devices.iter().any(|device| self.members.contains(device))
            || storage.lies_on(&self.disks)
    }
}

impl Mapping {
    /// Plain dm-crypt may have a random key, and a table that is not understood may be a transient
    /// snapshot.
    fn may_lose_data(&self) -> bool {
        let uuid = self.device.wwid.as_ref().map(Text::as_str).unwrap_or_default();
        !self.reopens
            && (uuid.starts_with("CRYPT-PLAIN-") || matches!(self.kind, MappingKind::Table { .. }))
    }

    /// What operators call it.
    pub fn name(&self) -> Text {
        match &self.device.name {
            Some(name) => Text::new([b"/dev/mapper/", name.as_bytes()].concat()),
            None => self.device.path.clone(),
        }
    }
}
