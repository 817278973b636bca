//! Doing without the orchestrator: when to, and keeping its agent from starting things again.

use std::time::Duration;

use facts::gate::Gate;
use facts::text::Text;
use facts::workload::WorkloadKind;
use serde::{Deserialize, Serialize};

use super::Drain;
use super::gates::{failed, passed, waiting};
use super::workloads::Census;
use crate::cluster::{Data, Life, StopStage};
use crate::process::Process;
use crate::system_units::AGENTS;
use crate::task::{Key, Task};
use crate::world::World;

/// An election or a restart of the agent is over in less.
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Takeover {
    /// Nothing was to be moved.
    Chosen,
    /// Why nothing could be.
    Forced(String),
}

impl Drain {
    pub(super) fn consider_takeover(
        &mut self,
        trouble: Option<&str>,
        census: &Census,
        world: &World,
    ) {
        let started_again = |stopped: &mut u64| agents(world).any(|it| it.id().started > *stopped);
        self.migration.has_left &= self.migration.agent_stopped.take_if(started_again).is_none();
        if self.migration.takeover.is_some() {
            return;
        }
        if self.is_in_place() || self.budget.is_hurried() || self.migration.agent_stopped.is_some()
        {
            return self.migration.takeover = Some(Takeover::Chosen);
        }
        // Once kubelet's own shutdown has stopped the plugins, nobody else will unmount anything.
        let mut plugins = world
            .cluster
            .view
            .workloads
            .iter()
            .filter(|it| it.stage == StopStage::Plugin)
            .peekable();
        let unplugged = plugins.peek().is_some() && plugins.all(|it| !census.has(&it.id));
        let asked = self.migration.cordoned
            && self
                .migration
                .workloads
                .values()
                .all(|it| it.workload.life != Life::Running || !census.has(&it.workload.id));
        if world.cluster.competing_drain
            && self.is_shutdown()
            && unplugged
            && asked
            && self.has_mounted_claims(world)
        {
            return self.migration.takeover = Some(Takeover::Chosen);
        }
        let Some(trouble) = trouble else { return self.migration.useless_since = None };
        let since = *self.migration.useless_since.get_or_insert(world.now);
        let idle = self.surveyed
            && census.has_none_to_stop(&world.cluster.view)
            && !self.has_mounted_claims(world);
        let copying =
            |it: &super::workloads::Departure| matches!(it.workload.data, Data::Copying(_));
        let idle = idle && !self.migration.workloads.values().any(copying);
        let due = idle || self.budget.force_at.is_some_and(|at| at <= world.now);
        let waited = self.migration.is_past(since + TIMEOUT, world.now);
        let may = self.goes_on()
            || self.migration.forced && world.settings.orchestrator.forces_at_deadline();
        if may && (due && waited || self.is_last_resort(world)) {
            self.migration.takeover = Some(Takeover::Forced(trouble.to_owned()));
        }
    }

    fn has_mounted_claims(&self, world: &World) -> bool {
        self.volumes(world).any(|it| it.orchestrated && it.is_mounted())
    }

    /// An agent that will not stop can cost time, but cannot make a proof false.
    pub(super) fn is_agent_out_of_the_way(&self, world: &World) -> bool {
        self.migration.agent_stopped.is_some() || world.tasks.failures(&Key::Agent) >= 2
    }

    /// The agent serves the copies of its disks, so it stays up until something has to be stopped.
    pub(super) fn agent_gate(&mut self, census: &Census, world: &mut World) -> Option<Gate> {
        self.migration.takeover.as_ref()?;
        let due =
            self.migration.workloads.values().any(|it| {
                it.due && (census.has(&it.workload.id) || it.workload.life != Life::Ended)
            });
        let state =
            if self.migration.agent_stopped.is_some() {
                passed("stopped, so that it starts nothing again")
            } else if self.is_agent_out_of_the_way(world) {
                failed(format!(
                    "cannot stop it: {}",
                    world.tasks.error(&Key::Agent).unwrap_or_default()
                ))
            } else if self.keeps && world.tasks.any_running(|key| matches!(key, Key::Traffic(_))) {
                waiting("stops once the pods are out of service")
            } else if due
                || self.has_mounted_claims(world)
                || self.is_in_place()
                || world.tasks.is_running(&Key::Agent)
            {
                let timeout = Duration::from_secs(
                    if self.is_last_resort(world) || self.budget.is_hurried() { 1 } else { 5 },
                );
                let unit = self.note_agent(world);
                world.start(Task::StopAgent { unit: unit.clone(), timeout });
                waiting(format!("stopping {unit}"))
            } else {
                return None;
            };
        Some(Gate::new("agent", state))
    }

    /// The agent's unit. If it runs, `resume` is to start it again.
    pub(super) fn note_agent(&mut self, world: &World) -> Text {
        let units = agents(world).filter_map(|it| it.workload.as_ref()?.unit.as_ref());
        // Where a server has a unit of its own, the client's is the other.
        let running = units.min_by_key(|unit| unit.as_str().contains("server")).cloned();
        let unit =
            world.settings.agent_unit.clone().or(self.undo.agent.clone()).or(running.clone());
        let unit = unit.unwrap_or_else(|| world.settings.orchestrator.usual_unit().into());
        if running.is_some() {
            self.undo.agent = Some(unit.clone());
        }
        unit
    }

    pub fn may_have_stopped_agent(&self) -> bool {
        self.undo.agent.is_some()
            && !self.restored
            && !self.epilogue.errands.contains(&super::PostDrainAction::Leave)
    }

    pub fn agent_stopped(&mut self, world: &World) {
        let youngest = world.processes.iter().map(|it| it.id().started).max();
        self.migration.agent_stopped = Some(youngest.unwrap_or_default());
    }
}

fn agents(world: &World) -> impl Iterator<Item = &Process> {
    let is_agent = |process: &&Process| {
        let unit = process.workload.as_ref().filter(|it| it.kind == WorkloadKind::Unit);
        AGENTS.contains(&process.name.as_str())
            && process.parent.0 == 1
            && unit.is_some_and(|it| {
                world.settings.agent_unit.as_ref().is_none_or(|unit| *unit == it.name)
            })
    };
    world.processes.iter().filter(is_agent)
}
