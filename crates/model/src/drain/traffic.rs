//! Whose traffic leaves, and in what order.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use facts::drain::Outcome;
use facts::gate::{Gate, GateState};
use facts::text::Text;
use facts::workload::{Workload, WorkloadKind};
use serde::{Deserialize, Serialize};

use super::gates::{passed, waiting};
use super::passage::Passage;
use super::takeover::Takeover;
use super::workloads::{Census, Departure};
use super::{Drain, Phase};
use crate::cluster::{ClusterWorkload, Eviction, Life};
use crate::process::Process;
use crate::system_units::is_essential_workload;
use crate::task::{Done, Key, Task};
use crate::traffic::{Exposure, Target, WithdrawalOptions};
use crate::world::World;

/// How long a workload stays withdrawn while the orchestrator will not stop it.
const STUCK: Duration = Duration::from_secs(10);
const ATTEMPTS: u32 = 3;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Traffic {
    pub passages: BTreeMap<Text, Passage>,
    /// The machine's own units, as they were when their turn came.
    units: Option<BTreeSet<Text>>,
    /// Workloads for which no balancer waits any longer, and those whose delay was cut short.
    settled: BTreeSet<Text>,
    /// Why the node is not yet excluded from load balancers.
    unexcluded: Option<String>,
    label_failures: u32,
}

impl Traffic {
    /// What an earlier drain withdrew stays so.
    pub fn carry_on(mut self) -> Self {
        self.passages.retain(|_, passage| passage.out || passage.withdrawn.is_some());
        self.passages.values_mut().filter(|it| it.out && it.over).for_each(|it| *it = it.again());
        Self { units: None, label_failures: 0, ..self }
    }

    pub fn are_units_leaving(&self) -> bool {
        let is_leaving = |unit: &Text| self.passages.get(unit).is_some_and(|it| !it.over);
        self.units.iter().flatten().any(is_leaving)
    }

    fn gate(&self, id: &Text) -> Option<Gate> {
        self.passages.get(id)?.gate.clone()
    }
}

impl Drain {
    /// The workloads that are to get no traffic.
    pub fn withdrawn(&self) -> BTreeSet<Text> {
        let out = self.traffic.passages.iter().filter(|(_, it)| it.out && self.is_in_force());
        out.map(|(id, _)| id.clone()).collect()
    }

    /// Whether the node is to stay out of the load balancers that send to all its pods.
    pub fn keeps_node_out(&self) -> bool {
        let has_left_work =
            matches!(self.phase, Phase::Ended { outcome: Outcome::Aborted | Outcome::Deadline });
        self.is_in_force() && (self.goes_on() || !has_left_work)
    }

    pub fn exclusion_answered(&mut self, answer: &Result<Done, String>) {
        match answer {
            Ok(Done::Evicted(Eviction::Refused(reason))) => {
                self.traffic.unexcluded = Some(reason.clone())
            }
            Ok(_) => {}
            Err(_) => self.traffic.label_failures += 1,
        }
    }

    pub fn traffic_settled(&mut self, id: Text) {
        self.traffic.settled.insert(id);
    }

    /// All leave before any is stopped, since one that serves may need any other.
    pub(super) fn unit_traffic_gates(&mut self, world: &mut World) -> Vec<Gate> {
        let settings = &world.settings.traffic;
        let is_own = |it: &&Workload| {
            let is_workload = self.migration.workload_of(it).is_some();
            it.kind != WorkloadKind::Session
                && !is_essential_workload(it)
                && !(is_workload && world.settings.orchestrator.is_cluster())
        };
        let workloads = world.processes.iter().filter_map(|it| it.workload.as_deref());
        let units = workloads.filter(is_own).filter_map(|it| it.unit.clone());
        let units = units.filter(|it| settings.has_balancers || settings.units.contains_key(it));
        let units = self.traffic.units.get_or_insert_with(|| units.collect()).clone();
        for unit in &units {
            let policy = world.settings.traffic.units.get(unit).cloned().unwrap_or_default();
            let target = Target {
                id: unit.clone(),
                name: unit.clone(),
                is_workload: false,
                processes: world.processes.of_unit(unit).map(Process::id).collect(),
                exposure: Exposure { policy, ..Exposure::default() },
            };
            self.pass_traffic(target, WithdrawalOptions::default(), world);
        }
        let mut gates: Vec<Gate> = units.iter().filter_map(|it| self.traffic.gate(it)).collect();
        if !self.traffic.are_units_leaving() {
            let passages = self.traffic.passages.iter_mut();
            passages.filter(|(id, _)| units.contains(id)).for_each(|(_, it)| it.committed = true);
        } else if gates.iter().all(|gate| gate.state == GateState::Passed) {
            gates.push(Gate::new("traffic", waiting("looking for the units that take traffic")));
        }
        gates
    }

