//! A drain in version 1 of state.json. The format has flags where the model has enums, and its own
//! names for things.

use std::collections::{BTreeMap, BTreeSet};

use facts::claim::Claim;
use facts::drain::{DrainMode, Outcome, Trigger};
use facts::forced::Forced;
use facts::gate::{Gate, GateState};
use facts::process::ProcessId;
use facts::text::Text;
use facts::verdict::Holder;
use facts::volume::VolumeId;
use serde::{Deserialize, Serialize};

use super::convert::{Stored, stored_enum, stored_struct};
use super::v1_cluster::{EvidenceV1, WorkloadV1};
use super::v1_storage::{MountCopyV1, UnmountStepV1};
use super::v1_units::{ProviderV1, UnitV1};
use crate::cluster::ClusterWorkload;
use crate::drain::Phase;
use crate::drain::state::{Authorisation, Drain, PostDrainState, ResumeState};
use crate::gates::node::Trouble;
use crate::gates::status::{GateStatus, StoredReason};
use crate::plan::rules::Rules;
use crate::plan::schedule::Schedule;
use crate::plan::scope::{Choice, Scope, SurveyState, Takeover};
use crate::steps::context::Execution;
use crate::steps::state::{
    AgentState, ConfirmState, CordonState, EvictState, ExclusionState, ReplacementState,
    StepStates, TrafficDrain, TrafficState, UnitState,
};

use crate::task::PostDrainAction;
use crate::time::BootTime;
use crate::undo::Undo;

#[derive(Debug, Serialize, Deserialize)]
pub struct DrainV1 {
    trigger: Trigger,
    phase: PhaseV1,
    budget: ScheduleV1,
    gates: Vec<Gate>,
    confirmed: bool,
    kill_holders: bool,
    warned: Vec<(ProcessId, BootTime)>,
    commanded: bool,
    #[serde(default)]
    for_notice: bool,
    #[serde(default)]
    kills_units: bool,
    #[serde(default)]
    evacuates: bool,
    announced: bool,
    surveyed: bool,
    survey_again: bool,
    detach_authorised: bool,
    retract: Option<String>,
    units: BTreeMap<Text, UnitStateV1>,
    users: BTreeMap<VolumeId, BTreeSet<Text>>,
    holders: BTreeMap<VolumeId, Vec<Holder>>,
    resident: BTreeSet<VolumeId>,
    undo: UndoV1,
    manner: Option<DrainMode>,
    terminates: Option<BootTime>,
    #[serde(default)]
    keeps: bool,
    #[serde(default)]
    migration: ClusterDrainV1,
    #[serde(default)]
    epilogue: PostDrainV1,
    #[serde(default)]
    restored: bool,
    #[serde(default)]
    traffic: TrafficV1,
    #[serde(default)]
    disks: DisksV1,
    only: Option<ChoiceV1>,
    /// Version 0.1.0 knew only the units in `undo`.
    graph: Option<GraphV1>,
    #[serde(default)]
    forced: BTreeSet<Forced>,
}

