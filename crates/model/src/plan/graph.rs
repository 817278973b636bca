//! The planner's input, and the questions about it that both the planner and the steps ask.

use std::collections::BTreeMap;

use facts::drain::{DrainMode, ShutdownKind, Trigger};
use facts::text::Text;
use facts::volume::{Role, VolumeId};
use facts::workload::{Workload, WorkloadKind};

use super::rules::Rules;
use super::scope::Scope;
use crate::storage::stack::{Obstacle, Stack};
use crate::storage::volume::Volume;
use crate::survey::Unit;
use crate::system_units::is_essential_workload;
use crate::world::state::World;

#[derive(Clone, Copy)]
pub struct HostGraph<'a> {
    /// Mounts, volumes, stacks, processes, and the cluster's view.
    pub world: &'a World,
    pub rules: &'a Rules,
    pub scope: &'a Scope,
    /// The units that have been inspected, with their triggers and their order.
    pub units: &'a BTreeMap<Text, Unit>,
}

impl<'a> HostGraph<'a> {
    pub fn is_cluster(self) -> bool {
        self.world.settings.orchestrator.is_cluster()
    }

    pub fn daemon_acts(self) -> bool {
        self.rules.daemon_acts(&self.world.settings)
    }

    pub fn is_last_resort(self) -> bool {
        self.rules.is_last_resort(self.world.now)
    }

    /// The volumes that this drain has to free.
    pub fn volumes(self) -> impl Iterator<Item = &'a Volume> {
        self.scope.volumes(self.world)
    }

    /// Whether the cluster, and not systemd, is asked to stop a workload.
    pub fn is_clusters(self, workload: &Workload) -> bool {
        self.is_cluster() && self.scope.cluster_id_of(workload).is_some()
    }

    /// The unit that this drain would stop in order to end a workload.
    pub fn stoppable_unit(self, workload: &Workload) -> Option<&Text> {
        let unit = workload.unit.as_ref().filter(|_| !self.is_clusters(workload))?;
        let is_allowed = match &self.world.settings.units {
            Some(units) => units.contains(unit),
            // The session may be that of the operator who asked for the drain.
            None if workload.kind == WorkloadKind::Session => {
                self.rules.is_shutdown() || self.rules.drain_mode == Some(DrainMode::Terminating)
            }
            None => !is_essential_workload(workload),
        };
        is_allowed.then_some(unit)
    }

    /// Whether the daemon unmounts a volume itself. A cluster's volumes are its plugins' to unmount.
    pub fn daemon_unmounts(self, volume: &Volume) -> bool {
        if !volume.orchestrated {
            return self.daemon_acts();
        }
        self.scope.takeover.is_some()
            || self.is_last_resort()
            || self.rules.must_finish() && volume.attachment_state.is_freed()
    }

    /// Whether the mappings beneath a volume are closed once it is free.
    ///
    /// An orchestrator can put work back after a drain without telling us, and expects its devices
    /// as it left them. A shutdown in place asks for no detach. A soft-reboot keeps the kernel, and
    /// the next userspace expects to find the mappings open.
    pub fn closes_stack_of(self, volume: &Volume) -> bool {
        match self.rules.trigger {
            _ if self.rules.drain_mode == Some(DrainMode::Terminating) => true,
            Trigger::Shutdown(ShutdownKind::SoftReboot) => false,
            _ if self.rules.is_for_good() => true,
            Trigger::Command => self.daemon_acts() && !volume.orchestrated,
            Trigger::Shutdown(_) => false,
        }
    }

    /// What lies in the stack and is not this drain's to free.
    pub fn staying_in(self, stack: &Stack) -> Option<Obstacle> {
        self.world.obstacle_in(stack, |it| match self.scope.role(it) {
            Role::Managed => !self.closes_stack_of(it),
            Role::Resident | Role::Excluded => it.is_mounted(),
        })
    }

    /// The mappings of the stack that this drain may not close.
    pub fn staying_open(self, stack: &Stack) -> Option<Obstacle> {
        let perishable = stack.perishable().filter(|_| !self.rules.is_shutdown());
        let irreversible = stack.irreversible().filter(|_| !self.rules.is_for_good());
        stack.unclosable().or(perishable).or(irreversible)
    }

    /// The stack whose disks a volume stands for, or will once it is made, if that has been read.
    pub fn stack_on(self, disks: &VolumeId) -> Option<&'a Stack> {
        let volume = self.world.volumes.get(disks);
        self.world.stacks.iter().find(|stack| match volume {
            Some(volume) => stack.carries(&volume.storage),
            None => stack.volume_id().as_ref() == Some(disks),
        })
    }
}
