//! A plan: steps, and what each waits for.

use std::collections::BTreeMap;

use facts::claim::Claim;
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
    /// The allocation or pod has no process left, whatever its orchestrator says.
    Exited(Text),
    Unmounted(VolumeId),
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

    /// Those of one stage, in the order that they were added.
    pub fn steps_of(&self, stage: Stage) -> impl Iterator<Item = &Step> {
        self.steps.iter().filter(move |step| step.stage == stage)
    }

    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        Stage::ALL.iter().flat_map(|stage| self.steps_of(*stage))
    }
}
