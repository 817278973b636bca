//! The steps for systemd's units.

use std::collections::BTreeSet;

use facts::text::Text;

use super::graph::HostGraph;
use super::node::before_host_stage;
use super::step::{Dependency, Plan, Stage, StepId};

pub fn plan(host: HostGraph<'_>, plan: &mut Plan) {
    if !host.daemon_acts() {
        return;
    }
    let configured = host.world.settings.units.iter().flatten();
    let units: BTreeSet<&Text> = configured.chain(host.scope.users.values().flatten()).collect();
    let starts_before = |unit: &Text| host.units.get(unit).map_or(&[][..], |it| &it.before);
    for unit in &units {
        // systemd orders only jobs that are queued together, so the order is kept here.
        let stops_first = |other: &&Text| {
            !host.rules.is_hurried()
                && units.contains(other)
                && !starts_before(other).contains(unit)
        };
        let others =
            starts_before(unit).iter().filter(stops_first).cloned().map(Dependency::Inactive);
        plan.add(
            StepId::StopUnit((*unit).clone()),
            Stage::Host,
            others.chain(before_host_stage(host)),
        );
    }
}
