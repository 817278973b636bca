//! What a plan takes away that `resume` could not bring back.

use std::collections::BTreeSet;

use facts::volume::StorageKind;

use super::graph::HostGraph;
use super::step::{Plan, StepId};
use crate::gates::resume::Loss;
use crate::provider::{Provider, ProviderKind};
use crate::storage::mounts::Mount;
use crate::storage::unmount_order::UnmountStep;
use crate::storage::volume::Volume;
use crate::unit::Unit;

pub fn losses(host: HostGraph<'_>, plan: &Plan) -> BTreeSet<Loss> {
    let mut losses = BTreeSet::new();
    if host.rules.is_shutdown() || !host.daemon_acts() || !host.scope.is_surveyed() {
        return losses;
    }
    let is_lost = |it: &&_| host.scope.units.get(*it).is_some_and(Unit::is_lost_by_a_stop);
    losses.extend(plan.units.keys().filter(is_lost).cloned().map(Loss::Unit));
    for volume in host.volumes().filter(|it| !it.orchestrated) {
        let steps = plan.unmounts.get(&volume.storage.id).into_iter().flat_map(|it| &it.steps);
        for UnmountStep { mount, storage } in steps {
            match storage {
                Some(_) if mount.point == *volume.name() => {
                    losses.extend(loss_of(volume, mount, host, plan))
                }
                None if mount.fstype.as_str() == "tmpfs" && mount.root.as_str() == "/" => {
                    _ = losses.insert(Loss::Tmpfs(mount.point.clone()))
                }
                _ => {}
            }
        }
    }
    for step in plan.steps() {
        if let StepId::FreeDisks(id) = &step.id
            && let Some(stack) = host.stack_on(id).filter(|it| host.staying_open(it).is_none())
        {
            let closed = stack.mappings.iter().filter(|it| !it.reopens);
            losses.extend(closed.map(|it| Loss::Mapping(it.name())));
        }
    }
    losses
}

fn loss_of(volume: &Volume, mount: &Mount, host: HostGraph<'_>, plan: &Plan) -> Option<Loss> {
    let providers = || host.scope.providers.iter().filter(|it| it.serves == volume.storage.id);
    let comes_back = |it: &Provider| {
        let unit = it.unit.as_ref().filter(|unit| plan.units.contains_key(unit));
        unit.and_then(|unit| host.scope.units.get(unit))
            .is_some_and(|unit| !unit.is_lost_by_a_stop())
    };
    let point = mount.point.clone();
    if providers().any(|it| it.kind == ProviderKind::Client && !comes_back(it)) {
        return Some(Loss::Device(point));
    }
    let mounts_it = |it: &Provider| {
        it.is_automounter()
            || it.kind == ProviderKind::FuseServer { is_its_unit: true } && comes_back(it)
    };
    if host.scope.defined_mounts.contains(&point) || providers().any(mounts_it) {
        None
    } else if volume.storage.kind == StorageKind::Fuse || mount.fstype.as_str() == "fuseblk" {
        Some(Loss::Fuse(point))
    } else {
        mount.needs_secret().then_some(Loss::Secret(point))
    }
}
