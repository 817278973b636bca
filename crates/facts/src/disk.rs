//! A disk as its consumers know it: by identity.

use crate::device::BlockDevice;
use crate::text::Text;
use serde::{Deserialize, Serialize};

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
