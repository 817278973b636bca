//! How a drain begins, ends, and is undone.

use std::time::Duration;

use facts::drain::{DrainMode, Outcome, Trigger};
use facts::gate::Gate;
use facts::statement::{Statement, Summary};
use facts::text::{Text, listed};
use facts::volume::{Role, VolumeReport};

use super::gates::{failed, passed, waiting};
use super::{Drain, Phase, Progress, Schedule};
use crate::Request;
use crate::event::{Event, EventKind};
use crate::storage::volume::Volume;
use crate::task::{Key, Task};
use crate::time::spoken;
use crate::world::World;

impl Drain {
    pub(super) fn new(trigger: Trigger, budget: Schedule) -> Self {
        Self {
            trigger,
            phase: Phase::Draining,
            budget,
            gates: Vec::new(),
            confirmed: false,
            kill_holders: false,
            warned: Vec::new(),
            commanded: trigger == Trigger::Command,
            announced: false,
            surveyed: false,
            survey_again: false,
            closing_since: None,
            detach_authorised: false,
            retract: None,
            units: Default::default(),
            users: Default::default(),
            holders: Default::default(),
            resident: Default::default(),
            undo: Default::default(),
            drain_mode: None,
            terminates: None,
            keeps: false,
            migration: Default::default(),
            epilogue: Default::default(),
            restored: false,
            traffic: Default::default(),
            disks: Default::default(),
            unmounts: Default::default(),
        }
    }

    /// Begins at the first gate. What an `earlier` drain took away stays on the list to undo.
    pub fn begin(
        trigger: Trigger,
        budget: Schedule,
        earlier: Option<Self>,
        world: &mut World,
    ) -> Self {
        let mut drain = Self::new(trigger, budget);
        world.abandon(|key| {
            matches!(key, Key::Survey | Key::Announce | Key::NodeFact(_) | Key::Restore)
                || matches!(key, Key::Evict(_) | Key::PostDrainAction)
                || key.is_traffic()
        });
        world.stacks.clear();
        world.cluster.resuming = false;
        world.cluster.read_afresh();
        drain.take_shutdown_rules(earlier.as_ref(), world);
        if let Some(earlier) = earlier {
            drain.commanded |= earlier.commanded && earlier.is_in_force();
            if earlier.is_in_force() {
                drain.migration.carry_on(&earlier.migration, earlier.is_draining());
                drain.traffic = earlier.traffic.clone().carry_on();
            }
            // After a drain has ended, the orchestrator may put work back without telling us.
            drain.confirmed = earlier.confirmed && earlier.is_draining();
            // A unit that is slow to stop, or about to start, may have no file open.
            drain.users = earlier.users;
            let again = |unit: Text| (unit, Progress::Found);
            drain.units = earlier.units.into_keys().map(again).collect();
            drain.detach_authorised = earlier.detach_authorised;
            drain.retract = earlier.retract;
            drain.undo = earlier.undo;
        }
        drain
    }

    pub fn is_in_force(&self) -> bool {
        !matches!(self.phase, Phase::Resuming | Phase::ResumeFailed { .. })
    }

    pub fn advance(&mut self, world: &mut World) {
        if self.detach_authorised && self.retract.is_none() {
            let back = self.volumes(world).find(|volume| !volume.verdict.is_gone());
            self.retract = back.map(|it| format!("{} is {}", it.report(), it.verdict.word()));
        }
        if let Some(reason) = self.retract.clone() {
            world.record(Statement::Retraction { reason });
        }
        if !self.is_shutdown() && !self.detach_authorised && !self.undo.fenced.is_empty() {
            self.drop_fences(world);
        }
        if self.is_draining()
            && let Some(outcome) = self.pass_gates(world)
        {
            self.conclude(outcome, world);
        }
        match self.phase {
            Phase::Publishing { outcome } => self.publish(outcome, world),
            Phase::Resuming => {
                let busy = world.tasks.any_running(|key| {
                    matches!(key, Key::Unmount(_) | Key::Prove(_) | Key::Cordon | Key::Agent)
                        || matches!(key, Key::Mappings(_))
                });
                // Someone may be detaching a disk on the strength of the final fact.
                let unfencing = world.volumes.iter().any(|volume| volume.unfencing);
                let is_ready = !self.detach_authorised && !busy && !unfencing && !self.restored;
                if is_ready && self.reopen_stacks(world) {
                    world.start(Task::Restore(self.undo.clone()));
                }
            }
            Phase::Ended { outcome: Outcome::Drained } if self.may_authorise_again(world) => {
                self.record_final(Outcome::Drained, world);
            }
            Phase::Draining | Phase::Ended { .. } | Phase::ResumeFailed { .. } => {}
        }
    }

    /// Settles the outcome, and stops working on the gates.
    pub fn conclude(&mut self, outcome: Outcome, world: &mut World) {
        world.abandon(|key| matches!(key, Key::Survey | Key::Evict(_)) || key.is_traffic());
        if !self.goes_on() {
            // What is left running gets its traffic back.
            self.traffic.passages.retain(|_, passage| passage.committed);
        }
        self.plan_errands(outcome, world);
        // A slow disk may have some more time for a fact that somebody is waiting for.
        let grace = match outcome {
            Outcome::Drained if self.epilogue.errands.is_empty() => 10,
            Outcome::Drained => 60,
            _ => 0,
        };
        self.budget.shorten(world.now, Duration::from_secs(grace));
        self.phase = Phase::Publishing { outcome };
        self.set_publish_gate(waiting("writing the final fact"));
    }

