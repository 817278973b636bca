//! Finds out why the volumes that a drain waits for have stopped taking requests, if they have.

use std::time::Duration;

use facts::gate::GateId;

use super::context::Context;
use crate::gates::status::{GateStatus, Reason};
use crate::storage::inspection::Subject;
use crate::storage::volume::Volume;
use crate::task::Task;

/// A drain that ends sooner than this looks at nothing.
const PERIOD: Duration = Duration::from_secs(5);

/// Adds what is known to the volumes' gates, and has it looked at again from time to time.
pub fn explain(gates: &mut [GateStatus], cx: &mut Context<'_>) {
    let mut waiting: Vec<&Volume> = Vec::new();
    for gate in gates.iter_mut().filter(|it| it.is_waiting()) {
        if let (GateId::Volume(id), Reason::Volume(reason)) = (&gate.id, &mut gate.reason) {
            reason.stall = cx.states.diagnosis.stalls.get(id).cloned();
            waiting.extend(cx.world.volumes.get(id));
        }
    }
    let due = cx.states.diagnosis.made.unwrap_or(cx.rules.schedule.started) + PERIOD;
    let is_due = due <= cx.world.now;
    let has_any = !waiting.is_empty();
    let subjects: Vec<Subject> =
        waiting.into_iter().filter(|_| is_due).map(Volume::subject).collect();
    if has_any && cx.is_past(due) {
        cx.states.diagnosis.made = Some(cx.world.now);
        let unmounted = cx.undo.mounts.iter().map(|it| it.mount.clone()).collect();
        cx.world.start(Task::Diagnose { subjects, unmounted });
        cx.is_past(cx.world.now + PERIOD);
    }
}
