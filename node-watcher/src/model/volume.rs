//! What is known about one volume.

use std::collections::BTreeSet;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::claim::Claim;
use super::disk::{Disk, Mapping};
use super::membership::Custody;
use super::process::ProcessId;
use super::role::Role;
use super::storage::{BlockDevice, Storage, StorageKind, VolumeId};
use super::task::Subject;
use super::time::BootTime;
use super::verdict::{Proof, Verdict, Writeback};
use crate::text::{Text, listed};

/// Counts a volume's mounts and unmounts. A proof holds only for the epoch it was begun in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Epoch(pub(super) u64);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Volume {
    pub storage: Storage,
    pub role: Role,
    /// Where it is mounted, or last was.
    pub points: Vec<Text>,
    /// Becomes `gone` only once that is in the fact log.
    pub verdict: Verdict,
    /// When the inspection that gave the verdict began.
    pub judged_at: BootTime,
    pub epoch: Epoch,
    /// The fact log's latest word on it may be `gone`.
    pub said_gone: bool,
    /// ... and may call it fenced.
    pub said_fenced: bool,
    /// ... or removed.
    #[serde(default)]
    pub said_removed: bool,
    /// It has to be proven again, because what the log says of it may have stopped being true.
    #[serde(skip)]
    pub is_in_doubt: bool,
    /// How many sectors had been written to its devices when they were last flushed.
    #[serde(default)]
    pub flushed: Option<u64>,
    /// It stands for the disks beneath other volumes.
    #[serde(default)]
    pub is_disks: bool,
    /// The mappings that the daemon has closed on those disks, stored before the act.
    #[serde(default)]
    pub closed: Vec<Mapping>,
    /// They are to be opened again.
    #[serde(default)]
    pub reopening: bool,
    pub fence: Option<ProcessId>,
    /// The fence is to be dropped.
    pub unfencing: bool,
    pub writeback: Writeback,
    /// Why its server cannot be reached.
    pub path_lost: Option<String>,
    #[serde(skip)]
    pub learnt: bool,
    pub superblock_ended: bool,
    /// The probe has been listening for the end of its superblock ever since it was mounted.
    #[serde(skip)]
    pub watched: bool,
    /// The orchestrator has mounted it, and is the one to unmount it.
    #[serde(default)]
    pub orchestrated: bool,
    /// Its first mount is not the orchestrator's.
    #[serde(default)]
    pub is_hosts: bool,
    #[serde(default)]
    pub claims: Vec<Claim>,
    /// The allocations or pods that it is published to, or last was.
    #[serde(default)]
    pub tenants: BTreeSet<Text>,
    #[serde(default)]
    pub custody: Custody,
    /// kubelet's files that name its claims.
    #[serde(skip)]
    pub papers: BTreeSet<Text>,
    #[serde(skip)]
    pub papers_read: bool,
    /// Only their removal tells that its plugin has finished with it.
    #[serde(skip)]
    pub awaits_papers: bool,
    /// Its mount points before they began to go, one by one.
    pub(super) known_at: Vec<Text>,
    #[serde(skip)]
    pub(super) last_seen: BootTime,
    /// That reading was torn, so the volume may have gone before `last_seen`.
    #[serde(skip)]
    pub(super) seen_torn: bool,
}

/// A volume as facts and `--json` show it.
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

impl Volume {
    pub fn new(storage: Storage, role: Role, points: Vec<Text>, verdict: Verdict) -> Self {
        Self {
            storage,
            role,
            known_at: points.clone(),
            points,
            watched: false,
            verdict,
            judged_at: BootTime(0),
            epoch: Epoch::default(),
            said_gone: false,
            said_fenced: false,
            said_removed: false,
            is_in_doubt: false,
            flushed: None,
            is_disks: false,
            closed: Vec::new(),
            reopening: false,
            fence: None,
            unfencing: false,
            writeback: Writeback::Unknown,
            path_lost: None,
            learnt: false,
            superblock_ended: false,
            orchestrated: false,
            is_hosts: false,
            awaits_papers: false,
            claims: Vec::new(),
            tenants: BTreeSet::new(),
            custody: Custody::Unknown,
            papers: BTreeSet::new(),
            papers_read: false,
            last_seen: BootTime(0),
            seen_torn: false,
        }
    }

    pub fn is_mounted(&self) -> bool {
        self.verdict == Verdict::Mounted
    }

    /// Keeps what the fact log may say of the volume that this one replaces.
    pub(super) fn inherit_facts(&mut self, before: &Self) {
        (self.said_gone, self.said_fenced) = (before.said_gone, before.said_fenced);
        self.said_removed = before.said_removed;
    }

    /// Whether the fact log's latest word on it may authorise a detach.
    pub fn may_authorise(&self) -> bool {
        self.said_fenced || self.said_removed
    }

    pub fn report(&self) -> VolumeReport {
        self.report_as(self.verdict.clone(), self.said_fenced)
    }

    pub fn report_as(&self, verdict: Verdict, fenced: bool) -> VolumeReport {
        let Storage {
            id,
            kind,
            fstype,
            source,
            devices,
            uuid,
            peers,
            mut disks,
            same_uuid,
            aliases,
            ..
        } = self.storage.clone();
        disks.iter_mut().for_each(|disk| disk.free &= verdict.is_gone());
        let now: BTreeSet<&Text> = self.points.iter().collect();
        VolumeReport {
            id,
            kind,
            role: self.role,
            fstype,
            source,
            devices,
            disks,
            closed: self.closed.iter().map(Mapping::name).collect(),
            aliases,
            uuid,
            same_uuid,
            peers,
            mount_points: self.points.clone(),
            former_mount_points: self
                .known_at
                .iter()
                .filter(|it| !now.contains(it))
                .cloned()
                .collect(),
            claims: self.claims.clone(),
            freed_while_held: self.custody == Custody::FreedWhileHeld && !verdict.is_gone(),
            path_lost: self.path_lost.clone(),
            fenced: verdict.is_gone() && fenced,
            writeback: self.writeback,
            verdict,
        }
    }

    pub fn subject(&self) -> Subject {
        Subject {
            points: if self.is_mounted() { self.points.clone() } else { Vec::new() },
            known_at: self.known_at.clone(),
            managed: self.role == Role::Managed,
            superblock_ended: self.superblock_ended,
            watched: self.watched,
            is_disks: self.is_disks,
            fence: self.fence,
            flushed: self.flushed,
            papers: self.papers.iter().filter(|_| self.awaits_papers).cloned().collect(),
            ..Subject::unmounted(self.storage.clone())
        }
    }

    /// What operators call it: its first mount point, or else its device.
    pub fn name(&self) -> &Text {
        self.points.first().unwrap_or(&self.storage.source)
    }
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