    pub fn final_recorded(&mut self, result: Result<u64, String>, world: &mut World) {
        let Phase::Publishing { outcome } = self.phase else { return };
        if result.is_err() {
            self.epilogue.errands.retain(|action| *action != super::PostDrainAction::OnDrained);
        }
        self.set_publish_gate(match result {
            Ok(seq) => passed(format!("the final fact is number {seq}")),
            Err(error) => failed(format!("the final fact is not recorded: {error}")),
        });
        self.epilogue.begun = true;
        if !self.run_errands(world) {
            self.end(outcome, world);
        }
    }

    fn end(&mut self, outcome: Outcome, world: &mut World) {
        self.phase = Phase::Ended { outcome };
        let took = spoken(world.now.since(self.budget.started));
        let mut message = format!("The {} ends as {outcome} after {took}", self.trigger);
        let unfinished = self.unfinished();
        if !unfinished.is_empty() {
            message += &format!("; unfinished: {}", listed(unfinished));
        }
        let kind = match outcome {
            Outcome::Drained if self.unfinished().is_empty() => EventKind::DrainFinished,
            Outcome::Observed => EventKind::DrainFinished,
            _ => EventKind::DrainUnfinished,
        };
        world.report(Event { outcome: Some(outcome), ..Event::new(kind, message) });
    }

    pub fn retraction_recorded(&mut self) {
        self.retract = None;
        self.undo.retracted = true;
        self.detach_authorised = false;
    }

    pub fn announcement_made(&mut self) {
        self.announced = true;
    }

    pub fn resume(&mut self, world: &mut World) {
        world.abandon(|key| {
            matches!(key, Key::Survey | Key::Announce | Key::Unit(_) | Key::Kill(_))
                || matches!(key, Key::Evict(_) | Key::PostDrainAction | Key::NodeFact("final"))
                || key.is_traffic()
        });
        (self.phase, self.restored) = (Phase::Resuming, false);
    }

    pub fn restored(&mut self, world: &mut World) {
        self.restored = true;
        world.cluster.resuming = self.undo.cordoned && world.settings.orchestrator.is_cluster();
        world.cluster.read_afresh();
    }

    pub fn is_undone(&self, world: &World) -> bool {
        let lifted = world.cluster.fresh().is_some_and(|view| view.mark.is_none());
        self.phase == Phase::Resuming && self.restored && (lifted || !world.cluster.resuming)
    }

    /// The shutdown is off. A drain that an operator had asked for goes on; any other is undone.
    pub fn cancel(mut self, world: &mut World) -> Self {
        if !self.is_draining() {
            self.retract = Some("the shutdown was cancelled".to_owned());
        }
        if self.commanded {
            let budget = Schedule::commanded(world.now, world.settings.deadline, &world.settings);
            let request = Request { drain_mode: self.drain_mode, ..Request::default() };
            let mut drain = Self::begin(Trigger::Command, budget, Some(self), world);
            drain.heed(request, world);
            return drain;
        }
        self.trigger = Trigger::Command;
        self.resume(world);
        self
    }

    /// The volumes that the drain is to free, and the exceptions.
    pub(super) fn reports(&self, world: &World) -> (Vec<VolumeReport>, Vec<VolumeReport>) {
        world.volumes.iter().map(|it| self.report(it)).partition(|it| it.role == Role::Managed)
    }

    /// The volume, in the role that this drain has found it to have.
    pub fn report(&self, volume: &Volume) -> VolumeReport {
        VolumeReport { role: self.role(volume), ..volume.report() }
    }

    fn unfinished(&self) -> Vec<Gate> {
        self.gates.iter().filter(|gate| gate.blocks()).cloned().collect()
    }

    fn publish(&mut self, outcome: Outcome, world: &mut World) {
        if self.epilogue.begun {
            if !self.run_errands(world) {
                self.end(outcome, world);
            }
            return;
        }
        if world.now >= self.budget.release {
            return self.final_recorded(Err("the fact log did not answer in time".into()), world);
        }
        // A retraction that landed after the new final fact would take that back too.
        if self.retract.is_some() || world.tasks.is_running(&Key::NodeFact("final")) {
            return;
        }
        self.record_final(outcome, world);
    }

    fn record_final(&mut self, outcome: Outcome, world: &mut World) {
        let detach = self.authorises_detach()
            && outcome == Outcome::Drained
            && self.volumes(world).all(|volume| volume.verdict.is_gone());
        let (mut volumes, mut exceptions) = (Vec::new(), Vec::new());
        for volume in world.volumes.iter() {
            let report = self.report(volume);
            match report.role == Role::Managed && (!detach || self.stays_gone(volume, world)) {
                true => volumes.push(report.for_fact(detach)),
                false => exceptions.push(report.for_fact(false)),
            }
        }
        self.detach_authorised |= detach;
        world.record(Statement::Final(Summary {
            trigger: self.trigger,
            drain_mode: self.drain_mode.or(self.keeps.then_some(DrainMode::InPlace)),
            outcome,
            detach,
            hurried: self.budget.is_hurried(),
            milliseconds: world.now.since(self.budget.started).as_millis() as u64,
            volumes,
            exceptions,
            unfinished: self.unfinished(),
        }));
    }
}
