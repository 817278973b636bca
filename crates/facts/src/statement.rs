//! What the node can state as fact. docs/facts.md describes these to their readers.

use crate::words;
use serde::{Deserialize, Serialize};

use crate::drain::{DrainMode, Outcome, Trigger};
use crate::forced::Forced;
use crate::gate::Gate;
use crate::text::listed;
use crate::volume::VolumeReport;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Statement {
    /// The daemon ran in this boot, so that a boot with no `final` fact still leaves a trace.
    BootStarted,
    /// A volume was proven gone, or has stopped being so, or has lost its fence.
    Volume {
        volume: Box<VolumeReport>,
    },
    /// A drain has ended.
    Final(Summary),
    /// This boot's last `final` fact no longer holds.
    Retraction {
        reason: String,
    },
    /// The machine is going to sleep, with these volumes still in use.
    Suspended {
        volumes: Vec<VolumeReport>,
    },
    Woke,
    /// How an earlier boot ended. It authorises nothing: fstab may have mounted everything again.
    BootEnded {
        ended_boot_id: String,
        outcome: String,
        /// The volumes that were not known to be cleanly unmounted. None if the list was lost.
        not_released: Option<Vec<VolumeReport>>,
    },
    /// Every later fact is signed by this key.
    KeyRotated {
        new_key: String,
    },
    /// Of the facts up to `through`, only `kept` are still in the log.
    Checkpoint {
        through: u64,
        kept: Vec<u64>,
    },
    /// A kind that is newer than this program.
    #[serde(other)]
    Other,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    #[serde(flatten)]
    pub trigger: Trigger,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "manner")]
    pub drain_mode: Option<DrainMode>,
    /// The controller has asked for this drain, because the node's agent had fallen silent.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub evacuation: bool,
    pub outcome: Outcome,
    /// Whether the devices of `volumes` may be detached.
    pub detach: bool,
    pub hurried: bool,
    /// A whole number, because JSON tools do not agree on how to write any other.
    pub milliseconds: u64,
    pub volumes: Vec<VolumeReport>,
    /// Volumes that are still in use and, with `detach`, those that could be mounted again.
    pub exceptions: Vec<VolumeReport>,
    pub unfinished: Vec<Gate>,
    #[serde(default)]
    pub forced: Vec<Forced>,
}

words! {
    StatementKind {
        BootStarted = "boot-started",
        Volume = "volume",
        Final = "final",
        Retraction = "retraction",
        Suspended = "suspended",
        Woke = "woke",
        BootEnded = "boot-ended",
        KeyRotated = "key-rotated",
        Checkpoint = "checkpoint",
        Other = "other",
    }
}

impl Statement {
    pub fn kind(&self) -> StatementKind {
        match self {
            Self::BootStarted => StatementKind::BootStarted,
            Self::Volume { .. } => StatementKind::Volume,
            Self::Final(_) => StatementKind::Final,
            Self::Retraction { .. } => StatementKind::Retraction,
            Self::Suspended { .. } => StatementKind::Suspended,
            Self::Woke => StatementKind::Woke,
            Self::BootEnded { .. } => StatementKind::BootEnded,
            Self::KeyRotated { .. } => StatementKind::KeyRotated,
            Self::Checkpoint { .. } => StatementKind::Checkpoint,
            Self::Other => StatementKind::Other,
        }
    }

    pub fn sentence(&self) -> String {
        match self {
            Self::BootStarted => "a new boot has begun".to_owned(),
            Self::Volume { volume } => format!("{volume} is {}", volume.state()),
            Self::BootEnded { outcome, not_released, .. } => match not_released.as_deref() {
                None => format!("the previous boot ended as {outcome}; its volumes are not known"),
                Some([]) => format!("the previous boot ended as {outcome}"),
                Some(volumes) => format!(
                    "the previous boot ended as {outcome}, without a clean unmount of {}",
                    listed(volumes)
                ),
            },
            Self::KeyRotated { new_key } => {
                format!("the signing key is now {}", crate::text::Text::new(new_key))
            }
            Self::Checkpoint { through, kept } => {
                format!("of the facts up to {through}, {} are kept", kept.len())
            }
            Self::Suspended { volumes } if volumes.is_empty() => {
                "suspended, mounts remain".to_owned()
            }
            Self::Suspended { volumes } => format!("suspended, mounts remain: {}", listed(volumes)),
            Self::Woke => "awake again".to_owned(),
            Self::Other => "a fact of a kind that is newer than this program".to_owned(),
            Self::Retraction { reason } => format!("the final fact is retracted: {reason}"),
            Self::Final(summary) => {
                let Summary { trigger, outcome, volumes, .. } = summary;
                let gone = volumes.iter().filter(|volume| volume.verdict.is_gone()).count();
                let detach =
                    if summary.detach { "may be detached" } else { "authorises no detach" };
                let mut sentence = format!(
                    "{trigger} ends as {outcome}: {gone} of {} volumes gone, {detach}",
                    volumes.len()
                );
                for (is_gone, words) in [(false, "still in use"), (true, "not fenced")] {
                    let such =
                        summary.exceptions.iter().filter(|it| it.verdict.is_gone() == is_gone);
                    let names = listed(such.map(VolumeReport::name));
                    if !names.is_empty() {
                        sentence += &format!("; {words}: {names}");
                    }
                }
                if !summary.forced.is_empty() {
                    sentence += &format!("; forced: {}", listed(&summary.forced));
                }
                sentence
            }
        }
    }
}
