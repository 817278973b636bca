//! The gates, and the pass over them that moves a drain forward.

use facts::drain::Outcome;
use facts::gate::{Gate, GateState, PUBLISH};

use super::Drain;
use crate::event::{Event, EventKind};
use crate::settings::OrchestratorKind;
use crate::storage::volume::Volume;
use crate::task::{Key, Task};
use crate::world::World;

pub(super) fn waiting(detail: impl Into<String>) -> (GateState, String) {
    (GateState::Waiting, detail.into())
}

pub(super) fn passed(detail: impl Into<String>) -> (GateState, String) {
    (GateState::Passed, detail.into())
}

pub(super) fn failed(detail: impl Into<String>) -> (GateState, String) {
    (GateState::Failed, detail.into())
}

impl Drain {
    /// Starts what each gate needs. Returns the outcome once there is one.
    pub(super) fn pass_gates(&mut self, world: &mut World) -> Option<Outcome> {
        let mut gates = self.look(world);
        let is_settled = !gates.iter().any(Gate::is_waiting) && !self.migration.aborted;
        if self.closing_since.is_none() && is_settled {
            // An early volume may have been taken up again, out of sight, while a late one was
            // waited for. Looking again proves the early ones afresh.
            self.closing_since = Some(world.now);
            self.disks.is_fencing = self.authorises_detach() && !gates.iter().any(Gate::blocks);
            gates = self.look(world);
        }
        let outcome = if self.migration.aborted {
            Some(Outcome::Aborted)
        } else if gates.iter().any(Gate::is_waiting) || !world.volumes.in_sync {
            (world.now >= self.budget.deadline).then_some(Outcome::Deadline)
        } else if gates.iter().any(Gate::blocks) {
            Some(Outcome::Incomplete)
        } else {
            Some(Outcome::Drained)
        };
        // A gate that is really waiting again, not just for that proof, starts the closing over.
        let stopping = |gate: &Gate| gate.is_waiting() && !gate.name.starts_with("volume:");
        if self.has_work_left(world) || gates.iter().any(stopping) || !world.volumes.in_sync {
            self.closing_since = None;
        }
        for gate in &gates {
            if !self.gates.contains(gate) {
                announce(gate, world);
            }
        }
        gates.push(Gate::new(PUBLISH, waiting("waits for the other gates")));
        self.gates = gates;
        outcome
    }

    pub(super) fn set_publish_gate(&mut self, state: (GateState, String)) {
        self.gates.retain(|gate| gate.name != PUBLISH);
        self.gates.push(Gate::new(PUBLISH, state));
    }

    /// Whether the daemon stops units and unmounts their volumes itself.
    pub(super) fn acts(&self, world: &World) -> bool {
        world.settings.orchestrator != OrchestratorKind::External
            || self.budget.is_hurried()
            || self.is_in_place()
    }

    fn look(&mut self, world: &mut World) -> Vec<Gate> {
        self.take_up_disks(world);
        let mut gates = match world.settings.orchestrator.is_cluster() {
            true => self.look_in_cluster(world),
            false => self.look_alone(world),
        };
        self.add_gates_left_in_use(&mut gates);
        gates
    }

    fn look_alone(&mut self, world: &mut World) -> Vec<Gate> {
        self.migration.wake = None;
        let traffic = self.unit_traffic_gates(world);
        let mut gates = vec![Gate::new("cordon", self.cordon(world))];
        gates.extend(traffic);
        let mut ready = !gates.iter().any(Gate::is_waiting) && !self.migration.aborted;
        if world.settings.orchestrator == OrchestratorKind::External && !self.is_in_place() {
            let confirm = Gate::new("confirm", self.confirmation());
            ready &= !confirm.is_waiting();
            gates.push(confirm);
        }
        if ready && self.acts(world) {
            gates.extend(self.stop_gates(world));
        }
        let early =
            |volume: &Volume, _: &World| (!ready).then(|| format!("is {}", volume.verdict.word()));
        gates.extend(self.volume_gates(|_| true, early, world));
        gates
    }

    pub(super) fn cordon(&mut self, world: &mut World) -> (GateState, String) {
        if !world.volumes.in_sync && !self.surveyed {
            return waiting("the mount table keeps changing while it is read");
        }
        // Without a survey, the drain can still free what nobody uses.
        let given_up = !self.surveyed && world.tasks.failures(&Key::Survey) >= 2;
        if !self.surveyed || self.survey_again {
            world.start(Task::Survey(world.subjects()));
        }
        if !self.surveyed && !given_up {
            return waiting("looking for the volumes' users");
        }
        let external = world.settings.orchestrator == OrchestratorKind::External;
        if external && !self.announced && !self.is_in_place() {
            if self.traffic.are_units_leaving() {
                return waiting("the orchestrator is told once the traffic has left");
            }
            self.undo.announced = true;
            let (volumes, _) = self.reports(world);
            let left = self.budget.deadline.since(world.now);
            world.start(Task::Announce {
                trigger: self.trigger,
                drain_mode: self.drain_mode,
                left,
                volumes,
            });
            if !self.confirmed && !self.budget.is_hurried() {
                return waiting(match world.tasks.error(&Key::Announce) {
                    Some(error) => format!("cannot tell the orchestrator, trying again: {error}"),
                    None => "telling the orchestrator".to_owned(),
                });
            }
        }
        match world.tasks.error(&Key::Survey).filter(|_| given_up) {
            Some(error) => failed(format!("cannot look for the volumes' users: {error}")),
            None => passed(match self.volumes(world).filter(|it| !it.is_disks).count() {
                1 => "1 volume to free".to_owned(),
                count => format!("{count} volumes to free"),
            }),
        }
    }

    fn confirmation(&self) -> (GateState, String) {
        if self.confirmed {
            passed("the orchestrator has confirmed")
        } else if self.budget.is_hurried() {
            passed("skipped by hurry")
        } else {
            waiting("waiting for the orchestrator to run `node-watcher confirm`")
        }
    }
}

fn announce(gate: &Gate, world: &mut World) {
    let kind = match gate.state {
        GateState::Waiting => EventKind::GateWaiting,
        GateState::Passed => EventKind::GatePassed,
        GateState::Failed => EventKind::GateFailed,
    };
    let Gate { name, state, detail } = gate;
    let mut event = Event::new(kind, format!("Gate {name} {state}: {detail}"));
    let id = name.strip_prefix("volume:");
    let mut volumes = world.volumes.iter();
    if let Some(volume) = id.and_then(|id| volumes.find(|it| it.storage.id.to_string() == id)) {
        event = event.about(&volume.report());
    }
    drop(volumes);
    world.report(Event { gate: Some(name.clone()), ..event });
}
