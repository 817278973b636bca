//! What is true: two disks, an application on each, and whoever orchestrates them.

use std::time::Duration;

use facts::Record;
use facts::claim::Claim;
use facts::detach::{self, NodeState, Subject};
use facts::process::{Pid, ProcessId};
use facts::statement::Statement;
use facts::text::Text;
use facts::volume::VolumeId;
use facts::workload::Workload;

use super::disks::Disk;
use crate::cluster::{Attachment, ClusterWorkload, Life, Mark, View};
use crate::process::ProcessInfo;
use crate::settings::OrchestratorKind;
use crate::storage::mounts::MountTable;
use crate::tests::table;
use crate::time::BootTime;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Owner {
    Ours,
    Theirs,
}

#[derive(Clone, Debug, Default)]
pub struct App {
    pub process: Option<ProcessId>,
    pub is_stopping: bool,
    pub exits_at: Option<BootTime>,
    /// Only SIGKILL ends it.
    pub is_stubborn: bool,
    /// Each allocation has an id of its own.
    generation: u64,
}

pub struct Machine {
    pub kind: OrchestratorKind,
    pub disks: [Disk; 2],
    pub fences_raised: u32,
    pub apps: [App; 2],
    /// It has the pid of an application that has gone.
    pub bystander: Option<ProcessId>,
    pub log: Vec<Record>,
    pub is_shutting_down: bool,
    pub skips_logind: bool,
    pub cordon: Option<Owner>,
    pub has_mark: bool,
    pub is_cut_off: bool,
    pub is_agent_stopped: bool,
    /// The outside orchestrator has been told to drain.
    pub is_announced: bool,
}

impl Machine {
    pub fn new(kind: OrchestratorKind, has_stack: bool) -> Self {
        let mut machine = Self {
            kind,
            disks: [Disk::new(0, false), Disk::new(1, has_stack)],
            fences_raised: 0,
            apps: Default::default(),
            bystander: None,
            log: Vec::new(),
            is_shutting_down: false,
            skips_logind: false,
            cordon: None,
            has_mark: false,
            is_cut_off: false,
            is_agent_stopped: false,
            is_announced: false,
        };
        (0..2).for_each(|number| machine.start(number, BootTime(1)));
        machine
    }

    pub fn id(&self, number: usize) -> VolumeId {
        VolumeId(self.disks[number].device.instance())
    }

    /// None unless a disk is mounted from that device, or last was.
    pub fn number_of(&self, id: &VolumeId) -> Option<usize> {
        (0..2).find(|number| self.id(*number) == *id)
    }

    /// Its unit, or its allocation.
    pub fn name(&self, number: usize) -> Text {
        Text::new(match self.kind.is_cluster() {
            true => {
                format!("{:08}-0000-0000-0000-00000000000{number}", self.apps[number].generation)
            }
            false => format!("app{number}.service"),
        })
    }

    pub fn app_named(&self, name: &Text) -> Option<usize> {
        (0..2).find(|number| self.name(*number) == *name)
    }

    pub fn workload(&self, number: usize) -> Option<Workload> {
        let name = self.name(number);
        let path = if self.kind.is_cluster() {
            format!("/nomad.slice/{name}.task.scope")
        } else {
            format!("/{name}")
        };
        Workload::of_cgroup(path.as_bytes())
    }

    pub fn start(&mut self, number: usize, now: BootTime) {
        if self.apps[number].process.is_none() && self.disks[number].mount() {
            let pid = Pid(50 + number as u32);
            self.bystander.take_if(|it| it.pid == pid);
            let (process, generation) =
                (Some(ProcessId { pid, started: now.0 }), self.apps[number].generation + 1);
            self.apps[number] = App { process, generation, ..App::default() };
            self.disks[number].is_claimed = true;
        }
    }

    pub fn stop(&mut self, number: usize, now: BootTime, kill: bool) {
        let app = &mut self.apps[number];
        app.is_stopping = true;
        if kill || !app.is_stubborn {
            let needs = Duration::from_millis(if kill { 1 } else { [30, 2500][number] });
            app.exits_at = app.exits_at.into_iter().chain([now + needs]).min();
        }
    }

    pub fn unmount(&mut self, number: usize) -> bool {
        let is_free = self.apps[number].process.is_none();
        self.disks[number].is_mounted &= !is_free;
        is_free
    }

    pub fn toggle_pin(&mut self, number: usize, now: BootTime) {
        self.disks[number].pinned = self.disks[number].pinned.xor(Some(now));
    }

    /// The disk is detached, and then it or another is attached.
    pub fn swap_disk(&mut self, number: usize, is_another: bool, is_mounted: bool) {
        if self.disks[number].pinned.is_none() && self.unmount(number) {
            self.disks[number].attach(is_another);
            if is_mounted {
                self.disks[number].mount();
            }
        }
    }

