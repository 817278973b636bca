//! Questions whose answer has to wait for the model: a proof, an unmount, a fence's end.

use facts::volume::{VolumeId, VolumeReport};
use model::task::Key;
use model::time::BootTime;
use model::world::World;
use tokio::sync::oneshot;

use super::Daemon;
use super::protocol::Reply;

pub struct Waiter {
    pub request: Awaited,
    pub answer: oneshot::Sender<Reply>,
}

pub enum Awaited {
    Volume(VolumeId, VolumeRequest),
    Review(Vec<VolumeId>),
}

pub enum VolumeRequest {
    Proof(FreshProof),
    Unmount,
    Unfence,
    /// The stack on its disks is closed. The wish for their proof comes next.
    Disks,
    DisksProof(FreshProof),
}

/// A proof no older than the question, and with `fence`, one that has raised or found a fence.
pub struct FreshProof {
    asked: BootTime,
    fence: bool,
    begun: bool,
}

impl FreshProof {
    pub fn new(asked: BootTime, fence: bool) -> Self {
        Self { asked, fence, begun: false }
    }

    /// Returns the volume once the proof is made.
    fn progress(&mut self, id: &VolumeId, world: &mut World) -> Option<Box<VolumeReport>> {
        let volume = world.volumes.get(id)?;
        let is_proven = volume.judged_at >= self.asked && (self.begun || !self.fence);
        if volume.is_mounted() || is_proven && !world.is_proving(id) {
            return Some(Box::new(volume.report()));
        }
        if !world.is_proving(id) {
            world.tasks.clear(&Key::Prove(id.clone()));
            world.prove(id, self.fence);
            self.begun = world.is_proving(id);
        }
        None
    }
}

impl Daemon {
    pub(super) fn serve_waiters(&mut self) {
        for mut waiter in std::mem::take(&mut self.waiters) {
            match waiter.progress(&mut self.model.world) {
                Some(reply) => drop(waiter.answer.send(reply)),
                None if waiter.answer.is_closed() => {}
                None => self.waiters.push(waiter),
            }
        }
    }
}

impl Waiter {
    fn progress(&mut self, world: &mut World) -> Option<Reply> {
        let (id, request) = match &mut self.request {
            Awaited::Volume(id, request) => (&*id, request),
            Awaited::Review(ids) => return world.is_reviewed(ids).then(|| reviewed(ids, world)),
        };
        let Some(volume) = world.volumes.get(id) else {
            return Some(Reply::Refused(format!("{id} is not a volume any more")));
        };
        let report = Reply::Volume(Box::new(volume.report()));
        let outcome = |key: Key, world: &World| match world.tasks.error(&key) {
            Some(error) => Reply::Refused(error.to_owned()),
            None => Reply::Done(String::new()),
        };
        match request {
            VolumeRequest::Unmount if world.tasks.is_running(&Key::Unmount(id.clone())) => None,
            VolumeRequest::Unmount => Some(outcome(Key::Unmount(id.clone()), world)),
            VolumeRequest::Unfence if !volume.unfencing => match world.disks_beneath(id) {
                Some(disks) if disks.unfencing || disks.reopening => None,
                Some(disks) => {
                    let warning = world.tasks.error(&Key::Mappings(disks.storage.id.clone()));
                    Some(warning.map_or(report, |it| Reply::Done(it.to_owned())))
                }
                None => Some(report),
            },
            VolumeRequest::Disks => match world.close_for_release(id) {
                Ok(Some(disks)) => {
                    let proof = VolumeRequest::DisksProof(FreshProof::new(world.now, true));
                    self.request = Awaited::Volume(disks, proof);
                    self.progress(world)
                }
                Ok(None) => None,
                Err(reason) => Some(Reply::Refused(reason)),
            },
            VolumeRequest::Unfence => {
                let keys = [Key::Unfence(id.clone()), Key::VolumeFact(id.clone())];
                let error = keys.iter().find_map(|key| world.tasks.error(key))?;
                Some(Reply::Refused(format!("the fence stays for now: {error}")))
            }
            VolumeRequest::Proof(proof) => proof.progress(id, world).map(Reply::Volume),
            VolumeRequest::DisksProof(proof) => {
                let disks = proof.progress(id, world)?;
                let error = world.tasks.error(&Key::Mappings(id.clone()));
                Some(Reply::Disks(disks, error.map(str::to_owned)))
            }
        }
    }
}

/// A daemon that has lost its predecessor's state keeps no watch over that one's facts.
fn reviewed(ids: &[VolumeId], world: &World) -> Reply {
    match ids.iter().find(|id| !world.volumes.get(id).is_some_and(|it| it.verdict.is_gone())) {
        Some(id) => {
            Reply::Refused(format!("the daemon does not know {id} to be gone; release it again"))
        }
        None => Reply::Done(String::new()),
    }
}
