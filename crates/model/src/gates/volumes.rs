//! The gates of volumes, of the disks beneath them, and of claims.

use std::fmt;
use std::net::IpAddr;

use facts::claim::Claim;
use facts::gate::GateState;
use facts::text::{Text, listed};
use facts::verdict::{Holder, Verdict, VerdictKind};
use facts::volume::{VolumeId, VolumeReport};

use super::explain::{Explain, ProcessName};
use crate::settings::OrchestratorKind;
use crate::storage::stack::Obstacle;
use crate::storage::stall::Stall;

/// The `volume` gate.
#[derive(Clone, Debug)]
pub struct TitledVolumeReason {
    pub name: Text,
    pub claims: Vec<Claim>,
    pub reason: VolumeReason,
    /// Why its server cannot be reached.
    pub path_lost: Option<String>,
    pub stall: Option<Stall>,
}

/// Where a volume is on its way from mounted to proven free.
#[derive(Clone, Debug)]
pub enum VolumeReason {
    NotDue(VerdictKind),
    AwaitsCluster,
    AwaitsUsers(Vec<Text>),
    AwaitsAgent,
    AwaitsPluginUnmount,
    AwaitsPlugin,
    AwaitsOrchestrator,
    Leaked(Vec<Text>),
    AwaitsInner(Vec<Text>),
    InnerStays(Vec<Text>),
    MountedSinceSurvey,
    Unmounting,
    UnmountSlow(Backend),
    UnmountFails(String, Vec<Holder>),
    AwaitsCopies(Vec<Holder>),
    AwaitsVolumeOnIt(Text),
    ReplacingFence(VolumeId),
    ClosingMappings,
    Proving,
    ProvingAgain,
    Judged(Box<VolumeReport>),
    LeftInUse(LeftInUse),
}

impl fmt::Display for VolumeReason {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotDue(verdict) => write!(out, "is {verdict}"),
            Self::AwaitsCluster => write!(out, "waits for the cluster's workloads to stop"),
            Self::AwaitsUsers(users) => write!(out, "waits for {}", listed(users)),
            Self::AwaitsAgent => write!(out, "waits for the agent to stop"),
            Self::AwaitsPluginUnmount => write!(out, "waits for its plugin to unmount it"),
            Self::AwaitsPlugin => write!(out, "waits for its plugin to finish with it"),
            Self::AwaitsOrchestrator => {
                write!(out, "is still mounted: the orchestrator has to unmount it")
            }
            Self::Leaked(points) => {
                let remedy = points.iter().map(|point| format!("`umount {}`", point.quoted()));
                write!(out, "is leaked: its plugin has let go, but it needs {}", listed(remedy))
            }
            Self::AwaitsInner(inner) => {
                write!(out, "waits for {}, which is inside it", listed(inner))
            }
            Self::InnerStays(inner) => {
                write!(out, "cannot go: {} stays mounted inside it", listed(inner))
            }
            Self::MountedSinceSurvey => write!(out, "is new: looking for its users"),
            Self::Unmounting => write!(out, "is being unmounted"),
            Self::UnmountSlow(backend) => {
                write!(out, "is being unmounted, and still waits for {backend}")
            }
            Self::UnmountFails(error, holders) if holders.is_empty() => {
                write!(out, "will not unmount ({error})")
            }
            Self::UnmountFails(error, holders) => {
                write!(out, "will not unmount ({error}); stop what holds it: {}", listed(holders))
            }
            Self::AwaitsCopies(holders) => {
                write!(out, "is still mounted in a copy of the mount table, by {}", listed(holders))
            }
            Self::AwaitsVolumeOnIt(volume) => write!(out, "waits for {volume}, which lies on it"),
            Self::ReplacingFence(part) => write!(out, "takes the place of the fence on {part}"),
            Self::ClosingMappings => {
                write!(out, "is having its device mappings (such as LVM or LUKS) closed")
            }
            Self::Proving => write!(out, "is being proven free"),
            Self::ProvingAgain => write!(out, "is being proven free once more"),
            Self::Judged(report) => write!(out, "is {}", report.state()),
            Self::LeftInUse(why) => write!(out, "is left in use: {why}"),
        }
    }
}

/// What has to answer before an unmount can end.
#[derive(Clone, Debug)]
pub enum Backend {
    Fuse(Vec<ProcessName>),
    Network(Vec<IpAddr>),
    Devices(Box<VolumeReport>),
}

impl fmt::Display for Backend {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fuse(servers) => write!(out, "its FUSE server {}", listed(servers)),
            Self::Network(peers) => write!(out, "its server {}", listed(peers)),
            Self::Devices(report) => write!(out, "{} to take its writes", report.backing()),
        }
    }
}

