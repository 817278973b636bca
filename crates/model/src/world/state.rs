//! What the model knows about the machine, and its means of asking for work.

use std::collections::BTreeMap;
use std::net::IpAddr;

use facts::statement::Statement;
use facts::text::{Text, listed};
use facts::verdict::Holder;
use facts::volume::{Role, VolumeId, VolumeReport};
use facts::workload::WorkloadKind;

use super::terminations::Termination;
use crate::event::{Event, EventKind};
use crate::membership::Membership;
use crate::process::ProcessTree;
use crate::settings::Settings;
use crate::storage::inspection::Subject;
use crate::storage::inventory::Volumes;
use crate::storage::mounts::MountTable;
use crate::storage::stack::Stack;
use crate::storage::unmount_order::MountTree;
use crate::storage::volume::{Epoch, Volume};
use crate::task::{Action, Key, Task, Tasks};
use crate::time::BootTime;

pub struct World {
    pub settings: Settings,
    pub volumes: Volumes,
    pub processes: ProcessTree,
    pub cluster: Membership,
    /// The workloads that someone else is stopping, by id.
    pub terminations: BTreeMap<Text, Termination>,
    pub tasks: Tasks,
    /// The time of the observation that is being handled.
    pub now: BootTime,
    /// A link, an address, a route or a volume's list of peers has changed.
    pub network_changed: bool,
    /// The attached disks may have changed since they were last listed.
    pub disks_changed: bool,
    /// The stacks that a drain or `release` has had read.
    pub stacks: Vec<Stack>,
    /// Removed volumes that are forgotten once their facts have been taken back.
    pub forgetting: Vec<(VolumeId, Epoch)>,
    /// How many unmounted volumes there were when the removed ones were last looked for.
    pub idle_at_last_look: usize,
    pub actions: Vec<Action>,
}

impl World {
    pub fn new(
        mut settings: Settings,
        mut volumes: Volumes,
        mut cluster: Membership,
        now: BootTime,
    ) -> Self {
        if !settings.orchestrator.is_cluster() {
            cluster = Membership::default();
        }
        settings.selection.root.clone_from(&cluster.root);
        // A volume that an earlier daemon knew may have been mounted up to this moment.
        volumes.iter_mut().for_each(|it| (it.last_seen, it.unmounted_at) = (now, now));
        let (processes, tasks, stacks, actions) = Default::default();
        let (network_changed, disks_changed) = (true, true);
        Self {
            settings,
            volumes,
            processes,
            cluster,
            terminations: BTreeMap::new(),
            tasks,
            now,
            network_changed,
            disks_changed,
            stacks,
            forgetting: Vec::new(),
            idle_at_last_look: 0,
            actions,
        }
    }

    /// For a dry run. It has no task under way, and nothing that it asks for is done.
    pub fn copy_with_stacks(&self, stacks: Vec<Stack>) -> Self {
        let Self { settings, volumes, cluster, processes, now, .. } = self;
        // The last view is the best there is, however old.
        let cluster = Membership { heard: true, round: cluster.view.round, ..cluster.clone() };
        let copy = Self::new(settings.clone(), volumes.clone(), cluster, *now);
        Self { processes: processes.clone(), stacks, ..copy }
    }

    /// The names of the containers that have processes, once for each process.
    pub fn containers(&self) -> impl Iterator<Item = &Text> {
        let workloads = self.processes.iter().filter_map(|process| process.workload.as_deref());
        workloads.filter(|it| it.kind == WorkloadKind::Container).map(|it| &it.name)
    }

    pub fn start(&mut self, task: Task) {
        self.try_start(task);
    }

    /// False if the task is running already, or is waiting for its retry.
    pub fn try_start(&mut self, task: Task) -> bool {
        let Some(ticket) = self.tasks.start(&task, self.now) else { return false };
        self.actions.push(Action::Start(ticket, Box::new(task)));
        true
    }

    pub fn abandon(&mut self, which: impl Fn(&Key) -> bool) {
        self.actions.extend(self.tasks.abandon(which).into_iter().map(Action::Cancel));
    }

    pub fn report(&mut self, event: Event) {
        self.actions.push(Action::Report(event));
    }

    pub fn record(&mut self, statement: Statement) {
        self.start(Task::Record { statement, epoch: Epoch::default() });
    }