    /// Workloads that stay, and the machine's own units, end with the machine.
    pub(super) fn bystander_gates(&mut self, census: &Census, world: &mut World) -> Vec<Gate> {
        let mut gates = self.unit_traffic_gates(world);
        let stays = |it: &&ClusterWorkload| {
            it.stays && it.life == Life::Running && !self.migration.workloads.contains_key(&it.id)
        };
        let workloads: Vec<ClusterWorkload> =
            world.cluster.view.workloads.iter().filter(stays).cloned().collect();
        for workload in &workloads {
            let left = self.workload_traffic(workload, true, census, world);
            let unnamed =
                || Gate::new(format!("traffic:{}", workload.name), waiting("withdrawing it"));
            gates.extend(self.traffic.gate(&workload.id).or((!left).then(unnamed)));
        }
        gates
    }

    /// Whether another, which its budget may cover too, is out of service and still counted.
    pub(super) fn is_kin_leaving(&self, workload: &ClusterWorkload) -> bool {
        let is_out =
            |it: &ClusterWorkload| self.traffic.passages.get(&it.id).is_some_and(|it| it.out);
        let is_kin = |it: &Exposure| {
            let Exposure { replica_group, budget_group, .. } = &workload.exposure;
            !replica_group.is_empty() && it.replica_group == *replica_group
                || !budget_group.is_empty() && it.budget_group == *budget_group && it.gate.is_none()
        };
        let is_leaving = |it: &Departure| {
            is_kin(&it.workload.exposure) && !it.is_stopping() && is_out(&it.workload)
        };
        !is_out(workload) && self.migration.workloads.values().any(is_leaving)
    }

    /// Returns whether the workload may be signalled.
    pub(super) fn workload_traffic(
        &mut self,
        workload: &ClusterWorkload,
        force: bool,
        census: &Census,
        world: &mut World,
    ) -> bool {
        let mut target = target(workload, census);
        if self.migration.takeover.is_some() {
            target.exposure.delay = Duration::ZERO;
        }
        // Nomad goes on sending it traffic until it is told to stop, and waits after that.
        if !target.exposure.delay.is_zero() && !world.settings.traffic.has_balancers {
            return true;
        }
        let can_help = match &self.migration.takeover {
            None => true,
            Some(Takeover::Chosen) => self.keeps && self.migration.agent_stopped.is_none(),
            Some(Takeover::Forced(_)) => false,
        };
        target.exposure.gate = target.exposure.gate.filter(|_| can_help);
        let Exposure { policy, gate, .. } = &target.exposure;
        if !world.settings.traffic.has_balancers && gate.is_none() && !policy.is_set() {
            return true;
        }
        let room = self.may_abort() && !workload.stage.is_late();
        let options = WithdrawalOptions { budget: !force, room, last: true, cluster: can_help };
        self.pass_traffic(target, options, world)
    }

    /// One that cannot be stopped after all gets its traffic back, and waits for its turn again.
    pub(super) fn reconsider_traffic(&mut self, id: &Text, is_stuck: bool, world: &World) {
        let passage = self.traffic.passages.get_mut(id);
        let Some(passage) = passage.filter(|it| it.out && it.withdrawn.is_some()) else { return };
        passage.stuck_since = is_stuck.then(|| passage.stuck_since.unwrap_or(world.now));
        if let Some(since) = passage.stuck_since
            && !world.tasks.is_running(&Key::Evict(id.clone()))
            && self.migration.is_past(since + STUCK, world.now)
        {
            self.traffic.passages.remove(id);
        }
    }

