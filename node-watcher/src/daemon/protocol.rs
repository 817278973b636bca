//! What passes over the control socket: one request, then lines of replies, all JSON. It is
//! private to this program; the verbs' `--json` is the public form.

use facts::device::DeviceNumber;

use facts::text::Text;
use facts::verdict::Holder;
use facts::volume::{VolumeId, VolumeReport};
use facts::{Record, detach};
use fleet::finding::Finding;
use model::Command;
use model::drain::{DryRun, DryRunRequest};
use model::event::Event;
use model::process::Process;
use model::storage::history::History;
use model::storage::mounts::Storage;
use model::undo::Restoration;
use serde::{Deserialize, Serialize};

use crate::report::status::{Source, Status};

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Request {
    Ask(Question),
    Events { all: bool },
    Facts { since: u64, follow: bool },
    MayDetach(detach::Subject),
}

/// A request that the event loop answers, once.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Question {
    Status,
    Processes,
    /// Prove a volume now, and record the result.
    Check {
        volume: VolumeId,
        fence: bool,
    },
    /// Take a device that is mounted nowhere as a volume.
    Adopt(Box<Storage>),
    Unmount {
        volume: VolumeId,
        point: Option<Text>,
    },
    /// Who keeps a mounted volume busy.
    Holders(VolumeId),
    /// Close what is stacked on the disks beneath a volume, and prove and fence them.
    ReleaseDisks(VolumeId),
    Unfence(VolumeId),
    /// Check the authorising facts about these volumes against the machine.
    Review(Vec<VolumeId>),
    History {
        volume: Option<VolumeId>,
        device: Option<DeviceNumber>,
    },
    RotateKey,
    Reload,
    /// What only the daemon can tell `doctor`.
    Examine,
    Plan(DryRunRequest),
    /// What `resume` would do, with the target of `resume --volume`.
    Restoration(Option<Text>),
    Command(Command),
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reply {
    Status(Box<Status>),
    Processes(ProcessList),
    Volume(Box<VolumeReport>),
    /// The volume that stands for released disks, and why their mappings were not all closed.
    Disks(Box<VolumeReport>, Option<String>),
    Holders(Vec<Holder>),
    History(History),
    Plan(Box<DryRun>),
    Restoration(Restoration),
    Findings(Vec<Finding>),
    Done(String),
    Refused(String),
    Event(Event),
    Fact(Box<Record>),
    Decision(detach::Decision),
    /// A stream is complete. Without this, it was cut off.
    End {
        damage: Option<String>,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ProcessList {
    pub source: Source,
    pub processes: Vec<Process>,
}
