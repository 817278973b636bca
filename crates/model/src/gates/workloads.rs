//! The gates of units, allocations and pods.

use std::fmt;
use std::time::Duration;

use facts::gate::GateState;
use facts::text::{Text, listed};

use super::explain::{Explain, ProcessName};
use crate::settings::OrchestratorKind;
use crate::time::spoken;

/// The `stop` gate of a unit.
#[derive(Clone, Debug)]
pub enum UnitReason {
    After(Vec<Text>),
    Stopping(Vec<ProcessName>),
    Retrying(String),
    Outlived(Vec<ProcessName>),
    Stopped,
}

impl Explain for UnitReason {
    fn state(&self) -> GateState {
        match self {
            Self::Stopped => GateState::Passed,
            _ => GateState::Waiting,
        }
    }

    fn is_queued(&self) -> bool {
        matches!(self, Self::After(_))
    }
}

impl fmt::Display for UnitReason {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::After(others) => write!(out, "stops after {}", listed(others)),
            Self::Stopping(processes) => stopping(processes, out),
            Self::Retrying(error) => write!(out, "cannot stop it, trying again: {error}"),
            Self::Outlived(processes) => {
                write!(out, "the unit has stopped, but {} lives on", listed(processes))
            }
            Self::Stopped => write!(out, "stopped, and its processes are gone"),
        }
    }
}

/// The `stop` gate of an allocation or a pod.
#[derive(Clone, Debug)]
pub enum EvictReason {
    AwaitsLoadBalancers,
    AfterOrdinaryWork,
    Last,
    AfterLowerPriority,
    AfterReplica,
    AfterServices,
    MayFinish,
    LeftToOtherDrain,
    ReplacementUnhealthy,
    /// The orchestrator's reason, such as a disruption budget.
    Refused(String),
    /// With the time for which its eviction has failed.
    KeepsFailing(String, Duration),
    AwaitsSurge,
    AwaitsTraffic,
    Asking(OrchestratorKind),
    Retrying(String),
    Stopping(Vec<ProcessName>),
    OutOfTime(Vec<ProcessName>),
    AwaitsAgent,
    Terminated(Vec<ProcessName>),
    Killed(Vec<ProcessName>),
    /// The orchestrator counts it as ended.
    Outlived {
        kind: OrchestratorKind,
        id: Text,
        processes: Vec<ProcessName>,
    },
    Aborted,
    NoRoom(String),
    Stopped,
}

impl Explain for EvictReason {
    fn state(&self) -> GateState {
        match self {
            Self::Stopped => GateState::Passed,
            Self::NoRoom(_) | Self::KeepsFailing(..) => GateState::Failed,
            _ => GateState::Waiting,
        }
    }

    fn is_queued(&self) -> bool {
        matches!(
            self,
            Self::AfterOrdinaryWork
                | Self::Last
                | Self::AfterServices
                | Self::AfterLowerPriority
                | Self::AfterReplica
                | Self::AwaitsSurge
                | Self::AwaitsTraffic
        )
    }
}

impl fmt::Display for EvictReason {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AwaitsLoadBalancers => write!(out, "waits for the load balancers"),
            Self::AfterOrdinaryWork => write!(out, "stops after the ordinary workloads"),
            Self::Last => write!(out, "stops last"),
            Self::AfterLowerPriority => write!(out, "stops after those of lower priority"),
            Self::AfterReplica => write!(
                out,
                "stops after another replica, which is being taken out of its load balancers"
            ),
            Self::AfterServices => write!(out, "stops once the services have been told to stop"),
            Self::KeepsFailing(reason, time) => write!(
                out,
                "is left running, because its eviction has failed for {}: {reason}",
                spoken(*time)
            ),
            Self::MayFinish => write!(out, "may finish until the deadline"),
            Self::LeftToOtherDrain => write!(out, "is left to the drain that someone else began"),
            Self::ReplacementUnhealthy => write!(out, "waits, because a replacement is unhealthy"),
            Self::Refused(reason) => write!(out, "{reason}"),
            Self::AwaitsSurge => write!(out, "waits for its new instance"),
            Self::AwaitsTraffic => write!(out, "waits for its traffic to leave"),
            Self::Asking(kind) => write!(out, "asking {} to stop it", kind.title()),
            Self::Retrying(error) => write!(out, "cannot be stopped, trying again: {error}"),
            Self::Stopping(processes) => stopping(processes, out),
            Self::OutOfTime(processes) => {
                write!(out, "is out of time: killing {}", listed(processes))
            }
            Self::AwaitsAgent => write!(out, "waits for the agent to stop"),
            Self::Terminated(processes) => write!(out, "sent SIGTERM to {}", listed(processes)),
            Self::Killed(processes) => write!(out, "sent SIGKILL to {}", listed(processes)),
            Self::Outlived { kind, id, processes } => {
                let (title, noun, names) = (kind.title(), kind.noun(), listed(processes));
                write!(out, "has ended according to {title}, but {names} of {noun} {id} still runs")
            }
            Self::Aborted => write!(out, "is left running"),
            Self::NoRoom(reason) => {
                write!(out, "is left running, for it has nowhere to go: {reason}")
            }
            Self::Stopped => write!(out, "stopped, and its processes are gone"),
        }
    }
}

