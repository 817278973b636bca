//! What the daemon tells operators, in the journal and in `node-watcher events`.

use facts::drain::Outcome;
use facts::gate::GateId;
use facts::text::Text;
use facts::verdict::VerdictKind;
use facts::volume::VolumeReport;
use facts::words;
use serde::{Deserialize, Serialize};

words! {
    EventKind {
        Started = "started",
        Reloading = "reloading",
        /// Something that the daemon needs is missing or misconfigured.
        Degraded = "degraded",
        EventsLost = "events-lost",
        Armed = "armed",
        Released = "released",
        PreviousShutdown = "previous-shutdown",
        VolumeMounted = "volume-mounted",
        VolumeUnmounted = "volume-unmounted",
        /// Any mount at all. These reach `events --all`, never the journal.
        MountAdded = "mount-added",
        MountRemoved = "mount-removed",
        MappingsClosed = "mappings-closed",
        MappingsOpened = "mappings-opened",
        MappingsLeftClosed = "mappings-left-closed",
        PathLost = "storage-path-lost",
        PathRestored = "storage-path-restored",
        FreedWhileHeld = "freed-while-held",
        Uncordoned = "uncordoned",
        /// The traffic of a workload that someone else stops has left.
        TrafficLeft = "traffic-left",
        TrafficCut = "traffic-cut",
        TrafficRestored = "traffic-restored",
        /// The count of a job or a Deployment is back, or is left to someone who has changed it.
        SurgeEnded = "surge-ended",
        Roll = "roll",
        /// A cloud has given notice, has withdrawn it, or has been told that it need not wait.
        CloudNotice = "cloud-notice",
        Signalled = "holder-signalled",
        Forced = "forced",
        CopyUnmounted = "copy-unmounted",
        DrainStarted = "drain-started",
        GateWaiting = "gate-waiting",
        GatePassed = "gate-passed",
        GateFailed = "gate-failed",
        DrainFinished = "drain-finished",
        DrainUnfinished = "drain-unfinished",
        WouldDrain = "would-drain",
        Hurried = "hurried",
        Bypassed = "bypassed",
        ShutdownJob = "shutdown-job",
        ShutdownCancelled = "shutdown-cancelled",
        Resumed = "resumed",
        ResumeFailed = "resume-failed",
        Fact = "fact",
        FactLost = "fact-lost",
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    pub event: EventKind,
    pub message: String,
    /// Where a mount was added or removed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<Text>,
    /// A volume's mount point, or else its device.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volume: Option<Text>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub verdict: Option<VerdictKind>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gate: Option<GateId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outcome: Option<Outcome>,
    /// A fact's sequence number.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seq: Option<u64>,
    /// The gate waits because the orchestrator refuses, as it does for a disruption budget.
    #[serde(skip)]
    pub is_refusal: bool,
    /// The gate has passed only because the drain waits no longer.
    #[serde(skip)]
    pub is_given_up: bool,
}

impl Event {
    pub fn new(event: EventKind, message: impl Into<String>) -> Self {
        Self {
            event,
            message: message.into(),
            path: None,
            volume: None,
            device: None,
            verdict: None,
            gate: None,
            outcome: None,
            seq: None,
            is_refusal: false,
            is_given_up: false,
        }
    }

    pub fn about(self, volume: &VolumeReport) -> Self {
        Self {
            volume: Some(volume.name().clone()),
            device: Some(volume.backing()),
            verdict: Some(volume.verdict.kind()),
            ..self
        }
    }
}
