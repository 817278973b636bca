//! The event loop's part: sense, take the input, act, and remember.

use std::time::Duration;

use facts::device::BlockDevice;
use facts::drain::ShutdownKind;
use facts::gate::Gate;
use facts::process::ProcessId;
use facts::text::Text;
use facts::volume::VolumeId;

use super::{DEADLINE, Happening, Simulation};
use crate::cluster::{ClusterEvent, View};
use crate::process::Change;
use crate::settings::Settings;
use crate::steps::state::ConfirmState;
use crate::storage::selection::Selection;
use crate::task::{Done, Task, Ticket};
use crate::tests::settings;
use crate::time::BootTime;
use crate::{Action, Command, Model, Observation, SavedState};

#[derive(Default)]
pub struct Daemon {
    /// None between a crash and the restart.
    pub model: Option<Model>,
    pub life: u32,
    memory: SavedState,
    /// What it was last shown.
    table: Option<[(bool, VolumeId, Text); 2]>,
    processes: Option<Vec<ProcessId>>,
    devices: Vec<BlockDevice>,
    /// `release` is waiting for this volume's stack to be closed.
    releasing: Option<VolumeId>,
    sent: Option<Option<View>>,
    /// Views and facts each keep their order.
    last_view: BootTime,
    last_fact: BootTime,
}

impl Daemon {
    pub fn next_wake(&self) -> Option<BootTime> {
        self.model.as_ref()?.next_wake()
    }

    pub fn gates(&self) -> Option<Vec<Gate>> {
        Some(self.model.as_ref()?.drain.as_ref()?.gates())
    }
}

impl Simulation {
    pub fn crash(&mut self) {
        let Some(mut model) = self.daemon.model.take() else { return };
        // A crash comes between two turns, when all of this has been stored.
        self.daemon.memory = model.state_if_changed().unwrap();
        // What was under way has either happened or never will.
        for (at, happening) in std::mem::take(&mut self.agenda).into_iter().rev() {
            match happening {
                Happening::Perform(life, ticket, task) if self.below(2) == 0 => {
                    self.perform(life, ticket, *task)
                }
                Happening::Perform(..) | Happening::View(_) => {}
                other => self.plan(at, other),
            }
        }
        let at = self.later();
        self.plan(at, Happening::Restart);
    }

    pub fn restart(&mut self) {
        let stored = serde_json::to_string(&self.daemon.memory).unwrap();
        let [reserve, leftover_grace] = [12, 2].map(Duration::from_secs);
        let settings = Settings {
            orchestrator: self.machine.kind,
            deadline: DEADLINE,
            reserve,
            leftover_grace,
            ..settings(Selection::default())
        };
        let mut model = Model::new(settings, serde_json::from_str(&stored).unwrap(), self.now);
        if self.machine.kind.is_cluster() {
            model.observe(Observation::Cluster(ClusterEvent::Root("/nomad".into())), self.now);
        }
        self.daemon =
            Daemon { model: Some(model), life: self.daemon.life + 1, ..Daemon::default() };
        self.look_at_bus();
    }

    pub fn set_shutdown(&mut self, begins: bool) {
        self.machine.is_shutting_down = begins;
        for _ in 0..1 + self.below(2) {
            let at = self.later();
            self.plan(at, Happening::Bus);
        }
    }

    pub fn look_at_bus(&mut self) {
        let Some(model) = &mut self.daemon.model else { return };
        let (kind, limit) = (ShutdownKind::Poweroff, Duration::from_secs(900));
        model.has_stop_unit = self.machine.skips_logind;
        self.watch.note_shutdown(self.machine.is_shutting_down, self.now);
        self.turn(Some(match (self.machine.is_shutting_down, self.machine.skips_logind) {
            (false, _) => Observation::NoShutdown,
            (true, false) => Observation::ShutdownBegan { kind, held: true, limit },
            (true, true) => Observation::ShutdownJob(kind),
        }));
    }

    pub fn command(&mut self, command: Command) {
        self.sense();
        if let Some(model) = &mut self.daemon.model
            && model.command(command.clone(), self.now).is_ok()
        {
            self.watch.note_command(&command);
        }
        self.turn(None);
    }

    /// What `release` asks of the daemon, once an operator has unmounted the volume.
    pub fn release(&mut self, number: usize) {
        self.machine.unmount(number);
        self.sense();
        let (Some(model), id) = (&mut self.daemon.model, self.machine.id(number)) else { return };
        self.watch.has_released = true;
        if !self.machine.disks[number].is_stacked {
            model.world.prove(&id, true);
        } else if model.world.volumes.get(&id).is_some()
            && model.release_disks(id.clone(), model.world.now).is_ok()
        {
            self.daemon.releasing = Some(id);
        }
    }

    pub fn unfence(&mut self, number: usize) {
        if let Some(model) = &mut self.daemon.model {
            model.world.put_back(&self.machine.id(number));
        }
    }

