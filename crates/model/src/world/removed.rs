//! Forgets the volumes whose devices have long been removed, which would otherwise pile up on a node
//! that has disks attached and detached all day.

use facts::volume::VolumeId;

use super::state::World;
use crate::storage::volume::{AttachmentState, Epoch, Volume};
use crate::task::Task;

/// This many of the latest stay, for `check` and for the final fact.
const KEPT: usize = 32;
/// They are looked for each time that this many more volumes have been unmounted.
const STEP: usize = 16;

/// Nothing of ours, and nothing of an orchestrator's, depends on it.
fn is_idle(volume: &&Volume) -> bool {
    !volume.is_mounted()
        && volume.fence.is_none()
        && volume.closed.is_empty()
        && volume.attachment_state != AttachmentState::Claimed
}

impl World {
    /// Not while a drain is in force: `resume` may need any of its volumes.
    pub fn look_for_removed(&mut self) {
        // Their facts have been taken back by now.
        let forgetting = std::mem::take(&mut self.forgetting);
        let is_it = |it: &Volume| forgetting.contains(&(it.storage.id.clone(), it.epoch));
        if !forgetting.is_empty() {
            self.volumes.forget(is_it);
            let left = self.volumes.iter().filter(|it| is_it(it));
            self.forgetting = left.map(|it| (it.storage.id.clone(), it.epoch)).collect();
        }
        let idle = self.volumes.iter().filter(is_idle).count();
        self.idle_at_last_look = self.idle_at_last_look.min(idle);
        if idle >= KEPT.max(self.idle_at_last_look) + STEP {
            let each = self.volumes.iter().filter(is_idle).map(|it| (it.subject(), it.epoch));
            if self.try_start(Task::FindRemoved(each.collect())) {
                self.idle_at_last_look = idle;
            }
        }
    }

    /// `removed` have no device and no filesystem left. A later epoch is a later unmount.
    pub fn take_removed(&mut self, mut removed: Vec<(VolumeId, Epoch)>) {
        removed.sort_by_key(|(_, epoch)| epoch.0);
        removed.truncate(removed.len().saturating_sub(KEPT));
        for (id, epoch) in removed {
            if self.volumes.unchanged(&id, epoch).is_some() && !self.is_proving(&id) {
                // A fact that calls it removed is taken back first: nothing would notice its return.
                self.volumes.forget_one(&id, "it was removed long ago, and is watched no more");
                self.forgetting.extend(self.volumes.get(&id).map(|it| (id.clone(), it.epoch)));
            }
        }
    }
}
