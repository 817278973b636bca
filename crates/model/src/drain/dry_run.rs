//! The plan that a drain would run now, as `drain --dry-run`, observe mode and `doctor` show it.

use std::fmt;

use facts::drain::{DrainMode, Trigger};
use facts::text::{Text, listed};
use facts::verdict::Holder;
use facts::volume::VolumeReport;
use facts::workload::Workload;
use serde::{Deserialize, Serialize};

use super::state::Drain;
use crate::cluster::{ClusterWorkload, Forecast};
use crate::gates::volumes::VolumeReason;
use crate::plan::graph::HostGraph;
use crate::plan::planner;
use crate::plan::rules::{Request, Rules};
use crate::plan::schedule::Schedule;
use crate::plan::step::{Stage, Step, StepId};
use crate::settings::OrchestratorKind;
use crate::steps::proof::volume_gate;
use crate::steps::{refresh, survey, takeover};
use crate::storage::stack::Mapping;
use crate::storage::volume::Volume;
use crate::survey::Survey;
use crate::world::state::World;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DryRun {
    pub orchestrator: OrchestratorKind,
    /// The units that would be stopped.
    pub stop: Vec<Text>,
    pub volumes: Vec<VolumeReport>,
    /// The mappings that would be closed, to free the disks beneath them.
    #[serde(default)]
    pub close: Vec<Text>,
    pub exceptions: Vec<VolumeReport>,
    /// Holders that no step would stop, and that the drain would therefore wait for.
    pub blockers: Vec<Holder>,
    #[serde(flatten)]
    pub forecast: Forecast,
    /// The allocations or pods that would be stopped. Operators read those in `forecast`.
    #[serde(skip)]
    pub evictions: Vec<PlannedEviction>,
}

#[derive(Clone, Debug)]
pub struct PlannedEviction {
    pub workload: ClusterWorkload,
    /// It stops before the cluster's volumes are unmounted.
    pub is_before_volumes: bool,
}

impl DryRun {
    /// Begins a real drain on a copy of the world, and reads its plan in place of running it.
    pub(crate) fn new(
        trigger: Trigger,
        drain_mode: Option<DrainMode>,
        mut found: Survey,
        world: &World,
    ) -> Self {
        let mut world = world.copy_with_stacks(std::mem::take(&mut found.stacks));
        let schedule = Schedule::new(world.now, world.settings.deadline, None);
        let mut drain = Drain::new(Rules::new(trigger, schedule, None, &world));
        drain.apply(Request { drain_mode, ..Request::default() }, &world);
        let mut forecast = std::mem::take(&mut found.forecast);
        forecast.refusals.retain(|_| drain.rules.may_abort());

        let cx = &mut drain.context(&mut world);
        if cx.host().is_cluster() {
            takeover::consider(None, cx);
        }
        survey::take_survey(found, cx);
        refresh::refresh_for_dry_run(cx);
        let host = cx.host();
        let mut dry_run = Self {
            orchestrator: host.world.settings.orchestrator,
            stop: Vec::new(),
            volumes: Vec::new(),
            close: Vec::new(),
            exceptions: host.scope.reports(host.world).1,
            blockers: blockers(host),
            forecast,
            evictions: Vec::new(),
        };
        let plan = planner::make(host);
        plan.steps().for_each(|step| dry_run.add(step, host));
        for (id, order) in plan.unmounts.iter().filter(|(_, order)| !order.staying.is_empty()) {
            let volume = host.world.volumes.get(id).filter(|it| host.daemon_unmounts(it));
            let reason = VolumeReason::InnerStays(order.staying.clone());
            dry_run
                .forecast
                .caveats
                .extend(volume.map(|it| volume_gate(it, reason).to_gate().detail));
        }
        dry_run.volumes.sort_by_key(|it| it.id.clone());
        if let Some(configured) = &host.world.settings.units {
            dry_run.stop.sort_by_key(|unit| configured.iter().position(|it| it == unit));
        }
        dry_run
    }

    fn add(&mut self, step: &Step, host: HostGraph<'_>) {
        match &step.id {
            StepId::StopUnit(unit) => self.stop.push(unit.clone()),
            StepId::Evict(id) => {
                let is_before_volumes = step.stage == Stage::Ordinary;
                let workload = host.scope.workloads.get(id).cloned();
                self.evictions.extend(
                    workload.map(|workload| PlannedEviction { workload, is_before_volumes }),
                );
            }
            StepId::FreeVolume(id) => {
                self.volumes.extend(host.world.volumes.get(id).map(Volume::report))
            }
            StepId::FreeDisks(id) => {
                self.volumes.extend(
                    host.world.volumes.get(id).filter(|it| it.is_disks).map(Volume::report),
                );
                let Some(stack) = host.stack_on(id) else { return };
                match host.staying_open(stack) {
                    Some(obstacle) => self.forecast.caveats.push(obstacle.to_string()),
                    None => self.close.extend(stack.mappings.iter().map(Mapping::name)),
                }
            }
            _ => {}
        }
    }
}

fn blockers(host: HostGraph<'_>) -> Vec<Holder> {
    let is_stopped = |it: &Workload| host.is_clusters(it) || host.stoppable_unit(it).is_some();
    let holders = host.scope.holders.values().flatten();
    let staying = holders.filter(|holder| !holder.workload.as_ref().is_some_and(is_stopped));
    staying.chain(&host.scope.pins).filter(|_| host.daemon_acts()).cloned().collect()
}

impl fmt::Display for DryRun {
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
