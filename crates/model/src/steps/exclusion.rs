//! The step that labels the node as excluded from load balancers.
//!
//! The label takes all of a node's pods out of some balancers at once, so it waits until they can
//! all be spared.

use facts::gate::GateId;

use super::context::Context;
use crate::cluster::ClusterWorkload;
use crate::gates::status::GateStatus;
use crate::gates::traffic::ExclusionReason;
use crate::task::{Key, Task};

const ATTEMPTS: u32 = 3;

pub fn run(cx: &mut Context<'_>) -> Option<GateStatus> {
    if !cx.scope.has_listed {
        return None;
    }
    let reason = ending(cx).unwrap_or_else(|| {
        let is_kept = |it: &ClusterWorkload| !it.stage.is_late() && !cx.states.is_stopping(it);
        let force = !cx.scope.workloads.values().any(is_kept);
        cx.world.start(Task::Exclude { force });
        let refusal = cx.states.exclusion.refusal.clone().filter(|_| !force);
        refusal.map_or(ExclusionReason::Labelling, ExclusionReason::Refused)
    });
    Some(GateStatus::new(GateId::LoadBalancers, reason))
}

/// Evictions wait only for the first answer. After a refusal they are what lets the label be set.
pub fn is_answered(cx: &Context<'_>) -> bool {
    cx.scope.has_listed && (ending(cx).is_some() || cx.world.tasks.failures(&Key::Exclusion) > 0)
}

fn ending(cx: &Context<'_>) -> Option<ExclusionReason> {
    if cx.world.cluster.view.excluded.is_some() {
        return Some(ExclusionReason::Labelled);
    }
    let error = cx.error(&Key::Exclusion).filter(|_| cx.states.exclusion.failures >= ATTEMPTS);
    error.map(ExclusionReason::GivenUp)
}
