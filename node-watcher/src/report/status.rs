//! The daemon's state as `status --json` and /v1/status give it.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::facts::PreviousShutdown;
use crate::host::processes::Counts;
use crate::model::drain::{Drain, Gate, Manner, Phase, Trigger};
use crate::model::event::EventKind;
use crate::model::settings::{Mode, OrchestratorKind};
use crate::model::time::{BootTime, seconds};
use crate::model::volume::VolumeReport;
use crate::model::word::words;
use crate::text::Text;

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
    pub manner: Option<Manner>,
    #[serde(flatten)]
    pub phase: Phase,
    pub seconds_elapsed: f64,
    pub seconds_left: f64,
    pub hurried: bool,
    pub gates: Vec<Gate>,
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
    pub fn of(drain: &Drain, now: BootTime) -> Self {
        let left = if drain.is_draining() { drain.budget.deadline } else { now };
        Self {
            trigger: drain.trigger,
            manner: drain.manner,
            phase: drain.phase.clone(),
            seconds_elapsed: seconds(now.since(drain.budget.started)),
            seconds_left: seconds(left.since(now)),
            hurried: drain.budget.is_hurried(),
            gates: drain.gates.clone(),
        }
    }
}
