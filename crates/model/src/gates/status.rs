//! A gate as the model has it.

use std::fmt;

use facts::gate::{Gate, GateId, GateState};

use super::explain::Explain;
use super::node::{AgentReason, ConfirmReason, CordonReason, PostDrainReason, PublishReason};
use super::resume::Losses;
use super::surge::SurgeReason;
use super::traffic::{ExclusionReason, TrafficReason};
use super::volumes::{ClaimReason, TitledVolumeReason};
use super::workloads::{DataReason, EvictReason, ReplacementReason, UnitReason};

#[derive(Clone, Debug)]
pub struct GateStatus {
    pub(crate) id: GateId,
    pub(crate) reason: Reason,
}

macro_rules! reasons {
    ($($variant:ident($kind:ty),)+) => {
        #[derive(Clone, Debug)]
        pub(crate) enum Reason {
            $($variant($kind),)+
        }

        $(impl From<$kind> for Reason {
            fn from(reason: $kind) -> Self {
                Self::$variant(reason)
            }
        })+

        impl Reason {
            pub fn explained(&self) -> &dyn Explain {
                match self {
                    $(Self::$variant(reason) => reason,)+
                }
            }
        }
    };
}

reasons! {
    Cordon(CordonReason),
    Confirm(ConfirmReason),
    Resume(Losses),
    Surge(SurgeReason),
    Traffic(TrafficReason),
    Exclusion(ExclusionReason),
    Data(DataReason),
    Replacement(ReplacementReason),
    Evict(EvictReason),
    Agent(AgentReason),
    Unit(UnitReason),
    Volume(TitledVolumeReason),
    Claim(ClaimReason),
    Publish(PublishReason),
    PostDrain(PostDrainReason),
    Stored(StoredReason),
}

/// What an earlier daemon said. It is stored as text, and lasts until its step runs again.
#[derive(Clone, Debug)]
pub(crate) struct StoredReason(pub GateState, pub String);

impl GateStatus {
    pub(crate) fn new(id: GateId, reason: impl Into<Reason>) -> Self {
        Self { id, reason: reason.into() }
    }

    pub(crate) fn state(&self) -> GateState {
        self.reason.explained().state()
    }

    pub(crate) fn is_waiting(&self) -> bool {
        self.state() == GateState::Waiting
    }

    /// Whether it is itself a reason for the drain not having finished.
    pub(crate) fn blocks(&self) -> bool {
        self.state() != GateState::Passed && self.id != GateId::Publish
    }

    /// Whether a disruption budget, or another policy of the cluster, keeps its workload here.
    pub(crate) fn is_refused(&self) -> bool {
        matches!(self.reason, Reason::Evict(EvictReason::Refused(_)))
    }

    /// Whether it has passed only because a drain that has to finish waits no longer.
    pub(crate) fn is_given_up(&self) -> bool {
        matches!(
            self.reason,
            Reason::Claim(ClaimReason::Stuck { is_awaited: false, .. })
                | Reason::Replacement(ReplacementReason::StillStarting(_))
                | Reason::Surge(SurgeReason::GivenUp(_) | SurgeReason::NotReturned(_))
        )
    }

    pub fn is_queued(&self) -> bool {
        self.reason.explained().is_queued()
    }

    pub fn to_gate(&self) -> Gate {
        let detail = self.reason.explained().to_string();
        Gate { name: self.id.clone(), state: self.state(), detail }
    }
}

impl Explain for StoredReason {
    fn state(&self) -> GateState {
        self.0
    }
}

impl fmt::Display for StoredReason {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.1)
    }
}
