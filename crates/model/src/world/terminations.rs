//! Takes the traffic from a workload that someone else stops, and says when it may be signalled.
//!
//! Kubernetes's controller holds a pod's deletion until this says so. Nomad waits out a
//! `shutdown_delay`, which this ends. None of it is stored: a new daemon begins the wait again.

use std::collections::BTreeSet;
use std::time::Duration;

use facts::process::ProcessId;
use facts::text::{Text, listed};
use facts::workload::WorkloadKind;

use super::state::World;
use crate::cluster::{ClusterWorkload, Life};
use crate::event::{Event, EventKind};
use crate::gates::traffic::{Connections, TrafficReason, WithdrawnFrom};
use crate::plan::schedule::Schedule;
use crate::process::Process;
use crate::task::{Done, Key, Task, TerminationStep};
use crate::time::{BootTime, spoken};
use crate::traffic::{Evidence, Target, Withdrawal};

/// How often the controller hears that a held pod is still being watched.
const HEARTBEAT: Duration = Duration::from_secs(2);
const ATTEMPTS: u32 = 3;

#[derive(Clone, Debug)]
pub struct Termination {
    workload: ClusterWorkload,
    began: BootTime,
    /// The containers that are an allocation's tasks. None until they have been looked for.
    containers: Option<BTreeSet<Text>>,
    state: State,
    /// The balancers that have withdrawn it, and why the others have not.
    from: Vec<String>,
    failures: Vec<String>,
    /// The orchestrator knows that the wait is over.
    is_reported: bool,
    wake: Option<BootTime>,
}

#[derive(Clone, Debug)]
enum State {
    Withdrawing,
    Watching {
        since: BootTime,
        evidence: Option<Evidence>,
    },
    /// None if there was nothing to wait for.
    Over(Option<TrafficReason>),
}

/// What a drain that is under way has to say about one workload's traffic.
#[derive(Clone, Copy, Default)]
pub struct DrainInterest {
    /// The drain has had it told to stop.
    pub stops_it: bool,
    /// The drain has withdrawn it, and has waited.
    pub has_waited: bool,
    /// Set if the drain has to finish.
    pub schedule: Option<Schedule>,
}

impl Termination {
    /// What a drain's `traffic` gate shows of a pod that the controller holds.
    pub fn reason(&self) -> Option<TrafficReason> {
        let reason = match &self.state {
            State::Withdrawing => Some(TrafficReason::Withdrawing),
            State::Watching { evidence, .. } => {
                let seen =
                    evidence.clone().map_or(Connections::NotYetCounted, Connections::Counted);
                Some(TrafficReason::Watching(WithdrawnFrom(self.from.clone()), seen))
            }
            State::Over(reason) => reason.clone(),
        };
        reason.filter(|_| self.workload.exposure.held)
    }

    fn has_come(&mut self, moment: BootTime, now: BootTime) -> bool {
        self.wake = self.wake.into_iter().chain([moment]).filter(|at| *at > now).min();
        now >= moment
    }
}

impl World {
    pub fn follow_terminations(&mut self, interest: impl Fn(&Text) -> DrainInterest) {
        if self.cluster.fresh().is_some() {
            self.begin_terminations(&interest);
        }
        for (id, mut termination) in std::mem::take(&mut self.terminations) {
            termination.wake = None;
            let listed = self.cluster.view.workloads.iter().find(|it| it.id == id);
            let goes_on = match listed.filter(|it| it.life != Life::Ended) {
                // Its deletion was not carried through, so it gets its traffic back.
                Some(it) if it.life == Life::Running && !it.is_terminating() => false,
                Some(_) => {
                    self.advance(&mut termination, interest(&id));
                    true
                }
                None => self.hand_back(&mut termination),
            };
            if goes_on {
                self.terminations.insert(id, termination);
            } else {
                self.forget_termination(&id);
            }
        }
    }

    fn begin_terminations(&mut self, interest: impl Fn(&Text) -> DrainInterest) {
        let has_balancers = self.settings.traffic.has_balancers;
        let is_ours = |it: &&ClusterWorkload| {
            it.exposure.held || (has_balancers || ends_early(it)) && !interest(&it.id).stops_it
        };
        let terminating = self.cluster.view.workloads.iter().filter(|it| it.is_terminating());
        for workload in terminating.filter(is_ours) {
            self.terminations.entry(workload.id.clone()).or_insert_with(|| Termination {
                workload: workload.clone(),
                began: self.now,
                containers: workload.exposure.held.then(BTreeSet::new),
                state: State::Withdrawing,
                from: Vec::new(),
                failures: Vec::new(),
                is_reported: false,
                wake: None,
            });
        }
    }

