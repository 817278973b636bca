//! What the steps remember between passes. A volume's step has no state here: it reads the volume's
//! own verdict.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use facts::claim::Claim;
use facts::forced::Forced;
use facts::process::ProcessId;
use facts::text::Text;
use facts::volume::VolumeId;

use super::surge::SurgeState;
use crate::cluster::{ClusterWorkload, Eviction, Failure, Life};
use crate::gates::resume::Loss;
use crate::gates::status::GateStatus;
use crate::gates::traffic::TrafficReason;
use crate::storage::mounts::MountCopy;
use crate::storage::stall::Stall;
use crate::time::BootTime;
use crate::traffic::Evidence;

#[derive(Clone, Debug, Default)]
pub struct StepStates {
    pub cordon: CordonState,
    pub confirm: ConfirmState,
    pub units: BTreeMap<Text, UnitState>,
    pub evictions: BTreeMap<Text, EvictState>,
    /// The evictions that have failed each time that they were tried.
    pub failing: BTreeMap<Text, FailingEviction>,
    pub replacements: BTreeMap<Text, ReplacementState>,
    /// Since when each replacement has been placed, and is not yet healthy.
    pub starting_since: BTreeMap<Text, BootTime>,
    /// Since when each claim has been attached, although the node has let go of it.
    pub detaching_since: BTreeMap<Claim, BootTime>,
    pub surges: BTreeMap<Text, SurgeState>,
    pub traffic: BTreeMap<Text, TrafficDrain>,
    /// The machine's own units that may take traffic, as they were when their step first ran.
    pub serving_units: Option<BTreeSet<Text>>,
    /// Workloads whose place at the balancers is handed back, and delays that were cut short.
    pub traffic_settled: BTreeSet<Text>,
    pub exclusion: ExclusionState,
    pub agent: AgentState,
    pub final_proofs: FinalProofs,
    /// When each unmount began.
    pub unmounts: BTreeMap<VolumeId, BootTime>,
    pub copies: BTreeMap<VolumeId, CopyState>,
    pub diagnosis: Diagnosis,
    pub forced: BTreeSet<Forced>,
    /// All that the plan has at any time taken away for good.
    pub losses: BTreeSet<Loss>,
    /// Leftover holders that have had SIGTERM, each with the end of its grace period.
    pub terminated: Vec<(ProcessId, BootTime)>,
    /// Since when the orchestrator has been of no use.
    pub trouble_since: Option<BootTime>,
    /// A commanded drain has met something that it does not force, and stops nothing more.
    pub is_aborted: bool,
    /// The next moment at which a step's timeout ends.
    pub wake: Option<BootTime>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum CordonState {
    #[default]
    Pending,
    /// The node is cordoned, or the outside orchestrator has been told.
    Done,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ConfirmState {
    #[default]
    Awaited,
    Given,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum UnitState {
    /// It has to be inspected first, so that `resume` knows how to start it again.
    #[default]
    Found,
    Stopping,
    Stopped,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum EvictState {
    /// It waits for an earlier stage.
    #[default]
    Queued,
    Due,
    /// The orchestrator may accept it later.
    Refused(String),
    NoRoom(String),
    Accepted,
    /// The daemon has sent it SIGTERM itself.
    Signalled {
        at: BootTime,
        was_accepted: bool,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct FailingEviction {
    pub since: BootTime,
    pub latest: BootTime,
    pub is_denial: bool,
}

/// The copies of an unmounted volume in other namespaces.
#[derive(Clone, Debug)]
pub enum CopyState {
    /// They may yet go by themselves.
    SeenSince(BootTime),
    Found(Vec<MountCopy>),
}

/// Why the volumes that are waited for have stopped taking requests.
#[derive(Clone, Debug, Default)]
pub struct Diagnosis {
    pub made: Option<BootTime>,
    pub stalls: BTreeMap<VolumeId, Stall>,
}

/// A replacement that is doing well has no state.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReplacementState {
    MissingSince(BootTime),
    UnhealthySince(BootTime),
}

/// One workload's way out of its load balancers.
#[derive(Clone, Debug, Default)]
pub struct TrafficDrain {
    pub state: TrafficState,
    /// None while there is nothing to tell of.
    pub gate: Option<GateStatus>,
    /// Some balancer may have been told. While that is so, nothing is put back.
    pub is_out: bool,
    /// Its workload is being stopped, so an abort does not give it its traffic back.
    pub is_committed: bool,
    /// The controller withdraws it, during its eviction.
    pub is_delegated: bool,
    /// The balancers that have withdrawn it, and why the others have not.
    pub from: Vec<String>,
    pub failures: Vec<String>,
    /// Since when the orchestrator has refused to stop it, although it is withdrawn.
    pub stuck_since: Option<BootTime>,
}

#[derive(Clone, Debug)]
pub enum TrafficState {
    /// `last` says since when it has been the last healthy instance, and who says so.
    Withdrawing {
        began: Option<BootTime>,
        last: Option<(BootTime, String)>,
    },
    /// Every balancer has answered `at` that time, or has been given up on.
    Withdrawn {
        began: Option<BootTime>,
        at: BootTime,
        evidence: Option<Evidence>,
    },
    Over {
        withdrawn_at: Option<BootTime>,
    },
}

#[derive(Clone, Debug, Default)]
pub struct ExclusionState {
    /// Why the node may not be excluded yet.
    pub refusal: Option<String>,
    pub failures: u32,
}

/// `youngest` is the start time of the newest process when the agent was stopped. An agent that is
/// newer has been started again.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum AgentState {
    #[default]
    Running,
    Stopped {
        youngest: u64,
    },
    /// The node has been removed from the cluster too.
    Left {
        youngest: u64,
    },
}

/// Once every gate has passed, the volumes are proven once more for the final fact.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum FinalProofs {
    #[default]
    NotDue,
    Due {
        since: BootTime,
        raise_fences: bool,
    },
}

impl StepStates {
    /// What a drain takes over from an earlier one that is still in force.
    pub fn carried_on(self, was_draining: bool) -> Self {
        let mut traffic = self.traffic;
        traffic.retain(|_, it| it.is_out || it.withdrawn_at().is_some());
        // A proxy may have been reloaded since, so it is told again.
        for it in traffic.values_mut().filter(|it| it.is_out && it.is_over()) {
            *it = TrafficDrain {
                is_out: true,
                is_committed: it.is_committed,
                ..TrafficDrain::default()
            };
        }
        let mut next = Self {
            traffic,
            traffic_settled: self.traffic_settled,
            exclusion: ExclusionState { failures: 0, ..self.exclusion },
            agent: self.agent,
            forced: self.forced,
            ..Self::default()
        };
        // After a drain has ended, the orchestrator may put work back without telling us.
        if was_draining {
            (next.confirm, next.evictions, next.replacements) =
                (self.confirm, self.evictions, self.replacements);
        }
        next
    }

    pub fn unit(&self, name: &Text) -> UnitState {
        self.units.get(name).copied().unwrap_or_default()
    }

    pub fn eviction(&self, id: &Text) -> &EvictState {
        self.evictions.get(id).unwrap_or(&EvictState::Queued)
    }

    pub fn note_failure(&mut self, id: &Text, is_denial: bool, now: BootTime) {
        let since =
            self.failing.get(id).filter(|it| it.is_denial == is_denial).map_or(now, |it| it.since);
        self.failing.insert(id.clone(), FailingEviction { since, latest: now, is_denial });
    }

    pub fn take_eviction(&mut self, id: &Text, answer: Eviction, now: BootTime) {
        match answer {
            Eviction::Failed(Failure { is_denial, .. }) => self.note_failure(id, is_denial, now),
            _ => _ = self.failing.remove(id),
        }
        if let Some(state) = self.evictions.get_mut(id) {
            state.take_answer(answer);
        }
    }

    /// Whether the workload's new instance is healthy already.
    pub fn has_surged(&self, id: &Text) -> bool {
        self.surges.get(id).is_some_and(SurgeState::has_new_instance)
    }

    /// Whether the orchestrator is stopping the workload, or has.
    pub fn is_stopping(&self, workload: &ClusterWorkload) -> bool {
        self.eviction(&workload.id).is_accepted() || workload.life != Life::Running
    }

    /// Why the orchestrator keeps the workload running.
    pub fn refusal(&self, workload: &ClusterWorkload) -> Option<&String> {
        match self.eviction(&workload.id) {
            EvictState::Refused(reason) if workload.life == Life::Running => Some(reason),
            _ => None,
        }
    }

    /// Whether the traffic of some unit has yet to leave.
    pub fn are_units_serving(&self) -> bool {
        let is_serving = |unit: &Text| self.traffic.get(unit).is_some_and(|it| !it.is_over());
        self.serving_units.iter().flatten().any(is_serving)
    }
}

impl FailingEviction {
    pub fn time(self) -> Duration {
        self.latest.since(self.since)
    }
}

impl EvictState {
    pub fn is_accepted(&self) -> bool {
        matches!(self, Self::Accepted | Self::Signalled { was_accepted: true, .. })
    }

    fn take_answer(&mut self, answer: Eviction) {
        match (&mut *self, answer) {
            (Self::Signalled { was_accepted, .. }, Eviction::Accepted | Eviction::Overridden) => {
                *was_accepted = true
            }
            (Self::Signalled { .. } | Self::Accepted, _) => {}
            (_, Eviction::Accepted | Eviction::Overridden) => *self = Self::Accepted,
            (_, Eviction::Refused(reason) | Eviction::Failed(Failure { reason, .. })) => {
                *self = Self::Refused(reason)
            }
            (_, Eviction::NoRoom(reason)) => *self = Self::NoRoom(reason),
        }
    }
}

impl Default for TrafficState {
    fn default() -> Self {
        Self::Withdrawing { began: None, last: None }
    }
}

impl TrafficDrain {
    pub fn is_over(&self) -> bool {
        matches!(self.state, TrafficState::Over { .. })
    }

    pub fn withdrawn_at(&self) -> Option<BootTime> {
        match self.state {
            TrafficState::Withdrawing { .. } => None,
            TrafficState::Withdrawn { at, .. } => Some(at),
            TrafficState::Over { withdrawn_at } => withdrawn_at,
        }
    }

    pub fn end(&mut self) {
        self.state = TrafficState::Over { withdrawn_at: self.withdrawn_at() };
    }

    /// Ends it before its traffic has left.
    pub fn cut_short(&mut self, reason: TrafficReason) {
        if let Some(gate) = self.gate.as_mut().filter(|gate| gate.is_waiting()) {
            gate.reason = reason.into();
        }
        self.end();
    }
}
