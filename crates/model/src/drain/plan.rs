//! What a drain would do: the answer to `drain --dry-run`, and all that observe mode gives.

use std::fmt;

use facts::drain::{DrainMode, Trigger};
use facts::text::{Text, listed};
use facts::verdict::Holder;
use facts::volume::VolumeReport;
use serde::{Deserialize, Serialize};

use super::{Drain, Schedule};
use crate::cluster::Forecast;
use crate::settings::OrchestratorKind;
use crate::storage::stack::Mapping;
use crate::task::Survey;
use crate::world::World;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    pub orchestrator: OrchestratorKind,
    /// The units that would be stopped.
    pub stop: Vec<Text>,
    pub volumes: Vec<VolumeReport>,
    /// The mappings that would be closed, to free the disks beneath them.
    #[serde(default)]
    pub close: Vec<Text>,
    pub exceptions: Vec<VolumeReport>,
    /// Holders that the drain would not stop, and so would wait for.
    pub blockers: Vec<Holder>,
    #[serde(flatten)]
    pub forecast: Forecast,
}

impl Plan {
    /// Runs a real drain's reasoning on a survey, and leaves `world` as it was.
    pub fn new(
        trigger: Trigger,
        drain_mode: Option<DrainMode>,
        mut survey: Survey,
        world: &mut World,
    ) -> Self {
        let before = world.volumes.clone();
        let mut drain =
            Drain::new(trigger, Schedule::new(world.now, world.settings.deadline, None));
        drain.drain_mode = drain_mode;
        let mut forecast = std::mem::take(&mut survey.forecast);
        if drain.goes_on() {
            forecast.refusals.clear();
        }
        let stacks = std::mem::take(&mut survey.stacks);
        drain.take_survey(survey, world);
        let mut close = Vec::new();
        for stack in stacks.iter().filter(|it| drain.stays_on(it, world).is_none()) {
            match drain.stays_open(stack) {
                Some(reason) => forecast.caveats.push(reason),
                None => close.extend(stack.mappings.iter().map(Mapping::name)),
            }
        }
        let (volumes, exceptions) = drain.reports(world);
        let mut plan = Self {
            orchestrator: world.settings.orchestrator,
            stop: Vec::new(),
            volumes,
            close,
            exceptions,
            blockers: Vec::new(),
            forecast,
        };
        if drain.acts(world) {
            let found = || drain.units.keys().cloned().collect();
            plan.stop = world.settings.units.clone().unwrap_or_else(found);
            let stays = |holder: &&Holder| {
                let workload = holder.workload.as_ref();
                let is_workload =
                    workload.is_some_and(|it| drain.migration.workload_of(it).is_some());
                !(is_workload && plan.orchestrator.is_cluster())
                    && workload.and_then(|it| drain.stoppable(it, world)).is_none()
            };
            let holders = drain.holders.values().flatten().filter(stays);
            plan.blockers = holders.chain(&drain.migration.pins).cloned().collect();
        }
        world.volumes = before;
        plan
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.orchestrator {
            OrchestratorKind::External => write!(out, "wait for the orchestrator to confirm")?,
            OrchestratorKind::Standalone if self.stop.is_empty() => write!(out, "stop nothing")?,
            OrchestratorKind::Standalone => write!(out, "stop {}", listed(&self.stop))?,
            _ if self.forecast.workloads.is_empty() => write!(out, "cordon the node")?,
            _ => {
                write!(out, "drain {}", listed(self.forecast.workloads.iter().map(|it| &it.name)))?
            }
        }
        match self.volumes.as_slice() {
            [] => write!(out, "; free no volume")?,
            volumes => write!(out, "; free {}", listed(volumes))?,
        }
        if !self.blockers.is_empty() {
            write!(out, "; be blocked by {}", listed(&self.blockers))?;
        }
        Ok(())
    }
}