    fn advance(&mut self, it: &mut Termination, drain: DrainInterest) {
        let (id, is_held) = (it.workload.id.clone(), it.workload.exposure.held);
        if drain.has_waited && is_held && !matches!(it.state, State::Over(_)) {
            it.state = State::Over(None);
        }
        if self.containers().next().is_none() || self.tasks.error(&Key::Termination(id)).is_some() {
            it.containers.get_or_insert_default();
        }
        let is_too_late = drain.schedule.is_some_and(|schedule| {
            schedule.is_hurried() || it.has_come(schedule.traffic_ends(it.began), self.now)
        });
        let step = match it.state.clone() {
            State::Over(_) => None,
            _ if it.containers.is_none() => Some(TerminationStep::FindContainers),
            State::Withdrawing if is_too_late || self.has_timed_out(it, it.began) => {
                self.end_wait(it, None, "its balancers have not withdrawn it".to_owned())
            }
            // Where the delay cannot be ended, the last instance had better serve through it.
            State::Withdrawing => {
                Some(TerminationStep::Withdraw { spare_last: !ends_early(&it.workload) })
            }
            State::Watching { since, evidence } => self.wait(it, since, evidence, is_too_late),
        };
        if let Some(step) = step {
            self.start_step(it, step);
        }
        let is_done = matches!(it.state, State::Over(_));
        let has_evidence = matches!(it.state, State::Over(Some(_))) && ends_early(&it.workload);
        if !it.is_reported && (is_held || has_evidence) {
            self.start_step(it, TerminationStep::Report { is_done });
        }
    }

    fn wait(
        &mut self,
        it: &mut Termination,
        since: BootTime,
        evidence: Option<Evidence>,
        is_too_late: bool,
    ) -> Option<TerminationStep> {
        let quiet = it.workload.exposure.policy.quiet.unwrap_or(self.settings.traffic.quiet);
        let from = WithdrawnFrom(it.from.clone());
        let reason = evidence.as_ref().and_then(|seen| seen.ending(from, quiet));
        if reason.is_none() && !is_too_late && !self.has_timed_out(it, since) {
            return Some(TerminationStep::Sample);
        }
        let seen = match self.tasks.error(&Key::Termination(it.workload.id.clone())) {
            Some(error) => Connections::Unreadable(error.to_owned()),
            None => evidence.map_or(Connections::NotYetCounted, Connections::Counted),
        };
        let waited = spoken(Duration::from_secs(self.now.since(since).as_secs()));
        self.end_wait(it, reason, format!("{seen}, after {waited}"))
    }

    /// Without a `reason`, the time is up, and `left` says what has not ended.
    fn end_wait(
        &mut self,
        it: &mut Termination,
        reason: Option<TrafficReason>,
        left: String,
    ) -> Option<TerminationStep> {
        let name = &it.workload.name;
        let shortfalls = listed(it.failures.iter().chain(reason.is_none().then_some(&left)));
        let reason = reason.unwrap_or(TrafficReason::TimeUp(WithdrawnFrom(it.from.clone())));
        if shortfalls.is_empty() {
            self.report(Event::new(EventKind::TrafficLeft, format!("{name} may stop: {reason}")));
        } else if ends_early(&it.workload) || !it.failures.is_empty() {
            let message = format!("{name} may lose requests: {shortfalls}");
            self.report(Event::new(EventKind::TrafficCut, message));
        }
        self.tasks.clear(&Key::TerminationReport(it.workload.id.clone()));
        it.state = State::Over(Some(reason));
        None
    }

    fn has_timed_out(&self, it: &mut Termination, since: BootTime) -> bool {
        let exposure = &it.workload.exposure;
        let delay = Some(exposure.delay).filter(|delay| !delay.is_zero());
        let timeout = exposure.policy.timeout.or(delay).unwrap_or(self.settings.traffic.timeout);
        it.has_come(since + timeout, self.now)
    }

