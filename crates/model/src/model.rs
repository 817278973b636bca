//! The model itself: observations go in, and actions come out.

use std::time::Duration;

use facts::statement::Statement;

use crate::drain::state::Drain;

use crate::observation::Observation;
use crate::process::ProcessTree;
use crate::settings::{Mode, OrchestratorKind, Settings};
use crate::stored::v1::SavedState;
use crate::task::{Action, Key};
use crate::time::BootTime;
use crate::world::state::World;

/// systemd forces a shutdown after 30 minutes, and the other units need some of those.
pub const STOP_PHASE: Duration = Duration::from_secs(25 * 60);

pub struct Model {
    pub(crate) world: World,
    pub(crate) drain: Option<Drain>,
    pub(crate) volume_drains: Vec<Drain>,
    /// The operator's reason for disarming the hold in this boot.
    pub(crate) bypass: Option<String>,
    /// The stop unit will hold a shutdown that logind does not, or does no longer.
    pub(crate) has_stop_unit: bool,
    /// systemd is taking the machine down.
    pub(crate) has_shutdown_job: bool,
    /// What is stored may have changed since it was last handed out.
    is_unsaved: bool,
}

impl Model {
    pub fn new(settings: Settings, saved: SavedState, now: BootTime) -> Self {
        let (volumes, drain, volume_drains, cluster) = saved.load();
        let world = World::new(settings, volumes, cluster, now);
        Self {
            world,
            drain,
            volume_drains,
            bypass: None,
            has_stop_unit: false,
            has_shutdown_job: false,
            is_unsaved: true,
        }
    }

    /// None if nothing that is stored can have changed, as after most process events.
    pub fn state_if_changed(&mut self) -> Option<SavedState> {
        let World { volumes, cluster, .. } = &self.world;
        std::mem::take(&mut self.is_unsaved)
            .then(|| SavedState::new(volumes, self.drain.as_ref(), &self.volume_drains, cluster))
    }

    /// Process events are too many to be observations, so they are applied to the tree directly.
    pub fn processes_mut(&mut self) -> &mut ProcessTree {
        &mut self.world.processes
    }

    pub fn observe(&mut self, observation: Observation, now: BootTime) {
        self.begin_change(now);
        let world = &mut self.world;
        match observation {
            Observation::Mounts(table) => world.take_mounts(table),
            Observation::MountTableUnreadable => world.volumes.in_sync = false,
            Observation::SuperblocksWatched => world.volumes.watching = true,
            Observation::SuperblockEnded { filesystem, at } => {
                for id in world.volumes.superblock_ended(filesystem, at) {
                    world.tasks.clear(&Key::Prove(id));
                }
            }
            Observation::EventsLost => world.volumes.events_lost(),
            Observation::MountEvent { filesystem, lazy_unmount, mount_event } => {
                world.volumes.history.entry(filesystem).or_default().add(mount_event, lazy_unmount);
            }
            Observation::HoldersGone(id) => world.prove_without_delay(id),
            Observation::NetworkChanged => world.network_changed = true,
            Observation::DisksChanged => world.disks_changed = true,
            Observation::DeviceWritten(device) => world.device_written(&device),
            Observation::Cluster(event) => world.take_cluster_event(event),
            // Stopping a cluster's workloads behind its agent's back is no safe default.
            Observation::UnconfiguredAgent(runs) => {
                world.settings.mode = if runs { Mode::Observe } else { Mode::Enforce }
            }
            Observation::KubeletLock(has_lock) => {
                world.cluster.competing_drain =
                    has_lock && world.settings.orchestrator == OrchestratorKind::Kubernetes;
            }
            // A stop can take long, and its gate would go on showing why the last one failed.
            Observation::SystemdReached => world.abandon(|key| matches!(key, Key::Unit(_))),
            Observation::StopUnit(is_active) => self.has_stop_unit = is_active,
            Observation::ShutdownBegan { kind, held, limit } => {
                self.shutdown_began(kind, held.then_some(limit))
            }
            Observation::ShutdownJob(kind) => self.shutdown_job(kind),
            Observation::UserspaceStarted(at) => self.userspace_started(at),
            Observation::NoShutdown => self.no_shutdown(),
            Observation::Sleep(true) => {
                world.record(Statement::Suspended { volumes: world.in_use() })
            }
            Observation::Sleep(false) => world.record(Statement::Woke),
            Observation::Finished(ticket, result) => self.finished(ticket, result),
        }
    }

    /// What to do, given everything observed so far.
    pub fn actions(&mut self, now: BootTime) -> Vec<Action> {
        let world = &mut self.world;
        world.now = now;
        world.retire_disks_in_use();
        world.keep_reviewing();
        world.keep_facts_true();
        world.keep_informed();
        world.follow_attachments();
        if world.settings.mode == Mode::Enforce {
            let drain = self.drain.as_ref().filter(|it| it.is_draining());
            world.follow_terminations(|id| drain.map(|it| it.interest_in(id)).unwrap_or_default());
        }
        self.advance_volume_drains();
        let world = &mut self.world;
        if let Some(drain) = &mut self.drain {
            drain.advance(world);
        }
        if self.drain.is_some() || !self.volume_drains.is_empty() {
            // It may have asked for a fence to be dropped.
            world.keep_facts_true();
        }
        world.keep_reopening();
        if self.drain.is_none() {
            world.look_for_removed();
        }
        if let Some(drain) = self.drain.take_if(|drain| drain.is_undone(world)) {
            drain.report_undone(world);
            self.advance_volume_drains();
        }
        let world = &mut self.world;
        if world.settings.mode == Mode::Enforce {
            let drain = self.drain.as_ref();
            if !drain.is_some_and(Drain::is_draining) {
                world.lift_cordon_when_due(drain.is_some_and(Drain::is_in_force));
            }
            let withdrawn = drain.map(Drain::withdrawn).unwrap_or_default();
            world.keep_serving(&withdrawn, drain.is_some_and(Drain::keeps_node_out));
        }
        self.is_unsaved |= !world.actions.is_empty();
        std::mem::take(&mut world.actions)
    }

    /// When to ask for actions again if nothing is observed before.
    pub fn next_wake(&self) -> Option<BootTime> {
        let world = &self.world;
        let drain = self.drains().filter_map(|drain| drain.next_moment(world.now)).min();
        [
            world.tasks.next_retry(world.now),
            world.next_attachment_check(),
            world.next_review(),
            world.next_termination_timeout(),
            drain,
        ]
        .into_iter()
        .flatten()
        .min()
    }

    /// Every change from outside begins with this.
    pub(crate) fn begin_change(&mut self, now: BootTime) {
        (self.world.now, self.is_unsaved) = (now, true);
    }
}
