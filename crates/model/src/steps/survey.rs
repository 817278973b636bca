//! Takes what a survey or a proof has found of a volume's holders into the drain's scope.

use facts::text::Text;
use facts::verdict::{HoldKind, Holder};
use facts::volume::{Role, VolumeId};
use facts::workload::Workload;

use super::context::Context;
use super::proof::give_up_on;
use super::state::UnitState;
use super::{choice, refresh};
use crate::gates::volumes::LeftInUse;
use crate::plan::scope::SurveyState;
use crate::provider::ProviderKind;
use crate::storage::volume::Volume;
use crate::survey::Survey;
use crate::system_units::{is_essential, is_essential_workload};
use crate::world::state::World;

pub fn take_survey(mut survey: Survey, cx: &mut Context<'_>) {
    for stray in std::mem::take(&mut survey.strays) {
        cx.world.volumes.adopt(stray, &cx.world.settings.selection);
    }
    if cx.orchestrator().is_cluster() {
        take_containers(&mut survey, cx);
    }
    if cx.host().is_cluster() && !cx.scope.is_surveyed() {
        take_pins(&mut survey, cx);
    }
    for (name, unit) in std::mem::take(&mut survey.units) {
        cx.scope.take_unit(name, unit);
    }
    cx.scope.defined_mounts.append(&mut survey.defined_mounts);
    // A later survey does not see the providers of what has been unmounted.
    for provider in std::mem::take(&mut survey.providers) {
        if !cx.scope.providers.contains(&provider) {
            cx.scope.providers.push(provider);
        }
    }
    choice::widen(&survey, cx);
    let is_freed = |it: &&Volume| cx.scope.role(it) == Role::Managed && !it.is_disks;
    let ids = cx.world.volumes.ids(is_freed);
    for id in &ids {
        cx.world.attribute(survey.holders.entry(id.clone()).or_default());
    }
    if !cx.scope.is_surveyed() {
        keep_what_is_needed(&ids, &survey, cx);
    }
    for id in ids {
        let Some(volume) =
            cx.world.volumes.get(&id).filter(|it| cx.scope.role(it) == Role::Managed)
        else {
            continue;
        };
        if !volume.orchestrated {
            let declared =
                cx.world.settings.units.clone().unwrap_or_else(|| declared_users(&id, &survey, cx));
            for unit in declared {
                cx.scope.users.entry(id.clone()).or_default().insert(unit);
            }
        }
        take_holders(&id, survey.holders.remove(&id).unwrap_or_default(), cx);
    }
    cx.scope.survey = SurveyState::Done;
}

/// The units that use a volume whether or not they have a file open on it.
fn declared_users(id: &VolumeId, survey: &Survey, cx: &Context<'_>) -> Vec<Text> {
    let mut users: Vec<Text> = survey.dependents.get(id).cloned().unwrap_or_default();
    let binds = survey.binds.get(id).into_iter().flatten();
    users.extend(
        binds
            .filter(|it| !is_provider(it, id, cx))
            .filter_map(|it| cx.host().stoppable_unit(it.workload.as_ref()?)),
    );
    if let Some(exports) = survey.exports.get(id) {
        // Clients wait for a server that has stopped, but get errors for an export that has gone.
        let server = survey.nfs_server.as_ref();
        let has_others = survey.exported.iter().any(|it| !cx.scope.is_chosen(it));
        users.retain(|it| Some(it) != server);
        users.push(server.filter(|_| !has_others).unwrap_or(exports).clone());
    }
    users.extend(users.iter().filter_map(|it| service_behind(it, cx)).collect::<Vec<Text>>());
    users.retain(|unit| !is_essential(unit));
    users
}

/// The service that runs a container.
fn service_behind(unit: &Text, cx: &Context<'_>) -> Option<Text> {
    cx.scope.units.get(unit)?.container()?.run_by.clone()
}

/// Makes exceptions of the volumes that the system lives on, and of those that these are served from.
fn keep_what_is_needed(ids: &[VolumeId], survey: &Survey, cx: &mut Context<'_>) {
    for id in ids {
        let Some(volume) = cx.world.volumes.get(id).filter(|it| !it.orchestrated).cloned() else {
            continue;
        };
        let needing = needed_by_system(&volume, &survey.holders[id], cx);
        match cx.scope.only {
            _ if needing.is_empty() => {}
            Some(_) => drop(give_up_on(&volume, LeftInUse::NeededBySystem(needing), cx)),
            None => _ = cx.scope.resident.insert(id.clone()),
        }
    }
    while let Some((needed, served)) = first_backing_of_a_staying_volume(cx) {
        give_up_on(&needed, LeftInUse::Backs(served), cx);
    }
}

fn first_backing_of_a_staying_volume(cx: &Context<'_>) -> Option<(Volume, Text)> {
    let is_freed = |it: &&Volume| cx.scope.role(it) == Role::Managed;
    cx.scope.providers.iter().find_map(|provider| {
        let served =
            cx.world.volumes.get(&provider.serves).filter(|it| it.is_mounted() && !is_freed(it))?;
        let needed = provider
            .needs
            .iter()
            .filter_map(|id| cx.world.volumes.get(id))
            .filter(is_freed)
            .find(|it| !it.orchestrated)?;
        Some((needed.clone(), served.name().clone()))
    })
}

