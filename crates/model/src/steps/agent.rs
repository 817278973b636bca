//! The step that stops the cluster's agent, so that it does not start again what the daemon stops.

use std::time::Duration;

use facts::gate::GateId;
use facts::process::Pid;
use facts::text::Text;
use facts::workload::{Workload, WorkloadKind};

use super::context::Context;
use super::state::{AgentState, EvictState};
use crate::cluster::{ClusterWorkload, Life};
use crate::gates::node::AgentReason;
use crate::gates::status::GateStatus;
use crate::process::Process;
use crate::system_units::{AGENTS, SUPERVISORS};
use crate::task::{Key, Task};
use crate::undo::Undo;
use crate::world::state::World;

/// The agent serves the copies of its disks, so it stays up until something has to be stopped.
pub fn run(cx: &mut Context<'_>) -> Option<GateStatus> {
    let is_due = |it: &ClusterWorkload| {
        *cx.states.eviction(&it.id) != EvictState::Queued
            && (cx.processes.has(&it.id) || it.life != Life::Ended)
    };
    let reason = if cx.states.agent != AgentState::Running {
        AgentReason::Stopped
    } else if cx.is_agent_out_of_the_way() {
        AgentReason::Failed(cx.error(&Key::Agent).unwrap_or_default())
    } else if cx.rules.keeps_workloads
        && cx.world.tasks.any_running(|key| matches!(key, Key::Traffic(_)))
    {
        AgentReason::AwaitsTraffic
    } else if cx.scope.workloads.values().any(is_due)
        || cx.scope.has_mounted_claims(cx.world)
        || cx.rules.is_in_place()
        || cx.world.tasks.is_running(&Key::Agent)
    {
        let timeout =
            Duration::from_secs(if cx.is_last_resort() || cx.rules.is_hurried() { 1 } else { 5 });
        let unit = unit_to_stop(cx.undo, cx.world);
        let keep_stopped = cx.rules.evacuates && !cx.rules.is_shutdown();
        if keep_stopped {
            cx.undo.agent = Some(unit.clone());
        }
        cx.world.start(Task::StopAgent { unit: unit.clone(), timeout, keep_stopped });
        AgentReason::Stopping(unit)
    } else {
        return None;
    };
    Some(GateStatus::new(GateId::Agent, reason))
}

/// The agent's unit. If the agent runs, this notes that `resume` is to start it again.
pub fn unit_to_stop(undo: &mut Undo, world: &World) -> Text {
    let units = agents(world).filter_map(|it| it.workload.as_ref()?.unit.as_ref());
    // Where a server has a unit of its own, the client's is the other.
    let running = units.min_by_key(|unit| unit.as_str().contains("server")).cloned();
    let unit = world.settings.agent_unit.clone().or(undo.agent.clone()).or(running.clone());
    let unit = unit.unwrap_or_else(|| world.settings.orchestrator.usual_unit().into());
    if running.is_some() {
        undo.agent = Some(unit.clone());
    }
    unit
}

/// The start time of the newest process, for [`AgentState`].
pub fn youngest_process(world: &World) -> u64 {
    world.processes.iter().map(|it| it.id().started).max().unwrap_or_default()
}

pub fn notice_restart(cx: &mut Context<'_>) {
    if let AgentState::Stopped { youngest } | AgentState::Left { youngest } = cx.states.agent
        && agents(cx.world).any(|it| it.id().started > youngest)
    {
        cx.states.agent = AgentState::Running;
    }
}

/// Where kubelet has a supervisor, that is the agent: k0s has kubelet move to another unit's cgroup.
fn agents(world: &World) -> impl Iterator<Item = &Process> {
    let is_its_unit = |it: &Workload| {
        it.kind == WorkloadKind::Unit
            && world.settings.agent_unit.as_ref().is_none_or(|unit| *unit == it.name)
    };
    let named = world.processes.iter().filter(|it| AGENTS.contains(&it.name.as_str()));
    let supervisor = |it: &Process| {
        world.processes.get(it.parent).filter(|it| SUPERVISORS.contains(&it.name.as_str()))
    };
    named
        .map(move |it| supervisor(it).unwrap_or(it))
        .filter(move |it| it.parent == Pid(1) && it.workload.as_deref().is_some_and(is_its_unit))
}
