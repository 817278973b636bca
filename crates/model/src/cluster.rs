//! What Nomad or Kubernetes says of this node, in words that fit both.

use std::time::Duration;

use facts::claim::Claim;
use facts::text::Text;
use facts::words;
use serde::{Deserialize, Serialize};

use crate::traffic::{Exposure, Withdrawal};

#[derive(Debug)]
pub enum ClusterEvent {
    /// The agent's directory, below which it has volumes mounted.
    Root(Text),
    View(Box<View>),
    /// Why there is no view.
    Silent(String),
}

/// What the model wants to hear of.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct WatchScope {
    /// A new number asks for everything to be read afresh.
    pub round: u64,
    /// Replacements and budgets are followed only in a drain.
    pub draining: bool,
    /// The workloads whose replacements matter, even once they are no longer listed.
    pub workloads: Vec<ClusterWorkload>,
    /// Likewise the volumes whose attachments do.
    pub claims: Vec<Claim>,
}

/// What the node says of itself. Each text is a sentence, and None means "no".
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeConditions {
    pub shutting_down: Option<String>,
    pub draining: Option<String>,
    pub drained: Option<String>,
    pub mounts_gone: bool,
    pub mounts: String,
    pub unstaged: Vec<Unstaged>,
}

/// A volume that the drain has proven gone, and that kubelet still reports as in use.
#[derive(Clone, Debug, PartialEq)]
pub struct Unstaged {
    pub claim: Claim,
    /// While this file exists, the plugin is staging the volume, or has not finished unstaging it.
    pub staging_metadata: Text,
}

/// A whole picture: none is sent while a part of it is unread.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct View {
    pub round: u64,
    pub schedulable: bool,
    /// The orchestrator is draining the node, at someone else's request.
    pub draining: bool,
    pub mark: Option<Mark>,
    /// If the node is labelled as excluded from load balancers, whether the label is ours.
    pub excluded: Option<bool>,
    /// Why the node is not yet fit to take work again.
    pub unready: Option<String>,
    /// The orchestrator answers, but has stopped hearing from this node's agent.
    pub agent_silent: bool,
    /// Why `workloads` may be only some of them.
    pub incomplete_list: Option<String>,
    pub warnings: Vec<String>,
    pub workloads: Vec<ClusterWorkload>,
    pub attachments: Vec<Attachment>,
}

/// Our record of having cordoned the node.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mark {
    ThisBoot,
    EarlierBoot,
    /// Someone has cordoned or uncordoned it since, so nothing of ours is left to undo.
    Superseded,
}

/// An allocation or a pod.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ClusterWorkload {
    /// What its cgroup calls it.
    pub id: Text,
    pub name: Text,
    pub stage: StopStage,
    pub life: Life,
    /// It belongs to the node, and no drain moves it.
    pub stays: bool,
    /// A cordon does not keep its like away, and it has no volume to free.
    pub returns: bool,
    /// Within a stage, the lower ones stop first.
    pub rank: i32,
    /// Why a commanded drain does not stop it without `--force`.
    pub objection: Option<String>,
    /// The objection is only to the loss of scratch data, which a roll accepts.
    pub roll_accepts: bool,
    /// Why it can run only on this node.
    pub pinned: Option<String>,
    /// Its orchestrator runs a hook before it signals it.
    pub has_stop_hook: bool,
    /// It asks for its replacement to be started before it stops.
    pub surges: bool,
    pub lineage: Option<Lineage>,
    /// Why its job cannot spare it now.
    pub blocked: Option<String>,
    /// What it is blocked by is a replacement that cannot be placed.
    pub stranded: bool,
    /// How long it is given to stop.
    pub grace: Duration,
    pub data: Data,
    pub replacement: Replacement,
    pub exposure: Exposure,
}

/// How a pod's replacement is found.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lineage {
    pub namespace: String,
    pub kind: String,
    pub owner: String,
}

words! {
    /// When a drain stops a workload.
    #[derive(Default)]
    StopStage {
        #[default]
        Move = "move",
        /// A batch job, which may run until the deadline.
        Finish = "finish",
        System = "system",
        Plugin = "plugin",
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Life {
    Running,
    Stopping,
    #[default]
    Ended,
}

/// The copy of a workload's local disk. Each text names the other end, or a reason.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Data {
    #[default]
    None,
    Awaited,
    Copying(String),
    Ended(String),
    /// The copy has ended, and the replacement was seen to have the files.
    Arrived(String),
    Lost(String),
}

/// Each text is a whole clause.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Replacement {
    /// None is due, or none can be seen.
    #[default]
    None,
    Awaited(String),
    Unplaceable(String),
    Starting(String),
    /// It cannot start, for a reason that may pass, such as an image that is not pulled.
    Failing(String),
    Healthy(String),
    Unhealthy(String),
}