#[derive(Debug, Serialize, Deserialize)]
struct GraphV1 {
    units: BTreeMap<Text, UnitV1>,
    providers: Vec<ProviderV1>,
    defined_mounts: BTreeSet<Text>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct ClusterDrainV1 {
    forced: bool,
    gentle: bool,
    cordoned: bool,
    aborted: bool,
    enrolled: bool,
    tenants: BTreeMap<Text, EvictionV1>,
    claims: Vec<(Claim, bool)>,
    containers: BTreeMap<Text, Option<Text>>,
    pins: Vec<Holder>,
    spared: BTreeSet<VolumeId>,
    useless_since: Option<BootTime>,
    takeover: Option<TakeoverV1>,
    agent_stopped: Option<u64>,
    has_left: bool,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct EvictionV1 {
    tenant: WorkloadV1,
    due: bool,
    asked: bool,
    refused: Option<String>,
    no_room: Option<String>,
    signalled: Option<BootTime>,
    /// Since when its replacement has been missing, or with true, unhealthy.
    troubled: Option<(BootTime, bool)>,
}

#[derive(Debug, Serialize, Deserialize)]
enum TakeoverV1 {
    Chosen,
    Forced(String),
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct PostDrainV1 {
    leave: bool,
    begun: bool,
    errands: Vec<PostDrainActionV1>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct TrafficV1 {
    passages: BTreeMap<Text, TrafficDrainV1>,
    units: Option<BTreeSet<Text>>,
    settled: BTreeSet<Text>,
    unexcluded: Option<String>,
    label_failures: u32,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct TrafficDrainV1 {
    gate: Option<Gate>,
    out: bool,
    committed: bool,
    over: bool,
    withdrawn: Option<BootTime>,
    from: Vec<String>,
    failures: Vec<String>,
    began: Option<BootTime>,
    last: Option<(BootTime, String)>,
    evidence: Option<EvidenceV1>,
    stuck_since: Option<BootTime>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct DisksV1 {
    left_in_use: BTreeMap<VolumeId, String>,
}

stored_enum!(#[serde(tag = "phase", rename_all = "kebab-case")] PhaseV1 for Phase {
    Draining,
    Publishing { outcome: Outcome },
    Ended { outcome: Outcome },
    Resuming,
    ResumeFailed { reason: String },
});

stored_enum!(#[serde(rename_all = "lowercase")] UnitStateV1 for UnitState { Found, Stopping, Stopped, });

stored_enum!(#[serde(rename_all = "kebab-case")] PostDrainActionV1 for PostDrainAction { Leave, OnDrained, });

stored_struct!(ScheduleV1 for Schedule {
    copied {
        started: BootTime,
        deadline: BootTime,
        release: BootTime,
        kill: Option<BootTime>,
        #[serde(rename = "give_way")] force_at: Option<BootTime>,
        last_resort: Option<BootTime>,
    }
    converted {}
});

stored_struct!(UndoV1 for Undo {
    copied {
        announced: bool,
        #[serde(default)] cordoned: bool,
        #[serde(default)] retracted: bool,
        agent: Option<Text>,
        #[serde(default)] fenced: BTreeSet<VolumeId>,
        #[serde(default)] closed: BTreeSet<VolumeId>,
        #[serde(default)] needs: BTreeMap<Text, BTreeSet<VolumeId>>,
    }
    converted {
        mounts: Vec<UnmountStepV1>,
        units: BTreeMap<Text, UnitV1>,
        #[serde(default)] providers: Vec<ProviderV1>,
        #[serde(default)] copies: Vec<MountCopyV1>,
    }
});

stored_struct!(ChoiceV1 for Choice {
    copied { target: Text, volumes: BTreeSet<VolumeId>, }
    converted {}
});

impl Stored for DrainV1 {
    type Runtime = Drain;

    fn save(drain: &Drain) -> Self {
        let Drain { rules, execution: Execution { scope, states, undo }, authorisation, .. } =
            drain;
        let is_cordon_done = states.cordon == CordonState::Done;
        let users = scope.users.values().flatten().map(|unit| (unit.clone(), UnitState::Found));
        let left_in_use =
            scope.left_in_use.iter().map(|(id, it)| (id.clone(), it.explained().to_string()));
        let (agent_stopped, has_left) = match states.agent {
            AgentState::Running => (None, false),
            AgentState::Stopped { youngest } => (Some(youngest), false),
            AgentState::Left { youngest } => (Some(youngest), true),
        };
        Self {
            trigger: rules.trigger,
            phase: Stored::save(&drain.phase),
            budget: Stored::save(&rules.schedule),
            gates: drain.gates(),
            confirmed: states.confirm == ConfirmState::Given,
            kill_holders: rules.kill_holders,
            warned: states.terminated.clone(),
            commanded: rules.is_commanded,
            for_notice: rules.is_for_notice,
            kills_units: rules.kills_units,
            evacuates: rules.evacuates,
            announced: is_cordon_done && undo.announced,
            surveyed: scope.is_surveyed(),
            survey_again: scope.survey == SurveyState::Stale,
            detach_authorised: authorisation.stands,
            retract: authorisation.retraction.clone(),
            units: Stored::save(&users.chain(states.units.clone()).collect()),
            users: scope.users.clone(),
            holders: scope.holders.clone(),
            resident: scope.resident.clone(),
            undo: Stored::save(undo),
            manner: rules.drain_mode,
            terminates: rules.terminates_at,
            keeps: rules.keeps_workloads,
            migration: ClusterDrainV1 {
                forced: rules.force,
                gentle: rules.gentle,
                cordoned: is_cordon_done && undo.cordoned,
                aborted: states.is_aborted,
                enrolled: scope.has_listed,
                tenants: scope
                    .workloads
                    .iter()
                    .map(|(id, it)| (id.clone(), EvictionV1::save(it, states)))
                    .collect(),
                claims: scope.claims.clone(),
                containers: scope.containers.clone(),
                pins: scope.pins.clone(),
                spared: scope.spared.clone(),
                useless_since: states.trouble_since,
                takeover: Stored::save(&scope.takeover),
                agent_stopped,
                has_left,
            },
            epilogue: PostDrainV1 {
                leave: rules.leave,
                begun: matches!(drain.post_drain, PostDrainState::Running(_)),
                errands: drain.post_drain.pending().iter().map(Stored::save).collect(),
            },
            restored: drain.resume == ResumeState::Restored,
            traffic: TrafficV1 {
                passages: Stored::save(&states.traffic),
                units: states.serving_units.clone(),
                settled: states.traffic_settled.clone(),
                unexcluded: states.exclusion.refusal.clone(),
                label_failures: states.exclusion.failures,
            },
            disks: DisksV1 { left_in_use: left_in_use.collect() },
            only: Stored::save(&scope.only),
            graph: Some(GraphV1 {
                units: Stored::save(&scope.units),
                providers: Stored::save(&scope.providers),
                defined_mounts: scope.defined_mounts.clone(),
            }),
            forced: states.forced.clone(),
        }
    }

    fn load(self) -> Drain {
        let Self { migration: cluster, epilogue: post_drain, traffic, .. } = self;
        let rules = Rules {
            trigger: self.trigger,
            schedule: self.budget.load(),
            drain_mode: self.manner,
            terminates_at: self.terminates,
            keeps_workloads: self.keeps,
            is_commanded: self.commanded,
            is_for_notice: self.for_notice,
            kills_units: self.kills_units,
            evacuates: self.evacuates,
            force: cluster.forced,
            kill_holders: self.kill_holders,
            leave: post_drain.leave,
            gentle: cluster.gentle,
        };
        let passed = |(id, detail)| (id, StoredReason(GateState::Passed, detail).into());
        let undo: Undo = self.undo.load();
        let (units, providers, defined_mounts) = match self.graph {
            Some(graph) => (graph.units.load(), graph.providers.load(), graph.defined_mounts),
            None => (undo.units.clone(), Vec::new(), BTreeSet::new()),
        };
        let mut scope = Scope {
            only: self.only.load(),
            units,
            providers,
            defined_mounts,
            survey: match (self.surveyed, self.survey_again) {
                (false, _) => SurveyState::Pending,
                (true, false) => SurveyState::Done,
                (true, true) => SurveyState::Stale,
            },
            users: self.users,
            holders: self.holders,
            resident: self.resident,
            spared: cluster.spared,
            left_in_use: self.disks.left_in_use.into_iter().map(passed).collect(),
            containers: cluster.containers,
            pins: cluster.pins,
            has_listed: cluster.enrolled,
            claims: cluster.claims,
            takeover: cluster.takeover.load(),
            ..Scope::default()
        };
        let mut states = StepStates {
            cordon: if self.announced || cluster.cordoned {
                CordonState::Done
            } else {
                CordonState::Pending
            },
            confirm: if self.confirmed { ConfirmState::Given } else { ConfirmState::Awaited },
            units: self.units.load(),
            traffic: traffic.passages.load(),
            serving_units: traffic.units,
            traffic_settled: traffic.settled,
            exclusion: ExclusionState {
                refusal: traffic.unexcluded,
                failures: traffic.label_failures,
            },
            agent: match cluster.agent_stopped {
                None => AgentState::Running,
                Some(youngest) if cluster.has_left => AgentState::Left { youngest },
                Some(youngest) => AgentState::Stopped { youngest },
            },
            terminated: self.warned,
            forced: self.forced,
            trouble_since: cluster.useless_since,
            is_aborted: cluster.aborted,
            ..StepStates::default()
        };
        for (id, eviction) in cluster.tenants {
            scope.workloads.insert(id.clone(), eviction.load(id, &mut states));
        }
        Drain {
            rules,
            phase: self.phase.load(),
            execution: Execution { scope, states, undo },
            gates: self.gates.into_iter().map(load_gate).collect(),
            authorisation: Authorisation {
                stands: self.detach_authorised,
                retraction: self.retract,
            },
            post_drain: match post_drain.begun {
                true => PostDrainState::Running(post_drain.errands.load()),
                false => PostDrainState::AwaitingFact(post_drain.errands.load()),
            },
            resume: if self.restored { ResumeState::Restored } else { ResumeState::NotBegun },
        }
    }
}

impl EvictionV1 {
    fn save(workload: &ClusterWorkload, states: &StepStates) -> Self {
        let state = states.eviction(&workload.id);
        let mut stored = Self {
            tenant: Stored::save(workload),
            due: *state != EvictState::Queued,
            asked: state.is_accepted(),
            troubled: states.replacements.get(&workload.id).map(|it| match *it {
                ReplacementState::MissingSince(since) => (since, false),
                ReplacementState::UnhealthySince(since) => (since, true),
            }),
            ..Self::default()
        };
        match state {
            EvictState::Refused(reason) => stored.refused = Some(reason.clone()),
            EvictState::NoRoom(reason) => stored.no_room = Some(reason.clone()),
            EvictState::Signalled { at, .. } => stored.signalled = Some(*at),
            EvictState::Queued | EvictState::Due | EvictState::Accepted => {}
        }
        stored
    }

    fn load(self, id: Text, states: &mut StepStates) -> ClusterWorkload {
        let state = match (self.signalled, self.refused, self.no_room) {
            (Some(at), ..) => EvictState::Signalled { at, was_accepted: self.asked },
            _ if self.asked => EvictState::Accepted,
            (_, Some(reason), _) => EvictState::Refused(reason),
            (.., Some(reason)) => EvictState::NoRoom(reason),
            _ if self.due => EvictState::Due,
            _ => EvictState::Queued,
        };
        states.evictions.insert(id.clone(), state);
        states.replacements.extend(self.troubled.map(|(since, is_unhealthy)| match is_unhealthy {
            true => (id, ReplacementState::UnhealthySince(since)),
            false => (id, ReplacementState::MissingSince(since)),
        }));
        self.tenant.load()
    }
}

impl Stored for TakeoverV1 {
    type Runtime = Takeover;

    fn save(takeover: &Takeover) -> Self {
        match takeover {
            Takeover::Chosen => Self::Chosen,
            Takeover::Forced(trouble) => Self::Forced(trouble.to_string()),
        }
    }

    fn load(self) -> Takeover {
        match self {
            Self::Chosen => Takeover::Chosen,
            Self::Forced(reason) => Takeover::Forced(Trouble::Reported(reason)),
        }
    }
}

impl Stored for TrafficDrainV1 {
    type Runtime = TrafficDrain;

    fn save(traffic: &TrafficDrain) -> Self {
        let (began, last, evidence) = match &traffic.state {
            TrafficState::Withdrawing { began, last } => (*began, last.clone(), None),
            TrafficState::Withdrawn { began, evidence, .. } => {
                (*began, None, Stored::save(evidence))
            }
            TrafficState::Over { .. } => (None, None, None),
        };
        Self {
            gate: traffic.gate.as_ref().map(GateStatus::to_gate),
            out: traffic.is_out,
            committed: traffic.is_committed,
            over: traffic.is_over(),
            withdrawn: traffic.withdrawn_at(),
            from: traffic.from.clone(),
            failures: traffic.failures.clone(),
            began,
            last,
            evidence,
            stuck_since: traffic.stuck_since,
        }
    }

    fn load(self) -> TrafficDrain {
        let Self { began, last, from, failures, stuck_since, .. } = self;
        let state = match self.withdrawn {
            withdrawn_at if self.over => TrafficState::Over { withdrawn_at },
            Some(at) => TrafficState::Withdrawn { began, at, evidence: self.evidence.load() },
            None => TrafficState::Withdrawing { began, last },
        };
        let (gate, is_out, is_committed) = (self.gate.map(load_gate), self.out, self.committed);
        TrafficDrain {
            state,
            gate,
            is_out,
            is_committed,
            from,
            failures,
            stuck_since,
            is_delegated: false,
        }
    }
}

fn load_gate(Gate { name, state, detail }: Gate) -> GateStatus {
    GateStatus::new(name, StoredReason(state, detail))
}
