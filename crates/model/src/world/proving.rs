//! From a proof to a fact, and from a fence to its end.

use facts::statement::Statement;
use facts::verdict::{Proof, Verdict, Writeback};
use facts::volume::{VolumeId, VolumeReport};

use super::review::CLAIM_IN_USE;
use super::state::World;
use crate::storage::inspection::Judgement;
use crate::storage::volume::{Epoch, Volume};
use crate::task::{Action, Key, Task};
use crate::time::BootTime;

impl World {
    /// Whether a proof of the volume, or the fact that follows from one, is under way.
    pub fn is_proving(&self, id: &VolumeId) -> bool {
        self.tasks.is_running(&Key::Prove(id.clone()))
            || self.tasks.is_running(&Key::VolumeFact(id.clone()))
    }

    pub fn prove(&mut self, id: &VolumeId, fence: bool) {
        // An unmount's result has to be in first: it says whether write-back succeeded.
        let busy = self.is_proving(id)
            || self.is_closing(id)
            || self.tasks.is_running(&Key::Unmount(id.clone()));
        let ready = |volume: &&Volume| !volume.is_mounted() && !volume.unfencing && !busy;
        if let Some(volume) = self.volumes.get(id).filter(ready) {
            let (subject, epoch) = (volume.subject(), volume.epoch);
            if self.try_start(Task::Prove { subject, epoch, began: self.now, fence }) {
                self.volumes.get_mut(id).into_iter().for_each(|it| it.is_in_doubt = false);
            }
        }
    }

    /// A proof that is under way is most likely scanning for holders that have gone. One that may
    /// raise a fence is left to finish.
    pub fn prove_without_delay(&mut self, id: VolumeId) {
        let key = Key::Prove(id);
        let overtaken =
            self.tasks.give_up(&key, |it| matches!(it, Task::Prove { fence: false, .. }));
        self.actions.extend(overtaken.map(Action::Cancel));
        self.tasks.clear(&key);
    }

    pub fn take_judgement(
        &mut self,
        id: &VolumeId,
        epoch: Epoch,
        began: BootTime,
        judgement: Judgement,
    ) {
        let Judgement { mut verdict, fence, is_fence_partial, storage, flushed, damaged, lives } =
            judgement;
        // A fence stands, whatever has become of the verdict.
        if let Some(volume) = self.volumes.get_mut(id).filter(|_| fence.is_some()) {
            volume.fence = fence;
        }
        // The proof may have found a fence that is being dropped for another volume's sake.
        let is_falling = fence.is_some_and(|fence| {
            !self.processes.has(fence)
                || self.volumes.iter().any(|it| it.unfencing && it.fence == Some(fence))
        });
        if is_fence_partial || is_falling {
            self.unfence(id);
        }
        let Some(known) = self.volumes.get(id) else { return };
        if verdict.is_gone() && fence.is_some() && self.volumes.is_claim_in_use(known) {
            verdict = Verdict::unknown(CLAIM_IN_USE);
        }
        let may_be_back = self.volumes.with_claim_of(known).any(|it| !it.verdict.is_gone());
        let Some(volume) = self.volumes.unchanged(id, epoch) else { return };
        let was_written = volume.flushed.zip(flushed).is_some_and(|(before, now)| before != now);
        (volume.judged_at, volume.flushed) = (began, flushed.or(volume.flushed));
        let before = volume.report();
        if let Some(storage) = storage {
            volume.storage = storage;
        }
        // An orchestrator's volume may be mounted on another node by now, and so look unclean.
        if damaged && !(volume.orchestrated && volume.writeback == Writeback::Unknown) {
            volume.writeback = Writeback::Failed;
        } else if lives && volume.writeback == Writeback::Succeeded {
            volume.writeback = Writeback::Unknown;
        }
        // A device without an identity shows no twin, but its orchestrator's name for it does.
        if may_be_back && verdict == (Verdict::Gone { proof: Proof::DeviceRemoved }) {
            verdict = Verdict::Gone { proof: Proof::SuperblockEnded };
        }
        if !verdict.is_gone() || volume.unfencing {
            volume.verdict = if verdict.is_gone() { unfenced() } else { verdict };
            if volume.is_disks {
                self.forget_stack(id);
            }
            return self.tasks.back_off(Key::Prove(id.clone()), None, self.now);
        }
        if was_written && volume.said_fenced {
            return self.doubt(id, "it was written to in spite of its fence");
        }
        self.tasks.clear(&Key::Prove(id.clone()));
        let now = volume.report_as(verdict, fence.is_some());
        let is_news = (&now.verdict, now.fenced) != (&before.verdict, before.fenced)
            || volume.may_authorise()
                && (&now.disks, &now.same_uuid) != (&before.disks, &before.same_uuid);
        if is_news {
            // Nobody is told before the log has it.
            volume.verdict = Verdict::unknown("its proof is being recorded");
            volume.said_gone = true;
            volume.said_fenced |= now.fenced;
            volume.said_removed |= now.is_removed();
            // A twin may have been attached since the proof looked.
            self.disks_changed = true;
            let volume = now.for_fact(false);
            self.tasks.clear(&Key::VolumeFact(id.clone()));
            self.start(Task::Record {
                statement: Statement::Volume { volume: Box::new(volume) },
                epoch,
            });
        }
    }

