//! The step that waits for what has to happen on another node before a workload has moved.

use std::time::Duration;

use facts::gate::{GateId, GateState};
use facts::text::Text;

use super::claim;
use super::context::Context;
use super::state::{AgentState, ReplacementState};
use crate::cluster::{ClusterWorkload, Data, Life, Replacement};
use crate::gates::explain::Explain;
use crate::gates::status::GateStatus;
use crate::gates::workloads::{DataReason, ReplacementReason};
use crate::plan::scope::Takeover;
use crate::settings::OrchestratorKind;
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
            && (it.pinned.is_some()
                || matches!(it.replacement, Replacement::None | Replacement::Healthy(_)))
    };
    cx.scope.takeover.is_some() || cx.scope.workloads.get(id).is_none_or(has_moved)
}

/// Whether nothing is going to take the place of a workload that has been stopped.
pub fn is_hopeless(workload: &ClusterWorkload, cx: &Context<'_>) -> bool {
    let since = match cx.states.replacements.get(&workload.id) {
        Some(ReplacementState::MissingSince(since) | ReplacementState::UnhealthySince(since)) => {
            *since
        }
        None => cx.world.now,
    };
    workload.pinned.is_some()
        || timeout_of(&workload.replacement, cx).is_some_and(|it| since + it <= cx.world.now)
}

/// How long a replacement may stay in this state. None if it is on its way.
pub fn timeout_of(replacement: &Replacement, cx: &Context<'_>) -> Option<Duration> {
    match replacement {
        Replacement::Unhealthy(_) => Some(UNHEALTHY_TIMEOUT),
        Replacement::Failing(_) => Some(cx.host().error_timeout()),
        Replacement::Awaited(_) | Replacement::Unplaceable(_) => {
            Some(cx.world.settings.placement_timeout)
        }
        Replacement::None | Replacement::Starting(_) | Replacement::Healthy(_) => None,
    }
}

/// A drain that has to finish waits for no replacement whose volume is still attached here, and
/// for any other only as long as for a placement.
fn has_waited_for_start(workload: &ClusterWorkload, cx: &mut Context<'_>) -> bool {
    if !cx.rules.must_finish() || workload.life != Life::Ended {
        return false;
    }
    let since = *cx.states.starting_since.entry(workload.id.clone()).or_insert(cx.world.now);
    let own = cx.world.volumes.iter().filter(|it| it.workloads.contains(&workload.id));
    own.flat_map(|it| &it.claims).any(|it| claim::is_stuck(it, cx))
        || cx.is_past(since + cx.world.settings.placement_timeout)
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
        Data::Arrived(to) => DataReason::Arrived(to),
        Data::Lost(reason) => DataReason::Lost(reason),
    })
}

fn replacement(workload: &ClusterWorkload, cx: &mut Context<'_>) -> Option<ReplacementReason> {
    use ReplacementState::{MissingSince, UnhealthySince};
    if let Some(why) = &workload.pinned {
        return Some(ReplacementReason::Pinned(why.clone()));
    }
    let (now, timeout) = (cx.world.now, timeout_of(&workload.replacement, cx).unwrap_or_default());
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
        Replacement::Starting(state) => match has_waited_for_start(workload, cx) {
            true => ReplacementReason::StillStarting(state),
            false => ReplacementReason::Pending(state),
        },
        Replacement::Awaited(state) if workload.life != Life::Ended => {
            ReplacementReason::AwaitsStop(state)
        }
        Replacement::Unhealthy(state) | Replacement::Failing(state) => {
            match has_lasted(UnhealthySince(unhealthy_since), unhealthy_since + timeout) {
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
    // Its pod is evicted already, and may fit only here. The roll waits for it before the next node.
    let is_left_to_roll = cx.rules.gentle && cx.orchestrator() == OrchestratorKind::Kubernetes;
    Some(match (&workload.replacement, &cx.scope.takeover) {
        (Replacement::Unplaceable(state), _) if !cx.rules.may_abort() || is_left_to_roll => {
            ReplacementReason::Unplaceable(state.clone())
        }
        _ if reason.state() != GateState::Waiting => reason,
        (_, Some(Takeover::Chosen)) => ReplacementReason::InPlace,
        (_, Some(Takeover::Forced(_))) => ReplacementReason::TakenOver,
        (_, None) => reason,
    })
}
