//! What each of the model's tasks does to the machine.

use facts::Record;
use facts::device::BlockDevice;
use facts::process::ProcessId;
use facts::verdict::{HoldKind, Holder};

use super::disks::Disk;
use super::machine::Owner;
use super::{Happening, Simulation};
use crate::cluster::Eviction;
use crate::storage::inspection::{Closing, Unmounted};
use crate::storage::stack::{AttachedDisk, Stack};
use crate::survey::Survey;
use crate::task::{Done, Task, Ticket};
use crate::tests::{inspected, surveyed};
use crate::unit::Unit;

/// It needs the first volume, and an operator has stopped it.
pub const IDLE_UNIT: &str = "idle.service";

impl Simulation {
    pub fn perform(&mut self, life: u32, ticket: Ticket, task: Task) {
        let excuses =
            matches!(task, Task::Record { .. } | Task::Survey(_) | Task::StopAgent { .. });
        let result = match self.fault(12) {
            true => Err("it failed".to_owned()),
            false => self.act(task),
        };
        self.watch.has_excuse |= excuses && result.is_err();
        for _ in 0..1 + u8::from(self.fault(12)) {
            let at = self.later();
            self.plan(at, Happening::Deliver(life, ticket, Box::new(result.clone())));
        }
        if self.daemon.model.is_some() {
            self.live();
        } else {
            self.plan(self.now, Happening::Tick);
        }
    }

    pub fn holders(&self, number: usize) -> Vec<Holder> {
        let holder = |process: ProcessId| Holder {
            pid: Some(process.pid),
            started: Some(process.started),
            workload: self.machine.workload(number),
            ..Holder::new(HoldKind::OpenFile, "file".into(), String::new())
        };
        self.machine.apps[number].process.map(holder).into_iter().collect()
    }

    fn signal(&mut self, process: ProcessId, kill: bool) {
        if let Some(number) = (0..2).find(|it| self.machine.apps[*it].process == Some(process)) {
            self.machine.stop(number, self.now, kill);
        }
    }

    fn act(&mut self, task: Task) -> Result<Done, String> {
        let (machine, now) = (&mut self.machine, self.now);
        match task {
            Task::Cordon | Task::Uncordon { .. } | Task::Evict { .. } if machine.is_cut_off => {
                return Err("cut off".to_owned());
            }
            Task::Survey(_) => {
                let holders = (0..2).map(|it| (self.machine.id(it), self.holders(it))).collect();
                let dependents = [(self.machine.id(0), vec![IDLE_UNIT.into()])].into();
                return Ok(surveyed(Survey { holders, dependents, ..Survey::default() }));
            }
            Task::Identify { subject, .. } => {
                return Ok(Done::Identified(Box::new(self.learn(subject.storage))));
            }
            Task::ListDisks => {
                let attached = |it: &Disk| AttachedDisk { disk: it.describe(), uuids: Vec::new() };
                return Ok(Done::Disks(machine.disks.iter().map(attached).collect()));
            }
            Task::InspectStack(storage) => {
                let disk = machine.disks.iter().find(|it| it.carries(&storage));
                let removed = || Stack { disks: storage.disks.clone(), ..Stack::default() };
                return Ok(Done::Stacks(vec![disk.map_or_else(removed, Disk::stack)]));
            }
            Task::CloseMappings { stack, .. } => {
                let disk = &mut machine.disks[1];
                let is_listed = |it: &BlockDevice| stack.members.contains(it);
                let is_busy = disk.is_in_use() || !disk.fences.is_empty();
                disk.mapping.take_if(|it| is_listed(it) && !is_busy);
                let still_open = Vec::from_iter(disk.mapping.clone().filter(is_listed));
                let error = (!still_open.is_empty()).then(|| "it is in use".to_owned());
                return Ok(Done::Closed(Closing { still_open, error }));
            }
            Task::OpenMappings { disks, .. } => {
                let disk = &mut machine.disks[1];
                if disks[0].serial.as_ref() == Some(&disk.serial) && !disk.activate() {
                    return Err("its disk is fenced".to_owned());
                }
            }
            Task::Unfence { fence, .. } => {
                machine.disks.iter_mut().for_each(|it| it.fences.retain(|it| it.process != fence));
            }
            Task::Diagnose { .. } => return Ok(Done::Diagnosed(Default::default())),
            Task::Audit { .. } => return Ok(Done::Audited(None)),
            Task::Announce { .. } => machine.is_announced = true,
            Task::Cordon if machine.cordon.is_none() => {
                (machine.cordon, machine.has_mark) = (Some(Owner::Ours), true)
            }
            Task::Cordon => {}
            Task::Uncordon { only_forget } => {
                if (machine.cordon == Some(Owner::Ours)) == only_forget {
                    return Err("it has just changed".to_owned());
                }
                (machine.cordon, machine.has_mark) =
                    (machine.cordon.filter(|_| only_forget), false);
            }
            Task::Evict { workload, .. } => {
                machine
                    .app_named(&workload)
                    .into_iter()
                    .for_each(|it| machine.stop(it, now, false));
                return Ok(Done::Evicted(Eviction::Accepted));
            }
            Task::StopAgent { .. } => machine.is_agent_stopped = true,
            Task::InspectUnit(unit, _) => {
                let active =
                    machine.app_named(&unit).is_some_and(|it| machine.apps[it].process.is_some());
                return Ok(inspected(Unit { active, restartable: true, ..Unit::default() }));
            }
            Task::StopUnit { unit, .. } => {
                machine.app_named(&unit).into_iter().for_each(|it| machine.stop(it, now, false))
            }
            Task::KillUnit(unit, _) => {
                machine.app_named(&unit).into_iter().for_each(|it| machine.stop(it, now, true))
            }
            Task::SignalProcess { process, kill, .. } => self.signal(process, kill),
            Task::SignalWorkload { processes, kill, .. } => {
                processes.into_iter().for_each(|it| self.signal(it, kill))
            }
            Task::Unmount { volume, .. } => {
                let is_busy = machine.number_of(&volume).is_some_and(|it| !machine.unmount(it));
                return Ok(Done::Unmounted(Unmounted {
                    error: is_busy.then(|| "busy".into()),
                    ..Unmounted::default()
                }));
            }
            Task::Prove { subject, fence, .. } => {
                return Ok(Done::Judged(Box::new(self.prove(subject, fence)?)));
            }
            Task::Record { statement, .. } => {
                machine.log.push(Record::unsigned(machine.log.len() as u64 + 1, statement));
                return Ok(Done::Recorded(machine.log.len() as u64));
            }
            Task::Restore(undo) => {
                for step in undo.mounts.iter().filter_map(|it| it.storage.as_ref()) {
                    if machine.disks.iter_mut().any(|it| it.carries(step) && !it.mount()) {
                        return Err("its device is fenced or closed".to_owned());
                    }
                }
                for (name, _) in undo.units.iter().filter(|(_, unit)| unit.active) {
                    machine.app_named(name).into_iter().for_each(|it| machine.start(it, now));
                }
                machine.is_agent_stopped = false;
                if undo.announced {
                    machine.is_announced = false;
                    (0..2).for_each(|it| machine.start(it, now));
                }
            }
            other => unreachable!("nothing here gives cause for {other:?}"),
        }
        Ok(Done::Finished)
    }
}
