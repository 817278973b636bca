//! The step that has a unit stopped by its owner.

use facts::forced::How;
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
use crate::plan::step::Dependency;
use crate::process::Process;
use crate::task::{Key, Task};
use crate::unit::Unit;

pub fn run(unit: &Text, waits: &Waits<'_>, cx: &mut Context<'_>) -> GateStatus {
    GateStatus::new(GateId::Stop(unit.clone()), stop(unit, waits, cx))
}

pub fn is_done(unit: &Text, cx: &Context<'_>) -> bool {
    cx.states.unit(unit) == UnitState::Stopped && processes(unit, cx).next().is_none()
}

/// A container's cgroup may not say whose it is, so its init counts too.
fn processes<'a>(unit: &'a Text, cx: &'a Context<'_>) -> impl Iterator<Item = &'a Process> {
    let init = cx.scope.units.get(unit).and_then(Unit::container).map(|it| it.init);
    let is_its = move |it: &&Process| {
        Some(it.id()) == init || it.workload.as_ref().is_some_and(|own| own.is_in(unit))
    };
    cx.world.processes.iter().filter(is_its)
}

/// Its name, or for a container, what its runtime calls it.
pub fn title(unit: &Text, cx: &Context<'_>) -> Text {
    let container = cx.scope.units.get(unit).and_then(Unit::container);
    container
        .map_or_else(|| unit.clone(), |it| Text::new([b"container ", it.name.as_bytes()].concat()))
}

fn stop(unit: &Text, waits: &Waits<'_>, cx: &mut Context<'_>) -> UnitReason {
    let processes: Vec<&Process> = processes(unit, cx).collect();
    let alive: Vec<ProcessId> = processes.iter().map(|process| process.id()).collect();
    let names: Vec<ProcessName> = leaders(processes).into_iter().map(ProcessName::from).collect();
    let state = *cx.states.units.entry(unit.clone()).or_default();
    let known = cx.scope.units.get(unit).cloned();
    let Unit { owner, sockets, .. } = known.clone().unwrap_or_default();
    let stop = Task::StopUnit { unit: unit.clone(), owner: owner.clone(), sockets };
    let is_out_of_time = cx.rules.schedule.kill.is_some_and(|at| at <= cx.world.now)
        || cx.rules.kills_units && cx.is_last_resort();
    // An unmount may be writing back through it.
    let still_serves = waits.0.iter().any(|it| matches!(it, Dependency::Unmounted(_)));
    if is_out_of_time && !still_serves && !alive.is_empty() && state != UnitState::Found {
        cx.world.start(Task::KillUnit(unit.clone(), owner));
        cx.force(&title(unit, cx), How::Killed);
    }
    match state {
        UnitState::Found => cx.world.start(Task::InspectUnit(unit.clone(), known.map(Box::new))),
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
