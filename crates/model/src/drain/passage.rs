//! One workload's way out of its load balancers: the `traffic` gate.

use std::time::Duration;

use facts::drain::DrainMode;
use facts::gate::{Gate, GateState};
use facts::text::{Text, listed};
use serde::{Deserialize, Serialize};

use super::Drain;
use super::gates::{failed, passed, waiting};
use crate::cluster::Eviction;
use crate::event::{Event, EventKind};
use crate::task::{Key, Task};
use crate::time::{BootTime, spoken};
use crate::traffic::{Evidence, Sample, Target, Withdrawal, WithdrawalOptions};
use crate::world::World;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Passage {
    /// None if there was nothing to tell of.
    pub gate: Option<Gate>,
    /// Some balancer may have been told. While that is so, nothing is put back.
    pub out: bool,
    /// Its workload is being stopped.
    pub committed: bool,
    pub over: bool,
    /// When every balancer had answered, or had been given up on.
    pub withdrawn: Option<BootTime>,
    pub from: Vec<String>,
    failures: Vec<String>,
    /// When the attempt to withdraw it began.
    began: Option<BootTime>,
    /// Since when it has been the last healthy instance, and who says so.
    last: Option<(BootTime, String)>,
    pub evidence: Option<Evidence>,
    /// Since when the orchestrator has refused to stop it, although it is withdrawn.
    pub stuck_since: Option<BootTime>,
}

impl Passage {
    pub fn withdrawn_at(now: BootTime) -> Self {
        Self { withdrawn: Some(now), ..Self::default() }
    }

    /// A proxy may have been reloaded since.
    pub fn again(&self) -> Self {
        Self { out: self.out, committed: self.committed, ..Self::default() }
    }

    pub fn end(&mut self, detail: &str) {
        if let Some(gate) = self.gate.as_mut().filter(|gate| gate.is_waiting()) {
            (gate.state, gate.detail) = passed(detail);
        }
        self.over = true;
    }
}

impl Drain {
    pub fn withdrawal_answered(&mut self, id: &Text, answer: Withdrawal, world: &mut World) {
        let passage = self.traffic.passages.get_mut(id);
        let Some(passage) = passage.filter(|it| it.withdrawn.is_none()) else { return };
        let key = Key::Traffic(id.clone());
        world.tasks.back_off(key.clone(), None, world.now);
        let last = passage.last.take();
        match answer {
            Withdrawal::Needless => {
                let out = passage.committed && passage.out;
                *passage = Passage { over: true, out, ..Passage::default() };
            }
            Withdrawal::Made { from, failures } => {
                if failures.is_empty() {
                    world.tasks.clear(&key);
                    passage.withdrawn = Some(world.now);
                }
                (passage.from, passage.failures) = (from, failures);
                self.forget_refusal(id);
            }
            Withdrawal::Last(reason) => {
                let since = last.map_or(world.now, |(since, _)| since);
                *passage = Passage { last: Some((since, reason)), ..Passage::default() };
            }
            Withdrawal::Refused(reason) => {
                *passage = Passage::default();
                self.eviction_answered(id, Eviction::Refused(reason));
            }
            Withdrawal::NoRoom(reason) => {
                *passage = Passage::default();
                self.eviction_answered(id, Eviction::NoRoom(reason));
            }
        }
    }

    pub fn traffic_sampled(&mut self, id: &Text, sample: Sample) {
        if let Some(passage) = self.traffic.passages.get_mut(id).filter(|it| it.withdrawn.is_some())
        {
            passage.evidence.get_or_insert_default().take(sample);
        }
    }

    /// Moves the step on. Returns whether the workload may be signalled.
    pub(super) fn pass_traffic(
        &mut self,
        target: Target,
        options: WithdrawalOptions,
        world: &mut World,
    ) -> bool {
        let (id, name) = (target.id.clone(), format!("traffic:{}", target.name));
        let mut passage = self.traffic.passages.remove(&id).unwrap_or_default();
        if self.budget.is_hurried() {
            passage.end("skipped by hurry");
        } else if !passage.over {
            let mut state = None;
            if passage.withdrawn.is_none() {
                state = self.withdraw(&mut passage, &target, options, world);
            }
            if passage.withdrawn.is_some() {
                state = self.wait_for_quiet(&mut passage, target, world);
            }
            passage.gate = state.map(|state| Gate::new(name, state));
        }
        let over = passage.over;
        self.traffic.passages.insert(id, passage);
        over
    }

    /// When workloads have to stop, whoever is left to serve.
    fn must_stop(&self) -> BootTime {
        let half = self.budget.started + self.budget.deadline.since(self.budget.started) / 2;
        self.budget.force_at.unwrap_or(half)
    }

