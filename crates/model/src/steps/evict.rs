//! The step that stops an allocation or a pod.

use std::time::Duration;

use facts::forced::How;
use facts::gate::GateId;
use facts::text::Text;

use super::context::{Context, Waits};
use super::state::{EvictState, FailingEviction};
use super::{handover, leftovers, surge, traffic};
use crate::cluster::{ClusterWorkload, Life, Replacement, StopStage};
use crate::gates::status::GateStatus;
use crate::gates::workloads::EvictReason;
use crate::process::Process;
use crate::settings::OrchestratorKind;
use crate::task::{Key, Task};
use crate::time::BootTime;

/// However late it is, a workload has this long between SIGTERM and SIGKILL.
const LEAST_GRACE: Duration = Duration::from_secs(2);

pub fn run(id: &Text, waits: &Waits<'_>, cx: &mut Context<'_>) -> Vec<GateStatus> {
    let Some(workload) = cx.scope.workloads.get(id).cloned() else { return Vec::new() };
    if cx.states.evictions.values().any(|it| matches!(it, EvictState::NoRoom(_))) {
        cx.abort();
    }
    // A storage plugin waits for its volumes however late it is.
    let latest = cx.host().latest_start(&workload);
    let cannot_wait = workload.stage == StopStage::System && cx.rules.must_finish();
    if !waits.any() || cannot_wait && cx.is_past(latest) {
        make_due(id, cx);
    }
    let reason = stop(&workload, cx);
    let mut gates = Vec::from_iter(surge::gate(&workload, cx));
    gates.extend(traffic::gates_of_evicted(&workload, cx));
    gates.push(GateStatus::new(GateId::Stop(workload.name), reason));
    gates
}

/// A commanded drain does not override a disruption budget.
pub fn abort_if_refused_at_deadline(cx: &mut Context<'_>) {
    let is_late = cx.world.now >= cx.rules.schedule.deadline && !cx.rules.must_finish();
    cx.states.is_aborted |=
        is_late && cx.scope.workloads.values().any(|it| cx.states.refusal(it).is_some());
}

fn make_due(id: &Text, cx: &mut Context<'_>) {
    if *cx.states.eviction(id) == EvictState::Queued {
        cx.states.evictions.insert(id.clone(), EvictState::Due);
    }
}

fn stop(workload: &ClusterWorkload, cx: &mut Context<'_>) -> EvictReason {
    let (id, processes) = (&workload.id, cx.processes.names(&workload.id));
    if cx.has_stopped(workload) {
        return EvictReason::Stopped;
    }
    if workload.life == Life::Ended {
        cx.processes.all(id).into_iter().for_each(|process| leftovers::signal(process, cx));
        return EvictReason::Outlived { kind: cx.orchestrator(), id: id.clone(), processes };
    }
    let is_stopping = cx.states.is_stopping(workload);
    if !is_stopping && *cx.states.eviction(id) == EvictState::Queued {
        return match workload.stage {
            StopStage::Move | StopStage::Finish => EvictReason::AwaitsLoadBalancers,
            StopStage::System => EvictReason::AfterOrdinaryWork,
            StopStage::Plugin => EvictReason::Last,
        };
    }
    if cx.scope.takeover.is_some() {
        stop_without_orchestrator(workload, cx)
    } else if !is_stopping {
        ask_orchestrator(workload, cx)
    } else if cx.is_last_resort() && !workload.stage.is_late() && cx.processes.has(id) {
        kill(workload, cx);
        EvictReason::OutOfTime(processes)
    } else {
        EvictReason::Stopping(processes)
    }
}

