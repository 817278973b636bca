//! The step that stops a systemd unit.

use facts::gate::GateId;
use facts::process::ProcessId;
use facts::text::Text;

use super::context::{Context, Waits};
use super::leftovers;
use super::process_index::leaders;
use super::state::UnitState;
use crate::gates::explain::ProcessName;
use crate::gates::status::GateStatus;
use crate::gates::workloads::UnitReason;
use crate::process::Process;
use crate::task::{Key, Task};

pub fn run(unit: &Text, waits: &Waits<'_>, cx: &mut Context<'_>) -> GateStatus {
    GateStatus::new(GateId::Stop(unit.clone()), stop(unit, waits, cx))
}

pub fn is_done(unit: &Text, cx: &Context<'_>) -> bool {
    cx.states.unit(unit) == UnitState::Stopped && cx.world.processes.of_unit(unit).next().is_none()
}

fn stop(unit: &Text, waits: &Waits<'_>, cx: &mut Context<'_>) -> UnitReason {
    let processes: Vec<&Process> = cx.world.processes.of_unit(unit).collect();
    let alive: Vec<ProcessId> = processes.iter().map(|process| process.id()).collect();
    let names: Vec<ProcessName> = leaders(processes).into_iter().map(ProcessName::from).collect();
    let state = *cx.states.units.entry(unit.clone()).or_default();
    let triggers = cx.undo.units.get(unit).map(|it| it.triggers.clone()).unwrap_or_default();
    let stop = Task::StopUnit { unit: unit.clone(), triggers };

    let is_out_of_time = cx.rules.schedule.kill.is_some_and(|at| at <= cx.world.now);
    if is_out_of_time && !alive.is_empty() && state != UnitState::Found {
        cx.world.start(Task::KillUnit(unit.clone()));
    }
    match state {
        UnitState::Found => cx.world.start(Task::InspectUnit(unit.clone())),
        UnitState::Stopping if waits.any() => return UnitReason::After(waits.names(cx)),
        UnitState::Stopping => cx.world.start(stop),
        UnitState::Stopped if alive.is_empty() => return UnitReason::Stopped,
        UnitState::Stopped => {
            // Something may have started it again. If not, this does nothing.
            cx.world.start(stop);
            // KillMode=process leaves these on purpose, but no process outlasts a shutdown.
            alive.into_iter().for_each(|process| leftovers::signal(process, cx));
            return UnitReason::Outlived(names);
        }
    }
    cx.error(&Key::Unit(unit.clone())).map_or(UnitReason::Stopping(names), UnitReason::Retrying)
}
