//! Keeps watch over each fact that authorises a detach, and takes it back when it stops being true.
//!
//! A fence stops mounts but not plain opens, and a disk that was removed can come back.

use std::time::Duration;

use facts::device::BlockDevice;
use facts::text::listed;
use facts::verdict::{Proof, Verdict};
use facts::volume::{VolumeId, VolumeReport};

use super::state::World;
use crate::storage::stack::AttachedDisk;
use crate::storage::volume::Volume;
use crate::task::{Key, Task};
use crate::time::BootTime;

/// How often a fenced volume is proven again, for the openers that no event tells of.
const PERIOD: Duration = Duration::from_secs(10);

pub const CLAIM_IN_USE: &str = "its orchestrator has it in use by another device";

impl World {
    pub fn keep_reviewing(&mut self) {
        if self.disks_changed && self.volumes.iter().any(Volume::may_authorise) {
            self.disks_changed = !self.try_start(Task::ListDisks);
        }
        let is_back = |it: &&Volume| {
            it.may_authorise() && it.verdict.is_gone() && self.volumes.is_claim_in_use(it)
        };
        for id in self.volumes.ids(is_back) {
            self.take_back(&id, CLAIM_IN_USE);
        }
        let is_due = |it: &&Volume| {
            // The fact that takes it back comes first, and is then followed by a new one.
            let is_untrue = it.may_authorise() && !it.verdict.is_gone();
            !is_untrue && (it.is_in_doubt || next_proof(it).is_some_and(|at| at <= self.now))
        };
        for id in self.volumes.ids(is_due) {
            self.prove(&id, false);
        }
    }

    pub fn next_review(&self) -> Option<BootTime> {
        self.volumes.iter().filter_map(next_proof).filter(|at| *at > self.now).min()
    }

    /// Has the authorising facts about these volumes checked now.
    pub fn review(&mut self, ids: &[VolumeId]) {
        self.disks_changed = true;
        for id in ids {
            if let Some(volume) = self.volumes.get_mut(id).filter(|it| it.fence.is_some()) {
                volume.is_in_doubt = true;
            }
        }
    }

    /// Whether that check is done, and the fact log says what it has found.
    pub fn is_reviewed(&self, ids: &[VolumeId]) -> bool {
        let is_open = |id: &VolumeId| {
            let is_unsettled = |it: &Volume| {
                it.is_in_doubt || it.may_authorise() && (!it.verdict.is_gone() || it.unfencing)
            };
            self.is_proving(id) || self.volumes.get(id).is_some_and(is_unsettled)
        };
        let is_listing = (self.disks_changed || self.tasks.is_running(&Key::Disks))
            && self.volumes.iter().any(Volume::may_authorise);
        !is_listing && !ids.iter().any(is_open)
    }

    /// The devices that the fact log calls fenced. The daemon listens for writes to them.
    pub fn fenced_devices(&self) -> impl Iterator<Item = &BlockDevice> {
        self.volumes.iter().flat_map(said_fenced)
    }

    pub fn device_written(&mut self, device: &BlockDevice) {
        let is_hit = |it: &&Volume| said_fenced(it).any(|own| own == device);
        for id in self.volumes.ids(is_hit) {
            self.volumes.get_mut(&id).into_iter().for_each(|it| it.flushed = None);
            self.doubt(
                &id,
                &format!("{} was opened for writing in spite of its fence", device.path),
            );
        }
    }

