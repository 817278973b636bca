//! Takes what a survey or a proof has found of a volume's holders into the drain's scope.

use facts::text::Text;
use facts::verdict::{HoldKind, Holder};
use facts::volume::{Role, VolumeId};

use super::context::Context;
use super::proof::give_up_on;
use super::refresh;
use super::state::UnitState;
use crate::gates::volumes::LeftInUse;
use crate::plan::scope::SurveyState;
use crate::storage::volume::Volume;
use crate::survey::Survey;
use crate::system_units::{is_essential, is_essential_workload};
use crate::world::state::World;

pub fn take_survey(mut survey: Survey, cx: &mut Context<'_>) {
    for stray in std::mem::take(&mut survey.strays) {
        cx.world.volumes.adopt(stray, &cx.world.settings.selection);
    }
    if cx.host().is_cluster() {
        take_containers_and_pins(&mut survey, cx);
    }
    for id in cx.world.volumes.ids(|it| cx.scope.role(it) == Role::Managed && !it.is_disks) {
        let mut holders = survey.holders.remove(&id).unwrap_or_default();
        cx.world.attribute(&mut holders);
        if !is_orchestrated(&id, cx.world) {
            if !cx.scope.is_surveyed() && is_needed_by_system(&id, &holders, cx.world) {
                cx.scope.resident.insert(id);
                continue;
            }
            let mut dependents = survey.dependents.remove(&id).unwrap_or_default();
            dependents.retain(|unit| !is_essential(unit));
            for unit in cx.world.settings.units.clone().unwrap_or(dependents) {
                cx.scope.users.entry(id.clone()).or_default().insert(unit);
            }
        }
        take_holders(&id, holders, cx);
    }
    cx.scope.survey = SurveyState::Done;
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
    let stoppable = holders.iter().filter(is_alive).filter(|it| it.evictable().is_some());
    let units = stoppable.filter_map(|it| cx.host().stoppable_unit(it.workload.as_ref()?).cloned());
    for unit in units.filter(|_| !is_orchestrated(id, cx.world)).collect::<Vec<Text>>() {
        if cx.states.unit(&unit) == UnitState::Stopped {
            cx.states.units.remove(&unit);
        }
        cx.scope.users.entry(id.clone()).or_default().insert(unit);
    }
    cx.scope.holders.insert(id.clone(), holders);
}

fn take_containers_and_pins(survey: &mut Survey, cx: &mut Context<'_>) {
    for name in cx.world.containers() {
        cx.scope.containers.entry(name.clone()).or_default();
    }
    let allocations = std::mem::take(&mut survey.containers);
    cx.scope.containers.extend(allocations.into_iter().map(|(name, id)| (name, Some(id))));
    if cx.scope.is_surveyed() {
        return;
    }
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

/// Whether the system itself lives on a volume that `volumes.include` does not name.
fn is_needed_by_system(id: &VolumeId, holders: &[Holder], world: &World) -> bool {
    let Some(volume) = world.volumes.get(id) else { return false };
    let is_essential = |holder: &Holder| match holder.how {
        HoldKind::Swap => true,
        // What was once a volume has become part of something else.
        HoldKind::StackedDevice => !volume.is_mounted(),
        HoldKind::RawDevice | HoldKind::Namespace | HoldKind::Fence => false,
        _ => volume.is_mounted() && holder.workload.as_ref().is_some_and(is_essential_workload),
    };
    !world.settings.selection.includes(&volume.storage, &volume.points)
        && holders.iter().filter(|it| !it.suspected).any(is_essential)
}
