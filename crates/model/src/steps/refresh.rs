//! Brings the planner's input up to date at the start of a pass, or for a dry run.

use std::collections::BTreeSet;

use facts::text::Text;
use facts::verdict::{Holder, Verdict};
use facts::volume::{Role, VolumeId};

use super::context::Context;
use super::cordon::{self, Readiness};
use super::process_index::ProcessIndex;
use super::state::EvictState;
use super::{claim, disks};
use crate::cluster::{ClusterWorkload, Data, Life, Replacement, StopStage};
use crate::plan::scope::{Scope, SurveyState};
use crate::provider::Provider;
use crate::storage::volume::Volume;
use crate::world::state::World;

pub fn refresh(cx: &mut Context<'_>) -> Readiness {
    find_volumes(cx);
    let readiness = cordon::assess(cx);
    if cx.host().is_cluster() && readiness.may_stop_workloads && !cx.states.is_aborted {
        list_workloads(cx);
        claim::list(cx);
    }
    readiness
}

/// The same, as if the node had been cordoned.
pub fn refresh_for_dry_run(cx: &mut Context<'_>) {
    find_volumes(cx);
    if cx.host().is_cluster() {
        list_workloads(cx);
        claim::list(cx);
    }
}

fn find_volumes(cx: &mut Context<'_>) {
    disks::adopt(cx);
    if !cx.host().is_cluster() {
        return;
    }
    spare_volumes(cx);
    cx.scope.resident.retain(|id| cx.world.volumes.get(id).is_none_or(|it| !it.orchestrated));
    if cx.world.containers().any(|it| !cx.scope.containers.contains_key(it)) {
        cx.scope.survey_again();
    }
    cx.processes = ProcessIndex::new(cx.scope, cx.world);
}

/// A workload that stays keeps its volumes. A commanded drain also spares the machine's own: the
/// cluster's tools can put work back at any time, and it would find the directory bare.
pub fn spare_volumes(cx: &mut Context<'_>) {
    let (world, scope) = (&*cx.world, &*cx.scope);
    let is_machines_own = |volume: &Volume| {
        matches!(volume.verdict, Verdict::Mounted | Verdict::Held { .. })
            && volume.role == Role::Managed
            && !volume.orchestrated
            && !volume.is_disks
            && !world.settings.selection.includes(&volume.storage, &volume.points)
    };
    let stays = |id: &Text| world.cluster.view.keeps(id);
    let is_used_by_one_that_stays = |volume: &Volume| {
        let holders = scope.holders.get(&volume.storage.id).into_iter().flatten();
        let mut users = holders.filter_map(|it| Some(&it.workload.as_ref()?.name));
        volume.workloads.iter().any(stays) || !volume.orchestrated && users.any(stays)
    };
    let is_spared = |it: &&Volume| {
        it.is_mounted() && scope.takeover.is_none() && is_used_by_one_that_stays(it)
            || is_machines_own(it) && cx.rules.spares_host_volumes()
    };
    let spared: BTreeSet<VolumeId> = world.volumes.ids(is_spared).into_iter().collect();
    // The users of a volume that is no longer spared have yet to be found.
    let is_mounted = |id: &VolumeId| world.volumes.get(id).is_some_and(Volume::is_mounted);
    if scope.spared.difference(&spared).any(is_mounted) {
        cx.scope.survey = SurveyState::Pending;
    }
    cx.scope.spared = spared;
}

/// Takes the workloads to stop from the orchestrator's view and from the process tree.
fn list_workloads(cx: &mut Context<'_>) {
    let Context { world, scope, states, processes, .. } = cx;
    let is_taken_over = scope.takeover.is_some();
    if world.cluster.fresh().is_none() && !is_taken_over {
        return;
    }
    let is_complete = world.cluster.fresh().is_some_and(|view| view.incomplete_list.is_none());
    let (view, had_listed) = (&world.cluster.view, std::mem::replace(&mut scope.has_listed, true));
    for workload @ ClusterWorkload { id, .. } in &view.workloads {
        // Evicting one that has come in spite of the cordon would only bring the next.
        let has_returned = workload.returns && had_listed && !scope.workloads.contains_key(id);
        // One that stays may be what carries the final fact, so it is stopped only for a volume.
        if (workload.stays || has_returned) && !(is_taken_over && uses_a_volume(id, scope, world)) {
            if !matches!(states.eviction(id), EvictState::Signalled { .. }) {
                scope.workloads.remove(id);
                states.evictions.remove(id);
                states.replacements.remove(id);
            }
            continue;
        }
        let is_moving = workload.data.is_under_way()
            || matches!(workload.replacement, Replacement::Starting(_) | Replacement::Failing(_));
        if workload.life != Life::Ended
            || is_moving
            || processes.has(id)
            || scope.workloads.contains_key(id)
        {
            let stage = if is_storage_engine(id, scope, world) {
                StopStage::Plugin
            } else {
                workload.stage
            };
            scope.workloads.insert(id.clone(), ClusterWorkload { stage, ..workload.clone() });
        }
    }
    let is_listed = |id: &Text| view.workloads.iter().any(|it| it.id == *id);
    for workload in scope.workloads.values_mut().filter(|it| is_complete && !is_listed(&it.id)) {
        workload.life = Life::Ended;
        if workload.data.is_under_way() {
            workload.data = Data::Lost("the orchestrator has forgotten it".to_owned());
        }
        if !matches!(workload.replacement, Replacement::Healthy(_)) {
            workload.replacement = Replacement::None;
        }
    }
    // What runs here and is not listed is an orphan, unless the list is not to be trusted.
    let is_orphan =
        |id: &Text| (is_complete || is_taken_over) && !is_listed(id) && !is_static_pod(id);
    for (id, processes) in processes.iter().filter(|(id, _)| is_orphan(id)) {
        let is_plugin = processes.iter().any(|it| it.name.as_str().contains("csi"));
        scope.workloads.entry(id.clone()).or_insert_with(|| ClusterWorkload {
            id: id.clone(),
            name: id.clone(),
            stage: if is_plugin { StopStage::Plugin } else { StopStage::Move },
            life: if is_complete { Life::Ended } else { Life::Running },
            grace: world.settings.leftover_grace,
            ..ClusterWorkload::default()
        });
    }
}

/// Whether it serves one of the cluster's volumes to other workloads.
fn is_storage_engine(id: &Text, scope: &Scope, world: &World) -> bool {
    let is_its =
        |it: &&Provider| it.workload.as_ref().and_then(|own| scope.cluster_id_of(own)) == Some(id);
    let mut served =
        scope.providers.iter().filter(is_its).filter_map(|it| world.volumes.get(&it.serves));
    served.any(|it| it.orchestrated && !it.workloads.contains(id))
}

fn uses_a_volume(id: &Text, scope: &Scope, world: &World) -> bool {
    let is_its = |holder: &Holder| holder.workload.as_ref().is_some_and(|it| it.name == *id);
    world.volumes.iter().filter(|it| it.role == Role::Managed).any(|volume| {
        volume.workloads.contains(id)
            || scope.holders.get(&volume.storage.id).is_some_and(|it| it.iter().any(is_its))
    })
}

/// Its uid is a bare hash, and the API lists it only if its mirror pod was admitted.
fn is_static_pod(id: &Text) -> bool {
    id.as_bytes().len() == 32
}
