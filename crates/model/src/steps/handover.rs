//! The step that waits for what has to happen on another node before a workload has moved.

use std::time::Duration;

use facts::gate::{GateId, GateState};
use facts::text::Text;

use super::context::Context;
use super::state::{AgentState, ReplacementState};
use crate::cluster::{ClusterWorkload, Data, Life, Replacement};
use crate::gates::explain::Explain;
use crate::gates::status::GateStatus;
use crate::gates::workloads::{DataReason, ReplacementReason};
use crate::plan::scope::Takeover;
use crate::time::BootTime;

/// A replacement whose task fails is called unhealthy a moment before it is rescheduled.
const UNHEALTHY_TIMEOUT: Duration = Duration::from_secs(5);

pub fn run(id: &Text, cx: &mut Context<'_>) -> Vec<GateStatus> {
    // One that is stopped in place hands nothing over.
    let is_moved = |it: &&ClusterWorkload| it.life != Life::Running || !cx.scope.stops_in_place();
    let Some(workload) = cx.scope.workloads.get(id).filter(is_moved).cloned() else {
        return Vec::new();
    };
    let data =
        data(&workload, cx).map(|it| GateStatus::new(GateId::Data(workload.name.clone()), it));
    let replacement = replacement(&workload, cx)
        .map(|it| GateStatus::new(GateId::Replacement(workload.name), it));
    let gates: Vec<GateStatus> = data.into_iter().chain(replacement).collect();
    if gates.iter().any(|gate| gate.state() == GateState::Failed) {
        cx.abort();
    }
    gates
}

pub fn is_done(id: &Text, cx: &Context<'_>) -> bool {
    let has_moved = |it: &ClusterWorkload| {
        !it.data.is_under_way()
            && matches!(it.replacement, Replacement::None | Replacement::Healthy(_))
    };
    cx.scope.takeover.is_some() || cx.scope.workloads.get(id).is_none_or(has_moved)
}

fn data(workload: &ClusterWorkload, cx: &Context<'_>) -> Option<DataReason> {
    let is_cut_off = cx.states.agent != AgentState::Running || cx.rules.is_hurried();
    Some(match workload.data.clone() {
        Data::None => return None,
        Data::Awaited if cx.scope.takeover.is_some() => DataReason::StaysHere,
        Data::Awaited => DataReason::AwaitsStop,
        Data::Copying(to) if is_cut_off => DataReason::CutOff(to),
        Data::Copying(to) => DataReason::Copying(to),
        Data::Ended(to) => DataReason::Ended(to),
        Data::Lost(reason) => DataReason::Lost(reason),
    })
}

fn replacement(workload: &ClusterWorkload, cx: &mut Context<'_>) -> Option<ReplacementReason> {
    use ReplacementState::{MissingSince, UnhealthySince};
    let (now, timeout) = (cx.world.now, cx.world.settings.placement_timeout);
    let (missing_since, unhealthy_since) = match cx.states.replacements.remove(&workload.id) {
        Some(MissingSince(since)) => (since, now),
        Some(UnhealthySince(since)) => (now, since),
        None => (now, now),
    };
    let mut has_lasted = |state: ReplacementState, until: BootTime| {
        cx.states.replacements.insert(workload.id.clone(), state);
        cx.is_past(until)
    };
    let reason = match workload.replacement.clone() {
        Replacement::None => return None,
        Replacement::Healthy(state) => ReplacementReason::Healthy(state),
        Replacement::Starting(state) => ReplacementReason::Pending(state),
        Replacement::Awaited(state) if workload.life != Life::Ended => {
            ReplacementReason::AwaitsStop(state)
        }
        Replacement::Unhealthy(state) => {
            match has_lasted(UnhealthySince(unhealthy_since), unhealthy_since + UNHEALTHY_TIMEOUT) {
                true => ReplacementReason::Unhealthy(state),
                false => ReplacementReason::Pending(state),
            }
        }
        Replacement::Awaited(state) | Replacement::Unplaceable(state) => {
            match has_lasted(MissingSince(missing_since), missing_since + timeout) {
                true => ReplacementReason::TimedOut(state, timeout),
                false => ReplacementReason::Pending(state),
            }
        }
    };
    Some(match (&workload.replacement, &cx.scope.takeover) {
        (Replacement::Unplaceable(state), _) if !cx.rules.may_abort() => {
            ReplacementReason::Unplaceable(state.clone())
        }
        _ if reason.state() != GateState::Waiting => reason,
        (_, Some(Takeover::Chosen)) => ReplacementReason::InPlace,
        (_, Some(Takeover::Forced(_))) => ReplacementReason::TakenOver,
        (_, None) => reason,
    })
}