    pub fn show(&mut self, view: View) {
        self.turn(Some(Observation::Cluster(ClusterEvent::View(Box::new(view)))));
    }

    pub fn deliver(&mut self, life: u32, ticket: Ticket, result: Result<Done, String>) {
        if life == self.daemon.life {
            self.turn(Some(Observation::Finished(ticket, result)));
        }
    }

    pub fn live(&mut self) {
        if let Some(at) = self.machine.live(self.now)
            && !self.agenda.iter().any(|(other, it)| *other == at && matches!(it, Happening::Tick))
        {
            self.plan(at, Happening::Tick);
        }
        self.turn(None);
        let machine = &self.machine;
        let is_idle = machine.is_announced && machine.disks.iter().all(|it| !it.is_mounted);
        let drain = self.daemon.model.as_ref().and_then(|it| it.drain.as_ref());
        if is_idle
            && drain.is_some_and(|it| {
                it.is_draining() && it.execution.states.confirm == ConfirmState::Awaited
            })
        {
            self.command(Command::Confirm);
        }
    }

    fn sense(&mut self) {
        let (skipped, is_lost) = (self.fault(12).then(|| self.below(2) as usize), self.fault(4));
        let Self { daemon, machine, now, .. } = self;
        let Some(model) = &mut daemon.model else { return };
        let table =
            [0, 1].map(|it| (machine.disks[it].is_mounted, machine.id(it), machine.name(it)));
        if daemon.table.as_ref() != Some(&table) {
            let read = machine.table(*now, skipped);
            self.watch.note_table(&read);
            model.observe(Observation::Mounts(read), *now);
            daemon.table = skipped.is_none().then_some(table);
        }
        let devices: Vec<BlockDevice> =
            machine.disks.iter().flat_map(|disk| disk.devices().cloned()).collect();
        if daemon.devices != devices {
            daemon.devices = devices;
            model.observe(Observation::DisksChanged, *now);
        }
        let processes: Vec<ProcessId> = machine.processes().iter().map(|it| it.id).collect();
        let before = daemon.processes.replace(processes.clone());
        let has_newcomer =
            before.as_ref().is_none_or(|known| processes.iter().any(|it| !known.contains(it)));
        if before.as_ref() != Some(&processes) && (is_lost || has_newcomer) {
            model.world.processes.seed(machine.processes());
        }
        // These may be older than that listing, and so come twice.
        for gone in before.into_iter().flatten().filter(|it| !processes.contains(it)) {
            model.world.processes.apply(gone, Change::Exited);
        }
        if daemon.table.is_none() {
            self.plan(self.now + Duration::from_millis(250), Happening::Tick);
        }
    }

    pub fn turn(&mut self, observation: Option<Observation>) {
        self.sense();
        let Some(model) = &mut self.daemon.model else { return };
        if let Some(observation) = observation {
            model.observe(observation, self.now);
        }
        if let Some(id) = self.daemon.releasing.take().filter(|_| self.is_stormy) {
            match model.world.close_for_release(&id) {
                Ok(Some(disks)) => model.world.prove(&disks, true),
                Ok(None) => self.daemon.releasing = Some(id),
                Err(_) => {}
            }
        }
        let actions = model.actions(self.now);
        for action in actions {
            match action {
                Action::Start(ticket, task) => self.begin(ticket, task),
                // A fact is queued at once, and a worker may be past stopping.
                Action::Cancel(cancelled) => self.agenda.retain(|(_, it)| {
                    !matches!(it, Happening::Perform(_, ticket, task) if *ticket == cancelled
                        && matches!(**task, Task::Restore(_) | Task::Announce { .. }))
                }),
                Action::Report(event) => self.tell(|| event.message),
                Action::DryRun(_) => {}
            }
        }
        self.check();
        self.watch_cluster();
    }

    fn begin(&mut self, ticket: Ticket, task: Box<Task>) {
        self.tell(|| format!("asks for {task:?}"));
        self.check_task(&task);
        let mut at = self.later();
        if matches!(*task, Task::Record { .. }) {
            at = at.max(self.daemon.last_fact + Duration::from_nanos(1));
            self.daemon.last_fact = at;
        }
        self.plan(at, Happening::Perform(self.daemon.life, ticket, task));
    }

    fn watch_cluster(&mut self) {
        let Some(model) = self.daemon.model.as_ref().filter(|_| self.machine.kind.is_cluster())
        else {
            return;
        };
        let view = (!self.machine.is_cut_off).then(|| self.machine.view(model.world.cluster.round));
        if self.daemon.sent.replace(view.clone()) == Some(view.clone()) {
            return;
        }
        let Some(view) = view else {
            self.agenda.retain(|(_, it)| !matches!(it, Happening::View(_)));
            return self.turn(Some(Observation::Cluster(ClusterEvent::Silent("cut off".into()))));
        };
        let at = self.later().max(self.daemon.last_view + Duration::from_nanos(1));
        self.daemon.last_view = at;
        self.plan(at, Happening::View(Box::new(view)));
    }
}
