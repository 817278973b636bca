//! An operator's requests about one volume, whose answers have to wait for a task: a proof, an
//! unmount, or the end of a fence.

use facts::text::{Text, listed};
use facts::volume::{Role, VolumeId, VolumeReport};

use crate::model::Model;
use crate::refusal::Refusal;
use crate::storage::mounts::Storage;
use crate::storage::unmount_order::MountTree;
use crate::task::{Key, Task};
use crate::time::BootTime;
use crate::world::state::World;

/// It is passed to [`Model::poll`] until that gives an [`Answer`].
pub struct Pending(Awaited);

pub enum Answer {
    Volume(Box<VolumeReport>),
    /// The volume that stands for released disks, and why their mappings were not all closed.
    Disks(Box<VolumeReport>, Option<String>),
    /// With a warning, or else an empty string.
    Done(String),
    Refused(String),
}

enum Awaited {
    Volume(VolumeId, RequestStage),
    Review(Vec<VolumeId>),
}

enum RequestStage {
    Proof(FreshProof),
    Unmount,
    Unfence,
    /// The stack on the volume's disks is being closed. [`RequestStage::DisksProof`] comes next.
    CloseStack,
    DisksProof(FreshProof),
}

/// A proof no older than the request, and with `fence`, one that has raised or found a fence.
struct FreshProof {
    asked: BootTime,
    fence: bool,
    has_begun: bool,
}

impl Model {
    /// Takes a device that is mounted nowhere as a volume, unless the configuration leaves it out.
    pub fn adopt(&mut self, storage: Storage, now: BootTime) -> Option<VolumeReport> {
        self.begin_change(now);
        let id = storage.id.clone();
        self.world.volumes.adopt(storage, &self.world.settings.selection);
        self.volume(&id)
    }

    /// Proves a volume now, and records the result.
    pub fn check(&mut self, id: VolumeId, fence: bool, now: BootTime) -> Pending {
        self.begin_change(now);
        Pending(Awaited::Volume(
            id,
            RequestStage::Proof(FreshProof { asked: now, fence, has_begun: false }),
        ))
    }

    /// Unmounts a volume: everywhere, or only at and below `point`.
    pub fn unmount(
        &mut self,
        id: VolumeId,
        point: Option<&Text>,
        now: BootTime,
    ) -> Result<Pending, Refusal> {
        self.begin_change(now);
        self.ensure_enforcing()?;
        let world = &mut self.world;
        let volume = world.volumes.get(&id).filter(|volume| volume.role == Role::Managed);
        let volume = volume.ok_or_else(|| Refusal::NotManaged(id.clone()))?;
        let mut order = MountTree::new(&world.volumes, |volume| volume.role).unmount_order(volume);
        let is_chosen =
            |path: &Text| point.is_none_or(|point| path.as_path().starts_with(point.as_path()));
        let nested: Vec<&Text> =
            order.inner.iter().chain(&order.staying).filter(|it| is_chosen(it)).collect();
        if !nested.is_empty() {
            return Err(Refusal::Nested(listed(nested)));
        }
        order.steps.retain(|step| is_chosen(&step.mount.point));
        world.tasks.clear(&Key::Unmount(id.clone()));
        world.start(Task::Unmount { volume: id.clone(), steps: order.steps });
        Ok(Pending(Awaited::Volume(id, RequestStage::Unmount)))
    }

    /// Closes what is stacked on the disks beneath a volume, and proves and fences them.
    pub fn release_disks(&mut self, id: VolumeId, now: BootTime) -> Result<Pending, Refusal> {
        self.begin_change(now);
        self.ensure_enforcing()?;
        self.world.forget_stack(&id);
        self.world.tasks.clear(&Key::Stack);
        Ok(Pending(Awaited::Volume(id, RequestStage::CloseStack)))
    }

    /// Undoes `release`.
    pub fn unfence(&mut self, id: VolumeId, now: BootTime) -> Pending {
        self.begin_change(now);
        self.world.put_back(&id);
        Pending(Awaited::Volume(id, RequestStage::Unfence))
    }

    /// Checks the authorising facts about these volumes against the machine.
    pub fn review(&mut self, ids: Vec<VolumeId>, now: BootTime) -> Pending {
        self.begin_change(now);
        self.world.review(&ids);
        Pending(Awaited::Review(ids))
    }

    /// Starts what the request needs next. Call it before and after [`Model::actions`].
    pub fn poll(&mut self, pending: &mut Pending) -> Option<Answer> {
        let world = &mut self.world;
        let (id, stage) = match &mut pending.0 {
            Awaited::Volume(id, stage) => (&*id, stage),
            Awaited::Review(ids) => return world.is_reviewed(ids).then(|| reviewed(ids, world)),
        };
        let Some(volume) = world.volumes.get(id) else {
            return Some(Answer::Refused(format!("{id} is not a volume any more")));
        };
        let error = |key: Key, world: &World| world.tasks.error(&key).map(str::to_owned);
        match stage {
            RequestStage::Proof(proof) => proof.poll(id, world).map(Answer::Volume),
            RequestStage::Unmount if world.tasks.is_running(&Key::Unmount(id.clone())) => None,
            RequestStage::Unmount => Some(
                error(Key::Unmount(id.clone()), world)
                    .map_or(Answer::Done(String::new()), Answer::Refused),
            ),
            RequestStage::Unfence if volume.unfencing => {
                let error = error(Key::Unfence(id.clone()), world)
                    .or(error(Key::VolumeFact(id.clone()), world))?;
                Some(Answer::Refused(format!("the fence stays for now: {error}")))
            }
            RequestStage::Unfence => match world.disks_beneath(id) {
                Some(disks) if disks.unfencing || disks.reopening => None,
                disks => {
                    let warning =
                        disks.and_then(|it| error(Key::Mappings(it.storage.id.clone()), world));
                    Some(warning.map_or(Answer::Volume(Box::new(volume.report())), Answer::Done))
                }
            },
            RequestStage::CloseStack => match world.close_for_release(id) {
                Ok(disks) => {
                    let proof = FreshProof { asked: world.now, fence: true, has_begun: false };
                    pending.0 = Awaited::Volume(disks?, RequestStage::DisksProof(proof));
                    self.poll(pending)
                }
                Err(reason) => Some(Answer::Refused(reason)),
            },
            RequestStage::DisksProof(proof) => {
                Some(Answer::Disks(proof.poll(id, world)?, error(Key::Mappings(id.clone()), world)))
            }
        }
    }
}

impl FreshProof {
    /// Returns the volume once the proof is made.
    fn poll(&mut self, id: &VolumeId, world: &mut World) -> Option<Box<VolumeReport>> {
        let volume = world.volumes.get(id)?;
        let is_proven = volume.judged_at >= self.asked && (self.has_begun || !self.fence);
        if volume.is_mounted() || is_proven && !world.is_proving(id) {
            return Some(Box::new(volume.report()));
        }
        if !world.is_proving(id) {
            world.tasks.clear(&Key::Prove(id.clone()));
            world.prove(id, self.fence);
            self.has_begun = world.is_proving(id);
        }
        None
    }
}

/// A daemon that has lost its predecessor's state keeps no watch over that one's facts.
fn reviewed(ids: &[VolumeId], world: &World) -> Answer {
    match ids.iter().find(|id| !world.volumes.get(id).is_some_and(|it| it.verdict.is_gone())) {
        Some(id) => {
            Answer::Refused(format!("the daemon does not know {id} to be gone; release it again"))
        }
        None => Answer::Done(String::new()),
    }
}
