//! Which units a drain stops, and the `stop` gate of each.

use facts::drain::DrainMode;
use facts::gate::{Gate, GateState};
use facts::text::{Text, listed};
use facts::verdict::{HoldKind, Holder};
use facts::volume::{Role, VolumeId};
use facts::workload::{Workload, WorkloadKind};

use super::gates::{passed, waiting};
use super::{Drain, Progress};
use crate::storage::selection::selects;
use crate::system_units::{is_essential, is_essential_workload};
use crate::task::{Key, Survey, Task, Unit};
use crate::world::World;

impl Drain {
    pub fn take_survey(&mut self, mut survey: Survey, world: &mut World) {
        for stray in survey.strays {
            world.volumes.adopt(stray, &world.settings.selection);
        }
        self.take_cluster_survey(&mut survey.pins, std::mem::take(&mut survey.containers), world);
        for id in world.volumes.ids(|it| self.role(it) == Role::Managed && !it.is_disks) {
            let mut holders = survey.holders.remove(&id).unwrap_or_default();
            world.attribute(&mut holders);
            if is_orchestrated(&id, world) {
                self.take_holders(&id, holders, world);
                continue;
            }
            if !self.surveyed && lives_on(&id, &holders, world) {
                self.resident.insert(id);
                continue;
            }
            match &world.settings.units {
                Some(units) => units.iter().for_each(|unit| self.add_user(&id, unit)),
                None => {
                    let dependents = survey.dependents.remove(&id).unwrap_or_default();
                    for unit in dependents.iter().filter(|unit| !is_essential(unit)) {
                        self.add_user(&id, unit);
                    }
                }
            }
            self.take_holders(&id, holders, world);
        }
        self.surveyed = true;
        self.survey_again = false;
    }

    /// Marks the units behind `holders` to be stopped, again if they have come back.
    pub fn take_holders(&mut self, id: &VolumeId, holders: Vec<Holder>, world: &World) {
        if self.gives_up_on(id, &holders, world) {
            return;
        }
        let alive =
            |holder: &&Holder| holder.pid.is_some_and(|pid| world.processes.get(pid).is_some());
        for workload in holders
            .iter()
            .filter(alive)
            .filter(|it| it.evictable().is_some())
            .filter_map(|it| it.workload.as_ref())
        {
            let unit = self.stoppable(workload, world).filter(|_| !is_orchestrated(id, world));
            let Some(unit) = unit else { continue };
            self.add_user(id, unit);
            if self.units.get(unit) == Some(&Progress::Stopped) {
                self.units.insert(unit.clone(), Progress::Found);
            }
        }
        self.holders.insert(id.clone(), holders);
    }

    pub fn unit_inspected(&mut self, name: Text, unit: Unit) {
        let undo = self.undo.units.entry(name.clone()).or_insert_with(|| unit.clone());
        undo.active |= unit.active;
        self.units.insert(name, Progress::Stopping);
    }

    pub fn unit_stopped(&mut self, name: Text) {
        self.units.insert(name, Progress::Stopped);
    }