    pub fn subjects(&self) -> Vec<Subject> {
        let tree = MountTree::new(&self.volumes, |volume| volume.role);
        let subject = |volume: &Volume| match volume.role {
            Role::Managed => {
                Subject { mounts: tree.unmount_order(volume).mounts, ..volume.subject() }
            }
            Role::Resident | Role::Excluded => volume.subject(),
        };
        self.volumes.iter().map(subject).collect()
    }

    /// Gives each holder the workload that ancestry tells, where its cgroup told none, and a
    /// workload its name.
    pub fn attribute(&self, holders: &mut [Holder]) {
        for holder in holders.iter_mut().filter(|holder| holder.workload.is_none()) {
            let process = holder.pid.and_then(|pid| self.processes.get(pid));
            holder.workload = process.and_then(|it| it.workload.as_deref()).cloned();
        }
        for workload in holders.iter_mut().filter_map(|holder| holder.workload.as_mut()) {
            let listed = self.cluster.view.workloads.iter().find(|it| it.id == workload.name);
            workload.title = listed.map(|it| it.name.clone());
        }
    }

    pub fn take_mounts(&mut self, table: MountTable) {
        for volume in self.volumes.update(table, &self.settings.selection) {
            let report = volume.report();
            // Its device may be a disk that has come back, or a clone.
            self.disks_changed |= volume.is_mounted();
            let event = if volume.is_mounted() {
                let message = format!("The {report} is mounted, and {}", report.role);
                Event::new(EventKind::VolumeMounted, message)
            } else {
                let message =
                    format!("The {report} is unmounted; its verdict is unknown until proven");
                Event::new(EventKind::VolumeUnmounted, message)
            };
            self.report(event.about(&report));
            self.tasks.clear(&Key::Prove(report.id.clone()));
            self.tasks.clear(&Key::Identify(report.id.clone()));
            self.tasks.clear(&Key::Unmount(report.id));
        }
    }

    /// Asks what is not yet known of the mounted volumes.
    pub fn keep_informed(&mut self) {
        let new = |it: &&Volume| it.is_mounted() && it.role == Role::Managed && !it.is_identified;
        let learn = |it: &Volume| Task::Identify { subject: it.subject(), epoch: it.epoch };
        for task in self.volumes.iter().filter(new).map(learn).collect::<Vec<Task>>() {
            self.start(task);
        }
        let unread = self
            .volumes
            .iter()
            .filter(|it| it.is_mounted() && !it.csi_metadata_read && !it.csi_metadata.is_empty());
        let read = |it: &Volume| Task::ReadClaims {
            volume: it.storage.id.clone(),
            csi_metadata: it.csi_metadata.clone(),
        };
        for task in unread.map(read).collect::<Vec<Task>>() {
            self.start(task);
        }
        if self.network_changed && !self.tasks.is_running(&Key::Reach) {
            self.network_changed = false;
            let in_use = self.volumes.iter().filter(|it| !it.verdict.is_gone());
            let peers: Vec<IpAddr> = in_use.flat_map(|it| it.storage.peers.clone()).collect();
            if !peers.is_empty() {
                self.start(Task::Reach(peers));
            }
        }
    }

    /// A volume with several servers has lost its path when it has lost them all.
    pub fn take_paths(&mut self, lost: &BTreeMap<IpAddr, String>) {
        for id in self.volumes.iter().map(|it| it.storage.id.clone()).collect::<Vec<_>>() {
            let Some(volume) = self.volumes.get_mut(&id) else { continue };
            let reasons: Option<Vec<&String>> =
                volume.storage.peers.iter().map(|it| lost.get(it)).collect();
            let reason =
                reasons.filter(|it| !it.is_empty() && !volume.verdict.is_gone()).map(listed);
            if std::mem::replace(&mut volume.path_lost, reason.clone()) == reason
                || !volume.is_mounted()
            {
                continue;
            }
            let report = volume.report();
            let event = match reason {
                Some(reason) => Event::new(
                    EventKind::PathLost,
                    format!("Storage path lost while mounted: {report}: {reason}"),
                ),
                None => {
                    Event::new(EventKind::PathRestored, format!("Storage path restored: {report}"))
                }
            };
            self.report(event.about(&report));
        }
    }

    /// The volumes that a power cut now would leave without a clean unmount.
    pub fn in_use(&self) -> Vec<VolumeReport> {
        let ended = |it: &Volume| it.verdict.is_gone() || it.said_gone || it.superblock_ended;
        let managed = self.volumes.iter().filter(|it| it.role == Role::Managed && !it.is_disks);
        managed.filter(|it| it.is_mounted() || !ended(it)).map(Volume::report).collect()
    }
}
