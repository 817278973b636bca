//! A volume as facts and `--json` show it.

use std::fmt;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::claim::Claim;
use crate::device::BlockDevice;
use crate::disk::Disk;
use crate::text::{Text, listed};
use crate::verdict::{Proof, Verdict, Writeback};
use crate::words;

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

words! {
    Role {
        /// A drain frees it and waits for it.
        Managed = "managed",
        /// The system, an agent, a runtime or the daemon lives on it.
        Resident = "resident",
        /// The configuration leaves it out.
        Excluded = "excluded",
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VolumeReport {
    pub id: VolumeId,
    #[serde(rename = "type")]
    pub kind: StorageKind,
    pub role: Role,
    pub fstype: Option<Text>,
    pub source: Text,
    pub devices: Vec<BlockDevice>,
    /// The disks that it lies on.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub disks: Vec<Disk>,
    /// The mappings that the daemon has closed on them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub closed: Vec<Text>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub aliases: Vec<Text>,
    pub uuid: Option<Text>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub same_uuid: Vec<Text>,
    pub mount_points: Vec<Text>,
    /// Where it has been unmounted while it stays mounted elsewhere.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub former_mount_points: Vec<Text>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub peers: Vec<IpAddr>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub claims: Vec<Claim>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub freed_while_held: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path_lost: Option<String>,
    pub fenced: bool,
    pub writeback: Writeback,
    #[serde(flatten)]
    pub verdict: Verdict,
}

impl VolumeReport {
    pub fn name(&self) -> &Text {
        self.mount_points.first().unwrap_or(&self.source)
    }

    pub fn is_removed(&self) -> bool {
        self.verdict == Verdict::Gone { proof: Proof::DeviceRemoved }
    }

    /// As a fact states it. Readers detach by the serial or WWID of a device in an authorising
    /// fact, so there a device has only those that name nothing beyond what is proven.
    pub fn for_fact(mut self, in_authorising_final: bool) -> Self {
        self.aliases.clear();
        if self.fenced || self.is_removed() || in_authorising_final {
            for device in &mut self.devices {
                let Some(disk) = self.disks.iter().find(|disk| disk.has(device)) else { continue };
                device.wwid.take_if(|_| !disk.free);
                device.serial.take_if(|_| !disk.free || !disk.same_serial.is_empty());
            }
        }
        self
    }

    /// The verdict, with whatever else someone who means to detach it should know.
    pub fn state(&self) -> String {
        let mapped =
            self.devices.iter().find_map(|it| it.mapped).filter(|_| self.verdict.is_gone());
        let notes = [
            self.fenced.then(|| "fenced by node-watcher".to_owned()),
            (self.writeback == Writeback::Failed).then(|| "WRITE-BACK FAILED".to_owned()),
            self.freed_while_held.then(|| "FREED BY THE ORCHESTRATOR".to_owned()),
            mapped.map(|transport| format!("still mapped here by {transport}")),
            self.path_lost.as_ref().map(|reason| format!("storage path lost: {reason}")),
        ];
        notes
            .into_iter()
            .flatten()
            .fold(self.verdict.to_string(), |text, note| format!("{text}, {note}"))
    }

    /// Its devices, or for a network volume its source.
    pub fn backing(&self) -> String {
        match self.devices.as_slice() {
            [] => self.source.to_string(),
            devices => listed(devices.iter().map(|device| &device.path)),
        }
    }
}

impl std::fmt::Display for VolumeReport {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.claims.as_slice() {
            [] => write!(out, "volume {} ({})", self.name(), self.backing()),
            claims => write!(out, "volume {} ({})", listed(claims), self.backing()),
        }
    }
}