/// Why a drain has given up on a volume, and lists it as an exception.
#[derive(Clone, Debug)]
pub enum LeftInUse {
    OutOfTime,
    StackUnreadable(String),
    Obstacle(Obstacle),
    NotProven(Text),
    OwnFence(VolumeId),
    /// With the error of the tool that was to close its mappings.
    NotFree(Verdict, Option<String>),
    TwinMounted(Text),
    /// It is a FUSE filesystem that came and went before its server could be identified.
    ServerUnknown,
    /// A volume that stays mounted is served from it.
    Backs(Text),
    NeededBySystem(Vec<Holder>),
}

impl fmt::Display for LeftInUse {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OutOfTime => write!(out, "the time to close and prove it has run out"),
            Self::StackUnreadable(error) => write!(out, "what lies on it cannot be read: {error}"),
            Self::Obstacle(obstacle) => write!(out, "{obstacle}"),
            Self::NotProven(volume) => write!(out, "{volume} is not proven free"),
            Self::ServerUnknown => {
                write!(
                    out,
                    "it was unmounted before this drain, and its FUSE server was never seen"
                )
            }
            Self::OwnFence(part) => write!(out, "{part} has a fence of its own"),
            Self::NotFree(verdict, None) => write!(out, "it is {verdict}"),
            Self::NotFree(verdict, Some(error)) => write!(out, "it is {verdict}; {error}"),
            Self::Backs(volume) => write!(out, "{volume} is served from it, and stays mounted"),
            Self::NeededBySystem(holders) => {
                write!(out, "the system needs it: {}", listed(holders))
            }
            Self::TwinMounted(point) => {
                write!(out, "a disk with its identity is mounted at {point}")
            }
        }
    }
}

/// The `claim` gate: the orchestrator's own record of a volume on this node.
#[derive(Clone, Debug)]
pub enum ClaimReason {
    Attached(OrchestratorKind),
    Released(OrchestratorKind),
    NotSeenReleased(OrchestratorKind),
    /// The node has let go of the volume, and the detach does not end.
    Stuck {
        kind: OrchestratorKind,
        is_awaited: bool,
    },
}

impl Explain for ClaimReason {
    fn state(&self) -> GateState {
        match self {
            Self::Released(_) | Self::Stuck { is_awaited: false, .. } => GateState::Passed,
            Self::NotSeenReleased(_) => GateState::Failed,
            Self::Attached(_) | Self::Stuck { is_awaited: true, .. } => GateState::Waiting,
        }
    }
}

impl fmt::Display for ClaimReason {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Attached(kind) => write!(out, "{} still has it on this node", kind.title()),
            Self::Stuck { kind, is_awaited } => {
                write!(
                    out,
                    "{} does not detach it, although this node has let go: see its VolumeAttachment and the driver's attacher",
                    kind.title()
                )?;
                if *is_awaited { Ok(()) } else { write!(out, "; this drain waits no longer") }
            }
            Self::Released(kind) => write!(out, "{} has let go of it", kind.title()),
            Self::NotSeenReleased(kind) => {
                write!(out, "{} was not seen to let go of it", kind.title())
            }
        }
    }
}

impl Explain for TitledVolumeReason {
    fn state(&self) -> GateState {
        match &self.reason {
            VolumeReason::Judged(report) => match report.verdict {
                Verdict::Gone { .. } => GateState::Passed,
                Verdict::Unknown { lasting: true, .. } => GateState::Failed,
                _ => GateState::Waiting,
            },
            VolumeReason::LeftInUse(_) => GateState::Passed,
            VolumeReason::InnerStays(_) => GateState::Failed,
            _ => GateState::Waiting,
        }
    }

    fn is_queued(&self) -> bool {
        use VolumeReason::{AwaitsInner, AwaitsUsers, NotDue};
        matches!(self.reason, NotDue(VerdictKind::Mounted) | AwaitsUsers(_) | AwaitsInner(_))
    }
}

impl fmt::Display for TitledVolumeReason {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.claims.as_slice() {
            [] => write!(out, "{} {}", self.name, self.reason)?,
            claims => write!(out, "{} {}", listed(claims), self.reason)?,
        }
        match (&self.path_lost, &self.stall) {
            _ if self.state() != GateState::Waiting => Ok(()),
            (Some(reason), _) => write!(out, "; storage path lost: {reason}"),
            // The error of its unmount says so already.
            (None, Some(Stall::Frozen(_)))
                if matches!(self.reason, VolumeReason::UnmountFails(..)) =>
            {
                Ok(())
            }
            (None, Some(stall)) => write!(out, "; {stall}"),
            (None, None) => Ok(()),
        }
    }
}
