//! Whose traffic is withdrawn, and in what order. [`traffic_drain`] takes each one through.

use std::collections::BTreeSet;
use std::time::Duration;

use facts::forced::How;
use facts::gate::{GateId, GateState};
use facts::text::Text;
use facts::workload::{Workload, WorkloadKind};

use super::context::Context;
use super::state::{AgentState, TrafficDrain, TrafficState};
use super::traffic_drain;
use crate::cluster::{ClusterWorkload, Life};
use crate::gates::status::GateStatus;
use crate::gates::traffic::TrafficReason;
use crate::plan::scope::Takeover;
use crate::plan::step::Plan;
use crate::process::Process;
use crate::system_units::is_essential_workload;
use crate::task::{Key, Task};
use crate::traffic::{Exposure, Target, WithdrawalOptions};

/// How long a workload stays withdrawn while the orchestrator will not stop it.
const STUCK_TIMEOUT: Duration = Duration::from_secs(10);
const HAND_BACK_ATTEMPTS: u32 = 3;

/// All units are withdrawn before any is stopped, since one that serves may need any other.
pub fn withdraw_units(plan: &Plan, cx: &mut Context<'_>) -> Vec<GateStatus> {
    let units = cx.states.serving_units.clone().unwrap_or_else(|| find_serving_units(plan, cx));
    cx.states.serving_units = Some(units.clone());
    for unit in &units {
        let policy = cx.world.settings.traffic.units.get(unit).cloned().unwrap_or_default();
        let target = Target {
            id: unit.clone(),
            name: unit.clone(),
            is_workload: false,
            processes: cx.world.processes.of_unit(unit).map(Process::id).collect(),
            exposure: Exposure { policy, ..Exposure::default() },
        };
        traffic_drain::advance(target, WithdrawalOptions::default(), cx);
    }
    let mut gates: Vec<GateStatus> = units.iter().filter_map(|unit| gate(unit, cx)).collect();
    if !cx.states.are_units_serving() {
        let own = cx.states.traffic.iter_mut().filter(|(id, _)| units.contains(id));
        own.for_each(|(_, it)| it.is_committed = true);
    } else if gates.iter().all(|gate| gate.state() == GateState::Passed) {
        gates.push(GateStatus::new(GateId::UnitTraffic, TrafficReason::Searching));
    }
    gates
}

pub fn withdraw_staying(id: &Text, cx: &mut Context<'_>) -> Option<GateStatus> {
    let workload = cx.world.cluster.view.workloads.iter().find(|it| it.id == *id)?.clone();
    let has_left = withdraw_workload(&workload, true, cx);
    let withdrawing = GateStatus::new(GateId::Traffic(workload.name), TrafficReason::Withdrawing);
    gate(id, cx).or((!has_left).then_some(withdrawing))
}

/// Returns whether the workload may be signalled.
pub fn withdraw_workload(workload: &ClusterWorkload, force: bool, cx: &mut Context<'_>) -> bool {
    let (mut target, has_balancers) =
        (target(workload, cx), cx.world.settings.traffic.has_balancers);
    if cx.scope.takeover.is_some() {
        target.exposure.delay = Duration::ZERO;
    }
    // Nomad goes on sending it traffic until it is told to stop, and waits after that.
    if !target.exposure.delay.is_zero() && !has_balancers {
        return true;
    }
    let has_cluster = match cx.scope.takeover {
        None => true,
        Some(Takeover::Chosen) => {
            cx.rules.keeps_workloads && cx.states.agent == AgentState::Running
        }
        Some(Takeover::Forced(_)) => false,
    };
    target.exposure.gate = target.exposure.gate.filter(|_| has_cluster);
    if !has_balancers && target.exposure.gate.is_none() && !target.exposure.policy.is_set() {
        return true;
    }
    let surged = cx.states.has_surged(&workload.id);
    let room = cx.rules.may_abort() && !workload.stage.is_late() && !surged;
    let options =
        WithdrawalOptions { budget: !force, room, last: true, surged, cluster: has_cluster };
    traffic_drain::advance(target, options, cx)
}

/// Whether another workload under the same budget is withdrawn, and is still counted as healthy.
pub fn is_replica_leaving(workload: &ClusterWorkload, cx: &Context<'_>) -> bool {
    let Exposure { replica_group, budget_group, .. } = &workload.exposure;
    let is_out = |it: &ClusterWorkload| {
        let is_held = cx.world.tasks.is_running(&Key::Evict(it.id.clone()));
        cx.states.traffic.get(&it.id).is_some_and(|it| it.is_out || it.is_delegated && is_held)
    };
    let shares_budget = |it: &Exposure| {
        !replica_group.is_empty() && it.replica_group == *replica_group
            || !budget_group.is_empty() && it.budget_group == *budget_group && it.gate.is_none()
    };
    let is_leaving = |it: &ClusterWorkload| {
        shares_budget(&it.exposure) && !cx.states.is_stopping(it) && is_out(it)
    };
    !is_out(workload) && cx.scope.workloads.values().any(is_leaving)
}

