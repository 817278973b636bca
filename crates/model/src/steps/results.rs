//! Takes the result of a task that a step has started.

use super::context::Context;
use super::state::{AgentState, CordonState, TrafficState, UnitState};
use super::{agent, survey, traffic_drain};
use crate::cluster::Eviction;
use crate::task::{Done, Key, Task};

pub fn take_result(task: Task, result: Result<Done, String>, cx: &mut Context<'_>) {
    let (key, now) = (task.key(), cx.world.now);
    let done = match result {
        Ok(done) => done,
        Err(error) => {
            cx.states.exclusion.failures += u32::from(key == Key::Exclusion);
            return cx.world.tasks.back_off(key, Some(error), now);
        }
    };
    // What these tasks bring about is seen elsewhere. Until it is they are repeated, after a pause.
    let is_repeated = matches!(
        key,
        Key::Kill(_) | Key::Workload(..) | Key::Loop(_) | Key::Evict(_) | Key::Exclusion
    ) || matches!(task, Task::StopUnit { .. });
    if is_repeated {
        cx.world.tasks.back_off(key, None, now);
    } else if !matches!(task, Task::Withdraw { .. }) {
        cx.world.tasks.clear(&key);
    }
    match (task, done) {
        (Task::Survey(_), Done::Surveyed(found)) => survey::take_survey(found, cx),
        (Task::Announce { .. }, _) => cx.states.cordon = CordonState::Done,
        (Task::Exclude { .. }, Done::Evicted(Eviction::Refused(reason))) => {
            cx.states.exclusion.refusal = Some(reason)
        }
        (Task::Withdraw { target, .. }, Done::Withdrawn(answer)) => {
            traffic_drain::take_answer(&target.id, answer, cx)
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
        (Task::Evict { workload, .. }, Done::Evicted(answer)) => {
            if let Some(state) = cx.states.evictions.get_mut(&workload) {
                state.take_answer(answer);
            }
        }
        (Task::StopAgent { .. }, _) => {
            let youngest = agent::youngest_process(cx.world);
            cx.states.agent = match cx.states.agent {
                AgentState::Left { .. } => AgentState::Left { youngest },
                _ => AgentState::Stopped { youngest },
            };
        }
        (Task::InspectUnit(name), Done::Inspected(unit)) => {
            // A unit that is found a second time may be inactive only because of this drain.
            let is_active = unit.active;
            cx.undo.units.entry(name.clone()).or_insert(unit).active |= is_active;
            cx.states.units.insert(name, UnitState::Stopping);
        }
        (Task::StopUnit { unit, .. }, _) => _ = cx.states.units.insert(unit, UnitState::Stopped),
        _ => {}
    }
}
