//! The daemon's state as `status --json` and /v1/status give it.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use facts::drain::{DrainMode, Trigger};
use facts::forced::Forced;
use facts::gate::Gate;
use facts::text::Text;
use facts::volume::{VolumeId, VolumeReport};
use facts::{PreviousShutdown, words};
use host::processes::Counts;
use model::drain::{Drain, Phase};
use model::event::EventKind;
use model::settings::{Mode, OrchestratorKind};
use model::time::{BootTime, seconds};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub node: Text,
    pub boot_id: String,
    pub mode: Mode,
    pub orchestrator: OrchestratorKind,
    pub listen: Option<SocketAddr>,
    pub hold: Hold,
    pub drain: Option<DrainStatus>,
    /// Those of `drain --volume` that have not been undone.
    #[serde(default)]
    pub volume_drains: Vec<DrainStatus>,
    pub volumes: Vec<VolumeReport>,
    pub processes: Processes,
    /// Whether each probe runs. `problems` says why one does not.
    pub probes: BTreeMap<String, bool>,
    pub problems: Vec<String>,
    pub last_fact: u64,
    /// The last fact that the webhook and the cluster have acknowledged, if there is either.
    pub last_delivered: Option<u64>,
    pub previous_shutdown: Option<PreviousShutdown>,
    /// Events since this daemon started, for the metrics.
    #[serde(skip)]
    pub events: BTreeMap<EventKind, u64>,
}

words! {
    HoldState {
        /// The lock is held, and no shutdown has begun.
        Armed = "armed",
        Holding = "holding",
        Released = "released",
        Bypassed = "bypassed",
        Observing = "observing",
        /// The lock is wanted, and could not be had.
        Unarmed = "unarmed",
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hold {
    pub state: HoldState,
    /// The configured deadline, fitted inside what the layers of the hold can give.
    pub deadline_seconds: f64,
    pub logind_limit_seconds: Option<f64>,
    pub bypass_reason: Option<String>,
    #[serde(default)]
    pub stop_unit: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DrainStatus {
    #[serde(flatten)]
    pub trigger: Trigger,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "manner")]
    pub drain_mode: Option<DrainMode>,
    /// The controller has asked for it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub evacuation: bool,
    #[serde(flatten)]
    pub phase: Phase,
    pub seconds_elapsed: f64,
    pub seconds_left: f64,
    pub hurried: bool,
    pub gates: Vec<Gate>,
    #[serde(default)]
    pub forced: Vec<Forced>,
    /// The units that `resume` cannot start again.
    #[serde(default)]
    pub not_restartable: Vec<Text>,
    /// What `drain --volume` was given, and the volumes that it takes out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target: Option<Text>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<VolumeId>,
}

words! {
    Source {
        Ebpf = "ebpf",
        Proc = "proc",
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Processes {
    pub source: Source,
    pub count: usize,
    #[serde(flatten)]
    pub counts: Counts,
}

impl DrainStatus {
    /// It is being carried out, or undone.
    pub fn is_under_way(&self) -> bool {
        !matches!(self.phase, Phase::Ended { .. } | Phase::ResumeFailed { .. })
    }

    pub fn of(drain: &Drain, now: BootTime) -> Self {
        let left = if drain.is_draining() { drain.schedule().deadline } else { now };
        Self {
            trigger: drain.trigger(),
            drain_mode: drain.drain_mode(),
            evacuation: drain.is_evacuation(),
            phase: drain.phase().clone(),
            seconds_elapsed: seconds(now.since(drain.schedule().started)),
            seconds_left: seconds(left.since(now)),
            hurried: drain.schedule().is_hurried(),
            gates: drain.gates(),
            forced: drain.forced(),
            not_restartable: drain.lost_units(),
            target: drain.target().cloned(),
            volumes: drain.chosen_volumes(),
        }
    }
}