/// The orchestrator's belief about one of its volumes and this node.
#[derive(Clone, Debug, PartialEq)]
pub struct Attachment {
    pub claim: Claim,
    /// Its plugin has yet to finish with it here.
    pub in_use: bool,
    /// It cannot be given to another node yet.
    pub attached: bool,
    pub workloads: Vec<Text>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Eviction {
    Accepted,
    /// It was forced, and is being stopped although its eviction was not accepted.
    Overridden,
    /// A budget cannot spare it now.
    Refused(String),
    Failed(Failure),
    NoRoom(String),
}

/// An answer to an eviction that is neither yes nor a budget's "not now".
#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    pub reason: String,
    /// A policy has said no. Some operators do that, and then move the pod themselves.
    pub is_denial: bool,
}

/// The orchestrator's part of a dry run.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Forecast {
    pub workloads: Vec<WorkloadForecast>,
    /// Why a commanded drain would not begin without `--force`.
    pub refusals: Vec<String>,
    /// What could not be found out.
    pub caveats: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct WorkloadForecast {
    pub id: Text,
    pub name: Text,
    #[serde(rename = "turn")]
    pub stage: StopStage,
    pub stays: bool,
    /// The budget, the policy or the error that would keep it here just now.
    pub blocked: Option<String>,
    pub nowhere_to_go: Option<String>,
    /// No other instance of it runs anywhere else.
    pub downtime: bool,
    pub data_at_risk: Option<String>,
    /// Why it can run only on this node, and so is down until the node is back.
    #[serde(default)]
    pub pinned: Option<String>,
    /// One more instance would be started before it stops.
    #[serde(default)]
    pub surge: bool,
    /// Why none would be, if it asks for one or would be down.
    #[serde(default)]
    pub no_surge: Option<String>,
}

/// The objection to `leave` on a node that has a pinned workload.
pub fn lost_by_leaving(name: &Text, why: &str) -> String {
    format!("{name} could never run again, because {why}")
}

impl ClusterWorkload {
    /// Whether someone has had it taken out of service, and its signal may still be to come.
    pub fn is_terminating(&self) -> bool {
        match self.life {
            Life::Running => self.exposure.held,
            Life::Stopping => self.exposure.deregistered,
            Life::Ended => false,
        }
    }

    /// Why a commanded drain, or a roll's, does not stop it.
    pub fn objection_to(&self, is_roll: bool) -> Option<&String> {
        self.objection.as_ref().filter(|_| !(is_roll && self.roll_accepts))
    }
}

impl StopStage {
    /// Whether it stops only after the ordinary workloads.
    pub fn is_late(self) -> bool {
        self >= Self::System
    }
}

impl Replacement {
    pub fn account(&self) -> Option<&str> {
        match self {
            Self::None => None,
            Self::Awaited(text)
            | Self::Unplaceable(text)
            | Self::Starting(text)
            | Self::Failing(text)
            | Self::Healthy(text)
            | Self::Unhealthy(text) => Some(text),
        }
    }
}

impl Data {
    pub fn is_under_way(&self) -> bool {
        matches!(self, Self::Awaited | Self::Copying(_))
    }
}

impl View {
    /// Why a commanded drain, or a roll's, does not begin.
    pub fn objections(&self, is_roll: bool) -> Vec<String> {
        self.workloads.iter().filter_map(|it| it.objection_to(is_roll)).cloned().collect()
    }

    /// Whether it lists the workload as one that no drain moves.
    pub fn keeps(&self, id: &Text) -> bool {
        self.workloads.iter().any(|it| it.id == *id && it.stays)
    }

    pub fn attachments_of<'a>(
        &'a self,
        claims: &'a [Claim],
    ) -> impl Iterator<Item = &'a Attachment> {
        self.attachments.iter().filter(|it| claims.iter().any(|claim| claim.is(&it.claim)))
    }
}

impl From<Eviction> for Withdrawal {
    fn from(answer: Eviction) -> Self {
        match answer {
            Eviction::Accepted | Eviction::Overridden => Self::Needless,
            Eviction::Failed(failure) => Self::Failed(failure),
            Eviction::Refused(reason) => Self::Refused(reason),
            Eviction::NoRoom(reason) => Self::NoRoom(reason),
        }
    }
}