/// A withdrawn workload that cannot be stopped after all gets its traffic back, and starts over.
pub fn restore_if_stuck(id: &Text, is_stuck: bool, cx: &mut Context<'_>) {
    let withdrawn =
        cx.states.traffic.get_mut(id).filter(|it| it.is_out && it.withdrawn_at().is_some());
    let Some(withdrawn) = withdrawn else { return };
    withdrawn.stuck_since = is_stuck.then(|| withdrawn.stuck_since.unwrap_or(cx.world.now));
    if let Some(since) = withdrawn.stuck_since
        && !cx.world.tasks.is_running(&Key::Evict(id.clone()))
        && cx.is_past(since + STUCK_TIMEOUT)
    {
        cx.states.traffic.remove(id);
    }
}

/// The `traffic` and `shutdown-delay` gates of a workload that is being evicted.
pub fn gates_of_evicted(workload: &ClusterWorkload, cx: &mut Context<'_>) -> Vec<GateStatus> {
    let (id, delay) = (&workload.id, shutdown_delay(workload, cx));
    let is_stopping = cx.states.is_stopping(workload);
    let held = held_by_controller(workload, cx);
    let Some(traffic) = cx.states.traffic.get_mut(id) else {
        return Vec::from_iter(held.or(delay));
    };
    if is_stopping {
        traffic.cut_short(TrafficReason::ToldToStop);
        traffic.is_committed = true;
    }
    let mut gate = traffic.gate.clone();
    // Its place at the balancer may go to another node's workload while this machine is off.
    let has_moved = workload.life == Life::Ended && !cx.processes.has(id) && traffic.is_out;
    if has_moved
        && cx.world.settings.traffic.has_balancers
        && !cx.states.traffic_settled.contains(id)
        && cx.world.tasks.failures(&Key::Traffic(id.clone())) < HAND_BACK_ATTEMPTS
    {
        cx.world.start(Task::HandBack(id.clone()));
        if let Some(gate) = gate.as_mut().filter(|_| !cx.is_last_resort()) {
            gate.reason = TrafficReason::HandingBack.into();
        }
    }
    gate.or(held).into_iter().chain(delay).collect()
}

/// The `traffic` gate of a pod whose eviction the controller holds.
fn held_by_controller(workload: &ClusterWorkload, cx: &mut Context<'_>) -> Option<GateStatus> {
    let reason = cx.world.terminations.get(&workload.id)?.reason()?;
    if matches!(reason, TrafficReason::TimeUp(_)) {
        cx.force(&workload.name, How::TrafficCut);
    }
    Some(GateStatus::new(GateId::Traffic(workload.name.clone()), reason))
}

/// Nomad's `shutdown_delay` is cut short only for a job that has a traffic policy of its own.
fn shutdown_delay(workload: &ClusterWorkload, cx: &mut Context<'_>) -> Option<GateStatus> {
    let ClusterWorkload { id, name, exposure, life, .. } = workload;
    let key = Text::new(format!("{id}/delay"));
    let is_running = *life == Life::Stopping
        && exposure.deregistered
        && cx.processes.has(id)
        && cx.scope.takeover.is_none();
    if exposure.delay.is_zero() || !is_running && !cx.states.traffic.contains_key(&key) {
        return None;
    }
    let mut delay = cx.states.traffic.remove(&key).unwrap_or_else(|| TrafficDrain {
        state: TrafficState::Withdrawn { began: None, at: cx.world.now, evidence: None },
        ..TrafficDrain::default()
    });
    if !is_running {
        delay.cut_short(TrafficReason::DelayOver);
    } else if !delay.is_over() {
        delay.from = vec!["service discovery".to_owned()];
        let mut target = Target { id: key.clone(), ..target(workload, cx) };
        target.exposure.policy.timeout.get_or_insert(exposure.delay);
        let reason = traffic_drain::wait_for_quiet(&mut delay, target, cx);
        delay.gate =
            reason.map(|reason| GateStatus::new(GateId::ShutdownDelay(name.clone()), reason));
    }
    if is_running
        && delay.is_over()
        && exposure.policy.is_set()
        && !cx.states.traffic_settled.contains(&key)
    {
        cx.world.start(Task::SkipDelay { workload: id.clone(), key: key.clone() });
    }
    cx.states.traffic.insert(key.clone(), delay);
    gate(&key, cx)
}

fn find_serving_units(plan: &Plan, cx: &Context<'_>) -> BTreeSet<Text> {
    let settings = &cx.world.settings.traffic;
    let is_machines_own = |it: &&Workload| {
        it.kind != WorkloadKind::Session && !is_essential_workload(it) && !cx.host().is_clusters(it)
    };
    let workloads = cx.world.processes.iter().filter_map(|it| it.workload.as_deref());
    let units = workloads.filter(is_machines_own).filter_map(|it| it.unit.as_ref());
    let units = units.filter(|it| cx.scope.only.is_none() || plan.units.contains_key(it));
    units.filter(|it| settings.has_balancers || settings.units.contains_key(it)).cloned().collect()
}

fn gate(id: &Text, cx: &Context<'_>) -> Option<GateStatus> {
    cx.states.traffic.get(id)?.gate.clone()
}

fn target(workload: &ClusterWorkload, cx: &Context<'_>) -> Target {
    Target {
        id: workload.id.clone(),
        name: workload.name.clone(),
        is_workload: true,
        processes: cx.processes.all(&workload.id),
        exposure: workload.exposure.clone(),
    }
}