    pub fn reuse_pid(&mut self, now: BootTime) {
        let free = (0..2).find(|number| self.apps[*number].process.is_none());
        self.bystander =
            free.map(|number| ProcessId { pid: Pid(50 + number as u32), started: now.0 });
    }

    pub fn set_cordon(&mut self, cordon: Option<Owner>) {
        self.cordon = cordon;
    }

    pub fn heal(&mut self) {
        self.is_cut_off = false;
        self.disks.iter_mut().for_each(|disk| disk.pinned = None);
        self.apps.iter_mut().for_each(|app| app.is_stubborn = false);
    }

    /// What happens by itself. Returns when it next will.
    pub fn live(&mut self, now: BootTime) -> Option<BootTime> {
        let has_agent = self.kind.is_cluster() && !self.is_agent_stopped;
        for number in 0..2 {
            if self.is_announced || self.apps[number].is_stopping {
                self.stop(number, now, false);
            }
            if self.apps[number].exits_at.is_some_and(|at| at <= now) {
                self.apps[number].process = None;
            }
            // Nomad's plugin unmounts only what it has a claim for.
            let is_done = self.is_announced || has_agent && self.disks[number].is_claimed;
            if is_done && self.unmount(number) {
                self.disks[number].is_claimed = false;
            }
            if has_agent && self.cordon.is_none() && !self.is_cut_off {
                self.start(number, now);
            }
        }
        self.apps.iter().filter_map(|app| app.process.and(app.exits_at)).min()
    }

    /// A torn reading may skip a disk.
    pub fn table(&self, now: BootTime, skipped: Option<usize>) -> MountTable {
        let mut points = Vec::new();
        for number in (0..2).filter(|it| self.disks[*it].is_mounted && Some(*it) != skipped) {
            let disk = self.disks[number].device.number.major;
            if self.kind.is_cluster() {
                points.push((format!("/nomad/csi/node/p/staging/default/v{number}/rw"), disk));
                points.push((
                    format!("/nomad/csi/node/p/per-alloc/{}/v{number}/rw", self.name(number)),
                    disk,
                ));
            } else {
                points.push((format!("/data{number}"), disk));
            }
        }
        let mut table = table(
            &points.iter().map(|(point, disk)| (point.as_str(), *disk)).collect::<Vec<_>>(),
            now,
        );
        for storage in &mut table.storage[1..] {
            let disk = &self.disks[(storage.devices[0].number.major as usize - 1) % 2];
            storage.id = VolumeId(disk.device.instance());
            storage.devices = vec![disk.device.clone()];
        }
        MountTable { complete: skipped.is_none(), ..table }
    }

    pub fn processes(&self) -> Vec<ProcessInfo> {
        let info = |id: ProcessId, workload| ProcessInfo {
            id,
            parent: Pid(0),
            name: "app".into(),
            workload,
        };
        let apps = (0..2).filter_map(|it| Some(info(self.apps[it].process?, self.workload(it))));
        let fences = self.disks.iter().flat_map(|disk| &disk.fences).map(|it| it.process);
        apps.chain(fences.chain(self.bystander).map(|id| info(id, None))).collect()
    }

    pub fn view(&self, round: u64) -> View {
        let workload = |number: usize| ClusterWorkload {
            id: self.name(number),
            name: self.name(number),
            life: match &self.apps[number] {
                App { process: None, .. } if !self.is_agent_stopped => Life::Ended,
                App { is_stopping: true, .. } => Life::Stopping,
                _ => Life::Running,
            },
            grace: Duration::from_secs(3),
            ..ClusterWorkload::default()
        };
        let attachment = |number: usize| Attachment {
            claim: Claim { volume: Some(Text::new(format!("v{number}"))), ..Claim::default() },
            in_use: self.disks[number].is_claimed,
            attached: self.disks[number].is_claimed,
            workloads: vec![self.name(number)],
        };
        let mark = if self.cordon == Some(Owner::Ours) { Mark::ThisBoot } else { Mark::Superseded };
        View {
            round,
            schedulable: self.cordon.is_none(),
            mark: self.has_mark.then_some(mark),
            workloads: (0..2).map(workload).collect(),
            attachments: (0..2).map(attachment).collect(),
            ..View::default()
        }
    }

    /// What a consumer who follows the log is told about a disk.
    pub fn may_detach(&self, disk: &Disk) -> bool {
        let subject = Subject::Serial(disk.serial.clone());
        detach::decide(&self.log, &subject, NodeState::MayBeRunning).may_detach
    }

    /// Whether a final fact with `detach` stands.
    pub fn authorises_detach(&self) -> bool {
        let word = |fact: &Record| match &fact.statement {
            Statement::Final(summary) => Some(summary.detach),
            Statement::Retraction { .. } => Some(false),
            _ => None,
        };
        self.log.iter().rev().find_map(word).unwrap_or(false)
    }
}