    pub(super) fn workload_traffic_gates(
        &mut self,
        departure: &Departure,
        census: &Census,
        world: &mut World,
    ) -> Vec<Gate> {
        let ClusterWorkload { id, life, .. } = &departure.workload;
        let delay = self.delay_gate(departure, census, world);
        let Some(passage) = self.traffic.passages.get_mut(id) else { return Vec::from_iter(delay) };
        if departure.is_stopping() {
            passage.end("has been told to stop");
            passage.committed = true;
        }
        let mut gate = passage.gate.clone();
        // Its place at the balancer may go to another node's workload while this machine is off.
        let has_moved = *life == Life::Ended && !census.has(id) && passage.out;
        let key = Key::Traffic(id.clone());
        if has_moved
            && world.settings.traffic.has_balancers
            && !self.traffic.settled.contains(id)
            && world.tasks.failures(&key) < ATTEMPTS
        {
            world.start(Task::HandBack(id.clone()));
            if let Some(gate) = gate.as_mut().filter(|_| !self.is_last_resort(world)) {
                (gate.state, gate.detail) = waiting("handing its place back to the balancers");
            }
        }
        gate.into_iter().chain(delay).collect()
    }

    /// Nomad's `shutdown_delay` is cut short only for a job that has set terms of its own.
    fn delay_gate(
        &mut self,
        departure: &Departure,
        census: &Census,
        world: &mut World,
    ) -> Option<Gate> {
        let ClusterWorkload { id, name, exposure, life, .. } = &departure.workload;
        let key = Text::new(format!("{id}/delay"));
        let is_due = *life == Life::Stopping
            && exposure.deregistered
            && census.has(id)
            && self.migration.takeover.is_none();
        if exposure.delay.is_zero() || !is_due && !self.traffic.passages.contains_key(&key) {
            return None;
        }
        let begin = || Passage::withdrawn_at(world.now);
        let mut passage = self.traffic.passages.remove(&key).unwrap_or_else(begin);
        if !is_due {
            passage.end("the delay is over");
        } else if !passage.over {
            passage.from = vec!["service discovery".to_owned()];
            let mut target = Target { id: key.clone(), ..target(&departure.workload, census) };
            target.exposure.policy.timeout.get_or_insert(exposure.delay);
            let state = self.wait_for_quiet(&mut passage, target, world);
            passage.gate = state.map(|state| Gate::new(format!("shutdown-delay:{name}"), state));
        }
        if is_due
            && passage.over
            && exposure.policy.is_set()
            && !self.traffic.settled.contains(&key)
        {
            world.start(Task::SkipDelay { workload: id.clone(), passage: key.clone() });
        }
        self.traffic.passages.insert(key.clone(), passage);
        self.traffic.gate(&key)
    }

    /// The label takes all of a node's pods out of some balancers at once, so it waits until they
    /// can all be spared. Returns its gate, and whether the first answer is still to come.
    pub(super) fn exclusion_gate(&mut self, world: &mut World) -> (Option<Gate>, bool) {
        if !world.settings.traffic.excludes_node || self.migration.takeover.is_some() {
            return (None, false);
        }
        if !self.migration.enrolled {
            return (None, true);
        }
        let gate = |state: (GateState, String)| Some(Gate::new("load-balancers", state));
        if world.cluster.view.excluded.is_some() {
            return (gate(passed("the node is labelled as excluded")), false);
        }
        let is_kept = |it: &Departure| !it.workload.stage.is_late() && !it.is_stopping();
        let force = !self.migration.workloads.values().any(is_kept);
        let tries = world.tasks.failures(&Key::Exclusion);
        let state = match (world.tasks.error(&Key::Exclusion), &self.traffic.unexcluded) {
            (Some(error), _) if self.traffic.label_failures >= ATTEMPTS => {
                return (gate(passed(format!("the node cannot be labelled: {error}"))), false);
            }
            (_, Some(reason)) if !force => waiting(format!("the node stays in them: {reason}")),
            _ => waiting("labelling the node as excluded"),
        };
        world.start(Task::Exclude { force });
        (gate(state), tries == 0)
    }
}

fn target(workload: &ClusterWorkload, census: &Census) -> Target {
    Target {
        id: workload.id.clone(),
        name: workload.name.clone(),
        is_workload: true,
        processes: census.all(&workload.id),
        exposure: workload.exposure.clone(),
    }
}
