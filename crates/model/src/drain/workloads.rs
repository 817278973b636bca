//! The `stop` gate of each allocation or pod.

use std::collections::BTreeMap;
use std::time::Duration;

use facts::gate::{Gate, GateState};
use facts::process::ProcessId;
use facts::text::{Text, listed};
use facts::verdict::Holder;
use facts::volume::Role;
use serde::{Deserialize, Serialize};

use super::Drain;
use super::cluster::Migration;
use super::gates::{failed, passed, waiting};
use crate::cluster::{ClusterWorkload, Data, Eviction, Life, Replacement, StopStage, View};
use crate::process::Process;
use crate::task::{Key, Task};
use crate::time::BootTime;
use crate::world::World;

/// However late it is, a workload has this long between SIGTERM and SIGKILL.
const LEAST_GRACE: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Departure {
    /// As it was last seen.
    #[serde(rename = "tenant")]
    pub workload: ClusterWorkload,
    /// Its turn has come.
    pub due: bool,
    asked: bool,
    refused: Option<String>,
    no_room: Option<String>,
    /// When we sent it SIGTERM ourselves.
    signalled: Option<BootTime>,
    /// Since when its replacement has been missing, or with true, unhealthy.
    pub troubled: Option<(BootTime, bool)>,
}

impl Departure {
    pub fn is_stopping(&self) -> bool {
        self.asked || self.workload.life != Life::Running
    }

    pub fn is_refused(&self) -> bool {
        self.refused.is_some() && !self.asked && self.workload.life == Life::Running
    }
}

/// The living processes of each workload.
pub(super) struct Census(BTreeMap<Text, Vec<Process>>);

impl Census {
    pub fn take(migration: &Migration, world: &World) -> Self {
        let mut census: BTreeMap<Text, Vec<Process>> = BTreeMap::new();
        for process in world.processes.iter() {
            if let Some(id) = process.workload.as_deref().and_then(|it| migration.workload_of(it)) {
                census.entry(id.clone()).or_default().push(process.clone());
            }
        }
        Self(census)
    }

    pub fn has_none_to_stop(&self, view: &View) -> bool {
        self.0.keys().all(|id| view.workloads.iter().any(|it| it.id == *id && it.stays))
    }

    pub fn has(&self, id: &Text) -> bool {
        self.0.contains_key(id)
    }

    pub fn all(&self, id: &Text) -> Vec<ProcessId> {
        self.0.get(id).into_iter().flatten().map(Process::id).collect()
    }

    /// Their children come and go; naming those would fill the journal.
    fn leaders(&self, id: &Text) -> impl Iterator<Item = &Process> {
        let all = self.0.get(id).map_or(&[][..], Vec::as_slice);
        // A pod's sandbox may be the init of its containers, which would all be killed with it.
        let is_early = |it: &&Process| it.name.as_str() == "pause" && all.len() > 1;
        let leads = move |process: &&Process| {
            all.iter().filter(|it| !is_early(it)).all(|it| it.pid != process.parent)
        };
        all.iter().filter(move |it| !is_early(it)).filter(leads)
    }

    fn names(&self, id: &Text) -> String {
        listed(self.leaders(id).map(|process| format!("{}[{}]", process.name, process.pid)))
    }
}