    pub fn take_disks(&mut self, attached: &[AttachedDisk]) {
        let is_covered = |it: &Volume| {
            it.verdict.is_gone()
                && self.disks_beneath(&it.storage.id).is_some_and(Volume::may_authorise)
        };
        for id in self.volumes.ids(|it| it.may_authorise() || is_covered(it)) {
            let Some(Volume { storage, said_removed, .. }) = self.volumes.get(&id).cloned() else {
                continue;
            };
            let own = storage.disks_or_devices();
            let is_known = |it: &AttachedDisk| own.iter().any(|disk| disk.shares_path(&it.disk));
            let others: Vec<&AttachedDisk> = attached.iter().filter(|it| !is_known(it)).collect();
            let paths = |it: &AttachedDisk| listed(it.disk.paths.iter().map(|path| &path.path));
            // A fenced volume without disks is an earlier release's, and its next proof adds them.
            if storage.disks.is_empty() && !said_removed {
                continue;
            }
            let same = attached.iter().filter(|it| own.iter().any(|disk| disk.is(&it.disk)));
            // Before Linux 5.15, a device that comes back can look just like the removed one.
            let is_new = |path: &&BlockDevice| {
                said_removed || !own.iter().any(|disk| disk.paths.contains(path))
            };
            let twins =
                listed(same.flat_map(|it| &it.disk.paths).filter(is_new).map(|it| &it.path));
            if !twins.is_empty() {
                self.take_back(&id, &format!("its disk is attached again, as {twins}"));
                // The fence does not cover the new device.
                self.unfence(&id);
                continue;
            }
            let is_new_namesake = |other: &&&AttachedDisk| {
                let names = || other.disk.paths.iter().map(BlockDevice::instance);
                let by_serial = own.iter().any(|disk| {
                    disk.shares_serial(&other.disk)
                        && names().any(|it| !disk.same_serial.contains(&it))
                });
                let by_uuid = storage.uuid.as_ref().is_some_and(|it| other.uuids.contains(it))
                    && names().any(|it| !storage.same_uuid.contains(&it));
                by_serial || by_uuid
            };
            if let Some(other) = others.iter().find(is_new_namesake) {
                self.doubt(&id, &format!("{} has its serial or its UUID too", paths(other)));
            }
        }
    }

    /// To a reader, a fact that calls a volume not gone ends what was said of the disks beneath
    /// it. Whatever still holds of them has to be proven and said again.
    pub fn doubt_disks_beneath(&mut self, said: &VolumeReport) {
        let is_ended = |it: &&Volume| {
            let mut free = it.storage.disks.iter().filter(|disk| disk.free);
            // If a volume and the disks beneath it both did this, each would undo the other's fact.
            it.storage.id != said.id
                && !it.storage.is_layered()
                && it.may_authorise()
                && it.verdict.is_gone()
                && free.any(|disk| said.disks.iter().any(|other| other.is(disk)))
        };
        for id in self.volumes.ids(is_ended) {
            self.doubt(&id, &format!("{} lies on it, and is {}", said.name(), said.verdict.kind()));
        }
    }

    /// Takes the volume's fact back, and proves it again.
    pub fn doubt(&mut self, id: &VolumeId, reason: &str) {
        self.take_back(id, reason);
        if let Some(volume) = self.volumes.get_mut(id).filter(|it| !it.is_mounted()) {
            volume.is_in_doubt = true;
        }
    }

    fn take_back(&mut self, id: &VolumeId, reason: &str) {
        let verdict = match self.volumes.get(id).map(|it| &it.verdict) {
            Some(held @ Verdict::Held { .. }) => held.clone(),
            _ => Verdict::unknown(reason),
        };
        self.volumes.overrule(id, verdict);
    }
}

fn next_proof(volume: &Volume) -> Option<BootTime> {
    let is_fenced = volume.fence.is_some() && !volume.unfencing && !volume.is_mounted();
    is_fenced.then(|| volume.judged_at + PERIOD)
}

/// A mapping that has been closed has no node any more, and another may have got its name.
fn said_fenced(volume: &Volume) -> impl Iterator<Item = &BlockDevice> {
    let is_claimed =
        volume.said_fenced && volume.verdict != Verdict::Gone { proof: Proof::SuperblockEnded };
    let paths = volume.storage.disks.iter().filter(|disk| disk.free).flat_map(|disk| &disk.paths);
    volume.storage.devices.iter().chain(paths).filter(move |_| is_claimed)
}