fn ask_orchestrator(workload: &ClusterWorkload, cx: &mut Context<'_>) -> EvictReason {
    let ClusterWorkload { id, name, stage, .. } = workload;
    match cx.states.eviction(id) {
        EvictState::NoRoom(reason) if cx.rules.may_abort() => {
            return EvictReason::NoRoom(reason.clone());
        }
        _ => {}
    }
    let lasting = lasting_failure(workload, cx);
    if let Some((reason, failing)) = &lasting
        && !failing.is_denial
        && !cx.rules.must_finish()
        && !(cx.rules.force && cx.orchestrator().forces_at_deadline())
    {
        cx.states.is_aborted = true;
        return EvictReason::KeepsFailing(reason.clone(), cx.host().error_timeout());
    }
    if cx.states.is_aborted {
        return EvictReason::Aborted;
    }
    let force = overrides_budget(workload, cx)
        || cx.rules.must_finish()
            && lasting.is_some_and(|(_, it)| may_go_unasked(workload, it, cx));
    let refusal = cx.states.refusal(workload).filter(|_| !force).cloned();
    let is_unhealthy = |it: &ClusterWorkload| matches!(it.replacement, Replacement::Unhealthy(_));
    let is_paused = cx.rules.may_abort() && cx.scope.workloads.values().any(is_unhealthy);
    let awaits_surge =
        !is_paused && !cx.world.cluster.view.draining && !surge::start_first(workload, force, cx);
    let is_stuck =
        is_paused || awaits_surge || refusal.is_some() || !force && workload.blocked.is_some();
    traffic::restore_if_stuck(id, is_stuck, cx);
    if is_paused {
        return EvictReason::ReplacementUnhealthy;
    }
    if awaits_surge {
        return if cx.states.is_aborted { EvictReason::Aborted } else { EvictReason::AwaitsSurge };
    }
    if let Some(reason) = reason_to_wait(workload, cx).filter(|_| !force) {
        return reason;
    }
    if *stage == StopStage::Finish && is_forcing_a_service(cx) {
        return EvictReason::AfterServices;
    }
    if !traffic::withdraw_workload(workload, force, cx) {
        return refusal.map_or(EvictReason::AwaitsTraffic, EvictReason::Refused);
    }
    if cx.world.cluster.fresh().is_some() {
        // Kubernetes's answer says whether it was overridden. Nomad has no budget but our own count.
        let is_refused = cx.states.refusal(workload).is_some() || workload.blocked.is_some();
        if force && is_refused && cx.orchestrator() == OrchestratorKind::Nomad {
            cx.force(name, How::BudgetOverridden);
        }
        let needs_room =
            cx.rules.may_abort() && *stage == StopStage::Move && !cx.states.has_surged(id);
        cx.world.start(Task::Evict { workload: id.clone(), name: name.clone(), force, needs_room });
    }
    let error = cx.error(&Key::Evict(id.clone())).map(EvictReason::Retrying);
    error.or(refusal.map(EvictReason::Refused)).unwrap_or(EvictReason::Asking(cx.orchestrator()))
}

/// The reason why its eviction has failed each time, once that has gone on for too long.
fn lasting_failure(
    workload: &ClusterWorkload,
    cx: &Context<'_>,
) -> Option<(String, FailingEviction)> {
    let failing = *cx.states.failing.get(&workload.id)?;
    let reason =
        cx.error(&Key::Evict(workload.id.clone())).or(cx.states.refusal(workload).cloned())?;
    (failing.time() >= cx.host().error_timeout()).then_some((reason, failing))
}

/// Its budget cannot be asked, perhaps only because the webhook is itself being moved. So for as long
/// as a replacement may take, replicas go one at a time.
fn may_go_unasked(workload: &ClusterWorkload, failing: FailingEviction, cx: &Context<'_>) -> bool {
    let has_had_its_turn = |it: &ClusterWorkload| match cx.states.is_stopping(it) {
        true => matches!(it.replacement, Replacement::Healthy(_)) || handover::is_hopeless(it, cx),
        false => (it.rank, &it.id) >= (workload.rank, &workload.id),
    };
    failing.time() >= cx.world.settings.placement_timeout
        || replicas(workload, cx).all(has_had_its_turn)
}

fn replicas<'a>(
    of: &'a ClusterWorkload,
    cx: &'a Context<'_>,
) -> impl Iterator<Item = &'a ClusterWorkload> {
    let group = &of.exposure.replica_group;
    cx.scope
        .workloads
        .values()
        .filter(move |it| !group.is_empty() && it.exposure.replica_group == *group)
}

/// Whether the workload is stopped even if its job cannot spare it.
fn overrides_budget(workload: &ClusterWorkload, cx: &mut Context<'_>) -> bool {
    let (rules, budget_ends) = (cx.rules, cx.host().budget_ends(workload));
    let is_late = budget_ends.is_some_and(|at| cx.is_past(at));
    rules.force && cx.orchestrator().forces_at_deadline()
|| rules.must_finish() && is_stranded(workload, cx)
// kubelet is stopping it anyway, and would leave it listed.
|| cx.world.cluster.competing_drain && rules.is_shutdown()
|| is_late && (!rules.gentle || !rules.may_abort() || workload.stage == StopStage::Finish)
}

