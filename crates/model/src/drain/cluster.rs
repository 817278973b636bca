//! A drain in a cluster, in stages: ordinary workloads, then system jobs, then storage plugins, and
//! last whatever else the machine has mounted.

use std::collections::{BTreeMap, BTreeSet};

use facts::claim::Claim;
use facts::gate::{Gate, GateState};
use facts::text::{Text, listed};
use facts::verdict::{Holder, Verdict};
use facts::volume::{Role, VolumeId};
use facts::workload::{Workload, WorkloadKind};
use serde::{Deserialize, Serialize};

use super::Drain;
use super::gates::{failed, passed, waiting};
use super::takeover::Takeover;
use super::workloads::{Census, Departure};
use crate::cluster::{Life, StopStage};
use crate::storage::selection::selects;
use crate::storage::volume::Volume;
use crate::task::{Key, Task};
use crate::time::BootTime;
use crate::world::World;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Migration {
    pub forced: bool,
    /// Its deadline stops batch jobs, and no service.
    pub gentle: bool,
    pub cordoned: bool,
    pub aborted: bool,
    /// The workloads have been listed once.
    pub enrolled: bool,
    #[serde(rename = "tenants")]
    pub workloads: BTreeMap<Text, Departure>,
    /// The claims that this drain has had to wait for, each with whether its workloads go late.
    pub claims: Vec<(Claim, bool)>,
    /// The allocation of each container that has been looked at, if it has one.
    pub containers: BTreeMap<Text, Option<Text>>,
    pub pins: Vec<Holder>,
    /// Volumes that this drain, as it is now, leaves mounted.
    pub spared: BTreeSet<VolumeId>,
    /// Since when the orchestrator has been of no use.
    pub useless_since: Option<BootTime>,
    pub takeover: Option<Takeover>,
    /// When the youngest process had started, at the moment that we stopped the agent.
    pub agent_stopped: Option<u64>,
    pub has_left: bool,
    /// The next moment at which a gate's timeout ends.
    #[serde(skip)]
    pub wake: Option<BootTime>,
}

impl Migration {
    /// A copy or a replacement that an earlier drain began is still to be waited for.
    pub fn carry_on(&mut self, earlier: &Self, under_way: bool) {
        (self.agent_stopped, self.has_left) = (earlier.agent_stopped, earlier.has_left);
        if under_way {
            (self.workloads, self.claims) = (earlier.workloads.clone(), earlier.claims.clone());
        }
    }

    pub fn workload_of<'a>(&'a self, workload: &'a Workload) -> Option<&'a Text> {
        match workload.kind {
            WorkloadKind::Allocation | WorkloadKind::Pod => Some(&workload.name),
            WorkloadKind::Container => self.containers.get(&workload.name)?.as_ref(),
            _ => None,
        }
    }

    /// Whether the workload has yet to be stopped in its turn.
    pub fn is_leaving(&self, id: &Text) -> bool {
        self.workloads.get(id).is_some_and(|it| it.workload.life != Life::Ended)
    }

    /// Whether `moment` has come. If not, the drain is woken then.
    pub fn is_past(&mut self, moment: BootTime, now: BootTime) -> bool {
        if now < moment {
            self.wake = self.wake.into_iter().chain([moment]).min();
        }
        now >= moment
    }

    pub fn goes_late<'a>(&self, mut workloads: impl Iterator<Item = &'a Text>) -> bool {
        workloads.any(|id| self.workloads.get(id).is_some_and(|it| it.workload.stage.is_late()))
    }
}

impl Drain {
    pub fn cordon_made(&mut self) {
        self.migration.cordoned = true;
    }

    pub(super) fn is_last_resort(&self, world: &World) -> bool {
        self.budget.last_resort.is_some_and(|at| at <= world.now)
    }

    pub(super) fn take_cluster_survey(
        &mut self,
        pins: &mut BTreeMap<VolumeId, Vec<Holder>>,
        containers: BTreeMap<Text, Text>,
        world: &World,
    ) {
        if !world.settings.orchestrator.is_cluster() {
            return;
        }
        let known = &mut self.migration.containers;
        for name in containers_here(world) {
            known.entry(name.clone()).or_default();
        }
        known.extend(containers.into_iter().map(|(name, workload)| (name, Some(workload))));
        if self.surveyed {
            return;
        }
        let mut found = Vec::new();
        for volume in world.volumes.iter().filter(|volume| volume.orchestrated) {
            let foreign = |pin: &Holder| {
                let workload = pin.workload.as_ref().and_then(|it| self.migration.workload_of(it));
                !workload.is_some_and(|id| volume.workloads.contains(id))
            };
            let pins = pins.remove(&volume.storage.id).into_iter().flatten().filter(foreign);
            found.extend(pins);
        }
        world.attribute(&mut found);
        self.migration.pins = found;
        self.spare_volumes(world);
    }