/// The `data` gate: the copy of a workload's local disk to its replacement.
#[derive(Clone, Debug)]
pub enum DataReason {
    AwaitsStop,
    Copying(String),
    Ended(String),
    Arrived(String),
    StaysHere,
    CutOff(String),
    Lost(String),
}

impl Explain for DataReason {
    fn state(&self) -> GateState {
        match self {
            Self::Ended(_) | Self::Arrived(_) => GateState::Passed,
            Self::StaysHere | Self::CutOff(_) | Self::Lost(_) => GateState::Failed,
            _ => GateState::Waiting,
        }
    }

    fn is_queued(&self) -> bool {
        matches!(self, Self::AwaitsStop)
    }
}

impl fmt::Display for DataReason {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AwaitsStop => write!(out, "is copied once it has stopped"),
            Self::Copying(to) => write!(out, "the agent stays up for the copy to {to}"),
            Self::Ended(to) => {
                write!(out, "the copy to {to} has ended; whether it succeeded is not reported")
            }
            Self::Arrived(to) => write!(out, "the copy to {to} has ended, and its files are there"),
            Self::StaysHere => write!(out, "is not copied: it stays on this node's disk"),
            Self::CutOff(to) => write!(out, "the copy to {to} is cut off"),
            Self::Lost(reason) => write!(out, "is not copied: {reason}"),
        }
    }
}

/// The `replacement` gate. Each string is the orchestrator's account of the replacement.
#[derive(Clone, Debug)]
pub enum ReplacementReason {
    AwaitsStop(String),
    Pending(String),
    Healthy(String),
    Unplaceable(String),
    /// With why it can run only on this node.
    Pinned(String),
    /// A drain that has to finish has waited long enough.
    StillStarting(String),
    InPlace,
    Unhealthy(String),
    TimedOut(String, Duration),
    TakenOver,
}

impl Explain for ReplacementReason {
    fn state(&self) -> GateState {
        match self {
            Self::Healthy(_)
            | Self::Unplaceable(_)
            | Self::Pinned(_)
            | Self::StillStarting(_)
            | Self::InPlace => GateState::Passed,
            Self::Unhealthy(_) | Self::TimedOut(..) | Self::TakenOver => GateState::Failed,
            _ => GateState::Waiting,
        }
    }

    fn is_queued(&self) -> bool {
        matches!(self, Self::AwaitsStop(_))
    }
}

impl fmt::Display for ReplacementReason {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AwaitsStop(state) => write!(out, "{state}"),
            Self::Pending(state) => write!(out, "{state}"),
            Self::Healthy(state) => write!(out, "{state}"),
            Self::Unplaceable(state) => {
                write!(out, "{state}, and this drain does not wait for that")
            }
            Self::Pinned(why) => {
                write!(
                    out,
                    "no replacement is possible: the workload is down until this node is back, because {why}"
                )
            }
            Self::StillStarting(state) => write!(out, "{state}, and this drain waits no longer"),
            Self::InPlace => write!(out, "is not waited for"),
            Self::Unhealthy(state) => write!(out, "{state}"),
            Self::TimedOut(state, after) => write!(out, "{state}, after {}", spoken(*after)),
            Self::TakenOver => {
                write!(out, "cannot be checked, because the orchestrator is failing")
            }
        }
    }
}

fn stopping(processes: &[ProcessName], out: &mut fmt::Formatter<'_>) -> fmt::Result {
    match processes {
        [] => write!(out, "stopping"),
        _ => write!(out, "stopping {}", listed(processes)),
    }
}
