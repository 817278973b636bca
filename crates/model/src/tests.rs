//! The model against scripted observations: the orderings that a guest cannot be made to show.

mod cluster;
mod disks;
mod drain_modes;
mod dry_run;
mod fences;
mod host_graphs;
mod kubernetes;
mod owners;
mod simulation;
mod standalone;
mod stored;
mod surge;
mod terminations;
mod traffic;
mod volume_drains;

use std::time::Duration;

use facts::device::{BlockDevice, DeviceNumber};
use facts::drain::{DrainMode, Outcome, ShutdownKind, Trigger};
use facts::gate::GateState;
use facts::process::{Pid, ProcessId};
use facts::statement::{Statement, Summary};
use facts::text::Text;
use facts::verdict::{HoldKind, Holder, Proof, Verdict};
use facts::volume::{Role, StorageKind, VolumeId};
use facts::workload::Workload;

use crate::cluster::ClusterEvent;
use crate::drain::Phase;
use crate::model::Model;
use crate::observation::Observation;
use crate::process::{Change, ProcessInfo};
use crate::settings::{self, Leftovers, Mode, OrchestratorKind, Settings};
use crate::storage::inspection::{Judgement, Unmounted};
use crate::storage::mounts::{Mount, MountId, MountTable, Storage};
use crate::storage::selection::Selection;
use crate::stored::v1::SavedState;
use crate::survey::Survey;
use crate::task::{Action, Done, Key, Task, Ticket};
use crate::time::BootTime;
use crate::unit::Unit;
use crate::{Command, Request};

const GONE: Verdict = Verdict::Gone { proof: Proof::ExclusiveOpen };
const APP: ProcessId = ProcessId { pid: Pid(50), started: 1 };
const FENCE: ProcessId = ProcessId { pid: Pid(60), started: 1 };

/// A model, the tasks that it is waiting on, and the facts that it has been told are recorded.
struct Node {
    model: Model,
    now: BootTime,
    tasks: Vec<(Ticket, Task)>,
    facts: Vec<Statement>,
}

/// Each entry is (mount point, disk); disk 0 is a tmpfs. A mount's parent is the last one above it.
fn table(entries: &[(&str, u32)], now: BootTime) -> MountTable {
    let mut table = MountTable { read_at: now, complete: true, ..MountTable::default() };
    for (point, disk) in [("/", 9)].iter().chain(entries) {
        let above = |it: &&Mount| Text::from(*point).as_path().starts_with(it.point.as_path());
        let filesystem = DeviceNumber { major: *disk, minor: 0 };
        let source = Text::new(format!("/dev/d{disk}"));
        table.mounts.push(Mount {
            id: MountId(u64::from(crc32fast::hash(point.as_bytes()))),
            parent: table.mounts.iter().rfind(above).map_or(MountId(0), |it| it.id),
            filesystem,
            root: "/".into(),
            point: (*point).into(),
            options: "rw".into(),
            fstype: "ext4".into(),
            source: source.clone(),
            filesystem_options: "rw".into(),
            follows: false,
        });
        if *disk != 0 && table.storage.iter().all(|it| it.id != id(*disk)) {
            table.storage.push(Storage {
                id: id(*disk),
                kind: StorageKind::Block,
                filesystem: Some(filesystem),
                fstype: None,
                devices: vec![BlockDevice {
                    path: source.clone(),
                    number: filesystem,
                    ..BlockDevice::default()
                }],
                source,
                ..Storage::default()
            });
        }
    }
    table
}

fn id(disk: u32) -> VolumeId {
    VolumeId(Text::new(format!("d{disk}")))
}

fn surveyed(survey: Survey) -> Done {
    Done::Surveyed(Box::new(survey))
}

fn inspected(unit: Unit) -> Done {
    Done::Inspected(Box::new(unit))
}

/// `play` is also told whether the seed is the only one.
fn for_each_seed(play: fn(u64, bool)) {
    let seeds = std::env::var("SEEDS").unwrap_or("0..300".to_owned());
    let (first, end) = seeds.split_once("..").expect("SEEDS is FIRST..END");
    let seeds = first.parse::<u64>().unwrap()..end.parse().unwrap();
    assert!(!seeds.is_empty());
    let is_told = seeds.end - seeds.start == 1;
    let fails = |seed: &u64| std::panic::catch_unwind(|| play(*seed, is_told)).is_err();
    let name = |seed: &u64| println!("seed {seed} has failed");
    let failures: Vec<u64> = seeds.filter(fails).inspect(name).take(3).collect();
    assert!(failures.is_empty(), "replay each with SEEDS=N..N+1: {failures:?}");
}

fn used_by(unit: &str) -> Done {
    let workload = Workload::of_cgroup(format!("/{unit}").as_bytes());
    let holder = Holder {
        pid: Some(APP.pid),
        started: Some(APP.started),
        workload,
        ..Holder::new(HoldKind::OpenFile, "f".into(), String::new())
    };
    surveyed(Survey { holders: [(id(1), vec![holder])].into(), ..Survey::default() })
}

/// `APP`, which belongs to `workload`, and `FENCE`.
fn processes(workload: Option<Workload>) -> Vec<ProcessInfo> {
    vec![
        ProcessInfo { id: APP, parent: Pid(0), name: "app".into(), workload },
        ProcessInfo { id: FENCE, parent: Pid(0), name: "nw-fence".into(), workload: None },
    ]
}

