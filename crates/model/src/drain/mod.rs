//! The drain: one state machine for a real shutdown and for `node-watcher drain`.
//!
//! It is level-triggered. After every observation, [`Drain::advance`] looks at what is true now
//! and asks for whatever is missing, so a lost task or a restarted daemon needs no special path.

mod budget;
mod cluster;
mod disks;
mod epilogue;
mod gates;
mod handover;
mod leftovers;
mod lifecycle;
mod node_conditions;
mod passage;
mod plan;
mod rules;
mod storage;
mod takeover;
mod traffic;
mod units;
mod volumes;
mod workloads;

use std::collections::{BTreeMap, BTreeSet};

use facts::drain::{DrainMode, Outcome, Trigger};
use facts::gate::Gate;
use facts::process::ProcessId;
use facts::text::Text;
use facts::verdict::Holder;
use facts::volume::VolumeId;
use serde::{Deserialize, Serialize};

use crate::storage::unmount_order::UnmountStep;
use crate::task::Unit;
use crate::time::BootTime;

pub use budget::Schedule;
pub use epilogue::PostDrainAction;
pub use plan::Plan;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "phase", rename_all = "kebab-case")]
pub enum Phase {
    Draining,
    /// The outcome is settled, and the final fact is on its way to the log.
    Publishing {
        outcome: Outcome,
    },
    Ended {
        outcome: Outcome,
    },
    Resuming,
    ResumeFailed {
        reason: String,
    },
}

/// What the drain has taken away. Each entry is stored before the act.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Undo {
    /// In the order that they were unmounted.
    pub mounts: Vec<UnmountStep>,
    pub units: BTreeMap<Text, Unit>,
    /// Whether the outside orchestrator may have been told.
    pub announced: bool,
    /// Whether the node may have been cordoned.
    #[serde(default)]
    pub cordoned: bool,
    /// Whether a final fact was retracted, which its receivers have to hear of first.
    #[serde(default)]
    pub retracted: bool,
    /// The cluster's agent, if it may have been stopped.
    #[serde(default)]
    pub agent: Option<Text>,
    /// The volumes that a shutdown may have fenced.
    #[serde(default)]
    pub fenced: BTreeSet<VolumeId>,
    /// The volumes that stand for disks on which mappings may have been closed.
    #[serde(default)]
    pub closed: BTreeSet<VolumeId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Progress {
    Found,
    Stopping,
    Stopped,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Drain {
    pub trigger: Trigger,
    pub phase: Phase,
    pub budget: Schedule,
    pub gates: Vec<Gate>,
    pub confirmed: bool,
    /// The operator has asked for leftover holders to be killed, though this is no shutdown.
    pub kill_holders: bool,
    /// Leftover holders that have had SIGTERM, each with the end of its grace.
    warned: Vec<(ProcessId, BootTime)>,
    /// An operator asked for this drain, so it outlasts a cancelled shutdown.
    commanded: bool,
    announced: bool,
    surveyed: bool,
    /// An unmount has failed since the last survey.
    survey_again: bool,
    /// When the gates first had all passed. The final fact rests on no older proof.
    #[serde(skip)]
    closing_since: Option<BootTime>,
    /// A final fact that authorises a detach may be in the log, and not retracted.
    detach_authorised: bool,
    /// Why the last final fact has to be retracted.
    retract: Option<String>,
    units: BTreeMap<Text, Progress>,
    /// The units that each volume waits for.
    users: BTreeMap<VolumeId, BTreeSet<Text>>,
    holders: BTreeMap<VolumeId, Vec<Holder>>,
    /// Volumes that an essential service was found to live on.
    resident: BTreeSet<VolumeId>,
    undo: Undo,
    #[serde(default)]
    #[serde(rename = "manner")]
    pub drain_mode: Option<DrainMode>,
    /// When the machine is taken away.
    #[serde(default)]
    terminates: Option<BootTime>,
    /// A reboot that keeps its workloads.
    #[serde(default)]
    keeps: bool,
    #[serde(default)]
    migration: cluster::Migration,
    #[serde(default)]
    epilogue: epilogue::Epilogue,
    /// All is put back but the cordon.
    #[serde(default)]
    restored: bool,
    #[serde(default)]
    traffic: traffic::Traffic,
    #[serde(default)]
    disks: disks::Disks,
    /// When each unmount that is under way began.
    #[serde(skip)]
    unmounts: BTreeMap<VolumeId, BootTime>,
}

impl Drain {
    pub fn is_shutdown(&self) -> bool {
        self.trigger != Trigger::Command
    }

    pub fn is_draining(&self) -> bool {
        self.phase == Phase::Draining
    }

    pub fn next_moment(&self, now: BootTime) -> Option<BootTime> {
        let graces = self.warned.iter().map(|(_, end)| *end).chain(self.migration.wake);
        let graces = graces.filter(|end| *end > now);
        graces.chain(self.budget.next_moment(now)).min()
    }

    /// Whether a shutdown is under way and has been let go.
    pub fn has_released(&self) -> bool {
        self.is_shutdown() && matches!(self.phase, Phase::Ended { .. })
    }
}

impl Phase {
    pub const WORDS: [&str; 5] = ["draining", "publishing", "ended", "resuming", "resume-failed"];

    pub fn word(&self) -> &'static str {
        match self {
            Self::Draining => "draining",
            Self::Publishing { .. } => "publishing",
            Self::Ended { .. } => "ended",
            Self::Resuming => "resuming",
            Self::ResumeFailed { .. } => "resume-failed",
        }
    }
}
