//! Block devices, as the kernel names them.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::text::Text;
use crate::words;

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
