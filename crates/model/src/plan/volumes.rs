//! The steps for volumes, for the disks beneath them, and for the orchestrator's claims on them.

use std::cell::LazyCell;

use facts::volume::{Role, VolumeId};

use super::graph::HostGraph;
use super::node::before_host_stage;
use super::step::{Dependency, Plan, Stage, StepId};
use crate::storage::unmount_order::MountTree;
use crate::storage::volume::Volume;

pub fn plan(host: HostGraph<'_>, plan: &mut Plan) {
    let tree =
        LazyCell::new(|| MountTree::new(&host.world.volumes, |volume| host.scope.role(volume)));
    for volume in host.volumes() {
        let id = volume.storage.id.clone();
        if volume.is_mounted() {
            plan.unmounts.insert(id.clone(), tree.unmount_order(volume));
        }
        if volume.is_disks {
            free_disks(host, id, plan);
        } else if volume.orchestrated && host.is_cluster() {
            let stage = stage_of_storage(host.scope.has_late(volume.workloads.iter()));
            plan.add(StepId::FreeVolume(id), stage, cluster_users(host, volume));
        } else {
            let after = units_using(host, volume).chain(before_host_stage(host));
            plan.add(StepId::FreeVolume(id), Stage::Host, after);
        }
    }
    // Disks get a volume of their own only when all that lies on them is free.
    for stack in host.world.stacks.iter().filter(|it| host.staying_in(it).is_none()) {
        let is_known = |id: &VolumeId| host.world.volumes.get(id).is_some_and(|it| it.is_disks);
        if let Some(id) = stack.volume_id().filter(|id| !is_known(id)) {
            free_disks(host, id, plan);
        }
    }
    for (claim, is_late) in host.scope.claims.iter().filter(|_| !host.scope.stops_in_place()) {
        plan.add(StepId::AwaitClaim(claim.clone()), stage_of_storage(*is_late), []);
    }
}

fn stage_of_storage(is_late: bool) -> Stage {
    if is_late { Stage::SystemStorage } else { Stage::Ordinary }
}

fn free_disks(host: HostGraph<'_>, id: VolumeId, plan: &mut Plan) {
    let on_them = host.stack_on(&id).into_iter().flat_map(|stack| host.world.volumes_in(stack));
    let on_them = on_them.filter(|it| host.scope.role(it) == Role::Managed);
    let after = on_them.map(|it| Dependency::Step(StepId::FreeVolume(it.storage.id.clone())));
    plan.add(StepId::FreeDisks(id), Stage::Host, after.chain(before_host_stage(host)));
}

/// Where `standalone.units` is set, every volume waits for all of those.
fn units_using<'a>(
    host: HostGraph<'a>,
    volume: &Volume,
) -> impl Iterator<Item = Dependency> + use<'a> {
    let configured = host.world.settings.units.as_ref();
    let found = host.scope.users.get(&volume.storage.id).filter(|_| configured.is_none());
    let units = configured.into_iter().flatten().chain(found.into_iter().flatten());
    let waits = host.daemon_acts() && !volume.orchestrated;
    units.filter(move |_| waits).map(|unit| Dependency::Step(StepId::StopUnit(unit.clone())))
}

fn cluster_users(host: HostGraph<'_>, volume: &Volume) -> Vec<Dependency> {
    let users = volume.workloads.iter().filter(|id| host.scope.workloads.contains_key(id)).cloned();
    let mut after: Vec<Dependency> = match host.is_last_resort() {
        true => users.filter(|_| volume.is_mounted()).map(Dependency::Exited).collect(),
        false => users.map(|id| Dependency::Step(StepId::Evict(id))).collect(),
    };
    // An agent that runs would mount it again.
    if host.scope.takeover.is_some() && volume.is_mounted() {
        after.push(Dependency::Step(StepId::StopAgent));
    }
    after
}
