//! Processes that still hold a volume when no workload is left to stop.

use facts::forced::How;
use facts::process::ProcessId;
use facts::text::Text;
use facts::verdict::HoldKind;
use facts::volume::StorageKind;
use facts::workload::Workload;

use super::context::Context;
use super::state::UnitState;
use crate::cluster::Life;
use crate::plan::scope::SurveyState;
use crate::settings::Leftovers;
use crate::storage::volume::Volume;
use crate::task::{Key, Task};
use crate::time::BootTime;

/// Signals a volume's holders, except those whose unit or workload still has time to stop.
pub fn signal_holders(volume: &Volume, cx: &mut Context<'_>) {
    let holders = cx.scope.holders.get(&volume.storage.id).cloned().unwrap_or_default();
    for holder in &holders {
        let is_stopping = holder.workload.as_ref().is_some_and(|it| is_stopping(it, cx));
        if let Some(process) =
            holder.evictable().filter(|_| !is_stopping && !cx.host().is_passing_copy(holder))
        {
            signal(process, cx);
        }
    }
    // kubelet keeps a loop device on each raw volume.
    if volume.orchestrated
        && volume.storage.kind == StorageKind::Raw
        && cx.host().daemon_unmounts(volume)
    {
        for holder in holders.into_iter().filter(|it| it.how == HoldKind::LoopDevice) {
            cx.world.start(Task::DetachLoop { device: holder.what, on: volume.storage.clone() });
        }
    }
}

/// Sends SIGTERM once, and SIGKILL when the grace period is over, if the settings allow that.
pub fn signal(id: ProcessId, cx: &mut Context<'_>) {
    let Context { world, rules, states, .. } = cx;
    let policy = match world.settings.leftovers {
        _ if rules.kill_holders => Leftovers::Kill,
        policy if rules.must_finish() => policy,
        _ => return,
    };
    let Some(process) = world.processes.get(id.pid).filter(|it| it.id() == id) else { return };
    let serves = world.volumes.iter().flat_map(|it| &it.storage.servers).any(|it| it.process == id);
    let is_protected = world.settings.protects(id.pid, &process.name, process.workload.as_deref());
    if policy == Leftovers::Wait || serves || is_protected {
        return;
    }
    let name = process.name.clone();
    let Some((_, grace_end)) = states.terminated.iter().find(|(process, _)| *process == id) else {
        states.terminated.push((id, world.now + world.settings.leftover_grace));
        return world.start(Task::SignalProcess { process: id, name, kill: false });
    };
    let kill_at = rules.schedule.kill.into_iter().fold(*grace_end, BootTime::min);
    if kill_at <= world.now && policy == Leftovers::Kill {
        let subject = Text::new([name.as_bytes(), format!("[{}]", id.pid).as_bytes()].concat());
        world.start(Task::SignalProcess { process: id, name, kill: true });
        cx.force(&subject, How::Killed);
    }
}

fn is_stopping(workload: &Workload, cx: &Context<'_>) -> bool {
    let is_unit_stopping = |unit: &Text| {
        let is_planned = cx.states.units.contains_key(unit)
            || cx.scope.users.values().any(|it| it.contains(unit));
        cx.host().daemon_acts() && is_planned && cx.states.unit(unit) != UnitState::Stopped
    };
    let listed = cx.scope.cluster_id_of(workload).and_then(|id| cx.scope.workloads.get(id));
    let is_being_surveyed = cx.scope.survey == SurveyState::Stale
        && cx.error(&Key::Survey).is_none()
        && cx.host().is_unsurveyed_container(workload);
    is_being_surveyed
        || workload.unit.iter().chain(&workload.stop_name()).any(is_unit_stopping)
        || listed.is_some_and(|it| it.life != Life::Ended)
}
