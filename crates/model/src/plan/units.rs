//! The steps for the units that use a volume.

use super::graph::HostGraph;
use super::node::before_host_stage;
use super::step::{Cause, Plan};

pub fn plan(host: HostGraph<'_>, plan: &mut Plan) {
    if !host.daemon_acts() {
        return;
    }
    for unit in host.world.settings.units.iter().flatten() {
        plan.add_unit(unit, Cause::Configured, before_host_stage(host));
    }
    for (id, units) in &host.scope.users {
        for unit in units {
            plan.add_unit(unit, Cause::Uses(host.name_of(id)), before_host_stage(host));
        }
    }
}
