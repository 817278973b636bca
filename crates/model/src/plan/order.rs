//! Keeps systemd's order: timers and paths are disarmed first, and whatever a plain shutdown would
//! stop before a unit is stopped before it. systemd itself orders only jobs that are queued together.

use facts::text::Text;
use facts::volume::StorageKind;

use super::graph::HostGraph;
use super::node::before_host_stage;
use super::step::{Cause, Dependency, Plan, StepId};
use crate::storage::volume::Volume;

/// Adds the units that have to stop because others do.
pub fn plan_units(host: HostGraph<'_>, plan: &mut Plan) {
    let mut next: Vec<Text> = plan.units.keys().rev().cloned().collect();
    while let Some(name) = next.pop() {
        let Some(unit) = host.scope.units.get(&name) else { continue };
        // A container has its runtime's order, which says little about one volume.
        let has_order = unit.container().is_none() || host.scope.only.is_none();
        let is_allowed = |it: &&Text| {
            has_order && !host.world.settings.protect.contains(it) && !host.serves_what_stays(it)
        };
        let later = unit.stops_first.iter().filter(is_allowed);
        let later = later.map(|it| (it, Cause::OrderedAfter(name.clone())));
        let triggers = unit.triggers.iter().map(|it| (it, Cause::Starts(name.clone())));
        for (other, cause) in triggers.chain(later) {
            if plan.add_unit(other, cause, before_host_stage(host)) {
                next.push(other.clone());
            }
        }
    }
}

pub fn plan_order(host: HostGraph<'_>, plan: &mut Plan) {
    let names: Vec<Text> = plan.units.keys().cloned().collect();
    let known = || names.iter().filter_map(|name| Some((name, host.scope.units.get(name)?)));
    let triggers: Vec<&Text> = known().flat_map(|(_, unit)| &unit.triggers).collect();
    for name in names.iter().filter(|it| !triggers.contains(it)) {
        for &trigger in
            triggers.iter().filter(|it| host.has_time_to_spare() && !host.keeps_failing(it))
        {
            plan.order(&StepId::StopUnit(name.clone()), Dependency::Inactive(trigger.clone()));
        }
    }
    if host.rules.is_hurried() {
        return;
    }
    for (name, unit) in known() {
        let step = StepId::StopUnit(name.clone());
        for other in unit.before.iter().filter(|it| names.contains(it)) {
            plan.order(&step, Dependency::Inactive(other.clone()));
        }
        let goes_first =
            |it: &&Volume| unit.before_mounts.iter().any(|at| it.known_at.contains(at));
        for volume in host.volumes().filter(goes_first).filter(|it| !it.orchestrated) {
            let id = volume.storage.id.clone();
            if host.is_last_resort() || plan.cannot_unmount(&id) {
                continue;
            }
            plan.order(&step, Dependency::Unmounted(id.clone()));
            // Its server may write through this unit until it exits.
            if volume.storage.kind == StorageKind::Fuse && host.has_time_to_spare() {
                plan.order(&step, Dependency::Settled(id));
            }
        }
    }
}
