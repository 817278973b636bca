//! What is known about one volume.

use std::collections::BTreeSet;

use facts::claim::Claim;
use facts::device::BlockDevice;
use facts::process::ProcessId;
use facts::text::Text;
use facts::verdict::{Proof, Verdict, Writeback};
use facts::volume::{Role, VolumeReport};
use serde::{Deserialize, Serialize};

use super::inspection::Subject;
use super::mounts::Storage;
use super::stack::Mapping;
use crate::time::BootTime;

/// Counts a volume's mounts and unmounts. A proof holds only for the epoch it was begun in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Epoch(pub(crate) u64);

#[derive(Clone, Debug)]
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
    pub said_removed: bool,
    /// It has to be proven again, because what the log says of it may have stopped being true.
    pub is_in_doubt: bool,
    /// How many sectors had been written to its devices when they were last flushed.
    pub flushed: Option<u64>,
    /// It stands for the disks beneath other volumes.
    pub is_disks: bool,
    /// The mappings that the daemon has closed on those disks, stored before the act.
    pub closed: Vec<Mapping>,
    /// They are to be opened again.
    pub reopening: bool,
    pub fence: Option<ProcessId>,
    /// The fence is to be dropped.
    pub unfencing: bool,
    pub writeback: Writeback,
    /// Why its server cannot be reached.
    pub path_lost: Option<String>,
    pub is_identified: bool,
    pub superblock_ended: bool,
    /// The probe has been listening for the end of its superblock ever since it was mounted.
    pub watched: bool,
    /// The orchestrator has mounted it, and is the one to unmount it.
    pub orchestrated: bool,
    /// Its first mount is not the orchestrator's.
    pub is_hosts: bool,
    pub claims: Vec<Claim>,
    /// The allocations or pods that it is published to, or last was.
    pub workloads: BTreeSet<Text>,
    pub attachment_state: AttachmentState,
    /// kubelet's files that name its claims.
    pub csi_metadata: BTreeSet<Text>,
    pub csi_metadata_read: bool,
    /// The one of them that kubelet writes before the plugin stages the volume, and deletes only
    /// once the plugin has unstaged it.
    pub staging_metadata: Option<Text>,
    /// Only their removal tells that its plugin has finished with it.
    pub awaits_csi_metadata: bool,
    /// Its mount points before they began to go, one by one.
    pub known_at: Vec<Text>,
    pub last_seen: BootTime,
    /// That reading was torn, so the volume may have gone before `last_seen`.
    pub seen_torn: bool,
    /// When a reading of the mount table first lacked it. `last_seen` can be long before its unmount.
    pub unmounted_at: BootTime,
}

/// Whether the orchestrator believes a volume to be in use here.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum AttachmentState {
    #[default]
    Unknown,
    UnclaimedSince(BootTime),
    Claimed,
    /// It has let go, and whether the volume is still held is being looked into.
    Freed,
    FreedWhileHeld,
    Over,
}

impl AttachmentState {
    pub fn is_freed(self) -> bool {
        matches!(self, Self::Freed | Self::FreedWhileHeld | Self::Over)
    }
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
            is_identified: false,
            superblock_ended: false,
            orchestrated: false,
            is_hosts: false,
            awaits_csi_metadata: false,
            claims: Vec::new(),
            workloads: BTreeSet::new(),
            attachment_state: AttachmentState::Unknown,
            csi_metadata: BTreeSet::new(),
            csi_metadata_read: false,
            staging_metadata: None,
            last_seen: BootTime(0),
            seen_torn: false,
            unmounted_at: BootTime(0),
        }
    }

    pub fn is_mounted(&self) -> bool {
        self.verdict == Verdict::Mounted
    }

    /// Keeps what the fact log may say of the volume that this one replaces.
    pub fn inherit_facts(&mut self, before: &Self) {
        (self.said_gone, self.said_fenced) = (before.said_gone, before.said_fenced);
        self.said_removed = before.said_removed;
    }

    /// Whether the fact log's latest word on it may authorise a detach.
    pub fn may_authorise(&self) -> bool {
        self.said_fenced || self.said_removed
    }

    /// Whether it is proven free, and could be fenced but is not. A dm-crypt device is never fenced,
    /// since systemd closes it in a shutdown and would wait for the fence.
    pub fn lacks_fence(&self) -> bool {
        self.verdict == (Verdict::Gone { proof: Proof::ExclusiveOpen })
            && !self.said_fenced
            && !self.storage.devices.iter().any(BlockDevice::is_crypt)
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
            freed_while_held: self.attachment_state == AttachmentState::FreedWhileHeld
                && !verdict.is_gone(),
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
            csi_metadata: self
                .csi_metadata
                .iter()
                .filter(|_| self.awaits_csi_metadata)
                .cloned()
                .collect(),
            ..Subject::unmounted(self.storage.clone())
        }
    }

    /// What operators call it: its first mount point, or else its device.
    pub fn name(&self) -> &Text {
        self.points.first().unwrap_or(&self.storage.source)
    }
}
