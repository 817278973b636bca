//! `drain --volume` and `resume --volume`: drains that take single volumes out of a running host.
//!
//! Each is a [`Drain`] with an undo list of its own. They publish no final fact and tell no
//! orchestrator. Only one drain runs at a time, and the node's own comes first.

use std::collections::BTreeSet;

use facts::drain::{Outcome, Trigger};
use facts::text::{Text, listed};
use facts::volume::{Role, VolumeId};
use serde::{Deserialize, Serialize};

use crate::drain::Phase;
use crate::drain::state::Drain;
use crate::event::{Event, EventKind};
use crate::model::Model;
use crate::plan::rules::{Request, Rules};
use crate::plan::schedule::Schedule;
use crate::plan::scope::Choice;
use crate::refusal::Refusal;
use crate::time::spoken;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VolumeRequest {
    /// As the operator has named it.
    pub target: Text,
    pub volumes: Vec<VolumeId>,
    pub options: Request,
}

/// The drain whose tasks are under way.
pub(crate) fn current<'a>(
    node: &'a mut Option<Drain>,
    of_volumes: &'a mut [Drain],
) -> Option<&'a mut Drain> {
    node.as_mut().or_else(|| of_volumes.iter_mut().rfind(|it| is_running(it)))
}

fn is_running(drain: &Drain) -> bool {
    matches!(drain.phase, Phase::Draining | Phase::Resuming)
}

/// Whether a volume of one drain is served from a volume of the other, or mounted inside it.
fn needs(drain: &Drain, other: &Drain) -> bool {
    let (undo, other) = (&drain.execution.undo, &other.execution);
    let is_around = |outer: &Text| {
        let points = undo.mounts.iter().map(|it| &it.mount.point);
        points.filter(|it| *it != outer).any(|it| it.as_path().starts_with(outer.as_path()))
    };
    undo.providers.iter().flat_map(|it| &it.needs).any(|id| other.scope.is_chosen(id))
        || other.undo.mounts.iter().any(|it| is_around(&it.mount.point))
}

impl Model {
    pub(crate) fn drain_volumes(&mut self, request: VolumeRequest) -> Result<String, Refusal> {
        let VolumeRequest { target, volumes, options } = request;
        self.ensure_enforcing()?;
        for id in &volumes {
            match self.world.volumes.get(id).filter(|it| it.role == Role::Managed) {
                None => return Err(Refusal::NotManaged(id.clone())),
                Some(volume) if volume.orchestrated && volume.is_mounted() => {
                    return Err(Refusal::Orchestrated(volume.name().clone()));
                }
                Some(_) => {}
            }
        }
        let is_same = |it: &Drain| {
            it.target() == Some(&target)
                || volumes.iter().any(|id| it.execution.scope.is_chosen(id))
        };
        self.ensure_no_other_drain(|it| is_same(it) && it.is_draining())?;
        let world = &mut self.world;
        let wanted = options.deadline.unwrap_or(world.settings.deadline);
        let mut drain = Drain::new(Rules::new(
            Trigger::Command,
            Schedule::new(world.now, wanted, None),
            None,
            world,
        ));
        drain.rules.kill_holders = options.kill_holders;
        if options.force {
            drain.rules.schedule.hurry(world.now);
        }
        let mut choice =
            Choice { target: target.clone(), volumes: volumes.iter().cloned().collect() };
        // Whatever an earlier attempt has taken away stays on the list to undo.
        for earlier in self.volume_drains.extract_if(.., |it| is_same(it)) {
            choice.volumes.extend(earlier.chosen_volumes());
            drain.execution.absorb(earlier.execution);
        }
        drain.execution.scope.only = Some(choice);
        world.stacks.clear();
        self.volume_drains.push(drain);
        let message = format!("Taking {target} out of this node, for up to {}", spoken(wanted));
        world.report(Event::new(EventKind::DrainStarted, &message));
        Ok(message)
    }

    pub(crate) fn resume_volumes(&mut self, target: &Text) -> Result<String, Refusal> {
        let position = self.volume_drains.iter().position(|it| it.target() == Some(target));
        let position = position.ok_or_else(|| Refusal::NotTakenOut(target.clone()))?;
        self.ensure_no_other_drain(|it| it.target() == Some(target))?;
        let left_stopped = self.hand_over_units(position);
        self.volume_drains[position].begin_resume(&mut self.world);
        Ok(match left_stopped.is_empty() {
            true => format!("Putting {target} back"),
            false => format!(
                "Putting {target} back. {} stays stopped, for it needs another volume that is out",
                listed(left_stopped)
            ),
        })
    }