    pub fn volume_recorded(&mut self, said: VolumeReport, epoch: Epoch, error: Option<String>) {
        if error.is_none() && !said.verdict.is_gone() {
            self.doubt_disks_beneath(&said);
        }
        let removed = said.is_removed();
        let VolumeReport { id, verdict, fenced, .. } = said;
        if let Some(volume) = self.volumes.get_mut(&id).filter(|_| error.is_none()) {
            (volume.said_gone, volume.said_fenced) = (verdict.is_gone(), fenced);
            volume.said_removed = removed;
        }
        if !verdict.is_gone() {
            if error.is_some() {
                self.tasks.back_off(Key::VolumeFact(id), error, self.now);
            }
        } else if let Some(volume) = self.volumes.unchanged(&id, epoch) {
            volume.verdict = error.map_or(verdict, |error| {
                Verdict::unknowable(format!("its proof cannot be recorded: {error}"))
            });
        }
    }

    /// Someone may be about to detach on the strength of the fence, so it falls only after the
    /// fact that says so has gone out.
    pub fn unfence(&mut self, id: &VolumeId) {
        // A disk's fence covers the volumes on its partitions too.
        let Some(fence) = self.volumes.get(id).and_then(|volume| volume.fence) else { return };
        for volume in self.volumes.iter_mut().filter(|volume| volume.fence == Some(fence)) {
            volume.unfencing = true;
        }
    }

    pub fn fence_lowered(&mut self, id: &VolumeId) {
        if let Some(volume) = self.volumes.get_mut(id) {
            (volume.fence, volume.unfencing) = (None, false);
        }
    }

    /// Follows each `gone` in the log that has stopped being true with a fact that says so.
    pub fn keep_facts_true(&mut self) {
        let ids = self.volumes.ids(|volume| volume.said_gone || volume.fence.is_some());
        for id in ids {
            let busy = self.is_proving(&id) || self.tasks.is_running(&Key::Unfence(id.clone()));
            let Some(volume) = self.volumes.get_mut(&id).filter(|_| !busy) else { continue };
            if volume.fence.is_some_and(|fence| !self.processes.has(fence)) {
                // A fence ends by itself when its disk is detached, which a proof will then say.
                volume.is_in_doubt |= !volume.unfencing && !volume.is_mounted();
                (volume.fence, volume.unfencing) = (None, false);
            }
            let fence_holds = volume.fence.is_some() && !volume.unfencing;
            if volume.said_fenced && !fence_holds && volume.verdict.is_gone() {
                volume.verdict = unfenced();
            }
            let in_use = matches!(volume.verdict, Verdict::Mounted | Verdict::Held { .. });
            if volume.said_gone && in_use || volume.may_authorise() && !volume.verdict.is_gone() {
                let volume = Box::new(volume.report().for_fact(false));
                self.record(Statement::Volume { volume });
            } else if let Some(fence) = volume.fence.filter(|_| volume.unfencing)
                && !self.volumes.iter().any(|it| it.fence == Some(fence) && it.said_fenced)
            {
                self.start(Task::Unfence { volume: id, fence });
            }
        }
    }
}

fn unfenced() -> Verdict {
    Verdict::unknown("its fence is dropped")
}