    /// A workload that stays keeps its volumes. A commanded drain also spares the machine's own: the
    /// cluster's tools can put work back at any time, and it would find the directory bare.
    fn spare_volumes(&mut self, world: &World) {
        let include = &world.settings.selection.include;
        let spared = |volume: &&Volume| {
            matches!(volume.verdict, Verdict::Mounted | Verdict::Held { .. })
                && volume.role == Role::Managed
                && !volume.orchestrated
                && !volume.is_disks
                && !include.iter().any(|entry| selects(entry, &volume.storage, &volume.points))
        };
        let stays =
            |id: &Text| world.cluster.view.workloads.iter().any(|it| it.id == *id && it.stays);
        let lives_on = |volume: &Volume| {
            let holders = self.holders.get(&volume.storage.id).into_iter().flatten();
            let mut users = holders.filter_map(|it| Some(&it.workload.as_ref()?.name));
            volume.workloads.iter().any(stays) || !volume.orchestrated && users.any(stays)
        };
        let kept =
            |it: &&Volume| it.is_mounted() && self.migration.takeover.is_none() && lives_on(it);
        let spared = world.volumes.iter().filter(|it| kept(it) || spared(it) && !self.goes_on());
        let spared: BTreeSet<VolumeId> = spared.map(|it| it.storage.id.clone()).collect();
        // A volume that is spared no longer has users yet to be found.
        let is_back = |id: &VolumeId| world.volumes.get(id).is_some_and(Volume::is_mounted);
        if self.migration.spared.difference(&spared).any(is_back) {
            self.surveyed = false;
        }
        self.migration.spared = spared;
    }

    pub(super) fn look_in_cluster(&mut self, world: &mut World) -> Vec<Gate> {
        self.migration.wake = None;
        self.spare_volumes(world);
        self.resident.retain(|id| world.volumes.get(id).is_none_or(|it| !it.orchestrated));
        self.survey_again |=
            containers_here(world).any(|it| !self.migration.containers.contains_key(it));
        let surveyed = self.cordon(world);
        let census = Census::take(&self.migration, world);
        let cordon = self.cordon_node(surveyed.clone(), &census, world);
        let ready = surveyed.0 != GateState::Waiting
            && (self.migration.takeover.is_some() || self.migration.cordoned);
        let mut gates = vec![Gate::new("cordon", cordon)];
        if ready && !self.migration.aborted {
            self.enrol(&census, world);
            self.pass_stages(&census, &mut gates, world);
        }
        let blocked = |it: &Departure| it.is_refused();
        let is_late = world.now >= self.budget.deadline && !self.goes_on();
        self.migration.aborted |= is_late && self.migration.workloads.values().any(blocked);
        let settled = !gates.iter().any(Gate::is_waiting);
        let own_turn = ready && !self.migration.aborted && (settled || self.is_last_resort(world));
        if own_turn {
            gates.extend(self.stop_gates(world));
        }
        let early =
            |_: &Volume, _: &World| (!own_turn).then(|| "waits for the cluster's work".to_owned());
        gates.extend(self.volume_gates(|it| !it.orchestrated, early, world));
        gates
    }

    fn cordon_node(
        &mut self,
        surveyed: (GateState, String),
        census: &Census,
        world: &mut World,
    ) -> (GateState, String) {
        let title = world.settings.orchestrator.title();
        let view = world.cluster.fresh();
        if self.migration.cordoned && view.is_some_and(|view| view.schedulable) {
            self.migration.cordoned = false;
            if self.may_abort() {
                self.migration.aborted = true;
                return failed("someone has let the node take work again");
            }
        }
        if let Some(reason) =
            view.and_then(|view| view.incomplete_list.as_ref()).filter(|_| self.may_abort())
        {
            self.migration.aborted = true;
            return failed(reason);
        }
        let objections =
            view.iter().flat_map(|view| &view.workloads).filter_map(|it| it.objection.as_ref());
        let objections = listed(objections);
        if self.may_abort() && !objections.is_empty() {
            self.migration.aborted = true;
            return failed(objections);
        }
        let trouble = self.trouble(world);
        self.consider_takeover(trouble.as_deref(), census, world);
        match &self.migration.takeover {
            Some(Takeover::Chosen) if surveyed.0 == GateState::Passed => {
                return passed(format!("{}; nothing is asked of {title}", surveyed.1));
            }
            Some(Takeover::Chosen) => return surveyed,
            Some(Takeover::Forced(reason)) => {
                return failed(format!("{reason}; what is left is stopped here"));
            }
            None => {}
        }
        // A credential that cannot do the whole drain should not begin a commanded one.
        if !self.migration.cordoned && (world.cluster.fresh().is_some() || !self.may_abort()) {
            self.undo.cordoned = true;
            world.start(Task::Cordon);
        }
        match (trouble, surveyed) {
            (Some(trouble), _) => waiting(trouble),
            (None, (GateState::Passed, volumes)) => {
                let joined = if world.cluster.view.draining {
                    ", and someone else's drain is joined"
                } else {
                    ""
                };
                let mut detail = format!("the node takes no new work{joined}; {volumes}");
                if !self.migration.pins.is_empty() {
                    detail += &format!("; may be pinned by {}", listed(&self.migration.pins));
                }
                passed(detail)
            }
            (None, other) => other,
        }
    }