impl Drain {
    /// Brings the list of workloads up to date, from the orchestrator and from the process tree.
    pub(super) fn enrol(&mut self, census: &Census, world: &World) {
        let is_whole = world.cluster.fresh().is_some_and(|view| view.incomplete_list.is_none());
        let taken_over = self.migration.takeover.is_some();
        if world.cluster.fresh().is_none() && !taken_over {
            return;
        }
        let (view, workloads) = (&world.cluster.view, &mut self.migration.workloads);
        // One that stays may be what carries the final fact, so it is stopped only for a volume.
        let is_in_the_way = |id: &Text| {
            let holds = |holder: &Holder| holder.workload.as_ref().is_some_and(|it| it.name == *id);
            let mut volumes = world.volumes.iter().filter(|it| it.role == Role::Managed);
            taken_over
                && volumes.any(|it| {
                    it.workloads.contains(id)
                        || self.holders.get(&it.storage.id).is_some_and(|it| it.iter().any(holds))
                })
        };
        let was_enrolled = std::mem::replace(&mut self.migration.enrolled, true);
        for workload in &view.workloads {
            // Evicting one that has come in spite of the cordon would only bring the next.
            let has_returned =
                workload.returns && was_enrolled && !workloads.contains_key(&workload.id);
            if (workload.stays || has_returned) && !is_in_the_way(&workload.id) {
                workloads.retain(|id, it| *id != workload.id || it.signalled.is_some());
                continue;
            }
            let moving = matches!(workload.data, Data::Awaited | Data::Copying(_))
                || matches!(workload.replacement, Replacement::Starting(_));
            if workload.life != Life::Ended || moving || census.has(&workload.id) {
                workloads.entry(workload.id.clone()).or_default();
            }
            if let Some(departure) = workloads.get_mut(&workload.id) {
                departure.workload = workload.clone();
            }
        }
        let listed = |id: &Text| view.workloads.iter().any(|it| it.id == *id);
        for (_, Departure { workload, .. }) in
            workloads.iter_mut().filter(|(id, _)| is_whole && !listed(id))
        {
            workload.life = Life::Ended;
            if matches!(workload.data, Data::Awaited | Data::Copying(_)) {
                workload.data = Data::Lost("the orchestrator has forgotten it".to_owned());
            }
            if !matches!(workload.replacement, Replacement::Healthy(_)) {
                workload.replacement = Replacement::None;
            }
        }
        // What runs here and is not listed is an orphan, unless the list is not to be trusted.
        for (id, processes) in census
            .0
            .iter()
            .filter(|(id, _)| (is_whole || taken_over) && !listed(id) && !is_static_pod(id))
        {
            let is_plugin = processes.iter().any(|it| it.name.as_str().contains("csi"));
            let workload = ClusterWorkload {
                id: id.clone(),
                name: id.clone(),
                stage: if is_plugin { StopStage::Plugin } else { StopStage::Move },
                life: if is_whole { Life::Ended } else { Life::Running },
                grace: world.settings.leftover_grace,
                ..ClusterWorkload::default()
            };
            workloads.entry(id.clone()).or_insert(Departure { workload, ..Departure::default() });
        }
    }

    pub fn eviction_answered(&mut self, id: &Text, answer: Eviction) {
        let Some(departure) = self.migration.workloads.get_mut(id) else { return };
        match answer {
            Eviction::Accepted => departure.asked = true,
            Eviction::Refused(reason) => departure.refused = Some(reason),
            Eviction::NoRoom(reason) => departure.no_room = Some(reason),
        }
    }

    pub(super) fn forget_refusal(&mut self, id: &Text) {
        self.migration.workloads.entry(id.clone()).and_modify(|it| it.refused = None);
    }

    /// With the agent stopped, nobody is left to tell the orchestrator, or to start it again.
    pub(super) fn is_over(
        &self,
        workload: &ClusterWorkload,
        census: &Census,
        world: &World,
    ) -> bool {
        (workload.life == Life::Ended || self.is_agent_out_of_the_way(world))
            && !census.has(&workload.id)
    }

    /// The gates of the workloads whose turn is `chosen`. `early` says why one's has not come.
    pub(super) fn workload_gates(
        &mut self,
        chosen: impl Fn(StopStage) -> bool,
        early: impl Fn(&Text) -> Option<&'static str>,
        census: &Census,
        world: &mut World,
    ) -> Vec<Gate> {
        let departures = self.migration.workloads.values().filter(|it| chosen(it.workload.stage));
        let mut departures: Vec<Departure> = departures.cloned().collect();
        departures.sort_by(|a, b| a.workload.name.cmp(&b.workload.name));
        if departures.iter().any(|it| it.no_room.is_some()) && self.may_abort() {
            self.migration.aborted = true;
        }
        let gate = |mut departure: Departure| {
            let wait = early(&departure.workload.id);
            departure.due |= wait.is_none();
            let state = self.stop_workload(&mut departure, wait, census, world);
            let mut gates = self.workload_traffic_gates(&departure, census, world);
            gates.push(Gate::new(format!("stop:{}", departure.workload.name), state));
            self.migration.workloads.insert(departure.workload.id.clone(), departure);
            gates
        };
        departures.into_iter().flat_map(gate).collect()
    }

    fn stop_workload(
        &mut self,
        departure: &mut Departure,
        wait: Option<&str>,
        census: &Census,
        world: &mut World,
    ) -> (GateState, String) {
        let ClusterWorkload { id, life, stage, .. } = departure.workload.clone();
        let (names, kind) = (census.names(&id), world.settings.orchestrator);
        if self.is_over(&departure.workload, census, world) {
            return passed("stopped, and its processes are gone");
        }
        if life == Life::Ended {
            census.all(&id).into_iter().for_each(|process| self.evict(process, world));
            let (title, noun) = (kind.title(), kind.noun());
            return waiting(format!("is over for {title}, but {names} of {noun} {id} lives on"));
        }
        let stopping = departure.asked || life == Life::Stopping;
        if let Some(reason) = wait.filter(|_| !stopping && !departure.due) {
            return waiting(reason);
        }
        if self.migration.takeover.is_some() {
            return self.stop_here(departure, census, world);
        }
        if stopping {
            if self.is_last_resort(world) && !stage.is_late() && census.has(&id) {
                world.start(Task::SignalWorkload {
                    processes: census.all(&id),
                    workload: id,
                    kill: true,
                });
                return waiting(format!("is out of time: killing {names}"));
            }
            return waiting(format!("stopping {names}").trim_end());
        }
        self.ask_to_stop(departure, census, world)
    }

