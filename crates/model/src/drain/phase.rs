//! How far a drain has come.

use facts::drain::Outcome;
use serde::{Deserialize, Serialize};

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