    /// Why the orchestrator cannot be relied on just now.
    fn trouble(&self, world: &World) -> Option<String> {
        let title = world.settings.orchestrator.title();
        if let Some(reason) = &world.cluster.silence {
            return Some(format!("{title} cannot be read: {reason}"));
        }
        if let Some(error) = world.tasks.error(&Key::Cordon).filter(|_| !self.migration.cordoned) {
            return Some(format!("cannot cordon the node: {error}"));
        }
        let Some(view) = world.cluster.fresh().filter(|_| self.migration.cordoned) else {
            return Some(format!("asking {title}"));
        };
        let is_stopping = |it: &Departure| it.workload.life != Life::Ended;
        if view.agent_silent && self.migration.workloads.values().any(is_stopping) {
            return Some(format!("{title} does not hear from this node's agent"));
        }
        let running =
            self.migration.workloads.iter().filter(|(_, it)| it.workload.life == Life::Running);
        let mut errors = running.filter_map(|(id, _)| world.tasks.error(&Key::Evict(id.clone())));
        view.incomplete_list
            .clone()
            .or(errors.next().map(|error| format!("{title} stops nothing: {error}")))
    }

    fn pass_stages(&mut self, census: &Census, gates: &mut Vec<Gate>, world: &mut World) {
        let pressed = self.is_last_resort(world);
        let is_open = |gates: &[Gate]| gates.iter().any(Gate::is_waiting);
        // Before the stops, so that an abort has nothing more stopped.
        gates.extend(self.handover_gates(|stage| !stage.is_late(), world));
        let (exclusion, is_asking) = self.exclusion_gate(world);
        gates.extend(exclusion);
        let early = |_: &Text| (is_asking && !pressed).then_some("waits for the load balancers");
        gates.extend(self.workload_gates(|stage| !stage.is_late(), early, census, world));
        self.pass_storage(false, census, gates, world);

        // One that pins a volume would be waiting for itself.
        let pinning: BTreeSet<Text> = self.volumes(world).flat_map(|it| self.pinners(it)).collect();
        let later = is_open(gates) && !pressed;
        let early =
            |id: &Text| (later && !pinning.contains(id)).then_some("stops after the ordinary work");
        let mut system = self.handover_gates(|stage| stage == StopStage::System, world);
        if !later && self.goes_on() {
            system.extend(self.bystander_gates(census, world));
        }
        system.extend(self.workload_gates(
            |stage| stage == StopStage::System,
            early,
            census,
            world,
        ));
        let later = later || is_open(&system) && !pressed;
        gates.extend(system);
        self.pass_storage(true, census, gates, world);

        let claimed = gates.iter().any(|gate| gate.is_waiting() && gate.name.starts_with("claim:"));
        let mounted = self.volumes(world).any(|it| it.orchestrated && it.is_mounted());
        let needed = mounted || claimed && !pressed;
        let early = |id: &Text| (needed || later && !pinning.contains(id)).then_some("stops last");
        gates.extend(self.handover_gates(|stage| stage == StopStage::Plugin, world));
        gates.extend(self.workload_gates(|stage| stage == StopStage::Plugin, early, census, world));
        gates.extend(self.agent_gate(census, world));
    }
}

fn containers_here(world: &World) -> impl Iterator<Item = &Text> {
    let workloads = world.processes.iter().filter_map(|process| process.workload.as_deref());
    workloads.filter(|it| it.kind == WorkloadKind::Container).map(|it| &it.name)
}
