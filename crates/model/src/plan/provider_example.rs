//! An example of a planner, which only the tests register. It treats a FUSE server as a provider:
//! its unit stops after the volume that it serves is free.

use super::graph::HostGraph;
use super::step::{Dependency, Plan, Stage, StepId};

pub fn plan(host: HostGraph<'_>, plan: &mut Plan) {
    for volume in host.volumes() {
        let servers =
            volume.storage.servers.iter().filter_map(|it| host.world.processes.get(it.process.pid));
        for unit in servers.filter_map(|server| host.stoppable_unit(server.workload.as_deref()?)) {
            let served = Dependency::Step(StepId::FreeVolume(volume.storage.id.clone()));
            plan.add(StepId::StopUnit(unit.clone()), Stage::Host, [served]);
        }
    }
}
