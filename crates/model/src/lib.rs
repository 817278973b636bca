//! The daemon's reasoning: (state, observation, now) -> actions. It does no I/O and reads no clock.

mod closing;
pub mod cluster;
mod command;
pub mod drain;
pub mod event;
pub mod membership;
pub mod process;
mod proving;
mod results;
mod review;
pub mod roll;
pub mod settings;
pub mod storage;
pub mod system_units;
pub mod task;
#[cfg(test)]
mod tests;
pub mod time;
pub mod traffic;
pub mod world;

use std::collections::BTreeSet;
use std::time::Duration;

use facts::device::{BlockDevice, DeviceNumber};
use facts::drain::{DrainMode, Outcome, ShutdownKind, Trigger};
use facts::statement::Statement;
use facts::text::Text;
use facts::volume::VolumeId;
use serde::{Deserialize, Serialize};

use cluster::{ClusterEvent, NodeConditions, WatchScope};
use drain::{Drain, Plan, Schedule};
use event::{Event, EventKind};
use membership::Membership;
use settings::{Mode, Settings};
use storage::history::MountEvent;
use storage::inventory::Volumes;
use storage::mounts::MountTable;
use task::{Done, Key, Survey, Task, Ticket};
use time::{BootTime, spoken};
use world::World;

pub use command::{Command, Request};

/// systemd forces a shutdown after 30 minutes, and the other units need some of those.
pub const STOP_PHASE: Duration = Duration::from_secs(25 * 60);

#[derive(Debug)]
pub enum Observation {
    Mounts(MountTable),
    SuperblockEnded {
        filesystem: DeviceNumber,
        at: BootTime,
    },
    MountEvent {
        filesystem: DeviceNumber,
        lazy_unmount: bool,
        mount_event: MountEvent,
    },
    /// The processes that were found to hold a volume have all exited.
    HoldersGone(VolumeId),
    NetworkChanged,
    /// A block device has been added or changed.
    DisksChanged,
    /// Someone has written to a fenced device, or has had it open for writing.
    DeviceWritten(BlockDevice),
    Cluster(ClusterEvent),
    /// logind is waiting for the delay locks, for `limit` at most. `held` says if ours is one.
    ShutdownBegan {
        kind: ShutdownKind,
        held: bool,
        limit: Duration,
    },
    /// systemd has queued the job that takes the machine down.
    ShutdownJob(ShutdownKind),
    /// Neither logind nor systemd has a shutdown under way.
    NoShutdown,
    /// The machine is about to sleep, or with false, has woken.
    Sleep(bool),
    Finished(Ticket, Result<Done, String>),
}

#[derive(Debug)]
pub enum Action {
    Start(Ticket, Box<Task>),
    /// Its result is no longer wanted.
    Cancel(Ticket),
    Report(Event),
    /// Survey the volumes, and report the [`Plan`] that comes of it.
    DryRun(Trigger),
}

/// What a daemon hands on to the next one in the same boot.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct SavedState {
    volumes: Volumes,
    drain: Option<Drain>,
    #[serde(default)]
    cluster: Membership,
}

pub struct Model {
    pub world: World,
    pub drain: Option<Drain>,
    /// The operator's reason for disarming the hold in this boot.
    pub bypass: Option<String>,
    touched: bool,
    /// The stop unit will hold a shutdown that logind does not, or does no longer.
    pub has_stop_unit: bool,
    /// systemd is taking the machine down.
    pub job_seen: bool,
}

impl Model {
    pub fn new(mut settings: Settings, memory: SavedState, now: BootTime) -> Self {
        let SavedState { mut volumes, drain, mut cluster } = memory;
        if !settings.orchestrator.is_cluster() {
            cluster = Membership::default();
        }
        settings.selection.root.clone_from(&cluster.root);
        volumes.take_over(now);
        let (processes, tasks, actions) = Default::default();
        let world = World {
            settings,
            volumes,
            processes,
            cluster,
            tasks,
            now,
            network_changed: true,
            disks_changed: true,
            stacks: Vec::new(),
            actions,
        };
        Self { world, drain, bypass: None, touched: true, has_stop_unit: false, job_seen: false }
    }

