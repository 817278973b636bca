//! What the log says of the previous boot.

use serde::{Deserialize, Serialize};

use crate::Record;
use crate::drain::{Outcome, ShutdownKind, Trigger};
use crate::forced::Forced;
use crate::statement::Statement;

/// How the last boot in which the daemon ran came to its end.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PreviousShutdown {
    pub boot_id: String,
    /// An [`Outcome`], or [`Self::UNRECORDED`].
    pub outcome: String,
    pub shutdown: Option<ShutdownKind>,
    pub seconds: Option<f64>,
    pub unfinished: Vec<String>,
    #[serde(default)]
    pub forced: Vec<Forced>,
}

impl PreviousShutdown {
    /// A crash, a power cut, a forced shutdown, or a daemon that was not running.
    pub const UNRECORDED: &str = "unrecorded";

    pub fn find(facts: &[Record], this_boot: &str) -> Option<Self> {
        let boot_id = &facts.iter().rfind(|fact| fact.boot_id != this_boot)?.boot_id;
        let last_word = facts.iter().rfind(|fact| {
            fact.boot_id == *boot_id
                && matches!(fact.statement, Statement::Final(_) | Statement::Retraction { .. })
        });
        let mut previous = Self {
            boot_id: boot_id.clone(),
            outcome: Self::UNRECORDED.to_owned(),
            shutdown: None,
            seconds: None,
            unfinished: Vec::new(),
            forced: Vec::new(),
        };
        if let Some(Statement::Final(summary)) = last_word.map(|fact| &fact.statement)
            && let Trigger::Shutdown(kind) = summary.trigger
        {
            previous.outcome = summary.outcome.to_string();
            previous.shutdown = Some(kind);
            previous.seconds = Some(summary.milliseconds as f64 / 1000.0);
            previous.forced.clone_from(&summary.forced);
            previous.unfinished = summary.unfinished.iter().map(ToString::to_string).collect();
        }
        Some(previous)
    }

    pub fn outcomes() -> impl Iterator<Item = &'static str> {
        Outcome::ALL.iter().map(|outcome| outcome.word()).chain([Self::UNRECORDED])
    }
}

impl std::fmt::Display for PreviousShutdown {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (Some(kind), Some(seconds)) = (self.shutdown, self.seconds) else {
            return write!(out, "unrecorded (a crash, a power cut, or no daemon running)");
        };
        write!(out, "{}, {} after {seconds:.1}s", Trigger::Shutdown(kind), self.outcome)?;
        if !self.forced.is_empty() {
            write!(out, "; forced: {}", crate::text::listed(&self.forced))?;
        }
        if !self.unfinished.is_empty() {
            write!(out, "; unfinished: {}", crate::text::listed(&self.unfinished))?;
        }
        Ok(())
    }
}
