//! Volumes and mounts in version 1 of state.json.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use facts::claim::Claim;
use facts::device::{BlockDevice, DeviceNumber};
use facts::disk::Disk;
use facts::process::ProcessId;
use facts::text::Text;
use facts::verdict::{Proof, Verdict, Writeback};
use facts::volume::{Role, StorageKind, VolumeId};
use serde::{Deserialize, Serialize};

use super::convert::{Stored, stored_enum, stored_struct};
use crate::storage::inventory::Volumes;
use crate::storage::mounts::{Mount, MountCopy, MountId, Server, Storage};
use crate::storage::stack::{Mapping, MappingKind};
use crate::storage::unmount_order::UnmountStep;
use crate::storage::volume::{AttachmentState, Epoch, Volume};
use crate::time::BootTime;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct VolumesV1 {
    known: BTreeMap<VolumeId, VolumeV1>,
    epochs: u64,
}

impl Stored for VolumesV1 {
    type Runtime = Volumes;

    fn save(volumes: &Volumes) -> Self {
        let save = |volume: &Volume| {
            // The system's filesystems can be bound in thousands of places, which the next daemon
            // reads for itself.
            let most = if volume.role == Role::Resident { 1 } else { usize::MAX };
            let [points, known_at] = [&volume.points, &volume.known_at]
                .map(|it| it.iter().take(most).cloned().collect());
            (volume.storage.id.clone(), VolumeV1 { points, known_at, rest: Stored::save(volume) })
        };
        Self { known: volumes.iter().map(save).collect(), epochs: volumes.last_epoch().0 }
    }

    fn load(self) -> Volumes {
        let load = |VolumeV1 { points, known_at, rest }| {
            let mut volume = Volume { points, known_at, ..rest.load() };
            // Version 0.1.0 did not store this.
            volume.said_removed |= volume.verdict == Verdict::Gone { proof: Proof::DeviceRemoved };
            volume
        };
        Volumes::restored(self.known.into_values().map(load), Epoch(self.epochs))
    }
}

#[derive(Debug, Serialize, Deserialize)]
struct VolumeV1 {
    points: Vec<Text>,
    known_at: Vec<Text>,
    #[serde(flatten)]
    rest: VolumeFieldsV1,
}

stored_struct!(VolumeFieldsV1 for Volume {
    copied {
        role: Role,
        verdict: Verdict,
        judged_at: BootTime,
        epoch: Epoch,
        said_gone: bool,
        said_fenced: bool,
        #[serde(default)] said_removed: bool,
        #[serde(default)] flushed: Option<u64>,
        #[serde(default)] is_disks: bool,
        #[serde(default)] reopening: bool,
        fence: Option<ProcessId>,
        unfencing: bool,
        writeback: Writeback,
        path_lost: Option<String>,
        superblock_ended: bool,
        #[serde(default)] orchestrated: bool,
        #[serde(default)] is_hosts: bool,
        #[serde(default)] claims: Vec<Claim>,
        #[serde(default, rename = "tenants")] workloads: BTreeSet<Text>,
    }
    converted {
        storage: StorageV1,
        #[serde(default)] closed: Vec<MappingV1>,
        #[serde(default, rename = "custody")] attachment_state: AttachmentStateV1,
    }
    rest: Volume::new(Storage::default(), Role::Managed, Vec::new(), Verdict::Mounted)
});

stored_enum!(#[derive(Default)] AttachmentStateV1 for AttachmentState {
    #[default] Unknown,
    UnclaimedSince(since: BootTime),
    Claimed,
    Freed,
    FreedWhileHeld,
    Over,
});

stored_struct!(StorageV1 for Storage {
    copied {
        id: VolumeId,
        kind: StorageKind,
        filesystem: Option<DeviceNumber>,
        fstype: Option<Text>,
        source: Text,
        devices: Vec<BlockDevice>,
        witness: Option<Text>,
        uuid: Option<Text>,
        peers: Vec<IpAddr>,
        #[serde(default)] disks: Vec<Disk>,
        #[serde(default)] same_uuid: Vec<Text>,
        #[serde(default)] aliases: Vec<Text>,
    }
    converted { servers: Vec<ServerV1>, }
});

stored_struct!(ServerV1 for Server {
    copied { process: ProcessId, command: u32, }
    converted {}
});

stored_struct!(MappingV1 for Mapping {
    copied { device: BlockDevice, beneath: Vec<BlockDevice>, reopens: bool, }
    converted { kind: MappingKindV1, }
});

stored_enum!(#[serde(tag = "type", rename_all = "kebab-case")] MappingKindV1 for MappingKind {
    Lvm { volume: Text },
    Crypt { unit: Option<Text> },
    Multipath,
    Table { table: String, read_only: bool },
    Md,
    Bcache,
    Loop { options: Vec<String> },
    Internal,
    Unknown,
});

stored_struct!(UnmountStepV1 for UnmountStep {
    copied {}
    converted { mount: MountV1, storage: Option<StorageV1>, }
});

stored_struct!(MountCopyV1 for MountCopy {
    copied { namespace: u64, file: Text, origin: Text, }
    converted { mount: MountV1, }
});

stored_struct!(MountV1 for Mount {
    copied {
        id: MountId,
        parent: MountId,
        filesystem: DeviceNumber,
        root: Text,
        point: Text,
        options: Text,
        fstype: Text,
        source: Text,
        filesystem_options: Text,
        #[serde(default)] follows: bool,
    }
    converted {}
});
