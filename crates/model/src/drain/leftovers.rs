//! Processes that still hold a volume when no workload is left to stop.

use facts::process::ProcessId;
use facts::verdict::{HoldKind, Holder};
use facts::volume::{StorageKind, VolumeId};

use super::{Drain, Progress};
use crate::settings::Leftovers;
use crate::storage::volume::Volume;
use crate::task::Task;
use crate::world::World;

impl Drain {
    /// Signals the volume's holders, but none whose unit or workload is still having its time to stop.
    pub(super) fn evict_holders(&mut self, id: &VolumeId, world: &mut World) {
        let stopping = |holder: &Holder| {
            let unit = holder.workload.as_ref().and_then(|it| it.unit.as_ref());
            let progress = unit.and_then(|unit| self.units.get(unit));
            let workload = holder.workload.as_ref().and_then(|it| self.migration.workload_of(it));
            self.acts(world) && progress.is_some_and(|progress| *progress != Progress::Stopped)
                || workload.is_some_and(|id| self.migration.is_leaving(id))
        };
        let holders = self.holders.get(id).into_iter().flatten().filter(|it| !stopping(it));
        for process in holders.filter_map(Holder::evictable).collect::<Vec<ProcessId>>() {
            self.evict(process, world);
        }
        let is_ours_to_free = |it: &&Volume| {
            it.orchestrated
                && it.storage.kind == StorageKind::Raw
                && self.unmounts_for_plugin(it, world)
        };
        let Some(on) = world.volumes.get(id).filter(is_ours_to_free).map(|it| it.storage.clone())
        else {
            return;
        };
        for holder in
            self.holders.get(id).into_iter().flatten().filter(|it| it.how == HoldKind::LoopDevice)
        {
            world.start(Task::DetachLoop { device: holder.what.clone(), on: on.clone() });
        }
    }

    /// SIGTERM once, and SIGKILL when the grace is over.
    pub(super) fn evict(&mut self, id: ProcessId, world: &mut World) {
        let policy = match world.settings.leftovers {
            _ if self.kill_holders => Leftovers::Kill,
            policy if self.goes_on() => policy,
            _ => return,
        };
        let Some(process) = world.processes.get(id.pid).filter(|_| world.processes.has(id)) else {
            return;
        };
        let serves =
            world.volumes.iter().any(|it| it.storage.servers.iter().any(|it| it.process == id));
        if policy == Leftovers::Wait
            || serves
            || world.settings.protects(id.pid, &process.name, process.workload.as_deref())
        {
            return;
        }
        let name = process.name.clone();
        let warned =
            self.warned.iter().find(|(warned, _)| *warned == id).map(|(_, kill_at)| *kill_at);
        let kill_at = warned.map(|at| self.budget.kill.map_or(at, |hurried| hurried.min(at)));
        match kill_at {
            None => {
                self.warned.push((id, world.now + world.settings.leftover_grace));
                world.start(Task::SignalProcess { process: id, name, kill: false });
            }
            Some(at) if at <= world.now && policy == Leftovers::Kill => {
                world.start(Task::SignalProcess { process: id, name, kill: true });
            }
            Some(_) => {}
        }
    }
}
