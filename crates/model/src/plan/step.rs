//! A plan: steps, and what each waits for.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use facts::claim::Claim;
use facts::process::ProcessId;
use facts::text::Text;
use facts::volume::VolumeId;
use facts::words;

use crate::storage::unmount_order::UnmountOrder;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum StepId {
    /// Take the machine's own units out of their load balancers, all together.
    WithdrawUnits,
    /// Close the node to new work, or tell the outside orchestrator.
    Cordon,
    /// Wait for the outside orchestrator's `confirm`.
    Confirm,
    /// Wait for the copy of a workload's data, and for its replacement.
    HandOver(Text),
    /// Label the node as excluded from load balancers.
    ExcludeNode,
    /// Take a workload that stays on the node out of its load balancers.
    WithdrawStaying(Text),
    /// Take an allocation or a pod out of its load balancers, and stop it.
    Evict(Text),
    StopAgent,
    StopUnit(Text),
    /// Unmount a volume, and prove it free.
    FreeVolume(VolumeId),
    /// Close the mappings on the disks that this volume stands for, and prove the disks free.
    FreeDisks(VolumeId),
    /// Wait for the orchestrator to let go of a volume.
    AwaitClaim(Claim),
}

words! {
    /// Steps are run, and shown, in the order of their stages. A step waits for an earlier stage only
    /// if it has that as a [`Dependency`].
    Stage {
        /// Nothing is stopped before these steps allow it.
        Prepare = "prepare",
        /// A cluster's ordinary workloads, and their volumes.
        Ordinary = "ordinary",
        System = "system",
        /// The volumes of system jobs and of plugins.
        SystemStorage = "system-storage",
        Plugins = "plugins",
        /// The machine's own units and volumes.
        Host = "host",
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Dependency {
    /// No gate of this stage, or of an earlier one, is waiting.
    Stage(Stage),
    /// That step has done what others need of it.
    Step(StepId),
    /// systemd has stopped the unit, even if some of its processes live on.
    Inactive(Text),
    /// It is known whether the unit was running, so that `resume` can start it again.
    Inspected(Text),
    /// The allocation or pod has no process left, whatever its orchestrator says.
    Exited(Text),
    /// It has left the mount table, and its unmount has returned.
    Unmounted(VolumeId),
    /// The volume is proven free, or it is known that it will not be.
    Settled(VolumeId),
    /// The volume's FUSE server has exited.
    ServerExited(VolumeId, ProcessId),
}

/// Why a unit is stopped.
#[derive(Clone, Debug, PartialEq)]
pub enum Cause {
    Configured,
    /// These three have the name of a volume.
    Uses(Text),
    Serves(Text),
    Mounts(Text),
    /// These two have the name of another unit.
    OrderedAfter(Text),
    Starts(Text),
}

impl fmt::Display for Cause {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Configured => write!(out, "is in standalone.units"),
            Self::Uses(volume) => write!(out, "uses {volume}"),
            Self::Serves(volume) => write!(out, "serves {volume}"),
            Self::Mounts(volume) => write!(out, "would mount {volume} again"),
            Self::OrderedAfter(unit) => write!(out, "is ordered after {unit}"),
            Self::Starts(unit) => write!(out, "would start {unit}"),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Step {
    pub id: StepId,
    pub stage: Stage,
    pub after: Vec<Dependency>,
}

#[derive(Debug, Default)]
pub struct Plan {
    steps: Vec<Step>,
    positions: BTreeMap<StepId, usize>,
    /// How each mounted volume comes down.
    pub unmounts: BTreeMap<VolumeId, UnmountOrder>,
    /// Each unit that has a step, with the first reason that was found for it.
    pub units: BTreeMap<Text, Cause>,
}

impl Plan {
    /// Adds a step. If the plan has it already, this only adds to what it waits for.
    pub fn add(&mut self, id: StepId, stage: Stage, after: impl IntoIterator<Item = Dependency>) {
        let position = *self.positions.entry(id.clone()).or_insert(self.steps.len());
        if position == self.steps.len() {
            self.steps.push(Step { id, stage, after: Vec::new() });
        }
        self.steps[position].after.extend(after);
    }

    /// Adds the step that stops a unit. Returns whether it is new.
    pub fn add_unit(&mut self, unit: &Text, cause: Cause, after: Option<Dependency>) -> bool {
        let is_new = !self.units.contains_key(unit);
        if is_new {
            self.units.insert(unit.clone(), cause);
            self.add(StepId::StopUnit(unit.clone()), Stage::Host, after);
        }
        is_new
    }

    /// Has a step wait, if the plan has it, and unless it would then wait for itself.
    pub fn order(&mut self, id: &StepId, dependency: Dependency) {
        let Some(&position) = self.positions.get(id) else { return };
        if !self.awaited(self.step_behind(&dependency)).contains(id) {
            self.steps[position].after.push(dependency);
        }
    }

    /// Whether something that has to stay is mounted inside a volume.
    pub fn cannot_unmount(&self, id: &VolumeId) -> bool {
        self.unmounts.get(id).is_some_and(|order| !order.staying.is_empty())
    }

    /// These steps, and all that they wait for, however indirectly.
    pub fn awaited(&self, first: impl IntoIterator<Item = StepId>) -> BTreeSet<StepId> {
        let (mut found, mut next) = (BTreeSet::new(), Vec::from_iter(first));
        while let Some(id) = next.pop() {
            let Some(step) = self.positions.get(&id).map(|at| &self.steps[*at]) else { continue };
            if !found.insert(id) {
                continue;
            }
            next.extend(step.after.iter().filter_map(|it| self.step_behind(it)));
            if let StepId::FreeVolume(volume) = &step.id
                && let Some(order) = self.unmounts.get(volume)
            {
                next.extend(order.inner_volumes.iter().cloned().map(StepId::FreeVolume));
            }
        }
        found
    }

    /// The step that has to act before a dependency is met.
    fn step_behind(&self, dependency: &Dependency) -> Option<StepId> {
        match dependency {
            Dependency::Step(step) => Some(step.clone()),
            Dependency::Inactive(unit) => Some(StepId::StopUnit(unit.clone())),
            Dependency::Unmounted(id) | Dependency::ServerExited(id, _)
                if !self.unmounts.contains_key(id) =>
            {
                None
            }
            Dependency::Unmounted(id)
            | Dependency::ServerExited(id, _)
            | Dependency::Settled(id) => Some(StepId::FreeVolume(id.clone())),
            Dependency::Stage(_) | Dependency::Exited(_) | Dependency::Inspected(_) => None,
        }
    }

    /// Operators read the gates in this order.
    pub fn put_volumes_last(&mut self) {
        self.steps.sort_by_key(|step| {
            matches!(step.id, StepId::FreeVolume(_) | StepId::FreeDisks(_) | StepId::AwaitClaim(_))
        });
        self.positions =
            self.steps.iter().enumerate().map(|(at, step)| (step.id.clone(), at)).collect();
    }

    /// Those of one stage, in the order that they were added.
    pub fn steps_of(&self, stage: Stage) -> impl Iterator<Item = &Step> {
        self.steps.iter().filter(move |step| step.stage == stage)
    }

    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        Stage::ALL.iter().flat_map(|stage| self.steps_of(*stage))
    }
}
