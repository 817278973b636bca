//! The names by which consumers know what they mean to detach.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::claim::Claim;
use crate::disk::Disk;
use crate::text::Text;
use crate::volume::VolumeReport;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Subject {
    Serial(Text),
    Wwid(Text),
    Uuid(Text),
    Claim(Claim),
}

impl Subject {
    /// `kind` is `serial`, `wwid`, `uuid` or `handle`. None if it is not, or if the name is blank.
    pub fn parse(kind: &str, name: &[u8]) -> Option<Self> {
        let name = Some(name.trim_ascii()).filter(|it| !it.is_empty()).map(Text::new)?;
        Some(match kind {
            "serial" => Self::Serial(name),
            "wwid" => Self::Wwid(name),
            "uuid" => Self::Uuid(name),
            "handle" => Self::Claim(Claim { handle: Some(name), ..Claim::default() }),
            _ => return None,
        })
    }

    pub(super) fn names_disk(&self, disk: &Disk) -> bool {
        match self {
            Self::Serial(serial) => disk.serials().any(|it| it == serial),
            Self::Wwid(wwid) => disk.wwid.as_ref().is_some_and(|it| is_same_wwid(it, wwid)),
            Self::Uuid(_) | Self::Claim(_) => false,
        }
    }

    /// A logical volume, a LUKS mapping or an array has its own UUID for a WWID.
    pub(super) fn names_volume(&self, volume: &VolumeReport) -> bool {
        match self {
            Self::Serial(_) => false,
            Self::Wwid(wwid) => {
                volume.devices.iter().flat_map(|it| &it.wwid).any(|it| is_same_wwid(it, wwid))
            }
            Self::Uuid(uuid) => volume
                .uuid
                .as_ref()
                .is_some_and(|it| it.as_bytes().eq_ignore_ascii_case(uuid.as_bytes())),
            Self::Claim(claim) => volume.claims.iter().any(|it| it.is(claim)),
        }
    }
}

fn is_same_wwid(one: &Text, other: &Text) -> bool {
    one == other || digits(one).is_some_and(|it| Some(it) == digits(other))
}

/// sysfs, udev and multipath each put a prefix of their own before an NAA or EUI identifier.
fn digits(wwid: &Text) -> Option<String> {
    let wwid = wwid.as_str().to_ascii_lowercase();
    let prefixes = ["mpath-", "wwn-", "naa.", "eui.", "0x"];
    let bare =
        prefixes.iter().fold(wwid.as_str(), |rest, it| rest.strip_prefix(it).unwrap_or(rest));
    let bare = if bare.len() % 8 == 1 { bare.strip_prefix(['2', '3'])? } else { bare };
    let is_number =
        [16, 24, 32].contains(&bare.len()) && bare.bytes().all(|it| it.is_ascii_hexdigit());
    is_number.then(|| bare.to_owned())
}

impl fmt::Display for Subject {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Serial(serial) => write!(out, "serial {serial}"),
            Self::Wwid(wwid) => write!(out, "WWID {wwid}"),
            Self::Uuid(uuid) => write!(out, "UUID {uuid}"),
            Self::Claim(claim) => write!(out, "volume {claim}"),
        }
    }
}
