//! The final fact: when it authorises a detach, and when it is retracted.

use facts::drain::{DrainMode, Outcome};
use facts::gate::{Gate, GateId};
use facts::statement::{Statement, StatementKind, Summary};
use facts::text::listed;
use facts::volume::Role;

use super::phase::Phase;
use super::state::{Authorisation, Drain, PostDrainState};
use crate::event::{Event, EventKind};
use crate::gates::node::PublishReason;
use crate::gates::status::GateStatus;
use crate::steps::state::FinalProofs;
use crate::storage::volume::Volume;
use crate::task::{Key, PostDrainAction};
use crate::time::spoken;
use crate::world::state::World;

const FINAL_FACT: Key = Key::NodeFact(StatementKind::Final);

impl Drain {
    pub(super) fn publish(&mut self, outcome: Outcome, world: &mut World) {
        if matches!(self.post_drain, PostDrainState::Running(_)) {
            self.finish(outcome, world);
        } else if world.now >= self.rules.schedule.release {
            self.final_recorded(Err("the fact log did not answer in time".into()), world);
        } else if self.authorisation.retraction.is_none() && !world.tasks.is_running(&FINAL_FACT) {
            // A retraction that landed after the new final fact would take that back too.
            self.record_final(outcome, world);
        }
    }

    pub(crate) fn final_recorded(&mut self, result: Result<u64, String>, world: &mut World) {
        let Phase::Publishing { outcome } = self.phase else { return };
        let mut actions = self.post_drain.pending().to_vec();
        // The hook is handed the fact.
        actions.retain(|action| result.is_ok() || *action != PostDrainAction::OnDrained);
        self.post_drain = PostDrainState::Running(actions);
        self.set_gate(
            GateId::Publish,
            result.map_or_else(PublishReason::Failed, PublishReason::Recorded),
        );
        self.finish(outcome, world);
    }

    pub(super) fn retract_if_untrue(&mut self, world: &mut World) {
        let Authorisation { stands, retraction } = &mut self.authorisation;
        if *stands && retraction.is_none() {
            let back = self.execution.scope.volumes(world).find(|volume| !volume.verdict.is_gone());
            *retraction = back.map(|it| format!("{} is {}", it.report(), it.verdict.kind()));
        }
        if let Some(reason) = retraction.clone() {
            world.record(Statement::Retraction { reason });
        }
    }

    /// `can_hold` says whether a shutdown would still wait for a drain.
    pub(crate) fn retraction_recorded(&mut self, can_hold: bool, world: &World) {
        self.authorisation = Authorisation::default();
        self.execution.undo.retracted = true;
        // The daemon died before its final fact was recorded, and the outcome no longer holds.
        if self.phase == (Phase::Publishing { outcome: Outcome::Drained })
            && matches!(self.post_drain, PostDrainState::AwaitingFact(_))
            && !world.tasks.is_running(&FINAL_FACT)
            && can_hold
        {
            self.phase = Phase::Draining;
            self.execution.states.final_proofs = FinalProofs::NotDue;
        }
    }

    /// The detach of one disk ends its fence, and so has the final fact retracted. That must not
    /// cost the other disks their authorisation.
    pub(super) fn authorise_again_if_true(&mut self, world: &mut World) {
        let is_settled = |it: &Volume| {
            it.verdict.is_gone() && (self.has_authorised_disks(it, world) || !it.lacks_fence())
        };
        if self.rules.authorises_detach()
            && self.execution.undo.retracted
            && !self.authorisation.stands
            && self.authorisation.retraction.is_none()
            && world.volumes.in_sync
            && !world.tasks.is_running(&FINAL_FACT)
            && self.execution.scope.volumes(world).all(is_settled)
        {
            self.record_final(Outcome::Drained, world);
        }
    }

    fn record_final(&mut self, outcome: Outcome, world: &mut World) {
        let (rules, scope) = (&self.rules, &self.execution.scope);
        let detach = rules.authorises_detach()
            && outcome == Outcome::Drained
            && scope.volumes(world).all(|volume| volume.verdict.is_gone());
        let (mut volumes, mut exceptions) = (Vec::new(), Vec::new());
        for volume in world.volumes.iter() {
            let report = scope.report(volume);
            match report.role == Role::Managed && (!detach || self.stays_gone(volume, world)) {
                true => volumes.push(report.for_fact(detach)),
                false => exceptions.push(report.for_fact(false)),
            }
        }
        self.authorisation.stands |= detach;
        world.record(Statement::Final(Summary {
            trigger: rules.trigger,
            drain_mode: rules.drain_mode.or(rules.keeps_workloads.then_some(DrainMode::InPlace)),
            evacuation: rules.evacuates,
            outcome,
            detach,
            hurried: rules.is_hurried(),
            milliseconds: world.now.since(rules.schedule.started).as_millis() as u64,
            volumes,
            exceptions,
            unfinished: self.unfinished(),
            forced: self.forced(),
        }));
    }

    /// Whether a final fact that allows a detach lists the volume. An orchestrator's is listed even
    /// without a fence, because the controller of version 0.1.0 frees only what is listed.
    fn stays_gone(&self, volume: &Volume, world: &World) -> bool {
        volume.may_authorise() || volume.orchestrated || self.has_authorised_disks(volume, world)
    }

    fn has_authorised_disks(&self, volume: &Volume, world: &World) -> bool {
        self.execution.scope.disks_beneath(volume, world).is_some_and(Volume::may_authorise)
    }

    fn unfinished(&self) -> Vec<Gate> {
        self.gates.iter().filter(|gate| gate.blocks()).map(GateStatus::to_gate).collect()
    }

    /// Ends the drain, once no post-drain action is left.
    pub(super) fn finish(&mut self, outcome: Outcome, world: &mut World) {
        if self.run_post_drain(world) {
            return;
        }
        self.phase = Phase::Ended { outcome };
        let (took, unfinished) =
            (spoken(world.now.since(self.rules.schedule.started)), self.unfinished());
        let of = self.target().map(|it| format!(" of {it}")).unwrap_or_default();
        let mut message = format!("The {}{of} ends as {outcome} after {took}", self.rules.trigger);
        if !unfinished.is_empty() {
            message += &format!("; unfinished: {}", listed(&unfinished));
        }
        if !self.execution.states.forced.is_empty() {
            message += &format!("; forced: {}", listed(&self.execution.states.forced));
        }
        let kind = match outcome {
            Outcome::Drained if unfinished.is_empty() => EventKind::DrainFinished,
            Outcome::Observed => EventKind::DrainFinished,
            _ => EventKind::DrainUnfinished,
        };
        world.report(Event { outcome: Some(outcome), ..Event::new(kind, message) });
    }
}
