//! What the node can state as fact. docs/facts.md describes these to their readers.

use serde::{Deserialize, Serialize};

use super::drain::{Gate, Outcome, Trigger};
use super::volume::VolumeReport;
use crate::text::listed;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Statement {
    /// The daemon ran in this boot, so that a boot with no `final` fact still leaves a trace.
    BootStarted,
    /// A volume was proven gone, or is in use again after that.
    Volume { volume: VolumeReport },
    /// A drain has ended.
    Final(Summary),
    /// This boot's last `final` fact no longer holds.
    Retraction { reason: String },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    #[serde(flatten)]
    pub trigger: Trigger,
    pub outcome: Outcome,
    /// Whether the devices of `volumes` may be detached.
    pub detach: bool,
    pub hurried: bool,
    pub seconds: f64,
    pub volumes: Vec<VolumeReport>,
    /// Resident and excluded volumes. They are still in use.
    pub exceptions: Vec<VolumeReport>,
    pub unfinished: Vec<Gate>,
}

impl Statement {
    pub fn kind(&self) -> &'static str {
        match self {
            Self::BootStarted => "boot-started",
            Self::Volume { .. } => "volume",
            Self::Final(_) => "final",
            Self::Retraction { .. } => "retraction",
        }
    }

    pub fn sentence(&self) -> String {
        match self {
            Self::BootStarted => "a new boot has begun".to_owned(),
            Self::Volume { volume } => format!("{volume} is {}", volume.verdict),
            Self::Retraction { reason } => format!("the final fact is retracted: {reason}"),
            Self::Final(summary) => {
                let Summary { trigger, outcome, volumes, .. } = summary;
                let gone = volumes.iter().filter(|volume| volume.verdict.is_gone()).count();
                let detach = if summary.detach { "may be detached" } else { "detach nothing" };
                let mut sentence = format!(
                    "{trigger} ends as {outcome}: {gone} of {} volumes gone, {detach}",
                    volumes.len()
                );
                if !summary.exceptions.is_empty() {
                    let names = summary.exceptions.iter().map(VolumeReport::name);
                    sentence += &format!("; still in use: {}", listed(names));
                }
                sentence
            }
        }
    }
}