    pub(super) fn stoppable<'a>(&self, workload: &'a Workload, world: &World) -> Option<&'a Text> {
        let is_workload = self.migration.workload_of(workload).is_some();
        let unit = workload
            .unit
            .as_ref()
            .filter(|_| !(is_workload && world.settings.orchestrator.is_cluster()))?;
        let allowed = match &world.settings.units {
            Some(units) => units.contains(unit),
            // The session may be that of the operator who asked for the drain.
            None if workload.kind == WorkloadKind::Session => {
                self.is_shutdown() || self.drain_mode == Some(DrainMode::Terminating)
            }
            None => !is_essential_workload(workload),
        };
        allowed.then_some(unit)
    }

    /// The units that a volume still waits for.
    pub(super) fn users_running(&self, id: &VolumeId, world: &World) -> Vec<Text> {
        let running = |unit: &&Text| {
            self.units.get(*unit) != Some(&Progress::Stopped)
                || world.processes.of_unit(unit).next().is_some()
        };
        let configured = world.settings.units.as_ref();
        let found = self.users.get(id).filter(|_| configured.is_none());
        let users = configured.into_iter().flatten().chain(found.into_iter().flatten());
        users.filter(running).cloned().collect()
    }

    pub(super) fn stop_gates(&mut self, world: &mut World) -> Vec<Gate> {
        for unit in world.settings.units.iter().flatten() {
            self.units.entry(unit.clone()).or_insert(Progress::Found);
        }
        let units = self.units.clone();
        let gate = |(unit, progress): (Text, Progress)| {
            Gate::new(format!("stop:{unit}"), self.stop(&unit, progress, world))
        };
        units.into_iter().map(gate).collect()
    }

    /// systemd orders only jobs that are queued together, so the order is kept here.
    fn running_after(&self, unit: &Text) -> Vec<&Text> {
        let before = |unit: &Text| self.undo.units.get(unit).map_or(&[][..], |it| &it.before);
        let running = |other: &&Text| {
            self.units.get(*other).is_some_and(|progress| *progress != Progress::Stopped)
                && !before(other).contains(unit)
        };
        before(unit).iter().filter(running).collect()
    }

    fn add_user(&mut self, id: &VolumeId, unit: &Text) {
        self.users.entry(id.clone()).or_default().insert(unit.clone());
        self.units.entry(unit.clone()).or_insert(Progress::Found);
    }

    fn stop(&mut self, unit: &Text, progress: Progress, world: &mut World) -> (GateState, String) {
        // Its children come and go; naming them would fill the journal.
        let processes: Vec<_> = world.processes.of_unit(unit).collect();
        let leaders = processes.iter().filter(|it| processes.iter().all(|p| p.pid != it.parent));
        let leaders = listed(leaders.map(|process| format!("{}[{}]", process.name, process.pid)));
        let survivors: Vec<_> = processes.iter().map(|process| process.id()).collect();
        let alive = !survivors.is_empty();
        let stop = || {
            let triggers = self.undo.units.get(unit).map(|it| it.triggers.clone());
            Task::StopUnit { unit: unit.clone(), triggers: triggers.unwrap_or_default() }
        };

        if alive
            && progress != Progress::Found
            && self.budget.kill.is_some_and(|at| at <= world.now)
        {
            world.start(Task::KillUnit(unit.clone()));
        }
        match progress {
            Progress::Found => world.start(Task::InspectUnit(unit.clone())),
            Progress::Stopping => {
                let later = self.running_after(unit);
                if !later.is_empty() && !self.budget.is_hurried() {
                    return waiting(format!("stops after {}", listed(later)));
                }
                world.start(stop());
            }
            Progress::Stopped if !alive => return passed("stopped, and its processes are gone"),
            Progress::Stopped => {
                // Something may have started it again. If not, this does nothing.
                world.start(stop());
                // KillMode=process leaves these on purpose, but no process outlasts a shutdown.
                for process in survivors {
                    self.evict(process, world);
                }
                return waiting(format!("the unit has stopped, but {leaders} lives on"));
            }
        }
        waiting(match world.tasks.error(&Key::Unit(unit.clone())) {
            Some(error) => format!("cannot stop it, trying again: {error}"),
            None if alive => format!("stopping {leaders}"),
            None => "stopping".to_owned(),
        })
    }
}

fn is_orchestrated(id: &VolumeId, world: &World) -> bool {
    world.volumes.get(id).is_some_and(|volume| volume.orchestrated)
}

/// Whether the system itself lives on a volume that nobody asked for by name.
fn lives_on(id: &VolumeId, holders: &[Holder], world: &World) -> bool {
    let Some(volume) = world.volumes.get(id) else { return false };
    let include = &world.settings.selection.include;
    let essential = |holder: &Holder| match holder.how {
        HoldKind::Swap => true,
        // What was once a volume has become part of something else.
        HoldKind::StackedDevice => !volume.is_mounted(),
        HoldKind::RawDevice | HoldKind::Namespace | HoldKind::Fence => false,
        _ => volume.is_mounted() && holder.workload.as_ref().is_some_and(is_essential_workload),
    };
    !include.iter().any(|entry| selects(entry, &volume.storage, &volume.points))
        && holders.iter().filter(|it| !it.suspected).any(essential)
}
