//! The `volume` gates: wait for the users, unmount, prove, record.

use std::cell::LazyCell;
use std::time::Duration;

use facts::gate::{Gate, GateState};
use facts::text::listed;
use facts::verdict::Verdict;
use facts::volume::{Role, VolumeReport};

use super::Drain;
use super::gates::{failed, passed, waiting};
use crate::storage::unmount_order::{MountTree, UnmountOrder};
use crate::storage::volume::Volume;
use crate::task::{Key, Task};
use crate::world::World;

/// A proof this recent when the last gate passes is not made again for the final fact.
const FRESH: Duration = Duration::from_secs(1);

/// An unmount that takes longer than this is waiting for something.
const SLOW: Duration = Duration::from_secs(5);

impl Drain {
    /// The volumes that this drain has to free.
    pub(super) fn volumes<'a>(&'a self, world: &'a World) -> impl Iterator<Item = &'a Volume> {
        world.volumes.iter().filter(|volume| self.role(volume) == Role::Managed)
    }

    pub(super) fn role(&self, volume: &Volume) -> Role {
        let id = &volume.storage.id;
        if self.resident.contains(id)
            || self.migration.spared.contains(id)
            || self.disks.left_in_use.contains_key(id)
        {
            Role::Resident
        } else {
            volume.role
        }
    }

    pub fn unmount_failed(&mut self) {
        self.survey_again = true;
    }

    pub(super) fn has_work_left(&self, world: &World) -> bool {
        let in_use = |it: &Volume| match it.verdict {
            Verdict::Mounted | Verdict::Held { .. } => true,
            Verdict::Unknown { lasting: false, .. } => {
                !world.tasks.is_running(&Key::VolumeFact(it.storage.id.clone()))
            }
            Verdict::Unknown { .. } | Verdict::Gone { .. } => false,
        };
        self.volumes(world).any(in_use)
    }

    /// The gates of the `chosen` volumes. `early` says why one's turn has not come.
    pub(super) fn volume_gates(
        &mut self,
        chosen: impl Fn(&Volume) -> bool,
        early: impl Fn(&Volume, &World) -> Option<String>,
        world: &mut World,
    ) -> Vec<Gate> {
        let tree = LazyCell::new(|| MountTree::new(&world.volumes, |volume| self.role(volume)));
        let plan = |it: &Volume| {
            if it.is_mounted() { tree.unmount_order(it) } else { UnmountOrder::default() }
        };
        let work: Vec<(Volume, UnmountOrder)> = self
            .volumes(world)
            .filter(|it| chosen(it))
            .map(|volume| (volume.clone(), plan(volume)))
            .collect();
        drop(tree);
        let gate = |(volume, unmount_order): (Volume, UnmountOrder)| {
            let (state, detail) = match early(&volume, world) {
                Some(reason) => waiting(reason),
                None => self.free(&volume, unmount_order, world),
            };
            let title = match volume.claims.as_slice() {
                [] => volume.name().to_string(),
                claims => listed(claims),
            };
            let name = format!("volume:{}", volume.storage.id);
            let lost = volume.path_lost.as_ref().filter(|_| state == GateState::Waiting);
            let lost =
                lost.map(|reason| format!("; storage path lost: {reason}")).unwrap_or_default();
            Gate::new(name, (state, format!("{title} {detail}{lost}")))
        };
        work.into_iter().map(gate).collect()
    }

