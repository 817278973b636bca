//! What is checked after every step, against what is true and not against what the model believes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use facts::Record;
use facts::drain::Outcome;
use facts::statement::Statement;
use facts::volume::VolumeId;

use super::disks::Disk;
use super::tasks::IDLE_UNIT;
use super::{DEADLINE, Simulation};
use crate::Command;
use crate::cluster::Mark;
use crate::drain::Phase;
use crate::storage::mounts::MountTable;
use crate::task::Task;
use crate::time::BootTime;

#[derive(Default)]
pub struct Watch {
    /// When the daemon was last shown each volume mounted, and when the kernel last found it free.
    shown: BTreeMap<VolumeId, BootTime>,
    free: BTreeMap<VolumeId, BootTime>,
    /// What it was last shown mounted, and when it was last shown that one of those had left.
    mounted: BTreeSet<VolumeId>,
    last_unmount: BootTime,
    /// When the daemon first heard of this shutdown.
    shutdown: Option<BootTime>,
    /// An operator has asked for less time than the deadline.
    is_shortened: bool,
    /// Something has failed that a drain cannot make good.
    pub has_excuse: bool,
    /// An operator has run `release`, whose fence is theirs to drop if the daemon never hears of it.
    pub has_released: bool,
    /// When the drain whose outcome has been checked began.
    judged: Option<BootTime>,
}

impl Watch {
    pub fn note_table(&mut self, table: &MountTable) {
        self.shown.extend(table.storage.iter().map(|it| (it.id.clone(), table.read_at)));
        let now: BTreeSet<VolumeId> = table.storage.iter().map(|it| it.id.clone()).collect();
        if table.complete && !self.mounted.is_subset(&now) {
            self.last_unmount = table.read_at;
            self.mounted.clear();
        }
        self.mounted.extend(now);
    }

    pub fn note_free(&mut self, id: VolumeId, now: BootTime) {
        self.free.insert(id, now);
    }

    pub fn note_shutdown(&mut self, is_under_way: bool, now: BootTime) {
        self.shutdown = is_under_way.then(|| self.shutdown.unwrap_or(now));
    }

    pub fn note_command(&mut self, command: &Command) {
        self.is_shortened |= matches!(command, Command::Hurry)
            || matches!(command, Command::Drain(it) if it.drain_mode.is_some());
    }
}

impl Simulation {
    pub fn check_task(&self, task: &Task) {
        let Self { machine, watch, .. } = self;
        match task {
            Task::Record { statement: Statement::Volume { volume }, .. }
                if volume.verdict.is_gone() =>
            {
                assert!(
                    watch.free.get(&volume.id) > watch.shown.get(&volume.id),
                    "a false gone: mounted since its proof"
                );
            }
            Task::Record { statement: Statement::Final(summary), .. } if summary.detach => {
                assert!(watch.shutdown.is_some(), "a detach without a shutdown");
                assert!(
                    machine.disks.iter().all(|it| !it.is_mounted),
                    "a detach with a disk mounted"
                );
                let last_shown = watch.last_unmount;
                for number in summary.volumes.iter().filter_map(|it| machine.number_of(&it.id)) {
                    // Nothing can see a hold that begins after the last proof.
                    let is_recent = |since: BootTime| since + Duration::from_secs(1) >= last_shown;
                    assert!(
                        machine.disks[number].pinned.is_none_or(is_recent),
                        "a detach on a stale proof"
                    );
                }
            }
            Task::Unfence { fence, .. } => {
                let has_it = |disk: &&Disk| disk.fences.iter().any(|it| it.process == *fence);
                let disk = machine.disks.iter().find(has_it);
                assert!(disk.is_none_or(|it| !machine.may_detach(it)), "a fence falls under a yes");
            }
            Task::OpenMappings { disks, .. } => {
                let disk = &machine.disks[1];
                let is_it = disks[0].serial.as_ref() == Some(&disk.serial);
                assert!(!is_it || !machine.may_detach(disk), "a stack is opened under a yes");
            }
            Task::Restore(undo) => {
                assert!(!machine.authorises_detach(), "a mount while a detach is authorised");
                assert!(
                    undo.units.get(&IDLE_UNIT.into()).is_none_or(|it| !it.active),
                    "somebody's stop is undone"
                );
            }
            Task::Uncordon { only_forget: false } => {
                let mark = self.daemon.model.as_ref().and_then(|it| it.world.cluster.view.mark);
                assert_eq!(mark, Some(Mark::ThisBoot), "somebody's cordon is undone");
            }
            Task::SignalProcess { process, .. } => {
                assert_ne!(Some(*process), machine.bystander, "a bystander is signalled")
            }
            Task::SignalWorkload { processes, .. } => {
                assert!(machine.bystander.is_none_or(|it| !processes.contains(&it)))
            }
            _ => {}
        }
    }

