//! Undoes a drain, in the reverse of its order: the final fact, the fences, the mappings, the
//! mounts and units, and last the cordon.

use facts::drain::Trigger;
use facts::statement::StatementKind;
use facts::text::{Text, listed};
use facts::verdict::Verdict;

use super::phase::Phase;
use super::state::{Drain, ResumeState};
use crate::cluster::{ClusterWorkload, Life};
use crate::event::{Event, EventKind};
use crate::plan::rules::Request;
use crate::plan::schedule::Schedule;
use crate::steps::state::EvictState;
use crate::task::{Key, Task};
use crate::world::state::World;

/// How many proofs may fail to tell whether a volume has a fence, before the resume goes on.
const UNFENCE_ATTEMPTS: u32 = 4;

impl Drain {
    pub(crate) fn begin_resume(&mut self, world: &mut World) {
        world.abandon(|key| {
            matches!(key, Key::Survey | Key::Announce | Key::Unit(_) | Key::Kill(_) | Key::Evict(_))
                || matches!(
                    key,
                    Key::PostDrainAction | Key::NodeFact(StatementKind::Final) | Key::Diagnose
                )
                || key.is_traffic()
        });
        if self.phase != Phase::Resuming {
            // It is another drain's, and its result would be taken for this one's.
            world.abandon(|key| *key == Key::Restore);
        }
        if self.rules.evacuates && self.authorisation.stands {
            self.authorisation.retraction.get_or_insert("the node is being resumed".to_owned());
        }
        self.phase = Phase::Resuming;
        if self.resume == ResumeState::Restored {
            self.resume = ResumeState::NotBegun;
        }
    }

    pub(crate) fn cancel(self, world: &mut World) -> Self {
        self.outlive_shutdown("the shutdown was cancelled", world)
    }

    /// The shutdown has run to its end, and systemd has started again on the same kernel. As after
    /// any reboot, what the shutdown unmounted and stopped is systemd's to bring back.
    pub(crate) fn end_after_soft_reboot(mut self, world: &mut World) -> Self {
        if !self.rules.is_commanded {
            let undo = &mut self.execution.undo;
            (undo.mounts, undo.copies, undo.agent) = Default::default();
            // A runtime does not start at boot what it has been told to stop.
            undo.units.retain(|_, unit| unit.container().is_some_and(|it| it.starts_at_boot));
        }
        self.outlive_shutdown("the machine has soft-rebooted", world)
    }

    /// A drain that an operator had asked for goes on. Any other is undone.
    fn outlive_shutdown(mut self, reason: &str, world: &mut World) -> Self {
        if !self.is_draining() {
            self.authorisation.retraction = Some(reason.to_owned());
        }
        if self.rules.is_commanded {
            let schedule = Schedule::commanded(world.now, world.settings.deadline, &world.settings);
            let request = Request { drain_mode: self.rules.drain_mode, ..Request::default() };
            let mut drain = Self::begin(Trigger::Command, schedule, Some(self), world);
            drain.apply(request, world);
            return drain;
        }
        self.rules.trigger = Trigger::Command;
        self.begin_resume(world);
        self
    }

    /// Drops the fences of a shutdown that is off, once its final fact is retracted.
    pub(super) fn drop_fences_if_cancelled(&mut self, world: &mut World) {
        let keeps_fences = self.target().is_some() || self.rules.evacuates;
        let is_wanted = self.is_shutdown() || keeps_fences && self.is_in_force();
        if is_wanted || self.authorisation.stands || self.execution.undo.fenced.is_empty() {
            return;
        }
        let since = match self.resume {
            ResumeState::Unfencing { since } => since,
            _ => world.now,
        };
        self.resume = ResumeState::Unfencing { since };
        self.execution.undo.fenced.retain(|id| {
            let Some(volume) = world.volumes.get(id) else { return false };
            if volume.fence.is_some() {
                world.unfence(id);
                return false;
            }
            // A crash may have lost the news of a fence. A proof finds it.
            let is_unclear = matches!(volume.verdict, Verdict::Unknown { .. })
                && world.tasks.failures(&Key::Prove(id.clone())) < UNFENCE_ATTEMPTS;
            let may_be_fenced = !volume.is_mounted() && (volume.judged_at < since || is_unclear);
            if may_be_fenced {
                world.prove(id, false);
            }
            may_be_fenced || world.is_proving(id)
        });
    }

    pub(super) fn restore_when_ready(&mut self, world: &mut World) {
        let is_busy = world.tasks.any_running(|key| {
            matches!(
                key,
                Key::Unmount(_)
                    | Key::Prove(_)
                    | Key::Cordon
                    | Key::Agent
                    | Key::Mappings(_)
                    | Key::Copies(_)
            )
        });
        let undo = &mut self.execution.undo;
        // Someone may be detaching a disk on the strength of the final fact, or of a fence.
        let is_fenced =
            !undo.fenced.is_empty() || world.volumes.iter().any(|volume| volume.unfencing);
        if is_busy || is_fenced || self.authorisation.stands || self.resume == ResumeState::Restored
        {
            return;
        }
        undo.closed.retain(|id| world.volumes.get(id).is_some_and(|it| !it.closed.is_empty()));
        undo.closed.iter().for_each(|id| world.put_back(id));
        if !world.volumes.iter().any(|volume| volume.reopening) {
            world.start(Task::Restore(Box::new(undo.clone())));
        }
    }

    pub(crate) fn restored(&mut self, error: Option<String>, world: &mut World) {
        if self.phase != Phase::Resuming {
            return;
        }
        if let Some(reason) = error {
            let message =
                format!("Cannot resume: {reason}. Mend that, then run `node-watcher resume`");
            world.report(Event::new(EventKind::ResumeFailed, message));
            return self.phase = Phase::ResumeFailed { reason };
        }
        self.resume = ResumeState::Restored;
        if self.target().is_none() {
            world.cluster.resuming =
                self.execution.undo.cordoned && world.settings.orchestrator.is_cluster();
            world.cluster.read_afresh();
        }
    }

    pub(crate) fn is_undone(&self, world: &World) -> bool {
        let is_uncordoned = world.cluster.fresh().is_some_and(|view| view.mark.is_none());
        // The controller keeps a pod unready for a moment after its eviction has been abandoned.
        let is_held = |it: &ClusterWorkload| {
            it.exposure.held
                && it.life == Life::Running
                && *self.execution.states.eviction(&it.id) != EvictState::Queued
        };
        self.phase == Phase::Resuming
            && !world.cluster.fresh().is_some_and(|view| view.workloads.iter().any(is_held))
            && self.resume == ResumeState::Restored
            && (is_uncordoned || !world.cluster.resuming || self.target().is_some())
    }

    pub(crate) fn report_undone(&self, world: &mut World) {
        let subject = self.target().map_or("this node".to_owned(), Text::to_string);
        let message = undone(&subject, &self.lost_units());
        world.report(Event::new(EventKind::Resumed, format!("The drain is undone: {message}")));
    }
}

/// What `resume` says at its end.
pub fn undone(subject: &str, lost_units: &[Text]) -> String {
    match lost_units {
        [] => format!("{subject} is back in service"),
        lost => format!("{subject} is not fully in service: start {} again by hand", listed(lost)),
    }
}
