//! The planner's input, and the questions about it that both the planner and the steps ask.

use facts::drain::{DrainMode, ShutdownKind, Trigger};
use facts::text::Text;
use facts::verdict::{HoldKind, Holder};
use facts::volume::{Role, VolumeId};
use facts::workload::Workload;

use super::rules::Rules;
use super::scope::Scope;
use crate::storage::stack::{Obstacle, Stack};
use crate::storage::volume::Volume;

use crate::settings::OrchestratorKind;
use crate::system_units::is_essential_workload;
use crate::task::Key;
use crate::world::state::World;

/// How often a unit's owner may fail to inspect or stop it before other steps go on without it.
const ATTEMPTS: u32 = 3;

#[derive(Clone, Copy)]
pub struct HostGraph<'a> {
    /// Mounts, volumes, stacks, processes, and the cluster's view.
    pub world: &'a World,
    pub rules: &'a Rules,
    pub scope: &'a Scope,
}

impl<'a> HostGraph<'a> {
    /// Whether this drain involves a cluster. One of single volumes never does.
    pub fn is_cluster(self) -> bool {
        self.world.settings.orchestrator.is_cluster() && self.scope.only.is_none()
    }

    /// Whether an outside orchestrator has to be told of this drain, and to confirm it.
    pub fn is_external(self) -> bool {
        self.world.settings.orchestrator == OrchestratorKind::External
            && !self.rules.is_in_place()
            && self.scope.only.is_none()
    }

    /// Whether steps may still wait for what is only likely to matter.
    pub fn has_time_to_spare(self) -> bool {
        let is_late = self.rules.schedule.force_at.is_some_and(|at| at <= self.world.now);
        !(self.rules.is_hurried() || self.rules.must_finish() && is_late)
    }

    /// What operators call a volume.
    pub fn name_of(self, id: &VolumeId) -> Text {
        self.world.volumes.get(id).map_or(&id.0, Volume::name).clone()
    }

    pub fn daemon_acts(self) -> bool {
        self.rules.daemon_acts(&self.world.settings) || self.scope.only.is_some()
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
        self.world.settings.orchestrator.is_cluster()
            && self.scope.cluster_id_of(workload).is_some()
    }

    /// The unit that this drain would stop in order to end a workload.
    pub fn stoppable_unit(self, workload: &Workload) -> Option<Text> {
        if self.is_clusters(workload) {
            return None;
        }
        if let Some(units) = &self.world.settings.units {
            return workload.unit.clone().filter(|unit| units.contains(unit));
        }
        let name = workload.stop_name()?;
        let is_allowed = match workload {
            // The session may be that of the operator who asked for the drain.
            _ if workload.is_login() => {
                self.rules.is_shutdown() || self.rules.drain_mode == Some(DrainMode::Terminating)
            }
            // Only its runtime can stop it.
            Workload { unit: None, .. } => self.scope.units.contains_key(&name),
            _ => !is_essential_workload(workload),
        };
        is_allowed.then_some(name)
    }

    /// Whether stopping a unit would cut off a volume that stays in use.
    pub fn serves_what_stays(self, unit: &Text) -> bool {
        let stays = |it: &Volume| it.is_mounted() && self.scope.role(it) != Role::Managed;
        let own = self.scope.providers.iter().filter(|it| it.unit.as_ref() == Some(unit));
        let mut served = own
            .filter(|it| !it.is_automounter())
            .filter_map(|it| self.world.volumes.get(&it.serves));
        !self.rules.is_shutdown() && served.any(stays)
    }

    /// Whether a wait for a unit that is only a precaution should be given up.
    pub fn keeps_failing(self, unit: &Text) -> bool {
        self.world.tasks.failures(&Key::Unit(unit.clone())) >= ATTEMPTS
    }

    /// Whether it is a container of which no survey has yet said who stops it.
    pub fn is_unsurveyed_container(self, workload: &Workload) -> bool {
        workload.is_container()
            && !self.is_clusters(workload)
            && workload.stop_name().is_some_and(|it| !self.scope.units.contains_key(&it))
    }

    /// Whether a hold is only a copy of the mount table, which may pass or can be unmounted.
    pub fn is_passing_copy(self, holder: &Holder) -> bool {
        holder.how == HoldKind::Namespace
            && holder.namespace.is_some_and(|it| !self.scope.lasting_namespaces.contains(&it))
            && !self.rules.is_hurried()
            && !self.is_last_resort()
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
        // A disk is taken out in order to be detached, which takes all its mappings.
        let must_close = self.rules.is_for_good() || self.scope.only.is_some();
        let irreversible = stack.irreversible().filter(|_| !must_close);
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