    pub fn check(&mut self) {
        let Self { machine, watch, now, .. } = self;
        let Some(model) = &self.daemon.model else { return };
        for volume in model.world.volumes.iter().filter(|it| it.verdict.is_gone()) {
            let says_so = |fact: &Record| matches!(&fact.statement, Statement::Volume { volume: it } if it.id == volume.storage.id && it.verdict.is_gone());
            assert!(machine.log.iter().any(says_so), "a gone that is not in the log");
        }
        watch.has_excuse |= machine.is_cut_off;
        let Some(began) = watch.shutdown else {
            return assert!(model.wants_lock(), "the hold is not armed");
        };
        let drain = model.drain.as_ref().expect("a shutdown with no drain");
        // The final fact of a drain that went well may take ten seconds, but not past the deadline.
        assert!(
            !model.wants_lock() || *now < began + DEADLINE + Duration::from_secs(2),
            "a hold past its deadline"
        );
        let (Phase::Publishing { outcome } | Phase::Ended { outcome }) = drain.phase else {
            return assert!(model.wants_lock(), "a release before the gates");
        };
        if watch.judged.replace(began) == Some(began) {
            return;
        }
        match outcome {
            Outcome::Drained => {
                assert!(
                    machine.disks.iter().all(|it| !it.is_mounted),
                    "drained, with a disk mounted"
                );
                assert!(
                    machine.apps.iter().all(|it| it.process.is_none()),
                    "drained, with a workload running"
                );
            }
            Outcome::Deadline => {
                assert!(watch.is_shortened || *now >= began + DEADLINE, "a deadline too soon")
            }
            Outcome::Incomplete => {
                assert!(watch.has_excuse || machine.kind.is_cluster(), "given up for no reason")
            }
            other => panic!("a shutdown that was held has ended as {other}"),
        }
    }

    /// Once the daemon has had time to look, a yes rests on a fence over every path, and no opener.
    pub fn check_authorisations(&self) {
        for disk in self.machine.disks.iter().filter(|it| self.machine.may_detach(it)) {
            assert!(!disk.is_in_use(), "a yes for a disk in use");
            assert!(disk.paths.iter().all(|it| disk.fence_over(it).is_some()), "an unfenced yes");
        }
    }

    /// With nothing under way, the log's last word on a mounted volume is not `gone`.
    pub fn check_at_rest(&self) {
        let machine = &self.machine;
        assert!(!machine.authorises_detach(), "a final fact is not retracted");
        assert_ne!(machine.cordon, Some(super::Owner::Ours), "our cordon is left");
        self.check_authorisations();
        for disk in &machine.disks {
            assert!(disk.fences.is_empty(), "our fence is left");
            assert!(!disk.is_stacked || disk.mapping.is_some(), "a stack is left closed");
        }
        for id in (0..2).filter(|it| machine.disks[*it].is_mounted).map(|it| machine.id(it)) {
            let last = machine.log.iter().rev().find_map(|fact| match &fact.statement {
                Statement::Volume { volume } if volume.id == id => Some(&volume.verdict),
                _ => None,
            });
            assert!(last.is_none_or(|it| !it.is_gone()), "the log still calls {id} gone");
        }
    }
}