/// Whether a holder has a volume open only in order to serve it, or is a FUSE server, which exits by itself.
fn is_provider(holder: &Holder, id: &VolumeId, cx: &Context<'_>) -> bool {
    let mut own = cx
        .scope
        .providers
        .iter()
        .filter(|it| it.process.is_some() && it.process == holder.process());
    own.any(|it| match it.kind {
        ProviderKind::FuseServer { .. } => true,
        _ => it.serves == *id && cx.world.volumes.get(id).is_some_and(Volume::is_mounted),
    })
}

/// Has the units behind `holders` stopped, once more if they have come back.
pub fn take_holders(id: &VolumeId, holders: Vec<Holder>, cx: &mut Context<'_>) {
    if let Some(volume) = cx.world.volumes.get(id).cloned() {
        // Nothing is stopped for the disks beneath other volumes.
        if volume.is_disks {
            return;
        }
        if let Some(point) = mount_of_twin(&holders, cx) {
            return drop(give_up_on(&volume, LeftInUse::TwinMounted(point), cx));
        }
    }
    let is_alive =
        |holder: &&Holder| holder.pid.is_some_and(|pid| cx.world.processes.get(pid).is_some());
    let holders: Vec<Holder> = holders
        .into_iter()
        .filter(|it| it.how == HoldKind::FuseServer || !is_provider(it, id, cx))
        .collect();
    let stoppable = holders
        .iter()
        .filter(is_alive)
        .filter(|it| it.evictable().is_some() && !cx.host().is_passing_copy(it));
    let workloads =
        stoppable.filter(|_| !is_orchestrated(id, cx.world)).filter_map(|it| it.workload.as_ref());
    let (unsurveyed, known): (Vec<&Workload>, Vec<&Workload>) =
        workloads.partition(|it| cx.host().is_unsurveyed_container(it));
    if !unsurveyed.is_empty() {
        cx.scope.survey_again();
    }
    let units: Vec<Text> =
        known.into_iter().filter_map(|it| cx.host().stoppable_unit(it)).collect();
    for unit in units
        .iter()
        .filter_map(|it| service_behind(it, cx))
        .collect::<Vec<Text>>()
        .into_iter()
        .chain(units)
    {
        if cx.states.unit(&unit) == UnitState::Stopped {
            cx.states.units.remove(&unit);
        }
        cx.scope.users.entry(id.clone()).or_default().insert(unit);
    }
    cx.scope.holders.insert(id.clone(), holders);
}

fn take_containers(survey: &mut Survey, cx: &mut Context<'_>) {
    for name in cx.world.containers() {
        cx.scope.containers.entry(name.clone()).or_default();
    }
    let allocations = std::mem::take(&mut survey.containers);
    cx.scope.containers.extend(allocations.into_iter().map(|(name, id)| (name, Some(id))));
}

fn take_pins(survey: &mut Survey, cx: &mut Context<'_>) {
    let mut pins: Vec<Holder> = Vec::new();
    for volume in cx.world.volumes.iter().filter(|volume| volume.orchestrated) {
        let is_foreign = |pin: &Holder| {
            let id = pin.workload.as_ref().and_then(|it| cx.scope.cluster_id_of(it));
            !id.is_some_and(|id| volume.workloads.contains(id))
        };
        pins.extend(
            survey.pins.remove(&volume.storage.id).into_iter().flatten().filter(is_foreign),
        );
    }
    cx.world.attribute(&mut pins);
    cx.scope.pins = pins;
    refresh::spare_volumes(cx);
}

/// Two disks can have one identity. If the other is mounted to stay, this one is never free.
fn mount_of_twin(holders: &[Holder], cx: &Context<'_>) -> Option<Text> {
    let stays = |holder: &&Holder| {
        let is_there = |it: &Volume| it.is_mounted() && it.points.contains(&holder.what);
        holder.how == HoldKind::Namespace
            && holder.pid.is_none()
            && cx.world.volumes.iter().any(|it| cx.scope.role(it) != Role::Managed && is_there(it))
    };
    holders.iter().find(stays).map(|holder| holder.what.clone())
}

fn is_orchestrated(id: &VolumeId, world: &World) -> bool {
    world.volumes.get(id).is_some_and(|volume| volume.orchestrated)
}

/// The holders by which the system itself lives on a volume that `volumes.include` does not name.
fn needed_by_system(volume: &Volume, holders: &[Holder], cx: &Context<'_>) -> Vec<Holder> {
    // What it serves goes first, whoever has started it.
    let is_server = |holder: &Holder| {
        let mut possible = cx.host().volumes().flat_map(|it| &it.storage.servers);
        is_provider(holder, &volume.storage.id, cx)
            || possible.any(|it| Some(it.process) == holder.process())
    };
    let is_essential = |holder: &Holder| match holder.how {
        _ if is_server(holder) => false,
        HoldKind::Swap => cx.scope.only.is_none(),
        // What was once a volume has become part of something else.
        HoldKind::StackedDevice => !volume.is_mounted(),
        HoldKind::RawDevice | HoldKind::Namespace | HoldKind::Fence => false,
        _ => volume.is_mounted() && holder.workload.as_ref().is_some_and(is_essential_workload),
    };
    let is_included = cx.world.settings.selection.includes(&volume.storage, &volume.points);
    holders.iter().filter(|it| !is_included && !it.suspected && is_essential(it)).cloned().collect()
}
