//! The gates that concern the node as a whole.

use std::fmt;

use facts::gate::GateState;
use facts::text::{Text, listed};
use facts::verdict::Holder;

use super::explain::Explain;
use crate::settings::OrchestratorKind;

/// The `cordon` gate, which also stands for the survey of the volumes.
#[derive(Clone, Debug)]
pub enum CordonReason {
    MountTableChanging,
    Surveying,
    SurveyFailed(String),
    AwaitsTraffic,
    /// With the error of the last attempt.
    Announcing(Option<String>),
    /// There is no cluster, so nothing is cordoned.
    Surveyed(VolumeCount),
    InPlace(VolumeCount, OrchestratorKind),
    Cordoned {
        volumes: VolumeCount,
        joins_other_drain: bool,
        pins: Vec<Holder>,
    },
    Trouble(Trouble),
    TakenOver(Trouble),
    Uncordoned,
    /// Why the orchestrator's list of workloads may lack some.
    IncompleteList(String),
    /// Why some workloads are not stopped without `--force`.
    Objections(Vec<String>),
}

impl Explain for CordonReason {
    fn state(&self) -> GateState {
        match self {
            Self::Surveyed(_) | Self::InPlace(..) | Self::Cordoned { .. } => GateState::Passed,
            Self::SurveyFailed(_)
            | Self::TakenOver(_)
            | Self::Uncordoned
            | Self::IncompleteList(_)
            | Self::Objections(_) => GateState::Failed,
            _ => GateState::Waiting,
        }
    }
}

impl fmt::Display for CordonReason {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::MountTableChanging => {
                write!(out, "the mount table keeps changing while it is read")
            }
            Self::Surveying => write!(out, "looking for the volumes' users"),
            Self::SurveyFailed(error) => write!(out, "cannot look for the volumes' users: {error}"),
            Self::AwaitsTraffic => {
                write!(out, "the orchestrator is told once the traffic has left")
            }
            Self::Announcing(None) => write!(out, "telling the orchestrator"),
            Self::Announcing(Some(error)) => {
                write!(out, "cannot tell the orchestrator, trying again: {error}")
            }
            Self::Surveyed(volumes) => write!(out, "{volumes}"),
            Self::InPlace(volumes, kind) => {
                write!(out, "{volumes}; nothing is asked of {}", kind.title())
            }
            Self::Cordoned { volumes, joins_other_drain, pins } => {
                let joined =
                    if *joins_other_drain { ", and someone else's drain is joined" } else { "" };
                write!(out, "the node takes no new work{joined}; {volumes}")?;
                if pins.is_empty() {
                    Ok(())
                } else {
                    write!(out, "; may be pinned by {}", listed(pins))
                }
            }
            Self::Trouble(trouble) => write!(out, "{trouble}"),
            Self::TakenOver(trouble) => {
                write!(out, "{trouble}; node-watcher stops the remaining workloads itself")
            }
            Self::Uncordoned => write!(out, "someone has let the node take work again"),
            Self::IncompleteList(reason) => write!(out, "{reason}"),
            Self::Objections(objections) => write!(out, "{}", listed(objections)),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct VolumeCount(pub usize);

impl fmt::Display for VolumeCount {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} volume{} to free", self.0, if self.0 == 1 { "" } else { "s" })
    }
}

/// Why the orchestrator cannot be relied on just now.
#[derive(Clone, Debug)]
pub enum Trouble {
    Unreadable(OrchestratorKind, String),
    CordonFails(String),
    NoAnswerYet(OrchestratorKind),
    AgentSilent(OrchestratorKind),
    EvictionsFail(OrchestratorKind, String),
    /// As its adapter or an earlier daemon has put it.
    Reported(String),
}

impl fmt::Display for Trouble {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unreadable(kind, error) => {
                write!(out, "{} cannot be read: {error}", kind.title())
            }
            Self::CordonFails(error) => write!(out, "cannot cordon the node: {error}"),
            Self::NoAnswerYet(kind) => write!(out, "asking {}", kind.title()),
            Self::AgentSilent(kind) => {
                write!(out, "{} does not hear from this node's agent", kind.title())
            }
            Self::EvictionsFail(kind, error) => {
                write!(out, "{} fails to evict workloads: {error}", kind.title())
            }
            Self::Reported(reason) => write!(out, "{reason}"),
        }
    }
}

