//! A provider stops after what it serves, and its own volumes go after it.

use facts::volume::{Role, StorageKind};

use super::graph::HostGraph;
use super::node::before_host_stage;
use super::step::{Cause, Dependency, Plan, StepId};
use crate::provider::{Provider, ProviderKind};
use crate::storage::volume::Volume;

/// Adds the providers that would keep a volume in use, or would mount it again.
pub fn plan_units(host: HostGraph<'_>, plan: &mut Plan) {
    for (provider, served) in providers(host).filter(|_| host.daemon_acts()) {
        let Some(unit) = &provider.unit else { continue };
        let name = served.name().clone();
        let cause = match provider.kind {
            ProviderKind::FuseServer { is_its_unit: true } | ProviderKind::Client => {
                Cause::Serves(name)
            }
            // It has other mounts to look after, and the fence keeps it from this one.
            ProviderKind::Autofs
                if host.scope.only.is_some() && served.storage.kind == StorageKind::Block =>
            {
                continue;
            }
            ProviderKind::Automount | ProviderKind::Autofs => Cause::Mounts(name),
            _ => continue,
        };
        if provider.workload.as_ref().is_none_or(|it| host.stoppable_unit(it).is_some())
            && !host.serves_what_stays(unit)
        {
            plan.add_unit(unit, cause, before_host_stage(host));
        }
    }
}

pub fn plan_order(host: HostGraph<'_>, plan: &mut Plan) {
    for (provider, served) in providers(host) {
        if let Some(unit) = provider.unit.as_ref().filter(|it| plan.units.contains_key(it)) {
            let step = StepId::StopUnit(unit.clone());
            // A raw volume has no unmount that would wait for its users.
            for user in host.scope.users.get(&provider.serves).into_iter().flatten() {
                plan.order(&step, Dependency::Step(StepId::StopUnit(user.clone())));
            }
            plan.order(&step, end_of_service(provider, host));
            // It may exit by itself once its volume is unmounted.
            if !host.keeps_failing(unit) {
                plan.order(
                    &StepId::FreeVolume(provider.serves.clone()),
                    Dependency::Inspected(unit.clone()),
                );
            }
            let is_in_the_way = provider.kind == ProviderKind::Client || provider.is_automounter();
            if is_in_the_way && !served.is_mounted() {
                plan.order(&StepId::FreeVolume(provider.serves.clone()), Dependency::Step(step));
            }
        }
        let end = match provider.kind {
            ProviderKind::FuseServer { .. } => Dependency::Settled(provider.serves.clone()),
            _ => end_of_service(provider, host),
        };
        for needed in provider
            .needs
            .iter()
            .filter(|it| host.world.volumes.get(it).is_some_and(Volume::is_mounted))
        {
            let step = StepId::FreeVolume(needed.clone());
            plan.order(&step, end.clone());
            if let Some(unit) = provider
                .unit
                .as_ref()
                .filter(|it| plan.units.contains_key(it) && host.daemon_acts())
            {
                plan.order(&step, Dependency::Step(StepId::StopUnit(unit.clone())));
            }
        }
    }
}

/// Nothing shows every place that a FUSE server writes to. A plain shutdown ends it before it unmounts
/// the disks, and so does a drain for as long as it has time.
pub fn plan_fallback(host: HostGraph<'_>, plan: &mut Plan) {
    if !host.has_time_to_spare() {
        return;
    }
    let own = || host.volumes().filter(|it| !it.orchestrated);
    for fuse in own().filter(|it| it.storage.kind == StorageKind::Fuse) {
        if plan.cannot_unmount(&fuse.storage.id) {
            continue;
        }
        for other in own().filter(|it| it.storage.kind != StorageKind::Fuse && it.is_mounted()) {
            let settled = Dependency::Settled(fuse.storage.id.clone());
            plan.order(&StepId::FreeVolume(other.storage.id.clone()), settled);
        }
    }
}

/// The providers of the volumes that the daemon frees itself.
fn providers<'a>(host: HostGraph<'a>) -> impl Iterator<Item = (&'a Provider, &'a Volume)> {
    host.scope.providers.iter().filter_map(move |provider| {
        let served = host.world.volumes.get(&provider.serves)?;
        (host.scope.role(served) == Role::Managed && !served.orchestrated)
            .then_some((provider, served))
    })
}

/// When a provider is needed no more.
fn end_of_service(provider: &Provider, host: HostGraph<'_>) -> Dependency {
    let id = provider.serves.clone();
    match (&provider.kind, provider.process) {
        (ProviderKind::FuseServer { .. }, Some(server)) if host.has_time_to_spare() => {
            Dependency::ServerExited(id, server)
        }
        // The kernel's client talks to its server until the filesystem has ended.
        (ProviderKind::Server, _) if host.has_time_to_spare() => Dependency::Settled(id),
        _ => Dependency::Unmounted(id),
    }
}