/// Whether its budget waits for a replica that has left this node, and will not be replaced.
fn is_stranded(workload: &ClusterWorkload, cx: &Context<'_>) -> bool {
    let is_lost = |it: &ClusterWorkload| it.life != Life::Running && handover::is_hopeless(it, cx);
    let is_refused =
        cx.states.refusal(workload).is_some() && !cx.states.failing.contains_key(&workload.id);
    workload.stranded || is_refused && replicas(workload, cx).any(is_lost)
}

/// Nomad's own drain stops batch work, and can be used only once no service is meant to go on running.
fn is_forcing_a_service(cx: &mut Context<'_>) -> bool {
    let is_running =
        |it: &&ClusterWorkload| it.stage == StopStage::Move && it.life == Life::Running;
    let services: Vec<ClusterWorkload> =
        cx.scope.workloads.values().filter(is_running).cloned().collect();
    !cx.is_last_resort() && services.iter().any(|it| overrides_budget(it, cx))
}

fn reason_to_wait(workload: &ClusterWorkload, cx: &mut Context<'_>) -> Option<EvictReason> {
    let latest = cx.host().latest_start(workload);
    let has_time = !cx.is_past(latest);
    // Skip those that a disruption budget blocks, so that higher priorities can still be evicted.
    let goes_first = |it: &ClusterWorkload| {
        it.stage == workload.stage
            && it.rank < workload.rank
            && it.life != Life::Ended
            && cx.states.refusal(it).is_none()
    };
    match (workload.stage, &workload.blocked) {
        _ if has_time && cx.scope.workloads.values().any(goes_first) => {
            Some(EvictReason::AfterLowerPriority)
        }
        (StopStage::Finish, _) => Some(EvictReason::MayFinish),
        (StopStage::Move, _) if cx.world.cluster.view.draining => {
            Some(EvictReason::LeftToOtherDrain)
        }
        (_, Some(reason)) => Some(EvictReason::Refused(reason.clone())),
        (_, None) => traffic::is_replica_leaving(workload, cx).then_some(EvictReason::AfterReplica),
    }
}

fn stop_without_orchestrator(workload: &ClusterWorkload, cx: &mut Context<'_>) -> EvictReason {
    let id = &workload.id;
    make_due(id, cx);
    if !traffic::withdraw_workload(workload, true, cx) {
        return EvictReason::AwaitsTraffic;
    }
    if !cx.is_agent_out_of_the_way() {
        return EvictReason::AwaitsAgent;
    }
    if cx.states.refusal(workload).is_some() {
        cx.force(&workload.name, How::BudgetOverridden);
    }
    if workload.has_stop_hook && !cx.states.is_stopping(workload) && cx.processes.has(id) {
        cx.force(&workload.name, How::HookSkipped);
    }
    let signalled = match cx.states.eviction(id) {
        EvictState::Signalled { at, .. } => *at,
        before => {
            let state =
                EvictState::Signalled { at: cx.world.now, was_accepted: before.is_accepted() };
            cx.states.evictions.insert(id.clone(), state);
            let processes = cx.processes.leaders(id).into_iter().map(Process::id).collect();
            cx.world.start(Task::SignalWorkload { workload: id.clone(), processes, kill: false });
            cx.world.now
        }
    };
    let grace = if cx.processes.has_only_sandbox(id) { Duration::ZERO } else { workload.grace };
    let kill_at = cx.rules.schedule.last_resort.into_iter().fold(signalled + grace, BootTime::min);
    if cx.is_past(kill_at.max(signalled + LEAST_GRACE)) {
        kill(workload, cx);
        return EvictReason::Killed(cx.processes.names(id));
    }
    EvictReason::Terminated(cx.processes.names(id))
}

fn kill(workload: &ClusterWorkload, cx: &mut Context<'_>) {
    let id = &workload.id;
    // A sandbox has no work to lose.
    if cx.processes.has(id) && !cx.processes.has_only_sandbox(id) {
        cx.force(&workload.name, How::Killed);
    }
    cx.world.start(Task::SignalWorkload {
        workload: id.clone(),
        processes: cx.processes.all(id),
        kill: true,
    });
}
