//! Disks as their consumers know them, by identity, and the mappings that are stacked on them.

use serde::{Deserialize, Serialize};

use super::storage::{BlockDevice, Storage};
use crate::text::Text;

/// One piece of storage, however many block devices lead to it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Disk {
    pub serial: Option<Text>,
    pub wwid: Option<Text>,
    /// A whole-disk device for each path to it, and for each time that it was attached.
    pub paths: Vec<BlockDevice>,
    /// The instance names of other disks with its serial, such as the namespaces of one NVMe drive.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub same_serial: Vec<Text>,
    /// The proof covers all of the disk, by every way to it, and not just one volume on it.
    pub free: bool,
}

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

impl Disk {
    /// The disk that one whole-disk device leads to.
    pub fn of(path: BlockDevice) -> Self {
        let (serial, wwid) = (path.serial.clone(), path.wwid.clone());
        Self { serial, wwid, paths: vec![path], ..Self::default() }
    }

    /// A SCSI disk has two: that of its unit, and the longer one that udev makes for its devices.
    pub fn serials(&self) -> impl Iterator<Item = &Text> {
        self.serial.iter().chain(self.paths.iter().flat_map(|path| &path.serial))
    }

    pub fn has_identity(&self) -> bool {
        self.wwid.is_some() || self.serials().next().is_some()
    }

    pub fn shares_serial(&self, other: &Self) -> bool {
        self.serials().any(|serial| other.serials().any(|it| it == serial))
    }

    pub fn shares_path(&self, other: &Self) -> bool {
        self.paths.iter().any(|path| other.paths.contains(path))
    }

    /// Whether both are the same storage. A serial decides only where a WWID is lacking.
    pub fn is(&self, other: &Self) -> bool {
        self.shares_path(other)
            || match (&self.wwid, &other.wwid) {
                (Some(ours), Some(theirs)) => ours == theirs,
                _ => self.shares_serial(other) && !self.is_told_from(other),
            }
    }

    fn is_told_from(&self, other: &Self) -> bool {
        let lists = |one: &Self, another: &Self| {
            another.paths.iter().any(|path| one.same_serial.contains(&path.instance()))
        };
        lists(self, other) || lists(other, self)
    }

    /// Whether the device is one of its paths, or a partition of one.
    pub fn has(&self, device: &BlockDevice) -> bool {
        self.paths.iter().any(|path| device.is_part_of(path))
    }
}

impl std::fmt::Display for Disk {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "disk {}", crate::text::listed(self.paths.iter().map(|it| &it.path)))?;
        match (&self.serial, &self.wwid) {
            (Some(serial), _) if self.same_serial.is_empty() => write!(out, " (serial {serial})"),
            (_, Some(wwid)) => write!(out, " (WWID {wwid})"),
            _ => Ok(()),
        }
    }
}

impl Stack {
    pub fn paths(&self) -> impl Iterator<Item = &BlockDevice> {
        self.disks.iter().flat_map(|disk| &disk.paths)
    }

    /// Those of the chosen mappings, if there are any.
    pub fn names(&self, which: impl Fn(&Mapping) -> bool) -> Option<String> {
        let names =
            crate::text::listed(self.mappings.iter().filter(|it| which(it)).map(Mapping::name));
        Some(names).filter(|names| !names.is_empty())
    }

    /// Why it cannot be closed.
    pub fn unclosable(&self) -> Option<String> {
        let names = self.names(|it| it.kind == MappingKind::Unknown)?;
        Some(format!("{names} stays open, since no tool is known that closes it"))
    }

    /// Why only a shutdown may close it.
    pub fn perishable(&self) -> Option<String> {
        let names = self.names(Mapping::may_lose_data)?;
        Some(format!("{names} stays open, since its data may not outlast it"))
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