    fn free(
        &mut self,
        volume: &Volume,
        plan: UnmountOrder,
        world: &mut World,
    ) -> (GateState, String) {
        if volume.is_disks {
            return self.free_disks(volume, world);
        }
        let id = &volume.storage.id;
        let acts = if volume.orchestrated {
            self.unmounts_for_plugin(volume, world)
        } else {
            self.acts(world)
        };
        if acts && !volume.orchestrated {
            let users = self.users_running(id, world);
            if !users.is_empty() {
                return waiting(format!("waits for {}", listed(users)));
            }
        }
        if acts && world.tasks.error(&Key::Unmount(id.clone())).is_some() {
            self.evict_holders(id, world);
        }
        // It leaves the mount table long before a slow unmount has written everything back.
        if world.tasks.is_running(&Key::Unmount(id.clone())) {
            return self.unmounting(volume, world);
        }
        if !volume.is_mounted() {
            if matches!(volume.verdict, Verdict::Held { .. }) {
                self.evict_holders(id, world);
            }
            if let Some(volume) = world.volumes.get_mut(id) {
                volume.awaits_csi_metadata = !acts && !volume.attachment_state.is_freed();
            }
            let state = self.prove(volume, world);
            world
                .volumes
                .get_mut(id)
                .into_iter()
                .for_each(|volume| volume.awaits_csi_metadata = false);
            return state;
        }
        if !acts && volume.attachment_state.is_freed() {
            let remedy = volume.points.iter().map(|point| format!("`umount {}`", point.quoted()));
            return waiting(format!(
                "is leaked: its plugin has let go, but it needs {}",
                listed(remedy)
            ));
        }
        if !acts {
            return waiting("is still mounted: the orchestrator has to unmount it");
        }
        if !plan.staying.is_empty() {
            return failed(format!("cannot go: {} stays mounted inside it", listed(plan.staying)));
        }
        if plan.steps.is_empty() {
            return waiting(format!("waits for {}, which is inside it", listed(plan.inner)));
        }
        if !self.users.contains_key(id) && !self.holders.contains_key(id) && self.surveyed {
            // It was mounted after the survey.
            self.survey_again = true;
            world.start(Task::Survey(world.subjects()));
            return waiting("is new: looking for its users");
        }
        // An agent mounts its own volumes again when it finds them gone.
        for step in plan.steps.iter().filter(|_| !volume.orchestrated) {
            if !self.undo.mounts.contains(step) {
                self.undo.mounts.push(step.clone());
            }
        }
        self.unmounts.insert(id.clone(), world.now);
        world.start(Task::Unmount { volume: id.clone(), steps: plan.steps });
        self.unmounting(volume, world)
    }

    fn unmounting(&mut self, volume: &Volume, world: &World) -> (GateState, String) {
        let id = &volume.storage.id;
        let Some(error) = world.tasks.error(&Key::Unmount(id.clone())) else {
            let since = *self.unmounts.entry(id.clone()).or_insert(world.now);
            let is_slow =
                volume.path_lost.is_none() && self.migration.is_past(since + SLOW, world.now);
            return waiting(match is_slow {
                true => {
                    format!("is being unmounted, and still waits for {}", backend(volume, world))
                }
                false => "is being unmounted".to_owned(),
            });
        };
        waiting(match self.holders.get(id).filter(|holders| !holders.is_empty()) {
            Some(holders) => format!("will not unmount ({error}); end {}", listed(holders)),
            None => format!("will not unmount ({error})"),
        })
    }

    pub(super) fn prove(&mut self, volume: &Volume, world: &mut World) -> (GateState, String) {
        let id = &volume.storage.id;
        let current = volume.judged_at >= self.budget.started;
        let covered = self.cover_of(volume, world).is_some();
        let fresh = self.closing_since.is_none_or(|since| volume.judged_at + FRESH >= since);
        let fence = !covered && self.needs_fence(volume);
        let verdict = format!("is {}", VolumeReport { path_lost: None, ..volume.report() }.state());
        match &volume.verdict {
            Verdict::Gone { .. } if current && self.disks.awaited.contains(id) => {
                return waiting("is being proven free");
            }
            Verdict::Gone { .. } if current && (fresh || covered) && !fence => {
                return passed(verdict);
            }
            Verdict::Unknown { lasting: true, .. } if current => return failed(verdict),
            _ => {
                self.undo.fenced.extend(fence.then(|| id.clone()));
                world.prove(id, fence);
            }
        }
        match volume.verdict {
            Verdict::Gone { .. } => waiting("is being proven free once more"),
            _ if current
                && !world.tasks.is_running(&Key::VolumeFact(volume.storage.id.clone())) =>
            {
                waiting(verdict)
            }
            _ => waiting("is being proven free"),
        }
    }
}

/// What has to answer before a volume's unmount can end.
fn backend(volume: &Volume, world: &World) -> String {
    let servers =
        volume.storage.servers.iter().filter_map(|it| world.processes.get(it.process.pid));
    let servers = listed(servers.map(|it| format!("{}[{}]", it.name, it.pid)));
    if !servers.is_empty() {
        format!("its FUSE server {servers}")
    } else if !volume.storage.peers.is_empty() {
        format!("its server {}", listed(&volume.storage.peers))
    } else {
        format!("{} to take its writes", volume.report().backing())
    }
}
