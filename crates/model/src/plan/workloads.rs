//! The steps for a cluster's allocations or pods: ordinary ones, then system jobs, then plugins.

use std::collections::BTreeSet;

use facts::claim::Claim;
use facts::text::Text;
use facts::verdict::Verdict;

use super::graph::HostGraph;
use super::step::{Dependency, Plan, Stage, StepId};
use crate::cluster::{ClusterWorkload, Life, StopStage};
use crate::storage::volume::Volume;

pub fn plan(host: HostGraph<'_>, plan: &mut Plan) {
    if !host.is_cluster() {
        return;
    }
    let pinning = pinning_workloads(host);
    for stage in [Stage::Ordinary, Stage::System, Stage::Plugins] {
        let mut workloads: Vec<&ClusterWorkload> =
            host.scope.workloads.values().filter(|it| stage_of(it) == stage).collect();
        // Before the evictions, so that a handover that aborts the drain has nothing more stopped.
        for workload in &workloads {
            plan.add(StepId::HandOver(workload.id.clone()), stage, []);
        }
        match stage {
            Stage::Ordinary if excludes_node(host) => plan.add(StepId::ExcludeNode, stage, []),
            Stage::System if host.rules.must_finish() => withdraw_what_stays(host, plan),
            _ => {}
        }
        workloads.sort_by_key(|it| &it.name);
        for workload in workloads {
            let after = before_eviction(host, &workload.id, stage, pinning.contains(&workload.id));
            plan.add(StepId::Evict(workload.id.clone()), stage, after);
        }
    }
}

fn stage_of(workload: &ClusterWorkload) -> Stage {
    match workload.stage {
        StopStage::Move | StopStage::Finish => Stage::Ordinary,
        StopStage::System => Stage::System,
        StopStage::Plugin => Stage::Plugins,
    }
}

fn excludes_node(host: HostGraph<'_>) -> bool {
    host.world.settings.traffic.excludes_node && host.scope.takeover.is_none()
}

/// A workload that pins a volume does not wait for earlier stages, which are waiting for it.
fn before_eviction(
    host: HostGraph<'_>,
    id: &Text,
    stage: Stage,
    pins_a_volume: bool,
) -> Vec<Dependency> {
    let has_time = !host.is_last_resort();
    let earlier = |stage: Stage| (has_time && !pins_a_volume).then_some(Dependency::Stage(stage));
    match stage {
        Stage::Plugins => {
            let theirs = host.volumes().filter(|it| it.orchestrated && !goes_later(host, it, id));
            let unmounted = theirs.map(|it| Dependency::Unmounted(it.storage.id.clone()));
            let is_later = |claim: &Claim| {
                host.volumes()
                    .any(|it| goes_later(host, it, id) && it.claims.iter().any(|own| own.is(claim)))
            };
            let claims =
                host.scope.claims.iter().filter(|(claim, _)| {
                    has_time && !host.scope.stops_in_place() && !is_later(claim)
                });
            let released =
                claims.map(|(claim, _)| Dependency::Step(StepId::AwaitClaim(claim.clone())));
            unmounted.chain(released).chain(earlier(Stage::System)).collect()
        }
        Stage::System => Vec::from_iter(earlier(Stage::Ordinary)),
        _ if has_time && excludes_node(host) => vec![Dependency::Step(StepId::ExcludeNode)],
        _ => Vec::new(),
    }
}

/// Whether a plugin or a storage engine stops without waiting for a volume. It would wait for ever
/// for its own, and two that each have one would wait for each other's.
fn goes_later(host: HostGraph<'_>, volume: &Volume, plugin: &Text) -> bool {
    let is_plugin =
        |id: &Text| host.scope.workloads.get(id).is_some_and(|it| it.stage == StopStage::Plugin);
    let providers = host.scope.providers.iter().filter(|it| it.serves == volume.storage.id);
    let mut servers = providers.filter_map(|it| host.scope.cluster_id_of(it.workload.as_ref()?));
    volume.workloads.contains(plugin)
        || volume.workloads.iter().any(is_plugin)
            && host.volumes().any(|it| it.workloads.contains(plugin))
            && !servers.any(|it| it == plugin)
}

/// The machine's own units, and the workloads that no drain moves, end with the machine.
fn withdraw_what_stays(host: HostGraph<'_>, plan: &mut Plan) {
    let after = (!host.is_last_resort()).then_some(Dependency::Stage(Stage::Ordinary));
    plan.add(StepId::WithdrawUnits, Stage::System, after.clone());
    for workload in &host.world.cluster.view.workloads {
        if workload.stays
            && workload.life == Life::Running
            && !host.scope.workloads.contains_key(&workload.id)
        {
            plan.add(StepId::WithdrawStaying(workload.id.clone()), Stage::System, after.clone());
        }
    }
}

/// Those that hold a volume which is no longer mounted.
fn pinning_workloads<'a>(host: HostGraph<'a>) -> BTreeSet<&'a Text> {
    let holders = host.volumes().flat_map(|volume| match &volume.verdict {
        Verdict::Held { holders } => holders.as_slice(),
        _ => &[],
    });
    holders.filter_map(|holder| host.scope.cluster_id_of(holder.workload.as_ref()?)).collect()
}
