//! The gates of the traffic that has to leave before a workload stops.

use std::fmt;
use std::time::Duration;

use facts::gate::GateState;
use facts::text::listed;

use super::explain::Explain;
use crate::time::spoken;
use crate::traffic::Evidence;

/// The `traffic` and `shutdown-delay` gates.
#[derive(Clone, Debug)]
pub enum TrafficReason {
    Searching,
    Withdrawing,
    Retrying(Vec<String>),
    LastInstance(String),
    Watching(WithdrawnFrom, Connections),
    HandingBack,
    SaysDone(WithdrawnFrom),
    Quiet(WithdrawnFrom, Duration),
    /// It passes all the same: a lost request is no reason to keep a volume attached.
    TimeUp(WithdrawnFrom),
    Hurried,
    ToldToStop,
    DelayOver,
    LeftRunning(Vec<String>),
}

impl Explain for TrafficReason {
    fn state(&self) -> GateState {
        match self {
            Self::SaysDone(_)
            | Self::Quiet(..)
            | Self::TimeUp(_)
            | Self::Hurried
            | Self::ToldToStop
            | Self::DelayOver => GateState::Passed,
            Self::LeftRunning(_) => GateState::Failed,
            _ => GateState::Waiting,
        }
    }
}

impl fmt::Display for TrafficReason {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Searching => write!(out, "looking for the units that take traffic"),
            Self::Withdrawing => write!(out, "withdrawing it"),
            Self::Retrying(failures) => {
                write!(out, "cannot be withdrawn, trying again: {}", listed(failures))
            }
            Self::LastInstance(reason) => write!(out, "keeps its traffic: {reason}"),
            Self::Watching(from, seen) => write!(out, "{from}{seen}"),
            Self::HandingBack => write!(out, "handing its place back to the balancers"),
            Self::SaysDone(from) => write!(out, "{from}it says that it is done"),
            Self::Quiet(from, quiet) => {
                write!(out, "{from}no request for {}, and none unanswered", spoken(*quiet))
            }
            Self::TimeUp(from) => write!(out, "{from}timed out waiting for its requests to end"),
            Self::Hurried => write!(out, "skipped by hurry"),
            Self::ToldToStop => write!(out, "has been told to stop"),
            Self::DelayOver => write!(out, "the delay is over"),
            Self::LeftRunning(failures) => write!(out, "is left running: {}", listed(failures)),
        }
    }
}

/// The load balancers that no longer send a workload traffic.
#[derive(Clone, Debug)]
pub struct WithdrawnFrom(pub Vec<String>);

impl fmt::Display for WithdrawnFrom {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() { Ok(()) } else { write!(out, "is out of {}; ", listed(&self.0)) }
    }
}

/// What is known of a workload's connections.
#[derive(Clone, Debug)]
pub enum Connections {
    NotYetCounted,
    Counted(Evidence),
    Unreadable(String),
}

impl fmt::Display for Connections {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotYetCounted => write!(out, "counting its connections"),
            Self::Counted(evidence) => write!(out, "{evidence}"),
            Self::Unreadable(error) => write!(out, "its connections cannot be seen: {error}"),
        }
    }
}

/// The `load-balancers` gate.
#[derive(Clone, Debug)]
pub enum ExclusionReason {
    Labelling,
    Refused(String),
    Labelled,
    GivenUp(String),
}

impl Explain for ExclusionReason {
    fn state(&self) -> GateState {
        match self {
            Self::Labelled | Self::GivenUp(_) => GateState::Passed,
            _ => GateState::Waiting,
        }
    }
}

impl fmt::Display for ExclusionReason {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Labelling => write!(out, "labelling the node as excluded"),
            Self::Refused(reason) => write!(out, "the node stays in the load balancers: {reason}"),
            Self::Labelled => write!(out, "the node is labelled as excluded"),
            Self::GivenUp(error) => write!(out, "the node cannot be labelled: {error}"),
        }
    }
}