/// The `confirm` gate of the external orchestrator.
#[derive(Clone, Debug)]
pub enum ConfirmReason {
    Awaited,
    Given,
    Hurried,
}

impl Explain for ConfirmReason {
    fn state(&self) -> GateState {
        match self {
            Self::Given | Self::Hurried => GateState::Passed,
            Self::Awaited => GateState::Waiting,
        }
    }
}

impl fmt::Display for ConfirmReason {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Awaited => {
                write!(out, "waiting for the orchestrator to run `node-watcher confirm`")
            }
            Self::Given => write!(out, "the orchestrator has confirmed"),
            Self::Hurried => write!(out, "skipped by hurry"),
        }
    }
}

/// The `agent` gate of a drain that does without the orchestrator.
#[derive(Clone, Debug)]
pub enum AgentReason {
    AwaitsTraffic,
    Stopping(Text),
    Stopped,
    Failed(String),
}

impl Explain for AgentReason {
    fn state(&self) -> GateState {
        match self {
            Self::Stopped => GateState::Passed,
            Self::Failed(_) => GateState::Failed,
            _ => GateState::Waiting,
        }
    }
}

impl fmt::Display for AgentReason {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AwaitsTraffic => write!(out, "stops once the pods are out of service"),
            Self::Stopping(unit) => write!(out, "stopping {unit}"),
            Self::Stopped => write!(out, "stopped, so that it starts nothing again"),
            Self::Failed(error) => write!(out, "cannot stop it: {error}"),
        }
    }
}

/// The `publish` gate.
#[derive(Clone, Debug)]
pub enum PublishReason {
    AwaitsGates,
    Writing,
    Recorded(u64),
    Failed(String),
}

impl Explain for PublishReason {
    fn state(&self) -> GateState {
        match self {
            Self::Recorded(_) => GateState::Passed,
            Self::Failed(_) => GateState::Failed,
            _ => GateState::Waiting,
        }
    }

    fn is_queued(&self) -> bool {
        matches!(self, Self::AwaitsGates)
    }
}

impl fmt::Display for PublishReason {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AwaitsGates => write!(out, "waits for the other gates"),
            Self::Writing => write!(out, "writing the final fact"),
            Self::Recorded(seq) => write!(out, "the final fact is number {seq}"),
            Self::Failed(error) => write!(out, "the final fact is not recorded: {error}"),
        }
    }
}

/// The `leave` and `on-drained` gates.
#[derive(Clone, Debug)]
pub enum PostDrainReason {
    Leaving,
    RunningHook,
    Retrying(String),
    Left,
    HookRan,
    DrainIncomplete,
    OutOfTime,
    LeaveFailed(String),
    HookFailed(String),
}

impl Explain for PostDrainReason {
    fn state(&self) -> GateState {
        match self {
            Self::Left | Self::HookRan => GateState::Passed,
            Self::DrainIncomplete
            | Self::OutOfTime
            | Self::LeaveFailed(_)
            | Self::HookFailed(_) => GateState::Failed,
            _ => GateState::Waiting,
        }
    }
}

impl fmt::Display for PostDrainReason {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Leaving => write!(out, "stopping the agent, and removing the node"),
            Self::RunningHook => write!(out, "running the hook"),
            Self::Retrying(error) => write!(out, "trying again: {error}"),
            Self::Left => {
                write!(out, "the agent is stopped, and the node is removed from the cluster")
            }
            Self::HookRan => write!(out, "the hook has run"),
            Self::DrainIncomplete => {
                write!(
                    out,
                    "the node was not removed from the cluster, because the drain did not finish normally"
                )
            }
            Self::OutOfTime => write!(out, "there was no time left for it"),
            Self::LeaveFailed(error) => write!(out, "{error}; `resume` before trying again"),
            Self::HookFailed(error) => write!(out, "{error}"),
        }
    }
}