    fn ask_to_stop(
        &mut self,
        departure: &Departure,
        census: &Census,
        world: &mut World,
    ) -> (GateState, String) {
        let ClusterWorkload { id, name, stage, rank, blocked, .. } = &departure.workload;
        if let Some(reason) = departure.no_room.as_ref().filter(|_| self.may_abort()) {
            return failed(format!("is left running, for it has nowhere to go: {reason}"));
        }
        if self.migration.aborted {
            return waiting("is left running");
        }
        let force = self.migration.forced && world.settings.orchestrator.forces_at_deadline()
            || departure.workload.stranded && self.goes_on()
            // kubelet is stopping it anyway, and would leave it listed.
            || world.cluster.competing_drain && self.is_shutdown()
            || self.budget.force_at.is_some_and(|at| at <= world.now)
                && (!self.migration.gentle || !self.may_abort() || *stage == StopStage::Finish);
        let ailing = |it: &Departure| matches!(it.workload.replacement, Replacement::Unhealthy(_));
        let must_wait = self.may_abort() && self.migration.workloads.values().any(ailing);
        let is_stuck = must_wait || !force && (blocked.is_some() || departure.is_refused());
        self.reconsider_traffic(id, is_stuck, world);
        if must_wait {
            return waiting("waits, because a replacement is unhealthy");
        }
        // One that a budget keeps here must not keep all those above it.
        let is_before = |it: &Departure| {
            it.workload.stage == *stage
                && it.workload.rank < *rank
                && it.workload.life != Life::Ended
                && !it.is_refused()
        };
        match blocked {
            _ if force => {}
            _ if self.migration.workloads.values().any(is_before) => {
                return waiting("stops after those of lower priority");
            }
            _ if *stage == StopStage::Finish => return waiting("may finish until the deadline"),
            _ if *stage == StopStage::Move && world.cluster.view.draining => {
                return waiting("is left to the drain that someone else began");
            }
            Some(reason) => return waiting(reason),
            None if self.is_kin_leaving(&departure.workload) => {
                return waiting("stops after another whose traffic is leaving");
            }
            None => {}
        }
        if !self.workload_traffic(&departure.workload, force, census, world) {
            let refused = departure.refused.as_deref().filter(|_| !force);
            return waiting(refused.unwrap_or("waits for its traffic to leave"));
        }
        if world.cluster.fresh().is_some() {
            let needs_room = self.may_abort() && *stage == StopStage::Move;
            world.start(Task::Evict {
                workload: id.clone(),
                name: name.clone(),
                force,
                needs_room,
            });
        }
        waiting(match (world.tasks.error(&Key::Evict(id.clone())), &departure.refused) {
            (Some(error), _) => format!("cannot be stopped, trying again: {error}"),
            (None, Some(reason)) if !force => reason.clone(),
            (None, _) => format!("asking {} to stop it", world.settings.orchestrator.title()),
        })
    }

    fn stop_here(
        &mut self,
        departure: &mut Departure,
        census: &Census,
        world: &mut World,
    ) -> (GateState, String) {
        let workload = departure.workload.id.clone();
        let names = census.names(&workload);
        departure.due = true;
        if !self.workload_traffic(&departure.workload, true, census, world) {
            return waiting("waits for its traffic to leave");
        }
        if !self.is_agent_out_of_the_way(world) {
            return waiting("waits for the agent to stop");
        }
        if names.starts_with("pause[") {
            departure.workload.grace = Duration::ZERO;
        }
        let signalled = *departure.signalled.get_or_insert_with(|| {
            let processes = census.leaders(&workload).map(Process::id).collect();
            world.start(Task::SignalWorkload {
                workload: workload.clone(),
                processes,
                kill: false,
            });
            world.now
        });
        let latest = self.budget.last_resort.map(|at| at.max(signalled + LEAST_GRACE));
        let patient = signalled + departure.workload.grace.max(LEAST_GRACE);
        if self.migration.is_past(latest.map_or(patient, |at| at.min(patient)), world.now) {
            world.start(Task::SignalWorkload {
                processes: census.all(&workload),
                workload,
                kill: true,
            });
            return waiting(format!("sent SIGKILL to {names}"));
        }
        waiting(format!("sent SIGTERM to {names}"))
    }
}

/// Its uid is a bare hash, and the API lists it only if its mirror pod was admitted.
fn is_static_pod(id: &Text) -> bool {
    id.as_bytes().len() == 32
}
