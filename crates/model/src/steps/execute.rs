//! One pass: bring the scope up to date, make the plan, and run each of its steps.

use facts::gate::GateId;

use super::context::{Context, Waits};
use super::cordon::{self, Readiness};
use super::state::{CordonState, TrafficDrain, UnitState};
use super::{
    agent, claim, diagnosis, disks, evict, exclusion, handover, refresh, traffic, unit, volume,
};
use crate::gates::resume::Losses;
use crate::gates::status::GateStatus;
use crate::plan::step::{Dependency, Plan, Stage, StepId};
use crate::plan::{irreversible, planner};

/// What a halted drain's steps wait for.
const PREPARATION: Dependency = Dependency::Stage(Stage::Prepare);

pub fn pass(cx: &mut Context<'_>) -> Vec<GateStatus> {
    cx.states.wake = None;
    let readiness = refresh::refresh(cx);
    let plan = planner::make(cx.host());
    let mut gates: Vec<GateStatus> = Vec::new();
    let losses = irreversible::losses(cx.host(), &plan);
    cx.states.losses.extend(losses);
    if !cx.states.losses.is_empty() {
        gates.push(GateStatus::new(GateId::Resume, Losses(cx.states.losses.clone())));
    }
    let mut first_waiting: Option<Stage> = None;
    let mut is_halted = false;
    for &stage in Stage::ALL {
        if stage == Stage::Host {
            evict::abort_if_refused_at_deadline(cx);
        }
        // An abort takes effect only here, so that each of a cluster's gates says how it was left.
        if matches!(stage, Stage::Ordinary | Stage::Host) {
            is_halted = cx.states.is_aborted || !readiness.may_stop_workloads;
        }
        if is_halted && stage != Stage::Host {
            continue;
        }
        for step in plan.steps_of(stage) {
            let unmet = step.after.iter().filter(|it| !is_met(it, first_waiting, cx));
            let waits = Waits(unmet.chain(is_halted.then_some(&PREPARATION)).collect());
            let own = run(&step.id, &waits, &plan, &readiness, cx);
            if own.iter().any(GateStatus::is_waiting) {
                first_waiting.get_or_insert(stage);
            }
            gates.extend(own);
        }
    }
    for (id, reason) in &cx.scope.left_in_use {
        let id = GateId::Volume(id.clone());
        if gates.iter().all(|gate| gate.id != id) {
            gates.push(GateStatus::new(id, reason.clone()));
        }
    }
    diagnosis::explain(&mut gates, cx);
    gates.sort_by_key(|gate| gate.id != GateId::Cordon);
    gates
}

fn run(
    step: &StepId,
    waits: &Waits<'_>,
    plan: &Plan,
    readiness: &Readiness,
    cx: &mut Context<'_>,
) -> Vec<GateStatus> {
    match step {
        // These have no gate until their stage is reached.
        StepId::WithdrawUnits | StepId::WithdrawStaying(_) | StepId::StopUnit(_)
            if waits.for_stage() =>
        {
            Vec::new()
        }
        StepId::WithdrawUnits => traffic::withdraw_units(plan, cx),
        StepId::Cordon => vec![cordon::run(readiness, waits, cx)],
        StepId::Confirm => vec![cordon::await_confirmation(cx)],
        StepId::HandOver(id) => handover::run(id, cx),
        StepId::ExcludeNode => Vec::from_iter(exclusion::run(cx)),
        StepId::WithdrawStaying(id) => Vec::from_iter(traffic::withdraw_staying(id, cx)),
        StepId::Evict(id) => evict::run(id, waits, cx),
        StepId::StopAgent => Vec::from_iter(agent::run(cx)),
        StepId::StopUnit(name) => vec![unit::run(name, waits, cx)],
        StepId::FreeVolume(id) => Vec::from_iter(volume::run(id, plan.unmounts.get(id), waits, cx)),
        StepId::FreeDisks(id) => Vec::from_iter(disks::run(id, waits, cx)),
        StepId::AwaitClaim(claim) => vec![claim::run(claim, cx)],
    }
}

/// `first_waiting` is the earliest stage in which this pass has met a gate that waits.
fn is_met(dependency: &Dependency, first_waiting: Option<Stage>, cx: &Context<'_>) -> bool {
    match dependency {
        Dependency::Stage(stage) => first_waiting.is_none_or(|first| first > *stage),
        Dependency::Inactive(unit) => cx.states.unit(unit) == UnitState::Stopped,
        Dependency::Inspected(unit) => cx.states.unit(unit) != UnitState::Found,
        Dependency::Exited(id) => !cx.processes.has(id),
        Dependency::Unmounted(id) => volume::is_unmounted(id, cx),
        Dependency::Settled(id) => volume::is_settled(id, cx),
        Dependency::ServerExited(_, server) => !cx.world.processes.has(*server),
        Dependency::Step(step) => match step {
            StepId::WithdrawUnits => !cx.states.are_units_serving(),
            StepId::WithdrawStaying(id) => {
                cx.states.traffic.get(id).is_none_or(TrafficDrain::is_over)
            }
            StepId::Cordon => cx.states.cordon == CordonState::Done,
            StepId::Confirm => !cordon::confirm(cx).is_waiting(),
            StepId::HandOver(id) => handover::is_done(id, cx),
            StepId::ExcludeNode => exclusion::is_answered(cx),
            StepId::Evict(id) => cx.scope.workloads.get(id).is_none_or(|it| cx.has_stopped(it)),
            StepId::StopAgent => cx.is_agent_out_of_the_way(),
            StepId::StopUnit(name) => unit::is_done(name, cx),
            StepId::FreeVolume(id) | StepId::FreeDisks(id) => volume::is_done(id, cx),
            StepId::AwaitClaim(claim) => !claim::run(claim, cx).is_waiting(),
        },
    }
}
