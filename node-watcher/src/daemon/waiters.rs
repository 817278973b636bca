//! Questions whose answer has to wait for the model: a proof, an unmount, a fence's end.

use tokio::sync::oneshot;

use super::Daemon;
use super::protocol::Reply;
use crate::model::storage::VolumeId;
use crate::model::task::Key;
use crate::model::time::BootTime;
use crate::model::world::World;

pub struct Waiter {
    pub volume: VolumeId,
    pub wish: Wish,
    pub answer: oneshot::Sender<Reply>,
}

pub enum Wish {
    /// A proof no older than this, and with `fence`, one that has raised or found a fence.
    Proof {
        asked: BootTime,
        fence: bool,
        begun: bool,
    },
    Unmount,
    Unfence,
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
        let id = &self.volume;
        let Some(volume) = world.volumes.get(id) else {
            return Some(Reply::Refused(format!("{id} is not a volume any more")));
        };
        let report = Reply::Volume(Box::new(volume.report()));
        let outcome = |key: Key, world: &World| match world.tasks.error(&key) {
            Some(error) => Reply::Refused(error.to_owned()),
            None => Reply::Done(String::new()),
        };
        match &mut self.wish {
            Wish::Unmount if world.tasks.is_running(&Key::Unmount(id.clone())) => None,
            Wish::Unmount => Some(outcome(Key::Unmount(id.clone()), world)),
            Wish::Unfence if !volume.unfencing => Some(report),
            Wish::Unfence => {
                let keys = [Key::Unfence(id.clone()), Key::VolumeFact(id.clone())];
                let error = keys.iter().find_map(|key| world.tasks.error(key))?;
                Some(Reply::Refused(format!("the fence stays for now: {error}")))
            }
            Wish::Proof { .. } if volume.is_mounted() => Some(report),
            Wish::Proof { .. } if world.is_proving(id) => None,
            Wish::Proof { asked, fence, begun } => {
                if volume.judged_at >= *asked && (*begun || !*fence) {
                    return Some(report);
                }
                world.tasks.clear(&Key::Prove(id.clone()));
                world.prove(id, *fence);
                *begun = world.is_proving(id);
                None
            }
        }
    }
}
