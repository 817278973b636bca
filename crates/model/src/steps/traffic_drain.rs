//! Takes one workload out of its load balancers, and waits until its requests have ended.

use std::time::Duration;

use facts::drain::DrainMode;
use facts::forced::How;
use facts::gate::GateId;
use facts::text::{Text, listed};

use super::context::Context;
use super::state::{EvictState, TrafficDrain, TrafficState};
use crate::cluster::Eviction;
use crate::event::{Event, EventKind};
use crate::gates::status::GateStatus;
use crate::gates::traffic::{Connections, TrafficReason, WithdrawnFrom};
use crate::task::{Key, Task};
use crate::time::{BootTime, spoken};
use crate::traffic::{Target, Withdrawal, WithdrawalOptions};

/// Returns whether the workload may be signalled.
pub fn advance(target: Target, options: WithdrawalOptions, cx: &mut Context<'_>) -> bool {
    let (id, gate) = (target.id.clone(), GateId::Traffic(target.name.clone()));
    let mut traffic = cx.states.traffic.remove(&id).unwrap_or_default();
    if cx.rules.is_hurried() {
        if traffic.gate.as_ref().is_some_and(GateStatus::is_waiting) {
            cx.force(&target.name, How::TrafficCut);
        }
        traffic.cut_short(TrafficReason::Hurried);
    } else if !traffic.is_over() {
        let reason = withdraw(&mut traffic, &target, options, cx);
        let reason = reason.or_else(|| wait_for_quiet(&mut traffic, target, cx));
        traffic.gate = reason.map(|reason| GateStatus::new(gate, reason));
    }
    let is_over = traffic.is_over();
    cx.states.traffic.insert(id, traffic);
    is_over
}

pub fn take_answer(
    id: &Text,
    options: WithdrawalOptions,
    answer: Withdrawal,
    cx: &mut Context<'_>,
) {
    let Some(traffic) = cx.states.traffic.get_mut(id).filter(|it| it.withdrawn_at().is_none())
    else {
        return;
    };
    let (key, now) = (Key::Traffic(id.clone()), cx.world.now);
    cx.world.tasks.back_off(key.clone(), None, now);
    let last_since = match &mut traffic.state {
        TrafficState::Withdrawing { last, .. } => last.take().map(|(since, _)| since),
        _ => None,
    };
    let refusal = match answer {
        Withdrawal::Needless => {
            let (state, is_out) =
                (TrafficState::Over { withdrawn_at: None }, traffic.is_committed && traffic.is_out);
            return *traffic = TrafficDrain { state, is_out, ..TrafficDrain::default() };
        }
        Withdrawal::Delegated => {
            let state = TrafficState::Over { withdrawn_at: None };
            return *traffic =
                TrafficDrain { state, is_delegated: true, ..TrafficDrain::default() };
        }
        Withdrawal::Made { from, failures } => {
            if failures.is_empty() {
                cx.world.tasks.clear(&key);
                traffic.state = match traffic.state {
                    TrafficState::Withdrawing { began, .. } => {
                        TrafficState::Withdrawn { began, at: now, evidence: None }
                    }
                    _ => TrafficState::Over { withdrawn_at: Some(now) },
                };
            }
            (traffic.from, traffic.failures) = (from, failures);
            // A withdrawal that has not asked the budget says nothing of the refusal.
            if options.budget
                && let Some(state @ EvictState::Refused(_)) = cx.states.evictions.get_mut(id)
            {
                *state = EvictState::Due;
                cx.states.failing.remove(id);
            }
            return;
        }
        Withdrawal::Last(reason) => {
            let state = TrafficState::Withdrawing {
                began: None,
                last: Some((last_since.unwrap_or(now), reason)),
            };
            return *traffic = TrafficDrain { state, ..TrafficDrain::default() };
        }
        Withdrawal::Refused(reason) => Eviction::Refused(reason),
        Withdrawal::Failed(failure) => Eviction::Failed(failure),
        Withdrawal::NoRoom(reason) => Eviction::NoRoom(reason),
    };
    *traffic = TrafficDrain::default();
    cx.states.take_eviction(id, refusal, now);
}

