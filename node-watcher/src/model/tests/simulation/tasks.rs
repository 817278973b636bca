//! What each of the model's tasks does to the machine.

use super::machine::Owner;
use super::{Happening, Simulation};
use crate::model::cluster::Eviction;
use crate::model::process::ProcessId;
use crate::model::task::{Done, Survey, Task, Ticket, Unit, Unmounted};
use crate::model::verdict::{Grip, Holder, Proof, Verdict};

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
            self.plan(at, Happening::Deliver(life, ticket, result.clone()));
        }
        if self.daemon.model.is_some() {
            self.live();
        } else {
            self.plan(self.now, Happening::Tick);
        }
    }

    fn holders(&self, number: usize) -> Vec<Holder> {
        let holder = |process: ProcessId| Holder {
            pid: Some(process.pid),
            started: Some(process.started),
            workload: self.machine.workload(number),
            ..Holder::new(Grip::OpenFile, "file".into(), String::new())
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
                return Ok(Done::Surveyed(Survey { holders, dependents, ..Survey::default() }));
            }
            Task::Learn { subject, .. } => return Ok(Done::Learnt(Box::new(subject.storage))),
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
            Task::Evict { tenant, .. } => {
                machine.app_named(&tenant).into_iter().for_each(|it| machine.stop(it, now, false));
                return Ok(Done::Evicted(Eviction::Accepted));
            }
            Task::StopAgent { .. } => machine.is_agent_stopped = true,
            Task::InspectUnit(unit) => {
                let active =
                    machine.app_named(&unit).is_some_and(|it| machine.apps[it].process.is_some());
                return Ok(Done::Inspected(Unit { active, restartable: true, ..Unit::default() }));
            }
            Task::StopUnit { unit, .. } => {
                machine.app_named(&unit).into_iter().for_each(|it| machine.stop(it, now, false))
            }
            Task::KillUnit(unit) => {
                machine.app_named(&unit).into_iter().for_each(|it| machine.stop(it, now, true))
            }
            Task::SignalProcess { process, kill, .. } => self.signal(process, kill),
            Task::SignalTenant { processes, kill, .. } => {
                processes.into_iter().for_each(|it| self.signal(it, kill))
            }
            Task::Unmount { volume, .. } => {
                let is_busy = machine.number_of(&volume).is_some_and(|it| !machine.unmount(it));
                return Ok(Done::Unmounted(Unmounted {
                    error: is_busy.then(|| "busy".into()),
                    ..Unmounted::default()
                }));
            }
            Task::Prove { subject, .. } => {
                let verdict = match machine.number_of(&subject.storage.id) {
                    None => Verdict::Gone { proof: Proof::DeviceRemoved },
                    Some(number) if machine.is_free(number) => {
                        Verdict::Gone { proof: Proof::ExclusiveOpen }
                    }
                    Some(number) => Verdict::Held { holders: self.holders(number) },
                };
                if verdict.is_gone() {
                    self.watch.note_free(subject.storage.id, now);
                }
                return Ok(Done::Judged(Box::new(verdict.into())));
            }
            Task::Record { statement, .. } => {
                machine.log.push(statement);
                return Ok(Done::Recorded(machine.log.len() as u64));
            }
            Task::Restore(undo) => {
                for step in undo.mounts.iter().filter_map(|it| it.storage.as_ref()) {
                    machine.number_of(&step.id).into_iter().for_each(|it| machine.mount(it));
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
