//! The steps that concern the node as a whole.

use super::graph::HostGraph;
use super::step::{Dependency, Plan, Stage, StepId};

pub fn prepare(host: HostGraph<'_>, plan: &mut Plan) {
    if host.is_cluster() {
        return plan.add(StepId::Cordon, Stage::Prepare, []);
    }
    // A drain of single volumes withdraws only the units that it stops, so it has to know those.
    if host.scope.only.is_none() || host.scope.is_surveyed() {
        plan.add(StepId::WithdrawUnits, Stage::Prepare, []);
    }
    if host.is_external() {
        // The outside orchestrator may stop a workload as soon as it is told.
        plan.add(StepId::Cordon, Stage::Prepare, [Dependency::Step(StepId::WithdrawUnits)]);
        plan.add(StepId::Confirm, Stage::Prepare, []);
    } else {
        plan.add(StepId::Cordon, Stage::Prepare, []);
    }
}

/// The agent would start again whatever the daemon stops behind its back.
pub fn stop_agent(host: HostGraph<'_>, plan: &mut Plan) {
    if host.scope.takeover.is_some() {
        plan.add(StepId::StopAgent, Stage::Plugins, []);
    }
}

/// What a step of [`Stage::Host`] waits for before it begins.
pub fn before_host_stage(host: HostGraph<'_>) -> Option<Dependency> {
    match host.is_cluster() {
        true => (!host.is_last_resort()).then_some(Dependency::Stage(Stage::Plugins)),
        false => Some(Dependency::Stage(Stage::Prepare)),
    }
}