    /// For a plain `resume`. A disk that has been detached cannot be put back, so it stays out.
    pub(crate) fn resume_all_volumes(&mut self) {
        let is_detached = |it: &Drain| {
            it.chosen_volumes()
                .iter()
                .any(|id| self.world.volumes.get(id).is_some_and(|it| it.said_removed))
        };
        let (detached, attached): (Vec<Drain>, Vec<Drain>) =
            std::mem::take(&mut self.volume_drains).into_iter().partition(is_detached);
        let first = detached.len();
        self.volume_drains = detached.into_iter().chain(attached).collect();
        // They are undone from the last to the first, so a unit waits for the first that it needs.
        for position in (first..self.volume_drains.len()).rev() {
            self.hand_over_units_to(position, 0..position);
            self.volume_drains[position].begin_resume(&mut self.world);
        }
    }

    pub(crate) fn advance_volume_drains(&mut self) {
        let world = &mut self.world;
        if self.drain.is_some() {
            let running = self.volume_drains.iter_mut().filter(|it| it.is_draining());
            return running.for_each(|it| it.conclude(Outcome::Aborted, world));
        }
        for undone in
            self.volume_drains.extract_if(.., |it| it.is_undone(world)).collect::<Vec<Drain>>()
        {
            undone.report_undone(world);
        }
        self.hold_back_what_needs_another();
        if let Some(drain) = current(&mut self.drain, &mut self.volume_drains) {
            drain.advance(&mut self.world);
        }
    }

    /// Nothing is mounted or started that needs a volume which stays out, as after a failed resume.
    fn hold_back_what_needs_another(&mut self) {
        for position in (0..self.volume_drains.len()).rev() {
            let drains = &self.volume_drains;
            if drains[position].phase != Phase::Resuming {
                continue;
            }
            let out: Vec<usize> =
                (0..drains.len()).filter(|it| !is_running(&drains[*it])).collect();
            let needed = out.iter().map(|it| &drains[*it]).find(|it| needs(&drains[position], it));
            match needed.and_then(Drain::target) {
                Some(target) => {
                    let reason = format!("it needs {target}, which is out");
                    self.volume_drains[position].restored(Some(reason), &mut self.world);
                }
                None => drop(self.hand_over_units_to(position, out.into_iter())),
            }
        }
    }

    fn ensure_no_other_drain(&self, is_own: impl Fn(&Drain) -> bool) -> Result<(), Refusal> {
        if self.drain.is_some() {
            return Err(Refusal::NodeDrained);
        }
        let other = self.volume_drains.iter().find(|it| is_running(it) && !is_own(it));
        other.and_then(Drain::target).map_or(Ok(()), |target| Err(Refusal::Busy(target.clone())))
    }

    /// Returns the units that now wait for another drain to be undone.
    fn hand_over_units(&mut self, from: usize) -> BTreeSet<Text> {
        self.hand_over_units_to(from, (0..self.volume_drains.len()).filter(|it| *it != from))
    }

    /// A unit that also uses a volume of one of the `others` would write to its bare mount point.
    fn hand_over_units_to(
        &mut self,
        from: usize,
        others: impl Iterator<Item = usize>,
    ) -> BTreeSet<Text> {
        let mut moved = BTreeSet::new();
        for other in others {
            let Ok([from, to]) = self.volume_drains.get_disjoint_mut([from, other]) else {
                continue;
            };
            let own = from.chosen_volumes();
            let (from, to) = (&mut from.execution.undo, &mut to.execution);
            let needing =
                from.needs.iter().filter(|(_, ids)| ids.iter().any(|id| to.scope.is_chosen(id)));
            let mut next: Vec<Text> = needing.map(|(unit, _)| unit.clone()).collect();
            while let Some(name) = next.pop() {
                let Some(unit) = from.units.remove(&name) else { continue };
                next.extend(
                    unit.stops_first.iter().chain(&unit.triggers).chain(&unit.dependents).cloned(),
                );
                // Starting one that it is a dependent of must not start it either.
                from.units.values_mut().for_each(|it| it.dependents.retain(|it| *it != name));
                let needs = from.needs.remove(&name).into_iter().flatten().chain(own.clone());
                to.undo.needs.entry(name.clone()).or_default().extend(needs);
                moved.extend(unit.active.then(|| name.clone()));
                to.undo.take_unit(name, unit);
            }
        }
        moved
    }
}