    /// None if nothing that is remembered can have changed, as after most process events.
    pub fn state_if_changed(&mut self) -> Option<SavedState> {
        std::mem::take(&mut self.touched).then(|| SavedState {
            volumes: self.world.volumes.remembrance(),
            drain: self.drain.clone(),
            cluster: self.world.cluster.clone(),
        })
    }

    pub fn observe(&mut self, observation: Observation, now: BootTime) {
        self.world.now = now;
        self.touched = true;
        match observation {
            Observation::Mounts(table) => self.world.take_mounts(table),
            Observation::SuperblockEnded { filesystem, at } => {
                for id in self.world.volumes.superblock_ended(filesystem, at) {
                    self.world.tasks.clear(&Key::Prove(id));
                }
            }
            Observation::MountEvent { filesystem, lazy_unmount, mount_event } => {
                self.world
                    .volumes
                    .history
                    .entry(filesystem)
                    .or_default()
                    .add(mount_event, lazy_unmount);
            }
            Observation::HoldersGone(id) => self.world.prove_without_delay(id),
            Observation::NetworkChanged => self.world.network_changed = true,
            Observation::DisksChanged => self.world.disks_changed = true,
            Observation::DeviceWritten(device) => self.world.device_written(&device),
            Observation::Cluster(cluster_event) => self.world.take_cluster_event(cluster_event),
            Observation::ShutdownBegan { kind, held, limit } => {
                self.shutdown_began(kind, held.then_some(limit));
            }
            Observation::ShutdownJob(kind) => self.shutdown_job(kind),
            Observation::NoShutdown => {
                self.job_seen = false;
                if let Some(drain) = self.drain.take_if(|drain| drain.is_shutdown()) {
                    let message = format!("The {} was cancelled", drain.trigger);
                    self.world.report(Event::new(EventKind::ShutdownCancelled, message));
                    self.drain = Some(drain.cancel(&mut self.world));
                }
            }
            Observation::Sleep(true) => {
                self.world.record(Statement::Suspended { volumes: self.world.in_use() })
            }
            Observation::Sleep(false) => self.world.record(Statement::Woke),
            Observation::Finished(ticket, result) => self.finished(ticket, result),
        }
    }

    /// What to do, given everything observed so far.
    pub fn actions(&mut self, now: BootTime) -> Vec<Action> {
        self.world.now = now;
        self.world.retire_disks_in_use();
        self.world.keep_reviewing();
        self.world.keep_facts_true();
        self.world.keep_informed();
        self.world.follow_attachments();
        if let Some(drain) = &mut self.drain {
            drain.advance(&mut self.world);
            // It may have asked for a fence to be dropped.
            self.world.keep_facts_true();
        }
        self.world.keep_reopening();
        if self.drain.take_if(|drain| drain.is_undone(&self.world)).is_some() {
            let message = "The drain is undone: this node is back in service";
            self.world.report(Event::new(EventKind::Resumed, message));
        }
        if self.world.settings.mode == Mode::Enforce
            && !self.drain.as_ref().is_some_and(Drain::is_draining)
        {
            self.world.lift_cordon_when_due(self.drain.as_ref().is_some_and(Drain::is_in_force));
        }
        if self.world.settings.mode == Mode::Enforce {
            let drained = self.drain.as_ref().is_some_and(Drain::keeps_node_out);
            self.world.keep_serving(&self.withdrawn(), drained);
        }
        self.touched |= !self.world.actions.is_empty();
        std::mem::take(&mut self.world.actions)
    }

    /// When to ask for actions again if nothing is observed before.
    pub fn next_wake(&self) -> Option<BootTime> {
        let now = self.world.now;
        let budget = self.drain.as_ref().and_then(|drain| drain.next_moment(now));
        let others = [
            self.world.tasks.next_retry(now),
            self.world.next_attachment_check(),
            self.world.next_review(),
        ];
        others.into_iter().flatten().chain(budget).min()
    }