fn withdraw(
    traffic: &mut TrafficDrain,
    target: &Target,
    options: WithdrawalOptions,
    cx: &mut Context<'_>,
) -> Option<TrafficReason> {
    let TrafficState::Withdrawing { began, last } = &mut traffic.state else { return None };
    let (began, last) = (*began.get_or_insert(cx.world.now), last.clone());
    let key = Key::Traffic(target.id.clone());
    let mut failures: Vec<String> =
        traffic.failures.iter().cloned().chain(cx.error(&key)).collect();
    // One that only waits to be asked again, or for its budget's next answer, has not been tried yet.
    let is_refused =
        options.budget && matches!(cx.states.eviction(&target.id), EvictState::Refused(_));
    let is_tried = traffic.is_out && !is_refused || !failures.is_empty();
    if is_tried && is_too_late(began, cx)
        || !failures.is_empty() && has_timed_out(began, target, cx)
    {
        if failures.is_empty() {
            failures.push("its balancers have not answered".to_owned());
        }
        if cx.abort() {
            return Some(TrafficReason::LeftRunning(failures));
        }
        traffic.state =
            TrafficState::Withdrawn { began: Some(began), at: cx.world.now, evidence: None };
        traffic.failures = failures;
        return None;
    }
    let last_since = last.as_ref().map_or(cx.world.now, |(since, _)| *since);
    let options = WithdrawalOptions { last: may_keep_serving(last_since, target, cx), ..options };
    if !cx.world.tasks.is_running(&Key::Serve(target.id.clone())) {
        cx.world.start(Task::Withdraw { target: Box::new(target.clone()), options });
    }
    traffic.is_out |= cx.world.tasks.is_running(&key);
    match failures.is_empty() {
        true => last.map(|(_, reason)| TrafficReason::LastInstance(reason)),
        false => Some(TrafficReason::Retrying(failures)),
    }
}

pub fn wait_for_quiet(
    traffic: &mut TrafficDrain,
    target: Target,
    cx: &mut Context<'_>,
) -> Option<TrafficReason> {
    let TrafficState::Withdrawn { began, at, evidence } = traffic.state.clone() else {
        return None;
    };
    let policy = &target.exposure.policy;
    if traffic.from.is_empty() && traffic.failures.is_empty() && !policy.is_set() {
        traffic.end();
        return None;
    }
    let quiet = policy.quiet.unwrap_or(cx.world.settings.traffic.quiet);
    let from = WithdrawnFrom(traffic.from.clone());
    let seen = match cx.error(&Key::Connections(target.id.clone())) {
        Some(error) => Connections::Unreadable(error),
        None => evidence.clone().map_or(Connections::NotYetCounted, Connections::Counted),
    };
    let mut shortfalls = traffic.failures.clone();
    let reason = match evidence.and_then(|it| it.ending(from.clone(), quiet)) {
        Some(reason) => reason,
        _ if has_timed_out(at, &target, cx) || is_too_late(began.unwrap_or(at), cx) => {
            let waited = Duration::from_secs(cx.world.now.since(at).as_secs());
            shortfalls.push(format!("{seen}, after {}", spoken(waited)));
            TrafficReason::TimeUp(from)
        }
        _ => {
            cx.world.start(Task::Sample(Box::new(target)));
            return Some(TrafficReason::Watching(from, seen));
        }
    };
    traffic.end();
    if !shortfalls.is_empty() {
        let message = format!("{} may lose requests: {}", target.name, listed(shortfalls));
        cx.world.report(Event::new(EventKind::TrafficCut, message));
        cx.force(&target.name, How::TrafficCut);
    }
    Some(reason)
}

fn is_too_late(began: BootTime, cx: &mut Context<'_>) -> bool {
    cx.is_past(cx.rules.schedule.traffic_ends(began))
}

fn has_timed_out(since: BootTime, target: &Target, cx: &mut Context<'_>) -> bool {
    cx.is_past(since + target.exposure.policy.timeout.unwrap_or(cx.world.settings.traffic.timeout))
}

/// Whether the last healthy instance keeps its traffic for now. A cluster makes the replacement only
/// after the stop, so there the wait is short.
fn may_keep_serving(last_since: BootTime, target: &Target, cx: &mut Context<'_>) -> bool {
    if cx.rules.drain_mode == Some(DrainMode::InPlace) || cx.rules.force {
        false
    } else if !target.is_workload && cx.rules.may_abort() {
        true
    } else {
        !(cx.is_past(cx.rules.schedule.must_stop_at())
            || target.is_workload && has_timed_out(last_since, target, cx))
    }
}
