//! What is known about one volume.

use std::collections::BTreeSet;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::claim::Claim;
use super::membership::Custody;
use super::process::ProcessId;
use super::role::Role;
use super::storage::{BlockDevice, Storage, StorageKind, VolumeId};
use super::task::Subject;
use super::time::BootTime;
use super::verdict::{Verdict, Writeback};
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
    pub uuid: Option<Text>,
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

    pub fn report(&self) -> VolumeReport {
        let Storage { id, kind, fstype, source, devices, uuid, peers, .. } = self.storage.clone();
        let now: BTreeSet<&Text> = self.points.iter().collect();
        VolumeReport {
            id,
            kind,
            role: self.role,
            fstype,
            source,
            devices,
            uuid,
            peers,
            mount_points: self.points.clone(),
            former_mount_points: self
                .known_at
                .iter()
                .filter(|it| !now.contains(it))
                .cloned()
                .collect(),
            claims: self.claims.clone(),
            freed_while_held: self.custody == Custody::FreedWhileHeld && !self.verdict.is_gone(),
            path_lost: self.path_lost.clone(),
            fenced: self.verdict.is_gone() && self.said_fenced,
            writeback: self.writeback,
            verdict: self.verdict.clone(),
        }
    }

    pub fn subject(&self) -> Subject {
        Subject {
            points: if self.is_mounted() { self.points.clone() } else { Vec::new() },
            known_at: self.known_at.clone(),
            managed: self.role == Role::Managed,
            superblock_ended: self.superblock_ended,
            watched: self.watched,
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