    /// Returns whether it has yet to be done.
    fn hand_back(&mut self, it: &mut Termination) -> bool {
        if !matches!(it.state, State::Over(_)) {
            it.state = State::Over(None);
        }
        let is_due = self.settings.traffic.has_balancers
            && self.tasks.failures(&Key::Termination(it.workload.id.clone())) < ATTEMPTS;
        if is_due {
            self.start_step(it, TerminationStep::HandBack);
        }
        is_due
    }

    fn forget_termination(&mut self, id: &Text) {
        for key in [Key::Termination(id.clone()), Key::TerminationReport(id.clone())] {
            self.actions.extend(self.tasks.give_up(&key, |_| true).map(crate::Action::Cancel));
            self.tasks.clear(&key);
        }
    }

    fn start_step(&mut self, it: &Termination, step: TerminationStep) {
        let ClusterWorkload { id, name, exposure, .. } = it.workload.clone();
        let key = step.key(&id);
        // Every process event gives the model a turn, and the target takes a pass over all processes.
        if self.tasks.may_start(&key, self.now) {
            let processes = self.processes_of(it);
            let target = Target { id, name, is_workload: true, processes, exposure };
            self.start(Task::Termination { target: Box::new(target), step });
        }
    }

    fn processes_of(&self, it: &Termination) -> Vec<ProcessId> {
        let is_its = |process: &&Process| {
            process.workload.as_deref().is_some_and(|own| match own.kind {
                WorkloadKind::Allocation | WorkloadKind::Pod => own.name == it.workload.id,
                WorkloadKind::Container => it.containers.iter().any(|all| all.contains(&own.name)),
                _ => false,
            })
        };
        self.processes.iter().filter(is_its).map(Process::id).collect()
    }

    pub fn take_termination_result(
        &mut self,
        target: &Target,
        step: TerminationStep,
        result: Result<Done, String>,
    ) {
        let (id, key, now) = (&target.id, step.key(&target.id), self.now);
        let Some(it) = self.terminations.get_mut(id) else { return };
        let done = match result {
            Ok(done) => done,
            Err(error) => return self.tasks.back_off(key, Some(error), now),
        };
        match (step, done, &mut it.state) {
            (_, Done::Containers(found), _) => {
                let own = found.into_iter().filter(|(_, allocation)| allocation == id);
                it.containers = Some(own.map(|(name, _)| name).collect());
            }
            (_, Done::Withdrawn(Withdrawal::Made { from, failures }), State::Withdrawing) => {
                (it.from, it.failures) = (from, failures);
                if !it.failures.is_empty() && self.tasks.failures(&key) < ATTEMPTS {
                    return self.tasks.back_off(key, None, now);
                }
                it.state = state_after_withdrawal(it, target, now);
            }
            (_, Done::Withdrawn(Withdrawal::Needless), State::Withdrawing) => {
                it.state = state_after_withdrawal(it, target, now);
            }
            (_, Done::Withdrawn(_), _) => return self.tasks.rest(key, now + HEARTBEAT),
            (_, Done::Sampled(sample), State::Watching { evidence, .. }) => {
                evidence.get_or_insert_default().take(sample)
            }
            (TerminationStep::Report { is_done: true }, ..) => it.is_reported = true,
            (TerminationStep::Report { .. }, _, State::Withdrawing | State::Watching { .. }) => {
                return self.tasks.rest(key, now + HEARTBEAT);
            }
            (TerminationStep::HandBack, ..) => {
                self.terminations.remove(id);
                self.forget_termination(id);
            }
            _ => {}
        }
        self.tasks.clear(&key);
    }

    pub fn next_termination_timeout(&self) -> Option<BootTime> {
        self.terminations.values().filter_map(|it| it.wake).min()
    }
}

/// Whether its stop comes as soon as it is quiet. A `shutdown_delay` may have purposes that no
/// socket shows, so it is ended only for a job that has a traffic policy.
fn ends_early(workload: &ClusterWorkload) -> bool {
    let exposure = &workload.exposure;
    exposure.held || !exposure.delay.is_zero() && exposure.policy.is_set()
}

/// With no process to look at, a delay runs its course. A held pod has none, and gets its quiet period.
fn state_after_withdrawal(it: &mut Termination, target: &Target, now: BootTime) -> State {
    if it.workload.exposure.held {
        it.from.push("its Services".to_owned());
    } else {
        it.from.push("service discovery".to_owned());
    }
    match it.workload.exposure.held || ends_early(&it.workload) && !target.processes.is_empty() {
        true => State::Watching { since: now, evidence: None },
        false => State::Over(None),
    }
}
