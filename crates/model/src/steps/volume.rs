//! The step that frees a volume: wait for its users, unmount it, and prove it.

use std::time::Duration;

use facts::verdict::Verdict;
use facts::volume::{StorageKind, VolumeId};

use super::context::{Context, Waits};
use super::proof::{give_up_on, is_hopeless, not_due, prove, volume_gate};
use super::{copies, leftovers};
use crate::cluster::View;
use crate::gates::explain::ProcessName;
use crate::gates::status::GateStatus;
use crate::gates::volumes::{Backend, LeftInUse, VolumeReason};
use crate::provider::ProviderKind;
use crate::storage::unmount_order::UnmountOrder;
use crate::storage::volume::Volume;
use crate::task::{Key, Task};
use crate::world::state::World;

/// An unmount that takes longer than this is waiting for something.
const SLOW_UNMOUNT: Duration = Duration::from_secs(5);

/// `order` is None if the volume is not mounted.
pub fn run(
    id: &VolumeId,
    order: Option<&UnmountOrder>,
    waits: &Waits<'_>,
    cx: &mut Context<'_>,
) -> Option<GateStatus> {
    let volume = cx.world.volumes.get(id)?.clone();
    let reason = reason_to_wait(&volume, waits, cx).unwrap_or_else(|| free(&volume, order, cx));
    Some(volume_gate(&volume, reason))
}

pub fn is_done(id: &VolumeId, cx: &Context<'_>) -> bool {
    let is_proven =
        |it: &Volume| it.verdict.is_gone() && cx.is_current(it) && !cx.world.is_proving(id);
    cx.world.volumes.get(id).is_none_or(is_proven)
}

pub fn is_unmounted(id: &VolumeId, cx: &Context<'_>) -> bool {
    !cx.world.volumes.get(id).is_some_and(Volume::is_mounted)
        && !cx.world.tasks.is_running(&Key::Unmount(id.clone()))
}

pub fn is_settled(id: &VolumeId, cx: &Context<'_>) -> bool {
    let has_ended = |it: &Volume| it.verdict.is_gone() || is_hopeless(it, cx);
    cx.world.volumes.get(id).is_none_or(has_ended)
}

fn reason_to_wait(volume: &Volume, waits: &Waits<'_>, cx: &Context<'_>) -> Option<VolumeReason> {
    if waits.for_stage() {
        return Some(not_due(volume, cx));
    }
    if waits.any() {
        let users = waits.names(cx);
        return Some(if users.is_empty() {
            VolumeReason::AwaitsAgent
        } else {
            VolumeReason::AwaitsUsers(users)
        });
    }
    if !volume.orchestrated
        || !cx.host().is_cluster()
        || cx.scope.takeover.is_some()
        || cx.is_last_resort()
    {
        return None;
    }
    // An exclusive open could make the plugin's own work on the device fail.
    let is_in_use = |view: &View| view.attachments_of(&volume.claims).any(|it| it.in_use);
    // The proof of a staged volume waits for kubelet's file, which goes before kubelet's next report.
    let is_unstaging = volume.staging_metadata.is_some() && !volume.is_mounted();
    let is_plugins = cx.world.cluster.fresh().is_none_or(|view| is_in_use(view) && !is_unstaging)
        && !volume.verdict.is_gone();
    is_plugins.then(|| {
        if volume.is_mounted() {
            VolumeReason::AwaitsPluginUnmount
        } else {
            VolumeReason::AwaitsPlugin
        }
    })
}

fn free(volume: &Volume, order: Option<&UnmountOrder>, cx: &mut Context<'_>) -> VolumeReason {
    let (id, is_ours) = (&volume.storage.id, cx.host().daemon_unmounts(volume));
    if is_ours && cx.error(&Key::Unmount(id.clone())).is_some() {
        leftovers::signal_holders(volume, cx);
    }
    // It leaves the mount table long before a slow unmount has written everything back.
    if cx.world.tasks.is_running(&Key::Unmount(id.clone())) {
        return unmounting(volume, cx);
    }
    match order {
        None => prove_unmounted(volume, is_ours, cx),
        Some(order) if is_ours => unmount(volume, order, cx),
        Some(_) if volume.attachment_state.is_freed() => {
            VolumeReason::Leaked(volume.points.clone())
        }
        Some(_) => VolumeReason::AwaitsOrchestrator,
    }
}

