//! The volumes of this node, kept in step with the mount table.

use std::collections::{BTreeMap, BTreeSet};

use facts::device::{BlockDevice, DeviceNumber};
use facts::text::Text;
use facts::verdict::Verdict;
use facts::volume::{Role, StorageKind, VolumeId};

use super::found::Found;
use super::history::History;
use super::mounts::{Mount, MountTable, Storage};
use super::selection::Selection;
use super::stack::Stack;
use super::volume::{Epoch, Volume};
use crate::time::BootTime;

#[derive(Clone, Debug, Default)]
pub struct Volumes {
    known: BTreeMap<VolumeId, Volume>,
    epochs: u64,
    /// By superblock. Numbers are reused, which bounds it.
    pub history: BTreeMap<DeviceNumber, History>,
    /// The last whole table. The daemon reads it afresh for whatever plans an unmount.
    pub mounts: Vec<Mount>,
    /// Whether the volumes are mounted just as the host's table has them.
    pub in_sync: bool,
    /// Whether the superblock probe runs.
    pub watching: bool,
}

impl Volumes {
    pub fn iter(&self) -> impl Iterator<Item = &Volume> {
        self.known.values()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Volume> {
        self.known.values_mut()
    }

    pub fn get(&self, id: &VolumeId) -> Option<&Volume> {
        self.known.get(id)
    }

    pub fn get_mut(&mut self, id: &VolumeId) -> Option<&mut Volume> {
        self.known.get_mut(id)
    }

    pub fn ids(&self, which: impl Fn(&&Volume) -> bool) -> Vec<VolumeId> {
        self.iter().filter(which).map(|volume| volume.storage.id.clone()).collect()
    }

    pub fn on(&self, filesystem: DeviceNumber) -> impl Iterator<Item = &Volume> {
        self.iter().filter(move |volume| volume.storage.filesystem == Some(filesystem))
    }

    /// The volumes that an earlier daemon has stored.
    pub fn restored(volumes: impl Iterator<Item = Volume>, last_epoch: Epoch) -> Self {
        let known = volumes.map(|volume| (volume.storage.id.clone(), volume)).collect();
        Self { known, epochs: last_epoch.0, ..Self::default() }
    }

    pub fn last_epoch(&self) -> Epoch {
        Epoch(self.epochs)
    }

    /// The volume, unless it has been mounted or unmounted since `epoch`.
    pub fn unchanged(&mut self, id: &VolumeId, epoch: Epoch) -> Option<&mut Volume> {
        self.get_mut(id).filter(|volume| volume.epoch == epoch && !volume.is_mounted())
    }

    /// Takes in a reading of the mount table. Returns the volumes that entered or left it.
    pub fn update(&mut self, mut table: MountTable, selection: &Selection) -> Vec<Volume> {
        let mut mounts: BTreeMap<DeviceNumber, Vec<&Mount>> = BTreeMap::new();
        for mount in &table.mounts {
            mounts.entry(mount.filesystem).or_default().push(mount);
        }
        let mut found: Vec<Found> = Vec::new();
        for storage in std::mem::take(&mut table.storage) {
            let storage = self.remembered(&storage).unwrap_or(storage);
            let own = storage.filesystem.and_then(|at| mounts.remove(&at)).unwrap_or_default();
            found.push(Found::mounted(storage, &own, selection));
        }
        for (point, storage) in std::mem::take(&mut table.bound) {
            Found::bind(&mut found, point, storage, selection);
        }
        let mut changed = Vec::new();
        let mut present = BTreeSet::new();
        for Found { storage, points, csi_mounts } in found {
            let role = selection.role(&storage, &points);
            let id = storage.id.clone();
            let mut volume = Volume::new(storage, role, points, Verdict::Mounted);
            (volume.last_seen, volume.seen_torn) = (table.read_at, !table.complete);
            volume.watched = self.watching;
            let before = self.known.get(&id);
            before.into_iter().for_each(|before| volume.inherit_facts(before));
            let leads =
                volume.points.first().is_some_and(|first| selection.csi_mount(first).is_some());
            volume.take_csi_mounts(csi_mounts, leads, before.filter(|before| before.is_mounted()));
            if let Some(before) = before.filter(|before| before.is_mounted()) {
                volume.epoch = before.epoch;
                volume.writeback = before.writeback;
                volume.path_lost.clone_from(&before.path_lost);
                if volume.storage.devices == before.storage.devices {
                    let witness = volume.storage.witness.take().or(before.storage.witness.clone());
                    (volume.storage, volume.is_identified) =
                        (Storage { witness, ..before.storage.clone() }, before.is_identified);
                }
                // As its mounts go it keeps its name, and must not slip out of a drain.
                let known: BTreeSet<&Text> = before.known_at.iter().collect();
                if volume.points.iter().all(|point| known.contains(point)) {
                    volume.known_at.clone_from(&before.known_at);
                    volume.points.sort_by_key(|point| point != before.name());
                    if selection.role(&volume.storage, &volume.known_at) == Role::Managed {
                        volume.role = Role::Managed;
                    }
                }
            } else {
                volume.epoch = self.next_epoch();
                self.take_up_overlapping(&volume);
                self.forget_predecessors(&volume.storage);
                changed.push(volume.clone());
            }
            present.insert(id.clone());
            self.known.insert(id, volume);
        }
        for volume in self.known.values_mut() {
            if volume.is_mounted() && !table.covers(volume.storage.filesystem) {
                // It is mounted now, so a superblock that has ended was an earlier one.
                (volume.last_seen, volume.superblock_ended) = (table.read_at, false);
                volume.seen_torn = !table.complete;
                present.insert(volume.storage.id.clone());
            }
        }
        if table.complete {
            let epoch = self.next_epoch();
            let fstypes: BTreeMap<DeviceNumber, &Text> =
                table.mounts.iter().map(|it| (it.filesystem, &it.fstype)).collect();
            for volume in self.known.values_mut() {
                if volume.is_mounted() && !present.contains(&volume.storage.id) {
                    volume.verdict = Verdict::unknown("unmounted, and not yet proven free");
                    volume.epoch = epoch;
                    (volume.judged_at, volume.unmounted_at) = (BootTime(0), table.read_at);
                    changed.push(volume.clone());
                    if volume.role == Role::Managed {
                        volume.points.clone_from(&volume.known_at);
                    }
                }
                // An anonymous number is given to another filesystem only once this one has ended.
                let anonymous = volume.storage.filesystem.filter(|number| number.major == 0);
                if !volume.is_mounted()
                    && anonymous.is_some_and(|it| {
                        fstypes
                            .get(&it)
                            .is_some_and(|now| Some(*now) != volume.storage.fstype.as_ref())
                    })
                {
                    volume.superblock_ended = true;
                }
            }
            // The role is worked out again, because a restart may have changed the configuration.
            self.known.retain(|_, it| {
                it.is_mounted()
                    || it.is_disks
                    || it.may_authorise()
                    || it.role == Role::Managed
                        && selection.role(&it.storage, &it.points) == Role::Managed
            });
        }
        self.mounts = if table.scope.is_none() { table.mounts } else { Vec::new() };
        self.in_sync = table.complete;
        changed
    }

    /// Takes in storage that is in use without being in the host's mount table.
    pub fn adopt(&mut self, storage: Storage, selection: &Selection) {
        let role = selection.role(&storage, &[]);
        if role == Role::Managed && !self.known.contains_key(&storage.id) {
            let verdict = Verdict::Held { holders: Vec::new() };
            let epoch = self.next_epoch();
            let volume = Volume { epoch, ..Volume::new(storage, role, Vec::new(), verdict) };
            self.known.insert(volume.storage.id.clone(), volume);
        }
    }

    /// Makes a volume of a stack's disks, unless there is one. It has the first disk's name.
    pub fn adopt_disks(&mut self, stack: &Stack) -> Option<VolumeId> {
        let storage = Storage {
            devices: stack.paths().cloned().collect(),
            disks: stack.disks.clone(),
            ..Storage::raw(stack.paths().next()?.clone())
        };
        let id = storage.id.clone();
        let before = self.known.get(&id).cloned();
        if before.as_ref().is_some_and(|it| it.is_disks && it.storage.devices == storage.devices) {
            return Some(id);
        }
        let verdict = Verdict::unknown("what lies on it is not yet proven closed");
        let mut volume = Volume::new(storage, Role::Managed, Vec::new(), verdict);
        (volume.is_disks, volume.epoch) = (true, self.next_epoch());
        if let Some(before) = before {
            volume.inherit_facts(&before);
            (volume.fence, volume.closed) = (before.fence, before.closed);
        }
        self.known.insert(id.clone(), volume);
        Some(id)
    }

    /// Replaces the verdict of an unmounted volume, and voids any proof of it that is under way.
    pub fn overrule(&mut self, id: &VolumeId, verdict: Verdict) {
        let epoch = self.next_epoch();
        if let Some(volume) = self.get_mut(id).filter(|it| !it.is_mounted()) {
            (volume.verdict, volume.epoch) = (verdict, epoch);
        }
    }

    /// Whether its orchestrator's name for it also stands for another volume, which may be in use.
    pub fn is_claim_in_use(&self, volume: &Volume) -> bool {
        self.with_claim_of(volume).any(|it| match it.verdict {
            Verdict::Mounted | Verdict::Held { .. } => true,
            // Two that are fenced must not keep each other from being proven.
            Verdict::Unknown { .. } => it.fence.is_none() && !it.said_gone,
            Verdict::Gone { .. } => false,
        })
    }

    /// The other volumes that have one of its handles. A name alone can be two pods' inline volumes.
    pub fn with_claim_of<'a>(&'a self, volume: &'a Volume) -> impl Iterator<Item = &'a Volume> {
        let has_it = |other: &Volume| {
            let mut handled = other.claims.iter().filter(|claim| claim.handle.is_some());
            handled.any(|claim| volume.claims.iter().any(|it| it.is(claim)))
        };
        self.iter().filter(move |other| other.storage.id != volume.storage.id && has_it(other))
    }

    /// Drops the chosen volumes that are not mounted. One of which the log says something untrue
    /// stays until that has been taken back, and so does one that it calls removed: nothing would
    /// notice if that came back.
    pub fn forget(&mut self, which: impl Fn(&Volume) -> bool) {
        for id in self.ids(|it| !it.is_mounted() && which(it)) {
            self.forget_one(&id, "another device has taken its place");
        }
    }

    /// `why` is for the fact that takes back one which calls it removed.
    pub fn forget_one(&mut self, id: &VolumeId, why: &str) {
        let Some(volume) = self.known.get(id) else { return };
        if volume.said_removed && volume.verdict.is_gone() {
            self.overrule(id, Verdict::unknown(why));
        } else if !volume.may_authorise() && (!volume.said_gone || volume.verdict.is_gone()) {
            self.known.remove(id);
        }
    }

    /// Drops the volumes whose devices have ceased to exist, and whose storage is mounted from new
    /// ones. The volumes on those answer for them.
    pub fn forget_replaced(&mut self) {
        let replaces = |new: &Storage, old: &Storage| {
            let by_disk = new
                .disks
                .iter()
                .any(|it| old.disks.iter().any(|before| before.is(it) && !before.shares_path(it)));
            let mappings = || new.devices.iter().filter(|it| it.is_dm_or_md() && it.wwid.is_some());
            let by_mapping = mappings().any(|it| {
                old.devices.iter().any(|on| on.wwid == it.wwid && on.diskseq != it.diskseq)
            });
            by_disk || by_mapping
        };
        let replaced = self.ids(|old| {
            !old.is_mounted()
                && self.iter().any(|new| new.is_mounted() && replaces(&new.storage, &old.storage))
        });
        self.forget(|volume| replaced.contains(&volume.storage.id));
    }

    pub fn events_lost(&mut self) {
        self.known.values_mut().for_each(|volume| volume.watched &= volume.is_mounted());
    }

    /// Returns the volumes that this concerns.
    pub fn superblock_ended(&mut self, filesystem: DeviceNumber, at: BootTime) -> Vec<VolumeId> {
        let mut concerned = Vec::new();
        for volume in self.known.values_mut().filter(|it| it.storage.filesystem == Some(filesystem))
        {
            // Device numbers are reused. Only an end that came after we last saw the volume mounted
            // is surely its own.
            if volume.last_seen < at {
                volume.superblock_ended = true;
            } else if volume.seen_torn {
                // It may have been, and then no other end will come.
                volume.watched = false;
            } else {
                continue;
            }
            concerned.push(volume.storage.id.clone());
        }
        concerned
    }

    fn next_epoch(&mut self) -> Epoch {
        self.epochs += 1;
        Epoch(self.epochs)
    }

    /// A device that vanishes under a live mount leaves sysfs; the volume keeps its identity.
    fn remembered(&self, storage: &Storage) -> Option<Storage> {
        if storage.kind != StorageKind::Block || !storage.devices.is_empty() {
            return None;
        }
        let same = |known: &&Volume| {
            known.is_mounted()
                && known.storage.filesystem == storage.filesystem
                && known.storage.source == storage.source
        };
        self.iter().find(same).map(|known| known.storage.clone())
    }

    /// A mount ends the `gone` of any other volume on the same device, or on its whole disk.
    fn take_up_overlapping(&mut self, mounted: &Volume) {
        let carries =
            |old: &BlockDevice| mounted.storage.devices.iter().any(|it| it.is_part_of(old));
        for volume in self.known.values_mut().filter(|it| it.said_gone && !it.is_mounted()) {
            if volume.storage.id != mounted.storage.id && volume.storage.devices.iter().any(carries)
            {
                (volume.verdict, volume.epoch) =
                    (Verdict::Held { holders: Vec::new() }, mounted.epoch);
            }
        }
    }

    /// Drops unmounted volumes whose device name now belongs to something else, which keeps the
    /// list as short as the list of device names.
    fn forget_predecessors(&mut self, storage: &Storage) {
        let reused = |old: &BlockDevice| storage.devices.iter().any(|new| new.path == old.path);
        self.forget(|volume| {
            let devices = &volume.storage.devices;
            volume.storage.id != storage.id && !devices.is_empty() && devices.iter().all(reused)
        });
    }
}
