//! The part of an eviction that starts the new instance first, and sees the count go back.
//!
//! The orchestrator keeps the record of a surge, so none of this is stored: a new daemon asks again.

use std::time::Duration;

use facts::gate::{GateId, GateState};
use facts::text::Text;

use super::context::Context;
use super::handover;
use crate::cluster::{ClusterWorkload, Replacement};
use crate::gates::explain::Explain;
use crate::gates::status::GateStatus;
use crate::gates::surge::SurgeReason;
use crate::surge::Surge;
use crate::task::{Key, Task};
use crate::time::BootTime;

/// The pause between two looks at a surge.
const PACE: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, Default)]
pub struct SurgeState {
    answer: Option<Surge>,
    /// Since when the new instance has not been on its way.
    stalled_since: Option<BootTime>,
    /// How the wait for the new instance has ended.
    ending: Option<SurgeReason>,
}

impl SurgeState {
    pub fn has_new_instance(&self) -> bool {
        matches!(self.ending, Some(SurgeReason::Healthy(_)))
    }

    /// A new instance that will not come is not wanted: a raised count would have the budget of a
    /// Nomad group wait for it.
    pub fn is_wanted(&self) -> bool {
        let is_coming = matches!(self.answer, Some(Surge::UnderWay(Replacement::Starting(_))));
        self.ending.is_none() || self.has_new_instance() || is_coming
    }

    fn is_impossible(&self) -> bool {
        matches!(self.ending, Some(SurgeReason::Impossible(_)))
    }

    fn new_instance(&self, error: Option<String>) -> Replacement {
        match (error, &self.answer) {
            (_, Some(Surge::UnderWay(state @ Replacement::Healthy(_)))) => state.clone(),
            (Some(error), _) => Replacement::Failing(format!("it cannot be asked for: {error}")),
            (_, Some(Surge::UnderWay(state))) => state.clone(),
            _ => Replacement::None,
        }
    }
}

/// Returns whether the old instance may be withdrawn and stopped.
pub fn start_first(workload: &ClusterWorkload, force: bool, cx: &mut Context<'_>) -> bool {
    if !workload.surges {
        return true;
    }
    let mut state = cx.states.surges.remove(&workload.id).unwrap_or_default();
    // The stop may have to wait for other things, and the new instance may fail meanwhile.
    let is_open = |state: &SurgeState| state.ending.is_none() || state.has_new_instance();
    if is_open(&state) && !is_evicting(&workload.id, cx) {
        state.ending = ending(workload, &mut state, force, cx);
        if is_open(&state) {
            ask(workload, true, cx);
        }
    }
    let may_stop = state.ending.as_ref().is_some_and(|it| it.state() == GateState::Passed);
    cx.states.surges.insert(workload.id.clone(), state);
    may_stop
}

fn is_evicting(id: &Text, cx: &Context<'_>) -> bool {
    cx.world.tasks.is_running(&Key::Evict(id.clone()))
}

fn ending(
    workload: &ClusterWorkload,
    state: &mut SurgeState,
    force: bool,
    cx: &mut Context<'_>,
) -> Option<SurgeReason> {
    let new = state.new_instance(cx.error(&Key::Surge(workload.id.clone())));
    let timeout = match new {
        // The machine is going anyway, and an autoscaler seldom makes room in its time.
        Replacement::Unplaceable(_) if cx.rules.must_finish() => Some(cx.host().error_timeout()),
        _ => handover::timeout_of(&new, cx),
    };
    state.stalled_since = timeout.map(|_| state.stalled_since.unwrap_or(cx.world.now));
    let has_stalled = state.stalled_since.zip(timeout).is_some_and(|(at, it)| cx.is_past(at + it));
    let latest = match cx.rules.must_finish() {
        true => cx.host().latest_start(workload),
        false => cx.rules.schedule.deadline,
    };
    let problem = match (&workload.pinned, &state.answer, &new) {
        (Some(why), None, _) | (_, Some(Surge::Impossible(why)), _) => {
            return Some(SurgeReason::Impossible(why.clone()));
        }
        (.., Replacement::Healthy(how)) => return Some(SurgeReason::Healthy(how.clone())),
        (_, Some(Surge::NoRoom(why)), _) => {
            format!("there is no room for one more instance: {why}")
        }
        _ if has_stalled || force || cx.is_past(latest) => {
            new.account().unwrap_or("there is no time for one more instance").to_owned()
        }
        _ => return None,
    };
    Some(if cx.abort() { SurgeReason::Failed(problem) } else { SurgeReason::GivenUp(problem) })
}

pub fn gate(workload: &ClusterWorkload, cx: &mut Context<'_>) -> Option<GateStatus> {
    let error = cx.error(&Key::Surge(workload.id.clone()));
    let state = cx.states.surges.get(&workload.id).cloned();
    let reason = match state {
        None if !workload.surges => return None,
        Some(state) if state.is_impossible() || cx.scope.takeover.is_some() => state.ending?,
        _ if cx.scope.takeover.is_some() => return None,
        state if cx.states.is_stopping(workload) => {
            count_goes_back(workload, state.unwrap_or_default(), error, cx)?
        }
        None => return None,
        Some(SurgeState { ending: Some(ending), .. }) => ending,
        Some(state) => match state.new_instance(error).account() {
            Some(account) => SurgeReason::Starting(account.to_owned()),
            None => SurgeReason::Asking,
        },
    };
    Some(GateStatus::new(GateId::Surge(workload.name.clone()), reason))
}

fn count_goes_back(
    workload: &ClusterWorkload,
    state: SurgeState,
    error: Option<String>,
    cx: &mut Context<'_>,
) -> Option<SurgeReason> {
    let account = match &state.answer {
        Some(Surge::None) if state.has_new_instance() => return Some(SurgeReason::Returned),
        Some(Surge::None) => return state.ending,
        Some(Surge::Returning(account)) => account.clone(),
        _ => error.unwrap_or_else(|| "the old instance is stopping".to_owned()),
    };
    let too_late = cx.rules.schedule.traffic_ends(cx.rules.schedule.started);
    if cx.rules.must_finish() && cx.is_past(too_late) {
        return Some(SurgeReason::NotReturned(account));
    }
    ask(workload, false, cx);
    Some(SurgeReason::Returning(account))
}

fn ask(workload: &ClusterWorkload, begin: bool, cx: &mut Context<'_>) {
    let time_left = begin.then(|| cx.rules.schedule.deadline.since(cx.world.now));
    cx.world.start(Task::Surge {
        workload: workload.id.clone(),
        name: workload.name.clone(),
        time_left,
    });
}

pub fn take_answer(id: Text, answer: Surge, cx: &mut Context<'_>) {
    cx.world.tasks.rest(Key::Surge(id.clone()), cx.world.now + PACE);
    cx.states.surges.entry(id).or_default().answer = Some(answer);
}