    /// Whatever a workload is allowed, most of the time that is left is kept for stopping it.
    fn is_too_late(&mut self, began: BootTime, world: &World) -> bool {
        let late = self.must_stop().max(began);
        self.migration.is_past(late + self.budget.deadline.since(late) / 4, world.now)
    }

    fn has_run_out(&mut self, since: BootTime, target: &Target, world: &World) -> bool {
        let allowed = target.exposure.policy.timeout.unwrap_or(world.settings.traffic.timeout);
        self.migration.is_past(since + allowed, world.now)
    }

    /// A cluster makes the replacement only after the stop, so there the wait is short.
    fn may_keep_serving(&mut self, passage: &Passage, target: &Target, world: &World) -> bool {
        let since = passage.last.as_ref().map_or(world.now, |(since, _)| *since);
        if self.drain_mode == Some(DrainMode::InPlace) || self.migration.forced {
            false
        } else if !target.is_workload && self.may_abort() {
            true
        } else {
            !(self.migration.is_past(self.must_stop(), world.now)
                || target.is_workload && self.has_run_out(since, target, world))
        }
    }

    fn withdraw(
        &mut self,
        passage: &mut Passage,
        target: &Target,
        options: WithdrawalOptions,
        world: &mut World,
    ) -> Option<(GateState, String)> {
        let key = Key::Traffic(target.id.clone());
        let mut failures = passage.failures.clone();
        failures.extend(world.tasks.error(&key).map(str::to_owned));
        let began = *passage.began.get_or_insert(world.now);
        // One that only waits to be asked again has not been tried yet.
        let is_tried = passage.out || !failures.is_empty();
        if is_tried && self.is_too_late(began, world)
            || !failures.is_empty() && self.has_run_out(began, target, world)
        {
            if failures.is_empty() {
                failures.push("its balancers have not answered".to_owned());
            }
            if self.may_abort() {
                self.migration.aborted = true;
                return Some(failed(format!("is left running: {}", listed(failures))));
            }
            (passage.failures, passage.withdrawn) = (failures, Some(world.now));
            return None;
        }
        let options =
            WithdrawalOptions { last: self.may_keep_serving(passage, target, world), ..options };
        if !world.tasks.is_running(&Key::Serve(target.id.clone())) {
            world.start(Task::Withdraw { target: Box::new(target.clone()), options });
        }
        passage.out |= world.tasks.is_running(&key);
        match &passage.last {
            _ if !failures.is_empty() => {
                Some(waiting(format!("cannot be withdrawn, trying again: {}", listed(failures))))
            }
            Some((_, reason)) => Some(waiting(format!("keeps its traffic: {reason}"))),
            None => None,
        }
    }

    pub(super) fn wait_for_quiet(
        &mut self,
        passage: &mut Passage,
        target: Target,
        world: &mut World,
    ) -> Option<(GateState, String)> {
        let (since, policy) = (passage.withdrawn?, &target.exposure.policy);
        if passage.from.is_empty() && passage.failures.is_empty() && !policy.is_set() {
            passage.over = true;
            return None;
        }
        let quiet = policy.quiet.unwrap_or(world.settings.traffic.quiet);
        let out = match passage.from.as_slice() {
            [] => String::new(),
            from => format!("is out of {}; ", listed(from)),
        };
        let key = Key::Connections(target.id.clone());
        let seen = match (world.tasks.error(&key), &passage.evidence) {
            (Some(error), _) => format!("its connections cannot be seen: {error}"),
            (None, Some(evidence)) => evidence.to_string(),
            (None, None) => "counting its connections".to_owned(),
        };
        let mut shortfalls = passage.failures.clone();
        let ending = match &passage.evidence {
            Some(it) if it.done => "it says that it is done".to_owned(),
            Some(it) if it.busy == 0 && it.quiet >= quiet => {
                format!("no request for {}, and none unanswered", spoken(quiet))
            }
            _ if self.has_run_out(since, &target, world)
                || self.is_too_late(passage.began.unwrap_or(since), world) =>
            {
                let waited = Duration::from_secs(world.now.since(since).as_secs());
                shortfalls.push(format!("{seen}, after {}", spoken(waited)));
                "its time is up".to_owned()
            }
            _ => {
                world.start(Task::Sample(Box::new(target)));
                return Some(waiting(format!("{out}{seen}")));
            }
        };
        passage.over = true;
        // The gate passes all the same: a lost request is no reason to keep a volume attached.
        if !shortfalls.is_empty() {
            let message = format!("{} may lose requests: {}", target.name, listed(shortfalls));
            world.report(Event::new(EventKind::TrafficCut, message));
        }
        Some(passed(format!("{out}{ending}")))
    }
}