fn prove_unmounted(volume: &Volume, is_ours: bool, cx: &mut Context<'_>) -> VolumeReason {
    // No later drain could prove it either. A server that still writes is found on what it writes to.
    if volume.storage.kind == StorageKind::Fuse
        && volume.storage.servers.is_empty()
        && !volume.orchestrated
        && volume.unmounted_at < cx.rules.schedule.started
        && is_hopeless(volume, cx)
    {
        return give_up_on(volume, LeftInUse::ServerUnknown, cx);
    }
    let copies = copies::remove(volume, cx);
    if matches!(volume.verdict, Verdict::Held { .. }) {
        leftovers::signal_holders(volume, cx);
    }
    // Until kubelet has deleted its files on the volume, the plugin may still be at work on it.
    let await_metadata = |awaits: bool, world: &mut World| {
        if let Some(volume) = world.volumes.get_mut(&volume.storage.id) {
            volume.awaits_csi_metadata = awaits;
        }
    };
    await_metadata(!is_ours && !volume.attachment_state.is_freed(), cx.world);
    let reason = prove(volume, cx);
    await_metadata(false, cx.world);
    copies.filter(|_| is_ours).unwrap_or(reason)
}

fn unmount(volume: &Volume, order: &UnmountOrder, cx: &mut Context<'_>) -> VolumeReason {
    let id = &volume.storage.id;
    if !order.staying.is_empty() {
        return VolumeReason::InnerStays(order.staying.clone());
    }
    if order.steps.is_empty() {
        return VolumeReason::AwaitsInner(order.inner.clone());
    }
    if cx.scope.is_surveyed()
        && !cx.scope.users.contains_key(id)
        && !cx.scope.holders.contains_key(id)
    {
        cx.scope.survey_again();
        cx.world.start(Task::Survey(cx.world.subjects()));
        return VolumeReason::MountedSinceSurvey;
    }
    // An agent mounts its own volumes again when it finds them gone.
    for step in order.steps.iter().filter(|_| !volume.orchestrated) {
        if !cx.undo.mounts.contains(step) {
            cx.undo.mounts.push(step.clone());
        }
    }
    for provider in cx.scope.providers.iter().filter(|it| it.serves == *id && !volume.orchestrated)
    {
        if !cx.undo.providers.contains(provider) {
            cx.undo.providers.push(provider.clone());
        }
        // It exits by itself, so a later inspection would find it inactive.
        if provider.kind == (ProviderKind::FuseServer { is_its_unit: true })
            && let Some(name) = &provider.unit
            && let Some(unit) = cx.scope.units.get(name)
        {
            cx.undo.take_unit(name.clone(), unit.clone());
        }
    }
    cx.states.unmounts.insert(id.clone(), cx.world.now);
    cx.world.start(Task::Unmount { volume: id.clone(), steps: order.steps.clone() });
    unmounting(volume, cx)
}

fn unmounting(volume: &Volume, cx: &mut Context<'_>) -> VolumeReason {
    let id = &volume.storage.id;
    if let Some(error) = cx.error(&Key::Unmount(id.clone())) {
        return VolumeReason::UnmountFails(
            error,
            cx.scope.holders.get(id).cloned().unwrap_or_default(),
        );
    }
    let since = *cx.states.unmounts.entry(id.clone()).or_insert(cx.world.now);
    match volume.path_lost.is_none() && cx.is_past(since + SLOW_UNMOUNT) {
        true => VolumeReason::UnmountSlow(backend(volume, cx.world)),
        false => VolumeReason::Unmounting,
    }
}

fn backend(volume: &Volume, world: &World) -> Backend {
    let servers =
        volume.storage.servers.iter().filter_map(|it| world.processes.get(it.process.pid));
    let servers: Vec<ProcessName> = servers.map(ProcessName::from).collect();
    if !servers.is_empty() {
        Backend::Fuse(servers)
    } else if !volume.storage.peers.is_empty() {
        Backend::Network(volume.storage.peers.clone())
    } else {
        Backend::Devices(Box::new(volume.report()))
    }
}
