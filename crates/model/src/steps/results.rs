//! Takes the result of a task that a step has started.

use facts::forced::How;

use super::context::Context;
use super::state::{AgentState, CordonState, TrafficState, UnitState};
use super::{agent, copies, surge, survey, traffic_drain, unit};
use crate::cluster::Eviction;
use crate::task::{Done, Key, Task};

pub fn take_result(task: Task, result: Result<Done, String>, cx: &mut Context<'_>) {
    let (key, now) = (task.key(), cx.world.now);
    let done = match result {
        Ok(done) => done,
        Err(error) => {
            cx.states.exclusion.failures += u32::from(key == Key::Exclusion);
            // While the orchestrator cannot even be read, the error says nothing about this workload.
            match &key {
                Key::Evict(id) if cx.world.cluster.fresh().is_some() => {
                    cx.states.note_failure(id, false, now)
                }
                Key::Evict(id) => _ = cx.states.failing.remove(id),
                _ => {}
            }
            return cx.world.tasks.back_off(key, Some(error), now);
        }
    };
    // What these tasks bring about is seen elsewhere. Until it is they are repeated, after a pause.
    let is_repeated = matches!(
        key,
        Key::Kill(_) | Key::Workload(..) | Key::Loop(_) | Key::Evict(_) | Key::Exclusion
    ) || matches!(task, Task::StopUnit { .. })
        || matches!(&done, Done::CopiesLeft(left) if !left.is_empty());
    if is_repeated {
        cx.world.tasks.back_off(key, None, now);
    } else if !matches!(task, Task::Withdraw { .. }) {
        cx.world.tasks.clear(&key);
    }
    match (task, done) {
        (Task::Survey(_), Done::Surveyed(found)) => survey::take_survey(*found, cx),
        (Task::FindCopies(subject), Done::Copies(found)) => {
            copies::take_found(subject.storage.id, found, cx)
        }
        (Task::UnmountCopies(id, asked), Done::CopiesLeft(left)) => {
            copies::take_unmounted(id, &asked, &left, cx)
        }
        (Task::Diagnose { .. }, Done::Diagnosed(stalls)) => cx.states.diagnosis.stalls = stalls,
        (Task::Announce { .. }, _) => cx.states.cordon = CordonState::Done,
        (Task::Exclude { .. }, Done::Evicted(Eviction::Refused(reason))) => {
            cx.states.exclusion.refusal = Some(reason)
        }
        (Task::Surge { workload, .. }, Done::Surged(answer)) => {
            surge::take_answer(workload, answer, cx)
        }
        (Task::Withdraw { target, options }, Done::Withdrawn(answer)) => {
            traffic_drain::take_answer(&target.id, options, answer, cx)
        }
        (Task::Sample(target), Done::Sampled(sample)) => {
            let state = cx.states.traffic.get_mut(&target.id).map(|it| &mut it.state);
            if let Some(TrafficState::Withdrawn { evidence, .. }) = state {
                evidence.get_or_insert_default().take(sample);
            }
        }
        (Task::HandBack(key) | Task::SkipDelay { key, .. }, _) => {
            _ = cx.states.traffic_settled.insert(key)
        }
        (Task::Evict { workload, name, .. }, Done::Evicted(answer)) => {
            if answer == Eviction::Overridden {
                cx.force(&name, How::BudgetOverridden);
            }
            cx.states.take_eviction(&workload, answer, now);
        }
        (Task::StopAgent { unit, .. }, done) => {
            if matches!(done, Done::Killed) {
                cx.force(&unit, How::Killed);
            }
            let youngest = agent::youngest_process(cx.world);
            cx.states.agent = match cx.states.agent {
                AgentState::Left { .. } => AgentState::Left { youngest },
                _ => AgentState::Stopped { youngest },
            };
        }
        (Task::InspectUnit(name, _), Done::Inspected(unit)) => {
            cx.undo.take_unit(name.clone(), (*unit).clone());
            cx.scope.take_unit(name.clone(), *unit);
            cx.states.units.insert(name, UnitState::Stopping);
        }
        (Task::StopUnit { unit, .. }, done) => {
            if matches!(done, Done::Killed) {
                cx.force(&unit::title(&unit, cx), How::Killed);
            }
            cx.states.units.insert(unit, UnitState::Stopped);
        }
        _ => {}
    }
}
