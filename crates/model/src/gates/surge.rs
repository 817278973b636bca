//! The `surge` gate. Each string is the orchestrator's account of the new instance.

use std::fmt;

use facts::gate::GateState;

use super::explain::Explain;

#[derive(Clone, Debug)]
pub enum SurgeReason {
    Asking,
    Starting(String),
    Healthy(String),
    Impossible(String),
    /// A commanded drain aborts, and the old instance goes on serving.
    Failed(String),
    /// A drain that has to finish stops the old instance all the same.
    GivenUp(String),
    Returning(String),
    /// A drain that has to finish leaves the count to the controller, or to the next boot.
    NotReturned(String),
    Returned,
}

impl Explain for SurgeReason {
    fn state(&self) -> GateState {
        match self {
            Self::Asking | Self::Starting(_) | Self::Returning(_) => GateState::Waiting,
            Self::Failed(_) => GateState::Failed,
            _ => GateState::Passed,
        }
    }
}

impl fmt::Display for SurgeReason {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Asking => write!(out, "asking for one more instance"),
            Self::Starting(state) | Self::Healthy(state) => write!(out, "{state}"),
            Self::Impossible(why) => {
                write!(out, "no extra instance can be started, so the old one stops first: {why}")
            }
            Self::Failed(state) => write!(out, "{state}, so the old instance is left running"),
            Self::GivenUp(state) => write!(out, "{state}, and this drain waits no longer"),
            Self::Returning(state) => write!(out, "the count has yet to go back: {state}"),
            Self::NotReturned(state) => {
                write!(
                    out,
                    "the replica count stays raised until the controller or the next boot restores it: {state}"
                )
            }
            Self::Returned => write!(out, "the new instance took over, and the count is as before"),
        }
    }
}
