//! What the model knows about the machine, and its means of asking for work.

use super::Action;
use super::event::{Event, EventKind};
use super::fact::Statement;
use super::process::ProcessTree;
use super::role::Role;
use super::settings::Settings;
use super::storage::{MountTable, StorageKind, VolumeId};
use super::task::{Key, Subject, Task, Tasks};
use super::teardown::MountTree;
use super::time::BootTime;
use super::verdict::{Holder, Proof, Verdict};
use super::volume::{Epoch, Volume, VolumeReport, Volumes};

pub struct World {
    pub settings: Settings,
    pub volumes: Volumes,
    pub processes: ProcessTree,
    pub tasks: Tasks,
    /// The time of the observation that is being handled.
    pub now: BootTime,
    pub(super) actions: Vec<Action>,
}

impl World {
    pub fn start(&mut self, task: Task) {
        if let Some(ticket) = self.tasks.start(&task, self.now) {
            self.actions.push(Action::Start(ticket, Box::new(task)));
        }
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
            Role::Managed => Subject { mounts: tree.teardown(volume).mounts, ..subject(volume) },
            Role::Resident | Role::Excluded => subject(volume),
        };
        self.volumes.iter().map(subject).collect()
    }

    /// Gives each holder the workload that ancestry tells, where its cgroup told none.
    pub fn attribute(&self, holders: &mut [Holder]) {
        for holder in holders.iter_mut().filter(|holder| holder.workload.is_none()) {
            let process = holder.pid.and_then(|pid| self.processes.get(pid));
            holder.workload = process.and_then(|it| it.workload.as_deref()).cloned();
        }
    }

    /// Whether a proof of the volume, or the fact that follows from one, is under way.
    pub fn is_proving(&self, id: &VolumeId) -> bool {
        self.tasks.is_running(&Key::Prove(id.clone()))
            || self.tasks.is_running(&Key::VolumeFact(id.clone()))
    }

    pub fn prove(&mut self, id: &VolumeId) {
        let volume = self.volumes.get(id).filter(|it| !it.is_mounted() && !self.is_proving(id));
        if let Some(volume) = volume {
            let (subject, epoch) = (subject(volume), volume.epoch);
            self.start(Task::Prove { subject, epoch, began: self.now });
        }
    }

    pub(super) fn take_mounts(&mut self, table: MountTable) {
        for volume in self.volumes.update(table, &self.settings.selection) {
            let report = volume.report();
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
            self.tasks.clear(&Key::Unmount(report.id));
        }
    }

    pub(super) fn take_verdict(
        &mut self,
        id: &VolumeId,
        epoch: Epoch,
        began: BootTime,
        verdict: Verdict,
    ) {
        let Some(volume) = self.volumes.unchanged(id, epoch) else { return };
        volume.judged_at = began;
        let scan_only = verdict == Verdict::Gone { proof: Proof::ExclusiveOpenAndScan };
        // Raw devices are what loop devices and virtual machines open, out of a scan's sight.
        let verdict = if scan_only && volume.storage.kind == StorageKind::Raw {
            Verdict::unknowable(
                "a raw volume needs the kernel's count of openers, and that probe is missing",
            )
        } else {
            verdict
        };
        if !verdict.is_gone() {
            volume.verdict = verdict;
            return self.tasks.set_back(Key::Prove(id.clone()), None, self.now);
        }
        self.tasks.clear(&Key::Prove(id.clone()));
        if volume.verdict != verdict {
            // Nobody is told before the log has it.
            volume.verdict = Verdict::unknown("its proof is being recorded");
            volume.said_gone = true;
            let volume = VolumeReport { verdict, ..volume.report() };
            self.tasks.clear(&Key::VolumeFact(id.clone()));
            self.start(Task::Record { statement: Statement::Volume { volume }, epoch });
        }
    }

    pub(super) fn volume_recorded(
        &mut self,
        said: VolumeReport,
        epoch: Epoch,
        error: Option<String>,
    ) {
        let VolumeReport { id, verdict, .. } = said;
        if verdict.is_gone() {
            if let Some(volume) = self.volumes.unchanged(&id, epoch) {
                volume.verdict = error.map_or(verdict, |error| {
                    Verdict::unknowable(format!("its proof cannot be recorded: {error}"))
                });
            }
        } else if error.is_some() {
            self.tasks.set_back(Key::VolumeFact(id), error, self.now);
        } else if let Some(volume) = self.volumes.get_mut(&id) {
            volume.said_gone = false;
        }
    }

    /// Follows each `gone` in the log that has stopped being true with a fact that says so.
    pub(super) fn supersede_stale_facts(&mut self) {
        let stale = |volume: &&Volume| {
            volume.said_gone && matches!(volume.verdict, Verdict::Mounted | Verdict::Held { .. })
        };
        let stale: Vec<VolumeReport> =
            self.volumes.iter().filter(stale).map(Volume::report).collect();
        for volume in stale {
            if !self.is_proving(&volume.id) {
                self.record(Statement::Volume { volume });
            }
        }
    }
}

fn subject(volume: &Volume) -> Subject {
    Subject {
        storage: volume.storage.clone(),
        mounts: Vec::new(),
        points: if volume.is_mounted() { volume.points.clone() } else { Vec::new() },
        managed: volume.role == Role::Managed,
        superblock_ended: volume.superblock_ended,
        watched: volume.watched,
    }
}