fn settings(selection: Selection) -> Settings {
    Settings {
        mode: Mode::Enforce,
        orchestrator: OrchestratorKind::Standalone,
        deadline: Duration::from_secs(60),
        selection,
        units: None,
        leftovers: Leftovers::Kill,
        leftover_grace: Duration::from_secs(5),
        protect: Vec::new(),
        reserve: Duration::from_secs(30),
        placement_timeout: Duration::from_secs(20),
        agent_unit: None,
        on_reboot: settings::OnReboot::Drain,
        leave_on_poweroff: false,
        has_on_drained: false,
        traffic: Default::default(),
    }
}

impl Node {
    fn with(mounts: &[(&str, u32)], selection: Selection) -> Self {
        let now = BootTime(1_000_000_000);
        let mut model = Model::new(settings(selection), SavedState::default(), now);
        let workload = Workload::of_cgroup(b"/app.service");
        model.world.processes.seed(processes(workload));
        let mut node = Self { model, now, tasks: Vec::new(), facts: Vec::new() };
        node.mount(mounts);
        node
    }

    /// A power-off has begun, and the survey has found no users.
    fn shutting_down(mounts: &[(&str, u32)]) -> Self {
        let mut node = Self::with(mounts, Selection::default());
        node.power_off();
        node.finish(&Key::Survey, Ok(surveyed(Survey::default())));
        node
    }

    /// The one volume has been unmounted, and its proof is under way.
    fn proving() -> Self {
        let mut node = Self::shutting_down(&[("/data", 1)]);
        node.unmounted(1, &[]);
        node
    }

    fn power_off(&mut self) {
        let limit = Duration::from_secs(900);
        self.see(Observation::ShutdownBegan { kind: ShutdownKind::Poweroff, held: true, limit });
    }

    fn see(&mut self, observation: Observation) {
        self.model.observe(observation, self.now);
        self.wait(0);
    }

    fn wait(&mut self, seconds: u64) {
        self.now = self.now + Duration::from_secs(seconds) + Duration::from_millis(1);
        for action in self.model.actions(self.now) {
            match action {
                Action::Start(_, task)
                    if matches!(*task, Task::Identify { .. } | Task::Diagnose { .. }) => {}
                Action::Start(ticket, task) => self.tasks.push((ticket, *task)),
                Action::Cancel(ticket) => self.tasks.retain(|(running, _)| *running != ticket),
                Action::Report(_) | Action::DryRun(_) => {}
            }
        }
    }

    fn mount(&mut self, mounts: &[(&str, u32)]) {
        self.see(Observation::Mounts(table(mounts, self.now)));
    }

    fn unmounted(&mut self, disk: u32, left: &[(&str, u32)]) {
        self.mount(left);
        self.finish(&Key::Unmount(id(disk)), Ok(Done::Unmounted(Unmounted::default())));
    }

    fn task(&self, key: &Key) -> Option<&Task> {
        self.tasks.iter().map(|(_, task)| task).find(|task| task.key() == *key)
    }

    fn finish(&mut self, key: &Key, result: Result<Done, String>) {
        let index = self.tasks.iter().position(|(_, task)| task.key() == *key);
        let (ticket, _) =
            self.tasks.remove(index.unwrap_or_else(|| panic!("no {key:?} in {:#?}", self.tasks)));
        self.see(Observation::Finished(ticket, result));
    }

    /// A fence is raised if one is asked for, and one that stands is found.
    fn judge(&mut self, disk: u32, verdict: Verdict) {
        let key = Key::Prove(id(disk));
        let fence = match self.task(&key) {
            Some(Task::Prove { fence: true, .. }) if verdict == GONE => Some(FENCE),
            Some(Task::Prove { subject, .. }) => subject.fence,
            _ => None,
        };
        self.finish(&key, Ok(Done::Judged(Box::new(Judgement { fence, ..verdict.into() }))));
    }

    fn sync_facts(&mut self) {
        while let Some((_, task)) =
            self.tasks.iter().find(|it| matches!(it.1, Task::Record { .. })).cloned()
        {
            if let Task::Record { statement, .. } = &task {
                self.facts.push(statement.clone());
            }
            self.finish(&task.key(), Ok(Done::Recorded(self.facts.len() as u64)));
        }
    }

    fn verdict(&self, disk: u32) -> &'static str {
        self.model.world.volumes.get(&id(disk)).unwrap().verdict.kind().word()
    }

    /// Lets the last proofs of a shutdown, which raise its fences, succeed.
    fn raise_fences(&mut self) {
        for disk in 0..10 {
            if let Some(Task::Prove { fence: true, .. }) = self.task(&Key::Prove(id(disk))) {
                self.judge(disk, GONE);
            }
        }
        self.sync_facts();
    }

    fn final_fact(&mut self) -> Summary {
        self.sync_facts();
        if !matches!(self.facts.last(), Some(Statement::Final(_))) {
            self.raise_fences();
        }
        match self.facts.last() {
            Some(Statement::Final(summary)) => summary.clone(),
            other => panic!("the last fact is {other:?}, with {:?}", self.model.drain),
        }
    }

    fn to_unmount(&self, disk: u32) -> Vec<String> {
        let Some(Task::Unmount { steps, .. }) = self.task(&Key::Unmount(id(disk))) else {
            return vec![];
        };
        steps.iter().map(|step| step.mount.point.to_string()).collect()
    }

    /// As after `kill -9`: only what was stored is left.
    fn restart(&mut self) {
        let stored = serde_json::to_string(&self.model.state_if_changed().unwrap()).unwrap();
        let settings = self.model.world.settings.clone();
        self.model = Model::new(settings, serde_json::from_str(&stored).unwrap(), self.now);
        self.tasks.clear();
    }
}