    pub fn watch_scope(&self) -> WatchScope {
        let drain = self.drain.as_ref().filter(|drain| drain.is_draining());
        WatchScope {
            round: self.world.cluster.round,
            ..drain.map(Drain::watch_scope).unwrap_or_default()
        }
    }

    /// The workloads that are to get no traffic. Any other gets back what was taken from it.
    pub fn withdrawn(&self) -> BTreeSet<Text> {
        self.drain.as_ref().map(Drain::withdrawn).unwrap_or_default()
    }

    pub fn node_conditions(&self) -> NodeConditions {
        match self.drain.as_ref().filter(|drain| drain.is_in_force()) {
            Some(drain) => drain.node_conditions(&self.world),
            None => NodeConditions {
                mounts: "The node is in service".to_owned(),
                ..NodeConditions::default()
            },
        }
    }

    /// Whether the inhibitor lock should be held.
    pub fn wants_lock(&self) -> bool {
        let over = |drain: &Drain| drain.has_released();
        // A shutdown that is being held is let go only once its final fact has had its chance.
        let holding = self.drain.as_ref().is_some_and(|drain| drain.is_shutdown() && !over(drain));
        let armed = self.world.settings.mode == Mode::Enforce && self.bypass.is_none();
        !self.drain.as_ref().is_some_and(over) && (armed || holding)
    }

    pub fn plan(
        &mut self,
        trigger: Trigger,
        drain_mode: Option<DrainMode>,
        survey: Survey,
    ) -> Plan {
        Plan::new(trigger, drain_mode, survey, &mut self.world)
    }

    /// How long both layers together can hold a shutdown, given how long logind will.
    pub fn limit(&self, loginds: Option<Duration>) -> Option<Duration> {
        match self.has_stop_unit {
            true => Some(loginds.unwrap_or_default().saturating_add(STOP_PHASE)),
            false => loginds,
        }
    }

    /// `limit` is None if logind will not wait for us.
    fn shutdown_began(&mut self, kind: ShutdownKind, limit: Option<Duration>) {
        if self.drain.as_ref().is_some_and(Drain::is_shutdown) {
            return;
        }
        let trigger = Trigger::Shutdown(kind);
        let limit = self.limit(limit);
        let budget = Schedule::new(self.world.now, self.world.settings.deadline, limit);
        let mut drain = Drain::begin(trigger, budget, self.drain.take(), &mut self.world);
        if self.world.settings.mode == Mode::Observe {
            self.world.actions.push(Action::DryRun(trigger));
            drain.conclude(Outcome::Observed, &mut self.world);
        } else if self.bypass.is_some() {
            drain.conclude(Outcome::Bypassed, &mut self.world);
        } else if limit.is_none() {
            drain.conclude(Outcome::Unheld, &mut self.world);
        } else {
            let left = spoken(drain.budget.deadline.since(budget.started));
            let message = format!("Holding the {trigger} for up to {left} to drain this node");
            self.world.report(Event::new(EventKind::DrainStarted, message));
        }
        self.drain = Some(drain);
    }

    fn shutdown_job(&mut self, kind: ShutdownKind) {
        if !std::mem::replace(&mut self.job_seen, true) {
            let message = format!("systemd has begun the {kind}");
            self.world.report(Event::new(EventKind::ShutdownJob, message));
            // Their jobs may now be queued behind the stop unit's.
            self.world.abandon(|key| matches!(key, Key::Unit(_) | Key::Agent));
        }
        self.shutdown_began(kind, None);
        if let Some(drain) = &mut self.drain {
            drain.trigger = Trigger::Shutdown(kind);
            if drain.is_draining() && !self.has_stop_unit {
                drain.conclude(Outcome::Unheld, &mut self.world);
            }
        }
    }
}
